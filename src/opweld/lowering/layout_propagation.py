"""Layout propagation: work out, from the outputs backward, where each value is best written.

The result is a hint for each value. A producer that follows its hint makes a later copy needless:
the reshape after it is a view, and it writes straight into a concatenation or the caller's array.
"""

from collections.abc import Mapping

from opweld.ir.graph import IRGraph, Value
from opweld.ir.op import Pointwise, View
from opweld.kernels.context import LayoutHint
from opweld.ops.movement import Concat
from opweld.ops.window import Windowed, channels_last
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


def propagate_layouts(
    graph: IRGraph, outputs: Mapping[Value, TensorView]
) -> dict[Value, LayoutHint]:
    hints = {value: LayoutHint(view.layout, view.buffer) for value, view in outputs.items()}

    def hint(value: Value, layout: Layout | None, within: LayoutHint | None = None) -> None:
        """The last reader's hint stands, unless an earlier one can offer a buffer."""
        new = layout and LayoutHint(layout, within.buffer if within else None)
        if new and (value not in hints or (new.buffer and not hints[value].buffer)):
            hints[value] = new

    for node in reversed(graph.nodes):
        op, dst = node.op, node.outputs[0]
        wanted = hints.get(dst)
        if wanted and not wanted.layout.is_strided:
            wanted = None
        if isinstance(op, View):
            src, plain = node.inputs[0], Layout(dst.shape, dst.dtype)
            if wanted and (layout := op.inverse(wanted.layout, src.shape)):
                hint(src, layout, wanted)
            elif op.needs_row_major:
                hint(src, op.inverse(plain, src.shape))
        elif isinstance(op, Concat):
            if not (wanted and wanted.buffer):
                whole = TensorView.temporary(
                    wanted.layout if wanted else Layout(dst.shape, dst.dtype)
                )
                wanted = LayoutHint(whole.layout, whole.buffer)
            hints[dst] = wanted
            slices = op.slices(wanted.layout, [value.shape for value in node.inputs])
            for value, layout in zip(node.inputs, slices, strict=True):
                hint(value, layout, wanted)
        elif isinstance(op, Windowed):
            src = node.inputs[0]
            hint(src, Layout.dense(src.shape, src.dtype, channels_last(op.data_format, src.rank)))
        elif isinstance(op, Pointwise) and wanted:
            for value in node.inputs:
                if value.shape == dst.shape:
                    hint(value, Layout.dense(value.shape, value.dtype, wanted.layout.order))
    return hints
