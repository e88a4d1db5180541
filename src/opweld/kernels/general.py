"""Any ops that have formulas, as nests of loops: one, if they allow it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from opweld.formula.expr import Load, Reduce, walk
from opweld.formula.field import Field, full, keeping, stored
from opweld.jit.target import Target
from opweld.kernels.looping import main_load, stride_estimate
from opweld.kernels.nest import Nest, store_at
from opweld.kernels.paired import pair
from opweld.kernels.region import Region, Steps, compose
from opweld.kernels.scope import Store
from opweld.kernels.spilling import plan_stages
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, Shape, stride_of
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def plan_general(region: Region, steps: Steps) -> bool:
    """Results of one shape share a kernel, and so do the statistics that it finds on its way.

    Results lie in memory as their input does.
    """
    with keeping(partial(keep, steps)):
        fields = compose(region.nodes, {}, steps)
    groups = defaultdict[Shape, list[tuple[Place, Field]]](list)
    for value in region.outputs:
        place = steps.allot(value, _natural_order(fields[value]))
        groups[value.shape].append((place, fields[value]))
    pending = sorted(groups.values(), key=lambda results: -len(_real(results[0][0].shape)))
    chains: list[list[Nest]] = []
    while pending:
        at = tuple(map(Index, pending[0][0][0].shape))
        stores = [store_at(place, field, at) for place, field in pending.pop(0)]
        found = [_as_statistics(results, at, stores) for results in pending]
        pending = [results for results, early in zip(pending, found, strict=True) if not early]
        statistics = [store for early in found for store in early]
        chains.insert(0, plan_stages(at, stores, steps.target, statistics))
    steps.kernels += _in_order(chains, steps.target)
    return True


def _in_order(chains: list[list[Nest]], target: Target) -> list[Kernel]:
    """The main results go last, since pointwise ones may overwrite an input."""
    match chains:
        case [[sums, *rest], [rows]] if paired := pair(rows, sums, target):
            return [paired, *rest]
    return [kernel for chain in chains for kernel in chain]


def keep(steps: Steps, field: Field) -> Field:
    """The field from a temporary, unless reading that would be no less work."""
    at = tuple(map(Index, field.shape))
    element = field[at]
    if not element.indices and not any(isinstance(part, Reduce) for part in walk([element])):
        return full(field.shape, element)
    if isinstance(element, Load) and all(stride_of(element.offset, i) is not None for i in at):
        return field
    place = Place.temporary(Layout.dense(field.shape, element.dtype, _natural_order(field)))
    steps.kernels += plan_stages(at, [store_at(place, field, at)], steps.target)
    return stored(place)


def _real(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]


def _as_statistics(
    results: Sequence[tuple[Place, Field]], at: tuple[Index, ...], stores: Sequence[Store]
) -> list[Store]:
    """The results as stores at some of these indices, if they need only the same reductions."""
    known, shape = _reductions(stores), results[0][0].shape
    for reduction in known if all(index.extent != 0 for index in at) else ():
        own = [index for index in at if index in reduction.indices]
        if [index.extent for index in own] == _real(shape):
            remaining = iter(own)
            there = tuple(0 if size == 1 else next(remaining) for size in shape)
            early = [store_at(place, field, there) for place, field in results]
            whole = all(store.to.indices == reduction.indices for store in early)
            if whole and _reductions(early) and set(_reductions(early)) <= set(known):
                return early
    return []


def _reductions(stores: Sequence[Store]) -> list[Reduce]:
    return [expr for expr in walk(store.value for store in stores) if isinstance(expr, Reduce)]


def _natural_order(field: Field) -> list[int]:
    """The order of axes in the largest operand. Axes that it lacks keep their positions."""
    at = tuple(map(Index, field.shape))
    order = list(range(field.rank))
    main = main_load(at, [field[at]])
    strides = [stride_estimate(main, index) for index in at]
    moving = [axis for axis in order if strides[axis]]
    for position, axis in zip(moving, sorted(moving, key=lambda a: -strides[a]), strict=True):
        order[position] = axis
    return order
