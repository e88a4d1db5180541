"""Scaled dot-product attention, spelled so that the catalogue fuses it into one kernel."""

import math
from collections.abc import Sequence
from typing import Any

from opweld import ops
from opweld.frontends.decompositions.attention import (
    Attended,
    attend,
    band,
    merge_heads,
    share_heads,
    split_heads,
)
from opweld.frontends.decompositions.tensors import number, split, unsqueeze
from opweld.frontends.torch.context import LoweringContext, Results, cast, decline_unless, lowers
from opweld.ir.graph import Value
from opweld.tensor.dtypes import boolean, f32


def _for_each_group(diff: Value, x: Value) -> Value:
    """Query heads that share `x` each add to its gradient."""
    (batch, groups, *rest), heads = x.shape, diff.shape[1]
    if groups == heads:
        return diff
    return ops.ReduceSum(axes=[2])(diff.reshape(batch, groups, heads // groups, *rest))


def _attended(
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> Attended:
    decline_unless(dropout == 0, "it has dropout")
    masks = [mask] if mask else []
    masks += [band(q.shape[2], k.shape[2], number(0))] if causal else []
    return attend(q, k, v, masks, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(context: LoweringContext, q: Value, k: Value, v: Value, *rest: Any) -> Results:
    """Training also wants the log-sum-exp of each row, which is 0 for one that sees no key."""
    attended = _attended(q, k, v, *rest)
    if not context.wants(1):
        return [attended.result]
    softmax = ops.SoftMax(axis=-1, mode="inf_as_zero")
    weights, totals = softmax.node([attended.stages[2]], [v.dtype, f32]).outputs
    totals = ops.Select()(ops.Equal()(totals, -math.inf), 0, totals)
    return [weights @ share_heads(v, q.shape[1]), totals.reshape(*q.shape[:-1])]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    context: LoweringContext,
    diff: Value,
    q: Value,
    keys: Value,
    values: Value,
    dst: Value,
    totals: Value,
    *rest: Any,
) -> Results:
    """The weights are computed again, from the log-sum-exp of each row."""
    k, v = (share_heads(x, q.shape[1]) for x in (keys, values))
    factor = 1 / ops.Sqrt()(cast(q.shape[-1], f32)) if rest[-1] is None else cast(rest[-1], f32)
    weights = ops.Exp()(_attended(q, k, v, *rest).stages[2] - unsqueeze(totals, -1))
    along = ops.ReduceSum(axes=[-1], keep_dims=True)(cast(diff, f32) * cast(dst, f32))
    diff_weights = ops.MatMul(transpose_b=True)(diff, v, dtype=f32)
    diff_scores = cast((diff_weights - along) * weights * factor, q.dtype)
    transposed = ops.MatMul(transpose_a=True)
    return [
        diff_scores @ k,
        _for_each_group(transposed(diff_scores, q), keys),
        _for_each_group(transposed(cast(weights, q.dtype), diff), values),
    ]


def _linear(x: Value, weights: Value, bias: Value) -> Value:
    return ops.MatMul(transpose_b=True)(x, weights, bias)


def _multi_head(
    inputs: Sequence[Value], heads: int, parameters: Sequence[Value], mask: Value | None, kind: int
) -> list[Value]:
    """The result, and each head's weights. A mask of kind 1 has a row for each sequence."""
    weights, biases = (split(x, 0, [x.shape[0] // 3] * 3) for x in parameters[:2])
    q, k, v = (split_heads(x, heads) for x in map(_linear, inputs, weights, biases))
    if mask and kind == 1:
        mask = mask.reshape(mask.shape[0], 1, 1, mask.shape[-1])
    attended = attend(q, k, v, [ops.Not()(cast(mask, boolean))] if mask else [])
    return [_linear(merge_heads(attended.result), *parameters[2:]), attended.stages[-1]]


@lowers("_native_multi_head_attention")
def multi_head(
    context: LoweringContext, q: Value, k: Value, v: Value, width: int, heads: int, *rest: Any
) -> Results:
    """What `nn.MultiheadAttention` becomes in inference."""
    *parameters, mask, needs_weights, averages, kind = rest
    dst, weights = _multi_head([q, k, v], heads, parameters, mask, kind)
    if not needs_weights:
        return [dst, context.zeros(1) if context.wants(1) else None]
    return [dst, ops.ReduceMean(axes=[1])(weights) if averages else weights]


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(context: LoweringContext, x: Value, width: int, heads: int, *rest: Any) -> Value:
    """What `nn.TransformerEncoderLayer` becomes in inference."""
    mixing, norms, feeding = rest[:4], rest[7:11], rest[11:15]
    gelu, norm_first, epsilon = rest[4:7]
    norm = ops.LayerNorm(epsilon=epsilon, keep_stats=False)
    activation = ops.GELU() if gelu else ops.ReLU()

    def mixed(x: Value) -> Value:
        return _multi_head([x] * 3, heads, mixing, *rest[15:])[0]

    def fed(x: Value) -> Value:
        return _linear(activation(_linear(x, *feeding[:2])), *feeding[2:])

    for block, given in ((mixed, norms[:2]), (fed, norms[2:])):
        affine = [cast(parameter, f32) for parameter in given]
        x = x + block(norm(x, *affine)) if norm_first else norm(x + block(x), *affine)
    return x
