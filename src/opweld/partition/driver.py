"""Split a graph into partitions.

Fusions take turns by priority. Each tries its patterns at every free op, in order, and claims the
best match there. A search is bounded and stays near its seed, so time grows with the graph's size.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from opweld.ir.graph import IRGraph, Node, Value
from opweld.match.claims import Claims, is_needed_outside
from opweld.match.patterns import Pattern
from opweld.match.search import Match, best_at
from opweld.ops.markers import Wildcard
from opweld.partition.definition import Engine, Fusion
from opweld.partition.registry import chosen
from opweld.support.log import log


@dataclass(frozen=True)
class OpGroup:
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    fusion: Fusion | None = None  # None for an op that no pattern took
    pattern: Pattern | None = None  # which of the fusion's
    near_misses: tuple[str, ...] = ()  # of the patterns that started at one of its ops


def partition(
    graph: IRGraph, fusions: Iterable[Fusion] | None = None, engine: Engine = "cpu"
) -> list[OpGroup]:
    """Partitions that hold each op once, producers first. With no fusions, each op has its own."""
    claims = Claims(graph)
    makers: dict[Node, tuple[Fusion, Pattern]] = {}
    misses = defaultdict[Node, list[tuple[Fusion, Match]]](list)
    for node in graph.nodes:
        if isinstance(node.op, Wildcard):  # the caller's to run, so no pattern may take it
            claims.add((node,))
    for fusion in chosen(fusions, engine):
        for seed, patterns in _seeds(fusion, claims):
            pattern, match, near = _first_match(patterns, seed, claims)
            if near:
                misses[seed].append((fusion, near))
            if match and pattern:
                claims.add(match.nodes)
                makers[match.nodes[-1]] = fusion, pattern
                log.info("%s takes %s", fusion.name, list(match.nodes))

    def finished(nodes: tuple[Node, ...]) -> OpGroup:
        inside = set(nodes)
        made = (value for node in nodes for value in node.outputs)
        outputs = tuple(value for value in made if is_needed_outside(value, inside, graph))
        lost = (miss for node in nodes for miss in misses.get(node, ()))
        notes = tuple(_in_words(f, m) for f, m in lost if not (m.nodes and inside >= set(m.nodes)))
        for note in notes:
            log.debug("near miss: %s", note)
        fusion, pattern = makers.get(nodes[-1], (None, None))
        return OpGroup(nodes, outputs, fusion, pattern, notes)

    return [finished(nodes) for nodes in _in_order(claims)]


def _seeds(fusion: Fusion, claims: Claims) -> Iterator[tuple[Node, list[Pattern]]]:
    """Each free op, with the patterns that can start there and fit in what is left."""
    facts = [(pattern, pattern.first_kinds, pattern.fewest_ops) for pattern in fusion.patterns]
    nodes = claims.graph.nodes
    for seed in nodes:
        if seed not in claims:
            free = len(nodes) - len(claims)
            if found := [p for p, kinds, n in facts if n <= free and isinstance(seed.op, kinds)]:
                yield seed, found


def _first_match(
    patterns: Sequence[Pattern], seed: Node, claims: Claims
) -> tuple[Pattern | None, Match | None, Match | None]:
    """The first pattern that matches, its match, and the first near miss."""
    first_near = None
    for pattern in patterns:
        match, near = best_at(pattern, seed, claims)
        first_near = first_near or near
        if match:
            return pattern, match, first_near
    return None, None, first_near


def _in_words(fusion: Fusion, miss: Match) -> str:
    assert miss.obstacle
    return f"{fusion.name} stops at {miss.obstacle.node}: {miss.obstacle.reason}"


def _in_order(claims: Claims) -> Iterator[tuple[Node, ...]]:
    """Each group once it has its inputs, and otherwise in the order of their last ops."""
    graph = claims.graph
    last = {node: graph.positions[claims.group_of(node)[-1]] for node in graph.nodes}
    waits, feeds = defaultdict[int, int](int), defaultdict[int, list[int]](list)
    for node, group in last.items():
        for value in node.inputs:
            if value.producer in last and last[value.producer] != group:
                waits[group] += 1
                feeds[last[value.producer]].append(group)
    ready = sorted({group for group in last.values() if not waits[group]})
    while ready:
        group = heapq.heappop(ready)
        yield claims.group_of(graph.nodes[group])
        for reader in feeds[group]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, reader)
