"""Broadcasting where a size is computed, so that only a run can tell whether it is 1."""

from collections.abc import Sequence

from opweld import ops
from opweld.frontends.decompositions.tensors import iota, number
from opweld.frontends.onnx.context import NodeContext
from opweld.ir.graph import Value
from opweld.tensor.dims import Dim, is_computed
from opweld.tensor.shapes import may_fit
from opweld.tensor.size_logic import choose, is_equal


def broadcastable(context: NodeContext, operands: Sequence[Value]) -> list[Value]:
    """Operands that NumPy's rule can broadcast while compiling."""
    values = list(operands)
    for axis in range(-max(x.rank for x in values), 0):
        having = [at for at, x in enumerate(values) if x.rank >= -axis]
        for at, other in ((a, b) for a in having for b in having):
            if may_be_repeated(context, values[at].shape[axis], asked := values[other].shape[axis]):
                values[at] = repeated_if_single(values[at], axis, asked)
    return values


def may_be_repeated(context: NodeContext, own: Dim, asked: Dim) -> bool:
    """A free size is hoped not to be a 1 that broadcasts, since the result is then no view."""
    if isinstance(own, int) or asked in (1, own) or not (is_computed(own) or is_computed(asked)):
        return False
    return not context.builder.hopes(is_equal(own, 1), is_equal(asked, 1))


def repeated_if_single(x: Value, axis: int, asked: Dim) -> Value:
    """Broadcast an axis against a size, where only a run can tell which of them is 1."""
    own = x.shape[axis]
    size = asked if isinstance(asked, int) else choose(is_equal(own, 1), asked, own)
    may_fit(1, is_equal(own, 1) + is_equal(asked, 1) + is_equal(own, asked))
    positions = ops.Minimum()(iota(size), number(own - 1))
    return ops.Gather(axis=axis)(x, positions)
