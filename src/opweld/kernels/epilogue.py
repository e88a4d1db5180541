"""The pointwise ops that follow a heavy op, applied while its result is still in registers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from opweld.formula.expr import Expr
from opweld.formula.field import At, Field, keeping, stored
from opweld.ir.graph import Node, Value
from opweld.ir.op import Pointwise
from opweld.kernels.axes import as_load
from opweld.kernels.general import keep
from opweld.kernels.planning import Declined
from opweld.kernels.region import Steps, compose
from opweld.kernels.scope import Store
from opweld.tensor.dims import Shape


class Pending(NamedTuple):
    """A product that waits to hear what is done with its result."""

    total: Expr
    finish: Callable[[Sequence[Store]], None]


def held(total: Expr, shape: Shape, at: At) -> Field:
    """A result of which the kernel holds only the element `at`."""
    here = tuple(0 if size == 1 else i for i, size in zip(at, shape, strict=True))

    def element(wanted: At) -> Expr:
        if wanted != here and any(i != 0 for i in wanted):
            raise Declined("a later op reads the result at another position")
        return total

    return Field(shape, element)


def follow(
    value: Value, result: Field, nodes: Sequence[Node], order: Sequence[int], steps: Steps
) -> dict[Value, Field]:
    """The formulas of `nodes`, which follow `value` in a kernel with vectors along `order[-1]`."""
    fields = {value: result.astype(value.dtype)}
    for node in nodes:
        if not isinstance(node.op, Pointwise):
            raise Declined(f"{node} is not pointwise")
        if any(output.shape != value.shape for output in node.outputs):
            raise Declined(f"{node} broadcasts the result to a larger shape")
        for operand in node.inputs:
            outside = operand.constant is not None or operand in steps.places
            if outside and operand not in fields and operand.rank == value.rank and order:
                if operand.shape[order[-1]] != 1:
                    fields[operand] = stored(steps.contiguous_along(steps.place(operand), order))
    with keeping(partial(keep, steps)):
        return compose(nodes, fields, steps)


def stores_of(
    outputs: Sequence[Value], fields: dict[Value, Field], at: At, order: Sequence[int], steps: Steps
) -> list[Store]:
    if any(value not in fields for value in outputs):
        raise Declined("a value that the kernel does not keep is needed outside it")
    return [Store(as_load(stored(steps.allot(v, order))[at]), fields[v][at]) for v in outputs]
