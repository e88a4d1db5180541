"""Turn a small integer tensor into sizes, for an op that takes a shape, pads or bounds from it.

As much as possible is found while compiling, by following the tensor back through the ops that
made it. So in `concat([n // 2, 64])` the 64 stays a number, and the other size stays a function of
`n`. What is left is read from memory as the program runs, and gets a new symbol.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opweld.control.builder import BlockBuilder
from opweld.errors import require
from opweld.ir.graph import Node, TensorType, Value
from opweld.ir.interpreter import evaluate_node
from opweld.ir.op import Pointwise, View
from opweld.ops.cast import Cast
from opweld.ops.creation import Sizes
from opweld.ops.elementary import Remainder
from opweld.ops.indexing import Gather
from opweld.ops.movement import Concat
from opweld.tensor.dims import Dim, Sym, at_most, maximum, minimum, static
from opweld.tensor.dtypes import Array, boolean, s64
from opweld.tensor.shapes import may_equal, may_fit
from opweld.tensor.size_logic import choose, is_equal, is_less, truncated_quotient

MOST_SIZES = 256  # elements of a tensor that is followed back; each may become code of its own
MOST_TERMS = 32  # of one size; each product can square the number
DEEPEST = 40  # ops that are followed back, and calls that are nested in one size


def _can_divide_by(divisor: Dim) -> bool:
    return at_most(0, divisor) and may_fit(1, divisor)


def _truncated_remainder(a: Dim, b: Dim) -> Dim | None:
    return a - truncated_quotient(a, b) * b if _can_divide_by(b) else None


# Ops on sizes, by kind. None means that a kernel has to compute it.
RULES: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Negate": operator.neg,
    "Abs": lambda a: maximum(a, -a),
    "Maximum": maximum,
    "Minimum": minimum,
    "Divide": lambda a, b: truncated_quotient(a, b) if _can_divide_by(b) else None,
    "Remainder": lambda a, b: a % b if _can_divide_by(b) else None,
    "Select": choose,
    "Equal": is_equal,
    "Less": is_less,
    "LessEqual": lambda a, b: 1 - is_less(b, a),
    "GreaterEqual": lambda a, b: 1 - is_less(a, b),
}
_ON_TRUTHS: dict[str, Callable[..., Dim]] = {
    "And": minimum,
    "Or": maximum,
    "Not": lambda a: 1 - a,
}


def is_short(tensor: TensorType) -> bool:
    """Whether it can be worked on as sizes."""
    return isinstance(tensor.size, int) and tensor.size <= MOST_SIZES


def is_simple(size: object, most_terms: int = MOST_TERMS, deepest: int = DEEPEST) -> bool:
    if not isinstance(size, Sym):
        return True
    depths = (atom.depth for atoms in size.terms for atom in atoms)
    return len(size.terms) <= most_terms and max(depths) <= deepest


def one_size(builder: BlockBuilder, value: Value, nonnegative: bool = False) -> Dim:
    require(may_equal(value.type.size, 1), f"{value.type} must be one number")
    scalar = value if value.type.size == 1 else value.reshape()
    if nonnegative:
        builder.memo["nonnegative", scalar] = True
    size: Dim = sizes_in(builder, scalar).item()
    return size


def sizes_in(builder: BlockBuilder, value: Value, depth: int = 0) -> Array:
    """The elements of an integer or boolean tensor of a known shape, as an array of `Dim`s."""
    if value.constant is not None:
        return _objects(value.constant.astype(object) + 0)  # no size is a bool
    key = "sizes", _identity(builder, value)
    if key not in builder.memo:
        items = _followed(builder, value, depth) if depth < DEEPEST else None
        builder.memo[key] = _read(builder, value) if items is None else items
    return _objects(builder.memo[key])


def _followed(builder: BlockBuilder, value: Value, depth: int) -> Array | None:
    """The sizes from those of the operands, if the op's meaning on them is exact."""
    if not (node := value.producer):
        return None
    if isinstance(node.op, Sizes):
        return _objects(node.op.values)
    if any(x.dtype.is_float or not is_short(x.type) for x in (value, *node.inputs)):
        return None
    if _only_moves(node):
        return _moved(node, lambda x: sizes_in(builder, x, depth + 1))
    if not (rule := _rule_of(node)):
        return None
    operands = [sizes_in(builder, x, depth + 1) for x in node.inputs]
    items = _objects(np.frompyfunc(rule, len(operands), 1)(*operands))
    return items if all(size is not None and is_simple(size) for size in items.flat) else None


