"""Find the quantised tensor behind a float one.

A dequantisation chain is a dequantising op followed by any views and casts between float types:

    codes -> Dequantize -> (Transpose | Reshape | Cast ...)* -> value

A kernel that reads `value` can read the codes in its place.
"""

from dataclasses import dataclass

from opweld.ir.graph import Node, Value
from opweld.ir.op import View
from opweld.ops.cast import Cast
from opweld.ops.quantization import DequantizeOp
from opweld.tensor.dtypes import FLOATS, s8, u8


@dataclass(frozen=True)
class DequantizeChain:
    dequantize: Node
    conversions: tuple[Node, ...]  # in the order in which they run

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.dequantize, *self.conversions

    @property
    def op(self) -> DequantizeOp:
        assert isinstance(self.dequantize.op, DequantizeOp)
        return self.dequantize.op

    @property
    def codes(self) -> Value:
        return self.dequantize.inputs[0]


def is_float_cast(node: Node) -> bool:
    """Only a cast between f32, bf16 and f16 can be left to the op that reads it."""
    return isinstance(node.op, Cast) and {node.inputs[0].dtype, node.outputs[0].dtype} <= {*FLOATS}


def is_conversion(node: Node) -> bool:
    """Only views and casts between float types continue a dequantisation."""
    return isinstance(node.op, View) or is_float_cast(node)


def dequantize_chain(value: Value) -> DequantizeChain | None:
    """The chain that ends in this value, if there is one."""
    conversions: list[Node] = []
    while (node := value.producer) and is_conversion(node):
        conversions.insert(0, node)
        value = node.inputs[0]
    if node and isinstance(node.op, DequantizeOp):
        return DequantizeChain(node, tuple(conversions))
    return None


def is_per_tensor_int8_product(product: Node) -> bool:
    """Whether both operands of a product are 8-bit codes with one scale each."""
    chains = map(dequantize_chain, product.inputs[:2])
    return all(c and c.codes.dtype in (s8, u8) and c.op.qtype == "per_tensor" for c in chains)
