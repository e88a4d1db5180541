"""Software prefetch for a loop nest that reduces rows, such as a norm.

A row is read in one loop and written in a later one, so memory would serve reads and writes in
turns. Where the rows are too many for the cache, the writing loop prefetches the next row.
"""

from collections.abc import Sequence

from opweld.formula.expr import Load, as_load, substitute, walk
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Loop
from opweld.kernels.loopnest.space import IterationSpace
from opweld.tensor.dims import product, stride_of
from opweld.tensor.estimates import estimate


def next_row_loads(
    loops: Sequence[Loop], space: IterationSpace, target: Target
) -> tuple[Load, ...]:
    indices = [loop.index for loop in loops]
    if len(loops) < 2 or loops[-1].width == 1:
        return ()
    *_, row, along = indices
    by_row = any(row in r.indices and along not in r.indices for r in space.reductions)
    if not by_row or 4 * estimate(product(index.extent for index in indices)) <= target.l2_bytes:
        return ()
    loads = (x for x in walk(store.value for store in space.stores) if isinstance(x, Load))
    plain = (x for x in loads if x.is_plain and {row} <= x.indices <= set(indices))
    consecutive = [load for load in plain if stride_of(load.offset, along) == 1]
    return tuple(map(as_load, substitute(consecutive, {row: row + 1})))
