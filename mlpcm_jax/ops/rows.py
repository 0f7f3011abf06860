"""Picking a cloud's rows, and leaving out those that are padding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from mlpcm_jax.ops.shapes import batch_shape


def gather(rows: ArrayLike, index: ArrayLike) -> Array:
    """(..., N, C), (..., *I) -> (..., *I, C): each cloud's rows at its own indices, which are clipped to 0 to N - 1.

    The axes of `rows` before the last two are the batch, and `index` starts with as many.
    """
    table, where = jnp.asarray(rows), jnp.asarray(index)
    axes = table.ndim - 2
    if axes < 0 or where.ndim < axes:
        raise ValueError(f"rows {table.shape} must be (..., N, C), and index {where.shape} must start with its batch")
    if not jnp.issubdtype(where.dtype, jnp.integer):
        raise ValueError(f"index must hold integers, not {where.dtype}")
    return _gather(table, where)


@jax.jit
def _gather(table: Array, where: Array) -> Array:
    axes = table.ndim - 2
    batch = batch_shape({"rows": table.shape[:axes], "index": where.shape[:axes]})
    mesh = jax.typeof(where).sharding.mesh
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None  # No cloud is split over devices.

    def take(table: Array, where: Array) -> Array:
        return table.at[where].get(mode="clip", wrap_negative_indices=False, out_sharding=whole)

    for _ in batch:
        take = jax.vmap(take)
    return take(
        *(x if x.shape[:axes] == batch else jnp.broadcast_to(x, batch + x.shape[axes:]) for x in (table, where))
    )


def within(points: Array, lengths: Array | None) -> Array:
    """(B, N, ·), (B,) -> (B, N): which rows are not padding."""
    if lengths is None:
        return jnp.ones_like(points[..., 0], bool)
    return jnp.arange(points.shape[1]) < lengths[:, None]


def without_padding(points: Array, lengths: Array | None) -> Array:
    """Padding becomes NaN, so that a kernel has one kind of missing point."""
    return points if lengths is None else jnp.where(within(points, lengths)[..., None], points, np.nan)


def is_finite(points: Array) -> Array:
    """(..., 3) -> (...,)."""
    x, y, z = jnp.unstack(jnp.isfinite(points), axis=-1)
    return x & y & z
