"""Reading and writing at positions that come from data."""

from collections.abc import Sequence
from typing import TypeAlias

from opweld import ops
from opweld.frontends.torch.context import (
    LoweringContext,
    Operand,
    cast,
    decline_unless,
    full,
    lowers,
    reshaped,
    stretched,
)
from opweld.frontends.torch.shapes import cut
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim
from opweld.tensor.dtypes import boolean, s32, s64
from opweld.tensor.shapes import broadcast

Indices: TypeAlias = Sequence[Value | None]  # None takes a whole axis


def _unsigned(index: Value, size: Dim) -> Value:
    """opweld counts a negative index from the end. Where torch would not, it is an error."""
    return ops.Bounded(most=size - 1)(index)


@lowers("embedding")
def embedding(context: LoweringContext, table: Value, ids: Value, *_: object) -> Value:
    return ops.Gather()(table, _unsigned(ids, table.shape[0]))


@lowers("index_select")
def index_select(context: LoweringContext, x: Value, axis: int, index: Value) -> Value:
    decline_unless(x.rank, "it indexes a scalar")
    return reshaped(ops.Gather(axis=axis)(x, _unsigned(index, x.shape[axis])), context.shape)


@lowers("gather")
def gather(context: LoweringContext, x: Value, axis: int, index: Value, *_: object) -> Value:
    decline_unless(x.rank, "it indexes a scalar")
    return ops.GatherElements(axis=axis)(x, _unsigned(index, x.shape[axis]))


@lowers("scatter.src scatter.value")
def scatter(
    context: LoweringContext,
    x: Value,
    axis: int,
    index: Value,
    source: Operand,
    reduction: str = "none",
) -> Value:
    decline_unless(x.rank and x.rank == index.rank, "it indexes a scalar")
    updates = source if isinstance(source, Value) else full(index.shape, source, x.dtype)
    for at, size in enumerate(index.shape):
        updates = cut(updates, at, 0, size)
    op = ops.ScatterElements(axis=axis, reduction=reduction)
    return op(x, _unsigned(index, x.shape[axis]), updates)


@lowers("scatter_add")
def scatter_add(
    context: LoweringContext, x: Value, axis: int, index: Value, source: Value
) -> Value:
    return scatter(context, x, axis, index, source, "add")


class _Advanced:
    """NumPy's advanced indexing, as rows of coordinates into a tensor with those axes first."""

    def __init__(self, x: Value, indices: Indices) -> None:
        self.given = {axis: index for axis, index in enumerate(indices) if index is not None}
        integers = all(index.dtype in (s32, s64) for index in self.given.values())
        decline_unless(self.given and integers, "it indexes with a mask")
        self.shape = broadcast(*(index.shape for index in self.given.values()))
        rest = [axis for axis in range(x.rank) if axis not in self.given]
        self.order = [*self.given, *rest]
        # The axes of the indices take the place of the indexed ones if those are neighbours.
        count, first = len(self.shape), min(self.given)
        first = first if max(self.given) - first < len(self.given) else 0
        others = range(count, count + len(rest))
        self.result_order = [*others[:first], *range(count), *others[first:]]

    def rows(self) -> Value:
        columns = (stretched(cast(index, s64), self.shape) for index in self.given.values())
        return ops.Concat(axis=-1)(*(column.reshape(*self.shape, 1) for column in columns))

    def separate(self) -> bool:
        """Whether each index runs along its own axis of a grid, as in resizing an image."""
        count = len(self.given)
        neighbours = max(self.given) - min(self.given) < count == len(self.shape)
        shapes = [(1,) * (count - index.rank) + index.shape for index in self.given.values()]
        across = (n for own, shape in enumerate(shapes) for a, n in enumerate(shape) if a != own)
        return neighbours and all(size == 1 for size in across)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@lowers("index.Tensor _unsafe_index.Tensor")
def index(context: LoweringContext, x: Value, indices: Indices) -> Value:
    picks = _Advanced(x, indices)
    if len(picks.given) > 1 and not picks.separate():
        slices = ops.GatherND()(x.transpose(*picks.order), picks.rows())
        return slices.transpose(*picks.result_order)
    for axis, positions in picks.given.items():
        flat = positions if len(picks.given) == 1 else reshaped(positions, [positions.type.size])
        x = ops.Gather(axis=axis)(x, flat)
    return x


@lowers("index_put _unsafe_index_put")
def index_put(
    context: LoweringContext, x: Value, indices: Indices, values: Value, accumulate: bool
) -> Value:
    mask, values = indices[0], cast(values, x.dtype)
    if len(indices) == 1 and mask and mask.dtype is boolean and values.type.size == 1:
        mask, values = mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank)), values.reshape()
        return ops.Select()(mask, x + values if accumulate else values, x)
    picks = _Advanced(x, indices)
    leading = x.transpose(*picks.order)
    shape = picks.shape + leading.shape[len(picks.given) :]
    updates = stretched(values, [shape[axis] for axis in picks.result_order])
    op = ops.ScatterND(reduction="add" if accumulate else "none")
    written = op(leading, picks.rows(), updates.transpose(*_inverse(picks.result_order)))
    return written.transpose(*_inverse(picks.order))
