"""The fused ops of the `com.microsoft` domain, which ONNX Runtime's optimisers write."""

from collections.abc import Callable
from dataclasses import replace

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, full, iota, split
from opweld.frontends.onnx.context import CONVERTERS, NodeContext, converts
from opweld.frontends.onnx.converters.layers import conv, gemm
from opweld.frontends.onnx.converters.norms import layer_norm, rms_norm, statistics
from opweld.ir.graph import Value
from opweld.tensor.dtypes import s32

_EPSILON = 1e-12  # the default of every normalisation here
_ACTIVATIONS = {"Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu"}
_ACTIVATIONS |= {"Sigmoid", "Softplus", "Tanh"}
_NCHWC = ["ReorderInput", "ReorderOutput", "Conv", "MaxPool", "AveragePool", "Upsample"]
_NCHWC += ["GlobalMaxPool", "GlobalAveragePool"]


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(context: NodeContext) -> Value:
    mode = "gelu_tanh" if context.op_type == "FastGelu" else "gelu_erf"
    return ops.GELU(mode=mode)(_plus(context[0], context.optional(1)))


@converts("com.microsoft.QuickGelu")
def quick_gelu(context: NodeContext) -> Value:
    x, alpha = context[0], context.attribute("alpha", 1.702)
    return x * ops.Sigmoid()(x if alpha == 1 else x * alpha)


@converts("com.microsoft.BiasSplitGelu")
def bias_split_gelu(context: NodeContext) -> Value:
    x = context.at_least(0, 1)
    left, right = split(x + context[1], -1, [x.shape[-1] // 2] * 2)
    return left * ops.GELU()(right)


@converts("com.microsoft.BiasAdd")
def bias_add(context: NodeContext) -> Value:
    return context[0] + context[1] + context[2]


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_normalization(context: NodeContext) -> list[Value]:
    simplified, epsilon = "Simplified" in context.op_type, context.attribute("epsilon", _EPSILON)
    total = _plus(context[0], context.optional(3 if simplified else 4)) + context[1]
    if simplified:
        result = rms_norm(total, -1, epsilon, context[2])
    else:
        result = layer_norm(total, -1, epsilon, context[2], context.optional(3))
    if context.output_count == 1:
        return [result]
    return [result, *statistics(total, -1, epsilon, centred=not simplified), total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(context: NodeContext) -> list[Value]:
    return embedded(context, lambda table, ids: ops.Gather()(context[table], ids))


def embedded(context: NodeContext, look_up: Callable[[int, Value], Value]) -> list[Value]:
    """`look_up` gives the rows of the table in one of the inputs."""
    batch, length = context.ranked(0, 2).shape
    total = look_up(2, context[0]) + look_up(3, context.optional(8) or iota(length))
    require(context.has(1) == context.has(4), "segment ids and their table must come together")
    total = total + look_up(4, context[1]) if context.has(1) else total
    result = layer_norm(total, -1, context.attribute("epsilon", _EPSILON), context[5], context[6])
    if not context.has(7):
        return [result, full([batch], 0, s32), total]
    return [result, ops.ReduceSum(axes=[1])(cast(ops.Equal()(context[7], 1), s32)), total]


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(context: NodeContext) -> Value:
    a, b = (
        x.transpose(*range(1, x.rank - 1), 0, -1) if context.flag(f"transBatch{name}") else x
        for x, name in zip((context[0], context[1]), "AB", strict=True)
    )
    product = ops.MatMul(transpose_a=context.flag("transA"), transpose_b=context.flag("transB"))(
        a, b
    )
    alpha = context.attribute("alpha", 1.0)
    return product if alpha == 1 else product * alpha


@converts("com.microsoft.FusedConv")
def fused_conv(context: NodeContext) -> Value:
    result = _plus(conv(replace(context, inputs=context.inputs[:3])), context.optional(3))
    names = ("min", "max") if context.attribute("activation", "") == "Clip" else ("alpha", "beta")
    parameters = dict(zip(names, context.attribute("activation_params", []), strict=False))
    return _activated(context, result, parameters)


@converts("com.microsoft.FusedGemm")
def fused_gemm(context: NodeContext) -> Value:
    parameters = {
        name.removeprefix("activation_"): v
        for name, v in context.attributes.items()
        if name.startswith("activation_")
    }
    return _activated(context, gemm(context), parameters)


def _activated(context: NodeContext, x: Value, parameters: dict[str, float]) -> Value:
    """By the standard op of that name, in an opset where its parameters are attributes."""
    if not (name := context.attribute("activation", "")):
        return x
    if name not in _ACTIVATIONS:
        context.refuse(f"the activation {name} is not supported")
    return standard(replace(context, opset=10, attributes=parameters), name, x)


def standard(context: NodeContext, op_type: str, *inputs: Value) -> Value:
    """The first result of a standard op on these inputs, with the node's attributes."""
    made = CONVERTERS[op_type](replace(context, op_type=op_type, inputs=inputs))
    result = made[0] if isinstance(made, list) else made
    assert isinstance(result, Value)
    return result


@converts(*(f"com.microsoft.nchwc.{name}" for name in _NCHWC))
def blocked_layout(context: NodeContext) -> Value:
    context.refuse(
        "ONNX Runtime saved this file in the NCHWc layout of one CPU; use the original model, or "
        "save it again with graph_optimization_level = ORT_ENABLE_EXTENDED"
    )
