"""Fourier transforms. The last axis holds a number's real part and, if any, its imaginary part."""

import numpy as np

from opweld.errors import require
from opweld.formula.expr import Expr
from opweld.formula.field import At, Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape, static
from opweld.tensor.dtypes import FLOATS, Array, f64
from opweld.tensor.shapes import may_equal, may_fit

LONGEST = 1 << 31  # the square of a position must fit in 64 bits


class DFT(Op):
    """The discrete Fourier transform of [..., samples, parts], cut or zero-padded to `length`.

    The `inverse` divides by the length. A `onesided` transform gives only the first
    `length // 2 + 1` bins, and its inverse takes those and gives a real signal.
    """

    ports = Ports("src: T -> dst: T", T=(*FLOATS, f64))
    length: Dim
    inverse: bool = False
    onesided: bool = False

    @property
    def result_shape(self) -> tuple[Dim, int]:
        """The last two axes."""
        if not self.onesided:
            return self.length, 2
        return (self.length, 1) if self.inverse else (self.length // 2 + 1, 2)

    def check(self, src: TensorType) -> None:
        rule = "its last two axes must be the samples, and each one's 1 or 2 parts"
        require(src.rank >= 2 and src.shape[-1] in (1, 2), f"src is {src}; {rule}")
        fits = may_fit(1, self.length) and may_fit(self.length, LONGEST)
        require(fits, f"the length is {self.length}; it must be from 1 to {LONGEST}")

    def output_shape(self, src: TensorType) -> Shape:
        return (*src.shape[:-2], *self.result_shape)

    def reference(self, src: Array) -> Array:
        length, (bins, parts) = static(self.length), self.result_shape
        signal = src[..., 0] + 1j * src[..., 1] if src.shape[-1] == 2 else src[..., 0]
        if signal.shape[-1] == 0:  # NumPy's irfft would leave its result unwritten
            signal = np.zeros((*signal.shape[:-1], 1))
        inverse = np.fft.irfft if self.onesided else np.fft.ifft
        result = (inverse if self.inverse else np.fft.fft)(signal, length)[..., : static(bins)]
        return np.stack([result.real, result.imag][:parts], -1)


class SlidingFrames(Op):
    """Cut [batch, samples, parts] into [batch, frames, length, parts], each times the `window`.

    A frame starts every `step` samples, for as long as a whole one fits.
    """

    ports = Ports("src: T, window?: T -> dst: T", T=(*FLOATS, f64))
    length: Dim
    step: Dim

    def check(self, src: TensorType, window: TensorType | None = None) -> None:
        require(src.rank == 3, f"src is {src}; it needs 3 axes")
        require(may_fit(1, self.step), f"the step is {self.step}; it must be positive")
        fits = may_fit(1, self.length) and may_fit(self.length, src.shape[1])
        require(fits, f"a frame is {self.length} long; it must be from 1 to {src.shape[1]}")
        if window is not None:
            fits = window.rank == 1 and may_equal(window.shape[0], self.length)
            require(fits, f"window is {window}; it must be as long as a frame, {self.length}")

    def output_shape(self, src: TensorType | Field, window: object = None) -> Shape:
        batch, samples, parts = src.shape
        return batch, (samples - self.length) // self.step + 1, self.length, parts

    def formula(self, src: Field, window: Field | None = None) -> Field:
        def element(at: At) -> Expr:
            batch, frame, position, part = at
            sample = src[batch, frame * self.step + position, part]
            return sample if window is None else sample * window[(position,)]

        return Field(self.output_shape(src), element)
