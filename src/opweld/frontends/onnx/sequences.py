"""ONNX's attention and recurrent layers."""

import math

from opweld import ops
from opweld.errors import require
from opweld.frontends.decompositions import attention as a
from opweld.frontends.decompositions.tensors import (
    cast,
    flip,
    full,
    iota,
    narrow,
    number,
    pad,
    pick,
    unsqueeze,
)
from opweld.frontends.onnx.site import Site, converts
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.ops.channels import require_shape
from opweld.ops.scan import GATES
from opweld.tensor.dims import Dim, at_most, maximum
from opweld.tensor.dtypes import boolean, f32, s64

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # backward?


@converts("Attention")
def attention(site: Site) -> list[Value]:
    query, key, value = (site.ranked(index, 3, 4) for index in range(3))
    if query.rank == 3:
        query = a.split_heads(query, site.count("q_num_heads"))
        key, value = (a.split_heads(x, site.count("kv_num_heads")) for x in (key, value))
    require(key.rank == value.rank == 4, "Q, K and V must have one rank")
    offset = number(site.ranked(4, 4).shape[2] if site.has(4) else 0)
    if site.has(4):
        key, value = ops.Concat(axis=2)(site[4], key), ops.Concat(axis=2)(site[5], value)
    queries, keys = query.shape[2], key.shape[2]
    masks = [_lengthened(site.at_least(3, 1), keys)] if site.has(3) else []
    used = value
    if site.has(6):
        filled = site[6].reshape(-1, 1, 1, 1)
        masks.append(ops.Less()(iota(keys), filled))
        offset, used = filled - number(queries), a.cleared(value, filled)
    reach = [site.attribute(f"{side}_window_size", -1) for side in ("left", "right")]
    behind, ahead = (None if size < 0 else size for size in reach)
    ahead = 0 if site.flag("is_causal") else ahead
    if (behind, ahead) != (None, None):
        masks.append(a.band(queries, keys, offset, behind, ahead))
    scale, cap = site.attribute("scale", None), site.attribute("softcap", 0.0)
    done = a.attend(query, key, used, masks, scale, cap)
    result = a.merge_heads(done.result) if site[0].rank == 3 else done.result
    shown = site.choice("qk_matmul_output_mode", dict(enumerate(done.stages)), 0)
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
def rotary_embedding(site: Site) -> Value:
    x, angles = site.ranked(0, 3, 4), [site[1], site[2]]
    heads = a.split_heads(x, site.attribute("num_heads", 0)) if x.rank == 3 else x
    if site.has(3):
        angles = [ops.Gather()(table, site[3]) for table in angles]
    half = rotated_pairs(site) or heads.shape[-1] // 2
    cos, sin = (unsqueeze(narrow(table, -1, 0, half), 1) for table in angles)
    turned = a.rotate(heads, cos, sin, site.flag("interleaved"))
    return a.merge_heads(turned) if x.rank == 3 else turned


def rotated_pairs(site: Site) -> int:
    """How many pairs of each head turn, or 0 if the node does not say."""
    width: int = site.attribute("rotary_embedding_dim", 0)
    require(width >= 0 and width % 2 == 0, f"rotary_embedding_dim is {width}; it must be even")
    return width // 2


@converts(*_ACTIVATIONS)
def recurrent(site: Site) -> list[Value]:
    """Outputs, last hidden states and last cell states, each with an axis of directions."""
    backward, batch_first = site.choice("direction", _DIRECTIONS, "forward"), site.flag("layout")
    if site.flag("input_forget"):
        site.refuse("coupled input and forget gates are not supported")
    x = site.ranked(0, 3)
    x = cast(x.transpose(1, 0, 2) if batch_first else x, f32)
    _check_shapes(site, x, len(backward))
    cells = [_cell(site, index) for index in range(len(backward))]
    operands = [_operands(site, x, index, reverse) for index, reverse in enumerate(backward)]
    if len(set(cells)) == 1:  # so threads can take a direction each
        both = cells[0](*(ops.Concat(axis=0)(*parts) for parts in zip(*operands, strict=True)))
        histories = [pick(both, 0, index) for index in range(len(backward))]
    else:
        histories = [pick(cell(*own), 0, 0) for cell, own in zip(cells, operands, strict=True)]
    runs = [_results(site, *pair) for pair in zip(histories, backward, strict=True)]
    outputs, *states = (
        ops.Concat(axis=-3)(*(unsqueeze(part, -3) for part in parts))
        for parts in zip(*runs, strict=True)
    )
    if batch_first:
        outputs, states = outputs.transpose(2, 0, 1, 3), [s.transpose(1, 0, 2) for s in states]
    return [cast(result, site[0].dtype) for result in (outputs, *states)]


