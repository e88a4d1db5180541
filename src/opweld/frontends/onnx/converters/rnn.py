"""ONNX's recurrent layers: RNN, GRU and LSTM."""

from collections.abc import Callable
from functools import partial

from opweld import ops
from opweld.errors import require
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
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.ir.graph import Value
from opweld.ir.op import Op
from opweld.ops.channels import require_shape
from opweld.ops.scan import GATES
from opweld.tensor.dims import Dim, at_most
from opweld.tensor.dtypes import f32, s64

_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# The activations that have each parameter, with its default.
_ALPHAS = {"affine": 1.0, "leakyrelu": 0.01, "thresholdedrelu": 1.0, "scaledtanh": 1.0}
_ALPHAS |= {"hardsigmoid": 0.2, "elu": 1.0}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}
# For each run of a direction attribute, whether it goes backward.
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converts(*_ACTIVATIONS)
def recurrent(context: NodeContext) -> list[Value]:
    return recurrent_layer(context, lambda direction: pick(context[1], 0, direction))


def recurrent_layer(context: NodeContext, input_weights: Callable[[int], Value]) -> list[Value]:
    """Outputs, last hidden states and last cell states, each with an axis of directions.

    `input_weights` gives one direction of W.
    """
    backward, batch_first = (
        context.choice("direction", _DIRECTIONS, "forward"),
        context.flag("layout"),
    )
    x = context.ranked(0, 3)
    x = cast(x.transpose(1, 0, 2) if batch_first else x, f32)
    _check_shapes(context, x, len(backward))
    cells = _cells(context, len(backward))
    operands = [
        _operands(context, x, input_weights(index), index, reverse)
        for index, reverse in enumerate(backward)
    ]
    if len(set(cells)) == 1:  # so threads can take a direction each
        both = cells[0](*(ops.Concat(axis=0)(*parts) for parts in zip(*operands, strict=True)))
        histories = [pick(both, 0, index) for index in range(len(backward))]
    else:
        histories = [pick(cell(*own), 0, 0) for cell, own in zip(cells, operands, strict=True)]
    runs = [_results(context, *pair) for pair in zip(histories, backward, strict=True)]
    outputs, *states = (
        ops.Concat(axis=-3)(*(unsqueeze(part, -3) for part in parts))
        for parts in zip(*runs, strict=True)
    )
    if batch_first:
        outputs, states = outputs.transpose(2, 0, 1, 3), [s.transpose(1, 0, 2) for s in states]
    return [cast(result, context[0].dtype) for result in (outputs, *states)]


def _check_shapes(context: NodeContext, x: Value, directions: int) -> None:
    (_, batch, width), gates = x.shape, GATES[context.op_type.lower()]
    units = context.attribute("hidden_size", context.ranked(2, 3).shape[-1])
    require(not at_most(units, 0), f"hidden_size is {units}; it must be positive")
    state = (batch, directions, units) if context.flag("layout") else (directions, batch, units)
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
        if context.has(index):
            require_shape(name, context[index].type, shape)


def _operands(
    context: NodeContext, x: Value, w: Value, direction: int, reverse: bool
) -> list[Value]:
    """The inputs of `Recurrence`, for one run."""
    time, batch, _ = x.shape
    units, gates = context[2].shape[-1], GATES[context.op_type.lower()]

    def given(index: int, *shape: Dim, axis: int = 0) -> Value:
        if not context.has(index):
            return full(shape, 0, f32)
        return cast(pick(context[index], axis, direction), f32).reshape(*shape)

    bias = given(3, 2, gates * units)
    inputs = ops.MatMul(transpose_b=True)(x, cast(w, f32)) + pick(bias, 0, 0)
    extra = pick(bias, 0, 1).reshape(gates, units)
    if context.op_type == "LSTM":
        inputs, extra = inputs + pick(bias, 0, 1), pad(given(7, 3, units), [0, 0], [1, 0])
    direction_axis = 1 if context.flag("layout") else 0
    slots = (5, 6) if context.op_type == "LSTM" else (5,)
    initial = [given(slot, 1, batch, units, axis=direction_axis) for slot in slots]
    inputs, active = inputs.reshape(time, batch, gates, units), _active(context, time, batch)
    if reverse:
        inputs, active = flip(inputs, 0), flip(active, 0)
    weights = given(2, gates, units, units).transpose(0, 2, 1)
    return [unsqueeze(x, 0) for x in (inputs, weights, extra, ops.Concat(axis=0)(*initial), active)]


def _active(context: NodeContext, time: Dim, batch: Dim) -> Value:
    lengths = ops.Bounded(most=time)(context[4]) if context.has(4) else full([batch], time, s64)
    return ops.Less()(iota(time, 1), cast(lengths, s64))


def _results(context: NodeContext, history: Value, reverse: bool) -> list[Value]:
    """Of one direction: its outputs, and its last states. An empty sequence has zeros for both."""
    time, batch = history.shape[0] - 1, history.shape[2]
    outputs = pick(narrow(history, 0, 1, time), 1, 0)
    outputs, last = flip(outputs, 0) if reverse else outputs, pick(history, 0, time)
    if context.has(4):
        outputs = ops.Select()(unsqueeze(_active(context, time, batch), 2), outputs, number(0, f32))
        last = ops.Select()(unsqueeze(ops.Equal()(context[4], 0), 1), number(0, f32), last)
    return [outputs, *(pick(last, 0, state) for state in range(context.fixed(history.shape[1])))]


def _cells(context: NodeContext, directions: int) -> list[Op]:
    usual = _ACTIVATIONS[context.op_type]
    names = [name.lower() for name in context.attribute("activations", []) or usual * directions]
    needed = len(usual) * directions
    require(len(names) >= needed, f"it has {len(names)} activations; it needs {needed}")
    alphas = _parameters(context, "activation_alpha", names, _ALPHAS)
    betas = _parameters(context, "activation_beta", names, _BETAS)
    cell = partial(
        ops.Recurrence,
        cell="gru_reset_after" if context.flag("linear_before_reset") else context.op_type.lower(),
        clip=context.attribute("clip", None),
        coupled=context.flag("input_forget"),
    )
    parts = (slice(start, start + len(usual)) for start in range(0, needed, len(usual)))
    return [cell(activations=names[own], alphas=alphas[own], betas=betas[own]) for own in parts]


def _parameters(
    context: NodeContext, attribute: str, names: list[str], defaults: dict[str, float]
) -> list[float]:
    """One for each activation. Only those that have the parameter use up an entry."""
    entries = iter(context.attribute(attribute, []))
    return [next(entries, defaults[name]) if name in defaults else 0.0 for name in names]
