"""The NumPy reference backend: op by op, in double precision, rounding each output to its type.

It serves tests, constant folding and verification. A compiled program never uses it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.errors import blaming
from opweld.formula.interpret import widen
from opweld.ir.graph import IRGraph, Key, Node, Value
from opweld.ir.op import Op, View
from opweld.ir.signature import Signature
from opweld.tensor.dims import Atom, Sym, SymbolValues
from opweld.tensor.dtypes import Array, as_dtype, convert
from opweld.tensor.evaluation import resolve


def evaluate_node(node: Node, arrays: Sequence[Array], op: Op | None = None) -> list[Array]:
    op = op or node.op
    if not isinstance(op, View):  # a view of a large constant must not copy it
        arrays = [widen(array, as_dtype(array.dtype)) for array in arrays]
    with blaming(node), np.errstate(all="ignore"):
        results = op.evaluate(*arrays, dtype=node.outputs[0].dtype)
    pairs = zip(results, node.outputs, strict=False)
    return [convert(array, value.dtype) for array, value in pairs]


def trace(
    graph: IRGraph, inputs: Mapping[Key, object], sizes: SymbolValues | None = None
) -> Iterator[tuple[Value, Array]]:
    """Every value of the graph with its contents, in order."""
    arrays, sizes = Signature(graph).accept(inputs, sizes)
    known = dict(zip(graph.inputs.values(), arrays, strict=True))
    yield from known.copy().items()
    for node in graph.nodes:
        operands = [known[v] if v.constant is None else v.constant for v in node.inputs]
        results = evaluate_node(node, operands, with_sizes(node.op, sizes.__getitem__))
        known.update(zip(node.outputs, results, strict=True))
        yield from zip(node.outputs, results, strict=True)
        for value in node.inputs:
            if graph.readers[value][-1] is node:
                known.pop(value, None)


def run_reference(
    graph: IRGraph, inputs: Mapping[Key, object], sizes: SymbolValues | None = None
) -> dict[Key, Array]:
    found = {value: x for value, x in trace(graph, inputs, sizes) if value in graph.results}
    return {k: found[v] if v.constant is None else v.constant for k, v in graph.outputs.items()}


def with_sizes(op: Op, sizes: Callable[[Atom], int]) -> Op:
    """The op with each symbolic size in its attributes replaced by a number."""

    def concrete(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(concrete, value))
        return resolve(value, sizes) if isinstance(value, Sym) else value

    changes = {name: concrete(value) for name, value in vars(op).items()}
    return op if changes == vars(op) else op.replace(**changes)
