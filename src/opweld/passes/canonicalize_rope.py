"""Canonicalise RoPE (rotary position embedding), so that it is one pass over the heads.

Before: `x * cos + Concat(-x[h:], x[:h]) * sin` negates one half, copies the other, and only then
        multiplies.
After:  the last axis is seen as two halves. Swapping those is a view, so one kernel does all.
"""

import numpy as np

from opweld.ir.graph import IRGraph, Value
from opweld.match.patterns import Pattern, either, named, op
from opweld.match.rewrite import rewrite, rule
from opweld.ops.binary import Add, Multiply
from opweld.ops.elementary import Negate
from opweld.ops.movement import Concat, Slice, StaticReshape
from opweld.passes.recompose_ops import binary, number
from opweld.passes.simplify_views import viewed


def half(which: int) -> Pattern:
    """The first or the second half of the last axis of `x`."""
    return op(
        Slice,
        starts=lambda n: n.op.starts == (*[0] * (len(n.op.starts) - 1), which * n.op.shape[-1]),
        shape=lambda n: n.inputs[0].shape == (*n.op.shape[:-1], 2 * n.op.shape[-1]),
        steps=lambda n: set(n.op.steps) == {1},
    ).of(named("x", lambda x: x.rank and x.dtype.is_float))


negated = either(op(Negate).of(half(1)), binary(Multiply, half(1), number(-1)))
along_last = op(Concat, axis=lambda n: n.op.axis in (-1, n.inputs[0].rank - 1))
joined = along_last.where(lambda n: len(n.inputs) == 2)
turned = binary(Multiply, joined.of(negated, half(0)), named("sin"))


@rule(binary(Add, turned, binary(Multiply, named("x"), named("cos"))))
def rotation(x: Value, cos: Value, sin: Value) -> Value | None:
    if any(v.shape[-1:] != x.shape[-1:] or v.dtype is not x.dtype for v in (cos, sin)):
        return None
    pairs = _in_halves(x)
    starts, steps = (0,) * (x.rank - 1) + (1, 0), (1,) * (x.rank - 1) + (-1, 1)
    swapped = Slice(starts=starts, shape=pairs.shape, steps=steps)(pairs)
    signs = np.array([[-1], [1]], x.dtype.numpy)
    result = pairs * _in_halves(cos) + swapped * signs * _in_halves(sin)
    return result.reshape(*result.shape[:-2], x.shape[-1])


def _in_halves(x: Value) -> Value:
    return viewed(StaticReshape(shape=(*x.shape[:-1], 2, x.shape[-1] // 2), special_zero=False), x)


def canonicalize_rope(graph: IRGraph) -> IRGraph:
    has_concat = any(isinstance(node.op, Concat) for node in graph.nodes)
    return rewrite(graph, [rotation]) if has_concat else graph
