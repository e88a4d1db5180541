"""Plan a contraction: merge its axes, choose its tiling and pack `b`."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweld.formula.expr import TRUE, ZERO, Given, Load
from opweld.formula.field import stored
from opweld.kernels.axes import Space, as_load
from opweld.kernels.brgemm import Dot
from opweld.kernels.contraction import Contraction
from opweld.kernels.region import Steps
from opweld.kernels.scope import Store
from opweld.kernels.tiling import plan_tiling
from opweld.tensor.dims import Index, product
from opweld.tensor.dtypes import f32
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place

TOTAL = Given(f32, (), "sum")


@dataclass(frozen=True)
class Product:
    """`a` has the axes (*outer, *summed) and `b` (*outer, *summed, column).

    Either may be broadcast along an outer axis. Those along which `b` is become rows.
    """

    outer: tuple[Index, ...]
    column: Index
    a: Place
    b: Place


def contract(operands: Product, stores: Sequence[Store], steps: Steps) -> None:
    outer, a, b = operands.outer, operands.a, operands.b
    summed = tuple(map(Index, a.shape[len(outer) :]))
    varies = [stride != 0 for stride in b.layout.strides[: len(outer)]]
    batch = tuple(index for index, own in zip(outer, varies, strict=True) if own)
    space = Space(stores, [stored(a)[(*outer, *summed)]])
    rows = space.merge([index for index in outer if index not in batch])
    *taps, run = space.merge(summed) or [Index(1)]
    count, height, tap_count = (product(i.extent for i in group) for group in (batch, rows, taps))
    columns = operands.column.extent
    tiling = plan_tiling(count, height, columns, tap_count, run.extent, steps.target, steps.threads)

    own = [axis for axis in range(b.layout.rank) if axis >= len(outer) or varies[axis]]
    shape = [b.shape[axis] for axis in own]
    matrices = b.viewed(b.layout.restrided(shape, [b.layout.strides[axis] for axis in own]))
    packed = steps.arranged(matrices, panel_layout(matrices.layout, len(batch), tiling.width))
    start = packed.layout.locate((*batch, *[0] * (len(summed) + 1)))
    first = Load(b.dtype.wide, (TRUE, ZERO), packed.buffer, b.dtype, start)
    steps.kernels.append(
        Contraction(
            batch=batch,
            rows=tuple(rows),
            column=operands.column,
            taps=tuple(taps),
            run=run,
            a=as_load(space.others[0]),
            b=first,
            total=TOTAL,
            stores=space.stores,
            dot=Dot(),
            tiling=tiling,
        )
    )


def panel_layout(b: Layout, batch_rank: int, width: int) -> Layout:
    """For each batch, panels of `width` columns, each with all of K."""
    last = b.rank - 1
    order = [*range(batch_rank), last, *range(batch_rank, last)]
    return Layout.dense(b.shape, b.dtype, order, [(width, last)])
