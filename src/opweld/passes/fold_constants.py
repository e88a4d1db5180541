"""Constant folding: compute what depends on constants alone.

Before: any graph.
After:  small results and views of constants are constants. Large ones are left to generated code,
        which is faster, needs no double-precision copy, and also runs them only once. Quantised
        and 16-bit weights stay narrow. Ops with windows are never folded, since their reference
        takes memory for all the padding and time for every tap. Nor is a bit cast, since
        widening may change the bits of a NaN.
"""

from opweld.ir.graph import IRGraph, Node, Value
from opweld.ir.interpreter import evaluate_node
from opweld.ir.op import View
from opweld.ops.cast import BitCast, Cast
from opweld.ops.quantization import DequantizeOp
from opweld.ops.roi_align import RoiAlign
from opweld.ops.window import Windowed
from opweld.passes.support.sweep import sweep
from opweld.tensor.dims import Sym
from opweld.tensor.dtypes import FLOATS_16, Array, f32, s32

MOST_ELEMENTS = 1 << 16
_NEVER_FOLDED = (Windowed, RoiAlign, BitCast)


def fold_constants(graph: IRGraph) -> IRGraph:
    return sweep(graph, lambda node: folded(node, list(node.inputs)))


def folded(node: Node, inputs: list[Value]) -> list[Value] | None:
    """The node's outputs as constants, if it is worth computing them here."""
    arrays = [value.constant for value in inputs if value.constant is not None]
    if len(arrays) < len(inputs) or _widens(node) or isinstance(node.op, _NEVER_FOLDED):
        return None
    sizes = [value.type.size for value in (*inputs, *node.outputs)]
    if _is_symbolic((*sizes, *vars(node.op).values())):
        return None
    is_large = any(isinstance(size, int) and size > MOST_ELEMENTS for size in sizes)
    if is_large and not _is_free(node, arrays):
        return None
    results = evaluate_node(node, arrays)
    return [Value.of(array, old.name) for array, old in zip(results, node.outputs, strict=True)]


def _is_free(node: Node, arrays: list[Array]) -> bool:
    """A view is, unless it would have to spell out a broadcast."""
    if not isinstance(node.op, View):
        return False
    axes = zip(arrays[0].shape, arrays[0].strides, strict=True)
    return not (node.op.needs_row_major and any(n > 1 and step == 0 for n, step in axes))


def _widens(node: Node) -> bool:
    """Kernels widen such weights themselves. Codes of s32 are only ever a bias."""
    if not isinstance(node.op, DequantizeOp | Cast):
        return False
    src, dst = node.inputs[0], node.outputs[0]
    if isinstance(node.op, DequantizeOp):
        return src.dtype is not s32
    return src.dtype in FLOATS_16 and dst.dtype is f32 and src.type.size != 1


def _is_symbolic(item: object) -> bool:
    return any(map(_is_symbolic, item)) if isinstance(item, tuple) else isinstance(item, Sym)
