"""Ops that only move elements: views cost nothing, and a concatenation at most its copies."""

from opweld.formula.field import Field
from opweld.ir.graph import Node
from opweld.ir.op import Pointwise, View
from opweld.kernels.nest import plan_fields
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps, Wish, compose
from opweld.ops.movement import Concat
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def plan_views(region: Region, steps: Steps) -> bool:
    if len(region.of_kind(View)) < len(region.nodes):
        return False
    for node in region.nodes:
        assert isinstance(node.op, View)
        (src,), (dst,) = node.inputs, node.outputs
        place = steps.strided(src)
        if (layout := node.op.view(place.layout, dst.shape)) is None:
            place = _row_major(place, node.op, steps.wishes.get(dst), steps)
            layout = node.op.view(place.layout, dst.shape)
            assert layout is not None
        steps.places[dst] = place.viewed(layout)
    return True


def _row_major(place: Place, op: View, wish: Wish | None, steps: Steps) -> Place:
    """A copy that the op can view, made straight into the buffer that its result is wanted in."""
    if wish and wish.buffer and (layout := op.inverse(wish.layout, place.shape)):
        steps.copy(place, Place(wish.buffer, layout))
        return Place(wish.buffer, layout)
    return steps.arranged(place, Layout(place.shape, place.dtype))


def plan_concat(region: Region, steps: Steps) -> bool:
    """Inputs that were wished into their slices are there already."""
    if not (concats := region.of_kind(Concat)):
        return False
    node = concats[0]
    assert isinstance(node.op, Concat)
    if len(region.nodes) > 1:
        _plan_slices(node, node.op, region, steps)
        return True
    wish = steps.wishes[node.outputs[0]]
    assert wish.buffer
    slices = node.op.slices(wish.layout, [value.shape for value in node.inputs])
    for value, layout in zip(node.inputs, slices, strict=True):
        steps.copy(steps.place(value), Place(wish.buffer, layout))
    steps.places[node.outputs[0]] = Place(wish.buffer, wish.layout)
    return True


def _plan_slices(node: Node, op: Concat, region: Region, steps: Steps) -> None:
    """One kernel for each input, from the ops that feed it through those after the whole."""
    (whole,), position = node.outputs, region.nodes.index(node)
    before, after = region.nodes[:position], region.nodes[position + 1 :]
    if not all(isinstance(n.op, Pointwise) and n.outputs[0].shape == whole.shape for n in after):
        raise Declined("only pointwise ops of its own shape can follow a concatenation")
    if any(value.producer in before for value in region.outputs):
        raise Declined("an input of the concatenation is needed outside it")
    fields, shapes = compose(before, {}, steps), [value.shape for value in node.inputs]
    layouts = (steps.place(value).layout for value in region.inputs if value.rank == whole.rank)
    order = next((layout.order for layout in layouts if layout.is_strided), range(whole.rank))
    places = [steps.allot(value, order) for value in region.outputs]
    slices = [map(place.viewed, op.slices(place.layout, shapes)) for place in places]
    axis = op.axis % whole.rank
    start: Dim = 0
    for value, *targets in zip(node.inputs, *slices, strict=True):
        part = fields[value] if value in fields else steps.field(value)
        made = compose(after, fields | {whole: _moved(part, axis, start, whole.shape)}, steps)
        results = [_moved(made[output], axis, -start, value.shape) for output in region.outputs]
        steps.kernels.append(plan_fields(list(zip(targets, results, strict=True)), steps.target))
        start += value.shape[axis]


def _moved(field: Field, axis: int, by: Dim, shape: Shape) -> Field:
    return Field(shape, lambda at: field[(*at[:axis], at[axis] - by, *at[axis + 1 :])])