def _rule_of(node: Node) -> Callable[..., Dim | None] | None:
    """Only 64-bit arithmetic has one, since sizes do not wrap."""
    source, result = node.inputs[-1].dtype if node.inputs else None, node.outputs[0].dtype
    if isinstance(node.op, Cast) and source:
        (low, high), (least, most) = source.limits, result.limits
        if result is boolean:
            return lambda a: 1 - is_equal(a, 0)
        return (lambda a: a) if least <= low and high <= most else None
    if isinstance(node.op, Remainder) and node.op.truncated:
        return _truncated_remainder if result is s64 else None
    if source is boolean:
        return _ON_TRUTHS.get(node.op.kind)
    return RULES.get(node.op.kind) if result in (s64, boolean) else None


def _only_moves(node: Node) -> bool:
    if isinstance(node.op, Gather):
        return node.inputs[1].constant is not None
    numbers = (n for given in vars(node.op).values() if isinstance(given, tuple) for n in given)
    return isinstance(node.op, View | Concat) and not any(isinstance(n, Sym) for n in numbers)


def _moved(node: Node, items_of: Callable[[Value], Array]) -> Array:
    if isinstance(node.op, Gather):
        indices: Any = node.inputs[1].constant
        return _objects(node.op.reference(items_of(node.inputs[0]), indices))
    return _objects(node.op.reference(*map(items_of, node.inputs)))


def _read(builder: BlockBuilder, value: Value) -> Array:
    items = constant_parts(value).flatten()
    unknown = [at for at, item in enumerate(items) if item is None]
    nonnegative = value.dtype.limits[0] == 0 or ("nonnegative", value) in builder.memo
    if unknown:
        items[unknown] = builder.read(value, unknown, nonnegative)
    items = _objects([item if isinstance(item, Sym) else int(item) for item in items])
    return items.reshape(tuple(map(static, value.shape)))


def constant_parts(value: Value) -> Array:
    """The elements that are the same in every run, of any number type, and None for the others."""
    return _constant_parts(value, {})


def _constant_parts(value: Value, seen: dict[Value, Array]) -> Array:
    if value.constant is not None:
        return _objects(value.constant.astype(value.dtype.wide.numpy))
    if value not in seen:
        seen[value] = np.full(tuple(map(static, value.shape)), None, object)
        node = value.producer
        if node and len(seen) < DEEPEST and all(is_short(x.type) for x in (value, *node.inputs)):
            if isinstance(node.op, Sizes):
                seen[value] = _objects([n if isinstance(n, int) else None for n in node.op.values])
            elif _only_moves(node):
                seen[value] = _moved(node, lambda x: _constant_parts(x, seen))
            elif isinstance(node.op, Pointwise):
                seen[value] = _folded(node, [_constant_parts(x, seen) for x in node.inputs])
    return seen[value]


def _folded(node: Node, operands: list[Array]) -> Array:
    unknown = [np.equal(items, _objects(None)) for items in operands]
    parts = zip(node.inputs, operands, unknown, strict=True)
    arrays = [np.where(gaps, 1, items).astype(x.dtype.numpy) for x, items, gaps in parts]
    result = evaluate_node(node, arrays)[0].astype(node.outputs[0].dtype.wide.numpy)
    return np.where(sum(unknown), _objects(None), _objects(result))


def _identity(builder: BlockBuilder, value: Value) -> int:
    """A number that values share if they are computed alike, so that they are read only once."""
    numbers, pending = builder.state.identities, [value]
    while pending:
        if (top := pending[-1]) in numbers:
            pending.pop()
            continue
        key: Hashable = top
        if node := top.producer:
            if missing := [operand for operand in node.inputs if operand not in numbers]:
                pending += missing
                continue
            key = node.op, node.outputs.index(top), top.type, *map(numbers.get, node.inputs)
        elif top.constant is not None and is_short(top.type) and top.unrounded is None:
            key = top.type, top.constant.tobytes()
        numbers[top] = numbers.setdefault(key, len(numbers))
    return numbers[value]


def _objects(items: Any) -> Array:
    return np.array(items, dtype=object)
