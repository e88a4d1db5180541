"""Epilogue fusion: the pointwise ops after a product, applied while its result is in registers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from opweld.formula.expr import Expr
from opweld.formula.field import At, Field, stored
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise
from opweld.kernels.codegen.plan import Store
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.kernels.loopnest.kernel import store_at
from opweld.kernels.region import compose
from opweld.tensor.dims import Shape

# Given the expression for one finished sum, the stores that a kernel makes from it.
Epilogue: TypeAlias = Callable[[Expr], Sequence[Store]]


def in_registers(element: Expr, shape: Shape, at: At) -> Field:
    """A result of which the kernel holds only the element `at`."""
    here = tuple(0 if size == 1 else i for i, size in zip(at, shape, strict=True))

    def read(wanted: At) -> Expr:
        if wanted != here and any(i != 0 for i in wanted):
            raise Declined("a later op reads the result at another position")
        return element

    return Field(shape, read)


def compose_post_ops(
    value: Value, result: Field, nodes: Sequence[Node], order: Sequence[int], context: PlanContext
) -> dict[Value, Field]:
    """The formulas of `nodes`, which follow `value` in a kernel with vectors along `order[-1]`."""
    fields = {value: result.astype(value.dtype)}
    for node in nodes:
        if not isinstance(node.op, Pointwise):
            raise Declined(f"{node} is not pointwise")
        if any(output.shape != value.shape for output in node.outputs):
            raise Declined(f"{node} broadcasts the result to a larger shape")
        for operand in node.inputs:
            is_new = context.is_in_memory(operand) and operand not in fields
            if is_new and operand.rank == value.rank and order and operand.shape[order[-1]] != 1:
                fields[operand] = stored(context.contiguous_along(context.view(operand), order))
    return compose(nodes, fields, context)


def output_stores(
    outputs: Sequence[Value],
    fields: Mapping[Value, Field],
    at: At,
    order: Sequence[int],
    context: PlanContext,
) -> list[Store]:
    """Allocate the outputs, and store the element `at` of each."""
    if any(value not in fields for value in outputs):
        raise Declined("a value that the kernel does not keep is needed outside it")
    return [store_at(context.allocate(value, order), fields[value], at) for value in outputs]
