"""The attention ops of the `com.microsoft` domain."""

from collections.abc import Iterable

from opweld import ops
from opweld.errors import require
from opweld.frontends.lowering import attention as a
from opweld.frontends.lowering.tensors import (
    cast,
    iota,
    narrow,
    number,
    pad,
    pick,
    split,
    unsqueeze,
)
from opweld.frontends.onnx.sequences import rotated_pairs
from opweld.frontends.onnx.site import Site, converts
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.dtypes import f32, s64
from opweld.tensor.shapes import may_equal

_MASKING = ("num_heads", "scale", "mask_filter_value", "unidirectional")


@converts("com.microsoft.Attention")
def attention(site: Site) -> list[Value]:
    """Each of the three projections is a product of its own, so nothing has to be split."""
    _limit(site, 6, (*_MASKING, "qkv_hidden_sizes"))
    widths = site.attribute("qkv_hidden_sizes", [site.ranked(1, 2).shape[1] // 3] * 3)
    require(len(widths) == 3, f"qkv_hidden_sizes is {widths}; it needs 3 entries")
    parts = [site[0] @ weights for weights in split(site[1], 1, widths)]
    if site.has(2):
        parts = [x + bias for x, bias in zip(parts, split(site[2], 0, widths), strict=True)]
    query, key, value = (a.split_heads(x, site.count("num_heads")) for x in parts)
    if site.has(4):
        key, value = (_after(pick(site[4], 0, n), x) for n, x in enumerate((key, value)))
    result = _attended(site, query, key, value, site.optional(3), site.optional(5))
    if site.output_count == 1 or key.shape != value.shape:
        return [result]
    return [result, ops.Concat(axis=0)(unsqueeze(key, 0), unsqueeze(value, 0))]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(site: Site) -> list[Value]:
    _limit(site, 8, _MASKING)
    if not site.has(2):
        site.refuse("packed queries, keys and values are not supported")
    parts, start = [site.ranked(index, 3, 4) for index in range(3)], 0
    for n, x in enumerate(parts):
        if x.rank == 3:  # otherwise it is a cache, which has its bias and its heads already
            width = site.fixed(x.shape[2])
            x = x + narrow(site[3], 0, start, width) if site.has(3) else x
            start += width
            parts[n] = a.split_heads(x, site.count("num_heads"))
    query, key, value = parts
    if site.has(6):
        key, value = _after(site[6], key), _after(site[7], value)
    return [_attended(site, query, key, value, site.optional(4), site.optional(5)), key, value]


def _attended(
    site: Site, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None
) -> Value:
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    masks = [] if bias is None else [bias]
    if mask is not None:
        if not 1 <= mask.rank <= 3 or (mask.rank == 1 and not may_equal(mask.shape[0], batch)):
            site.refuse(f"a mask of {mask.type} is not supported")
        if mask.rank == 1:
            counts = ops.Less()(iota(keys), cast(mask, s64).reshape(batch, 1, 1, 1))
        else:
            rows = mask.shape[1] if mask.rank == 3 else 1
            counts = ops.Less()(0, mask.reshape(mask.shape[0], 1, rows, mask.shape[-1]))
        penalty = number(site.attribute("mask_filter_value", -10000.0), f32)
        masks.append(ops.Select()(counts, number(0, f32), penalty))
    if site.flag("unidirectional"):
        masks.append(a.band(queries, keys, number(keys - queries)))
    scale = site.attribute("scale", 0.0) or None
    return a.merge_heads(a.attend(query, key, value, masks, scale).result)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(site: Site) -> list[Value]:
    """Each row of the batch has its own length, and appends to its cache from there."""
    known = ("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "causal")
    _limit(site, 11, (*known, "do_rotary", "rotary_interleaved"))
    heads = [site.count("num_heads"), *[site.count("kv_num_heads")] * 2]
    if site.has(1):
        query, key, value = map(a.split_heads, (site[0], site[1], site[2]), heads)
    else:
        query, key, value = split(a.split_heads(site[0], sum(heads)), 1, heads)
    require(site[6].dtype.is_integer, f"the total length is {site[6].type}; it must be an integer")
    length, total = query.shape[2], site.size(6)
    filled = cast(site[5], s64).reshape(-1, 1, 1, 1) + 1
    first = ops.Maximum()(filled - number(length), 0)  # a padded prompt is shorter than `length`
    positions = first + iota(length, 1)
    if site.flag("do_rotary"):
        ids = site.optional(9) or positions.reshape(-1, length)
        cos, sin = (unsqueeze(ops.Gather()(site[table], ids), 1) for table in (7, 8))
        query, key = (a.rotate(x, cos, sin, site.flag("rotary_interleaved")) for x in (query, key))
    if site.has(3):
        key = _written(site.ranked(3, 4), key, positions, total)
        value = _written(site.ranked(4, 4), value, positions, total)
    keys, window = key.shape[2], site.attribute("local_window_size", -1)
    masks = [ops.Less()(iota(keys), filled)]
    if site.has(10):
        masks.append(site[10])
    if site.flag("causal", True):
        masks.append(a.band(length, keys, first, window - 1 if window > 0 else None))
    elif window > 0:
        site.refuse("a local window is supported only with causal attention")
    scale, cap = site.attribute("scale", 0.0) or None, site.attribute("softcap", 0.0)
    return [a.merge_heads(a.attend(query, key, value, masks, scale, cap).result), key, value]


def _written(cache: Value, new: Value, positions: Value, total: Dim) -> Value:
    room = pad(cache, [0] * 4, [0, 0, maximum(total - cache.shape[2], 0), 0])
    return ops.ScatterElements(axis=2)(room, ops.Expand(shape=new.shape)(positions), new)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(site: Site) -> Value:
    _limit(site, 4, ("interleaved", "num_heads", "rotary_embedding_dim", "scale"))
    x, ids, half = site.ranked(0, 3, 4), site[1], site.ranked(2, 2).shape[1]
    require(half != 0, f"the cosines are {site[2].type}; each position needs at least one")
    count = site.attribute("num_heads", 0) or x.shape[-1] // (2 * half)
    heads = a.split_heads(x, count) if x.rank == 3 else x
    if ids.rank < 2:  # only the first position is given
        ids = unsqueeze(ids.reshape() + iota(heads.shape[2]), 0)
    half = rotated_pairs(site) or half
    cos, sin = (unsqueeze(narrow(ops.Gather()(site[n], ids), -1, 0, half), 1) for n in (2, 3))
    turned = a.rotate(heads, cos, sin, site.flag("interleaved"))
    return a.merge_heads(turned) if x.rank == 3 else turned


def _after(past: Value, new: Value) -> Value:
    return ops.Concat(axis=2)(past, new)


def _limit(site: Site, inputs: int, attributes: Iterable[str]) -> None:
    """These ops gain options with each release. One that is not known here must be switched off."""
    for index in range(inputs, len(site.inputs)):
        if site.has(index):
            site.refuse(f"its input {index} is not supported")
    for name in site.attributes.keys() - set(attributes):
        if site.attributes[name] not in (0, -1, "NONE") and not name.endswith("epsilon"):
            site.refuse(f"its attribute {name} is not supported")
