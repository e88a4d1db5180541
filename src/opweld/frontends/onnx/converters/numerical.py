"""ONNX's determinant, mel filter bank and reinterpreting cast."""

from opweld import ops
from opweld.errors import require
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.files import element_type
from opweld.ir.graph import Value
from opweld.tensor.dtypes import f32
from opweld.tensor.shapes import may_equal


@converts("Det")
def det(context: NodeContext) -> Value:
    return ops.Det()(context[0])


@converts("BitCast")
def bit_cast(context: NodeContext) -> Value:
    x = context[0]
    return ops.BitCast(source=x.dtype.name)(x, dtype=element_type(context.attribute("to")))


@converts("MelWeightMatrix")
def mel_weight_matrix(context: NodeContext) -> Value:
    rate, low, high = (_scalar(context, index) for index in (2, 3, 4))
    code = context.attribute("output_datatype", None)
    op = ops.MelWeightMatrix(bands=context.size(0), length=context.size(1))
    return op(low, high, rate, dtype=f32 if code is None else element_type(code))


def _scalar(context: NodeContext, index: int) -> Value:
    x = context[index]
    require(may_equal(x.type.size, 1), f"input {index} is {x.type}; it must be one number")
    return x.reshape()
