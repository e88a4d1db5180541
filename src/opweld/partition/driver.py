"""Split a graph into partitions."""

from collections.abc import Iterable
from dataclasses import dataclass

from opweld.ir.graph import Graph, Node, Value
from opweld.match.search import is_needed_outside, matches_at
from opweld.partition import catalogue  # noqa: F401 - fills the registry
from opweld.partition.registry import FUSIONS, Fusion


@dataclass(frozen=True)
class Partition:
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    fusion: Fusion | None  # None for an op that no pattern took


def partition(graph: Graph, fusions: Iterable[Fusion] | None = None) -> list[Partition]:
    """Partitions that hold each op once, producers first."""
    owners: dict[Node, Partition] = {}

    def claim(nodes: tuple[Node, ...], fusion: Fusion | None) -> None:
        made = (value for node in nodes for value in node.outputs)
        outputs = tuple(value for value in made if is_needed_outside(value, nodes, graph))
        owners.update(dict.fromkeys(nodes, Partition(nodes, outputs, fusion)))

    for fusion in sorted(
        FUSIONS.values() if fusions is None else fusions, key=lambda f: -f.priority
    ):
        if fusion.pattern.fewest_ops > len(graph.nodes) - len(owners):
            continue
        for seed in graph.nodes:
            if seed not in owners and (
                match := next(matches_at(fusion.pattern, seed, graph, owners), None)
            ):
                claim(match.nodes, fusion)
    for node in graph.nodes:
        if node not in owners:
            claim((node,), None)
    return [owners[node] for node in graph.nodes if owners[node].nodes[-1] is node]
