"""Drop ops that do nothing, and shorten runs of reshapes and transposes.

Before: any graph.
After:  a run that amounts to one reshape, one transpose, both or neither is just that. So K is
        no longer transposed through Reshape, Transpose, Reshape, whose first step would copy it.
"""

from functools import lru_cache

from opweld.ir.graph import IRGraph, Node, TensorType, Value
from opweld.ir.op import Op, View
from opweld.ops.cast import Cast, Reorder
from opweld.ops.movement import Concat, Expand, Slice, StaticReshape, StaticTranspose
from opweld.ops.padding import Pad
from opweld.passes.fold_constants import folded
from opweld.passes.support.sweep import made_by, sweep
from opweld.tensor.dims import Shape
from opweld.tensor.layout import Layout

LONGEST_RUN = 4  # earlier views are already short, so looking further back finds nothing


def simplify_views(graph: IRGraph) -> IRGraph:
    return sweep(graph, _simplified)


def viewed(op: Op, value: Value) -> Value:
    """`op(value)` in its simplest form."""
    node = op.node([value])
    return (folded(node, [value]) or [_simplified(node) or node.outputs[0]])[0]


def _simplified(node: Node) -> Value | None:
    if _does_nothing(node):
        return node.inputs[0]
    run = views_behind(node.outputs[0], LONGEST_RUN)
    for start in range(len(run) - 1):
        value = run[start].inputs[0]
        shorter = _shortest(value.type, tuple((n.op, n.outputs[0].shape) for n in run[start:]))
        if shorter is not None and len(shorter) < len(run) - start:
            for op in shorter:
                value = viewed(op, value)
            return value
    return None


def views_behind(value: Value, most: int) -> list[Node]:
    """The last reshapes and transposes that lead to the value, in order."""
    run: list[Node] = []
    while len(run) < most and (node := made_by(value, StaticReshape, StaticTranspose)):
        run.insert(0, node)
        value = node.inputs[0]
    return run


def _does_nothing(node: Node) -> bool:
    op = node.op
    if not node.inputs or node.inputs[0].type != node.outputs[0].type:
        return False
    if isinstance(op, StaticTranspose):
        return op.axes == tuple(range(len(op.axes)))
    if isinstance(op, Slice):
        return set(op.starts) <= {0} and set(op.steps) <= {1}
    if isinstance(op, Concat):
        return len(node.inputs) == 1
    return type(op) in (StaticReshape, Expand, Pad, Cast, Reorder)


@lru_cache(maxsize=256)  # layers repeat
def _shortest(src: TensorType, run: tuple[tuple[Op, Shape], ...]) -> list[Op] | None:
    """A reshape and a transpose that do the same, less any that does nothing.

    Both are read off the strides that the run would give a row-major tensor.
    """
    layout = Layout(src.shape, src.dtype)
    for op, shape in run:
        assert isinstance(op, View)
        if (seen := op.view(layout, shape)) is None:
            return None
        layout = seen
    shape = layout.shape
    real = [axis for axis in layout.order if shape[axis] != 1]
    # An axis of length 1 may lie anywhere. Best is where that spares one of the two ops.
    permutes = real != sorted(real)
    fits = len(shape) == src.rank and [shape[a] for a in real] == [n for n in src.shape if n != 1]
    ones, others = (axis for axis, size in enumerate(shape) if size == 1), iter(real)
    order = [next(ones if n == 1 else others) for n in (src.shape if permutes and fits else shape)]
    if Layout.dense(shape, src.dtype, order).factors != layout.factors:
        return None
    between = tuple(shape[axis] for axis in order)
    shortest: list[Op] = []
    if between != src.shape:
        shortest.append(StaticReshape(shape=between, special_zero=False))
    if permutes:
        shortest.append(StaticTranspose(order=tuple(map(order.index, range(len(order))))))
    return shortest
