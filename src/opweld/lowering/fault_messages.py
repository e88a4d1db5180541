"""Word the errors that kernels raise for bad input, such as an index out of range."""

from collections.abc import Iterator, Sequence

from opweld.ir.graph import IRGraph, Node
from opweld.kernels.context import PlanContext
from opweld.runtime.kernel import Kernel
from opweld.tensor.memory import Buffer


def fault_messages(
    nodes: Sequence[Node], kernels: Sequence[Kernel], graph: IRGraph, context: PlanContext
) -> Iterator[tuple[Buffer, str]]:
    for fault in {b for kernel in kernels for b in kernel.buffers if b.role == "fault"}:
        node = context.fault_origins.get(fault, nodes[0])
        yield fault, f"{_integer_sources(node, graph)}{node}: " + fault.label


def _integer_sources(node: Node, graph: IRGraph) -> str:
    """The inputs that a bad index can have come from."""
    pending = [value for value in node.inputs if value.dtype.is_integer]
    seen = set(pending)
    while pending:
        if producer := pending.pop().producer:
            pending += [value for value in producer.inputs if value not in seen]
            seen.update(producer.inputs)
    found = {repr(key): value for key, value in graph.inputs.items() if value in seen}
    # A segment also reads earlier segments' results, which have no name that the user knows.
    names = [key for key, value in found.items() if value.name] or list(found)
    return f"input {' or '.join(names)}, read by " if names else ""
