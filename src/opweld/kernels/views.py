"""Plan ops that only move elements: views cost nothing, and a concatenation at most its copies."""

from opweld.formula.field import Field
from opweld.ir.graph import Node
from opweld.ir.op import Pointwise, View
from opweld.kernels.common import Declined
from opweld.kernels.context import LayoutHint, PlanContext
from opweld.kernels.generic import plan_generic
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.region import Region, compose
from opweld.ops.cast import BitCast
from opweld.ops.movement import Concat
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


def plan_views(region: Region, context: PlanContext) -> list[Kernel] | None:
    if len(region.of_kind(View)) < len(region.nodes):
        return None
    kernels: list[Kernel] = []
    for node in region.nodes:
        assert isinstance(node.op, View)
        (src,), (dst,) = node.inputs, node.outputs
        view = context.strided(src)
        if (layout := node.op.view(view.layout, dst.shape)) is None:
            # No strides can express it, so it views a copy.
            if hinted := _in_hinted_buffer(node.op, src.shape, context.hints.get(dst)):
                kernels += context.plan_copy(view, hinted)
            view = hinted or context.reordered(view, Layout(src.shape, src.dtype))
            layout = node.op.view(view.layout, dst.shape)
            assert layout is not None
        context.views[dst] = view.viewed(layout)
    return kernels


def plan_views_or_generic(region: Region, context: PlanContext) -> list[Kernel]:
    kernels = plan_views(region, context)
    return plan_generic(region, context) if kernels is None else kernels


def _in_hinted_buffer(op: View, shape: Shape, hint: LayoutHint | None) -> TensorView | None:
    """Where to copy the op's input, so that its result lies in the buffer that it is wanted in."""
    if hint and hint.buffer and (layout := op.inverse(hint.layout, shape)):
        return TensorView(hint.buffer, layout)
    return None


def plan_bit_cast(region: Region, context: PlanContext) -> list[Kernel] | None:
    """A copy that reads the source as the result's type, and so converts nothing."""
    if not (casts := region.of_kind(BitCast)):
        return None
    if len(region.nodes) > 1:
        raise Declined("a bit cast takes no post-ops")
    (src,), (dst,) = casts[0].inputs, casts[0].outputs
    view = context.strided(src)
    layout = Layout.of_factors(dst.shape, dst.dtype, view.layout.factors, view.layout.offset)
    return context.plan_copy(view.viewed(layout), context.allocate(dst, layout.order))


def plan_concat(region: Region, context: PlanContext) -> list[Kernel] | None:
    """An input whose producer followed its layout hint is in its slice already."""
    if not (concats := region.of_kind(Concat)):
        return None
    node = concats[0]
    assert isinstance(node.op, Concat)
    if len(region.nodes) > 1:
        return _plan_slices(node, node.op, region, context)
    hint = context.hints[node.outputs[0]]
    assert hint.buffer
    whole = context.views[node.outputs[0]] = TensorView(hint.buffer, hint.layout)
    slices = node.op.slices(whole.layout, [value.shape for value in node.inputs])
    return [
        kernel
        for value, layout in zip(node.inputs, slices, strict=True)
        for kernel in context.plan_copy(context.view(value), whole.viewed(layout))
    ]


def _plan_slices(node: Node, op: Concat, region: Region, context: PlanContext) -> list[Kernel]:
    """One kernel for each input, from the ops that feed it through those after the whole."""
    (whole,), position = node.outputs, region.nodes.index(node)
    before, after = region.nodes[:position], region.nodes[position + 1 :]
    if not all(isinstance(n.op, Pointwise) and n.outputs[0].shape == whole.shape for n in after):
        raise Declined("only pointwise ops of its own shape can follow a concatenation")
    if any(value.producer in before for value in region.outputs):
        raise Declined("an input of the concatenation is needed outside it")
    fields, shapes = compose(before, {}, context), [value.shape for value in node.inputs]
    layouts = (context.view(value).layout for value in region.inputs if value.rank == whole.rank)
    order = next((layout.order for layout in layouts if layout.is_strided), range(whole.rank))
    outputs = [context.allocate(value, order) for value in region.outputs]
    slices = [map(view.viewed, op.slices(view.layout, shapes)) for view in outputs]
    axis, kernels = op.axis % whole.rank, list[Kernel]()
    start: Dim = 0
    for value, *targets in zip(node.inputs, *slices, strict=True):
        part = fields[value] if value in fields else context.field(value)
        made = compose(after, fields | {whole: _shifted(part, axis, start, whole.shape)}, context)
        results = [_shifted(made[output], axis, -start, value.shape) for output in region.outputs]
        kernels.append(plan_fields(list(zip(targets, results, strict=True)), context.target))
        start += value.shape[axis]
    return kernels


def _shifted(field: Field, axis: int, by: Dim, shape: Shape) -> Field:
    return Field(shape, lambda at: field[(*at[:axis], at[axis] - by, *at[axis + 1 :])])
