"""A match in the making."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from opweld.ir.graph import Graph, Node, Value


@dataclass(frozen=True)
class State:
    """Never changed, so backtracking is just going on from an earlier one."""

    graph: Graph
    claimed: Container[Node]
    nodes: tuple[Node, ...] = ()
    named: Mapping[str, Value] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Value:
        return self.named[name]

    def is_free(self, node: Node) -> bool:
        return node not in self.claimed and node not in self.nodes

    def taking(self, node: Node) -> State:
        return replace(self, nodes=(*self.nodes, node))

    def naming(self, name: str, value: Value) -> State:
        return replace(self, named={**self.named, name: value})
