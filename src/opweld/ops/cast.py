"""Changes of number type or layout."""

from collections.abc import Sequence

from opweld.errors import require
from opweld.formula.field import Field
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, FLOATS, DType, f32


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


class Reorder(Pointwise):
    """The same elements, in whatever layout the output has."""

    ports = Ports("src: T -> dst: T", T=ALL)

    def formula(self, x: Field) -> Field:
        return x
