"""Changes of number type or layout."""

from collections.abc import Sequence

from opweld.errors import require
from opweld.formula.field import Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Op, Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import ALL, FLOATS, Array, DType, as_dtype, convert, f32


class Cast(Pointwise):
    """Convert to the output's type, as in `Cast()(x, dtype="f16")`.

    Floats round to nearest even. Into integers they truncate and saturate, NaN giving 0.
    Integers wrap.
    """

    ports = Ports("src: S -> dst: D", S=ALL, D=ALL)

    def formula(self, x: Field) -> Field:
        return x


class TypeCast(Cast):
    """Convert between f32 and bf16 or f16, to nearest even, as in `TypeCast()(x, dtype="f16")`."""

    ports = Ports("src: S -> dst: D", S=FLOATS, D=FLOATS)

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        found = f"src is {inputs[0]} and dst is {outputs[0]}"
        require(inputs[0] is not outputs[0], f"{found}; the type must change")
        require(f32 in (*inputs, *outputs), f"{found}; one must be f32, so cast in two steps")


class BitCast(Op):
    """The bits of `source` numbers as another type of their width, as in
    `BitCast(source="f32")(x, dtype="s32")`."""

    ports = Ports("src: S -> dst: D", S=ALL, D=ALL)
    takes_dtype = True
    source: str  # `reference` is given widened numbers, which do not tell their type

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        found = f"src is {inputs[0]} and dst is {outputs[0]}"
        require(inputs[0] is as_dtype(self.source), f"src is {inputs[0]}, not {self.source}")
        require(inputs[0].bits == outputs[0].bits, f"{found}; they must have one width")

    def output_shape(self, src: TensorType) -> Shape:
        return src.shape

    def reference(self, src: Array, dtype: DType) -> Array:
        return convert(src, as_dtype(self.source)).view(dtype.numpy)


class Reorder(Pointwise):
    """The same elements, in whatever layout the output has."""

    ports = Ports("src: T -> dst: T", T=ALL)

    def formula(self, x: Field) -> Field:
        return x
