"""Run a model at every valid input, even where one program cannot.

One program serves almost every model. It holds only under its assumptions, though, and some models
cannot be imported until a rank or an axis is known. Such a run gets a program of its own, and the
most recently used of those are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, TypeAlias

from opweld.compiler.array_spec import check_output_names
from opweld.compiler.block_program import BlockProgram, RandomStream, Runnable
from opweld.compiler.program import Program, no_state
from opweld.compiler.program_cache import ProgramCache
from opweld.compiler.specialization import (
    Specialization,
    Template,
    Underspecified,
    check_declared,
    is_dynamic,
    most_general,
    ranked,
)
from opweld.errors import InvalidError, OpweldError, UnsupportedError
from opweld.ir.containers import Container
from opweld.ir.graph import Key
from opweld.ir.nearest_sizes import symbols_of
from opweld.ir.signature import ShapeError, Signature, where_it_fails
from opweld.runtime.executable import Step
from opweld.support.imports import importing
from opweld.support.locks import new_lock
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.state import State

Variant: TypeAlias = tuple[Specialization, Runnable | Underspecified]

KEPT_PROGRAMS = 8
KEPT_BYTES = 1 << 30  # for all cached programs but the latest


class Specializing(Program):
    """A program that compiles others on demand.

    `general` has symbolic sizes and is tried first. It is None if the model needs a run's inputs.
    """

    def __init__(
        self,
        template: Template,
        constants: Collection[Key],
        variants: Sequence[Variant],
        make: Callable[[Specialization], Runnable | Underspecified],
        seed: int | None = None,
    ) -> None:
        """The first of the `variants` was told nothing."""
        inputs, self._defaults = (
            {key: kind for key, kind in side.items() if key not in constants}
            for side in (template.inputs, template.defaults)
        )
        self._declared, self._optional = inputs, {*self._defaults, *template.unused}
        self._make, self._signature, self._random = make, Signature.of(inputs), RandomStream(seed)
        self._compiling: dict[Hashable, Any] = {}  # a lock for each program that is on its way
        self._latest: Runnable | None = None  # to be made
        self._is_frozen = False

        self._first = self._last_used = first = variants[0][1]
        self.general = None if isinstance(first, Underspecified) else first
        if not isinstance(first, Underspecified):
            super().__init__(first.inputs, first.outputs)
        elif first.inputs or is_dynamic(inputs):
            super().__init__(inputs, template.outputs)
        else:
            raise UnsupportedError(str(first))  # no run could tell any more
        self._programs = ProgramCache[Variant](
            KEPT_PROGRAMS, nbytes=self._freed_bytes, most_idle_bytes=KEPT_BYTES
        )
        for variant in variants[1:]:
            self._programs.put(variant[0].key, variant)

    @property
    def variants(self) -> list[Variant]:
        return [(Specialization(), self._first), *self._programs.values()]

    @property
    def explanation(self) -> Explanation:
        """That of the last program used."""
        with importing():
            from opweld.compiler.report.explanation import Explanation
        if isinstance(last := self._last_used, Underspecified):
            return Explanation(f"nothing is compiled until the first run, since {last}", ())
        return last.explanation

    @property
    def steps(self) -> Sequence[Step]:
        return () if isinstance(last := self._last_used, Underspecified) else last.steps

    def freeze(self) -> None:
        self._is_frozen = True

    def run(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None = None,
        state: State | None = None,
    ) -> dict[Any, Array]:
        if state is not None:
            raise no_state()
        if self._optional and isinstance(inputs, Mapping) and self._optional & inputs.keys():
            inputs = {
                k: x for k, x in inputs.items() if k in self._defaults or k not in self._optional
            }
            if self._defaults.keys() & inputs.keys():
                return self._run_specialized(inputs, out, self._random(), None)
        if isinstance(first := self._first, Underspecified):
            return self._run_specialized(inputs, out, self._random(), first)
        self._last_used = first
        stream = self._random() if isinstance(first, BlockProgram) else None
        try:
            return _run(first, inputs, out, stream)
        except (ShapeError, Underspecified) as error:
            failure = copy(error)  # without its frames, which hold the run's arrays
        return self._run_specialized(inputs, out, stream or self._random(), failure)

    def _run_specialized(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None,
        stream: tuple[int, int],
        failure: OpweldError | None,
    ) -> dict[Any, Array]:
        """With no `failure`, the run replaces some default."""
        replaced = {
            key: kind for key, kind in self._defaults.items() if not failure and key in inputs
        }
        declared = self._declared | replaced
        signature = Signature.of(declared) if replaced else self._signature
        given = dict(zip(declared, signature.arrays(inputs), strict=True))
        arrays = {key: x for key, x in given.items() if not isinstance(declared[key], Container)}
        for key, array in arrays.items():
            check_declared(key, array, declared[key])
        if out:
            check_output_names(out, self.outputs)
        known = Specialization(
            shapes={key: ranked(key, kind, arrays[key]) for key, kind in replaced.items()},
            reason=f"it replaces the initializers {list(replaced)}" if replaced else "",
        )

        def attempt(known: Specialization) -> dict[Any, Array]:
            try:
                self._last_used = program = self._program(known, failure)
            except InvalidError as error:
                advice = failure.advice if isinstance(failure, ShapeError) else ""
                raise InvalidError(f"{_lead(arrays, failure)}{error}{advice}") from None
            try:
                return _run(program, {key: given[key] for key in program.inputs}, out, stream)
            except ShapeError:
                raise
            except InvalidError as error:  # the data may be at fault, so no shape is suggested
                raise InvalidError(f"{_lead(arrays, failure)}{error}") from None

        return most_general(attempt, arrays, declared, failure, known)

    def _program(self, known: Specialization, failure: OpweldError | None) -> Runnable:
        """Only callers that need the very program that is being compiled wait for it."""
        if (variant := self._programs.get(key := known.key)) is None:
            if self._is_frozen:
                frozen = "this run needs another program, but `freeze` has forbidden compiling"
                why = known.reason + (failure.advice if isinstance(failure, ShapeError) else "")
                raise UnsupportedError(f"{frozen}; run such inputs before it: {why}")
            try:
                with self._compiling.setdefault(key, new_lock()):
                    variant = self._programs.get(key) or self._programs.put(key, self._made(known))
            finally:
                self._compiling.pop(key, None)
        if isinstance(found := variant[1], Underspecified):
            raise copy(found)
        return found

    def _made(self, known: Specialization) -> Variant:
        if isinstance(program := self._make(known), Runnable):
            self._latest = program
        return known, program

    def _freed_bytes(self, variant: Variant) -> int:
        """What evicting this entry would free. A frozen program could not make it again."""
        if isinstance(cached := variant[1], Underspecified) or self._is_frozen:
            return 0
        staying = self.general or self._latest
        shared = {at for part in staying.segments for at in part.weights} if staying else set()
        held = {at: x.nbytes for part in cached.segments for at, x in part.weights.items()}
        workspaces = sum(part.executor.workspace_bytes for part in cached.segments)
        return workspaces + sum(nbytes for at, nbytes in held.items() if at not in shared)


def _lead(arrays: Mapping[Key, Array], failure: OpweldError | None) -> str:
    """The start of a further program's error. `failure` is that of the first program."""
    shapes: dict[Key, Shape] = {key: array.shape for key, array in arrays.items()}
    if isinstance(failure, ShapeError):
        if not (failure.rule and failure.signature):
            return f"{failure}; "
        shapes = failure.signature.shapes(symbols_of(failure.rule), failure.sizes) or shapes
    return where_it_fails(shapes)


def _run(
    program: Runnable,
    inputs: Mapping[Any, object],
    out: Mapping[Any, Array] | None,
    stream: tuple[int, int] | None,
) -> dict[Any, Array]:
    if stream and isinstance(program, BlockProgram):
        return program.run(inputs, out, random_stream=stream)
    return program.run(inputs, out)
