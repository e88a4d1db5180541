"""Patterns for a graph of any shape, which grow op by op and give ops back in the reverse order."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opweld.ir.graph import Node
from opweld.ir.op import Op
from opweld.match.claims import is_needed_outside
from opweld.match.combinators import Cursor, Pattern, Repeat, Ways
from opweld.match.one_op import OneOp
from opweld.match.state import MatchState


@dataclass(frozen=True)
class Growing(Pattern):
    member: OneOp
    at_most: int

    @property
    def parts(self) -> Sequence[Pattern]:
        return (self.member,)

    @property
    def fewest_ops(self) -> int:
        return 0

    def _with(self, node: Node, state: MatchState) -> MatchState | None:
        return next((after for _, after in self.member.take(node, None, state)), None)


class Subgraph(Growing):
    """Any graph of acceptable ops that descends from the entering value, the largest first.

    One that hides no value must hold every descendant up to its result, so the only candidates are
    the prefixes of the descendants in order. Readers of exposed values alone may be passed over.
    """

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        ways: list[tuple[Cursor, MatchState]] = [(at, state)]
        queue = _Queue(1, state.readers(at))
        for node in queue:
            if len(ways) > self.at_most:
                break
            grown = self._with(node, state)
            if grown and state.exposed and state.search.claims.detour(grown.nodes):
                grown = None
            if grown:
                state = grown
                ways.append((node.outputs[self.member.result], state))
                queue.add(reader for value in node.outputs for reader in state.readers(value))
            elif node not in state.nodes:
                inner = (value for value in node.inputs if value.producer in state.nodes)
                if not state.exposed.issuperset(inner):
                    break
        return reversed(ways)

    def backward(self, at: Cursor, state: MatchState) -> Ways:
        return Repeat(self.member, 0, self.at_most).backward(at, state)


class Feeders(Growing):
    """Every acceptable op whose results only the match reads. The entering value goes on."""

    @property
    def first_kinds(self) -> tuple[type[Op], ...]:
        return ()

    def forward(self, at: Cursor, state: MatchState) -> Ways:
        graph, states = state.graph, [replace(state, lenient=False)]

        def producers(nodes: Iterable[Node]) -> Iterator[Node]:
            found = (value.producer for node in nodes for value in node.inputs)
            return (node for node in found if node and node in graph.positions)

        queue = _Queue(-1, producers(state.nodes))  # readers first, so each op is decided once
        for node in queue:
            if len(states) > self.at_most:
                break
            if not any(is_needed_outside(v, states[-1].nodes, graph) for v in node.outputs):
                if grown := self._with(node, states[-1]):
                    states.append(grown)
                    queue.add(producers([node]))
        return ((at, replace(grown, lenient=state.lenient)) for grown in reversed(states))


class _Queue:
    """Ops in the graph's order, or with a `direction` of -1 against it, each once."""

    def __init__(self, direction: int, nodes: Iterable[Node]) -> None:
        self._direction, self._seen = direction, set[Node]()
        self._heap: list[tuple[int, Node]] = []
        self.add(nodes)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._seen:
                self._seen.add(node)
                heapq.heappush(self._heap, (self._direction * node.serial, node))

    def __iter__(self) -> Iterator[Node]:
        while self._heap:
            yield heapq.heappop(self._heap)[1]
