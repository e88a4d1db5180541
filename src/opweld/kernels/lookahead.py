"""What a nest of loops should fetch ahead.

A row that is reduced is read in one loop and written in a later one, so reads and writes would take
turns at the memory. Where the rows are too many for the cache, the writing loop asks for the next.
"""

from collections.abc import Sequence

from opweld.formula.expr import TRUE, ZERO, Load, substitute, walk
from opweld.jit.target import Target
from opweld.kernels.axes import Space, as_load
from opweld.kernels.scope import Loop
from opweld.tensor.dims import product, stride_of
from opweld.tensor.estimates import estimate


def next_row(loops: Sequence[Loop], space: Space, target: Target) -> tuple[Load, ...]:
    indices = [loop.index for loop in loops]
    if len(loops) < 2 or loops[-1].width == 1:
        return ()
    *_, row, along = indices
    by_row = any(row in r.indices and along not in r.indices for r in space.reductions)
    if not by_row or 4 * estimate(product(index.extent for index in indices)) <= target.l2_bytes:
        return ()
    loads = (x for x in walk(store.value for store in space.stores) if isinstance(x, Load))
    plain = (x for x in loads if x.args == (TRUE, ZERO) and {row} <= x.indices <= set(indices))
    consecutive = [load for load in plain if stride_of(load.offset, along) == 1]
    return tuple(map(as_load, substitute(consecutive, {row: row + 1})))
