"""A program of several segments: a block whose graphs have each been compiled."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opweld.compiler.array_spec import check_apart, check_output, check_output_names
from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.program import Program, no_state
from opweld.control.blocks import Block, Environment, HostOp
from opweld.control.statements import BindShapes
from opweld.errors import require
from opweld.ir.graph import Key
from opweld.ir.signature import ShapeError, Signature, shape_of
from opweld.runtime.executable import Step
from opweld.support.cached import cached_property
from opweld.support.imports import importing
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.state import State


class RandomStream:
    """Gives each run of a model a key of its own. With a seed, the series of keys is repeatable."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed, self._runs = seed, itertools.count()

    def __call__(self) -> tuple[int, int]:
        """Without a seed, one is drawn for each run, so forked workers differ. It is negative."""
        seed = ~(int.from_bytes(os.urandom(8)) >> 1) if self._seed is None else self._seed
        return seed, next(self._runs)


@dataclass(frozen=True, kw_only=True, eq=False)
class RunProgram(HostOp):
    program: CompiledProgram

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        return self.program.run_at(environment.sizes, operands)


class BlockProgram(Program):
    """Runs a block: by its programs if it has been compiled, and else by the NumPy reference."""

    def __init__(self, block: Block) -> None:
        inputs, outputs = (
            {key: value.type for key, value in side.items()}
            for side in (block.inputs, block.outputs)
        )
        super().__init__(inputs, outputs)
        self.block, self._signature = block, Signature.of(inputs)
        ops = (statement.op for statement in block.walk())
        self.segments = [op.program for op in ops if isinstance(op, RunProgram)]

    @cached_property
    def _whole(self) -> Signature:
        """With every segment's assumptions, so that an error can name the caller's inputs."""
        rules = [rule for part in self.segments for rule in part.interface.signature.assumptions]
        return Signature.of(self.inputs, rules)

    @cached_property
    def _explanation(self) -> Explanation:
        with importing():
            from opweld.compiler.report.explanation import joined
        parts = [
            s.op.program.explanation if isinstance(s.op, RunProgram) else (s.op.kind, s.origin)
            for s in self.block.walk()
            if not isinstance(s.op, BindShapes)
        ]
        return joined(parts, self.inputs, self.outputs)

    @property
    def explanation(self) -> Explanation:
        return self._explanation

    @property
    def steps(self) -> Sequence[Step]:
        return [step for segment in self.segments for step in segment.steps]

    def run(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None = None,
        state: State | None = None,
        random_stream: tuple[int, int] = (0, 0),
    ) -> dict[Any, Any]:
        if state is not None:
            raise no_state()
        arrays = self._signature.arrays(inputs)
        sizes = self._signature.symbols(map(shape_of, arrays))
        environment = Environment(sizes=sizes, random_stream=random_stream)
        try:
            results = self.block.run(environment, list(map(_read_only, arrays)))
        except ShapeError as error:
            if error.rule is None:
                raise
            raise self._whole.refusal(error.rule, {**sizes, **error.sizes}) from None
        given = set[int]()
        found = {key: _owned(x, given) for key, x in zip(self.outputs, results, strict=True)}
        return copied_into(out, found) if out else found


Runnable: TypeAlias = CompiledProgram | BlockProgram


def _read_only(given: Any) -> Any:
    """Marks what is not the program's to give away. Constants are marked so too."""
    if given is None or isinstance(given, tuple):
        return given and tuple(map(_read_only, given))
    view = given.view()
    view.flags.writeable = False
    return view


def _owned(result: Any, given: set[int]) -> Any:
    """A result that shares its memory with no input, constant or other result."""
    if result is None or isinstance(result, tuple):
        return None if result is None else [_owned(item, given) for item in result]
    if isinstance(result, list):  # of maps
        result = list(map(dict, result)) if id(result) in given else result
    elif id(result) in given or not result.flags.writeable:
        return result.copy()
    given.add(id(result))
    return result


def copied_into(out: Mapping[Key, Array], results: dict[Key, Any]) -> dict[Key, Any]:
    check_output_names(out, results)
    for key, array in out.items():
        require(isinstance(results[key], np.ndarray), f"out cannot take {key!r}: it is no tensor")
        check_output(key, array, results[key])
    check_apart(out)
    for key, array in out.items():
        array[...] = results[key]
    return results | dict(out)
