"""Functions of one tensor, element by element."""

import math
from collections.abc import Sequence
from typing import Literal

from opweld.errors import require
from opweld.formula import operators as f
from opweld.formula.field import Field, full
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, NUMBERS, REALS, DType, f64

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715  # of the tanh form


def sigmoid(x: Field) -> Field:
    return 1 / (1 + f.exp(-x))


class Unary(Pointwise, abstract=True):
    ports = Ports("src: T -> dst: T", T=REALS)


class Abs(Unary):
    """The magnitude."""

    ports = Ports("src: T -> dst: T", T=NUMBERS)

    def formula(self, x: Field) -> Field:
        return abs(x)


class Clamp(Unary):
    """Hold between `min` and `max`."""

    min: float
    max: float

    def formula(self, x: Field) -> Field:
        return f.clip(x, self.min, self.max)


class Elu(Unary):
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float

    def formula(self, x: Field) -> Field:
        return f.where(x > 0, x, self.alpha * f.expm1(x))


class Erf(Unary):
    """The error function."""

    def formula(self, x: Field) -> Field:
        return f.erf(x)


class Exp(Unary):
    """e to the power of x."""

    def formula(self, x: Field) -> Field:
        return f.exp(x)


class GELU(Unary):
    """x times the normal distribution function of x, exactly or by the tanh approximation."""

    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def formula(self, x: Field) -> Field:
        if self.mode == "gelu_erf":
            return 0.5 * x * f.erfc(x * -math.sqrt(0.5))  # 1 + erf would cancel in the tail
        return x / (1 + f.exp(x * (-2 * GELU_SLOPE - 2 * GELU_CUBIC * GELU_SLOPE * (x * x))))


class HardSigmoid(Unary):
    """`alpha * x + beta`, held between 0 and 1."""

    alpha: float
    beta: float

    def formula(self, x: Field) -> Field:
        return f.clip(x * self.alpha + self.beta, 0, 1)


class HardSwish(Unary):
    """x times `x / 6 + 1/2`, the latter held between 0 and 1."""

    def formula(self, x: Field) -> Field:
        return x * f.clip(x * (1 / 6) + 0.5, 0, 1)


class IsNaN(Pointwise):
    """Whether x is not a number."""

    ports = Ports("src: T -> dst: boolean", T=ALL)

    def formula(self, x: Field) -> Field:
        return f.isnan(x)


class LeakyReLU(Unary):
    """x where it is not negative, and `alpha * x` elsewhere."""

    alpha: float

    def formula(self, x: Field) -> Field:
        return f.where(x < 0, x * self.alpha, x)


class Log(Unary):
    """The natural logarithm."""

    def formula(self, x: Field) -> Field:
        return f.log(x)


class Mish(Unary):
    """`x * tanh(log(1 + exp(x)))`."""

    def formula(self, x: Field) -> Field:
        power = f.exp(f.minimum(x, 20))  # from there on the tanh is 1
        grown = power * (power + 2)
        return x * (grown / (grown + 2))


class Pow(Unary):
    """x to the power of `beta`. In f64, `beta` is 0.5, -0.5 or a whole number from -4 to 4."""

    beta: float

    def check_types(self, inputs: Sequence[DType], outputs: Sequence[DType]) -> None:
        fine = inputs[0] is not f64 or abs(self.beta) in (0, 0.5, 1, 2, 3, 4)
        require(fine, f"a power of {self.beta} is not available in f64; cast to f32 first")

    def formula(self, x: Field) -> Field:
        size = abs(self.beta)
        if size == 0:
            return full(x.shape, 1.0)
        if size == math.inf:
            return f.power(x, self.beta)
        if size == 0.5:
            power = f.sqrt(x)
        elif size in range(1, 5):
            power = math.prod([x] * (int(size) - 1), start=x)
        elif size % 1:
            return f.exp(f.log(x) * self.beta)
        else:
            power = f.exp(f.log(abs(x)) * size)
            power = f.where(x < 0, -power, power) if size % 2 else power
        return power if self.beta > 0 else 1 / power


class Reciprocal(Unary):
    """1 over x."""

    def formula(self, x: Field) -> Field:
        return 1 / x


class ReLU(Unary):
    """x where it is positive, and 0 elsewhere."""

    ports = Ports("src: T -> dst: T", T=NUMBERS)

    def formula(self, x: Field) -> Field:
        return f.maximum(x, 0)


class Round(Unary):
    """The nearest whole number, ties to even."""

    def formula(self, x: Field) -> Field:
        return f.rint(x)


class Sigmoid(Unary):
    """The logistic function."""

    def formula(self, x: Field) -> Field:
        return sigmoid(x)


class SoftPlus(Unary):
    """`log(1 + exp(beta * x)) / beta`."""

    beta: float = 1.0

    def check_attributes(self) -> None:
        require(self.beta != 0, "beta is 0; it must be another number, since it divides")

    def formula(self, x: Field) -> Field:
        scaled = x * self.beta
        return (f.maximum(scaled, 0) + f.log1p(f.exp(-abs(scaled)))) * (1 / self.beta)


class Sqrt(Unary):
    """The square root."""

    def formula(self, x: Field) -> Field:
        return f.sqrt(x)


class Square(Unary):
    """x times x."""

    ports = Ports("src: T -> dst: T", T=NUMBERS)

    def formula(self, x: Field) -> Field:
        return x * x


class Tanh(Unary):
    """The hyperbolic tangent."""

    def formula(self, x: Field) -> Field:
        return f.tanh(x)
