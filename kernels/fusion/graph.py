"""A JAX function as one flat list of primitives, with calls inlined, repeats merged and dead code dropped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Once derivatives and batching are done with, these only call the jaxpr in the given parameter.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


@dataclass(eq=False)
class Var:
    aval: Any
    node: "Node | None" = None
    value: Any = None
    """Of a literal, or of an array that the function closes over."""
    is_literal: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape


@dataclass(eq=False)
class Node:
    equation: core.JaxprEqn
    inputs: list[Var]
    outputs: list[Var] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def bind(self, values: dict[Var, Any]) -> None:
        """Hands the primitive to JAX, and adds its results to `values`."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*read(self.inputs, values), **primitive.get_bind_params(self.params))
        values.update(zip(self.outputs, results if primitive.multiple_results else [results], strict=True))


def read(variables: Iterable[Var], values: dict[Var, Any]) -> list[Any]:
    return [values[var] if var.value is None else var.value for var in variables]


def in_order[T](roots: Iterable[T], needs: Callable[[T], Iterable[T]], seen: set[T]) -> Iterator[T]:
    """Each root that is not in `seen`, after all that it needs. Networks are too deep for recursion."""
    stack: list[tuple[Any, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        item = next((each for each in stack[-1][1] if each not in seen), None)
        if item is not None:
            seen.add(item)
            stack.append((item, iter(needs(item))))
        elif (done := stack.pop()[0]) is not None:
            yield done


def producers(variables: Iterable[Var]) -> list[Node]:
    return [var.node for var in variables if var.node]


class Graph:
    """`function(*arguments)`, traced. Arguments and results are pytrees of arrays."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._made: dict[Any, Any] = {}
        self._all: list[Node] = []
        self.inputs = [Var(aval) for aval in traced.in_avals]
        self.outputs, self.structure = self._inline(traced, self.inputs), jax.tree.structure(shapes)
        roots = [*producers(self.outputs), *(node for node in self._all if node.equation.effects)]
        live = set(in_order(roots, lambda node: producers(node.inputs), set()))
        self.nodes = [node for node in self._all if node in live]

    def _inline(self, traced: Any, arguments: Sequence[Var]) -> list[Var]:
        jaxpr = traced.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {var: Var(var.aval, value=value) for var, value in zip(jaxpr.constvars, traced.consts, strict=True)}

        def find(atom: Any) -> Var:
            if not isinstance(atom, core.Literal):
                return known[atom]
            key = id(atom) if np.ndim(atom.val) else (atom.aval, repr(atom.val))
            return self._made.setdefault(key, Var(atom.aval, value=atom.val, is_literal=True))

        for equation in jaxpr.eqns:
            inputs, name = list(map(find, equation.invars)), equation.primitive.name
            if name in _CALLS and _CALLS[name] in equation.params:
                results = self._inline(equation.params[_CALLS[name]], inputs)
            else:
                results = inputs if name == "stop_gradient" else self._node(equation, inputs).outputs
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(find, jaxpr.outvars))

    def _node(self, equation: core.JaxprEqn, inputs: list[Var]) -> Node:
        key = id(equation) if equation.effects else (equation.primitive, *equation.params.values())
        if equation.effects or (key, *inputs) not in self._made:
            node = self._made[key, *inputs] = Node(equation, inputs)
            node.outputs = [Var(var.aval, node) for var in equation.outvars]
            self._all.append(node)
        return self._made[key, *inputs]
