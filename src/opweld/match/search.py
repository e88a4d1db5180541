"""Find a pattern's matches in a graph."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from opweld.ir.graph import Graph, Node, Value
from opweld.match.patterns import Pattern
from opweld.match.state import State


@dataclass(frozen=True)
class Match:
    nodes: tuple[Node, ...]  # in order
    result: Value
    named: Mapping[str, Value]

    def __getitem__(self, name: str) -> Value:
        return self.named[name]


def matches_at(
    pattern: Pattern, seed: Node, graph: Graph, claimed: Container[Node]
) -> Iterator[Match]:
    """The sound matches whose first op is `seed`, best first.

    Only the last op's results may be read outside, and every other op leads to it. Any path that
    leaves such a match leaves from its end, so contracting it can never make a cycle.
    """
    for result, state in pattern.forward(seed, State(graph, claimed)):
        if isinstance(result, Value) and result.producer in state.nodes:
            inner = (node for node in state.nodes if node is not result.producer)
            if not any(is_needed_outside(v, state.nodes, graph) for n in inner for v in n.outputs):
                nodes = tuple(sorted(state.nodes, key=graph.positions.__getitem__))
                yield Match(nodes, result, state.named)


def is_needed_outside(value: Value, nodes: Container[Node], graph: Graph) -> bool:
    return value in graph.results or any(reader not in nodes for reader in graph.readers[value])
