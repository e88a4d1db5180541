"""Scaled dot-product attention, spelled so that the catalogue fuses it into one kernel."""

import math
from typing import Any

from opweld import ops
from opweld.frontends.lowering.attention import Attended, attend, band, share_heads
from opweld.frontends.lowering.tensors import number, unsqueeze
from opweld.frontends.torch.site import Results, Site, cast, decline_unless, lowers
from opweld.ir.graph import Value
from opweld.tensor.dtypes import f32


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
def attention(site: Site, q: Value, k: Value, v: Value, *rest: Any) -> Results:
    """Training also wants the log-sum-exp of each row, which is 0 for one that sees no key."""
    attended = _attended(q, k, v, *rest)
    if not site.wants(1):
        return [attended.result]
    softmax = ops.SoftMax(axis=-1, mode="inf_as_zero")
    weights, totals = softmax.node([attended.stages[2]], [v.dtype, f32]).outputs
    totals = ops.Select()(ops.Equal()(totals, -math.inf), 0, totals)
    return [weights @ share_heads(v, q.shape[1]), totals.reshape(*q.shape[:-1])]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site,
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
