"""Schedule a loop nest: the order of its loops, the one that is vectorised, and its tasks."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from math import prod

from opweld.formula.expr import TRUE, Apply, Constant, Expr, Load, Position, Reduce, walk
from opweld.formula.field import Field
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Loop, ReductionLoops
from opweld.kernels.codegen.shuffles import is_near, lane_offsets, run_length
from opweld.kernels.common import TASK_WORK, as_argument
from opweld.kernels.loopnest.space import IterationSpace
from opweld.tensor import dims, evaluation
from opweld.tensor.dims import Dim, Index, product, stride_of
from opweld.tensor.estimates import estimate

MOST_UNROLLED = 9  # terms: a 3x3 window gains from it, and larger ones only cost compile time
VECTORS_PER_STEP = 2  # independent chains that hide the latency of a long formula
VECTORS_PER_SUM = 4  # and of an accumulating add
# Costs, in units of one load.
ARITHMETIC_COST = 2  # what goes with each access
GATHER_COST = 1.5  # for each lane: a load, and most of an insertion
HORIZONTAL_COST = 8  # combining the lanes of an accumulator into one number


def arrange_indices(indices: Sequence[Index], space: IterationSpace, target: Target) -> list[Index]:
    """Split, order and merge the indices, those of reductions too. Returns the loops' indices.

    They come in the order in which the result lies in memory, but those that reductions vary with
    come first, so that each reduction can be finished outside the others.
    """
    split = space.split(indices, [i for i in indices if _best_whole(i, space, target)])
    order = by_stride(split, [space.stores[0].to])
    needs = [r.indices for r in space.reductions]
    order = space.merge(sorted(order, key=lambda i: -sum(i in needed for needed in needs)))
    for over in dict.fromkeys(r.over for r in space.reductions):
        # An earlier merge may have replaced these indices already.
        if (reduction := next((r for r in space.reductions if r.over == over), None)) is not None:
            space.merge(by_stride(over, reduction.args))
    return order


def _best_whole(index: Index, space: IterationSpace, target: Target) -> bool:
    """Whether the results are consecutive along `index`, and shuffles can do its divisions."""
    if any(stride_of(store.to.offset, index) != 1 for store in space.stores):
        return False
    return all(_vector_cost(load, index, target) < target.lanes for load in space.loads)


def by_stride(indices: Iterable[Index], roots: Sequence[Expr]) -> list[Index]:
    """Largest stride first, in the access that varies with most of them."""
    indices = list(indices)
    main = main_load(indices, roots)
    return sorted(indices, key=lambda index: -stride_estimate(main, index))


def main_load(indices: Collection[Index], roots: Sequence[Expr]) -> Load | None:
    loads = (x for x in walk(roots) if isinstance(x, Load))
    return max(loads, key=lambda x: _trips(x.indices.intersection(indices)), default=None)


def stride_estimate(load: Load | None, index: Index) -> float:
    """About how far the address moves with each step, also where the index is divided."""
    if load is None:
        return 0
    if (stride := stride_of(load.offset, index)) is not None:
        return estimate(stride) or _shift_stride(load.shift, index)
    origin = dict.fromkeys(load.indices, 0)
    far = max(round(estimate(index.extent)) - 1, 1)
    first, last = (evaluation.substitute(load.offset, origin | {index: i}) for i in (0, far))
    return estimate(last - first) / far


def _shift_stride(shift: Expr, index: Index) -> float:
    """The stride of the axis whose coordinate comes from data that varies with the index."""
    if index not in shift.indices:
        return 0
    match shift:
        case Apply(function="add", args=terms):
            return max(_shift_stride(term, index) for term in terms)
        case Apply(function="multiply", args=(_, Constant(value=number))):
            return abs(number)
        case Apply(function="multiply", args=(_, Position(value=size))):
            return estimate(size)
    return 1


def natural_order(field: Field) -> list[int]:
    """The order of axes in the largest operand. Axes that it lacks keep their positions."""
    at = tuple(map(Index, field.shape))
    order = list(range(field.rank))
    main = main_load(at, [field[at]])
    strides = [stride_estimate(main, index) for index in at]
    moving = [axis for axis in order if strides[axis]]
    for position, axis in zip(moving, sorted(moving, key=lambda a: -strides[a]), strict=True):
        order[position] = axis
    return order


def choose_loops(
    order: Sequence[Index], space: IterationSpace, target: Target
) -> tuple[tuple[Loop, ...], tuple[ReductionLoops, ...]]:
    """Vectorise the index that costs least, or none. Gives the loops, and those of reductions."""
    vector = min([*reversed(order), None], key=lambda index: _cost(space, index, target))
    reductions = (_reduction_loops(reduction, vector, target) for reduction in space.reductions)
    summing = any(vector in reduction.indices for reduction in space.reductions)
    vectors = VECTORS_PER_SUM if summing else VECTORS_PER_STEP
    loads = space.loads
    loops = (_vectorised(i, loads, vectors, target) if i == vector else Loop(i) for i in order)
    return tuple(loops), tuple(dict.fromkeys(reductions))


def _vector_cost(load: Load, index: Index, target: Target, writing: bool = False) -> float:
    """The cost of accessing one vector along `index`."""
    lanes = _lanes(index, target)
    if index not in load.shift.indices:
        if stride_of(load.offset, index) in (0, 1):
            return 1
        offsets = None if writing else lane_offsets(load.offset, index, lanes, target.lanes)
        if offsets and is_near(offsets):
            return 1 + run_length(offsets) / lanes
    return GATHER_COST * lanes


def _lanes(index: Index, target: Target) -> int:
    """About how many lanes a vector along the index fills."""
    return max(1, min(round(estimate(index.extent)), target.lanes))


def _access_cost(load: Load, index: Index | None, target: Target, writing: bool = False) -> float:
    if index is None:
        return _trips(load.indices) * (1 + ARITHMETIC_COST)
    cost = _vector_cost(load, index, target, writing)
    return _trips(load.indices) * (cost + ARITHMETIC_COST) / _lanes(index, target)


def _trips(indices: Iterable[Index]) -> float:
    return prod(estimate(index.extent) for index in indices)


def _best_reduced_index(reduction: Reduce, target: Target) -> Index:
    loads = _loads_in(reduction)
    order = by_stride(reduction.over, reduction.args)[::-1]
    return min(order, key=lambda index: sum(_access_cost(x, index, target) for x in loads))


def _loads_in(reduction: Reduce) -> list[Load]:
    loads = (x for x in walk(reduction.args) if isinstance(x, Load))
    return [load for load in loads if not load.indices.isdisjoint(reduction.over)]


def _cost(space: IterationSpace, vector: Index | None, target: Target) -> float:
    """A reduction that does not vary with the vector index runs along one of its own."""
    along = {load: vector if vector in load.indices else None for load in space.loads}
    for reduction in space.reductions:
        own = vector if vector in reduction.indices else _best_reduced_index(reduction, target)
        along |= dict.fromkeys(_loads_in(reduction), own)
    horizontals = sum(_trips(r.indices) for r in space.reductions if vector not in r.indices)
    written = {store.to for store in space.stores}
    accesses = (_access_cost(x, index, target, x in written) for x, index in along.items())
    return horizontals * HORIZONTAL_COST + sum(accesses)


def _reduction_loops(reduction: Reduce, vector: Index | None, target: Target) -> ReductionLoops:
    order = by_stride(reduction.over, reduction.args)
    if vector in reduction.indices:
        terms = (product(index.extent for index in order[at:]) for at in range(len(order)))
        few = (isinstance(count, int) and 0 < count <= MOST_UNROLLED for count in terms)
        return ReductionLoops(
            tuple(Loop(i, unrolled=u) for i, u in zip(order, few, strict=True)), True
        )
    best = _best_reduced_index(reduction, target)
    inner = _vectorised(best, _loads_in(reduction), VECTORS_PER_SUM, target)
    return ReductionLoops(
        (*(Loop(index) for index in order if index != best), inner), is_vertical=False
    )


def _vectorised(index: Index, loads: Sequence[Load], vectors: int, target: Target) -> Loop:
    """Gathers, shuffles and masks make long code, so they get one vector a step."""
    plain = all(
        _vector_cost(load, index, target) == 1
        and (load.guard is TRUE or index not in load.guard.indices)
        for load in loads
    )
    return Loop(
        index, target.lanes * (vectors if plain else 1), target.lanes, alignment=target.lanes
    )


def choose_chunks(loops: Sequence[Loop], space: IterationSpace, deepest: int) -> tuple[Dim, ...]:
    """How much of each outer loop makes a task: as many steps as are a task's worth of work, but at
    least one. Loops are cut, `deepest` of them at most, until one step is proved to be that small.
    """
    indices = [loop.index for loop in loops]
    # No cut may lie inside a reduction's loops, nor inside the vector loop.
    limits = [len(r.indices.intersection(indices)) for r in space.reductions]
    limits += [at + 1 for at, loop in enumerate(loops) if loop.width > 1]
    innermost = (r for r in space.reductions if r.indices.issuperset(indices))
    terms = [product(index.extent for index in r.over) for r in innermost]
    each = reduce(dims.maximum, terms or [1 + len(space.reductions)])
    chunks = []
    for at in range(min([deepest, *limits])):
        work = product(index.extent for index in indices[at + 1 :]) * loops[at].width * each
        steps = dims.maximum(TASK_WORK // dims.maximum(work, 1), 1)
        chunks.append(as_argument(steps * loops[at].width))
        if dims.at_most(work, TASK_WORK):
            break
    return tuple(chunks)
