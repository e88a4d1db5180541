"""The 8-bit ops of the `com.microsoft` domain, which ONNX Runtime's quantiser writes.

Each is its float op between dequantising and quantising ones, where kernels find the integers.
"""

from dataclasses import replace
from functools import partial

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, pick, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.microsoft import embedded, standard
from opweld.frontends.onnx.converters.microsoft_attention import attention
from opweld.frontends.onnx.converters.quantized import (
    channels_as_given,
    channels_first,
    dequantize,
    dynamically_quantized,
    quantized_output,
    real_input,
    zero_point,
)
from opweld.frontends.onnx.converters.rnn import recurrent_layer
from opweld.ir.graph import Value

_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean", "AveragePool", "GlobalAveragePool")


@converts(*(f"com.microsoft.QLinear{name}" for name in _UNARY))
def qlinear_unary(context: NodeContext) -> Value:
    """QLinearSoftmax states the opset whose meaning its axis has."""
    x, op_type = channels_first(context, real_input(context, 0)), context.op_type
    as_float = replace(context, opset=context.attribute("opset", 13))
    result = standard(as_float, op_type.removeprefix("QLinear"), x)
    return channels_as_given(context, quantized_output(context, result, 3))


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(context: NodeContext) -> Value:
    a, b = real_input(context, 0), real_input(context, 3)
    return quantized_output(context, a + b if context.op_type == "QLinearAdd" else a * b, 6)


@converts("com.microsoft.QLinearWhere")
def qlinear_where(context: NodeContext) -> Value:
    chosen = ops.Select()(context[0], real_input(context, 1), real_input(context, 4))
    return quantized_output(context, chosen, 7)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(context: NodeContext) -> Value:
    count, rule = len(context.inputs), "a scale and a zero point, and then three for each tensor"
    require(count > 2 and count % 3 == 2, f"it has {count} inputs; it needs {rule}")
    parts = (real_input(context, index) for index in range(2, count, 3))
    return quantized_output(context, ops.Concat(axis=context.attribute("axis"))(*parts), 0)


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(context: NodeContext) -> Value:
    context = replace(context, attributes=context.attributes | {"channels_last": 1})
    pooled = standard(context, "MaxPool", channels_first(context, context.at_least(0, 3)))
    return channels_as_given(context, pooled)


@converts("com.microsoft.QGemm")
def qgemm(context: NodeContext) -> Value:
    """The bias is added to the integer sums, so `alpha` scales it too. Without an output scale,
    the result is float."""
    a, b = real_input(context, 0), real_input(context, 3, axis=0 if context.flag("transB") else 1)
    if context.has(6):
        scale = (context[1] * context[4] * context.attribute("alpha", 1.0)).reshape(-1)
        bias = cast(context[6], scale.dtype) * scale
        result = standard(context, "Gemm", a, b, bias)
    else:
        result = standard(context, "Gemm", a, b)
    return quantized_output(context, result, 7) if context.has(7) else result


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(context: NodeContext) -> Value:
    product = real_input(context, 0, 2, 4, axis=-2) @ real_input(context, 1, 3, 5, axis=-1)
    product = cast(product, context[2].dtype)
    return product + context[6] if context.has(6) else product


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(context: NodeContext) -> Value:
    product = _through_codes(context[0]) @ real_input(context, 1, axis=-1)
    return product + context[4] if context.has(4) else product


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(context: NodeContext) -> list[Value]:
    """ONNX Runtime also quantises the hidden state at each step. Here it stays in f32."""

    def weights(codes: int, scale: int, direction: int) -> Value:
        """Stored transposed, with a scale for each direction or for each of its columns."""
        given = [context.ranked(codes, 3), context[scale], *zero_point(context, scale + 1)]
        matrix, scales, *zeros = (pick(x, 0, direction) for x in given)
        return dequantize(matrix, scales, zeros, 1).transpose(1, 0)

    directions = range(2 if context.attribute("direction", "") == "bidirectional" else 1)
    w, r = (
        ops.Concat(axis=0)(*(unsqueeze(weights(*slots, n), 0) for n in directions))
        for slots in ((1, 8), (2, 10))
    )
    inputs = [_through_codes(context[0]), w, r, *context.inputs[3:8]]
    return recurrent_layer(replace(context, op_type="LSTM", inputs=inputs), partial(weights, 1, 8))


@converts("com.microsoft.QAttention")
def qattention(context: NodeContext) -> list[Value]:
    x, weights = real_input(context, 0, 3, 6), real_input(context, 1, 4, 7)
    mask, past = context.optional(5), context.optional(8)
    return attention(replace(context, inputs=[x, weights, context[2], mask, past]))


@converts("com.microsoft.QEmbedLayerNormalization")
def qembed_layer_normalization(context: NodeContext) -> list[Value]:
    """Inputs 2 to 6 are codes. Their scales come 6 inputs later, and their zero points 11."""

    def real(index: int, codes: Value) -> Value:
        return dequantize(codes, context[index + 6], zero_point(context, index + 11), -1)

    inputs = [*context.inputs[:5], real(5, context[5]), real(6, context[6]), context.optional(7)]
    return embedded(
        replace(context, inputs=inputs),
        lambda table, ids: real(table, ops.Gather()(context[table], ids)),
    )


def _through_codes(x: Value) -> Value:
    """Quantised to its own range and back, so that a product of it multiplies integers."""
    codes, scale, zero = dynamically_quantized(x)
    return dequantize(codes, scale, [zero], -1)
