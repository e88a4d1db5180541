"""Ops that compute nothing, and tell the partitioner about the rest of a framework's graph."""

from typing import NoReturn

from opweld.errors import UnsupportedError
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import ALL, Array


class End(Op):
    """Keep a tensor as an output of the graph, even though other ops read it."""

    ports = Ports("src: T ->", T=ALL)

    def output_shape(self, src: TensorType) -> list[Shape]:
        return []

    def reference(self, src: Array) -> list[Array]:
        return []


class Wildcard(Op):
    """Stand for an op that the caller runs itself, in a partition that is not supported.

    It has any number of inputs and outputs, of any types. Its outputs are as they are declared.
    """

    ports = Ports("src?*: T -> dst?*: D", T=ALL, D=ALL)

    def output_shape(self, *inputs: TensorType) -> NoReturn:
        raise UnsupportedError(
            "opweld cannot run a Wildcard; "
            "take graph.partitions(), and run the unsupported ones yourself"
        )
