"""Let a convolution do the padding with zeros that comes before it.

Before: a Pad may feed a convolution.
After:  the convolution's own padding is larger.

Pooling is left alone: its padding is not zeros, but places that do not count.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.convolution import Convolution
from opweld.ops.padding import Pad
from opweld.ops.window import permuted, to_channels_first
from opweld.passes.support.sweep import made_by, sweep


def fold_pads(graph: IRGraph) -> IRGraph:
    return sweep(graph, _padding_itself)


def _padding_itself(node: Node) -> Value | None:
    convolution = node.op
    if not isinstance(convolution, Convolution) or not (pad := made_by(node.inputs[0], Pad)):
        return None
    assert isinstance(pad.op, Pad)
    src, *fill = pad.inputs
    if pad.op.mode != "constant" or any(value.scalar != 0 for value in fill):
        return None
    order = to_channels_first(convolution.data_format, src.rank)
    before, after = permuted(pad.op.before, order), permuted(pad.op.after, order)
    slides = convolution.geometry(node.inputs[0].shape, node.inputs[1].shape)
    begin = [slide.before + more for slide, more in zip(slides, before[2:], strict=True)]
    end = [slide.after + more for slide, more in zip(slides, after[2:], strict=True)]
    if before[:2] + after[:2] != (0,) * 4 or not all(isinstance(n, int) for n in begin + end):
        return None
    wider = convolution.replace(pads_begin=begin, pads_end=end, auto_pad="none")
    return wider.node([src, *node.inputs[1:]], None, node.name, node.id).outputs[0]
