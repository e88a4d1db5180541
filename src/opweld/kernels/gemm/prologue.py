"""Sort a region's ops into the anchor (a product), its prologue and its epilogue.

The prologue makes the anchor's operands. It is planned only on demand: a product that reads
quantised codes, or widens 16-bit weights itself, never runs the ops that would have done that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from opweld.analysis.dequantization import dequantize_chain, is_float_cast
from opweld.formula.field import Field
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise, View, as_list
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.views import plan_views_or_generic
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import DType, f32
from opweld.tensor.memory import TensorView


@dataclass(frozen=True)
class QuantizedTensor:
    """The tensor (codes - zero_points) * scales."""

    codes: TensorView
    scales: Field
    zero_points: Field | None


@dataclass(frozen=True)
class GemmOperand:
    value: Value
    quantized: QuantizedTensor | None  # if the prologue dequantises it from 8 or 4 bits
    floats: Callable[[], TensorView]  # plans the prologue, and gives the operand in memory
    float_dtype: DType  # of what `floats` gives, which may be narrower than the value
    fpmath_mode: str = "strict"
    may_be_quantized: bool = False  # on the fly, which changes the result


class AnchorRegion:
    """A region with one product in it."""

    def __init__(self, region: Region, anchors: Sequence[Node], context: PlanContext) -> None:
        if len(anchors) > 1:
            raise Declined(f"it has {len(anchors)} products")
        self.anchor, self._context = anchors[0], context
        later = {self.anchor}
        for node in region.nodes:
            if any(value.producer in later for value in node.inputs):
                later.add(node)
        self._epilogue, self._prologue = later - {self.anchor}, set(region.nodes) - later
        if any(value.producer in self._prologue for value in region.outputs):
            raise Declined("an operand of the product is needed outside")

    def operand(self, value: Value) -> GemmOperand:
        source, node = value, self._unplanned(value)
        if node and is_float_cast(node) and value.dtype is f32:  # the product widens it itself
            source = node.inputs[0]
        floats, mode = partial(self.view, source), self._context.fpmath_mode
        return GemmOperand(value, self._quantized(value), floats, source.dtype, mode)

    def view(self, value: Value) -> TensorView:
        """The value in memory."""
        if node := self._unplanned(value):
            region = Region(
                tuple(self._pointwise_producers(value, value.shape) or [node]), (value,)
            )
            for operand in region.inputs:
                self.view(operand)
            self._context.define(plan_views_or_generic(region, self._context))
        return self._context.strided(value)

    def field(self, value: Value) -> Field:
        self.view(value)
        return self._context.field(value)

    def post_ops(self) -> list[Node]:
        """The epilogue, with the pointwise ops of the same shape that make its other operands."""
        nodes, shape = set(self._epilogue), self.anchor.outputs[0].shape
        for node in self._epilogue:
            for value in node.inputs:
                nodes.update(self._pointwise_producers(value, shape))
        for value in (value for node in _in_order(nodes) for value in node.inputs):
            if self._unplanned(value) and value.producer not in nodes:
                self.view(value)
        return _in_order(nodes)

    def _unplanned(self, value: Value) -> Node | None:
        """The value's producer, if that is in the prologue and has not been planned yet."""
        is_unplanned = value.producer in self._prologue and value not in self._context.views
        return value.producer if is_unplanned else None

    def _pointwise_producers(self, value: Value, shape: Shape) -> list[Node]:
        """The unplanned pointwise ops of this shape that end in `value`."""
        found: set[Node] = set()
        pending = [value]
        while pending:
            node = self._unplanned(value := pending.pop())
            is_new = node not in found and value.shape == shape
            if node and is_new and isinstance(node.op, Pointwise):
                found.add(node)
                pending += node.inputs
        return _in_order(found)

    def _quantized(self, value: Value) -> QuantizedTensor | None:
        """Casts in the chain are skipped: rounding an operand is allowed, but not demanded."""
        chain = dequantize_chain(value)
        if not chain or not all(self._unplanned(node.outputs[0]) for node in chain.nodes):
            return None
        if not chain.codes.dtype.is_integer or chain.codes.dtype.bits > 8:
            return None
        codes = self.view(chain.codes)
        scales, zero_points = chain.op.parameters(*map(self.field, chain.dequantize.inputs))
        for node in chain.conversions:
            if isinstance(node.op, View):
                if (layout := node.op.view(codes.layout, node.outputs[0].shape)) is None:
                    return None
                codes, (scales,) = codes.viewed(layout), as_list(node.op.formula(scales))
                if zero_points is not None:
                    (zero_points,) = as_list(node.op.formula(zero_points))
        return QuantizedTensor(codes, scales, zero_points)


def _in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.serial)
