"""Padding."""

from typing import Any, Literal

from opweld.errors import require
from opweld.formula.expr import Expr, as_expr
from opweld.formula.field import At, Field
from opweld.formula.operators import clip, minimum
from opweld.ir.attributes import Dims
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor import dims
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL
from opweld.tensor.shapes import may_fit, show


class Pad(Op):
    """Add `before` and `after` elements on each axis.

    They are `value` (by default 0), copies of the edge, the mirror image about the edge, or the
    tensor again.
    """

    ports = Ports("src: T, value?: T -> dst: T", T=ALL)
    before: Dims
    after: Dims
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"

    def check(self, src: TensorType, value: TensorType | None = None) -> None:
        pads = f"before is {show(self.before)} and after {show(self.after)}"
        require(len(self.before) == len(self.after) == src.rank, f"{pads}; src is {src}")
        require(all(may_fit(0, n) for n in self.before + self.after), f"{pads}; slice to remove")
        require(value is None or value.size == 1, f"value is {value}; it must be one number")
        for size, *added in zip(src.shape, self.before, self.after, strict=True):
            fits = self.mode == "constant" or added == [0, 0] or may_fit(1, size)
            require(fits, f"{show(src.shape)} has an empty axis, which has no edge")

    def output_shape(self, src: TensorType | Field, value: object = None) -> Shape:
        return tuple(a + n + b for a, n, b in zip(self.before, src.shape, self.after, strict=True))

    def formula(self, src: Field, value: Field | None = None) -> Field:
        def element(at: At) -> Expr:
            if self.mode != "constant":
                return src[tuple(map(self.source, at, src.shape, self.before, self.after))]
            shifted = tuple(i - before for i, before in zip(at, self.before, strict=True))
            return src.get(shifted, 0 if value is None else value[(0,) * value.rank])

        return Field(self.output_shape(src), element)

    def source(self, at: Any, size: Dim, before: Dim, after: Dim) -> Any:
        """Along one axis, the element that the one at `at` copies."""
        if before == after == 0:
            return at
        if self.mode == "edge":
            return clip(as_expr(at - before), 0, size - 1)
        period = size if self.mode == "wrap" else dims.maximum(2 * size - 2, 1)
        phase = as_expr(at + -before % period) % period
        return phase if self.mode == "wrap" else minimum(phase, period - phase)
