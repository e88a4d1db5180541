"""Refuse tensors that are out of all proportion, before anything tries to hold or plan them.

A few bytes of a file can describe any size. Memory itself is not the bound on most tensors, since
a fused one, such as the scores of attention, is never stored.
"""

import math
from collections.abc import Iterable

from opweld.analysis.constants import is_constant
from opweld.errors import UnsupportedError
from opweld.ir.graph import Node, TensorType, Value
from opweld.ops.pooling import Pooling
from opweld.runtime.limits import memory_limit
from opweld.tensor.estimates import estimate
from opweld.tensor.evaluation import resolve
from opweld.tensor.shapes import HIGHEST_RANK, MOST_BYTES, may_fit

MOST_TAPS = 1 << 16  # of a pooling window that is larger than its whole image
_MOST_WIDENING = 8  # by a cast; a mapped table may be larger than memory, and be cast and looked up


def check_size(tensor: TensorType) -> None:
    """An unknown size counts as 1. So does an empty axis, as the others still have strides."""
    if tensor.rank > HIGHEST_RANK:
        raise UnsupportedError(f"a tensor has {tensor.rank} axes; the most is {HIGHEST_RANK}")
    if (needed := _least_bytes(tensor)) > MOST_BYTES:
        raise too_large(tensor, needed)


def check_bounds(node: Node) -> None:
    """Padding costs no memory, so it can give a small image a window that would take for ever."""
    for value in node.outputs:
        check_size(value.type)
    if isinstance(node.op, Pooling) and (taps := math.prod(node.op.kernel)) > MOST_TAPS:
        image = max((value.type.size for value in (*node.inputs, *node.outputs)), key=estimate)
        if not may_fit(taps, image):
            raise UnsupportedError(f"its window has {taps:,} taps, and lies mostly in padding")


def check_growth(value: Value, operands: Iterable[TensorType], repeats: bool) -> None:
    """A result must fit in memory if it merely `repeats` an operand, or if it grows out of
    constants, since compiling computes it."""
    needed = _least_bytes(value.type)
    if needed > memory_limit() and needed > _MOST_WIDENING * sum(map(_least_bytes, operands)):
        if repeats or is_constant(value):
            raise too_large(value.type, needed)


def _least_bytes(tensor: TensorType) -> int:
    sizes = (abs(resolve(size, lambda _: 1)) or 1 for size in tensor.shape)
    return math.prod(sizes) * tensor.dtype.numpy.itemsize


def too_large(tensor: object, needed: int) -> UnsupportedError:
    return UnsupportedError(f"{tensor} needs {needed:,} bytes, more than there is memory")
