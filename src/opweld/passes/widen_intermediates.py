"""Keep the intermediate values of an f16 or bf16 model in f32, as ONNX Runtime does.

Before: every op rounds its result to 16 bits, so a sum of squares in f16 overflows at 65,504.
After:  only a `TypeCast` and the graph's outputs round. What is 16-bit already, such as weights or
        a KV cache, stays so until some op computes with it.
"""

from collections.abc import Mapping, Sequence

from opweld.ir.graph import IRGraph, Node, TensorType, Value
from opweld.ir.interpreter import evaluate_node
from opweld.ir.op import View
from opweld.ops.binary import Select
from opweld.ops.cache import WriteCache
from opweld.ops.cast import BitCast, Cast, TypeCast
from opweld.ops.indexing import Gather, GatherElements, GatherND
from opweld.ops.matmul import MatMul
from opweld.ops.movement import Concat
from opweld.ops.padding import Pad
from opweld.ops.quantization import DequantizeOp
from opweld.ops.scatter import Scatter
from opweld.passes.fold_constants import folded
from opweld.tensor.dtypes import FLOATS_16, DType, bf16, f32

FEW_ELEMENTS = 4096  # a constant this small is widened here, so that other passes can read it


def widen_intermediates(graph: IRGraph) -> IRGraph:
    if not any(value.dtype in FLOATS_16 for value in graph.readers):
        return graph

    def rewrite(node: Node, new: Mapping[Value, Value]) -> Sequence[Value] | None:
        if not any(value.dtype in FLOATS_16 for value in (*node.inputs, *node.outputs)):
            return None
        return _widened(node, [_unrounded(new[value]) for value in node.inputs], graph)

    wide = graph.rebuilt(rewrite)
    outputs = {key: _cast(wide.outputs[key], old.dtype) for key, old in graph.outputs.items()}
    return IRGraph(wide.inputs, outputs, wide.layouts, wide.assumptions)


def rounded_to(value: Value, dtype: DType) -> Value:
    """A conversion to 16 bits that `widen_intermediates` keeps. It drops a plain `Cast`."""
    return TypeCast()(value if value.dtype is f32 else Cast()(value, dtype=f32), dtype=dtype)


def folded_in_f32(node: Node) -> list[Value] | None:
    """As `folded`, for a graph that will be widened: a 16-bit result also keeps its f32 values."""
    results = folded(node, list(node.inputs))
    if not results or not any(value.dtype in FLOATS_16 for value in (*node.inputs, *node.outputs)):
        return results
    is_exact = _only_moves(node) and all(value.unrounded is None for value in node.inputs)
    if is_exact or isinstance(node.op, TypeCast):
        return results
    wide = Node(node.op, tuple(map(_unrounded, node.inputs)), node.name)
    wide.produce(TensorType(_wide(value.dtype), value.shape) for value in node.outputs)
    arrays = evaluate_node(wide, [x.constant for x in wide.inputs if x.constant is not None])
    pairs = zip(arrays, results, strict=True)
    return [Value.rounded(array, result.dtype, result.name) for array, result in pairs]


def _unrounded(value: Value) -> Value:
    return value if value.unrounded is None else Value.of(value.unrounded, value.name)


def _widened(node: Node, inputs: list[Value], graph: IRGraph) -> Sequence[Value]:
    """What replaces the node's outputs. Each of `inputs` has its declared type, or else f32."""
    declared = [value.dtype for value in node.inputs]
    dtypes = [_wide(value.dtype) for value in node.outputs]
    if isinstance(node.op, Cast):
        rounds = isinstance(node.op, TypeCast)
        return [_cast(inputs[0], node.outputs[0].dtype if rounds else dtypes[0], node.name)]
    if isinstance(node.op, BitCast):
        return node.on(list(map(_cast, inputs, declared))).outputs
    if _only_moves(node):
        is_exact = [value.dtype for value in inputs] == declared
        # ONNX Runtime too rounds what it only moves into an output, such as a KV cache.
        if is_exact or (node.outputs[0] in graph.results and not isinstance(node.op, Select)):
            return node.on(list(map(_cast, inputs, declared))).outputs
    operands = declared if _reads_narrow_operands(node, inputs) else map(_wide, declared)
    return node.op.node(list(map(_cast, inputs, operands)), dtypes, node.name, node.id).outputs


def _only_moves(node: Node) -> bool:
    if isinstance(node.op, Scatter):
        return node.op.reduction == "none"
    gathers = Gather | GatherElements | GatherND
    return isinstance(node.op, View | Concat | Pad | Select | WriteCache | gathers)


def _reads_narrow_operands(node: Node, inputs: list[Value]) -> bool:
    """Scales can be read as they are. So can bf16 weights, by an instruction that needs the other
    operand in bf16 too. That one comes through memory, and rounding it cannot overflow."""
    if isinstance(node.op, DequantizeOp):
        return all(new.dtype is old.dtype for new, old in zip(inputs, node.inputs, strict=True))
    is_product = isinstance(node.op, MatMul)
    return is_product and inputs[1].dtype is bf16 and inputs[1].constant is not None


def _wide(dtype: DType) -> DType:
    return f32 if dtype in FLOATS_16 else dtype


def _cast(value: Value, dtype: DType, name: str = "") -> Value:
    if value.dtype is dtype:
        return value
    if value.constant is not None and value.constant.size <= FEW_ELEMENTS and dtype is f32:
        return Value.of(value.constant.astype(f32.numpy), value.name)
    return Cast()(value, dtype=dtype, name=name)
