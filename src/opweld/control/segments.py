"""Cut the nodes behind a block's statements into segments: graphs that run between them.

Before: statements whose operands are any values.
After:  every operand is a constant or the result of a statement, and segments are statements too.

A node runs as late as it can, just before the first statement that needs it. So a size that is read
from a side branch does not cut the main one. Views, and nodes that read only constants and sizes,
are repeated in each segment that needs them: they cost little, and weights can then be packed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opweld.analysis.constants import is_constant
from opweld.control.blocks import Block, Environment, HostOp, Statement
from opweld.control.statements import Raise
from opweld.ir.graph import IRGraph, Key, Value
from opweld.ir.interpreter import run_reference
from opweld.ir.op import View
from opweld.tensor.shapes import Assumption


@dataclass(frozen=True, kw_only=True, eq=False)
class Compute(HostOp):
    """A segment. The NumPy reference runs it, until the compiler puts a program in its place."""

    graph: IRGraph

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        feed = dict(zip(self.graph.inputs, operands, strict=True))
        return list(run_reference(self.graph, feed, environment.sizes).values())


def cut(block: Block) -> Block:
    cutter = _Cutter({value: key for key, value in block.inputs.items()})
    cutter.assign(block)
    return cutter.rebuilt(block)


@dataclass(eq=False)
class _Draft:
    """A segment, to which later statements may still add outputs."""

    first_serial: int  # of its block
    visited: set[Value] = field(default_factory=set)
    inputs: dict[Value, None] = field(default_factory=dict)
    outputs: dict[Value, Value] = field(default_factory=dict)  # each with what statements call it


class _Cutter:
    def __init__(self, names: dict[Value, Key]) -> None:
        self._names = names
        self._before: dict[Statement | Block, _Draft] = {}  # for a block, before its end
        self._homes: dict[Value, _Draft] = {}
        self._open: list[_Draft] = []  # the next segment of each block around the current one
        self._constants: dict[Value, Value] = {}

    # ---- Which segment computes what ----

    def assign(self, block: Block) -> None:
        for user in _users(block):
            self._open.append(draft := _Draft(block.first_serial))
            self._before[user] = draft
            for value in _read_by(user):
                if value.producer:
                    home = draft if _is_repeated(value) else self._home(value)
                    self._compute(value, home)
                    home.outputs.setdefault(value, Value(value.type, value.name))
            for inner in user.op.blocks if isinstance(user, Statement) else ():
                self.assign(inner)
            self._open.pop()

    def _home(self, value: Value) -> _Draft:
        """A node belongs to the block that it was made in, even if a nested one needs it first."""
        if value not in self._homes:
            assert value.producer
            serial = value.producer.serial
            owners = (draft for draft in reversed(self._open) if draft.first_serial < serial)
            self._homes.update(dict.fromkeys(value.producer.outputs, next(owners, self._open[0])))
        return self._homes[value]

    def _compute(self, result: Value, where: _Draft) -> None:
        pending = [(result, where)]
        while pending:
            value, draft = pending.pop()
            if value in draft.visited or value.constant is not None:
                continue
            draft.visited.add(value)
            if not value.producer:
                draft.inputs[value] = None
            elif _is_repeated(value) or (home := self._home(value)) is draft:
                pending += [(operand, draft) for operand in value.producer.inputs]
            else:
                draft.inputs[value] = None
                home.outputs.setdefault(value, Value(value.type, value.name))
                pending.append((value, home))

    # ---- The block that runs ----

    def rebuilt(self, block: Block) -> Block:
        statements: list[Statement] = []
        unchecked: list[Assumption] = []
        for user in _users(block):
            draft = self._before[user]
            unchecked += user.assumptions
            relies = isinstance(user, Block) or bool(user.op.blocks) or isinstance(user.op, Raise)
            if draft.outputs or (unchecked and relies):
                statements.append(self._segment(draft, unchecked))
                unchecked = []
            operands = tuple(self._operand(value, draft) for value in _read_by(user))
            if isinstance(user, Statement):
                op = replace(user.op, blocks=tuple(map(self.rebuilt, user.op.blocks)))
                statements.append(replace(user, op=op, operands=operands, assumptions=()))
        outputs = dict(zip(block.outputs, operands, strict=True))
        freeing = _with_last_uses(statements, operands)
        return replace(block, statements=freeing, outputs=outputs, assumptions=())

    def _operand(self, value: Value, draft: _Draft) -> Value:
        """What statements call the value. It has no producer, which would keep weights alive."""
        if value.constant is not None:
            array = value.constant.view()
            array.flags.writeable = False
            return self._constants.setdefault(value, Value(value.type, constant=array))
        if not value.producer:
            return value
        return (draft if _is_repeated(value) else self._homes[value]).outputs[value]

    def _segment(self, draft: _Draft, assumptions: list[Assumption]) -> Statement:
        inputs, outputs = self._keyed(draft.inputs), self._keyed(draft.outputs)
        placeholders = {x: Value(x.type, str(self._names.get(x, ""))) for x in inputs.values()}
        graph = IRGraph(inputs, outputs, assumptions=assumptions)
        return Statement(
            op=Compute(graph=graph.rebuilt(lambda node, new: None, placeholders)),
            operands=tuple(self._operand(value, draft) for value in draft.inputs),
            results=tuple(draft.outputs.values()),
        )

    def _keyed(self, values: Iterable[Value]) -> dict[Key, Value]:
        """By the model's names, for error messages."""
        keyed: dict[Key, Value] = {}
        for value in values:
            name = self._names.get(value) or (value.producer and value.producer.name) or "value"
            keyed[f"{name} ({len(keyed)})" if name in keyed else name] = value
        return keyed


def _users(block: Block) -> list[Statement | Block]:
    """What reads values: each statement, and at its end the block."""
    return [*block.statements, block]


def _read_by(user: Statement | Block) -> Sequence[Value]:
    return user.operands if isinstance(user, Statement) else list(user.outputs.values())


def _is_repeated(value: Value) -> bool:
    return value.producer is not None and (
        isinstance(value.producer.op, View) or is_constant(value)
    )


def _with_last_uses(statements: list[Statement], outputs: Sequence[Value]) -> tuple[Statement, ...]:
    own = {value for statement in statements for value in statement.results} - set(outputs)
    freeing = []
    for statement in reversed(statements):
        last = own.intersection([*statement.results, *_all_read_by(statement)])
        own -= last
        freeing.append(replace(statement, last_uses=tuple(last)))
    return tuple(reversed(freeing))


def _all_read_by(statement: Statement) -> Iterable[Value]:
    yield from statement.operands
    for block in statement.op.blocks:
        yield from block.outputs.values()
        for inner in block.statements:
            yield from _all_read_by(inner)
