"""The ops that a planner is handed, and the composition of their formulas, which fuses them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from opweld.formula.expr import Check, Expr, Load, Placeholder, Reduce, walk
from opweld.formula.field import At, Field, full, materializing, stored
from opweld.ir.graph import Node, Value
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.loopnest.kernel import store_at
from opweld.kernels.loopnest.schedule import natural_order
from opweld.kernels.loopnest.split_reductions import plan_loop_nests
from opweld.tensor.dims import Index, stride_of
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView


@dataclass(frozen=True)
class Region:
    """Ops in order, and those of their results that are needed outside."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def inputs(self) -> list[Value]:
        inside = set(self.nodes)
        read = (value for node in self.nodes for value in node.inputs)
        return list(dict.fromkeys(value for value in read if value.producer not in inside))

    def of_kind(self, *kinds: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, kinds)]


def compose(
    nodes: Iterable[Node], known: Mapping[Value, Field], context: PlanContext
) -> dict[Value, Field]:
    """The `known` fields and those of the nodes' results. Any other operand is read from memory."""
    fields = dict(known)
    for node in nodes:
        if not hasattr(node.op, "formula"):
            raise Declined(f"{node} needs a kernel of its own")
        for value in node.inputs:
            if value not in fields:
                if not context.is_in_memory(value):
                    raise Declined(f"{node} reads a value that the kernel does not keep")
                fields[value] = context.field(value)
        with materializing(partial(_materialized, context)):
            operands = (fields[value] for value in node.inputs)
            results = node.op.fields(operands, node.outputs[0].dtype)
        if any(value.dtype.is_integer for value in node.inputs[1:]):  # indices or zero points
            results = [_attributing_checks(node, result, context) for result in results]
        fields.update((v, x.astype(v.dtype)) for v, x in zip(node.outputs, results, strict=False))
    return fields


def _materialized(context: PlanContext, field: Field) -> Field:
    """The field read from a temporary, unless that would be no less work than computing it."""
    at = tuple(map(Index, field.shape))
    element = field[at]
    parts = list(walk([element]))
    if not element.indices and not any(isinstance(part, Reduce) for part in parts):
        return full(field.shape, element)
    if isinstance(element, Load) and all(stride_of(element.offset, i) is not None for i in at):
        return field
    if any(isinstance(part, Placeholder) for part in parts):  # it exists only in registers
        return field
    view = TensorView.temporary(Layout.dense(field.shape, element.dtype, natural_order(field)))
    context.define(plan_loop_nests(at, [store_at(view, field, at)], context.target))
    return stored(view)


def _attributing_checks(node: Node, field: Field, context: PlanContext) -> Field:
    """The same field. Its input checks are attributed to this node, for error messages, unless
    they come from an earlier one."""

    def element(at: At) -> Expr:
        for expr in walk([field[at]]):
            if isinstance(expr, Check):
                context.fault_origins.setdefault(expr.fault, node)
        return field[at]

    return Field(field.shape, element)
