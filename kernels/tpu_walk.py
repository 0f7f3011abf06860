"""The TPU kernel behind searches and sums over pairs: queries along the lanes, and tiles of points along the sublanes.

A block of queries starts at its nearest tile, and skips every tile whose box is out of the reach of all of them. Any
order of the rows is right, and `spatial_order` is fast. In memory, clouds have their points last, as a TPU would pad
a last axis of three coordinates to 128.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from . import ordering
from .common import pad_axis
from .tpu_tiles import LANES, SUBLANES, channels, launch, tile_size

_MOST_POINTS = 512


def _gap(low: Sequence[Array], high: Sequence[Array], query: Sequence[Array]) -> Array:
    """The squared distance to a box."""
    x, y, z = (jnp.maximum(jnp.maximum(low[i] - query[i], query[i] - high[i]), 0) for i in range(3))
    return x * x + y * y + z * z


def _planar(cloud: Array, flag: Array, multiple: int) -> Array:
    """(B, N, C), (B, N) -> (B, 8, padded N), with the flag as the last channel."""
    planes = jnp.concatenate([pad_axis(cloud.swapaxes(1, 2), 1, SUBLANES - 1), flag[:, None].astype(jnp.float32)], 1)
    return pad_axis(planes, 2, multiple)


def walk(
    queries: Array,
    wanted: Array,
    points: Array,
    present: Array,
    start: Sequence[tuple[int, float]],
    update: Callable[[Sequence[Any], list[Array], list[Array], Array], None],
    reach: Callable[[Sequence[Any]], Array | float],
    most_queries: int,
    interpret: Any,
) -> list[Array]:
    """Folds over the `points` (B, N, D) that are `present` and within reach of the `wanted` `queries` (B, M, 3).

    Each (rows, value) of `start` is a result (B, rows, M). `update` is given their blocks, the queries' coordinates
    as rows, the points' channels as columns, and which of those are present. `reach` gives a squared distance a query.
    """
    (batch, count, _), width = queries.shape, points.shape[2]
    block, tile = tile_size(count, most_queries, LANES), tile_size(points.shape[1], _MOST_POINTS, LANES)
    blocks, tiles = pl.cdiv(count, block), pl.cdiv(points.shape[1], tile)
    sides = jnp.split(ordering.boxes(points, present, tile), 6, 1)
    middles = queries[:, np.minimum(np.arange(blocks) * block + block // 2, count - 1)]
    gaps = _gap(sides[:3], [-side for side in sides[3:]], jnp.split(middles, 3, -1))
    first = jnp.argmin(gaps, -1).astype(jnp.int32).ravel()

    def kernel(_: Any, queries_ref: Any, points_ref: Any, *out_refs: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _start() -> None:
            for ref, (_, value) in zip(out_refs, start, strict=True):
                ref[...] = jnp.full(ref.shape, value, jnp.float32)

        query, planes = channels(queries_ref[...], 0), channels(points_ref[...], 0)
        low = [jnp.where(planes[-1] > 0, axis, np.inf).min(1, keepdims=True) for axis in planes[:3]]
        high = [jnp.where(planes[-1] > 0, axis, -np.inf).max(1, keepdims=True) for axis in planes[:3]]

        @pl.when(jnp.where(_gap(low, high, query) < reach(out_refs), query[-1], 0).max() > 0)
        def _visit() -> None:
            columns = channels(points_ref[...].T, 1)
            update(out_refs, query[:3], columns[:width], columns[-1] > 0)

    def nth_tile(b: Array, i: Array, j: Array, first: Any) -> tuple[Any, ...]:
        """The nearest, and then its neighbours on each side in turn."""
        away = (j + 1) >> 1
        return b, 0, lax.rem(first[b * blocks + i] + jnp.where(j & 1 == 1, away, tiles - away), np.int32(tiles))

    def of_queries(rows: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, rows, block), lambda b, i, j, first: (b, 0, i))

    found = launch(
        kernel,
        ("parallel", "parallel", "arbitrary"),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, blocks, tiles),
            in_specs=[of_queries(SUBLANES), pl.BlockSpec((None, SUBLANES, tile), nth_tile)],
            out_specs=[of_queries(rows) for rows, _ in start],
        ),
        out_shape=[jax.ShapeDtypeStruct((batch, rows, blocks * block), jnp.float32) for rows, _ in start],
        interpret=interpret,
    )(first, _planar(jnp.where(wanted[..., None], queries, 0), wanted, block), _planar(points, present, tile))
    return [result[..., :count] for result in found]
