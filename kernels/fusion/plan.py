"""Cuts a graph into kernels, each of which takes a tile of points through as many primitives as it can."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..fusion.graph import Node, Var, in_order, producers
from ..fusion.rules import Points, Rules, features

_RECOMPUTE = 1.3  # A value is computed again, and not kept, if that reads at most so many times its own size.


@dataclass(eq=False)
class Region:
    """What one kernel does."""

    points: Points
    results: list[Var] = field(default_factory=list)
    """What it writes as ordinary arrays."""
    nodes: list[Node] = field(default_factory=list)
    """What it computes, in order."""
    kept: set[Var] = field(default_factory=set)
    """What it writes as tiles, for a later kernel over the same points."""


def _stages(nodes: Sequence[Node], outputs: Sequence[Var], rules: Rules) -> tuple[dict[Any, int], set[Var]]:
    """How many kernels must run in turn before each node can, and which of the kernels' values are needed as arrays."""
    stage: dict[Any, int] = {}
    needed: set[Var] = set()

    def as_array(var: Var) -> int:
        if rules.is_heavy(var.node):
            needed.add(var)
        return stage.get(var.node, 0) + rules.is_heavy(var.node)

    for node in nodes:
        if placed := rules.placed.get(node):
            stage[node] = max(
                stage[u.var.node] if rules.is_fused(u, placed.points) else as_array(u.var) for u in placed.uses
            )
        else:
            stage[node] = max(map(as_array, node.inputs), default=0)
    for var in outputs:
        as_array(var)
    return stage, needed


def _worth_keeping(rules: Rules) -> set[Any]:
    """The nodes whose values a later kernel, such as the backward pass, should read and not compute again."""
    kept: set[Any] = set()
    reads: dict[Any, dict[Var, int]] = {}
    products = {node for node in rules.placed if node.name == "dot_general"}
    for node, placed in rules.placed.items():
        if not placed.axis:
            continue
        reads[node] = {}
        for use in placed.uses:
            if rules.is_fused(use, placed.points) and use.var.node not in kept:
                reads[node] |= reads[use.var.node]
            elif use.axis and use.shape[use.axis] > 1:
                reads[node][use.var] = math.prod(features(use.shape, use.axis))
        size = sum(math.prod(features(var.shape, placed.axis)) for var in node.outputs)
        adds_to_product = node.name in ("add", "add_any") and any(var.node in products for var in node.inputs)
        if (
            node in products
            or adds_to_product
            or node in rules.compared
            or sum(reads[node].values()) > _RECOMPUTE * size
        ):
            kept.add(node)
    return kept


def plan(nodes: Sequence[Node], outputs: Sequence[Var]) -> tuple[Rules, list[Node | Region]]:
    """The kernels and the primitives that XLA runs, in an order in which they can.

    The values that are needed as arrays make one kernel for each stage and set of points. Everything else is computed
    by the first kernel that needs it.
    """
    rules = Rules(nodes)
    (stage, needed), worth_keeping = _stages(nodes, outputs, rules), _worth_keeping(rules)
    first_in: dict[Any, Region] = {}

    def to_compute(points: Points, node: Node) -> Iterator[Any]:
        for var in (use.var for use in rules.placed[node].uses if rules.is_fused(use, points)):
            if var.node not in first_in or var.node not in worth_keeping:
                yield var.node
            elif var not in needed:
                first_in[var.node].kept.add(var)

    steps: list[Node | Region] = []
    for _, group in itertools.groupby(sorted(nodes, key=stage.__getitem__), stage.get):
        regions: dict[Points, Region] = {}
        for node in group:
            if not rules.is_heavy(node):  # Kernels repeat the light ones that they need, and XLA drops the unused.
                steps.append(node)
            elif results := [var for var in node.outputs if var in needed]:
                points = rules.placed[node].points
                regions.setdefault(points, Region(points)).results.extend(results)
        for points, region in regions.items():
            region.nodes = list(in_order(producers(region.results), functools.partial(to_compute, points), set()))
            first_in.update({node: region for node in region.nodes if node not in first_in})
            steps.append(region)
    return rules, steps
