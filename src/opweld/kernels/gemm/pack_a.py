"""Packing A, the left operand, which is mostly not needed: the kernel reads it at any strides.

It is copied when it needs a border of padding, another number type, or consecutive elements of K,
or when it is large and transposed.
"""

from opweld.formula.expr import Expr, constant
from opweld.formula.field import At, Field, full, stored
from opweld.kernels.context import PlanContext
from opweld.kernels.gemm.spec import ContractionSpec
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.microkernel.brgemm import Dot
from opweld.tensor.dims import at_most, maximum
from opweld.tensor.dtypes import DType, s8, s32, u8
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView

# What to add to a code so that it fits the type of the other sign. Its zero point moves with it.
_SIGN_SHIFTS = {(s8, u8): 128, (u8, s8): -128}
# A dot product reads A a step at a time, so up to a step past the end of K, which meets zeros in B.
STEP_BYTES = 8


def pack_a(
    spec: ContractionSpec, a: TensorView, dot: Dot, context: PlanContext, fill: Expr | None = None
) -> TensorView:
    """A as `dot` reads it, with `fill` or 0 in its borders. `spec.a_at` still indexes it."""
    reads = (spec.borders.get(axis, (0, size)) for axis, size in enumerate(a.shape))
    ranges = tuple(
        (start, maximum(stop, n)) for (start, stop), n in zip(reads, a.shape, strict=True)
    )
    is_shifted = (a.dtype, dot.a_type) in _SIGN_SHIFTS
    layout = Layout.dense([stop - start for start, stop in ranges], dot.a_type, spec.a_order)
    inner, overhangs = spec.a_order[-1], spec.summed[-1].extent % dot.depth != 0
    if not (spec.borders or overhangs or is_shifted):
        if a.dtype is not dot.a_type or (dot.depth > 1 and a.layout.strides[inner] != 1):
            return context.reordered(a, layout)
        return context.contiguous_along(a, spec.a_order) if spec.prefers_contiguous_a else a
    blank = fill if fill is not None and spec.borders else 0
    slack = STEP_BYTES if dot.depth > 1 else 0

    def transposed_copy() -> TensorView:
        """A reorder transposes faster than a loop nest gathers."""
        copy = TensorView.temporary(layout, slack)
        inside = copy.viewed(layout.sliced([-start for start, _ in ranges], a.shape))
        blanks = plan_fields([(copy, full(layout.shape, blank).astype(dot.a_type))], context.target)
        context.define([blanks, *context.plan_copy(a, inside)])
        return copy

    def padded_copy() -> TensorView:
        source = _shifted(context.contiguous_along(a, spec.a_order), dot.a_type)

        def element(at: At) -> Expr:
            inside = tuple(i + start for i, (start, _) in zip(at, ranges, strict=True))
            return source.get(inside, blank)

        copy = TensorView.temporary(layout, slack)
        context.define([plan_fields([(copy, Field(layout.shape, element))], context.target)])
        return copy

    transposes = a.layout.strides[inner] not in (0, 1) and a.shape[inner] != 1
    is_plain = not is_shifted and all(at_most(start, 0) for start, _ in ranges)
    make = transposed_copy if transposes and is_plain else padded_copy
    copy = context.shared((a, layout, ranges, blank, slack), make)
    return copy.viewed(layout.sliced([-start for start, _ in ranges], layout.shape))


def with_sign(codes: TensorView, dtype: DType, context: PlanContext) -> TensorView:
    """8-bit codes in the type of either sign."""
    if codes.dtype is dtype:
        return codes
    copy = TensorView.temporary(Layout.dense(codes.shape, dtype, codes.layout.order))
    context.define([plan_fields([(copy, _shifted(codes, dtype))], context.target)])
    return copy


def shifted_zero_point(zero_point: Expr, old: DType, new: DType) -> Expr:
    """The zero point of codes that `pack_a` or `with_sign` has moved to another type."""
    shift = _SIGN_SHIFTS.get((old, new))
    return zero_point + constant(shift, s32) if shift else zero_point


def _shifted(view: TensorView, dtype: DType) -> Field:
    shift = _SIGN_SHIFTS.get((view.dtype, dtype))
    return stored(view) + shift if shift else stored(view)
