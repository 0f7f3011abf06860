"""Holds a network's hundreds of parameters in a few arrays, so that updating them takes a few kernels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

VECTORS = "vectors"
"""The group of all parameters with fewer than two axes."""
_OTHERS = "others"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    groups: dict[str, Any]
    """Matrices that keep their shape are stacked, (G, M, N). The other groups are flat."""
    structure: Any = dataclasses.field(metadata={"static": True})
    members: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})
    """The group and the shape of each parameter."""

    @classmethod
    def of(cls, network: Any, stacks: Callable[[tuple[int, ...]], bool]) -> "Packed":
        """`stacks` says which shapes an optimiser must see as they are."""
        leaves, structure = jax.tree.flatten(network)
        names = [str(x.shape) if stacks(x.shape) else _OTHERS if x.ndim > 1 else VECTORS for x in leaves]
        members = tuple(zip(names, (x.shape for x in leaves), strict=True))
        return cls(dict.fromkeys(names), structure, members).holding(network)

    def holding(self, network: Any) -> "Packed":
        """Another tree of this network's structure, packed alike. Optax may have masked whole groups of it."""
        leaves = list(zip(self.members, self.structure.flatten_up_to(network), strict=True))

        def joined(name: str) -> Any:
            parts = [leaf for (group, _), leaf in leaves if group == name]
            if isinstance(parts[0], optax.MaskedNode):
                return parts[0]
            return jnp.concatenate([x.ravel() for x in parts]) if name in (VECTORS, _OTHERS) else jnp.stack(parts)

        return dataclasses.replace(self, groups={name: joined(name) for name in self.groups})

    def unpacked(self) -> Any:
        def split(name: str, group: Array) -> Any:
            sizes = [math.prod(shape) for own, shape in self.members if own == name]
            return [group] * len(sizes) if isinstance(group, optax.MaskedNode) else jax.lax.split(group.ravel(), sizes)

        parts = {name: iter(split(name, group)) for name, group in self.groups.items()}
        leaves = [(next(parts[name]), shape) for name, shape in self.members]
        return self.structure.unflatten(
            x if isinstance(x, optax.MaskedNode) else x.reshape(shape) for x, shape in leaves
        )


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


@jax.jit
def unpacked(tree: Any) -> Any:
    """`tree` with each network as its own tree of parameters, as models and checkpoints have them."""
    return jax.tree.map(lambda node: node.unpacked() if _is_packed(node) else node, tree, is_leaf=_is_packed)


def packed_like(like: Any, tree: Any) -> Any:
    """Undoes `unpacked`. Only the structure of `like` matters."""

    def pack(tree: Any) -> Any:
        return jax.tree.map(lambda own, x: own.holding(x) if _is_packed(own) else x, like, tree, is_leaf=_is_packed)

    return jax.jit(pack)(tree)
