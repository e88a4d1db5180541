"""Turn ops that exporters spell out back into single ones.

Before: LayerNorm and GELU may be chains of simple ops.
After:  each is one op. A norm's scale and shift stay post-ops, so they broadcast as they did.
"""

import math
from typing import Any

from opweld.ir.graph import Graph, Node, Value
from opweld.ir.op import Op
from opweld.match.patterns import OneOp, Pattern, anything, either, named, op
from opweld.match.rewrite import rewrite, rule
from opweld.ops.binary import Add, Divide, Multiply, Subtract
from opweld.ops.normalization import LayerNorm
from opweld.ops.reduction import ReduceMean
from opweld.ops.unary import GELU, Erf, Pow, Sqrt, Square, Tanh
from opweld.tensor.dtypes import f32


def binary(kind: type[Op], *inputs: Pattern) -> OneOp:
    return op(kind, auto_broadcast=...).of(*inputs)


def number(wanted: float) -> Pattern:
    """A constant that is `wanted` as nearly as f32 can say."""
    return anything(lambda v: v.scalar is not None and math.isclose(v.scalar, wanted, rel_tol=2e-7))


def power(base: Pattern, exponent: int) -> Pattern:
    square = either(op(Pow, beta=2).of(base), op(Square).of(base), binary(Multiply, base, base))
    return (
        square
        if exponent == 2
        else either(op(Pow, beta=3).of(base), binary(Multiply, square, base))
    )


def over_trailing_axes(node: Node) -> bool:
    axes: Any = vars(node.op)["axes"]
    rank = node.inputs[0].rank
    return bool(axes) and sorted(axis % rank for axis in axes) == list(
        range(rank - len(axes), rank)
    )


x = named("x")
mean = op(ReduceMean, axes=over_trailing_axes, keep_dims=True)
centred = binary(Subtract, x, mean.of(x) >> named("centre")) >> named("centred")
deviation = op(Sqrt).of(
    binary(
        Add,
        mean.of(power(named("centred"), 2)) >> named("variance"),
        named("epsilon", lambda v: v.scalar is not None and v.scalar >= 0),
    )
)


@rule(binary(Divide, centred, deviation))
def layer_norm(
    x: Value, centre: Value, centred: Value, variance: Value, epsilon: Value
) -> Value | None:
    counts = {len(vars(v.producer.op)["axes"]) for v in (centre, variance) if v.producer}
    if len(counts) > 1 or x.dtype is not f32:
        return None
    first = -counts.pop()
    return LayerNorm(
        begin_norm_axis=first, epsilon=epsilon.scalar, use_affine=False, keep_stats=False
    )(x)


def halved_product(gate: Pattern) -> Pattern:
    """x * (1 + gate) / 2, however it is bracketed."""
    half, rise = number(0.5), binary(Add, gate, number(1))
    return either(
        binary(Multiply, binary(Multiply, x, rise), half),
        binary(Multiply, binary(Multiply, x, half), rise),
        binary(Multiply, binary(Multiply, rise, half), x),
    )


shrunk = either(
    binary(Divide, x, number(math.sqrt(2))), binary(Multiply, x, number(math.sqrt(0.5)))
)
cubic = binary(Add, x, binary(Multiply, power(x, 3), number(0.044715)))


@rule(halved_product(op(Erf).of(shrunk)))
def gelu_erf(x: Value) -> Value:
    return GELU(mode="gelu_erf")(x)


@rule(halved_product(op(Tanh).of(binary(Multiply, cubic, number(math.sqrt(2 / math.pi))))))
def gelu_tanh(x: Value) -> Value:
    return GELU(mode="gelu_tanh")(x)


def recognize(graph: Graph) -> Graph:
    return rewrite(graph, [layer_norm, gelu_erf, gelu_tanh])
