"""Optax's Muon (Jordan et al. 2024), on stacks of matrices of one shape, as `packing` holds them.

Optax takes them one at a time, which is hundreds of small products a step. They cannot keep a CPU's cores busy, and
on an accelerator each is a launch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers
from optax.contrib import muon as optax_muon

from mlpcm_jax.ops import Implementation, fusion

_SIZES = range(32, 257)
_STEPS = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def is_hidden_matrix(shape: tuple[int, ...]) -> bool:
    """What Muon takes from Adam: thin matrices gain nothing, and wide ones would cost more than the step itself."""
    return len(shape) == 2 and all(size in _SIZES for size in shape)


def _stacks(params: Any) -> Any:
    return jax.tree.map(lambda group: MuonDimensionNumbers(1, 2) if group.ndim == 3 else None, params)


def _newton_schulz(matrices: Array, _: Array) -> Array:
    """(G, M, N) with M ≤ N: one step that takes singular values in (0, 1] towards 1."""
    a, b, c = _COEFFICIENTS
    gram = jnp.einsum("gik,gjk->gij", matrices, matrices)
    return a * matrices + (b * gram + c * jnp.einsum("gik,gjk->gij", gram, gram)) @ matrices


def _orthogonalized(updates: Any, implementation: Implementation) -> Any:
    groups, structure = jax.tree.flatten(updates)
    shapes = {i: tuple(sorted(group.shape[1:])) for i, group in enumerate(groups) if group.ndim == 3}
    for shape in sorted(set(shapes.values())):
        members = [i for i in shapes if shapes[i] == shape]
        stack = jnp.concatenate([groups[i] if groups[i].shape[1:] == shape else groups[i].mT for i in members])
        # Optax has given each a norm of 1 and then its step size, which is put back afterwards.
        size = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + 1e-20
        stack = size * fusion.fold(implementation, _newton_schulz, stack / size, jnp.arange(_STEPS))
        for i, part in zip(members, jax.lax.split(stack, [len(groups[i]) for i in members]), strict=True):
            groups[i] = part if groups[i].shape[1:] == shape else part.mT
    return jax.tree.unflatten(structure, groups)


def muon(implementation: Implementation, **options: Any) -> optax.GradientTransformation:
    """The update at a learning rate of 1. Unpacked, its state is that of `optax.contrib.muon(1, **options)`."""
    momentum = optax_muon(1.0, ns_steps=0, muon_weight_dimension_numbers=_stacks, **options)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = momentum.update(gradient, state, params)
        return _orthogonalized(updates, implementation), state

    return optax.GradientTransformation(momentum.init, update)
