"""Decide which values are computed packed, backward from what is read at the end.

An operand that no rule covers is gathered from its padded form, which is always right. If that
would leave an attention to run padded, nothing is gained, and the padding is not skipped.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TypeAlias

from opweld.analysis.constants import is_constant
from opweld.errors import UnsupportedError
from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ops.quantization import RangeLimit
from opweld.padding.attention import SelfAttention
from opweld.padding.axes import TokenAxes, operand_axes
from opweld.padding.readers import (
    PartialRead,
    partial_reads,
    possible_axes,
)

Demand: TypeAlias = tuple[Value, TokenAxes]  # a value that is wanted packed


class NotSkipped(UnsupportedError):
    """The message says why the padding has to be computed."""


class TokenRegion:
    """Which values are wanted packed, and by what."""

    def __init__(
        self, graph: IRGraph, attentions: Mapping[Node, SelfAttention], is_asked: bool
    ) -> None:
        self.graph, self.attentions = graph, attentions
        self.late = _descendants(graph, (node.outputs[0] for node in attentions))
        self.length, *others = dict.fromkeys(each.length for each in attentions.values())
        if others:
            raise NotSkipped(f"it attends over sequences of both {self.length} and {others[0]}")
        self.reads: dict[Node, PartialRead] = {}
        self.ranges: dict[Node, TokenAxes] = {}  # of dynamic quantisation
        self.outputs: dict[Key, TokenAxes] = {}
        for node in graph.nodes:
            for read in partial_reads(node, graph, self.late, self.length):
                if self._comes_from_attention((node.inputs[read.port], read.axes)):
                    self.reads.setdefault(node, read)
            if is_asked and isinstance(node.op, RangeLimit) and not node.outputs[0].rank:
                self.ranges.update((node, axes) for axes in self._token_axes(node.inputs[0]))
        for key, value in graph.outputs.items() if is_asked else ():
            self.outputs.update((key, axes) for axes in self._token_axes(value))
        self.demands = self._demands()
        self._check(is_asked)

    def operands(self, demand: Demand) -> Sequence[Demand | None] | None:
        """What it takes to compute the value packed. None if it is gathered instead."""
        value, axes = demand
        if (node := value.producer) is None or is_constant(value):
            return None
        if node in self.attentions:
            return self.attentions[node].operands(axes)
        if (found := operand_axes(node, axes)) is None:
            return None
        return [own and (x, own) for x, own in zip(node.inputs, found, strict=True)]

    def _token_axes(self, value: Value) -> list[TokenAxes]:
        """The likeliest, if there are any."""
        fitting = possible_axes(value.shape, self.length)
        return [axes for axes in fitting if self._comes_from_attention((value, axes))][:1]

    def _sources(self, demand: Demand) -> Iterator[Value]:
        """The value and all that it is computed from row by row, the nearest first."""
        pending, seen = deque([demand]), {demand}
        while pending:
            yield (demand := pending.popleft())[0]
            pending += (new := [x for x in self.operands(demand) or () if x and x not in seen])
            seen.update(new)

    def _are_same_tokens(self, queries: Demand, keys: Demand, fed: Container[Value]) -> bool:
        """Two sequences may be of one length. Those of self-attention have a source in common."""
        met = set[Value](), set[Value]()
        for pair in zip_longest(self._sources(queries), self._sources(keys)):
            for own, other, value in zip(met, reversed(met), pair, strict=True):
                own.add(value)
                if value in other and value in fed:
                    return True
        return False

    def _comes_from_attention(self, demand: Demand) -> bool:
        pending, seen = [demand], {demand}
        while pending:
            operands = self.operands(demand := pending.pop())
            if operands and demand[0].producer in self.attentions:
                return True
            pending += (new := {x for x in operands or () if x and x[0] in self.late} - seen)
            seen |= new
        return False

    def _demands(self) -> dict[Value, list[TokenAxes]]:
        """Also finds the ops that still run padded, and whom for."""
        graph, demands = self.graph, defaultdict[Value, list[TokenAxes]](list)
        self.padded_for: dict[Value, str] = {}

        def want(demand: Demand) -> None:
            if demand[1] not in demands[demand[0]]:
                demands[demand[0]].append(demand[1])

        for key, value in graph.outputs.items():
            if key in self.outputs:
                want((value, self.outputs[key]))
            else:
                self.padded_for[value] = f"the output {key!r}"
        for node in reversed(graph.nodes):
            for value in node.outputs:
                for axes in demands.get(value, ()):
                    if (operands := self.operands((value, axes))) is None:
                        self.padded_for[value] = f"{node}, which is not row-wise,"
                    for demand in filter(None, operands or ()):
                        want(demand)
                    if operands and node not in self.attentions:
                        whole = (x for x, own in zip(node.inputs, operands, strict=True) if not own)
                        self.padded_for.update(dict.fromkeys(whole, f"{node}"))
            if reasons := [self.padded_for[x] for x in node.outputs if x in self.padded_for]:
                self._read_padded(node, reasons[0], want)
        return dict(demands)

    def _read_padded(self, node: Node, reason: str, want: Callable[[Demand], None]) -> None:
        if node in self.attentions:
            raise NotSkipped(f"{reason} needs the padded tokens too")
        read, axes = self.reads.get(node), self.ranges.get(node)
        for port, value in enumerate(node.inputs):
            if own := read.axes if read and read.port == port else axes:
                want((value, own))
            else:
                mixes = self._token_axes(value) and not any(map(self._token_axes, node.outputs))
                self.padded_for[value] = f"{node}" if mixes else reason

    def packed_attentions(self) -> Iterator[tuple[SelfAttention, TokenAxes]]:
        for node, attention in self.attentions.items():
            yield from ((attention, axes) for axes in self.demands.get(node.outputs[0], ()))

    def _check(self, is_asked: bool) -> None:
        fed = _descendants(self.graph, self.graph.inputs.values())
        for attention, axes in self.packed_attentions():
            if (qkv := attention.operands(axes)) and not self._are_same_tokens(qkv[0], qkv[1], fed):
                raise NotSkipped(
                    f"the queries and keys of {attention.softmax} are different tokens"
                )
            made = {node.outputs[0] for node in attention.chain}
            sides = {x for node in attention.chain[1:-1] for x in node.inputs} - made
            if sides & self.late:
                raise NotSkipped(f"what is added before {attention.softmax} depends on the tokens")
        every = [axes for wanted in self.demands.values() for axes in wanted]
        sizes = list({axes.batch.extent for axes in every if axes.batch})
        self.batch = sizes[0] if sizes else 1
        unbatched = (not axes.batch for _, axes in self.packed_attentions())
        if len(sizes) > 1 or (self.batch != 1 and any(unbatched)):
            raise NotSkipped("its sequences do not form one batch")
        floats = (value for value in self.graph.inputs.values() if value.dtype.is_float)
        if not is_asked and not self.demands.keys().isdisjoint(_descendants(self.graph, floats)):
            raise NotSkipped("a padded token could be NaN, which even a weight of 0 passes on")


def _descendants(graph: IRGraph, roots: Iterable[Value]) -> set[Value]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
