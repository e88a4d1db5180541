"""ONNX's sequences and optionals. A sequence stays a list of values for as long as it can."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx

from opweld import ops
from opweld.control import sequences
from opweld.control.sequences import KnownSequence, OnContainers
from opweld.errors import InvalidError, require
from opweld.frontends.decompositions.tensors import axis_of, number, pick, split, unsqueeze
from opweld.frontends.onnx.context import NodeContext, converts
from opweld.frontends.onnx.files import declared_type, element_type
from opweld.frontends.onnx.symbolic import as_value
from opweld.ir.containers import (
    ANY_RANK,
    NO_ELEMENTS,
    VARIES,
    Container,
    common_type,
    contained,
    is_optional,
    is_sequence,
)
from opweld.ir.graph import TensorType, Value
from opweld.ops.movement import Expand
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import DType, boolean, s64

MOST_KNOWN_PARTS = 256  # of a split that is done while importing; each becomes a node


def _sequence(context: NodeContext) -> Value:
    found = as_value(context.any(0))
    require(is_sequence(found.type), f"input 0 is {found.type}; it must be a sequence")
    return _present(context, found)


def _known(items: Sequence[Value], dtype: DType) -> KnownSequence:
    return KnownSequence(_holding(Container(dtype, NO_ELEMENTS), *items), items=tuple(items))


def _holding(kind: TensorType, *items: Value) -> TensorType:
    """The type of a sequence with these elements too."""

    def add(kind: TensorType, item: Value) -> TensorType:
        if (both := common_type(kind, Container(item.dtype, item.shape))) is None:
            raise InvalidError(f"a {kind} cannot hold {item.type}")
        return both

    return reduce(add, items, kind)


def _at_run_time(
    context: NodeContext,
    function: Callable[..., Any],
    operands: Sequence[Value],
    result: TensorType,
    *attributes: object,
) -> Value:
    op = OnContainers(function=function, attributes=attributes)
    return context.builder.emit(op, operands, [result])[0]


def _element_shape(context: NodeContext, container: Value) -> Shape:
    require(container.shape != NO_ELEMENTS, "the sequence is empty")
    if container.shape == ANY_RANK:
        context.refuse("the rank of its elements is not stated in the model, or differs among them")
    return container.shape


def _position(context: NodeContext, index: int) -> tuple[list[Value], list[Any] | None]:
    """An optional input as operands, and as arguments if it is known now."""
    given = [context[index]] if context.has(index) else []
    is_known = all(value.constant is not None for value in given)
    return given, [value.constant for value in given] if is_known else None


@converts("SequenceEmpty")
def sequence_empty(context: NodeContext) -> Value:
    return _known([], element_type(context.attribute("dtype", onnx.TensorProto.FLOAT)))


@converts("SequenceConstruct")
def sequence_construct(context: NodeContext) -> Value:
    return _known(context.values, context[0].dtype)


@converts("SequenceLength")
def sequence_length(context: NodeContext) -> Value:
    if isinstance(sequence := _sequence(context), KnownSequence):
        return number(len(sequence.items))
    return _at_run_time(context, sequences.sequence_length, [sequence], TensorType(s64, ()))


@converts("SequenceAt")
def sequence_at(context: NodeContext) -> Value:
    sequence, (position, known) = _sequence(context), _position(context, 1)
    if isinstance(sequence, KnownSequence) and known:
        return sequences.sequence_at(sequence.items, *known)
    element = TensorType(sequence.dtype, _element_shape(context, sequence))
    return _at_run_time(context, sequences.sequence_at, [sequence, *position], element)


@converts("SequenceInsert")
def sequence_insert(context: NodeContext) -> Value:
    sequence, item, (position, known) = _sequence(context), context[1], _position(context, 2)
    if isinstance(sequence, KnownSequence) and known is not None:
        return _known(sequences.sequence_insert(sequence.items, item, *known), sequence.dtype)
    kind = _holding(sequence.type, item)
    return _at_run_time(context, sequences.sequence_insert, [sequence, item, *position], kind)


@converts("SequenceErase")
def sequence_erase(context: NodeContext) -> Value:
    sequence, (position, known) = _sequence(context), _position(context, 1)
    if isinstance(sequence, KnownSequence) and known is not None:
        return _known(sequences.sequence_erase(sequence.items, *known), sequence.dtype)
    return _at_run_time(context, sequences.sequence_erase, [sequence, *position], sequence.type)


@converts("ConcatFromSequence")
def concat_from_sequence(context: NodeContext) -> Value:
    sequence, stacks = _sequence(context), context.flag("new_axis")
    shape = list(_element_shape(context, sequence))
    axis = axis_of(context.attribute("axis"), len(shape) + stacks)
    if isinstance(sequence, KnownSequence):
        return ops.Concat(axis=axis)(*(unsqueeze(x, axis) if stacks else x for x in sequence.items))
    shape[axis : axis + (not stacks)] = [VARIES]
    whole = TensorType(sequence.dtype, tuple(shape))
    return _at_run_time(context, sequences.concat_sequence, [sequence], whole, axis, stacks)


@converts("SplitToSequence")
def split_to_sequence(context: NodeContext) -> Value:
    """As in ONNX Runtime, `keepdims` also counts for a scalar split of 1: torch's `unbind`."""
    x, parts = context[0], context.optional(1) or number(1)
    axis = axis_of(context.attribute("axis", 0), x.rank)
    is_single, whole = parts.rank == 0 and parts.scalar == 1, x.shape[axis]
    keeps_axis = not is_single or context.flag("keepdims", True)
    sizes: Sequence[Any] | None = None
    if parts.rank == 1 and isinstance(parts.shape[0], int):
        sizes = context.sizes(1)
    elif isinstance(whole, int) and parts.scalar and whole <= MOST_KNOWN_PARTS * parts.scalar:
        sizes = sequences.part_sizes(whole, np.array(parts.scalar))
    if sizes is not None:
        items = split(x, axis, sizes)
        return _known(items if keeps_axis else [pick(item, axis, 0) for item in items], x.dtype)
    each = [1 if is_single else _part_size(parts)] * keeps_axis
    kind = Container(x.dtype, (*x.shape[:axis], *each, *x.shape[axis + 1 :]))
    return _at_run_time(context, sequences.split_to_sequence, [x, parts], kind, axis, keeps_axis)


