"""Gives an operation on (B, ...) arrays any leading batch axes, sharded or not."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from mlpcm_jax.ops.shapes import batch_shape


def _can_map_over(mesh: AbstractMesh) -> bool:
    """False where an enclosing `shard_map` or `vmap` has taken every axis, which JAX reveals only by refusing."""
    try:
        jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None)()
    except ValueError:
        return False
    return True


def _split_batch(mesh: AbstractMesh, batch: tuple[int, ...], batched: list[tuple[Array, int]]) -> list[tuple[str, ...]]:
    """The mesh axes over which each batch axis is split."""
    split: list[tuple[str, ...]] = [()] * len(batch)
    # Explicit axes stay where the arguments have them.
    for array, rank in batched:
        for axis, names in enumerate(
            jax.typeof(array).sharding.spec[: array.ndim - rank], len(batch) + rank - array.ndim
        ):
            names = (names,) if isinstance(names, str) else names or ()
            if not split[axis] and not any(name in used for name in names for used in split):
                split[axis] = names
    # Types do not show where automatic axes are. They take the first batch axis that they divide.
    for name in mesh.auto_axes:
        for axis, size in enumerate(batch):
            if size > 1 and size % math.prod(mesh.shape[used] for used in (*split[axis], name)) == 0:
                split[axis] += (name,)
                break
    return split


def over_batch(function: Callable[..., Any], **given: tuple[Array | None, int]) -> Any:
    """Calls `function` on each (array, number of its own axes), with the batch axes broadcast and merged into one.

    An array that is None stays None. On a mesh, each device calls it on its own clouds. The partitioner cannot see
    into a kernel or a selection, and would otherwise gather the whole batch on every device.
    """
    named = {name: (jnp.asarray(array), rank) for name, (array, rank) in given.items() if array is not None}
    arrays, ranks = zip(*named.values(), strict=True)
    leading = {name: array.shape[: array.ndim - rank] for name, (array, rank) in named.items()}
    batch = batch_shape(leading)

    def local(*parts: Array) -> Any:
        own = [part.shape[part.ndim - rank :] for part, rank in zip(parts, ranks, strict=True)]
        shape = np.broadcast_shapes(*(part.shape[: part.ndim - rank] for part, rank in zip(parts, ranks, strict=True)))
        flat = {
            name: jnp.broadcast_to(part, shape + axes).reshape(math.prod(shape), *axes)
            for name, part, axes in zip(named, parts, own, strict=True)
        }
        return jax.tree.map(lambda result: result.reshape(shape + result.shape[1:]), function(*map(flat.get, given)))

    mesh = max((jax.typeof(array).sharding.mesh for array in arrays), key=lambda found: found.size)
    if mesh.size <= 1 or not _can_map_over(mesh):
        return local(*arrays)

    split = _split_batch(mesh, batch, list(named.values()))

    def spec(shape: tuple[int, ...], among: tuple[str, ...] = mesh.axis_names) -> PartitionSpec:
        axes = zip(shape, split[len(batch) - len(shape) :], strict=True)
        return PartitionSpec(*(tuple(n for n in names if size > 1 and n in among) or None for size, names in axes))

    if mesh.explicit_axes:
        arrays = tuple(
            jax.sharding.reshard(array, NamedSharding(mesh, spec(shape, mesh.explicit_axes)))
            for array, shape in zip(arrays, leading.values(), strict=True)
        )
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(map(spec, leading.values())),
        out_specs=spec(batch),
        check_vma=False,
    )(*arrays)


def merging_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel of arrays that share a leading batch axis. Under `vmap` the new axis joins that one."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], *arrays: Array) -> tuple[Any, Any]:
        whole = [a if m else jnp.broadcast_to(a, (size, *a.shape)) for a, m in zip(arrays, mapped, strict=True)]
        result = over_batch(wrapped, **{str(i): (array, array.ndim - 2) for i, array in enumerate(whole)})
        return result, jax.tree.map(lambda _: True, result)

    return wrapped
