"""Point-cloud files."""

from mlpcm_jax.io.points import Cloud, read_cloud, read_points, read_shapes, write_points

__all__ = ["Cloud", "read_cloud", "read_points", "read_shapes", "write_points"]
