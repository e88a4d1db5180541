"""Views, copies, and tensors made from nothing. Most take their sizes from the traced result."""

from collections.abc import Sequence
from typing import Any

from opweld import ops
from opweld.frontends.decompositions import tensors
from opweld.frontends.torch.context import (
    LoweringContext,
    Operand,
    Results,
    cast,
    decline_unless,
    full,
    lowers,
    reshaped,
    stretched,
)
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, at_most, maximum, minimum
from opweld.tensor.dtypes import boolean, f64, s64


@lowers("alias detach clone lift_fresh lift_fresh_copy prims::copy_strided")
@lowers("_to_copy prims::convert_element_type")
def same(context: LoweringContext, x: Value, *_: object) -> Value:
    return x


@lowers("copy")
def copy(context: LoweringContext, old: Value, new: Value, *_: object) -> Value:
    return stretched(cast(new, context.dtype), context.shape)


@lowers("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def view(context: LoweringContext, x: Value, *_: object) -> Value:
    return reshaped(x, context.shape)


@lowers("expand")
def expand(context: LoweringContext, x: Value, *_: object) -> Value:
    return stretched(x, context.shape)


@lowers("permute")
def permute(context: LoweringContext, x: Value, order: Sequence[int]) -> Value:
    return x.transpose(*order)


@lowers("t transpose.int")
def swap(context: LoweringContext, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if x.rank < 2:
        return x
    order[first], order[second] = order[second], order[first]
    return x.transpose(*order)


def cut(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """An empty slice may start anywhere."""
    return tensors.narrow(x, axis, 0 if count == 0 else start, count, step)


def _from_start(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end. The sign of a symbolic one may vary from run to run."""
    return index if at_most(0, index) else index + size * minimum(maximum(-index, 0), 1)


def _bound(index: Dim, size: Dim) -> Dim:
    return minimum(maximum(_from_start(index, size), 0), size)


@lowers("slice.Tensor")
def sliced(
    context: LoweringContext, x: Value, axis: int, start: Dim | None, end: object, step: int
) -> Value:
    return cut(x, axis, _bound(start or 0, x.shape[axis]), context.shape[axis], step)


@lowers("select.int")
def select(context: LoweringContext, x: Value, axis: int, index: Dim) -> Value:
    return reshaped(cut(x, axis, _from_start(index, x.shape[axis]), 1), context.shape)


@lowers("split.Tensor split_with_sizes")
def split(context: LoweringContext, x: Value, sizes: object, axis: int) -> Results:
    counts = [context.type(output).shape[axis] for output in range(len(context.examples))]
    return tensors.split(x, axis, counts)


@lowers("flip")
def flip(context: LoweringContext, x: Value, axes: Sequence[int]) -> Value:
    if x.rank == 0:
        return x
    for axis in axes:
        x = tensors.flip(x, axis)
    return x


@lowers("cat")
def concatenate(context: LoweringContext, parts: Sequence[Value], axis: int) -> Value:
    """An empty vector may stand beside tensors of any shape."""
    real = [cast(x, context.dtype) for x in parts if x.shape != (0,) and x.shape[axis] != 0]
    if len(real) < 2:
        return real[0] if real else context.zeros(0)
    return ops.Concat(axis=axis)(*real)


@lowers("slice_scatter")
def with_slice(
    context: LoweringContext,
    x: Value,
    part: Value,
    axis: int,
    start: Dim | None,
    end: object,
    step: int,
) -> Value:
    size = x.shape[axis]
    start = _bound(start or 0, size)
    if step > 1:
        written = _spaced(full(part.shape, True, boolean), axis % x.rank, start, step, size)
        spaced = _spaced(cast(part, x.dtype), axis % x.rank, start, step, size)
        return ops.Select()(written, spaced, x)
    stop = start + part.shape[axis]
    return concatenate(
        context, [cut(x, axis, 0, start), part, cut(x, axis, stop, size - stop)], axis
    )


def _spaced(x: Value, axis: int, start: Dim, step: int, size: Dim) -> Value:
    """`size` zeros along an axis, with the elements of `x` from `start` on, `step` apart."""
    outer, inner = x.shape[: axis + 1], x.shape[axis + 1 :]
    skipped = [0, 0] * len(inner)
    runs = _pad(x.reshape(*outer, 1, *inner), [*skipped, 0, step - 1], "constant")
    flat = runs.reshape(*outer[:-1], outer[-1] * step, *inner)
    after = maximum(size - start - flat.shape[axis], 0)
    return cut(_pad(flat, [*skipped, start, after], "constant"), axis, 0, size)


@lowers("repeat")
def repeat(context: LoweringContext, x: Value, counts: Sequence[Dim]) -> Value:
    return tensors.tile(reshaped(x, (1,) * (len(counts) - x.rank) + x.shape), counts)


def _pad(x: Value, pads: Sequence[Dim], mode: str, value: Value | None = None) -> Value:
    """torch lists the last axis first."""
    before, after = ([*[0] * (x.rank - len(pads) // 2), *pads[end::2][::-1]] for end in (0, 1))
    crops = not all(at_most(0, amount) for amount in pads)
    decline_unless(mode == "constant" or not crops, "it may crop what it mirrors")
    return tensors.pad(x, before, after, mode, value)


@lowers("constant_pad_nd")
def constant_pad(context: LoweringContext, x: Value, pads: Sequence[Dim], value: Operand) -> Value:
    return _pad(x, pads, "constant", cast(value, x.dtype))


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(context: LoweringContext, x: Value, pads: Sequence[Dim]) -> Value:
    return _pad(x, pads, "reflect")


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(context: LoweringContext, x: Value, pads: Sequence[Dim]) -> Value:
    return _pad(x, pads, "edge")


@lowers("full full_like fill.Scalar fill.Tensor")
def filled(context: LoweringContext, like: object, value: Operand, *_: object) -> Value:
    return full(context.shape, value, context.dtype)


@lowers("scalar_tensor prims::scalar_tensor")
def scalar(context: LoweringContext, value: Operand, *_: object) -> Value:
    return cast(value, context.dtype)


@lowers("empty.memory_format empty_strided empty_permuted new_empty_strided")
def empty(context: LoweringContext, *_: object) -> Value:
    return context.zeros(0)


@lowers("arange.start_step")
def arange(context: LoweringContext, start: Any, end: object, step: Any, *_: object) -> Value:
    """As in torch, floats are summed in double precision."""
    dtype = f64 if context.dtype.is_float else s64
    steps = ops.Iota(count=context.shape[0])(dtype=dtype)
    steps = steps if step == 1 else steps * cast(step, dtype)
    return steps if start == 0 else steps + cast(start, dtype)
