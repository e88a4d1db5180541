"""A block: statements that run in order, around and between graphs.

A graph needs all its sizes before it starts, and runs every node. Whatever does not fit that is a
statement: reading a size from a tensor, choosing a branch, repeating a body, keeping a sequence.
Statements do no arithmetic. They decide which graph runs next, on which arrays and at which sizes.

    segment       mask = x > 0;  count = sum(mask)
    read sizes    n = count
    segment       y = gather(x, positions(mask, n))            its memory is sized from n
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opweld.errors import OpweldError
from opweld.ir.graph import Key, Value
from opweld.tensor.dims import Atom
from opweld.tensor.shapes import Assumption


@dataclass(kw_only=True)
class Environment:
    """What one run knows. A nested block sees the values and sizes of those around it."""

    sizes: dict[Atom, int]
    random_stream: tuple[int, int]  # the seed, and the number of this run
    draws: int = 0
    values: dict[Value, Any] = field(default_factory=dict)

    def read(self, values: Sequence[Value]) -> list[Any]:
        known = self.values
        return [known[value] if value.constant is None else value.constant for value in values]


@dataclass(frozen=True, kw_only=True, eq=False)
class HostOp:
    """What a statement does. It runs in Python, on the caller's thread."""

    blocks: tuple[Block, ...] = ()

    @property
    def kind(self) -> str:
        return type(self).__name__

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class Statement:
    op: HostOp
    operands: tuple[Value, ...] = ()
    results: tuple[Value, ...] = ()  # they have no producer
    origin: str = ""
    assumptions: tuple[Assumption, ...] = ()  # made since the statement before
    last_uses: tuple[Value, ...] = ()  # these are freed after it


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    """As it is built, operands and outputs may be any values of a graph. `segments.cut` makes the
    nodes behind them into statements too, and then the block can run."""

    inputs: dict[Key, Value]
    statements: tuple[Statement, ...]
    outputs: dict[Key, Value]
    assumptions: tuple[Assumption, ...] = ()  # made since the last statement
    first_serial: int = 0  # nodes that are older belong to a block around it
    deciding: tuple[Key, ...] = ()  # small inputs that, if known, would fix a size or a branch

    def run(self, environment: Environment, arguments: Sequence[Any]) -> list[Any]:
        values = environment.values
        values.update(zip(self.inputs.values(), arguments))  # noqa: B905 - strict is slow
        for statement in self.statements:
            try:
                results = statement.op.run(environment, environment.read(statement.operands))
            except OpweldError as error:
                if statement.origin:
                    error.args = (f"{statement.origin}: {error}",)
                raise
            values.update(zip(statement.results, results))  # noqa: B905
            for value in statement.last_uses:
                del values[value]
        return environment.read(tuple(self.outputs.values()))

    def walk(self) -> Iterator[Statement]:
        """Every statement, each before those that are nested in it."""
        for statement in self.statements:
            yield statement
            for block in statement.op.blocks:
                yield from block.walk()

    def mapped(self, change: Callable[[HostOp], HostOp]) -> Block:
        """The block with `change` applied to the op of every statement that holds no block."""

        def changed(op: HostOp) -> HostOp:
            if op.blocks:
                return replace(op, blocks=tuple(block.mapped(change) for block in op.blocks))
            return change(op)

        return replace(
            self, statements=tuple(replace(s, op=changed(s.op)) for s in self.statements)
        )
