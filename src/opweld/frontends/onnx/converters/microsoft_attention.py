"""The attention ops of the `com.microsoft` domain."""

import math
from collections.abc import Iterable

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions import attention as a
from opweld.frontends.decompositions.tensors import (
    cast,
    iota,
    narrow,
    number,
    pad,
    pick,
    split,
    unsqueeze,
)
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.converters.attention import rotated_pairs
from opweld.ir.graph import Value
from opweld.ops.channels import require_shape
from opweld.passes.widen_intermediates import rounded_to
from opweld.tensor.dims import Dim, at_most, maximum
from opweld.tensor.dtypes import FLOATS_16, f32, s8, s64
from opweld.tensor.shapes import may_equal, may_fit

_MASKING = ("num_heads", "scale", "mask_filter_value", "unidirectional")


@converts("com.microsoft.Attention")
def attention(context: NodeContext) -> list[Value]:
    """Each of the three projections is a product of its own, so nothing has to be split."""
    _limit(context, 6, (*_MASKING, "qkv_hidden_sizes"))
    widths = context.attribute("qkv_hidden_sizes", []) or [context.ranked(1, 2).shape[1] // 3] * 3
    require(len(widths) == 3, f"qkv_hidden_sizes is {widths}; it needs 3 entries")
    parts = [context[0] @ weights for weights in split(context[1], 1, widths)]
    if context.has(2):
        parts = [x + bias for x, bias in zip(parts, split(context[2], 0, widths), strict=True)]
    query, key, value = (a.split_heads(x, context.count("num_heads")) for x in parts)
    past = context.ranked(4, 5).shape[3] if context.has(4) else 0
    if context.has(4):
        key, value = (_after(pick(context[4], 0, n), x) for n, x in enumerate((key, value)))
    result = a.merge_heads(_attended(context, query, key, value, past, context.optional(3)).result)
    if context.output_count == 1 or key.shape != value.shape:
        return [result]
    return [result, ops.Concat(axis=0)(unsqueeze(key, 0), unsqueeze(value, 0))]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(context: NodeContext) -> list[Value]:
    _limit(context, 8, _MASKING)
    parts, start = _query_key_value(context), 0
    for n, x in enumerate(parts):
        if x.rank == 3:  # otherwise it is a cache, which has its bias and its heads already
            width = context.fixed(x.shape[2])
            x = x + narrow(context[3], 0, start, width) if context.has(3) else x
            start += width
            parts[n] = a.split_heads(x, context.count("num_heads"))
    query, key, value = parts
    past = context.ranked(6, 4).shape[2] if context.has(6) else 0
    if context.has(6):
        key, value = _after(context[6], key), _after(context[7], value)
    done = _attended(context, query, key, value, past, context.optional(4))
    return [a.merge_heads(done.result), key, value, cast(done.stages[2], query.dtype)]


def _query_key_value(context: NodeContext) -> list[Value]:
    """All three, or the last two, may be packed as [batch, length, heads, 3 or 2, size]."""
    if context.has(2):
        return [context.ranked(index, 3, 4) for index in range(3)]
    apart = [context.ranked(0, 3)] if context.has(1) else []
    packed, count = context.ranked(len(apart), 5), 3 - len(apart)
    batch, length, _, _, size = packed.shape
    heads = context.count("num_heads")
    require_shape("the packed input", packed.type, (batch, length, heads, count, size))
    return apart + [pick(packed, 3, n).reshape(batch, length, heads * size) for n in range(count)]


def _attended(
    context: NodeContext, query: Value, key: Value, value: Value, past: Dim, mask: Value | None
) -> a.Attended:
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    masks = [context[5]] if context.has(5) else []
    if mask is not None:
        if not 1 <= mask.rank <= 3:
            context.refuse(f"a mask of {mask.type} is not supported")
        if mask.rank == 1:
            counts = _within_bounds(cast(mask, s64), batch, keys)
        else:
            rows = mask.shape[1] if mask.rank == 3 else 1
            counts = ops.Less()(0, mask.reshape(mask.shape[0], 1, rows, mask.shape[-1]))
        penalty = number(context.attribute("mask_filter_value", -10000.0), f32)
        masks.append(ops.Select()(counts, number(0, f32), penalty))
    if context.flag("unidirectional"):
        masks.append(_causal(queries, keys, past))
    scale = context.attribute("scale", 0.0) or None
    return a.attend(query, key, value, masks, scale)


def _within_bounds(bounds: Value, batch: Dim, keys: Dim) -> Value:
    """Whether each key counts, given where each row ends and, after those, where each starts."""
    if bounds.shape[0] == 3 * batch + 2:  # the ends, and then offsets that only a GPU reads
        bounds = narrow(bounds, 0, 0, batch)
    length = bounds.shape[0]
    has_starts = length == 2 * batch != 0
    fits = has_starts or may_equal(length, batch)
    require(fits, f"the mask is {bounds.type}; it needs 1 or 2 entries for each of {batch} rows")
    rows = bounds.reshape(1 + has_starts, batch, 1, 1, 1)
    before_end = ops.Less()(iota(keys), pick(rows, 0, 0))
    if not has_starts:
        return before_end
    return ops.And()(before_end, ops.LessEqual()(pick(rows, 0, 1), iota(keys)))


def _causal(queries: Dim, keys: Dim, past: Dim) -> Value:
    """The first query follows the past. In ONNX Runtime, the last one sees every key."""
    earlier = a.band(queries, keys, number(past))
    if at_most(keys, past + queries):
        return earlier
    return ops.Or()(earlier, ops.Equal()(iota(queries, 1), number(queries - 1)))


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(context: NodeContext) -> list[Value]:
    """Each row of the batch has its own length, and appends to its cache from there."""
    known: tuple[str, ...] = (
        "num_heads",
        "kv_num_heads",
        "scale",
        "softcap",
        "local_window_size",
        "causal",
    )
    known += ("do_rotary", "rotary_interleaved", "smooth_softmax", "qk_output")
    known += ("sliding_window_cache",)
    _limit(context, 14, (*known, "k_quant_type", "v_quant_type", "kv_cache_bit_width"))
    heads = [context.count("num_heads"), *[context.count("kv_num_heads")] * 2]
    if context.has(1):
        query, key, value = map(a.split_heads, (context[0], context[1], context[2]), heads)
    else:
        query, key, value = split(a.split_heads(context[0], sum(heads)), 1, heads)
    require(
        context[6].dtype.is_integer, f"the total length is {context[6].type}; it must be an integer"
    )
    length, total = query.shape[2], context.size(6)
    filled = cast(context[5], s64).reshape(-1, 1, 1, 1) + 1
    first = ops.Maximum()(filled - number(length), 0)  # a padded prompt is shorter than `length`
    positions = first + iota(length, 1)
    if context.flag("do_rotary"):
        ids = context.optional(9) or positions.reshape(-1, length)
        cos, sin = (unsqueeze(ops.Gather()(context[table], ids), 1) for table in (7, 8))
        query, key = (
            a.rotate(x, cos, sin, context.flag("rotary_interleaved")) for x in (query, key)
        )
    if value.shape[2] == length != 1:
        value = _finite_padding(value, ops.Less()(positions, filled))
    scales, dtype = _cache_scales(context, key), query.dtype
    if scales:
        key, value = (_as_codes(x, scale) for x, scale in zip((key, value), scales, strict=True))
    if context.has(3):
        added = key.shape[2]
        fits = may_equal(value.shape[2], added) and (added == 0 or may_equal(added, length))
        require(fits, f"with a cache, it takes {length} new keys and values, or none of either")
        if context.flag("sliding_window_cache"):  # nothing is dropped here: the cache grows
            is_whole = may_fit(total - added, context.ranked(3, 4).shape[2])
            require(is_whole, "its cache has dropped old positions; feed each present back whole")
        start = filled if added == 0 else first
        key = _written(context.ranked(3, 4), key, start, total)
        value = _written(context.ranked(4, 4), value, start, total)
    keys, window = key.shape[2], context.attribute("local_window_size", -1)
    masks = [context[10]] if context.has(10) else []
    masks.append(ops.Less()(iota(keys), filled))
    if context.flag("causal", True):
        masks.append(a.band(length, keys, first, window - 1 if window > 0 else None))
    elif window > 0:
        context.refuse("a local window is supported only with causal attention")
    scale, cap = context.attribute("scale", 0.0) or None, context.attribute("softcap", 0.0)
    if scales:  # they go into the queries and the result, so that the cache is only widened
        for_keys, for_values = (a.share_heads(x, heads[0]) for x in scales)
        operands = cast(query, f32) * for_keys, cast(key, f32), cast(value, f32)
        done = a.attend(*operands, masks, scale, cap, _sink(context))
        result = cast(done.result * for_values, dtype)
    else:
        result = (done := a.attend(query, key, value, masks, scale, cap, _sink(context))).result
    results = [a.merge_heads(result), key, value]
    _, _, masked, weights = done.stages
    scores = ops.Select()(ops.Equal()(masked, -math.inf), number(0, f32), masked)
    stage = context.choice("qk_output", {0: None, 1: scores, 2: weights}, 0)
    return [*results, cast(stage, query.dtype)] if stage else results


def _cache_scales(context: NodeContext, key: Value) -> list[Value]:
    """Of the keys and of the values, if the cache is int8: one in all, or one for each channel."""
    kinds = {context.attribute(f"{side}_quant_type", "NONE") for side in "kv"}
    if kinds == {"NONE"}:
        return []
    if "NONE" in kinds or context.attribute("kv_cache_bit_width", 8) != 8:
        context.refuse("a quantised cache must have 8 bits, for both keys and values")
    require(context.has(12) and context.has(13), "a quantised cache needs k_scale and v_scale")
    _, heads, _, size = key.shape
    scales = cast(context[12], f32), cast(context[13], f32)
    return [
        x.reshape(1, 1, 1, 1) if x.type.size == 1 else x.reshape(1, heads, 1, size) for x in scales
    ]


def _as_codes(x: Value, scale: Value) -> Value:
    return ops.DynamicQuantize()(cast(x, f32) / scale, number(1, f32), dtype=s8)


def _sink(context: NodeContext) -> Value | None:
    """A smooth softmax is one whose sink is 0."""
    if context.has(11):
        return context[11].reshape(context.count("num_heads"), 1, 1)
    return number(0, f32) if context.attribute("smooth_softmax", 0) == 1 else None


def _finite_padding(value: Value, is_token: Value) -> Value:
    """A prompt's padding goes into the cache, where a NaN would spread from behind the mask."""
    kept = ops.Or()(is_token, ops.Less()(ops.Abs()(value), math.inf))
    return ops.Select()(kept, value, number(0, value.dtype))


def _written(cache: Value, new: Value, first: Value, total: Dim) -> Value:
    """The cache up to `first`, then `new`, then zeros in place of what the unused slots held."""
    batch, heads, length, size = new.shape
    require_shape("the cache", cache.type, (batch, heads, cache.shape[2], size))
    slots = maximum(total, cache.shape[2])
    if not may_fit(1, length):
        return a.cleared(pad(cache, [0] * 4, [0, 0, slots - cache.shape[2], 0]), first)
    require(may_fit(length, slots), f"{length} new tokens do not fit a total length of {slots}")
    if new.dtype in FLOATS_16:  # so that the cache stays 16-bit
        new = rounded_to(new, new.dtype)
    # A position out of range fails the run. It must not become 0, and so wipe a state's cache.
    checked = ops.Maximum()(ops.Bounded(most=slots - length)(first), first)
    starts = ops.Expand(shape=(batch,))(checked.reshape(-1))
    return ops.WriteCache(slots=slots)(cache, new, starts)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(context: NodeContext) -> Value:
    _limit(context, 4, ("interleaved", "num_heads", "rotary_embedding_dim", "scale"))
    x, ids, half = context.ranked(0, 3, 4), context[1], context.ranked(2, 2).shape[1]
    require(half != 0, f"the cosines are {context[2].type}; each position needs at least one")
    count = context.attribute("num_heads", 0) or x.shape[-1] // (2 * half)
    heads = a.split_heads(x, count) if x.rank == 3 else x
    if ids.rank < 2:  # only the first position is given
        ids = unsqueeze(ids.reshape() + iota(heads.shape[2]), 0)
    half = rotated_pairs(context) or half
    cos, sin = (unsqueeze(narrow(ops.Gather()(context[n], ids), -1, 0, half), 1) for n in (2, 3))
    turned = a.rotate(heads, cos, sin, context.flag("interleaved"))
    return a.merge_heads(turned) if x.rank == 3 else turned


def _after(past: Value, new: Value) -> Value:
    return ops.Concat(axis=2)(past, new)


def _limit(context: NodeContext, inputs: int, attributes: Iterable[str]) -> None:
    """These ops gain options with each release. One that is not known here must be switched off."""
    for index in range(inputs, len(context.inputs)):
        if context.has(index):
            context.refuse(f"its input {index} is not supported")
    for name in context.attributes.keys() - set(attributes):
        if context.attributes[name] not in (0, -1, "NONE") and not name.endswith("epsilon"):
            context.refuse(f"its attribute {name} is not supported")
