"""Ops that read a whole padded tensor, but whose result depends on only some of its tokens.

They are how an encoder ends: a pick of the first or last token, or pooling under the mask.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from opweld import ops
from opweld.analysis.row_wise import SubAxis
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.binary import Multiply, Select
from opweld.ops.indexing import Gather, GatherElements, GatherND
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Slice
from opweld.ops.reduction import Reduction
from opweld.padding.axes import TokenAxes
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import boolean, f32, s64

_PICKS = Slice | Gather | GatherElements | GatherND


class PartialRead(NamedTuple):
    port: int
    axes: TokenAxes
    needed: Value  # [sequences, positions], where an axis of 1 broadcasts


def possible_axes(shape: Shape, length: Dim) -> Iterator[TokenAxes]:
    """Where the tokens may lie in a tensor at the end of an encoder, the usual first."""

    def batch(axis: int, size: Dim, inner: Dim = 1) -> SubAxis | None:
        return None if size == 1 else SubAxis(axis, size, inner)

    for axis in (1, 0):
        if len(shape) > 1 and shape[axis] == length:
            yield TokenAxes(batch(1 - axis, shape[1 - axis]), SubAxis(axis, length))
    if shape and shape[0] % length == 0:
        yield TokenAxes(batch(0, shape[0] // length, length), SubAxis(0, length))


def partial_reads(
    node: Node, graph: IRGraph, late: Container[Value], length: Dim
) -> Iterator[PartialRead]:
    """The ways in which the op may be such a reader of its one `late` operand."""
    ports = [port for port, value in enumerate(node.inputs) if value in late]
    if len(ports) == 1 and isinstance(node.op, _PICKS | Multiply | Select | MatMul):
        for axes in possible_axes(node.inputs[ports[0]].shape, length):
            if needed := _needed(node, ports[0], axes, graph):
                yield PartialRead(ports[0], axes, needed)


def _needed(node: Node, port: int, axes: TokenAxes, graph: IRGraph) -> Value | None:
    op, x, result = node.op, node.inputs[port], node.outputs[0]
    if isinstance(op, _PICKS):
        leading = axes.position.axis + 1
        keeps_all = result.shape[:leading] == x.shape[:leading]
        return None if port or keeps_all else _picked(node, axes)
    if axes.position.extent != x.shape[axes.position.axis]:
        return None
    if isinstance(op, MatMul):  # weights [..., n, positions] @ x
        is_sum = port == 1 and axes.position.axis == x.rank - 2 and op == MatMul()
        weights = node.inputs[0]
        if not is_sum or weights.rank != x.rank:
            return None
        flags = ops.Cast()(weights, dtype=boolean).transpose(*range(x.rank - 2), -1, -2)
    else:
        is_pooled = any(isinstance(reader.op, Reduction) for reader in graph.readers[result])
        if not is_pooled or result.shape != x.shape or (isinstance(op, Select) and port == 0):
            return None
        if isinstance(op, Select):
            flags = node.inputs[0] if port == 1 else ops.Not()(node.inputs[0])
        else:
            flags = ops.Cast()(node.inputs[1 - port], dtype=boolean)
    flags = flags.reshape(*[1] * (x.rank - flags.rank), *flags.shape)
    return any_of_each_token(flags, axes)


def any_of_each_token(flags: Value, axes: TokenAxes) -> Value:
    """As [sequences, positions]. A batch that is part of an axis comes before the position."""
    batch, position = axes.batch, axes.position.axis
    if batch and flags.shape[batch.axis] not in (1, batch.extent):
        size, at = flags.shape[batch.axis], batch.axis
        parts = size // (batch.extent * batch.inner), batch.extent, batch.inner
        flags = flags.reshape(*flags.shape[:at], *parts, *flags.shape[at + 1 :])
        batch, position = batch._replace(axis=at + 1), position + 2
    kept = [batch.axis, position] if batch else [position]
    others = [axis for axis in range(flags.rank) if axis not in kept]
    found = any_along(flags, others).transpose(*kept, *others)
    return found.reshape(found.shape[0] if batch else 1, flags.shape[position])


def any_along(flags: Value, axes: list[int]) -> Value:
    """The axes stay, with a length of 1."""
    return ops.Less()(0, ops.ReduceMax(axes=axes, keep_dims=True)(ops.Cast()(flags, dtype=f32)))


def _picked(node: Node, axes: TokenAxes) -> Value:
    """The op picks from the tokens' own numbers, which are then marked."""
    x, length = node.inputs[0], axes.position.extent
    batch = axes.batch.extent if axes.batch else 1
    numbers = ops.Iota(count=batch * length)(dtype=s64).reshape(batch, length)
    if axes.batch and axes.batch.axis > axes.position.axis:
        numbers = numbers.transpose(1, 0)
    leading = x.shape[: max(part.axis for part in axes.parts) + 1]
    numbers = ops.Expand(shape=x.shape)(numbers.reshape(*leading, *[1] * (x.rank - len(leading))))
    picks = node.op(numbers, *node.inputs[1:], name=node.name)
    unmarked, marks = (
        ops.Expand(shape=(count,))(np.array(flag))
        for count, flag in ((batch * length, False), (picks.type.size, True))
    )
    marked = ops.ScatterElements()(unmarked, picks.reshape(picks.type.size), marks)
    return marked.reshape(batch, length)
