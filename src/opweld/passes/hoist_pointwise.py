"""Hoist pointwise ops over reshapes and transposes, so that they can be an epilogue.

Before: views may part an op from its post-ops, as in Reshape, MatMul, Reshape, GELU.
After:  the post-ops follow it directly, on other operands viewed to match, and the views come last.
"""

from functools import cache

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.op import View
from opweld.ops.movement import StaticReshape, StaticTranspose
from opweld.passes.simplify_views import LONGEST_RUN, viewed, views_behind
from opweld.passes.support.pointwise import is_movable, moved
from opweld.passes.support.sweep import made_by, sweep
from opweld.tensor.dims import Shape


def hoist_pointwise(graph: IRGraph) -> IRGraph:
    @cache
    def depth(value: Value) -> int:
        """Ops on the longest path to the value. Asked in order, so it never recurses far."""
        if value.producer is None:
            return 0
        steps = not isinstance(value.producer.op, View)
        return steps + max(map(depth, value.producer.inputs), default=0)

    def hoist(node: Node) -> Value | None:
        for value in node.outputs:
            depth(value)
        if not is_movable(node):
            return None
        whole = [value for value in node.inputs if value.shape == node.outputs[0].shape]
        # The operand that is ready last is the one whose kernel can take this op.
        main = max(whole, key=depth, default=None)
        # A dequantisation is not hoisted, since it fuses into the product that reads it.
        return _hoisted(node, main) if main and depth(main) and main.dtype.is_float else None

    return sweep(graph, hoist)


def _hoisted(node: Node, main: Value) -> Value | None:
    """Over all the views or none: stopping halfway gains no epilogue."""
    run = views_behind(main, LONGEST_RUN)
    if not run or made_by(run[0].inputs[0], View):
        return None
    inputs = list(node.inputs)
    for view in reversed(run):
        before = [_before(view, value) for value in inputs]
        inputs = [value for value in before if value]
        if len(inputs) < len(before):
            return None
    result = moved(node, inputs)
    if result is None or result.shape != run[0].inputs[0].shape:
        return None
    for view in run:
        result = view.op(result)
    return result


def _before(view: Node, operand: Value) -> Value | None:
    """What broadcasts against the view's input as `operand` does against its output."""
    (src,), (dst,) = view.inputs, view.outputs
    if operand is dst:
        return src
    if operand.type.size == 1:
        return operand if operand.rank <= src.rank else _reshaped(operand, ())
    if operand.rank > dst.rank:
        return None
    if isinstance(view.op, StaticTranspose):
        aligned = _reshaped(operand, (1,) * (dst.rank - operand.rank) + operand.shape)
        order = tuple(map(view.op.axes.index, range(dst.rank)))
        return viewed(StaticTranspose(order=order), aligned)
    if operand.type.size == dst.type.size:
        result = _reshaped(operand, src.shape)
        is_new = result.producer and result.producer.serial > view.serial
        may_copy = is_new and result.producer and made_by(result.producer.inputs[0], View)
        return None if may_copy else result
    trailing = operand.shape[next(a for a, size in enumerate(operand.shape) if size != 1) :]
    untouched = src.shape[-len(trailing) :] == dst.shape[-len(trailing) :]
    return _reshaped(operand, trailing) if untouched else None


def _reshaped(value: Value, shape: Shape) -> Value:
    return viewed(StaticReshape(shape=shape, special_zero=False), value)
