"""Move a tensor from one layout to another."""

from opweld.formula.expr import TRUE, ZERO, Load
from opweld.formula.field import stored
from opweld.jit.target import Target
from opweld.kernels.nest import plan_nest
from opweld.kernels.scope import Store
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index
from opweld.tensor.memory import Place


def plan_reorder(src: Place, dst: Place, target: Target) -> Kernel:
    """Visit every element of `dst`, its padding included."""
    indices: list[Index] = []
    at: list[Dim] = []
    offset = dst.layout.offset
    for factors in dst.layout.factors:
        at.append(0)
        for extent, stride in factors:
            indices.append(Index(extent))
            at[-1], offset = at[-1] * extent + indices[-1], offset + indices[-1] * stride
    to = Load(dst.dtype.wide, (TRUE, ZERO), dst.buffer, dst.dtype, offset)
    source = stored(src)
    value = source[tuple(at)] if dst.layout.padded_shape == dst.shape else source.get(tuple(at))
    return plan_nest(indices, [Store(to, value)], target)
