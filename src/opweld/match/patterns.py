"""The pattern language.

A pattern describes the ops between a value that enters it and a value that leaves. It is matched
forward, from the first, or backward, from the second. Both directions are generators of every way
to match, best first, so backtracking is complete and needs no code of its own.

    op(MatMul, ...) >> optional(having(BiasAdd)) >> repeat(having(Pointwise), at_most=19)
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from opweld.errors import require
from opweld.ir.graph import Node, Value
from opweld.ir.op import Op
from opweld.match.state import State

# Where matching goes on from: a value, or before anything has matched, the op to start with.
Cursor: TypeAlias = Value | Node
Ways: TypeAlias = Iterator[tuple[Cursor, State]]


class Pattern:
    def forward(self, at: Cursor, state: State) -> Ways:
        """Each way to match among the readers of `at`, with the value that comes out."""
        raise NotImplementedError

    def backward(self, at: Cursor, state: State) -> Ways:
        """Each way to match that produces `at`, with the value that goes in."""
        return self.forward(at, state)  # right for patterns that take no op

    @property
    def parts(self) -> Sequence[Pattern]:
        return ()

    @property
    def fewest_ops(self) -> int:
        return sum(part.fewest_ops for part in self.parts)

    def walk(self) -> Iterator[Pattern]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def __rshift__(self, other: Pattern) -> Pattern:
        """Feed the next op's first input, or any input that may trade places with it."""
        return Chain(self, other)


@dataclass(frozen=True)
class OneOp(Pattern):
    kinds: tuple[type[Op], ...]
    attributes: Mapping[str, Any] | None  # None: the op stays as it is, so any will do
    inputs: tuple[Pattern, ...] = ()
    tests: tuple[Callable[[Node], object], ...] = ()
    port: int | None = 0  # where the entering value goes; None for anywhere
    reads_match: bool = False  # its other inputs may come from inside the match

    def of(self, *inputs: Pattern) -> OneOp:
        """What must produce each input, in order."""
        return replace(self, inputs=inputs)

    def where(self, test: Callable[[Node], object]) -> OneOp:
        return replace(self, tests=(*self.tests, test))

    def at(self, port: int | None) -> OneOp:
        return replace(self, port=port)

    @property
    def parts(self) -> Sequence[Pattern]:
        return self.inputs

    @property
    def fewest_ops(self) -> int:
        return 1 + super().fewest_ops

    def accepts(self, node: Node) -> bool:
        if not isinstance(node.op, self.kinds) or len(node.inputs) < len(self.inputs):
            return False
        for name, wanted in (self.attributes or {}).items():
            if not (
                wanted is ...
                or (wanted(node) if callable(wanted) else getattr(node.op, name) == wanted)
            ):
                return False
        return all(test(node) for test in self.tests)

    def forward(self, at: Cursor, state: State) -> Ways:
        for node in [at] if isinstance(at, Node) else state.graph.readers[at]:
            for _, after in self._take(node, None if isinstance(at, Node) else at, state):
                yield node.outputs[0], after

    def backward(self, at: Cursor, state: State) -> Ways:
        if isinstance(at, Value) and at.producer and at.producer.outputs[0] is at:
            if at.producer in state.graph.positions:
                yield from self._take(at.producer, None, state)

    def _take(self, node: Node, entering: Value | None, state: State) -> Ways:
        if not (self.accepts(node) and state.is_free(node)):
            return
        for inputs in _orders(node):
            if entering is not None and entering not in (
                inputs if self.port is None else inputs[self.port :][:1]
            ):
                continue
            unnamed = [value for value in inputs[len(self.inputs) :] if value is not entering]
            if not self.reads_match and any(value.producer in state.nodes for value in unnamed):
                continue
            for after in _match_inputs(self.inputs, inputs, state.taking(node)):
                yield inputs[self.port or 0] if inputs else node, after
            if entering is not None and not self.inputs:
                return  # the other order would find the same match again


def _orders(node: Node) -> Iterator[tuple[Value, ...]]:
    yield node.inputs
    if node.op.either_order:
        (i, j), swapped = node.op.either_order, list(node.inputs)
        swapped[i], swapped[j] = swapped[j], swapped[i]
        if swapped[i] is not swapped[j]:
            yield tuple(swapped)


def _match_inputs(
    patterns: Sequence[Pattern], values: Sequence[Value], state: State
) -> Iterator[State]:
    if not patterns:
        yield state
        return
    for _, after in patterns[0].backward(values[0], state):
        yield from _match_inputs(patterns[1:], values[1:], after)


@dataclass(frozen=True)
class OneValue(Pattern):
    test: Callable[[Value], object] | None = None
    name: str = ""

    def forward(self, at: Cursor, state: State) -> Ways:
        if isinstance(at, Node):
            if not (self.test or self.name):
                yield at, state
        elif not self.test or self.test(at):
            if not self.name or state.named.get(self.name, at) is at:
                yield at, state.naming(self.name, at) if self.name else state


