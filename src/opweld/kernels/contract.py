"""Plan a contraction: merge its axes, choose its tiling and pack `b`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opweld.formula.expr import TRUE, ZERO, Expr, Given, Load, substitute
from opweld.kernels.axes import Space, as_load
from opweld.kernels.brgemm import Dot
from opweld.kernels.contraction import Contraction
from opweld.kernels.decompressing import Decompressing
from opweld.kernels.dots import SATURATING
from opweld.kernels.packing import pack, tabulate_decoding
from opweld.kernels.region import Steps
from opweld.kernels.scope import Store
from opweld.kernels.staging import Sum
from opweld.kernels.surplus import split
from opweld.kernels.tiling import Sizes, plan_tiling
from opweld.tensor.dims import Dim, Index, ceil_div, product
from opweld.tensor.memory import Place


@dataclass(frozen=True)
class Product:
    """`a` has the axes (*outer, *summed) and `b` (*outer, *summed, column).

    Either may be broadcast along an outer axis. Those along which `b` is become rows. For a dot
    that takes several elements at once, `a` is consecutive along its last axis and may be read
    up to a multiple of that many.
    """

    outer: tuple[Index, ...]
    summed: tuple[Index, ...]
    column: Index
    a: Place
    b: Place
    dot: Dot = Dot()  # noqa: RUF009 - it is frozen
    decoding: tuple[Expr, ...] = ()  # the scale of `b`'s codes, and perhaps their zero point
    renamed: Mapping[Index, Dim] = field(default_factory=dict)  # indices that the stores still use

    @property
    def total(self) -> Given:
        return Given(self.dot.sum_type, (), "sum")


def product_of(loops: Sum, a: Place, b: Place) -> Product:
    return Product(loops.outer, loops.summed, loops.column, *loops.views(a, b))


def contract(operands: Product, stores: Sequence[Store], steps: Steps) -> None:
    outer, column, a, b, dot = operands.outer, operands.column, operands.a, operands.b, operands.dot
    summed, factors = operands.summed, operands.decoding
    own = [stride != 0 for stride in b.layout.strides[: len(outer)]]
    own = [
        varies or any(i in x.indices for x in factors) for i, varies in zip(outer, own, strict=True)
    ]
    batch = tuple(index for index, varies in zip(outer, own, strict=True) if varies)
    if dot.depth > 1:  # the innermost index counts instructions, not elements
        summed = (*summed[:-1], Index(ceil_div(summed[-1].extent, dot.depth)))
    position = a.layout.locate((*outer, *summed[:-1], summed[-1] * dot.depth))
    space = Space(stores, [Load(a.dtype.wide, (TRUE, ZERO), a.buffer, a.dtype, position), *factors])
    space.roots = substitute(space.roots, operands.renamed)
    rows = space.merge([index for index in outer if index not in batch])
    *taps, run = space.merge(summed) or [Index(1)]
    count, height, tap_count = (product(i.extent for i in group) for group in (batch, rows, taps))
    step_bytes = dot.depth * b.dtype.bits / 8
    streamable = len(summed) == 1 and isinstance(run.extent, int) and b.dtype.bits >= 8
    extents = count, height, column.extent, tap_count, run.extent
    sizes = Sizes(*extents, step_bytes, bool(factors), streamable)
    tiling = plan_tiling(sizes, dot, steps.target, steps.threads)

    kept = [axis for axis in range(b.layout.rank) if axis >= len(outer) or own[axis]]
    matrices = b.layout.restrided([b.shape[a] for a in kept], [b.layout.strides[a] for a in kept])
    b, surplus = b.viewed(matrices), None
    if dot is SATURATING:
        b, surplus = split(b, len(batch), tiling.lanes)
    fields = (batch, tuple(rows), column, tuple(taps), run, as_load(space.others[0]))
    panels = pack(b, batch, tiling, dot.depth, steps)
    kernel = Contraction(*fields, panels, operands.total, space.stores, dot, tiling, surplus)
    if factors:
        indices = (*batch, column, *taps, run)
        tables = tabulate_decoding(b.dtype, space.others[1:], indices, column, tiling.width, steps)
        kernel = Decompressing(**vars(kernel), decoding=tables)
    steps.kernels.append(kernel)
