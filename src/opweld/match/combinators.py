"""What a pattern is, and the patterns that are made of others or take no op.

A pattern describes the ops between a value that enters it and a value that leaves. It is matched
forward, from the first, or backward, from the second. Both directions are generators of every way
to match, best first, so backtracking is complete and needs no code of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from opweld.errors import require
from opweld.ir.graph import Node, Value
from opweld.ir.op import Op
from opweld.match.state import MatchState

# Where matching goes on from: a value, or before anything has matched, the op to start with.
Cursor: TypeAlias = Value | Node
Ways: TypeAlias = Iterator[tuple[Cursor, MatchState]]


class Pattern:
    def forward(self, at: Cursor, state: MatchState) -> Ways:
        """Each way to match among the readers of `at`, with the value that comes out."""
        raise NotImplementedError

    def backward(self, at: Cursor, state: MatchState) -> Ways:
        """Each way to match that produces `at`, with the value that goes in."""
        return self.forward(at, state)  # right for patterns that take no op

    @property
    def parts(self) -> Sequence[Pattern]:
        return ()

    @property
    def fewest_ops(self) -> int:
        return sum(part.fewest_ops for part in self.parts)

    @property
    def first_kinds(self) -> tuple[type[Op], ...]:
        """An op of any other kind cannot be the first of a match."""
        return tuple(kind for part in self.parts for kind in part.first_kinds)

    def walk(self) -> Iterator[Pattern]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def __rshift__(self, other: Pattern) -> Pattern:
        """Feed the next op's first input, or any input that may trade places with it."""
        return Chain(self, checked(other))


def checked(pattern: Pattern) -> Pattern:
    hint = "; name a kind of op with having() or op()"
    require(isinstance(pattern, Pattern), f"{pattern!r} is not a pattern{hint}")
    return pattern


@dataclass(frozen=True)
class OneValue(Pattern):
    test: Callable[[Value], object] | None = None
    name: str = ""

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        if not (self.test or self.name):
            yield at, state
            return
        for value in dict.fromkeys(at.inputs) if isinstance(at, Node) else [at]:
            if self.name and state.named.get(self.name, value) is not value:
                continue
            if not self.test or self.test(value):
                yield value, state.naming(self.name, value) if self.name else state


@dataclass(frozen=True)
class Exposed(Pattern):
    def forward(self, at: Cursor, state: MatchState) -> Ways:
        yield at, state.exposing([at]) if isinstance(at, Value) else state


@dataclass(frozen=True)
class Resume(Pattern):
    name: str

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        if self.name in state.named:
            yield state[self.name], state


@dataclass(frozen=True)
class Chain(Pattern):
    first: Pattern
    second: Pattern

    @property
    def parts(self) -> Sequence[Pattern]:
        return self.first, self.second

    @property
    def first_kinds(self) -> tuple[type[Op], ...]:
        return self.first.first_kinds if self.first.fewest_ops else super().first_kinds

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        for middle, after in self.first.forward(at, state):
            yield from self.second.forward(middle, after)

    def backward(self, at: Cursor, state: MatchState) -> Ways:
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

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        for option in self.options:
            yield from option.forward(at, state)

    def backward(self, at: Cursor, state: MatchState) -> Ways:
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

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        return self._rounds(self.body.forward, at, state, 0)

    def backward(self, at: Cursor, state: MatchState) -> Ways:
        return self._rounds(self.body.backward, at, state, 0)

    def _rounds(
        self, once: Callable[[Cursor, MatchState], Ways], at: Cursor, state: MatchState, done: int
    ) -> Ways:
        if done < self.at_most:
            for further, after in once(at, state):
                if after.nodes != state.nodes or done < self.at_least:
                    yield from self._rounds(once, further, after, done + 1)
        if done >= self.at_least:
            yield at, state


@dataclass(frozen=True)
class ParallelRegion(Pattern):
    """A side branch, whose result is an output of the match. The entering value goes on."""

    branch: Pattern

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.branch,)

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        for start in dict.fromkeys(at.inputs) if isinstance(at, Node) else [at]:
            for end, after in self.branch.forward(start, state):
                yield start, after.exposing([end] if isinstance(end, Value) else [])


@dataclass(frozen=True)
class Context(Pattern):
    """Ops that must be there, and stay out of the match. Their names are kept."""

    body: Pattern

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.body,)

    @property
    def fewest_ops(self) -> int:
        return 0

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        return self._look(self.body.forward, at, state)

    def backward(self, at: Cursor, state: MatchState) -> Ways:
        return self._look(self.body.backward, at, state)

    def _look(
        self, match: Callable[[Cursor, MatchState], Ways], at: Cursor, state: MatchState
    ) -> Ways:
        seen = []
        for _, after in match(at, replace(state, nodes=(), looking=True, lenient=False)):
            if after.named not in seen:
                seen.append(after.named)
                yield at, replace(state, named=after.named)
