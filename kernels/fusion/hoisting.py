"""Takes out of a loop whatever does not depend on its state. XLA leaves that in, on a CPU and on a GPU."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from .graph import Graph, Node, Var, read

_MOST_PRECOMPUTED = 2**18  # Numbers in one array, over all steps of a loop.


def _run_plainly(nodes: Sequence[Node], graph: Graph, values: dict[Var, Any]) -> Any:
    for node in nodes:
        node.bind(values)
    return jax.tree.unflatten(graph.structure, read(graph.outputs, values))


def _large_broadcasts(nodes: Sequence[Node]) -> Container[Node]:
    """Within the loop they are fused and never stored."""
    return {node for node in nodes if node.name == "broadcast_in_dim" and node.outputs[0].aval.size > _MOST_PRECOMPUTED}


def fold(
    step: Callable[[Array, Any], Array],
    state: Array,
    steps: Any,
    run: Callable[[Sequence[Node], Graph, dict[Var, Any]], Any] = _run_plainly,
    staying: Callable[[Sequence[Node]], Container[Node]] = _large_broadcasts,
) -> Array:
    """`state = step(state, row)` for each row of the arrays `steps`. It cannot be differentiated.

    What does not depend on the state is computed before the loop: once, or for all rows at once. In a sampler that is
    the weights in bfloat16, and the whole embedding of the time. `run` evaluates the rest, and the `staying` nodes.
    """
    graph = Graph(step, state, jax.tree.map(lambda rows: rows[0], steps))
    own, *given = graph.inputs
    count, stay = len(jax.tree.leaves(steps)[0]), staying(graph.nodes)
    fixed: dict[Var, Any] = {}
    by_row, precomputed, looped = dict.fromkeys(given), [], []
    for node in graph.nodes:
        varying = [var for var in node.inputs if var.value is None and var not in fixed]
        simple = not (node in stay or node.equation.effects or any(True for _ in core.jaxprs_in_params(node.params)))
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
        return run(looped, graph, fixed | {own: state} | dict(zip(handed, row, strict=True))), None

    return lax.scan(body, state, jax.vmap(precompute)(steps), length=count)[0]
