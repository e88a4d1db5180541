"""Plan any ops that have formulas as loop nests: one, if they allow it."""

from collections import defaultdict
from collections.abc import Sequence

from opweld.formula.expr import Reduce, walk
from opweld.formula.field import Field
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.loopnest.interleave import plan_interleaved
from opweld.kernels.loopnest.kernel import LoopNest, store_at
from opweld.kernels.loopnest.schedule import natural_order
from opweld.kernels.loopnest.split_reductions import plan_loop_nests
from opweld.kernels.region import Region, compose
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, Shape
from opweld.tensor.memory import TensorView

Results = Sequence[tuple[TensorView, Field]]  # of one shape


def plan_generic(region: Region, context: PlanContext) -> list[Kernel]:
    """Results of one shape share a kernel, and so do the statistics that it finds on its way.

    Results lie in memory as their input does.
    """
    fields = compose(region.nodes, {}, context)
    groups = defaultdict[Shape, list[tuple[TensorView, Field]]](list)
    for value in region.outputs:
        view = context.allocate(value, natural_order(fields[value]))
        groups[value.shape].append((view, fields[value]))
    pending = sorted(groups, key=lambda shape: -len(_real(shape)))
    chains: list[list[LoopNest]] = []
    while pending:
        shape = pending.pop(0)
        at = tuple(map(Index, shape))
        stores = [store_at(view, field, at) for view, field in groups[shape]]
        found = {other: _as_statistics(groups[other], other, at, stores) for other in pending}
        pending = [other for other in pending if not found[other]]
        statistics = [store for early in found.values() for store in early]
        chains.insert(0, plan_loop_nests(at, stores, context.target, statistics))
    return _in_order(chains, context.target)


def _in_order(chains: list[list[LoopNest]], target: Target) -> list[Kernel]:
    """The main results go last, since pointwise ones may overwrite an input."""
    match chains:
        case [[sums, *rest], [rows]] if interleaved := plan_interleaved(rows, sums, target):
            return [interleaved, *rest]
    return [kernel for chain in chains for kernel in chain]


def _real(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]


def _as_statistics(
    results: Results, shape: Shape, at: tuple[Index, ...], stores: Sequence[Store]
) -> list[Store]:
    """The results as stores in the outer loops of another nest, as a norm's mean and variance are.

    That needs them to use no reduction but those that the nest's own `stores` compute.
    """
    if any(index.extent == 0 for index in at):
        return []
    known = _reductions(stores)
    for reduction in known:
        own = [index for index in at if index in reduction.indices]
        if [index.extent for index in own] == _real(shape):
            remaining = iter(own)
            there = tuple(0 if size == 1 else next(remaining) for size in shape)
            early = [store_at(view, field, there) for view, field in results]
            whole = all(store.to.indices == reduction.indices for store in early)
            if whole and _reductions(early) and set(_reductions(early)) <= set(known):
                return early
    return []


def _reductions(stores: Sequence[Store]) -> list[Reduce]:
    return [expr for expr in walk(store.value for store in stores) if isinstance(expr, Reduce)]
