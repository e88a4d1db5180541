"""Reorders on their own: between any two layouts, and between orders of an array's axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.ma import MaskedArray

from opweld.errors import InvalidError, UnsupportedError, require
from opweld.jit.target import Target, host
from opweld.kernels.reorder.standalone import ReorderScaling, StandaloneReorder
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.limits import thread_count
from opweld.tensor.dims import static
from opweld.tensor.dtypes import Array, as_dtype, s32
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import show

__all__ = ["Reorder", "transpose"]

_REMEMBERED = 256  # plans of transposes, a few kilobytes each
_default_threads = cache(thread_count)  # it reads files, which takes longer than most transposes


class Reorder:
    """Moves tensors from one layout and number type to another.

        dst = (src_scales * (src - src_zero_point) + beta * dst) / dst_scales + dst_zero_point

    Scales are a number, or an array that broadcasts against the shape. Results round half to even,
    and saturate if their type has no infinity. Several threads may call one reorder at once.
    """

    def __init__(
        self,
        src: Layout,
        dst: Layout,
        src_scales: object = None,
        dst_scales: object = None,
        src_zero_point: int = 0,
        dst_zero_point: int = 0,
        beta: float = 0.0,
        threads: int | None = None,
    ) -> None:
        self._src, self._dst = _End("src", src), _End("dst", dst)
        shapes = f"src has shape {show(src.shape)} and dst {show(dst.shape)}"
        require(src.shape == dst.shape, f"{shapes}; a reorder keeps the shape")
        require(not dst.may_overlap_itself, f"dst is {dst}, whose strides overlap; spread them out")
        scaling = ReorderScaling(
            _scales("src_scales", src_scales, src),
            _scales("dst_scales", dst_scales, dst),
            _zero_point("src_zero_point", src_zero_point),
            _zero_point("dst_zero_point", dst_zero_point),
            _beta(beta),
        )
        self._scaling, self._threads = scaling, threads
        self._plan = StandaloneReorder(src, dst, scaling, host(), thread_count(threads))

    def __call__(self, src: object, out: object = None) -> Array:
        """Both buffers are contiguous and in physical order. Returns `out`, or a new flat array."""
        source = self._src.checked("src", src)
        if out is None:
            require(not self._scaling.beta, "this reorder adds to dst (beta is not 0); pass out=")
            result = aligned_bytes(self._dst.nbytes).view(self._dst.dtype)
            if self._plan.leaves_gaps:
                result.view(np.uint8).fill(0)
        else:
            result = self._dst.checked("out", out)
            if not result.flags.writeable:
                raise InvalidError("out is read-only; pass a writable array")
        read, written = address_of(source), address_of(result)
        if self._src.start - self._dst.nbytes < written - read < self._src.nbytes - self._dst.start:
            raise InvalidError("out overlaps src; a reorder cannot work in place")
        self._plan.run(read, written)
        return result

    def explain(self) -> str:
        """Each kernel's loops, as [extent:src stride:dst stride:scale stride], and its tile."""
        return "\n".join([f"{self._src.layout} -> {self._dst.layout}", *self._plan.describe()])

    def __reduce__(self) -> tuple[Any, ...]:
        """By its arguments, so that another process plans for its own CPU."""
        layouts = self._src.layout, self._dst.layout
        return Reorder, (*layouts, *astuple(self._scaling), self._threads)

    def __repr__(self) -> str:
        return f"Reorder({self._src.layout} -> {self._dst.layout})"


def transpose(
    array: object, axes: Sequence[int] | None = None, *, threads: int | None = None
) -> Array:
    """A row-major copy of `np.transpose(array, axes)`. By default the axes are reversed."""
    source = _as_array("array", array)
    plain = not source.dtype.hasobject
    require(plain, "array holds Python objects, which cannot be copied as bits")
    try:
        view = source.transpose(axes)
    except (TypeError, ValueError, OverflowError):
        rule = f"it must name each of the array's {source.ndim} axes once"
        raise InvalidError(f"axes is {axes!r}; {rule}") from None
    count = _default_threads() if threads is None else thread_count(threads)
    if view.nbytes == 0:
        return np.empty(view.shape, view.dtype)
    result = np.ndarray(view.shape, view.dtype, aligned_bytes(view.nbytes))
    plan, before = _copy(view.shape, view.strides, view.itemsize, host(), count)
    plan.run(address_of(view) - before, address_of(result))
    return result


