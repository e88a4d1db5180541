"""The gradients of the functions of one tensor."""

import math
from typing import Literal

from opweld.formula import operators as f
from opweld.formula.field import Field
from opweld.ir.graph import TensorType
from opweld.ir.op import Pointwise
from opweld.ir.ports import Ports
from opweld.ops.channels import require_shape
from opweld.ops.unary import GELU_CUBIC, GELU_SLOPE, sigmoid
from opweld.tensor.dtypes import FLOATS


class UnaryBackward(Pointwise, abstract=True):
    ports = Ports("src: T, diff_dst: T -> diff_src: T", T=FLOATS)

    def check(self, src: TensorType, diff: TensorType) -> None:
        require_shape("diff_dst", diff, src.shape)


class FromEitherSide(UnaryBackward, abstract=True):
    """With `use_dst`, the first input is the forward op's `dst` and not its `src`."""

    use_dst: bool = True


class AbsBackward(UnaryBackward):
    """The gradient of Abs, which is 0 at 0."""

    def formula(self, x: Field, diff: Field) -> Field:
        return f.where(x > 0, diff, f.where(x < 0, -diff, 0))


class ClampBackward(FromEitherSide):
    """The gradient of Clamp, which is 0 at the bounds."""

    min: float
    max: float

    def formula(self, x: Field, diff: Field) -> Field:
        return f.where((x > self.min) & (x < self.max), diff, 0)


class EluBackward(FromEitherSide):
    """The gradient of Elu."""

    alpha: float

    def formula(self, x: Field, diff: Field) -> Field:
        slope = x + self.alpha if self.use_dst else self.alpha * f.exp(x)
        return f.where(x > 0, diff, diff * slope)


class GELUBackward(UnaryBackward):
    """The gradient of GELU."""

    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def formula(self, x: Field, diff: Field) -> Field:
        x = f.clip(x, -20, 20)  # the slope is flat beyond, and the powers of x would overflow
        if self.mode == "gelu_erf":
            density = f.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
            return diff * (0.5 + 0.5 * f.erf(x * math.sqrt(0.5)) + x * density)
        cubic = GELU_CUBIC * GELU_SLOPE * (x * x)
        t = f.tanh(x * (GELU_SLOPE + cubic))
        return diff * (0.5 * (1 + t) * (1 + (1 - t) * x * (GELU_SLOPE + 3 * cubic)))


class HardSigmoidBackward(UnaryBackward):
    """The gradient of HardSigmoid."""

    alpha: float
    beta: float

    def formula(self, x: Field, diff: Field) -> Field:
        line = x * self.alpha + self.beta
        return f.where((line > 0) & (line < 1), diff * self.alpha, 0)


class HardSwishBackward(UnaryBackward):
    """The gradient of HardSwish."""

    def formula(self, x: Field, diff: Field) -> Field:
        return f.where(x <= -3, 0, f.where(x >= 3, diff, diff * (x * (1 / 3) + 0.5)))


class MishBackward(UnaryBackward):
    """The gradient of Mish."""

    def formula(self, x: Field, diff: Field) -> Field:
        x = f.clip(x, -104, 20)  # the slope is flat beyond
        power = f.exp(x)
        grown = power * (power + 2)
        inverse = 1 / (grown + 2)
        return diff * (inverse * (grown + 4 * x * (power * (power + 1) * inverse)))


class ReLUBackward(FromEitherSide):
    """The gradient of ReLU, which is 0 at 0."""

    def formula(self, x: Field, diff: Field) -> Field:
        return f.where(x > 0, diff, 0)


class SigmoidBackward(FromEitherSide):
    """The gradient of Sigmoid."""

    def formula(self, x: Field, diff: Field) -> Field:
        y = x if self.use_dst else sigmoid(-abs(x))  # the slope is even, and this side is exact
        return diff * (y * (1 - y))


class SoftPlusBackward(UnaryBackward):
    """The gradient of SoftPlus."""

    beta: float = 1.0

    def formula(self, x: Field, diff: Field) -> Field:
        return diff * sigmoid(x * self.beta)


class SqrtBackward(FromEitherSide):
    """The gradient of Sqrt."""

    def formula(self, x: Field, diff: Field) -> Field:
        return diff / (2 * (x if self.use_dst else f.sqrt(x)))


class TanhBackward(FromEitherSide):
    """The gradient of Tanh."""

    def formula(self, x: Field, diff: Field) -> Field:
        y = x if self.use_dst else f.tanh(x)
        return diff * ((1 - y) * (1 + y))
