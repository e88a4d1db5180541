"""The contraction planner: from a `ContractionSpec` and its operands to a `Gemm` kernel."""

from collections.abc import Sequence
from dataclasses import replace

from opweld.formula.expr import Load, as_load
from opweld.ir.graph import Value
from opweld.jit.target import Target
from opweld.kernels.codegen.plan import Store
from opweld.kernels.context import PlanContext
from opweld.kernels.epilogue import Epilogue
from opweld.kernels.gemm.blocking import Blocking, GemmShape, plan_blocking
from opweld.kernels.gemm.formats.floats import Bf16Format, FloatFormat
from opweld.kernels.gemm.formats.grouped_int8 import GroupedInt4Format, GroupedInt8Format
from opweld.kernels.gemm.formats.int8 import Int8Format
from opweld.kernels.gemm.formats.int8_saturating import SaturatingInt8Format
from opweld.kernels.gemm.formats.scaled_int16 import ScaledInt16Format
from opweld.kernels.gemm.formats.weight_only import WeightOnlyFormat
from opweld.kernels.gemm.kernel import Gemm
from opweld.kernels.gemm.naive import plan_naive
from opweld.kernels.gemm.prologue import GemmOperand
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.gemm.task import GemmSpace
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.loopnest.space import IterationSpace
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Index, ceil_div, product
from opweld.tensor.dtypes import DType
from opweld.tensor.memory import TensorView

# The first that matches is used, so each comes before the slower ones that would also do.
FORMATS: tuple[type[WeightFormat], ...] = (
    SaturatingInt8Format,
    Int8Format,
    GroupedInt8Format,
    GroupedInt4Format,
    WeightOnlyFormat,
    ScaledInt16Format,
    Bf16Format,
    FloatFormat,
)


def choose_format(
    spec: ContractionSpec, a: GemmOperand, b: GemmOperand, target: Target
) -> WeightFormat | None:
    """None for number types that the micro-kernel lacks, such as s64."""
    return next(filter(None, (kind.match(spec, a, b, target) for kind in FORMATS)), None)


def plan_contraction(
    spec: ContractionSpec,
    a: GemmOperand,
    b: GemmOperand,
    format: WeightFormat | None,
    epilogue: Epilogue,
    context: PlanContext,
) -> Kernel:
    """`format` is what `choose_format` gave."""
    if format is None:
        return plan_naive(spec, a, b, epilogue, context)
    prepared = format.prepare(spec, a, b, context)
    return plan_gemm(
        prepared, b.value, format, epilogue(prepared.result), context, spec.has_many_rows
    )


def plan_gemm(
    gemm: PreparedGemm,
    weights: Value,
    format: WeightFormat,
    stores: Sequence[Store],
    context: PlanContext,
    has_many_rows: bool = False,
) -> Gemm:
    """Sort the indices into batch, M, N and K, choose the blocking, and pack B.

    `weights` is the value that B was made from.
    """
    # An outer index that B varies with is a batch. The others share one B, and so are rows.
    batch = _batch_indices(gemm)
    rows = [index for index in gemm.outer if index not in batch]

    # From here on, the innermost index of the sum counts dot-product steps, not elements.
    *taps, run = gemm.summed
    if (depth := format.dot.depth) > 1:
        run = Index(ceil_div(run.extent, depth))
    a = Load.plain(
        gemm.a.buffer, gemm.a.dtype, gemm.a.layout.locate((*gemm.outer, *taps, run * depth))
    )

    # Merge neighbouring indices wherever every address allows it, for longer loops.
    addresses = IterationSpace(stores, [a, *gemm.b_parameters])
    addresses.substitute(gemm.renamed)
    rows = addresses.merge(rows)
    *taps, run = addresses.merge([*taps, run]) or [Index(1)]
    merged_a, *b_parameters = addresses.others

    shape = GemmShape(
        batch=product(index.extent for index in batch),
        m=product(index.extent for index in rows),
        n=gemm.column.extent,
        taps=product(index.extent for index in taps),
        run=run.extent,
        is_k_one_axis=len(gemm.summed) == 1,
        has_many_rows=has_many_rows,
    )
    space = GemmSpace(
        batch=batch,
        rows=tuple(rows),
        column=gemm.column,
        taps=tuple(taps),
        run=run,
        sum_bytes=format.dot.sum_type.bits // 8,
        blocking=_blocking(shape, weights, format, gemm.b.dtype, context),
    )
    b, format = format.pack(_without_rows(gemm, batch), b_parameters, space, context)
    return Gemm(space=space, a=as_load(merged_a), b=b, format=format, stores=addresses.stores)


def _blocking(
    shape: GemmShape, weights: Value, format: WeightFormat, b_type: DType, context: PlanContext
) -> Blocking:
    """The best blocking, or the best for the panels in which an earlier program has the weights."""
    traits, sum_bytes = format.traits(b_type), format.dot.sum_type.bits // 8
    target = replace(context.target, lanes=context.target.lanes * 4 // sum_bytes)
    best = plan_blocking(shape, traits, target, context.threads)
    question = shape.n, shape.taps * shape.run, traits, context.target
    packing = context.weight_layouts.choose(weights, question, best.packing)
    if packing == best.packing:
        return best
    return plan_blocking(shape, traits, target, context.threads, packing)


def _batch_indices(gemm: PreparedGemm) -> tuple[Index, ...]:
    return tuple(
        index
        for index, stride in zip(gemm.outer, gemm.b.layout.strides, strict=False)
        if stride != 0 or any(index in parameter.indices for parameter in gemm.b_parameters)
    )


def _without_rows(gemm: PreparedGemm, batch: Sequence[Index]) -> TensorView:
    """B with the axes (*batch, *summed, column)."""
    layout = gemm.b.layout
    axes = [*map(gemm.outer.index, batch), *range(len(gemm.outer), layout.rank)]
    shape, strides = [layout.shape[a] for a in axes], [layout.strides[a] for a in axes]
    return gemm.b.viewed(layout.restrided(shape, strides))
