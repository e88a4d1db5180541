"""Plan a DFT of any length as batches of short FFTs.

    many short rows      one kernel, with a row in each lane
    any smooth length    two kernels: Bailey's four-step algorithm
    any other length     Bluestein's algorithm: a convolution, by two transforms of a smooth size

Padding, windows, twiddle factors and scaling are formulas in the kernels' loads and stores. Tables
are filled by kernels too, so those of a fixed length are made once, while compiling.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from opweld.errors import UnsupportedError
from opweld.formula.expr import Expr, as_expr, constant
from opweld.formula.field import Field, stored
from opweld.formula.operators import minimum, where
from opweld.jit.memory import LINE_BYTES
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.fft.factors import Factors, convolution_factors, exact_factors
from opweld.kernels.fft.roots import Complex, root_of_unity
from opweld.kernels.fft.stockham import StockhamFFT, finished_bin
from opweld.kernels.loopnest.kernel import plan_loop_nest
from opweld.kernels.region import Region, compose
from opweld.ops.fourier import DFT
from opweld.runtime.kernel import Kernel
from opweld.runtime.limits import memory_limit
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Index, ceil_div
from opweld.tensor.dtypes import DType
from opweld.tensor.estimates import estimate
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

Signal: TypeAlias = Callable[[Dim], Complex[Expr]]  # the sample at a position
Sink: TypeAlias = Callable[[Dim, Complex[Expr]], Sequence[Store]]  # the stores of a numbered bin

LONGEST_IN_A_LANE = 1024  # the scratch memory is then 128 KB on AVX2, well within the L2 cache


def plan_fft(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not region.of_kind(DFT):
        return None
    *producers, node = region.nodes
    op, dst = node.op, node.outputs[0]
    if not isinstance(op, DFT) or region.outputs != (dst,):
        raise Declined("an FFT stores nothing but its own result")
    (src,), dtype, (bins, _) = node.inputs, dst.dtype.wide, op.result_shape
    field = compose(producers, {}, context)[src] if producers else stored(context.strided(src))
    batch = Batch(tuple(map(Index, src.shape[:-2])), dtype, context)
    exact = exact_factors(op.length, batch.lanes)
    padded = convolution_factors(op.length, op.length + bins - 1, batch.lanes)
    _check_memory([factors for factors in (exact, padded) if factors], dtype)
    if exact and batch.fills_lanes(exact):
        view = context.allocate(dst, range(dst.rank))
    else:  # the parts lie apart, and each row has room for the last step to store whole columns
        room = bins + sum(factors.height for factors in (exact, padded) if factors)
        order = (*range(dst.rank - 2), dst.rank - 1, dst.rank - 2)
        layout = Layout.dense((*dst.shape[:-2], room, dst.shape[-1]), dst.dtype, order)
        view = TensorView.temporary(layout)
        context.views[dst] = view.viewed(layout.sliced([0] * dst.rank, dst.shape))
    signal, sink = _signal(op, field, batch.rows), _sink(op, stored(view), batch.rows)
    return [
        *(batch.transform(exact, signal, bins, sink) if exact else ()),
        *(batch.bluestein(op.length, padded, signal, bins, sink) if padded else ()),
    ]


def _signal(op: DFT, src: Field, rows: tuple[Index, ...]) -> Signal:
    """The samples, and zeros after them. An inverse is the forward transform of the conjugate."""
    *_, given, parts = src.shape
    is_half = op.inverse and op.onesided
    count = dims.minimum(given, op.length // 2 + 1 if is_half else op.length)
    used = Field((*src.shape[:-2], count, parts), src.__getitem__)

    def sample(j: Dim) -> Complex[Expr]:
        real = used.get((*rows, j, 0))
        imag = used.get((*rows, j, 1)) if parts == 2 else constant(0, real.dtype)
        if is_half:  # a bin also stands for its mirror image, unless it is its own
            is_paired = (as_expr(j) > 0) & (as_expr(2 * j) < op.length)
            real, imag = where(is_paired, real * 2, real), where(is_paired, imag * 2, 0)
        return Complex(real, -imag if op.inverse else imag)

    return sample


def _sink(op: DFT, dst: Field, rows: tuple[Index, ...]) -> Sink:
    def stores(k: Dim, z: Complex[Expr]) -> list[Store]:
        parts = list(_divided(z.conjugate(), op.length) if op.inverse else z)
        return [Store.at(dst[(*rows, k, p)], parts[p]) for p in range(op.result_shape[1])]

    return stores


def _divided(z: Complex[Expr], size: Dim) -> Complex[Expr]:
    return Complex(*(part / as_expr(size).astype(part.dtype) for part in z))


def _check_memory(plans: Sequence[Factors], dtype: DType) -> None:
    """A fixed length has its tables made while compiling. They hold up to 8 numbers a sample."""
    needed = sum(8 * factors.size * dtype.numpy.itemsize for factors in plans)
    if isinstance(needed, int) and needed > memory_limit():
        raise UnsupportedError(
            f"its tables need {needed:,} bytes, more than there is memory; use a shorter length"
        )


@dataclass(frozen=True)
class ComplexArray:
    """A temporary with a complex vector for each of some rows. The parts lie apart."""

    rows: tuple[Index, ...]
    view: TensorView

    def __getitem__(self, j: Dim) -> Complex[Expr]:
        return Complex(*(stored(self.view)[(*self.rows, part, j)] for part in (0, 1)))

    def get(self, j: Dim) -> Complex[Expr]:
        """Zero beyond the end."""
        return Complex(*(stored(self.view).get((*self.rows, part, j)) for part in (0, 1)))

    def stores(self, j: Dim, z: Complex[Expr]) -> list[Store]:
        return [Store.at(to, part.astype(to.dtype)) for to, part in zip(self[j], z, strict=True)]


@dataclass(frozen=True)
class Batch:
    """Plans forward transforms, one for each value of the `rows`."""

    rows: tuple[Index, ...]
    dtype: DType
    context: PlanContext

    @property
    def lanes(self) -> int:
        return self.context.target.lanes * 32 // self.dtype.bits

    def fills_lanes(self, factors: Factors) -> bool:
        """Whether each lane should take a whole row."""
        is_short = isinstance(factors.size, int) and factors.size <= LONGEST_IN_A_LANE
        return is_short and any(2 * estimate(row.extent) > self.lanes for row in self.rows)

    def transform(self, factors: Factors, signal: Signal, bins: Dim, sink: Sink) -> list[Kernel]:
        """Of a smooth size. The sink may get more bins than were asked for, up to a whole column.

        The four-step algorithm sees the samples as a matrix. It transforms each column, multiplies
        by twiddle factors, and transforms each row. The bins then run down the columns.
        """
        if self.fills_lanes(factors):
            longest = max(self.rows, key=lambda row: estimate(row.extent))
            return [self._across(longest, factors.size, factors.radices, signal, bins, sink)]
        height, width, radices = factors.height, factors.width, factors.radices
        pitch = width + LINE_BYTES // self.dtype.numpy.itemsize  # spreads rows over the cache sets
        matrix, twiddles = self._array(height * pitch), self._twiddles(height, width)
        row, column = Index(height), Index(width)
        columns = self._across(
            column,
            height,
            radices,
            lambda j: signal(j * width + column),
            height,
            lambda k, z: matrix.stores(k * pitch + column, z * twiddles[k * width + column]),
        )
        rows = self._across(
            row,
            width,
            radices,
            lambda j: matrix[row * pitch + j],
            ceil_div(bins, height),
            lambda k, z: sink(k * height + row, z),
        )
        return [columns, rows]

    def bluestein(
        self, length: Dim, factors: Factors, signal: Signal, bins: Dim, sink: Sink
    ) -> list[Kernel]:
        """With chirp[j] = exp(-pi i j^2 / length), the bins are chirp * convolve(signal * chirp,
        1 / chirp), since 2 j k = j^2 + k^2 - (k - j)^2. The convolution is circular."""
        size, once = factors.size, replace(self, rows=())

        def chirp_at(j: Expr) -> Complex[Expr]:
            return root_of_unity(j * j % (2 * length), 2 * length)

        def tap(j: Index) -> Complex[Expr]:
            is_used = (as_expr(j) < bins) | (as_expr(size - j) < length)
            z = chirp_at(minimum(where(as_expr(j) < bins, j, size - j), length)).conjugate()
            return Complex(*(where(is_used, part, 0) for part in _divided(z, size)))

        chirp = self._table(dims.minimum(length, size), lambda j: chirp_at(as_expr(j)))
        taps, response, spectrum = self._table(size, tap), once._array(size), self._array(size)
        return [
            *once.transform(factors, taps.__getitem__, size, response.stores),
            *self.transform(
                factors,
                lambda j: signal(j) * chirp.get(j),
                size,
                lambda k, z: spectrum.stores(k, (z * response[k]).conjugate()),
            ),
            *self.transform(
                factors,
                spectrum.__getitem__,
                bins,
                lambda k, z: sink(k, z.conjugate() * chirp.get(k)),
            ),
        ]

    def _across(
        self,
        column: Index,
        length: Dim,
        radices: tuple[int, ...],
        signal: Signal,
        bins: Dim,
        sink: Sink,
    ) -> StockhamFFT:
        """One kernel, whose lanes take the values of `column`."""
        position, k = Index(length), Index(bins)
        roots = self.context.shared(
            ("roots", length, self.dtype),
            lambda: self._table(length, lambda j: root_of_unity(as_expr(j), length)).view,
        )
        return StockhamFFT(
            rows=tuple(row for row in self.rows if row is not column),
            column=column,
            position=position,
            bin=k,
            sample=signal(position),
            stores=tuple(sink(k, finished_bin(self.dtype))),
            roots=roots.buffer,
            radices=tuple(r for r in radices if not isinstance(length, int) or length % r == 0),
            lanes=self.lanes,
        )

    def _twiddles(self, height: Dim, width: Dim) -> ComplexArray:
        def make() -> TensorView:
            table, row, column = ComplexArray((), view), Index(height), Index(width)
            factor = root_of_unity(as_expr(row) * as_expr(column), height * width)
            self._define([row, column], table.stores(row * width + column, factor))
            return view

        view = replace(self, rows=())._array(height * width).view
        return ComplexArray((), self.context.shared(("twiddles", height, width, self.dtype), make))

    def _table(self, size: Dim, entry: Callable[[Index], Complex[Expr]]) -> ComplexArray:
        table, j = replace(self, rows=())._array(size), Index(size)
        self._define([j], table.stores(j, entry(j)))
        return table

    def _define(self, indices: Sequence[Index], stores: Sequence[Store]) -> None:
        self.context.define([plan_loop_nest(indices, stores, self.context.target)])

    def _array(self, size: Dim) -> ComplexArray:
        shape = (*(row.extent for row in self.rows), 2, size)
        return ComplexArray(self.rows, TensorView.temporary(Layout(shape, self.dtype)))
