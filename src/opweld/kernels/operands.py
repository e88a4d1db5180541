"""Sort a region's ops into a product, what makes its operands, and what follows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opweld.formula.field import Field
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise, View, as_list
from opweld.kernels.general import plan_general
from opweld.kernels.movement import plan_views
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps
from opweld.ops.cast import Cast
from opweld.ops.quantization import Decoding
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import FLOATS, f32
from opweld.tensor.memory import Place

LONGEST_PREPARATION = 4  # ops, such as the folding of a batch norm


@dataclass(frozen=True)
class Codes:
    """A tensor that is (place - zeros) * scales."""

    place: Place
    scales: Field
    zeros: Field | None


@dataclass(frozen=True)
class Operand:
    value: Value
    codes: Codes | None  # if the region dequantises it from 8 or 4 bits
    floats: Callable[[], Place]  # plans the kernels that put it in memory

    @property
    def is_fixed(self) -> bool:
        """Whether a few ops make it from constants, so that preparing it costs a run nothing."""
        values = [self.value]
        for _ in range(LONGEST_PREPARATION):
            sources = (x for v in values for x in (v.producer.inputs if v.producer else [v]))
            values = [x for x in sources if x.constant is None]
        return not values or self.value.constant is not None


class Anchored:
    """A region with one heavy op. The ops before it are planned only if their results are read."""

    def __init__(self, region: Region, anchors: Sequence[Node], steps: Steps) -> None:
        if len(anchors) > 1:
            raise Declined(f"it has {len(anchors)} products")
        self.node, self._steps = anchors[0], steps
        later = {self.node}
        for node in region.nodes:
            if any(value.producer in later for value in node.inputs):
                later.add(node)
        self._after = [node for node in region.nodes if node in later and node is not self.node]
        self._before = set(region.nodes) - later
        if any(value.producer in self._before for value in region.outputs):
            raise Declined("an operand of the product is needed outside")

    def operand(self, value: Value) -> Operand:
        return Operand(value, self._codes(value), lambda: self._floats(value))

    def place(self, value: Value) -> Place:
        """The value in memory."""
        if node := self._pending(value):
            region = Region(tuple(self._inlined(value, value.shape) or [node]), (value,))
            for operand in region.inputs:
                self.place(operand)
            if not plan_views(region, self._steps):
                plan_general(region, self._steps)
        return self._steps.strided(value)

    def field(self, value: Value) -> Field:
        self.place(value)
        return self._steps.field(value)

    def post_ops(self) -> list[Node]:
        """The ops after the product, with those that make their other operands on the way."""
        nodes, shape = set(self._after), self.node.outputs[0].shape
        for node in self._after:
            nodes.update(side for value in node.inputs for side in self._inlined(value, shape))
        for value in (value for node in _in_order(nodes) for value in node.inputs):
            if self._pending(value) and value.producer not in nodes:
                self.place(value)
        return _in_order(nodes)

    def _pending(self, value: Value) -> Node | None:
        unplanned = value.producer in self._before and value not in self._steps.places
        return value.producer if unplanned else None

    def _inlined(self, value: Value, shape: Shape) -> list[Node]:
        """The pointwise ops of one shape that end in `value`."""
        found: set[Node] = set()
        pending = [value]
        while pending:
            node = self._pending(value := pending.pop())
            is_new = node not in found and value.shape == shape
            if node and is_new and isinstance(node.op, Pointwise):
                found.add(node)
                pending += node.inputs
        return _in_order(found)

    def _cast_from(self, value: Value) -> Value | None:
        node = self._pending(value)
        if node and isinstance(node.op, Cast):
            return node.inputs[0] if {node.inputs[0].dtype, value.dtype} <= set(FLOATS) else None
        return None

    def _floats(self, value: Value) -> Place:
        """A value that only gets widened is left narrow."""
        narrow = self._cast_from(value)
        return self.place(narrow if narrow and value.dtype is f32 else value)

    def _codes(self, value: Value) -> Codes | None:
        if source := self._cast_from(value):  # rounding the operands is allowed, not demanded
            return self._codes(source)
        node = self._pending(value)
        if node and isinstance(node.op, Decoding):
            src = node.inputs[0]
            if src.dtype.is_integer and src.dtype.bits <= 8:
                return Codes(self.place(src), *node.op.parameters(*map(self.field, node.inputs)))
        if node and isinstance(op := node.op, View) and (inner := self._codes(node.inputs[0])):
            if layout := op.view(inner.place.layout, value.shape):
                zeros = None if inner.zeros is None else as_list(op.formula(inner.zeros))[0]
                scales = as_list(op.formula(inner.scales))[0]
                return Codes(inner.place.viewed(layout), scales, zeros)
        return None


def _in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.serial)
