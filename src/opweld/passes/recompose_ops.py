"""Op recomposition: turn ops that exporters decompose back into single ones.

Before: LayerNorm, RMSNorm and GELU may be chains of simple ops.
After:  each is one op. A norm's scale and shift stay post-ops, so they broadcast as they did.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

from opweld.ir.graph import IRGraph, Value
from opweld.ir.op import Op
from opweld.match.patterns import OneOp, Pattern, anything, either, named, op
from opweld.match.rewrite import rewrite, rule
from opweld.ops.binary import Add, Divide, Multiply, SquaredDifference, Subtract
from opweld.ops.normalization import LayerNorm, RMSNorm
from opweld.ops.reduction import ReduceMean
from opweld.ops.unary import GELU, Erf, Pow, Reciprocal, Sqrt, Square, Tanh
from opweld.tensor.dtypes import f32, f64


def binary(kind: type[Op], *inputs: Pattern) -> OneOp:
    return op(kind, auto_broadcast=...).of(*inputs)


def number(wanted: float) -> Pattern:
    """A constant that is `wanted` as nearly as f32 can say."""
    return anything(lambda v: v.scalar is not None and math.isclose(v.scalar, wanted, rel_tol=2e-7))


def power(base: Pattern, exponent: int) -> Pattern:
    square = either(op(Pow, beta=2).of(base), op(Square).of(base), binary(Multiply, base, base))
    cube = either(op(Pow, beta=3).of(base), binary(Multiply, square, base))
    return square if exponent == 2 else cube


def axes_of(mean: Value) -> list[int]:
    assert mean.producer and isinstance(mean.producer.op, ReduceMean)
    return sorted(axis % mean.rank for axis in mean.producer.op.axes or ())


def over_deviation(base: Pattern, variance: Pattern) -> Pattern:
    """base / sqrt(variance + epsilon), however the division is spelled."""
    epsilon = named("epsilon", lambda v: v.scalar is not None and 0 <= v.scalar < math.inf)
    padded = binary(Add, variance >> named("variance"), epsilon)
    root = either(op(Sqrt).of(padded), op(Pow, beta=0.5).of(padded))
    inverse = either(
        op(Reciprocal).of(root), binary(Divide, number(1), root), op(Pow, beta=-0.5).of(padded)
    )
    return either(binary(Divide, base, root), binary(Multiply, base, inverse))


def normalized(kind: Callable[..., Op], x: Value, axes: list[int], epsilon: Value) -> Value | None:
    """A norm takes the trailing axes. Transposes, which are free, bring any others there."""
    if x.dtype is not f32:
        return None
    norm = kind(begin_norm_axis=-len(axes), epsilon=epsilon.scalar)
    order = [axis for axis in range(x.rank) if axis not in axes] + axes
    if order == sorted(order):
        return norm(x)
    return norm(x.transpose(*order)).transpose(*map(order.index, range(x.rank)))


x = named("x")
mean = op(ReduceMean, axes=lambda node: node.op.axes, keep_dims=True)
centred = binary(Subtract, x, mean.of(x) >> named("centre")) >> named("centred")
squares = either(power(named("centred"), 2), binary(SquaredDifference, x, named("centre")))


@rule(over_deviation(centred, mean.of(squares)))
def layer_norm(
    x: Value, centre: Value, centred: Value, variance: Value, epsilon: Value
) -> Value | None:
    if axes_of(centre) != axes_of(variance):
        return None
    plain = partial(LayerNorm, use_affine=False, keep_stats=False)
    return normalized(plain, x, axes_of(variance), epsilon)


@rule(over_deviation(x, mean.of(power(x, 2))))
def rms_norm(x: Value, variance: Value, epsilon: Value) -> Value | None:
    return normalized(RMSNorm, x, axes_of(variance), epsilon)


def halved_product(gate: Pattern) -> Pattern:
    """x * (1 + gate) / 2, however it is bracketed."""
    half, rise = number(0.5), binary(Add, gate, number(1))
    return either(
        binary(Multiply, binary(Multiply, x, rise), half),
        binary(Multiply, binary(Multiply, x, half), rise),
        binary(Multiply, binary(Multiply, rise, half), x),
        binary(Divide, binary(Multiply, x, rise), number(2)),
    )


shrunk = either(
    binary(Divide, x, number(math.sqrt(2))), binary(Multiply, x, number(math.sqrt(0.5)))
)
slope, bend = number(math.sqrt(2 / math.pi)), number(0.044715)
bent_square = either(
    binary(Multiply, power(x, 2), bend), binary(Multiply, binary(Multiply, x, bend), x)
)
cubic = either(
    binary(Multiply, binary(Add, x, binary(Multiply, power(x, 3), bend)), slope),
    binary(Multiply, binary(Multiply, x, slope), binary(Add, bent_square, number(1))),
)


def gelu(x: Value, mode: Literal["gelu_erf", "gelu_tanh"]) -> Value | None:
    """The patterns compare their constants too loosely for f64."""
    return None if x.dtype is f64 else GELU(mode=mode)(x)


@rule(halved_product(op(Erf).of(shrunk)))
def gelu_erf(x: Value) -> Value | None:
    return gelu(x, "gelu_erf")


@rule(halved_product(op(Tanh).of(cubic)))
def gelu_tanh(x: Value) -> Value | None:
    return gelu(x, "gelu_tanh")


def recompose_ops(graph: IRGraph) -> IRGraph:
    """A rule is tried only if the graph has the rarest of its ops."""
    kinds = {type(node.op) for node in graph.nodes}
    rules = {ReduceMean: [layer_norm, rms_norm], Erf: [gelu_erf], Tanh: [gelu_tanh]}
    return rewrite(graph, [each for kind in rules if kind in kinds for each in rules[kind]])