def _part_size(parts: Value) -> Dim:
    """It is known if the list repeats one number, as in torch's `repeat_interleave`."""
    if (node := parts.producer) and isinstance(node.op, Expand) and parts.rank == 1:
        size = node.inputs[0].scalar
        if size is not None and size > 0:
            return int(size)
    return VARIES


@converts("Optional")
def optional(context: NodeContext) -> Value:
    given = [as_value(context.any(0))] if context.has(0) else []
    held = given[0].type if given else declared_type(context.attribute("type"), "", is_held=True)
    kind = contained(held, is_sequence(held), is_optional=True)
    return _at_run_time(context, sequences.make_optional, given, kind)


@converts("OptionalHasElement")
def optional_has_element(context: NodeContext) -> Value:
    if not context.has(0) or not is_optional(context.any(0).type):
        return Value.of(np.array(context.has(0)))
    operands = [as_value(context.any(0))]
    return _at_run_time(context, sequences.has_element, operands, TensorType(boolean, ()))


@converts("OptionalGetElement")
def optional_get_element(context: NodeContext) -> Value:
    return _present(context, as_value(context.any(0)))


def _present(context: NodeContext, given: Value) -> Value:
    if not is_optional(given.type):
        return given
    shape = given.shape if is_sequence(given.type) else _element_shape(context, given)
    held = contained(TensorType(given.dtype, shape), is_sequence(given.type))
    return _at_run_time(context, sequences.get_element, [given], held)
