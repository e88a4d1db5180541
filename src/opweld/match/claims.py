"""The matches made so far, and whether one more would close a cycle among them."""

from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass

from opweld.ir.graph import IRGraph, Node, Value

# Ops that may lie between a match's first output and its last op. That bounds the search for a
# cycle, and fusing ops that are further apart would keep their tensors alive for long anyway.
FARTHEST = 256


@dataclass(frozen=True)
class Obstacle:
    """A condition that an op does not meet."""

    node: Node
    reason: str


class Claims:
    """Disjoint groups of ops. Each runs as a unit: it reads every input before any result is used.

    A path can therefore enter a group at a late op and leave it at an early one. Those stretches
    are remembered, so that a search for a cycle stays near the match however large the graph is.
    """

    def __init__(self, graph: IRGraph) -> None:
        self.graph = graph
        self._groups: dict[Node, tuple[Node, ...]] = {}
        self._back_from: dict[int, int] = {}  # the latest position from which a group leads here

    def __contains__(self, node: object) -> bool:
        return node in self._groups

    def __len__(self) -> int:
        return len(self._groups)

    def group_of(self, node: Node) -> tuple[Node, ...]:
        return self._groups.get(node, (node,))

    def add(self, nodes: tuple[Node, ...]) -> None:
        """Claim ops, given in order."""
        self._groups.update(dict.fromkeys(nodes, nodes))
        positions = self.graph.positions
        first, last = next(self._exits(nodes), nodes[-1]), positions[nodes[-1]]
        for position in range(positions[first], last):
            self._back_from[position] = max(self._back_from.get(position, 0), last)

    def detour(self, nodes: Collection[Node]) -> Obstacle | None:
        """Why `nodes` might close a cycle as a group, if they might."""
        exits, inside = list(self._exits(nodes)), set(nodes)
        if len(exits) < 2:  # every op leads to the one exit, so a way back was a cycle already
            return None
        positions = self.graph.positions
        last = max(nodes, key=positions.__getitem__)
        limit = FARTHEST + min(positions[node] for node in exits)
        horizon = positions[last]
        while horizon <= limit and horizon in self._back_from:
            horizon = self._back_from[horizon]
        if horizon > limit:
            return Obstacle(last, "it is too far from the partition's first output")
        pending = [reader for node in exits for reader in self._after(node) if reader not in inside]
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node in seen or positions[node] > horizon:
                continue
            seen.update(self.group_of(node))
            for member in self.group_of(node):
                if not inside.isdisjoint(self._after(member)):
                    return Obstacle(member, "it would both feed the partition and wait for it")
                pending += self._after(member)
        return None

    def _after(self, node: Node) -> Iterator[Node]:
        return (reader for value in node.outputs for reader in self.graph.readers[value])

    def _exits(self, nodes: Collection[Node]) -> Iterator[Node]:
        inside = set(nodes)
        for node in nodes:
            if any(is_needed_outside(value, inside, self.graph) for value in node.outputs):
                yield node


def is_needed_outside(value: Value, nodes: Container[Node], graph: IRGraph) -> bool:
    return value in graph.results or any(reader not in nodes for reader in graph.readers[value])
