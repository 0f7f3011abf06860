"""Cuts a graph into kernels, each of which takes a tile of points through as many primitives as it can."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlpcm_jax.kernels.fusion.graph import Node, Var, in_order
from mlpcm_jax.kernels.fusion.rules import Points, Rules, features

_RECOMPUTE = 1.3  # A value is computed again, and not kept, if that reads at most so many times its own size.


@dataclass(eq=False)
class Region:
    """What one kernel does."""

    points: Points
    results: list[Var] = field(default_factory=list)
    """What it writes as ordinary arrays."""
    nodes: list[Node] = field(default_factory=list)
    """What it computes, in order."""
    kept: dict[Var, None] = field(default_factory=dict)
    """What it writes as tiles, for a later kernel over the same points."""


def plan(nodes: Sequence[Node], outputs: Sequence[Var]) -> tuple[Rules, list[Node | Region]]:
    """The kernels and the primitives that XLA runs, in an order in which they can.

    A value's stage is how many kernels must run, one after another, before it can be computed. The arrays that are
    needed in memory make one kernel for each stage and set of points. Everything else is computed by the first kernel
    that needs it.
    """
    rules, stage, needed = Rules(nodes), {}, {}  # type: ignore[var-annotated]

    def is_heavy(node: Node | None) -> bool:
        return node in rules.placed and rules.placed[node].heavy  # type: ignore[index]

    def in_memory(var: Var) -> int:
        if is_heavy(var.node):
            needed[var] = None
        return stage.get(var.node, 0) + is_heavy(var.node)

    for node in nodes:
        if placed := rules.placed.get(node):
            stages = (stage[u.var.node] if rules.is_fused(u, placed.points) else in_memory(u.var) for u in placed.uses)
        else:
            stages = (in_memory(var) for var in node.inputs)
        stage[node] = max(stages, default=0)
    for var in outputs:
        in_memory(var)

    order = {node: i for i, node in enumerate(nodes)}
    regions: dict[int, dict[Points, Region]] = defaultdict(dict)
    for var in sorted(needed, key=lambda var: order[var.node]):
        points = rules.placed[var.node].points
        regions[stage[var.node]].setdefault(points, Region(points)).results.append(var)

    steps: list[Node | Region] = []
    worth_keeping, first_in = _worth_keeping(rules), {}  # type: ignore[var-annotated]
    for number in range(max(stage.values(), default=0) + 1):
        # XLA also gets the light primitives that kernels repeat, and drops those that it does not need.
        steps += [node for node in nodes if stage[node] == number and not is_heavy(node)]
        for region in regions[number].values():

            def operands(node: Node, region: Region = region) -> list[Node]:
                computed = []
                for var in (use.var for use in rules.placed[node].uses if rules.is_fused(use, region.points)):
                    if var.node not in first_in or var.node not in worth_keeping:
                        computed.append(var.node)
                    elif var not in needed:
                        first_in[var.node].kept[var] = None
                return computed  # type: ignore[return-value]

            region.nodes = list(in_order((var.node for var in region.results), operands, set()))  # type: ignore[misc]
            first_in = dict.fromkeys(region.nodes, region) | first_in
            steps.append(region)
    return rules, steps


def _worth_keeping(rules: Rules) -> set[Node]:
    """The values that a later kernel, such as the backward pass, should read and not compute again."""
    kept: set[Node] = set()
    reads: dict[Node, dict[Var, int]] = {}
    for node, placed in rules.placed.items():
        if not placed.axis:
            continue
        reads[node] = {}
        for use in placed.uses:
            if rules.is_fused(use, placed.points) and use.var.node not in kept:
                reads[node] |= reads[use.var.node]  # type: ignore[index]
            elif use.axis and use.shape[use.axis] > 1:
                reads[node][use.var] = math.prod(features(use.shape, use.axis))
        size = sum(math.prod(features(var.shape, placed.axis)) for var in node.outputs)
        sources = [node, *(var.node for var in node.inputs if node.name in ("add", "add_any"))]
        is_product = any(source in rules.placed and source.name == "dot_general" for source in sources)  # type: ignore[union-attr]
        if is_product or node in rules.compared or sum(reads[node].values()) > _RECOMPUTE * size:
            kept.add(node)
    return kept
