"""Functions of one tensor, element by element."""

import math
from typing import Literal

from opweld.formula import operators as f
from opweld.formula.field import Field, full
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.tensor.dtypes import ALL, FLOATS, NUMBERS


class Unary(Pointwise, abstract=True):
    ports = Ports("src: T -> dst: T", T=FLOATS)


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
            return 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))
        slope = math.sqrt(2 / math.pi)
        return 0.5 * x * (1 + f.tanh(x * (slope + 0.044715 * slope * (x * x))))


class IsNaN(Pointwise):
    """Whether x is not a number."""

    ports = Ports("src: T -> dst: boolean", T=ALL)

    def formula(self, x: Field) -> Field:
        return f.isnan(x)


class Log(Unary):
    """The natural logarithm."""

    def formula(self, x: Field) -> Field:
        return f.log(x)


class Pow(Unary):
    """x to the power of `beta`."""

    beta: float

    def formula(self, x: Field) -> Field:
        size = abs(self.beta)
        if size == 0:
            return full(x.shape, 1.0)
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


class ReLU(Unary):
    """x where it is positive, and 0 elsewhere."""

    ports = Ports("src: T -> dst: T", T=NUMBERS)

    def formula(self, x: Field) -> Field:
        return f.maximum(x, 0)


class Sigmoid(Unary):
    """The logistic function."""

    def formula(self, x: Field) -> Field:
        return 1 / (1 + f.exp(-x))


class Sqrt(Unary):
    """The square root."""

    def formula(self, x: Field) -> Field:
        return f.sqrt(x)


class Square(Unary):
    """x times x."""

    def formula(self, x: Field) -> Field:
        return x * x


class Tanh(Unary):
    """The hyperbolic tangent."""

    def formula(self, x: Field) -> Field:
        return f.tanh(x)
