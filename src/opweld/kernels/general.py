"""Any ops that have formulas, as one nest of loops."""

from collections import defaultdict
from collections.abc import Sequence

from opweld.formula.expr import Load, walk
from opweld.formula.field import Field
from opweld.ir.graph import Value
from opweld.kernels.nest import plan_fields
from opweld.kernels.region import Region, Steps, compose
from opweld.tensor.dims import Index, Shape, estimate, product, stride_of
from opweld.tensor.memory import Place


def plan_general(region: Region, steps: Steps) -> bool:
    plan_formulas(region, {}, None, steps)
    return True


def plan_formulas(
    region: Region, fields: dict[Value, Field], order: Sequence[int] | None, steps: Steps
) -> None:
    """Results of one shape share a kernel. By default they lie in memory as their input does."""
    compose(region.nodes, fields, steps)
    groups = defaultdict[Shape, list[tuple[Place, Field]]](list)
    for value in region.outputs:
        fitting = order if order is not None and len(order) == value.rank else None
        place = steps.allot(value, fitting or _natural_order(fields[value]))
        groups[value.shape].append((place, fields[value]))
    steps.kernels += [plan_fields(results, steps.target) for results in groups.values()]


def _natural_order(field: Field) -> list[int]:
    """The order of axes in the largest operand. Axes that it lacks keep their positions."""
    at = tuple(map(Index, field.shape))
    loads = [expr for expr in walk([field[at]]) if isinstance(expr, Load)]
    order = list(range(field.rank))
    if loads:
        main = max(loads, key=lambda x: estimate(product(index.extent for index in x.indices)))
        strides = [abs(estimate(stride_of(main.offset, index) or 0)) for index in at]
        moving = [axis for axis in order if strides[axis]]
        for position, axis in zip(moving, sorted(moving, key=lambda a: -strides[a]), strict=True):
            order[position] = axis
    return order
