"""Optax's Muon (Jordan et al. 2024), with matrices of one shape orthogonalised together.

Optax takes them one at a time, which is hundreds of small products a step. They cannot keep a CPU's cores busy, and
on an accelerator each is a launch.
"""

from collections import defaultdict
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


def _is_hidden_matrix(leaf: Array) -> bool:
    """What Muon takes from Adam: thin matrices gain nothing, and wide ones would cost more than the step itself."""
    return leaf.ndim == 2 and all(size in _SIZES for size in leaf.shape)


def hidden_matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: MuonDimensionNumbers() if _is_hidden_matrix(leaf) else None, params)


def _newton_schulz(matrices: Array, _: Array) -> Array:
    """(G, M, N) with M ≤ N: one step that takes singular values in (0, 1] towards 1."""
    a, b, c = _COEFFICIENTS
    gram = jnp.einsum("gik,gjk->gij", matrices, matrices)
    return a * matrices + (b * gram + c * jnp.einsum("gik,gjk->gij", gram, gram)) @ matrices


def _orthogonalized(updates: Any, implementation: Implementation) -> Any:
    leaves, structure = jax.tree.flatten(updates)
    by_shape = defaultdict(list)
    for i, leaf in enumerate(leaves):
        if _is_hidden_matrix(leaf):
            by_shape[tuple(sorted(leaf.shape))].append(i)
    for shape, members in by_shape.items():
        stack = jnp.stack([leaves[i] if leaves[i].shape == shape else leaves[i].T for i in members])
        # Optax has given each a norm of 1 and then its step size, which is put back afterwards.
        size = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + 1e-20
        stack = size * fusion.fold(implementation, _newton_schulz, stack / size, jnp.arange(_STEPS))
        for i, matrix in zip(members, stack, strict=True):
            leaves[i] = matrix if leaves[i].shape == shape else matrix.T
    return jax.tree.unflatten(structure, leaves)


def muon(implementation: Implementation, **options: Any) -> optax.GradientTransformation:
    """The update at a learning rate of 1. Its state is that of `optax.contrib.muon(1, **options)`."""
    momentum = optax_muon(1.0, ns_steps=0, muon_weight_dimension_numbers=hidden_matrices, **options)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = momentum.update(gradient, state, params)
        return _orthogonalized(updates, implementation), state

    return optax.GradientTransformation(momentum.init, update)