@lru_cache(_REMEMBERED)
def _copy(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, target: Target, threads: int
) -> tuple[StandaloneReorder, int]:
    """The plan, and how many bytes the source's memory starts before its first element.

    Elements move as words of the largest size that divides them and their strides.
    """
    word = math.gcd(8, itemsize, *(step for step, n in zip(strides, shape, strict=True) if n > 1))
    words, dtype = (*shape, itemsize // word), as_dtype(f"u{8 * word}")
    steps = (*(stride // word for stride in strides), 1)
    offset = -_lowest(Layout(words, dtype, strides=steps))
    src = Layout(words, dtype, strides=steps, offset=offset)
    return StandaloneReorder(
        src, Layout(words, dtype), ReorderScaling(), target, threads
    ), offset * word


def _lowest(layout: Layout) -> int:
    """The position of the element that comes first in memory."""
    reaches = (static((n - 1) * stride) for axis in layout.factors for n, stride in axis)
    return static(layout.offset) + sum(min(reach, 0) for reach in reaches)


class _End:
    """One side of a reorder, and what it asks of a buffer."""

    def __init__(self, name: str, layout: Layout) -> None:
        require(isinstance(layout, Layout), f"{name} is {layout!r}; it must be an opweld.Layout")
        factors = [factor for axis in layout.factors for factor in axis]
        numbers = (*layout.shape, layout.offset, *(factor.stride for factor in factors))
        require(all(isinstance(n, int) for n in numbers), f"{name} has sizes that are not known")
        if layout.extras != ():
            raise UnsupportedError(f"{name} is {layout}; a reorder cannot read or write extras")
        lowest = _lowest(layout)
        if lowest < 0 and 0 not in layout.shape:
            fix = f"give it an offset of at least {layout.offset - lowest}"
            raise InvalidError(f"{name} is {layout}, which reaches before its buffer; {fix}")
        self.layout, self.nbytes = layout, static(layout.nbytes)
        if self.nbytes >= 1 << 62:
            raise UnsupportedError(f"{name} spans {self.nbytes:,} bytes, more than any memory")
        self.start = min(max(lowest, 0) * layout.dtype.bits // 8, self.nbytes)
        self.dtype = np.dtype(np.uint8) if layout.dtype.bits == 4 else layout.dtype.numpy

    def checked(self, name: str, buffer: object) -> Array:
        array = buffer if type(buffer) is np.ndarray else _as_array(name, buffer)
        if array.dtype != self.dtype:
            packing = ", two values to a byte" if self.layout.dtype.bits == 4 else ""
            wanted = f"{self.layout} needs {self.dtype}{packing}"
            raise InvalidError(f"{name} is {array.dtype}; {wanted}")
        if array.nbytes < self.nbytes:
            wanted = f"{self.layout} needs {self.nbytes}"
            raise InvalidError(f"{name} has {array.nbytes} bytes; {wanted}")
        if not array.flags.c_contiguous:
            raise InvalidError(f"{name} is not contiguous; give its strides to the Layout instead")
        return array


def _as_array(name: str, value: Any) -> Array:
    """The same memory as a NumPy array."""
    if isinstance(value, np.ndarray | np.generic):
        require(not isinstance(value, MaskedArray), f"{name} is masked; pass its data")
        return np.asarray(value)
    kind = type(value).__name__
    require(hasattr(value, "__dlpack__"), f"{name} is a {kind}; it must be a NumPy or DLPack array")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidError(f"{name} is a {kind} that cannot be read in place: {error}") from None


def _scales(name: str, scales: Any, layout: Layout) -> Array | None:
    if scales is None:
        return None
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(scales).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError, RuntimeError):
        raise InvalidError(f"{name} is {scales!r}; it must be a number or an array") from None
    pairs = zip(reversed(values.shape), reversed(layout.shape), strict=False)
    fits = values.ndim <= layout.rank and all(size in (1, full) for size, full in pairs)
    found = f"{name} has shape {show(values.shape)}"
    require(fits, f"{found}; it must broadcast to {show(layout.shape)}")
    require(np.isfinite(values).all(), f"{name} must be finite in f32")
    return values


def _zero_point(name: str, value: Any) -> int:
    low, high = s32.limits
    try:
        if low <= operator.index(value) <= high:
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidError(f"{name} is {value!r}; it must be one whole number that fits s32")


def _beta(value: object) -> float:
    if isinstance(value, int | float | np.integer | np.floating) and abs(float(value)) < 1e38:
        return float(value)
    raise InvalidError(f"beta is {value!r}; it must be a finite number")
