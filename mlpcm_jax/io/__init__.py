"""Point-cloud files."""

from mlpcm_jax.io.points import read_points, read_shapes, write_points

__all__ = ["read_points", "read_shapes", "write_points"]
