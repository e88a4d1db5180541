"""A match in the making."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opweld.ir.graph import IRGraph, Node, Value
from opweld.match.claims import Claims, Obstacle

# Ops that one search may try. Backtracking over a lattice of fan-outs is exponential, and a bound
# for each seed keeps the whole linear. The catalogue needs a few hundred at most.
MOST_STEPS = 4096


@dataclass
class Search:
    """What all the attempts from one seed share."""

    claims: Claims
    seed: Node
    steps: int = 0
    obstructed: bool = False  # some attempt failed a condition, so there may be a near miss


@dataclass(frozen=True)
class MatchState:
    """Never changed, so backtracking is just going on from an earlier one.

    Tests of a pattern may read `nodes`, which are in the order that they matched in, `graph`, and
    named values as `state["name"]`.
    """

    search: Search
    nodes: tuple[Node, ...] = ()
    named: Mapping[str, Value] = field(default_factory=dict)
    exposed: frozenset[Value] = frozenset()  # inner values that may be read outside
    lenient: bool = False  # one condition may still be waived, to find a near miss
    waived: Obstacle | None = None
    looking: bool = False  # at context, which may belong to another match

    def __getitem__(self, name: str) -> Value:
        return self.named[name]

    @property
    def graph(self) -> IRGraph:
        return self.search.claims.graph

    def readers(self, at: Value | Node) -> Sequence[Node]:
        """The ops that may come next. The first is always the seed."""
        if isinstance(at, Node):
            return [at]
        return self.graph.readers[at] if self.nodes or self.looking else [self.search.seed]

    def taking(self, node: Node) -> MatchState | None:
        """With one more op, unless it is not to be had."""
        self.search.steps += 1
        if node in self.nodes or self.search.steps > MOST_STEPS:
            return None
        state = replace(self, nodes=(*self.nodes, node))
        if node in self.search.claims and not self.looking:
            return state.despite(node, "it is already in another partition")
        return state

    def despite(self, node: Node, reason: str) -> MatchState | None:
        """A condition has failed. Only the search for a near miss goes on, and only once."""
        self.search.obstructed = True
        if not self.lenient:
            return None
        return replace(self, lenient=False, waived=Obstacle(node, reason))

    def naming(self, name: str, value: Value) -> MatchState:
        return replace(self, named={**self.named, name: value})

    def exposing(self, values: Iterable[Value]) -> MatchState:
        return replace(self, exposed=self.exposed.union(values))
