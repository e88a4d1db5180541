"""Functions of two or three tensors, element by element, with broadcasting."""

from collections.abc import Sequence
from typing import Literal

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, FLOATS, NUMBERS, DType, f32
from opweld.tensor.shapes import may_match, show


class Broadcasting(Pointwise, abstract=True):
    auto_broadcast: Literal["numpy", "none"] = "numpy"

    def check(self, first: TensorType, *others: TensorType) -> None:
        if self.auto_broadcast != "none":
            return
        for other in others:
            shapes = f"{show(first.shape)} and {show(other.shape)}"
            require(may_match(first.shape, other.shape), f"{shapes} differ; set auto_broadcast")


class Binary(Broadcasting, abstract=True):
    ports = Ports("src_0: T, src_1: T -> dst: T", T=NUMBERS)


class Arithmetic(Binary, abstract=True):
    """Tensors of f32, bf16 and f16 may mix. If the inputs do, the output is f32 by default."""

    ports = Ports("src_0: A, src_1: B -> dst: D", A=NUMBERS, B=NUMBERS, D=NUMBERS)

    def output_types(
        self, inputs: Sequence[DType], dtypes: Sequence[DType | None] | None = None
    ) -> list[DType]:
        mixed = len(set(inputs)) > 1 and (dtypes is None or list(dtypes) == [None])
        return super().output_types(inputs, [f32] if mixed else dtypes)

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        for names, types in (("src_0 and src_1", inputs), ("src_0 and dst", [inputs[0], *outputs])):
            found = f"{names} are {types[0]} and {types[1]}"
            fine = types[0] is types[1] or set(types) <= set(FLOATS)
            require(fine, f"{found}; they must have one type, or both be f32, bf16 or f16")


class Add(Arithmetic):
    """The sum."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return a + b


class Subtract(Arithmetic):
    """The difference."""

    def formula(self, a: Field, b: Field) -> Field:
        return a - b


class Multiply(Arithmetic):
    """The product."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return a * b


class Divide(Arithmetic):
    """The quotient. Integers round toward zero, and give 0 when divided by zero."""

    def formula(self, a: Field, b: Field) -> Field:
        return a / b if a.dtype.is_float else f.quotient(a, b)


class Maximum(Binary):
    """The greater, or NaN if either is."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return f.maximum(a, b)


class Minimum(Binary):
    """The lesser, or NaN if either is."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return f.minimum(a, b)


class SquaredDifference(Binary):
    """The square of the difference."""

    either_order = (0, 1)

    def formula(self, a: Field, b: Field) -> Field:
        return (a - b) * (a - b)


class GreaterEqual(Broadcasting):
    """Whether `src_0` is at least `src_1`. False if either is NaN."""

    ports = Ports("src_0: T, src_1: T -> dst: boolean", T=NUMBERS)

    def formula(self, a: Field, b: Field) -> Field:
        return a >= b


class Select(Broadcasting):
    """`src_0` where `cond` holds, and `src_1` elsewhere."""

    ports = Ports("cond: boolean, src_0: T, src_1: T -> dst: T", T=ALL)
    either_order = (1, 2)

    def formula(self, cond: Field, a: Field, b: Field) -> Field:
        return f.where(cond, a, b)
