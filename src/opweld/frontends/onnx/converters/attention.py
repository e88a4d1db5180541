"""ONNX's attention and rotary position embedding (RoPE)."""

import math

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions import attention as a
from opweld.frontends.decompositions.tensors import (
    cast,
    iota,
    narrow,
    number,
    pad,
    unsqueeze,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.dtypes import boolean, f32


@converts("Attention")
def attention(context: NodeContext) -> list[Value]:
    query, key, value = (context.ranked(index, 3, 4) for index in range(3))
    if query.rank == 3:
        query = a.split_heads(query, context.count("q_num_heads"))
        key, value = (a.split_heads(x, context.count("kv_num_heads")) for x in (key, value))
    require(key.rank == value.rank == 4, "Q, K and V must have one rank")
    offset = number(context.ranked(4, 4).shape[2] if context.has(4) else 0)
    if context.has(4):
        key, value = ops.Concat(axis=2)(context[4], key), ops.Concat(axis=2)(context[5], value)
    queries, keys = query.shape[2], key.shape[2]
    masks = [_lengthened(context.at_least(3, 1), keys)] if context.has(3) else []
    used = value
    if context.has(6):
        filled = context[6].reshape(-1, 1, 1, 1)
        masks.append(ops.Less()(iota(keys), filled))
        offset, used = filled - number(queries), a.cleared(value, filled)
    reach = [context.attribute(f"{side}_window_size", -1) for side in ("left", "right")]
    behind, ahead = (None if size < 0 else size for size in reach)
    ahead = 0 if context.flag("is_causal") else ahead
    if (behind, ahead) != (None, None):
        masks.append(a.band(queries, keys, offset, behind, ahead))
    scale, cap = context.attribute("scale", None), context.attribute("softcap", 0.0)
    done = a.attend(query, key, used, masks, scale, cap)
    result = a.merge_heads(done.result) if context[0].rank == 3 else done.result
    shown = context.choice("qk_matmul_output_mode", dict(enumerate(done.stages)), 0)
    return [cast(result, query.dtype), key, value, cast(shown, query.dtype)]


def _lengthened(mask: Value, keys: Dim) -> Value:
    """Keys beyond the end of the mask do not count."""
    if not (isinstance(keys, int) and isinstance(mask.shape[-1], int)):
        return mask
    none = [0] * mask.rank
    mask = mask if mask.dtype is boolean else cast(mask, f32)
    fill = number(False if mask.dtype is boolean else -math.inf, mask.dtype)
    return pad(mask, none, [*none[1:], maximum(keys - mask.shape[-1], 0)], value=fill)


@converts("RotaryEmbedding")
def rotary_embedding(context: NodeContext) -> Value:
    x, angles = context.ranked(0, 3, 4), [context[1], context[2]]
    heads = a.split_heads(x, context.attribute("num_heads", 0)) if x.rank == 3 else x
    if context.has(3):
        angles = [ops.Gather()(table, context[3]) for table in angles]
    half = rotated_pairs(context) or heads.shape[-1] // 2
    cos, sin = (unsqueeze(narrow(table, -1, 0, half), 1) for table in angles)
    turned = a.rotate(heads, cos, sin, context.flag("interleaved"))
    return a.merge_heads(turned) if x.rank == 3 else turned


def rotated_pairs(context: NodeContext) -> int:
    """How many pairs of each head turn, or 0 if the node does not say."""
    width: int = context.attribute("rotary_embedding_dim", 0)
    require(width >= 0 and width % 2 == 0, f"rotary_embedding_dim is {width}; it must be even")
    return width // 2
