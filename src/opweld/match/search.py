"""Find a pattern's matches in a graph, and its near misses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opweld.ir.graph import Node, Value
from opweld.match.claims import Claims, Obstacle
from opweld.match.combinators import Pattern
from opweld.match.state import MOST_STEPS, MatchState, Search


@dataclass(frozen=True)
class Match:
    nodes: tuple[Node, ...]  # in order
    result: Value
    named: Mapping[str, Value]
    obstacle: Obstacle | None = None  # of a near miss

    def __getitem__(self, name: str) -> Value:
        return self.named[name]


def matches_at(pattern: Pattern, seed: Node, claims: Claims) -> Iterator[Match]:
    """The sound matches whose first op is `seed`, best first.

    They take no claimed op, hide no value that is read outside, and close no cycle.
    """
    return _matches(pattern, MatchState(Search(claims, seed)))


def best_at(pattern: Pattern, seed: Node, claims: Claims) -> tuple[Match | None, Match | None]:
    """The best match, and a near miss: a larger one that only a single condition rules out."""
    search = Search(claims, seed)
    match = next(_matches(pattern, MatchState(search)), None)
    if search.steps > MOST_STEPS:
        obstacle = Obstacle(seed, "there are too many ways to try")
        return match, Match((), seed.outputs[0], {}, obstacle)
    if not search.obstructed:
        return match, None
    try:
        near = next(_matches(pattern, MatchState(Search(claims, seed), lenient=True)), None)
    except Exception:  # a later test may rely on the very condition that was waived
        near = None
    larger = near and near.obstacle and len(near.nodes) > (len(match.nodes) if match else 0)
    return match, near if larger else None


def _matches(pattern: Pattern, start: MatchState) -> Iterator[Match]:
    for result, found in pattern.forward(start.search.seed, start):
        if isinstance(result, Value) and result.producer in found.nodes:
            if state := _sound(found, result):
                nodes = tuple(sorted(state.nodes, key=state.graph.positions.__getitem__))
                yield Match(nodes, result, state.named, state.waived)


def _sound(state: MatchState, result: Value) -> MatchState | None:
    graph, inside = state.graph, set(state.nodes)
    inner = (v for node in state.nodes if node is not result.producer for v in node.outputs)
    for value in (value for value in inner if value not in state.exposed):
        reader = next((node for node in graph.readers[value] if node not in inside), None)
        if reader or value in graph.results:
            assert value.producer
            use = f"read by {reader}" if reader else "an output of the graph"
            if (waived := state.despite(value.producer, f"its result is also {use}")) is None:
                return None
            state = waived
    if cycle := state.search.claims.detour(state.nodes):
        return state.despite(cycle.node, cycle.reason)
    return state
