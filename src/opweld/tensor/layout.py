"""Where each element of a tensor lies in memory.

Each logical axis is a list of (extent, stride) factors, outermost first. One factor gives plain,
permuted and broadcast tensors; more give blocked ones. Where the factors cover more than the
axis, the rest is padding, and padding is always zero.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from string import ascii_lowercase
from typing import Any, NamedTuple

from opweld.errors import InvalidError, require
from opweld.support.cached import cached_property
from opweld.tensor.dims import Dim, Shape, Sym, at_most, ceil_div, maximum, product, unflatten
from opweld.tensor.dtypes import DType, as_dtype
from opweld.tensor.estimates import estimate
from opweld.tensor.shapes import brief, show
from opweld.tensor.tags import parse_tag, spell_tag

MOST_AXES = 128  # twice NumPy's limit, since kernels split axes


class Factor(NamedTuple):
    extent: Dim
    stride: Dim


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Layout:
    """A shape, a number type and an arrangement. Strides and the offset count elements.

    Layouts that place every element alike are equal. `extras` is any hashable note of what else
    the buffer holds, such as int8 compensation sums; it keeps otherwise equal layouts distinct.
    """

    shape: Shape
    dtype: DType
    factors: tuple[tuple[Factor, ...], ...]
    offset: Dim
    extras: Hashable

    def __init__(
        self,
        shape: Sequence[Dim],
        dtype: object,
        tag: str | None = None,
        *,
        strides: Sequence[Dim] | None = None,
        offset: Dim = 0,
        extras: Hashable = (),
    ) -> None:
        """From a format tag or from strides; row-major with neither."""
        require(tag is None or strides is None, "give a layout a tag or strides, not both")
        shape = _numbers("shape", shape)
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise InvalidError(f"shape is {show(shape)}; a size cannot be negative")
        factors: Sequence[Sequence[Factor]]
        if strides is not None:
            strides = _numbers("strides", strides)
            if len(strides) != len(shape):
                raise InvalidError(f"strides are {show(strides)}; {show(shape)} needs one an axis")
            factors = [[Factor(n, stride)] for n, stride in zip(shape, strides, strict=True)]
        elif tag is not None:
            factors = _packed(shape, *parse_tag(tag, len(shape)))
        else:
            factors = _packed(shape, range(len(shape)), ())
        self._fill(shape, as_dtype(dtype), factors, _number("offset", offset), extras)

    def _fill(
        self,
        shape: Sequence[Dim],
        dtype: DType,
        factors: Iterable[Iterable[Factor]],
        offset: Dim,
        extras: Hashable,
    ) -> None:
        try:
            hash(extras)
        except TypeError:
            rule = "it must be hashable, like a tuple"
            raise InvalidError(f"extras is {brief(extras)}; {rule}") from None
        merged = tuple(map(_merged, factors))
        vars(self).update(shape=tuple(shape), dtype=dtype, factors=merged)
        vars(self).update(offset=offset, extras=extras)

    @property
    def _identity(self) -> Hashable:
        placing = () if 0 in self.shape else (self.factors, self.offset)
        return self.shape, self.dtype, placing, self.extras

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @classmethod
    def of_factors(
        cls,
        shape: Sequence[Dim],
        dtype: DType,
        factors: Iterable[Iterable[Factor]],
        offset: Dim = 0,
        extras: Hashable = (),
    ) -> Layout:
        layout = object.__new__(cls)
        layout._fill(shape, dtype, factors, offset, extras)
        return layout

    @classmethod
    def dense(
        cls,
        shape: Sequence[Dim],
        dtype: DType,
        order: Iterable[int],
        blocks: Sequence[tuple[int, int]] = (),
    ) -> Layout:
        """With no gaps: the axes in `order`, outermost first, then `blocks` as (size, axis)."""
        return cls.of_factors(shape, dtype, _packed(shape, order, blocks))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def padded_shape(self) -> Shape:
        return tuple(product(f.extent for f in axis) for axis in self.factors)

    @property
    def is_strided(self) -> bool:
        """Whether one stride for each axis describes it, with no padding."""
        return all(len(axis) < 2 for axis in self.factors) and self.padded_shape == self.shape

    @property
    def may_overlap_itself(self) -> bool:
        """False if each stride provably clears everything that the smaller strides reach."""
        factors = [factor for axis in self.factors for factor in axis]
        reach: Dim = 0
        for extent, stride in sorted(factors, key=lambda factor: estimate(factor.stride)):
            distance = maximum(stride, -stride)
            if not at_most(reach + 1, distance) and 0 not in self.shape:
                return True
            reach += (extent - 1) * distance
        return False

    @property
    def strides(self) -> Shape:
        """The stride of each axis. Axes of length 1 give 0."""
        if any(len(axis) > 1 for axis in self.factors):
            raise InvalidError(f"{self} is blocked, and so has no strides")
        return tuple(axis[0].stride if axis else 0 for axis in self.factors)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost to the innermost. Broadcast axes count as outermost."""
        steps = [estimate(axis[-1].stride) if axis else 0 for axis in self.factors]
        return tuple(sorted(range(self.rank), key=lambda a: (steps[a] != 0, -steps[a])))

    @property
    def tag(self) -> str | None:
        """A format tag, in plain letters, that describes the layout in full, if there is one."""
        if self.rank > len(ascii_lowercase):
            return None
        levels = [(f, axis) for axis, factors in enumerate(self.factors) for f in factors]
        levels = [] if 0 in self.shape else sorted(levels, key=lambda x: -estimate(x[0].stride))
        for cut in reversed(range(len(levels) + 1)):  # as few blocks as will do
            order = list(dict.fromkeys(axis for _, axis in levels[:cut]))
            blocks = [(f.extent, axis) for f, axis in levels[cut:] if isinstance(f.extent, int)]
            for axis in range(self.rank):
                if axis not in order:  # it has one outer step, and so may stand anywhere
                    order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
            if self == Layout.dense(self.shape, self.dtype, order, blocks):
                return spell_tag(order, blocks)
        return None

    @cached_property
    def is_row_major(self) -> bool:
        return self == Layout(self.shape, self.dtype)

    @cached_property
    def span(self) -> Dim:
        """Elements from the start of the buffer up to and including the last one used.

        At a size that makes the tensor empty, it is 0 for a dense layout, and any number otherwise.
        """
        if 0 in self.shape:
            return 0
        factors = [factor for axis in self.factors for factor in axis]
        forward = _nonnegative_strides(factors)
        steps = ((n, stride if stride in forward else maximum(stride, 0)) for n, stride in factors)
        return self.offset + 1 + sum((extent - 1) * stride for extent, stride in steps)

    @property
    def nbytes(self) -> Dim:
        return ceil_div(self.span * self.dtype.bits, 8)

    def locate(self, at: Sequence[Dim]) -> Dim:
        """The position in the buffer of the element with these coordinates."""
        position = self.offset
        for coordinate, axis in zip(at, self.factors, strict=True):
            digits = unflatten(coordinate, [f.extent for f in axis])
            position += sum(digit * f.stride for digit, f in zip(digits, axis, strict=True))
        return position

    def restrided(self, shape: Sequence[Dim], strides: Sequence[Dim], shift: Dim = 0) -> Layout:
        """Another view of the same buffer."""
        factors = ([Factor(n, stride)] for n, stride in zip(shape, strides, strict=True))
        return Layout.of_factors(shape, self.dtype, factors, self.offset + shift)

    def transposed(self, order: Sequence[int]) -> Layout:
        shape, factors = [self.shape[a] for a in order], [self.factors[a] for a in order]
        return Layout.of_factors(shape, self.dtype, factors, self.offset, self.extras)

    def stretched(self, shape: Shape) -> Layout:
        """Broadcast to `shape`."""
        strides = (0,) * (len(shape) - self.rank) + self.strides
        return self.restrided(shape, strides)

    def sliced(self, starts: Sequence[Dim], shape: Shape, steps: Sequence[int] = ()) -> Layout:
        steps = steps or [1] * self.rank
        strides = [stride * step for stride, step in zip(self.strides, steps, strict=True)]
        return self.restrided(shape, strides, self.locate(starts) - self.offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in row-major order under another shape, if strides can say so."""
        if 0 in self.shape:
            return Layout(shape, self.dtype)
        if self.padded_shape != self.shape:
            return None
        runs = list(_merged(f for axis in self.factors for f in axis))
        strides: list[Dim] = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs or runs[-1].extent % size != 0:
                # Sizes that are only assumed equal do not divide, but one run fits any shape.
                return self._single_run(shape)
            extent, stride = runs.pop()
            strides.append(stride)
            if extent != size:
                runs.append(Factor(extent // size, stride * size))
        return self.restrided(shape, strides[::-1])

    def _single_run(self, shape: Shape) -> Layout | None:
        runs = _merged(f for axis in self.factors for f in axis)
        if len(runs) > 1:
            return None
        step = runs[0].stride if runs else 0
        return self.restrided(shape, [s * step for s in Layout(shape, self.dtype).strides])

    def __repr__(self) -> str:
        if (tag := self.tag) is not None:
            return f"{self.dtype}{show(self.shape)} {tag}"
        axes = ("+".join(f"{f.extent}:{f.stride}" for f in axis) or "1" for axis in self.factors)
        shift = f" at {self.offset}" if self.offset != 0 else ""
        extras = f" with {self.extras!r}" if self.extras != () else ""
        return f"{self.dtype}{show(self.shape)} ({', '.join(axes)}){shift}{extras}"


def _number(name: str, value: Any) -> Dim:
    if not isinstance(value, Sym | numbers.Integral):
        raise InvalidError(f"{name} is {brief(value)}; it must be a whole number")
    return _numbers(name, [value])[0]


def _numbers(name: str, values: Any) -> Shape:
    try:
        if not isinstance(values, tuple | list) and isinstance(values, str | bytes | Set | Mapping):
            raise TypeError
        first = islice(values, MOST_AXES + 1)
        found = tuple(x if isinstance(x, Sym) else operator.index(x) for x in first)
    except TypeError:
        rule = "it must be a sequence of whole numbers"
        raise InvalidError(f"{name} is {brief(values)}; {rule}") from None
    if len(found) > MOST_AXES:
        raise InvalidError(f"{name} has more than {MOST_AXES} entries")
    if any(isinstance(n, int) and n.bit_length() > 63 for n in found):
        raise InvalidError(f"{name} has a number beyond 64 bits")
    return found


def _packed(
    shape: Sequence[Dim], order: Iterable[int], blocks: Sequence[tuple[int, int]]
) -> list[list[Factor]]:
    tiles = [product(size for size, a in blocks if a == axis) for axis in range(len(shape))]
    levels = [(ceil_div(shape[axis], tiles[axis]), axis) for axis in order] + list(blocks)
    factors: list[list[Factor]] = [[] for _ in shape]
    stride: Dim = 1
    for extent, axis in reversed(levels):
        factors[axis].insert(0, Factor(extent, stride))
        stride = stride * (1 if extent == 0 else extent)
    return factors


def _nonnegative_strides(factors: Sequence[Factor]) -> set[Dim]:
    """Those that cannot be negative because they are products of extents, as in a dense layout.

    An extent such as `n - 255` is never negative, though that cannot be told from its terms.
    """
    strides = {stride for _, stride in factors}
    found: set[Dim] = set()
    new = {stride for stride in strides if at_most(0, stride)}
    while new:
        found |= new
        new = {extent * stride for extent, stride in factors if stride in new} & strides - found
    return found


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """The fewest factors that place every element alike."""
    result: list[Factor] = []
    for extent, stride in factors:
        if result and result[-1].stride == extent * stride:
            extent = extent * result.pop().extent
        if extent != 1:
            result.append(Factor(extent, stride))
    return tuple(result)
