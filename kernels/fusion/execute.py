"""Runs a traced function through its fused kernels and XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from ..fusion.graph import Graph, Node, Var, read
from ..fusion.plan import Region, plan
from ..fusion.rules import Rules
from ..fusion.translate import Translator

_MOST_PRECOMPUTED = 2**18  # Numbers in one array, over all steps of a loop.


def _run(nodes: Sequence[Node], graph: Graph, values: dict[Var, Any]) -> Any:
    rules, steps = plan(nodes, graph.outputs)
    tiles: dict[Var, Array] = {}
    for step in steps:
        if isinstance(step, Region):
            Translator(rules, step, values, tiles).run()
        else:
            step.bind(values)
    return jax.tree.unflatten(graph.structure, read(graph.outputs, values))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with its pointwise parts in kernels."""
    graph = Graph(function, *arguments)
    return _run(graph.nodes, graph, dict(zip(graph.inputs, jax.tree.leaves(arguments), strict=True)))


def fold(step: Callable[[Array, Any], Array], state: Array, steps: Any) -> Array:
    """`state = step(state, row)` for each row of the arrays `steps`, with its pointwise parts in kernels.

    What does not depend on the state is computed before the loop: once, or for all rows at once. In a sampler that is
    the whole embedding of the time, which would otherwise be dozens of tiny products at every step.
    """
    graph = Graph(step, state, jax.tree.map(lambda rows: rows[0], steps))
    own, *given = graph.inputs
    count, placed = len(jax.tree.leaves(steps)[0]), Rules(graph.nodes).placed
    fixed: dict[Var, Any] = {}
    by_row, precomputed, looped = dict.fromkeys(given), [], []
    for node in graph.nodes:
        varying = [var for var in node.inputs if var.value is None and var not in fixed]
        simple = not (node in placed or node.equation.effects or any(True for _ in core.jaxprs_in_params(node.params)))
        small = all(count * var.aval.size <= _MOST_PRECOMPUTED for var in node.outputs)
        if simple and not varying:
            node.bind(fixed)
        elif simple and small and all(var in by_row for var in varying):
            by_row |= dict.fromkeys(node.outputs)
            precomputed.append(node)
        else:
            looped.append(node)
    used = {*graph.outputs, *(var for node in looped for var in node.inputs)}
    handed = [var for var in by_row if var in used]

    def precompute(row: Any) -> list[Array]:
        values = fixed | dict(zip(given, jax.tree.leaves(row), strict=True))
        for node in precomputed:
            node.bind(values)
        return read(handed, values)

    def body(state: Array, row: list[Array]) -> tuple[Array, None]:
        return _run(looped, graph, fixed | {own: state} | dict(zip(handed, row, strict=True))), None

    return lax.scan(body, state, jax.vmap(precompute)(steps), length=count)[0]
