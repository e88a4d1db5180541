"""Work out, from the outputs backward, where each value had best be written.

A producer that grants its wish makes a later copy unnecessary: the reshape after it is a view, and
it writes straight into a concatenation or into the caller's array.
"""

from collections.abc import Mapping

from opweld.ir.graph import Graph, Value
from opweld.ir.op import Pointwise, View
from opweld.kernels.region import Wish
from opweld.ops.movement import Concat
from opweld.ops.window import Windowed, channels_last
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Place


def gather_wishes(graph: Graph, outputs: Mapping[Value, Place]) -> dict[Value, Wish]:
    wishes = {value: Wish(place.layout, place.buffer) for value, place in outputs.items()}

    def wish(value: Value, layout: Layout | None, within: Wish | None = None) -> None:
        """The last reader's wish stands, unless an earlier one can offer a buffer."""
        new = layout and Wish(layout, within.buffer if within else None)
        if new and (value not in wishes or (new.buffer and not wishes[value].buffer)):
            wishes[value] = new

    for node in reversed(graph.nodes):
        op, dst = node.op, node.outputs[0]
        wanted = wishes.get(dst)
        if wanted and not wanted.layout.is_strided:
            wanted = None
        if isinstance(op, View):
            src, plain = node.inputs[0], Layout(dst.shape, dst.dtype)
            if wanted and (layout := op.inverse(wanted.layout, src.shape)):
                wish(src, layout, wanted)
            elif op.needs_row_major:
                wish(src, op.inverse(plain, src.shape))
        elif isinstance(op, Concat):
            if not (wanted and wanted.buffer):
                whole = Place.temporary(wanted.layout if wanted else Layout(dst.shape, dst.dtype))
                wanted = Wish(whole.layout, whole.buffer)
            wishes[dst] = wanted
            slices = op.slices(wanted.layout, [value.shape for value in node.inputs])
            for value, layout in zip(node.inputs, slices, strict=True):
                wish(value, layout, wanted)
        elif isinstance(op, Windowed):
            src = node.inputs[0]
            wish(src, Layout.dense(src.shape, src.dtype, channels_last(op.data_format, src.rank)))
        elif isinstance(op, Pointwise) and wanted:
            for value in node.inputs:
                if value.shape == dst.shape:
                    wish(value, Layout.dense(value.shape, value.dtype, wanted.layout.order))
    return wishes
