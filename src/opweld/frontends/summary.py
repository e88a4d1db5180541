"""What a person is shown of a public graph: one line about it, and a row for each op."""

import textwrap
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opweld.compiler.report.explanation import counted
from opweld.display.flow import Row, terminal
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation
from opweld.ir.graph import IRGraph, Node, Value

MOST_NAMED = 4  # inputs or outputs in the heading: a decoder has dozens
MOST_CHARACTERS = 400  # of an op's attributes, which may list a scale for each channel


class GraphSummary(NamedTuple):
    heading: str
    rows: list[Row]


def summarize_values(graph: IRGraph) -> GraphSummary:
    """Constants are among their reader's operands, and have no rows."""
    keys: dict[Value, Hashable] = {v: ("input", str(name)) for name, v in graph.inputs.items()}
    rows = [terminal("input", str(name), repr(v.type)) for name, v in graph.inputs.items()]
    for number, node in enumerate(graph.nodes):
        reads = [keys[value] for value in node.inputs if value in keys]
        operands = [repr(v) if v in keys else f"{v!r} constant" for v in node.inputs]
        rows.append(_row(number, node, reads, operands, [repr(v.type) for v in node.outputs]))
        keys.update(dict.fromkeys(node.outputs, number))
    for name, value in graph.outputs.items():
        reads = [keys[value]] if value in keys else []
        rows.append(terminal("output", str(name), repr(value.type), reads))
    return _summary(rows)


def summarize_ops(op_list: OpList) -> GraphSummary:
    tensors = op_list.tensors
    keys: dict[int, Hashable] = {id: ("input", str(id)) for id in op_list.inputs}
    keys.update((id, op.id) for id, op in op_list.producers.items())
    rows = [terminal("input", str(id), tensors[id].type) for id in op_list.inputs]
    for op in op_list.ops:
        reads = [keys[tensor.id] for tensor in op.inputs]
        operands = [repr(tensors[tensor.id]) for tensor in op.inputs]
        rows.append(_row(op.id, op, reads, operands, [tensors[t.id].type for t in op.outputs]))
    rows += [terminal("output", str(id), tensors[id].type, [keys[id]]) for id in op_list.outputs]
    return _summary(rows)


def _row(
    number: int,
    use: Node | Operation,
    reads: Sequence[Hashable],
    operands: Sequence[str],
    results: Sequence[str],
) -> Row:
    details = (
        ("name", [use.name] if use.name else []),
        ("op", [textwrap.shorten(repr(use.op), MOST_CHARACTERS)]),
        ("operands", operands),
        ("results", results),
    )
    return Row(
        key=number,
        title=use.op.kind,
        reads=tuple(reads),
        number=str(number),
        name=use.name,
        result=", ".join(results),
        details=details,
    )


def _summary(rows: list[Row]) -> GraphSummary:
    def side(role: str) -> str:
        found = [f"{row.title}: {row.result}" for row in rows if row.role == role]
        return f"({', '.join(found)})" if len(found) <= MOST_NAMED else counted(len(found), role)

    ops = counted(sum(row.role == "step" for row in rows), "op")
    return GraphSummary(f"{ops}, {side('input')} -> {side('output')}", rows)
