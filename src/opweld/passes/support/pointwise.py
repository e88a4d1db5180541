"""Move a pointwise op to operands of other shapes, if its formula cannot tell.

Some pointwise ops do care where an element lies: a bias for each channel, an index, a dropout
mask. Asking the formula finds them all, the user's own ops included.
"""

from collections.abc import Sequence
from functools import lru_cache

from opweld.errors import InvalidError
from opweld.formula.expr import Constant, Expr, Placeholder, Position, walk
from opweld.formula.field import At, Field
from opweld.ir.graph import Node, TensorType, Value
from opweld.ir.op import Op, Pointwise
from opweld.tensor.dims import Index


def is_movable(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and len(node.outputs) == 1


def moved(node: Node, inputs: Sequence[Value]) -> Value | None:
    """The node's op on these operands, or None if it would mean something else there."""
    try:
        new = node.op.node(inputs, [node.outputs[0].dtype], node.name, node.id)
    except InvalidError:
        return None
    before, after = (
        _leaves(n.op, tuple(value.type for value in n.inputs), n.outputs[0].type)
        for n in (node, new)
    )
    return new.outputs[0] if before is not None and before == after else None


@lru_cache(maxsize=256)  # layers repeat
def _leaves(op: Op, inputs: tuple[TensorType, ...], output: TensorType) -> list[Expr] | None:
    """What one element is made of, or None if its position comes into it."""
    at, strays = tuple(map(Index, output.shape)), set()

    def operand(number: int, tensor: TensorType) -> Field:
        pairs = zip(reversed(tensor.shape), (*reversed(at), *[0] * tensor.rank), strict=False)
        own = tuple(0 if size == 1 else i for size, i in pairs)[::-1]
        here, stray = (Placeholder(tensor.dtype.wide, (), f"{number}{mark}") for mark in ("", "?"))
        strays.add(stray)

        def element(wanted: At) -> Expr:
            return here if wanted == own else stray

        return Field(tensor.shape, element)

    result = op.fields(map(operand, range(len(inputs)), inputs), output.dtype)[0][at]
    leaves = [
        expr for expr in walk([result]) if isinstance(expr, Placeholder | Constant | Position)
    ]
    return None if result.indices or strays.intersection(leaves) else [*leaves]
