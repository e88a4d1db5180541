"""Products with one row or one column, as plain loop nests.

With one row, packing B would cost more than the product, unless B is constant. With one column, the
micro-kernel would use one lane of each vector, where a dot product uses them all.
"""

from collections.abc import Callable, Sequence
from functools import partial

from opweld.analysis.constants import is_constant
from opweld.formula.expr import Expr, Placeholder, rewrite, substitute
from opweld.formula.field import stored
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import as_argument
from opweld.kernels.context import PlanContext
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.loopnest.space import substitute_stores
from opweld.kernels.loopnest.split_reductions import plan_loop_nests
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, Symbol, indices_of, product
from opweld.tensor.size_logic import is_equal

Planner = Callable[[Epilogue, PlanContext], Sequence[Kernel]]


def plan_thin_or(
    general: Planner,
    spec: ContractionSpec,
    a: GemmOperand,
    b: GemmOperand,
    epilogue: Epilogue,
    context: PlanContext,
) -> list[Kernel]:
    """If only a run can tell whether the product is thin, the program gets both plans."""
    of_b = frozenset().union(*map(indices_of, spec.b_at))
    sides = {"column": [spec.column]}
    if not is_constant(b.value):
        sides["row"] = [index for index in spec.outer if index not in of_b]
    counts = {name: product(index.extent for index in side) for name, side in sides.items()}
    thin = [name for name in sides if counts[name] == 1][:1]
    if not (thin or (free := [name for name in sides if isinstance(counts[name], Symbol)])):
        return list(general(epilogue, context))
    term = stored(a.floats())[spec.a_at] * stored(b.floats())[spec.b_at]
    stores = epilogue(total := Placeholder(term.dtype, (), "product"))

    def planned_once(value: Expr) -> list[Store]:
        values = rewrite((store.value for store in stores), {total: value})
        return list(map(Store, (store.to for store in stores), values))

    def nests(name: str, context: PlanContext) -> Sequence[Kernel]:
        fixed: dict[Index, Dim] = dict.fromkeys(sides[name], 0)
        (own,) = substitute([term], fixed if thin else {**fixed, counts[name]: 1})
        indices = [index for index in (*spec.outer, spec.column) if index not in fixed]
        results = substitute_stores(planned_once(spec.sum_of(own)), fixed)
        return plan_loop_nests(indices, results, context.target)

    if thin:
        return list(nests(thin[0], context))
    kernels, undecided = list[Kernel](), product([])
    for name in free:
        is_thin = undecided * is_equal(counts[name], 1)
        kernels += context.only_if(
            as_argument(is_thin), f"if there is one {name}", partial(nests, name)
        )
        undecided -= is_thin
    return kernels + context.only_if(
        as_argument(undecided), "otherwise", partial(general, planned_once)
    )
