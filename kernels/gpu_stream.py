"""The Mosaic GPU kernel behind every all-pairs operation: a query in each lane, and a cloud streaming past.

Points arrive as scalars from shared memory, so the loop body is elementwise and needs no lane to talk to another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .common import pad_axis, round_up
from .loops import Update

LANES = 128
_TILE_FLOATS = 8192  # In shared memory at once: 32 KiB.


def launch(body: Callable[..., None], interpret: bool, **options: Any) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **options,
    )


def strided(size: int) -> Any:
    """The register layout of a vector of `size` elements, a multiple of `LANES`."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=int(np.gcd(4, size // LANES)))


def load(ref: Any) -> Array:
    return plgpu.load(ref, layout=strided(ref.shape[0]), optimized=False)


def splat(value: np.number, size: int) -> Array:
    return plgpu.layout_cast(jnp.full((size,), value), strided(size))


def stream(
    queries: Array,
    points: Array,
    start: Sequence[np.number],
    update: Update,
    *,
    block: int,
    chunk: int,
    interpret: bool,
    padding: float | None = np.inf,
) -> list[Array]:
    """Folds `update` over `points` (B, N, D), `chunk` at a time, for each of `queries` (B, M, C).

    Returns a (B, M) array for each scalar of `start`. `padding` (see `pad_axis`) completes the last tile.
    """
    batch, count, channels = queries.shape
    block = min(block, round_up(count, LANES))
    used, width = points.shape[2], round_up(points.shape[2], 4)  # Four floats make one 16-byte load.
    tiles = pl.cdiv(points.shape[1], _TILE_FLOATS // width)
    tile = round_up(pl.cdiv(points.shape[1], tiles), LANES)
    points = pad_axis(pad_axis(points, 2, 4), 1, tiles * tile, padding).reshape(batch, tiles, tile * width)
    queries = pad_axis(queries.swapaxes(1, 2), 2, block)
    blocks = queries.shape[2] // block

    def body(queries_ref: Any, points_ref: Any, *refs: Any) -> None:
        *out_refs, cloud = refs
        program = lax.axis_index("program")  # One axis, as only a grid's first may pass 65,535.
        b, rows = lax.div(program, np.int32(blocks)), pl.ds(lax.rem(program, np.int32(blocks)) * block, block)
        query = [load(queries_ref.at[b, channel, rows]) for channel in range(channels)]

        def over_tile(t: Array, state: list[Array]) -> list[Array]:
            cloud[...] = points_ref[b, t]

            def over_chunk(c: Array, state: list[Array]) -> list[Array]:
                places = [c * chunk + u for u in range(chunk)]
                return update(
                    state, query, [(t * tile + i, [cloud[i * width + k] for k in range(used)]) for i in places]
                )

            return lax.fori_loop(np.int32(0), np.int32(tile // chunk), over_chunk, state)

        state = lax.fori_loop(np.int32(0), np.int32(tiles), over_tile, [splat(value, block) for value in start])
        for ref, value in zip(out_refs, state, strict=True):
            ref[b, rows] = value

    results = launch(
        body,
        interpret,
        out_type=[jax.ShapeDtypeStruct((batch, blocks * block), value.dtype) for value in start],
        scratch_types=[plgpu.SMEM((tile * width,), jnp.float32)],
        grid=(batch * blocks,),
        grid_names=("program",),
    )(queries, points)
    return [result[:, :count] for result in results]