def _check_shapes(site: Site, x: Value, directions: int) -> None:
    (_, batch, width), gates = x.shape, GATES[site.op_type.lower()]
    units = site.attribute("hidden_size", site.ranked(2, 3).shape[-1])
    require(not at_most(units, 0), f"hidden_size is {units}; it must be positive")
    state = (batch, directions, units) if site.flag("layout") else (directions, batch, units)
    wanted = {
        "W": (directions, gates * units, width),
        "R": (directions, gates * units, units),
        "B": (directions, 2 * gates * units),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (directions, 3 * units),
    }
    for index, (name, shape) in enumerate(wanted.items(), 1):
        if site.has(index):
            require_shape(name, site[index].type, shape)


def _operands(site: Site, x: Value, direction: int, reverse: bool) -> list[Value]:
    """The inputs of `Recurrence`, for one run."""
    (time, batch, _), units, gates = x.shape, site[2].shape[-1], GATES[site.op_type.lower()]

    def given(index: int, *shape: Dim, axis: int = 0) -> Value:
        if not site.has(index):
            return full(shape, 0, f32)
        return cast(pick(site[index], axis, direction), f32).reshape(*shape)

    bias = given(3, 2, gates * units)
    inputs = ops.MatMul(transpose_b=True)(x, given(1, gates * units, -1)) + pick(bias, 0, 0)
    extra = pick(bias, 0, 1).reshape(gates, units)
    if site.op_type == "LSTM":
        inputs, extra = inputs + pick(bias, 0, 1), pad(given(7, 3, units), [0, 0], [1, 0])
    slots = (5, 6) if site.op_type == "LSTM" else (5,)
    initial = [given(slot, 1, batch, units, axis=int(site.flag("layout"))) for slot in slots]
    inputs, active = inputs.reshape(time, batch, gates, units), _active(site, time, batch)
    if reverse:
        inputs, active = flip(inputs, 0), flip(active, 0)
    weights = given(2, gates, units, units).transpose(0, 2, 1)
    return [unsqueeze(x, 0) for x in (inputs, weights, extra, ops.Concat(axis=0)(*initial), active)]


def _active(site: Site, time: Dim, batch: Dim) -> Value:
    lengths = ops.Bounded(most=time)(site[4]) if site.has(4) else full([batch], time, s64)
    return ops.Less()(iota(time, 1), cast(lengths, s64))


def _results(site: Site, history: Value, reverse: bool) -> list[Value]:
    """Of one direction: its outputs, and its last states. An empty sequence has zeros for both."""
    time, batch = history.shape[0] - 1, history.shape[2]
    outputs = pick(narrow(history, 0, 1, time), 1, 0)
    outputs, last = flip(outputs, 0) if reverse else outputs, pick(history, 0, time)
    if site.has(4):
        outputs = ops.Select()(unsqueeze(_active(site, time, batch), 2), outputs, number(0, f32))
        last = ops.Select()(unsqueeze(ops.Equal()(site[4], 0), 1), number(0, f32), last)
    return [outputs, *(pick(last, 0, state) for state in range(site.fixed(history.shape[1])))]


def _cell(site: Site, direction: int) -> Op:
    usual = _ACTIVATIONS[site.op_type]
    names = site.attribute("activations", []) or usual * 2
    names = names[direction * len(usual) :][: len(usual)]
    if unknown := set(names) - {"Sigmoid", "Tanh", "Relu"}:
        site.refuse(f"the activation {unknown.pop()} is not supported")
    cell = "gru_reset_after" if site.flag("linear_before_reset") else site.op_type.lower()
    activations = [name.lower() for name in names]
    return ops.Recurrence(cell=cell, activations=activations, clip=site.attribute("clip", None))
