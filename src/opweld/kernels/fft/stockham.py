"""Stockham's mixed-radix FFT, with one transform in each lane of a vector.

    parallel for each row, and each vector of columns:                   a task
        for j in range(length):  x[j] = sample(j)                        in scratch memory
        stride = 1
        for each radix r, as often as it divides the length:             a pass
            for p in range(0, length / r, stride):
                for q in range(stride):
                    z = dft(x[p + q + j * length / r] for j in range(r))         a butterfly
                    y[r * p + q + k * stride] = z[k] * roots[p * k]  for k in range(r)
            x, y, stride = y, x, stride * r
        for k in range(bins):  store x[k]                                the epilogue

Lanes never meet, so a pass needs no shuffle, and the bins come out in order. The passes are chosen
while the kernel runs, so the length may be symbolic.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from opweld.formula.expr import Expr, Placeholder
from opweld.jit.control import Var, block, loop, repeat, when, word
from opweld.jit.lanes import padded, part
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.fft.roots import Complex
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, product, unflatten
from opweld.tensor.dtypes import DType
from opweld.tensor.memory import Buffer


def finished_bin(dtype: DType) -> Complex[Expr]:
    """What the kernel's stores are made from."""
    return Complex(Placeholder(dtype, (), "real"), Placeholder(dtype, (), "imaginary"))


@dataclass(frozen=True, kw_only=True)
class StockhamFFT(Kernel):
    rows: tuple[Index, ...]
    column: Index  # runs across the lanes
    position: Index  # of a sample. Its extent, the length, is a product of the radices.
    bin: Index
    sample: Complex[Expr]
    stores: tuple[Store, ...]
    roots: Buffer  # of unity, of the length's order: all real parts, then all imaginary parts
    radices: tuple[int, ...]
    lanes: int

    @property
    def dtype(self) -> DType:
        return self.sample.real.dtype

    @property
    def tasks(self) -> Dim:
        return product(self._task_grid)

    @property
    def _task_grid(self) -> list[Dim]:
        return [*(row.extent for row in self.rows), ceil_div(self.column.extent, self.lanes)]

    @property
    def scratch_bytes(self) -> Dim:
        """x and y, each of two parts."""
        return 4 * self.position.extent * self.lanes * self.dtype.numpy.itemsize

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        length = self.position.extent if isinstance(self.position.extent, int) else "any length"
        radices = ", ".join(map(str, self.radices)) or "none"
        return f"FFTs of {length}, {self.lanes} at a time, radices {radices}"

    def emit(self, frame: Frame, task: Val) -> None:
        *at, vector = unflatten(task, [frame.value(extent) for extent in self._task_grid])
        scope = Emitter(frame).bind(dict(zip(self.rows, at, strict=True)))
        length, memory = word(frame.value(self.position.extent)), frame.scratch.cast(self.dtype)
        for inner in self._steps(scope, vector, self.position):
            parts = (padded(inner[x].splat(inner.lanes), self.lanes) for x in self.sample)
            self._write(memory, inner.at[self.position], Complex(*parts))
        x, stride = Var(0), Var(1)  # x and y take turns to start at 0 and at the length
        for radix in self.radices:

            def divides(radix: int = radix) -> Val:
                return (length // stride.value % radix).equals(0)

            with when(divides()), repeat(divides):
                self._pass(frame, radix, x.value, length - x.value, stride.value)
                x.value, stride.value = length - x.value, stride.value * radix
        for inner in self._steps(scope, vector, self.bin):
            found = self._read(memory, x.value + inner.at[self.bin])
            for placeholder, value in zip(finished_bin(self.dtype), found, strict=True):
                inner = inner.given(placeholder, part(value, 0, inner.lanes))
            for store in self.stores:
                inner.store(store)

    def _steps(self, scope: Scope, vector: Val, index: Index) -> Iterator[Scope]:
        """A loop over the index, in the task's columns."""
        start = vector * self.lanes
        stop = smaller(start + self.lanes, scope.position(self.column.extent))
        with block():
            for columns in scope.steps(Loop(self.column, self.lanes, self.lanes), start, stop):
                yield from columns.steps(Loop(index))

    def _pass(self, frame: Frame, radix: int, x: Val, y: Val, stride: Val) -> None:
        memory, roots = frame.scratch.cast(self.dtype), frame.pointer(self.roots, self.dtype)
        length = frame.value(self.position.extent)
        gap = length // radix
        with loop(0, gap, stride) as p:
            twiddles = [Complex(roots[p * k], roots[p * k + length]) for k in range(1, radix)]
            src = [self._at(memory, x + p + gap * j) for j in range(radix)]
            dst = [self._at(memory, y + p * radix + stride * k) for k in range(radix)]
            with loop(0, stride) as q:
                first, *others = butterfly([self._read(start, q) for start in src])
                self._write(dst[0], q, first)
                for start, z, twiddle in zip(dst[1:], others, twiddles, strict=True):
                    self._write(start, q, z * twiddle)

    def _at(self, memory: Pointer, position: Int) -> Pointer:
        """A number in scratch memory is a vector of real parts and one of imaginary parts."""
        return memory + position * (2 * self.lanes)

    def _read(self, memory: Pointer, position: Int) -> Complex[Val]:
        real = self._at(memory, position)
        return Complex(real.load(self.lanes), (real + self.lanes).load(self.lanes))

    def _write(self, memory: Pointer, position: Int, z: Complex[Val]) -> None:
        real = self._at(memory, position)
        real.store(z.real)
        (real + self.lanes).store(z.imag)


def butterfly(x: Sequence[Complex[Val]]) -> list[Complex[Val]]:
    """The DFT of 2, 4 or an odd count of numbers."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        (a, b), (c, d) = butterfly(x[0::2]), butterfly(x[1::2])
        return [a + c, b - d.times_i(), a - c, b + d.times_i()]
    # Samples j and -j share their cosines and sines, as do bins k and -k.
    half, angle = range(1, radix // 2 + 1), 2 * math.pi / radix
    sums, differences = {j: x[j] + x[-j] for j in half}, {j: x[j] - x[-j] for j in half}
    bins = {0: reduce(add, sums.values(), x[0])}
    for k in half:
        angles = {j: math.remainder(j * k, radix) * angle for j in half}
        even = reduce(add, (sums[j] * math.cos(angles[j]) for j in half), x[0])
        odd = reduce(add, (differences[j] * math.sin(angles[j]) for j in half)).times_i()
        bins[k], bins[radix - k] = even - odd, even + odd
    return [bins[k] for k in range(radix)]
