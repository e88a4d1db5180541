"""Find masked self-attention in a graph, and the level that its mask gives each logit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from opweld.analysis.constants import is_constant
from opweld.analysis.row_wise import SubAxis, operand_parts
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.op import Op
from opweld.ops.binary import Add, Divide, Maximum, Multiply, Select, Subtract
from opweld.ops.cast import Cast
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Expand, StaticReshape
from opweld.ops.quantization import Dequantize, Quantize
from opweld.ops.softmax import SoftMax
from opweld.padding.axes import TokenAxes
from opweld.passes.support.pointwise import is_movable, moved
from opweld.passes.support.sweep import made_by
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import f32

LONGEST_CHAIN = 16  # ops between a softmax and a product, which keeps the search linear


@dataclass(frozen=True, eq=False)
class SelfAttention:
    """`chain` is a product, pointwise ops and reshapes around a softmax, and a product."""

    chain: tuple[Node, ...]
    softmax: Node
    level: Value  # what the logits come to if the scores are negligible

    @property
    def length(self) -> Dim:
        return self.softmax.inputs[0].shape[-1]

    def batch_parts(self, axes: TokenAxes) -> dict[Value, SubAxis | None] | None:
        """Where the batch lies in each value of the chain, given the token axes of its result."""
        result = self.chain[-1].outputs[0]
        if axes.position != SubAxis(result.rank - 2, self.length):
            return None
        if axes.batch and axes.batch.axis >= result.rank - 2:
            return None
        found = {result: axes.batch}
        for node in reversed(self.chain):
            part = found.get(node.outputs[0])
            if (parts := operand_parts(node, part) if part else [None] * len(node.inputs)) is None:
                return None
            found.update(zip(node.inputs, parts, strict=True))
        return found

    def operands(self, axes: TokenAxes) -> list[tuple[Value, TokenAxes]] | None:
        """Queries, keys and values, each with its token axes."""
        if (batches := self.batch_parts(axes)) is None:
            return None
        first, second = self.chain[0].op, self.chain[-1].op
        assert isinstance(first, MatMul) and isinstance(second, MatMul)
        (q, k), v = self.chain[0].inputs, self.chain[-1].inputs[1]
        positions = (
            first.left(range(q.rank), 0)[-2],
            first.right(range(k.rank), 0)[-1],
            second.right(range(v.rank), 0)[-2],
        )
        pairs = zip((q, k, v), positions, strict=True)
        return [(x, TokenAxes(batches[x], SubAxis(axis, self.length))) for x, axis in pairs]


def masked_attentions(graph: IRGraph) -> dict[Node, SelfAttention]:
    """By their last products. The mask must come from an input."""

    @cache  # so that layers with one mask share its level
    def apply(op: Op, *operands: Value | float) -> Value:
        return op(*operands, dtype=f32)

    found = {}
    for node in graph.nodes:
        if _is_plain_product(node) and not vars(node.op)["transpose_a"]:
            weighting = _path(node.inputs[0], SoftMax)
            if weighting and _is_square(softmax := weighting[0]) and _keeps_zeros(weighting):
                scoring = _path(softmax.inputs[0], MatMul)
                level = _level(scoring, apply) if scoring else None
                if level and not is_constant(level) and _is_plain_product(scoring[0]):
                    found[node] = SelfAttention((*scoring, *weighting, node), softmax, level)
    return found


def _is_plain_product(node: Node) -> bool:
    ranks = [value.rank for value in node.inputs]
    return isinstance(node.op, MatMul) and len(ranks) == 2 and min(ranks) >= 2


def _is_square(softmax: Node) -> bool:
    *outer, rows, columns = softmax.inputs[0].shape
    is_plain = len(softmax.inputs) == len(softmax.outputs) == 1
    return (
        is_plain
        and vars(softmax.op)["axis"] in (-1, len(outer) + 1)
        and rows == columns not in (0, 1)
    )


def _keeps_zeros(weighting: list[Node]) -> bool:
    """Whether a weight that the softmax makes 0 is still 0 when the values are summed."""
    zero: tuple[int, ...] = ()  # the codes that stand for it, while the weights are quantised
    for before, node in pairwise(weighting):
        (weights,), op = before.outputs, node.op
        codes = tuple(op.zps) if isinstance(op, Quantize | Dequantize) and any(op.zps) else ()
        if isinstance(op, Quantize) and not zero:
            zero = codes
        elif isinstance(op, Dequantize) and zero == codes:
            zero = ()
        elif isinstance(op, Select) and not zero:
            if not all(x is weights or x.scalar == 0 for x in node.inputs[1:]):
                return False
        elif not isinstance(op, StaticReshape):
            is_divided = isinstance(op, Divide) and node.inputs[1] is not weights
            if zero or not (is_divided or isinstance(op, Cast | Multiply)):
                return False
    return not zero


def _path(value: Value, kind: type[Op], most: int = LONGEST_CHAIN) -> list[Node]:
    """From an op of that kind to the value, through ops that keep each matrix's shape."""
    if not (node := value.producer) or most == 0:
        return []
    if isinstance(node.op, kind):
        return [node]
    if not (made_by(value, StaticReshape) or (is_movable(node) and moved(node, node.inputs))):
        return []
    whole = (x for x in node.inputs if x.shape[-2:] == value.shape[-2:])
    path = next(filter(None, (_path(x, kind, most - 1) for x in whole)), [])
    return path and [*path, node]


def _level(scoring: list[Node], apply: Callable[..., Value]) -> Value | None:
    """None if nothing is added to the scores, or if an op may hide keys in some other way."""
    level: Value | None = None
    for before, node in pairwise(scoring):
        (scores,), op = before.outputs, node.op
        others = [x if x.dtype is f32 else apply(Cast(), x) for x in node.inputs if x is not scores]
        if isinstance(op, Add) and others:
            level = apply(Add(), level, *others) if level else others[0]
        elif isinstance(op, Subtract) and others and node.inputs[0] is scores:
            level = apply(op, level or 0.0, *others)
        elif isinstance(op, Select) and len(others) == 2:
            sides = (level or 0.0 if x is scores else others[1] for x in node.inputs[1:])
            level = apply(Select(), node.inputs[0], *sides)
        elif level and isinstance(op, StaticReshape):
            whole = apply(Expand(shape=scores.shape), level)
            level = apply(StaticReshape(shape=node.outputs[0].shape, special_zero=False), whole)
        elif level and _scales_or_bounds(node, scores):
            level = apply(op, level, *others)
        elif not (isinstance(op, Cast) and node.outputs[0].dtype.bits >= 16):
            is_scaling = isinstance(op, Multiply | Divide)
            if level or not (is_scaling or all(x.type.size == 1 for x in others)):
                return None
    return level


def _scales_or_bounds(node: Node, scores: Value) -> bool:
    number = node.inputs[-1].scalar
    is_by_number = node.inputs[0] is scores and number is not None and math.isfinite(number)
    return is_by_number and isinstance(node.op, Multiply | Divide | Maximum)
