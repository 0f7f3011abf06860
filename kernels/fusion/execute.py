"""Runs a traced function through its fused kernels and XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from ..fusion.graph import Graph, Node, Var, read
from ..fusion.plan import Region, plan
from ..fusion.rules import Rules
from ..fusion.translate import Translator
from . import hoisting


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
    """`hoisting.fold`, with the loop's pointwise parts in kernels."""
    return hoisting.fold(step, state, steps, _run, lambda nodes: Rules(nodes).placed)
