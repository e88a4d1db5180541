"""The fused ops of the `com.microsoft` domain, which ONNX Runtime's optimisers write."""

from dataclasses import replace

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions.tensors import cast, full, iota, split
from opweld.frontends.onnx.layers import conv, gemm
from opweld.frontends.onnx.norms import layer_norm, rms_norm
from opweld.frontends.onnx.site import CONVERTERS, Site, converts
from opweld.ir.graph import Value
from opweld.tensor.dtypes import s32

_EPSILON = 1e-12  # the default of every normalisation here
_ACTIVATIONS = {"Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu"}
_ACTIVATIONS |= {"Sigmoid", "Softplus", "Tanh"}


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(site: Site) -> Value:
    mode = "gelu_tanh" if site.op_type == "FastGelu" else "gelu_erf"
    return ops.GELU(mode=mode)(_plus(site[0], site.optional(1)))


@converts("com.microsoft.QuickGelu")
def quick_gelu(site: Site) -> Value:
    x, alpha = site[0], site.attribute("alpha", 1.702)
    return x * ops.Sigmoid()(x if alpha == 1 else x * alpha)


@converts("com.microsoft.BiasSplitGelu")
def bias_split_gelu(site: Site) -> Value:
    x = site.at_least(0, 1)
    left, right = split(x + site[1], -1, [x.shape[-1] // 2] * 2)
    return left * ops.GELU()(right)


@converts("com.microsoft.BiasAdd")
def bias_add(site: Site) -> Value:
    return site[0] + site[1] + site[2]


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_normalization(site: Site) -> list[Value | None]:
    simplified, epsilon = "Simplified" in site.op_type, site.attribute("epsilon", _EPSILON)
    total = _plus(site[0], site.optional(3 if simplified else 4)) + site[1]
    if simplified:
        return [rms_norm(total, -1, epsilon, site[2]), None, None, total]
    return [layer_norm(total, -1, epsilon, site[2], site.optional(3)), None, None, total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(site: Site) -> list[Value]:
    look_up, (batch, length) = ops.Gather(), site.ranked(0, 2).shape
    total = look_up(site[2], site[0]) + look_up(site[3], site.optional(8) or iota(length))
    require(site.has(1) == site.has(4), "segment ids and their table must come together")
    total = total + look_up(site[4], site[1]) if site.has(1) else total
    result = layer_norm(total, -1, site.attribute("epsilon", _EPSILON), site[5], site[6])
    if not site.has(7):
        return [result, full([batch], 0, s32), total]
    return [result, ops.ReduceSum(axes=[1])(cast(ops.Equal()(site[7], 1), s32)), total]


@converts("com.microsoft.FusedMatMul")
def fused_matmul(site: Site) -> Value:
    a, b = (
        x.transpose(*range(1, x.rank - 1), 0, -1) if site.flag(f"transBatch{name}") else x
        for x, name in zip((site[0], site[1]), "AB", strict=True)
    )
    product = ops.MatMul(transpose_a=site.flag("transA"), transpose_b=site.flag("transB"))(a, b)
    alpha = site.attribute("alpha", 1.0)
    return product if alpha == 1 else product * alpha


@converts("com.microsoft.FusedConv")
def fused_conv(site: Site) -> Value:
    result = _plus(conv(replace(site, inputs=site.inputs[:3])), site.optional(3))
    names = ("min", "max") if site.attribute("activation", "") == "Clip" else ("alpha", "beta")
    parameters = dict(zip(names, site.attribute("activation_params", []), strict=False))
    return _activated(site, result, parameters)


@converts("com.microsoft.FusedGemm")
def fused_gemm(site: Site) -> Value:
    parameters = {
        name.removeprefix("activation_"): v
        for name, v in site.attributes.items()
        if name.startswith("activation_")
    }
    return _activated(site, gemm(site), parameters)


def _activated(site: Site, x: Value, parameters: dict[str, float]) -> Value:
    """By the standard op of that name, in an opset where its parameters are attributes."""
    if not (name := site.attribute("activation", "")):
        return x
    if name not in _ACTIVATIONS:
        site.refuse(f"the activation {name} is not supported")
    alone = replace(site, op_type=name, opset=10, inputs=[x], attributes=parameters)
    result = CONVERTERS[name](alone)
    assert isinstance(result, Value)
    return result
