"""Store the constant right operands of matrix products in fewer bits.

Before: weights are f32.
After:  large ones pass through a narrow type. The narrowing ops read only constants, so they run
        once; the widening op fuses into its product. Results change, so this runs only on request.
"""

from collections.abc import Callable, Mapping
from functools import cache

from opweld import ops
from opweld.errors import require
from opweld.ir.graph import IRGraph, Node, Value
from opweld.ops.matmul import MatMul
from opweld.tensor.dims import static
from opweld.tensor.dtypes import DType, bf16, f32, s4, s8

FEWEST_ELEMENTS = 4096  # smaller weights stay in cache, so they would lose accuracy for nothing
GROUP = 32  # 4-bit weights that share a scale: fewer cost more bytes, and more cost accuracy
TINY = 1e-30  # the scale of a group of zeros


def compress_weights(graph: IRGraph, weights: str) -> IRGraph:
    known = isinstance(weights, str) and weights in _FORMS
    require(known, f"weights is {weights!r}; it must be one of {', '.join(_FORMS)}, or None")
    narrowed = cache(_FORMS[weights])  # tied weights are compressed once
    products = set(filter(_has_large_weights, graph.nodes))

    def rewrite(node: Node, new: Mapping[Value, Value]) -> tuple[Value, ...] | None:
        if node not in products:
            return None
        assert isinstance(node.op, MatMul)
        src, matrix, *bias = (new[value] for value in node.inputs)
        op = node.op.replace(transpose_b=False)
        inputs = src, narrowed(matrix, node.op.transpose_b), *bias
        return op.node(inputs, None, node.name, node.id).outputs

    return graph.rebuilt(rewrite) if products else graph


def _has_large_weights(node: Node) -> bool:
    if not isinstance(node.op, MatMul):
        return False
    matrix = node.inputs[1]
    large = matrix.constant is not None and matrix.constant.size >= FEWEST_ELEMENTS
    return large and matrix.dtype is f32 and matrix.rank == 2


def _as_bf16(matrix: Value) -> Value:
    return ops.Cast()(ops.Cast()(matrix, dtype=bf16), dtype=f32)


def _as_int8(matrix: Value) -> Value:
    """One scale for each column."""
    return _as_codes(matrix, static(matrix.shape[0]), s8)


def _as_int4(matrix: Value) -> Value:
    depth = static(matrix.shape[0])
    group = next((size for size in (GROUP, GROUP // 2, GROUP // 4) if depth % size == 0), None)
    return _as_codes(matrix, group, s4) if group else _as_int8(matrix)


def _as_codes(matrix: Value, group: int, dtype: DType) -> Value:
    """The weight of greatest magnitude in each group gets the lowest code, which is the largest."""
    depth, columns = matrix.shape
    groups = matrix.reshape(depth // group, group, columns)
    low, high = ops.ReduceMin(axes=[1])(groups), ops.ReduceMax(axes=[1])(groups)
    peak = ops.Select()(ops.GreaterEqual()(high + low, 0), ops.Maximum()(high, TINY), low)
    scales = peak / dtype.limits[0]
    codes = ops.DynamicQuantize(qtype="per_group")(matrix, scales, dtype=dtype)
    return ops.DynamicDequantize(qtype="per_group")(codes, scales)


def _upright(compress: Callable[[Value], Value]) -> Callable[[Value, bool], Value]:
    return lambda matrix, flipped: compress(matrix.transpose(1, 0) if flipped else matrix)


_FORMS = {"bf16": _upright(_as_bf16), "int8": _upright(_as_int8), "int4": _upright(_as_int4)}
