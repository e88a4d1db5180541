"""The pattern of a single op: its kind, its conditions, and what feeds it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opweld.errors import require
from opweld.ir.graph import Node, Value
from opweld.ir.op import Op
from opweld.match.combinators import Cursor, Pattern, Ways, checked
from opweld.match.state import MatchState


@dataclass(frozen=True)
class OneOp(Pattern):
    kinds: tuple[type[Op], ...]
    attributes: Mapping[str, Any] | None  # None: the op stays as it is, so any will do
    inputs: tuple[Pattern, ...] = ()
    rest: Pattern | None = None  # for each input after those
    excluded: tuple[type[Op], ...] = ()
    tests: tuple[Callable[[Node], object], ...] = ()
    relations: tuple[Callable[[Node, MatchState], object], ...] = ()
    port: int | None = 0  # where the entering value goes; None for anywhere
    result: int = 0  # the output that leaves
    exposed: tuple[int, ...] | None = ()  # outputs that may be read outside; None for all
    reads_match: bool = False  # its other inputs may come from inside the match

    def of(self, *inputs: Pattern, rest: Pattern | None = None) -> OneOp:
        """What must produce each input, in order, and each of any number of further ones."""
        return replace(self, inputs=tuple(map(checked, inputs)), rest=rest and checked(rest))

    def but(self, *kinds: type[Op]) -> OneOp:
        """Not of these kinds."""
        return replace(self, excluded=(*self.excluded, *checked_kinds(kinds)))

    def where(self, test: Callable[[Node], object]) -> OneOp:
        """A condition on the op."""
        require(callable(test), f"where() takes a function of a node, not {test!r}")
        return replace(self, tests=(*self.tests, test))

    def given(self, test: Callable[[Node, MatchState], object]) -> OneOp:
        """A condition on the op and the match so far."""
        require(callable(test), f"given() takes a function of a node and a match, not {test!r}")
        return replace(self, relations=(*self.relations, test))

    def at(self, port: int | None) -> OneOp:
        """The input that the entering value feeds, or None for any."""
        return replace(self, port=port)

    def giving(self, port: int) -> OneOp:
        """The output that leaves."""
        return replace(self, result=port)

    def exposing(self, *ports: int) -> OneOp:
        """These outputs, or by default all, may also be read outside the match."""
        return replace(self, exposed=ports or None)

    @property
    def parts(self) -> Sequence[Pattern]:
        return (*self.inputs, self.rest) if self.rest else self.inputs

    @property
    def fewest_ops(self) -> int:
        return 1 + sum(pattern.fewest_ops for pattern in self.inputs)

    @property
    def first_kinds(self) -> tuple[type[Op], ...]:
        return self.kinds

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        for node in state.readers(at):
            for _, after in self.take(node, None if isinstance(at, Node) else at, state):
                yield node.outputs[self.result], after

    def backward(self, at: Cursor, state: MatchState) -> Ways:
        if isinstance(at, Value) and at.producer and at.producer in state.graph.positions:
            if at in at.producer.outputs[self.result : self.result + 1]:
                yield from self.take(at.producer, None, state)

    def fits(self, node: Node) -> bool:
        """Whether the op is of the right kind, and has the ports that are spoken of."""
        return (
            isinstance(node.op, self.kinds)
            and not isinstance(node.op, self.excluded)
            and len(node.inputs) >= len(self.inputs)
            and len(node.outputs) > self.result
        )

    def take(self, node: Node, entering: Value | None, state: MatchState) -> Ways:
        """Each way to match this very op, with the value that goes in."""
        if not self.fits(node) or (taken := self._admit(node, state)) is None:
            return
        for inputs in _orders(node):
            allowed = inputs if self.port is None else inputs[self.port :][:1]
            if entering is not None and entering not in allowed:
                continue
            patterns = [*self.inputs, *([self.rest] if self.rest else []) * len(inputs)]
            unnamed = [value for value in inputs[len(patterns) :] if value is not entering]
            if not self.reads_match and any(value.producer in state.nodes for value in unnamed):
                continue
            for after in _match_inputs(list(zip(patterns, inputs, strict=False)), taken):
                yield entering or next(iter(allowed), node), after
            if entering is not None and not self.parts:
                return  # the other order would find the same match again

    def _admit(self, node: Node, state: MatchState) -> MatchState | None:
        taken = state.taking(node)
        if taken and (reason := self._objection(node, state)):
            taken = taken.despite(node, reason)
        if taken and self.exposed != ():
            ports = self.exposed or range(len(node.outputs))
            taken = taken.exposing(v for port, v in enumerate(node.outputs) if port in ports)
        return taken

    def _objection(self, node: Node, state: MatchState) -> str | None:
        """The first condition that the op fails."""
        for name, wanted in (self.attributes or {}).items():
            found = getattr(node.op, name)
            if not (wanted is ... or (wanted(node) if callable(wanted) else found == wanted)):
                return _wrong_attribute(name, found, wanted)
        if self.attributes is not None and self.inputs and not self.rest:
            required = sum(not port.optional for port in node.op.ports.inputs)
            if len(node.inputs) > max(len(self.inputs), required):
                return f"it has {len(node.inputs)} inputs, not {len(self.inputs)}"
        for test in self.tests:
            if not test(node):
                return _unmet(test)
        for relation in self.relations:
            if not relation(node, state):
                return _unmet(relation)
        return None


def checked_kinds(kinds: Sequence[type[Op]]) -> tuple[type[Op], ...]:
    for kind in kinds:
        valid = isinstance(kind, type) and issubclass(kind, Op)
        require(valid, f"{kind!r} is not a kind of op; give a class, such as ops.ReLU")
    return tuple(kinds)


def _orders(node: Node) -> Iterator[tuple[Value, ...]]:
    yield node.inputs
    if node.op.either_order:
        (i, j), swapped = node.op.either_order, list(node.inputs)
        swapped[i], swapped[j] = swapped[j], swapped[i]
        if swapped[i] is not swapped[j]:
            yield tuple(swapped)


def _match_inputs(
    pairs: Sequence[tuple[Pattern, Value]], state: MatchState
) -> Iterator[MatchState]:
    """Depth first, on a stack of its own, since an op may have thousands of inputs."""
    stack: list[Ways] = [iter([(state.search.seed, state)])]
    while stack:
        if (way := next(stack[-1], None)) is None:
            stack.pop()
        elif len(stack) > len(pairs):
            yield way[1]
        else:
            pattern, value = pairs[len(stack) - 1]
            stack.append(pattern.backward(value, way[1]))


def _wrong_attribute(name: str, found: object, wanted: Any) -> str:
    objection = f"so {_unmet(wanted)}" if callable(wanted) else f"not {wanted!r}"
    return f"{name} is {found!r}, {objection}"


def _unmet(test: Callable[..., object]) -> str:
    """A test is known by its name and its docstring's first line, and a lambda by its place."""
    if not inspect.isfunction(test):
        return f"it fails {test!r}"
    if test.__name__ == "<lambda>":
        code = test.__code__
        return f"it fails the test at {Path(code.co_filename).name}:{code.co_firstlineno}"
    summary = (test.__doc__ or "").strip().partition("\n")[0].rstrip(".")
    reason = f" ({summary[:1].lower()}{summary[1:]})" if summary else ""
    return f"it fails {test.__name__}{reason}"
