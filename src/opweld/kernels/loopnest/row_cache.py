"""Cache the costly terms of a row's reduction, as softmax does its exponentials.

The reduction writes each such term to the task's scratch memory, and the loop after it reads the
term back instead of computing it again.
"""

from collections.abc import Sequence

from opweld.formula.expr import (
    REAL_FUNCTIONS,
    Apply,
    Expr,
    Reduce,
    ScratchLoad,
    ScratchStore,
    rewrite,
    substitute,
    walk,
)
from opweld.kernels.codegen.plan import Loop, Store
from opweld.tensor.dims import Dim, Index
from opweld.tensor.dtypes import f32
from opweld.tensor.estimates import estimate

MOST_CACHED = 1 << 17  # elements: more would leave the second-level cache, and gain nothing


def with_row_cache(loops: Sequence[Loop], stores: Sequence[Store]) -> tuple[tuple[Store, ...], Dim]:
    """The stores, with at most one term cached, and the bytes of scratch memory that takes."""
    values = [store.value for store in stores]
    present, outer = set(walk(values)), frozenset(loop.index for loop in loops[:-1])
    pitch = max((loop.width for loop in loops[:-1]), default=1)  # each lane has its own row
    for reduction in (x for x in walk(values) if isinstance(x, Reduce) and loops):
        (along, *others), again = reduction.over, loops[-1].index
        if others or reduction.indices != outer or along.extent != again.extent:
            continue
        for term in _costly_terms(reduction, along):
            (twin,) = substitute([term], {along: again})
            if twin in present and estimate(along.extent) * pitch <= MOST_CACHED:
                (storing,) = rewrite([reduction], {term: ScratchStore(f32, (term,), along * pitch)})
                loaded = ScratchLoad(f32, (storing,), again * pitch)
                new = rewrite(values, {reduction: storing, twin: loaded})
                overhang = 64  # a masked step stores and loads a whole vector
                size = 4 * (along.extent * pitch + overhang)
                return tuple(map(Store, (store.to for store in stores), new)), size
    return tuple(stores), 0


def _costly_terms(reduction: Reduce, along: Index) -> list[Expr]:
    """What the reduction computes once for each term and needs a long function for, last first."""
    costly: dict[Expr, None] = {}
    for expr in walk(reduction.args):
        long = isinstance(expr, Apply) and expr.function in REAL_FUNCTIONS
        if along in expr.indices and (long or any(arg in costly for arg in expr.args)):
            costly[expr] = None
    own = reduction.indices | {along}
    return [expr for expr in reversed(costly) if expr.dtype is f32 and expr.indices <= own]
