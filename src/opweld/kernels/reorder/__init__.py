"""Move a tensor from one layout to another.

`nodes` matches the two layouts, `tiling` cuts the result for registers and caches, and `plan`
makes kernels of the pieces. `move`, `shuffles` and `arithmetic` emit them.
"""

from contextlib import suppress
from itertools import islice

from opweld.formula.expr import TRUE, ZERO, Load
from opweld.formula.field import stored
from opweld.jit.target import Target
from opweld.kernels.nest import plan_nest
from opweld.kernels.planning import Declined
from opweld.kernels.reorder.arithmetic import Arithmetic
from opweld.kernels.reorder.move import Moves
from opweld.kernels.reorder.plan import Planner
from opweld.kernels.scope import Store
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index
from opweld.tensor.memory import Place

MOST_PARTS = 12  # beyond this many pieces, one general loop is much quicker to compile


def plan_reorder(src: Place, dst: Place, target: Target) -> Kernel:
    """Write every element of `dst`, its padding included. Number types change as in a cast."""
    with suppress(Declined):
        moves = Planner(Arithmetic(src.dtype, dst.dtype), target).moves(src, dst)
        parts = tuple(islice(moves, MOST_PARTS + 1))
        if 0 < len(parts) <= MOST_PARTS:
            return parts[0] if len(parts) == 1 else Moves(parts)
    return _plan_general(src, dst, target)


def _plan_general(src: Place, dst: Place, target: Target) -> Kernel:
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
