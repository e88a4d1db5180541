"""QDQ elimination: drop a Dequantize and an equal Quantize around ops that only move data.

Before: codes are dequantised, viewed, joined or max-pooled, and quantised with the same parameters.
After:  those ops run on the codes, which they would get back unchanged.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.op import View
from opweld.ops.movement import Concat
from opweld.ops.pooling import MaxPool
from opweld.ops.quantization import DequantizeOp, QuantizeOp, Static
from opweld.passes.support.sweep import made_by, sweep
from opweld.tensor.dtypes import f32, s8, u8

DEEPEST = 4  # ops between the two
MODERATE = 1e30  # a scale within this factor of 1 takes no code out of the normal floats


def eliminate_qdq(graph: IRGraph) -> IRGraph:
    def is_private(node: Node) -> bool:
        """Otherwise the work on floats would stay, and this would only add to it."""
        value = node.inputs[0]
        return len(graph.readers[value]) == 1 and value not in graph.results

    quantizes = (node for node in graph.nodes if isinstance(node.op, QuantizeOp))
    return sweep(graph, _without_floats, set(filter(is_private, quantizes)))


def _without_floats(quantize: Node) -> Value | None:
    wanted, dtype = _parameters(quantize), quantize.outputs[0].dtype
    if wanted is None or dtype not in (s8, u8):
        return None
    scale, zero = wanted
    if not (1 / MODERATE < abs(scale) < MODERATE and dtype.limits[0] <= zero <= dtype.limits[1]):
        return None
    movers = (View, Concat, MaxPool) if scale > 0 else (View, Concat)

    def quantized_form(value: Value, depth: int) -> Value | None:
        if dequantize := made_by(value, DequantizeOp):
            same = _parameters(dequantize) == wanted and value.dtype is f32
            return dequantize.inputs[0] if same and dequantize.inputs[0].dtype is dtype else None
        if not (depth and (node := made_by(value, *movers))):
            return None
        inputs = [quantized_form(operand, depth - 1) for operand in node.inputs]
        return None if None in inputs else node.op(*inputs, name=node.name)

    return quantized_form(quantize.inputs[0], DEEPEST)


def _parameters(node: Node) -> tuple[float, int] | None:
    """The scale and the zero point, if one of each is known for the whole tensor."""
    if isinstance(op := node.op, Static):
        return (op.scales[0], sum(op.zps)) if len(op.scales) == 1 else None
    scale, *zero = (value.scalar for value in node.inputs[1:])
    return None if None in (scale, *zero) else (scale, sum(zero))
