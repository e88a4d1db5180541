"""Ops that only move elements: views cost nothing, and a concatenation at most its copies."""

from opweld.ir.op import View
from opweld.kernels.planning import Declined
from opweld.kernels.region import Region, Steps, Wish
from opweld.ops.movement import Concat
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
    if not region.of_kind(Concat):
        return False
    node = region.nodes[0]
    if len(region.nodes) > 1 or not isinstance(node.op, Concat):
        raise Declined("a concatenation takes no post-ops")
    wish = steps.wishes[node.outputs[0]]
    assert wish.buffer
    slices = node.op.slices(wish.layout, [value.shape for value in node.inputs])
    for value, layout in zip(node.inputs, slices, strict=True):
        steps.copy(steps.place(value), Place(wish.buffer, layout))
    steps.places[node.outputs[0]] = Place(wish.buffer, wish.layout)
    return True
