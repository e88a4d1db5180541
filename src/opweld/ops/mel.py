"""Filter banks on the mel scale."""

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field, required
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import NUMBERS, REALS, f64, s32, s64
from opweld.tensor.shapes import may_fit

_KNEE = 700  # hertz; mels are proportional to log(1 + hertz / knee)


class MelWeightMatrix(Op):
    """A column for each of `bands` triangular filters, over the bins of a one-sided DFT.

    The corners are evenly spaced in mels from `low` hertz toward `high`, and are rounded down to
    bins. `length` is that of the DFT, and `rate` the samples in a second.
    """

    ports = Ports("low: T, high: T, rate: I -> dst: D", T=REALS, I=(s64, s32), D=NUMBERS)
    bands: Dim
    length: Dim

    def check(self, low: TensorType, high: TensorType, rate: TensorType) -> None:
        for name, scalar in ("low", low), ("high", high), ("rate", rate):
            require_shape(name, scalar, ())
        for name, size in ("bands", self.bands), ("length", self.length):
            require(may_fit(0, size), f"{name} is {size}; it cannot be negative")

    def output_shape(self, *inputs: object) -> Shape:
        return (self.length // 2 + 1, self.bands)

    def formula(self, low: Field, high: Field, rate: Field) -> Field:
        corners = self._corners(*(x[()].astype(f64) for x in (low, high, rate))).materialize()

        def element(at: At) -> Expr:
            row, (left, peak, right) = as_expr(at[0]), (corners[(at[1] + i,)] for i in range(3))
            slope = f.where(
                row < peak, (row - left) / (peak - left), (right - row) / (right - peak)
            )
            return f.where(f.equal(peak, row), 1, f.maximum(slope, 0))

        return Field(self.output_shape(), element)

    def _corners(self, low: Expr, high: Expr, rate: Expr) -> Field:
        def bin_of(hertz: Expr) -> Expr:
            return f.floor(hertz * (self.length + 1) / rate)

        fits = (rate > 0) & (low >= 0) & (low <= high) & (bin_of(high) <= self.length // 2)
        is_valid = required(fits, "the edges must rise, from 0 or more to at most half the rate")
        start, end = f.log1p(low / _KNEE), f.log1p(high / _KNEE)
        step = (end - start) / (self.bands + 2)

        def corner(at: At) -> Expr:
            hertz = f.maximum(_KNEE * f.expm1(start + step * at[0]), low)
            return f.where(is_valid, bin_of(hertz), 0)

        return Field([self.bands + 2], corner)