@dataclass(frozen=True)
class Chain(Pattern):
    first: Pattern
    second: Pattern

    @property
    def parts(self) -> Sequence[Pattern]:
        return self.first, self.second

    def forward(self, at: Cursor, state: State) -> Ways:
        for middle, after in self.first.forward(at, state):
            yield from self.second.forward(middle, after)

    def backward(self, at: Cursor, state: State) -> Ways:
        for middle, after in self.second.backward(at, state):
            yield from self.first.backward(middle, after)


@dataclass(frozen=True)
class Either(Pattern):
    options: tuple[Pattern, ...]

    @property
    def parts(self) -> Sequence[Pattern]:
        return self.options

    @property
    def fewest_ops(self) -> int:
        return min(option.fewest_ops for option in self.options)

    def forward(self, at: Cursor, state: State) -> Ways:
        for option in self.options:
            yield from option.forward(at, state)

    def backward(self, at: Cursor, state: State) -> Ways:
        for option in self.options:
            yield from option.backward(at, state)


@dataclass(frozen=True)
class Repeat(Pattern):
    body: Pattern
    at_least: int
    at_most: int

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.body,)

    @property
    def fewest_ops(self) -> int:
        return self.at_least * self.body.fewest_ops

    def forward(self, at: Cursor, state: State) -> Ways:
        return self._rounds(self.body.forward, at, state, 0)

    def backward(self, at: Cursor, state: State) -> Ways:
        return self._rounds(self.body.backward, at, state, 0)

    def _rounds(
        self, once: Callable[[Cursor, State], Ways], at: Cursor, state: State, done: int
    ) -> Ways:
        if done < self.at_most:
            for further, after in once(at, state):
                if after.nodes != state.nodes or done < self.at_least:
                    yield from self._rounds(once, further, after, done + 1)
        if done >= self.at_least:
            yield at, state


@dataclass(frozen=True)
class Subgraph(Pattern):
    """Any graph of acceptable ops that descends from the entering value, the largest first.

    One that hides no value must hold every descendant up to its result, so the only candidates are
    the prefixes of the descendants in order.
    """

    member: OneOp
    at_most: int

    def forward(self, at: Cursor, state: State) -> Ways:
        ways: list[tuple[Cursor, State]] = [(at, state)]
        waiting = [] if isinstance(at, Node) else [(n.serial, n) for n in state.graph.readers[at]]
        seen = {node for _, node in waiting}
        while waiting and len(ways) <= self.at_most:
            _, node = heapq.heappop(waiting)
            if not (self.member.accepts(node) and state.is_free(node)):
                break
            state = state.taking(node)
            ways.append((node.outputs[0], state))
            for reader in (r for value in node.outputs for r in state.graph.readers[value]):
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(waiting, (reader.serial, reader))
        return reversed(ways)

    def backward(self, at: Cursor, state: State) -> Ways:
        return Repeat(self.member, 0, self.at_most).backward(at, state)

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.member,)

    @property
    def fewest_ops(self) -> int:
        return 0


def op(kind: type[Op], **attributes: Any) -> OneOp:
    """An op that the match will replace, so the pattern must account for every attribute.

    Give each a value, a test of the node, or `...` if the replacement is right for any.
    """
    missing, unknown = kind.attributes.keys() - attributes, attributes.keys() - kind.attributes
    require(not unknown, f"{kind.__name__} has no attribute {', '.join(sorted(unknown))}")
    require(
        not missing, f"a pattern for {kind.__name__} must account for {', '.join(sorted(missing))}"
    )
    return OneOp((kind,), attributes)


def having(*kinds: type[Op], reads_match: bool = False) -> OneOp:
    """An op of one of these kinds or traits, which is kept with its attributes as they are."""
    return OneOp(kinds, None, reads_match=reads_match)


def anything(test: Callable[[Value], object] | None = None) -> Pattern:
    """Any value, or any that passes the test."""
    return OneValue(test)


def named(name: str, test: Callable[[Value], object] | None = None) -> Pattern:
    """A value to refer to later. Every use of one name must meet the same value."""
    return OneValue(test, name)


def either(*options: Pattern) -> Pattern:
    return Either(options)


def repeat(body: Pattern, *, at_least: int = 0, at_most: int) -> Pattern:
    """As many rounds as will match, giving them back one by one if the rest does not."""
    return Repeat(body, at_least, at_most)


def optional(body: Pattern) -> Pattern:
    return Repeat(body, 0, 1)


def subgraph(member: OneOp, *, at_most: int) -> Pattern:
    return Subgraph(member, at_most)
