"""Build branches and loops. A front end gives each body as a function that imports it.

A body is imported as often as it takes to find types that hold for every branch or iteration. A
size that does not is given a symbol, which is bound from the real array as the program runs.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from opweld.control.blocks import Block
from opweld.control.builder import BlockBuilder
from opweld.control.sizes import one_size
from opweld.control.statements import Branch, Iterate, Raise
from opweld.errors import InvalidError, OpweldError, UnsupportedError, require
from opweld.ir.containers import Container, common_type
from opweld.ir.graph import TensorType, Value
from opweld.tensor.dims import Dim, maximum
from opweld.tensor.dtypes import s64
from opweld.tensor.size_logic import clamped

Body: TypeAlias = Callable[[BlockBuilder, list[Value]], list[Value]]

ALWAYS, NO_LIMIT = Value.of(np.array(True)), Value.of(np.array(2**63 - 1))


@dataclass(frozen=True)
class _Imported:
    builder: BlockBuilder
    inputs: list[Value]
    outputs: list[Value]

    @property
    def types(self) -> list[TensorType]:
        return [self.builder.exported(value.type) for value in self.outputs]

    def block(self, dropped: Sequence[int] = ()) -> Block:
        """Without the inputs and outputs at those positions."""
        inputs, outputs = (
            {at: value for at, value in enumerate(side) if at not in dropped}
            for side in (self.inputs, self.outputs)
        )
        return self.builder.finish(dict(inputs.items()), dict(outputs.items()))


def branch(builder: BlockBuilder, condition: Value, if_true: Body, if_false: Body) -> list[Value]:
    """The results of one of two bodies.

    What follows can be compiled for only one rank. So if the bodies differ in that, the first is
    guessed, and a run that takes the other gets a second program.
    """
    name = builder.new_name()
    if condition.constant is not None:
        return (if_true if one_size(builder, condition) else if_false)(builder, [])
    if name not in builder.state.pins:
        sides = [_side(builder, body) for body in (if_true, if_false)]
        if (types := _common_types(sides)) is not None:
            builder.state.deciding.append(condition)
            blocks = tuple(side.block() for side, _ in sides)
            return builder.emit(Branch(blocks=blocks), [condition], types)
    taken = builder.guess(name, one_size(builder, condition), likely=1)
    return (if_true if taken else if_false)(builder, [])


def fail(builder: BlockBuilder, error: OpweldError, types: Sequence[TensorType]) -> list[Value]:
    """Leave the error to a run that gets this far. A copy lacks the frames, which hold weights."""
    return builder.emit(Raise(error=copy(error)), [], types)


def _side(outer: BlockBuilder, body: Body) -> tuple[_Imported, OpweldError | None]:
    """A branch need not be valid for inputs that never take it."""
    builder = outer.nested()
    try:
        return _Imported(builder, [], body(builder, [])), None
    except (InvalidError, UnsupportedError) as error:
        builder.origin = ""
        return _Imported(builder, [], fail(builder, error, [])), error


def _common_types(sides: list[tuple[_Imported, OpweldError | None]]) -> list[TensorType] | None:
    (first, first_error), (second, second_error) = sides
    if first_error and second_error:
        raise first_error
    if first_error or second_error:
        return (second if first_error else first).types
    counts = len(first.outputs), len(second.outputs)
    require(counts[0] == counts[1], f"its branches give {counts[0]} and {counts[1]} outputs")
    types = [kind for kind in map(common_type, first.types, second.types) if kind]
    return types if len(types) == counts[0] else None


def loop(
    builder: BlockBuilder, count: Value, condition: Value, initial: Sequence[Value], body: Body
) -> list[Value]:
    """The last carried values, and then the stacked rows. `Iterate` says what the body takes.

    A carried value is at first taken to be its initial one. If the body bears that out, it stays
    so, and weights that a loop only passes on are still constants.
    """
    first = _iteration(builder, body, initial, [None] * len(initial))
    peels = any(map(_needs_peeling, initial, first.types[1:]))
    types = _carried_types(first, initial, [None] * len(initial), peels)
    rest = first
    while any(types):
        rest = _iteration(builder, body, initial, types)
        types, before = _carried_types(rest, initial, types), types
        if types == before:
            break
    bodies, start = [first, rest] if peels else [rest], 1 + len(initial)
    rows = list(map(_joined, bodies[0].types[start:], rest.types[start:]))
    require(not any(isinstance(row, Container) for row in rows), "it can stack only tensors")

    conditions = [condition, *(each.outputs[0] for each in bodies)]
    is_counted = all(value.scalar for value in conditions) and count is not NO_LIMIT
    steps = [builder.new_symbol()] if rows and not is_counted else []
    length: Dim = steps[0] if steps else maximum(one_size(builder, count), 0) if rows else 0
    changing = {at: kind for at, kind in enumerate(types) if kind}
    before_loop = [initial[at].type for at in changing]
    last = _last_types(builder, count, condition, before_loop, list(changing.values()))
    dropped = [1 + at for at in range(len(initial)) if at not in changing]
    op = Iterate(blocks=tuple(each.block(dropped) for each in bodies), rows=tuple(rows))
    operands = [count, condition, *(initial[at] for at in changing)]
    stacks = [replace(row, shape=(length, *row.shape)) for row in rows]
    results = iter(builder.emit(op, operands, last + stacks, steps))
    return [*(next(results) if at in changing else v for at, v in enumerate(initial)), *results]


def _last_types(
    builder: BlockBuilder,
    count: Value,
    condition: Value,
    before: list[TensorType],
    after: list[TensorType],
) -> list[TensorType]:
    """Of the carried values. If an iteration changes a rank, the loop is guessed to have one."""
    if condition.scalar and (count.scalar or 0) > 0:
        return after
    either = [kind for kind in map(common_type, before, after) if kind]
    if len(either) == len(after):
        return either
    name = builder.new_name()
    runs = clamped(one_size(builder, count), 0, one_size(builder, condition))
    return after if builder.guess(name, runs, likely=1) else before


def _iteration(
    outer: BlockBuilder, body: Body, initial: Sequence[Value], types: list[TensorType | None]
) -> _Imported:
    """The body for carried values of these types. None stands for the initial value itself."""
    builder = outer.nested()
    given = iter(builder.parameters([kind for kind in types if kind]))
    carried = [next(given) if kind else value for kind, value in zip(types, initial, strict=True)]
    iteration = Value(TensorType(s64, ()))
    builder.memo["nonnegative", iteration] = True
    outputs = body(builder, [iteration, *carried])
    require(len(outputs) > len(initial), f"its body must give all {len(initial)} carried values")
    inputs = (v if kind else Value(v.type) for kind, v in zip(types, carried, strict=True))
    return _Imported(builder, [iteration, *inputs], outputs)


def _carried_types(
    body: _Imported, initial: Sequence[Value], types: list[TensorType | None], peels: bool = False
) -> list[TensorType | None]:
    """Types that cover what the body gives and, unless it is peeled, what it was given."""
    carried = zip(initial, types, body.outputs[1:], body.types[1:], strict=False)
    return [
        None if not old and result is value else new if peels else _joined(old or value.type, new)
        for value, old, result, new in carried
    ]


def _needs_peeling(initial: Value, after: TensorType) -> bool:
    """The first iteration needs code of its own if a rank changes, or a 1 may be broadcast."""
    if isinstance(after, Container):
        return False
    sizes = zip(initial.shape, after.shape, strict=False)
    return initial.rank != after.rank or any(old == 1 != new for old, new in sizes)


def _joined(a: TensorType, b: TensorType) -> TensorType:
    if (both := common_type(a, b)) is None:
        raise UnsupportedError(f"a value is {a} in one iteration and {b} in another")
    return both
