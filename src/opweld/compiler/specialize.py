"""Run a model at every valid input, even where one program cannot.

One program serves almost every model. It holds only under its assumptions, though, and some models
cannot be imported until a rank or an axis is known. Such a run gets a program of its own, and the
most recently used of those are kept.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from opweld.compiler.block_program import BlockProgram, RandomStream, compile_block
from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.program import Pickler, Program
from opweld.compiler.program_cache import ProgramCache
from opweld.compiler.report.explanation import Explanation
from opweld.control.blocks import Block
from opweld.errors import InvalidError, OpweldError, UnsupportedError, require
from opweld.ir.containers import Container
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature, as_array, check_names
from opweld.runtime.executable import Step
from opweld.support.locks import new_lock
from opweld.support.log import log
from opweld.tensor.dims import Computed, Dim, Shape, Symbol, atoms_of, resolve
from opweld.tensor.dtypes import Array
from opweld.tensor.owners import frozen
from opweld.tensor.shapes import show

T = TypeVar("T")
Runnable: TypeAlias = CompiledProgram | BlockProgram

KEPT_PROGRAMS = 8
KEPT_BYTES = 1 << 30  # for all cached programs but the latest
MOST_DECIDING_ELEMENTS = 64  # axes and ranks are shorter; anything longer is data


class Underspecified(UnsupportedError):
    """There is no graph until the contents of `inputs` are known or, with none, all shapes."""

    def __init__(self, message: str, inputs: tuple[Key, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


class Template(Protocol):
    """A model that can be imported again."""

    inputs: dict[Key, TensorType]

    @property
    def outputs(self) -> dict[Key, TensorType]: ...

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> IRGraph | Block: ...

    def release(self) -> None: ...


def frozen_constants(template: Template, constants: Mapping[Key, object]) -> dict[Key, Array]:
    """Copies, since a program may be compiled from them at any later time."""
    require(isinstance(constants, Mapping), "constants must be a dict from input names to arrays")
    check_names(constants, template.inputs, "input")
    for key in constants:
        kind = template.inputs[key]
        require(not isinstance(kind, Container), f"{key!r} is a {kind}; a constant is a tensor")
    bound = {k: frozen(as_array(k, v, template.inputs[k].dtype)) for k, v in constants.items()}
    for key, array in bound.items():
        _check_declared(key, array, template.inputs[key])
    return bound


@dataclass(frozen=True)
class Specialization:
    """What an import is told about one run: the `shapes` and `values` of some inputs, and `pins`,
    the numbers that some computed sizes are."""

    shapes: dict[Key, Shape] = field(default_factory=dict)
    values: dict[Key, Array] = field(default_factory=dict)
    pins: dict[str, int] = field(default_factory=dict)
    reason: str = ""  # why less would not do

    @property
    def key(self) -> Hashable:
        contents = [(key, array.shape, array.tobytes()) for key, array in self.values.items()]
        return tuple(self.shapes.values()), tuple(sorted(self.pins.items())), *contents

    def after(
        self, failure: OpweldError, arrays: Mapping[Key, Array], declared: Mapping[Key, TensorType]
    ) -> Specialization:
        """As little more as may overcome the failure. `arrays` are the run's tensors."""
        more = replace(self, reason=str(failure))
        shapes: dict[Key, Shape] = {key: array.shape for key, array in arrays.items()}
        if isinstance(failure, Underspecified) and set(failure.inputs) - self.values.keys():
            return replace(more, values=self.values | _contents(failure.inputs, arrays))
        if isinstance(failure, ShapeError) and not failure.rule and not self.shapes:
            if renamed := _renamed_apart(declared, arrays):
                return replace(more, shapes=renamed)
        if isinstance(failure, ShapeError) and (rule := failure.rule):
            symbols = [a for a in atoms_of(rule.left - rule.right) if isinstance(a, Symbol)]
            pins = {s.name: failure.sizes[s] for s in symbols if isinstance(s, Computed)}
            if rule.pin:
                pins = {
                    rule.pin: resolve(rule.left, failure.sizes.__getitem__) if rule.exact else 0
                }
            elif len(pins) < len(symbols):
                more = replace(more, shapes=shapes)
            if pins.keys() & self.pins.keys():
                changes = "that needs a program of its own, but it changes within one run"
                raise UnsupportedError(f"{failure}; {changes}")
            if pins:
                return replace(more, pins=self.pins | pins)
        if shapes != self.shapes:
            return replace(more, shapes=shapes)
        raise (InvalidError if isinstance(failure, ShapeError) else UnsupportedError)(str(failure))


def _renamed_apart(
    declared: Mapping[Key, TensorType], arrays: Mapping[Key, Array]
) -> dict[Key, Shape] | None:
    """Files often give one name to sizes that differ. Those get a name each, if there are any."""
    met = defaultdict[Dim, dict[int, int]](dict)

    def renamed(dim: Dim, size: int) -> Dim:
        number = met[dim].setdefault(size, len(met[dim]))
        return Symbol(f"{dim}#{number + 1}") if number else dim

    shapes = {k: tuple(map(renamed, declared[k].shape, x.shape)) for k, x in arrays.items()}
    return shapes if any(len(sizes) > 1 for sizes in met.values()) else None


def _contents(keys: Sequence[Key], arrays: Mapping[Key, Array]) -> dict[Key, Array]:
    for key in keys:
        if arrays[key].size > MOST_DECIDING_ELEMENTS:
            raise UnsupportedError(f"a rank or an axis depends on the data in {key!r}")
    return {key: arrays[key].copy() for key in keys}


def most_general(
    attempt: Callable[[Specialization], T],
    arrays: Mapping[Key, Array],
    declared: Mapping[Key, TensorType],
    failure: OpweldError | None = None,
) -> T:
    """Tell `attempt` more about a run until it succeeds. With nothing, it met that `failure`."""
    known = Specialization()
    while True:
        if failure:
            known = known.after(failure, arrays, declared)
        try:
            return attempt(known)
        except (Underspecified, ShapeError) as error:
            failure = copy(error)


def compile_template(
    template: Template,
    constants: dict[Key, Array],
    build: Callable[[IRGraph], CompiledProgram],
    pickler: Pickler | None = None,
    seed: int | None = None,
) -> Program:
    """One graph whose sizes are all fixed needs only its general program."""
    program = Specializing(template, constants, build, pickler, seed)
    if isinstance(program.general, CompiledProgram) and not program.has_free_sizes:
        return picklable(program.general, pickler)
    return program


def picklable(program: CompiledProgram, pickler: Pickler | None) -> CompiledProgram:
    """A program with the same code and weights, which pickles by `pickler`."""
    return CompiledProgram(
        program.interface, program.executor, program.explanation, pickler=pickler
    )


class Specializing(Program):
    """A program that compiles others on demand.

    `general` has symbolic sizes and is tried first. It is None if the model needs a run's inputs.
    """

    def __init__(
        self,
        template: Template,
        constants: dict[Key, Array],
        build: Callable[[IRGraph], CompiledProgram],
        pickler: Pickler | None = None,
        seed: int | None = None,
    ) -> None:
        self._template, self._constants, self._build = template, constants, build
        self._declared = {key: t for key, t in template.inputs.items() if key not in constants}
        self.has_free_sizes = _is_dynamic(self._declared)
        self._signature, self._random = Signature.of(self._declared), RandomStream(seed)
        self._importing = new_lock()  # a template is imported by one thread at a time
        self._compiling: dict[Hashable, Any] = {}  # a lock for each program that is on its way
        self._latest: Runnable | None = None  # to be compiled
        self._is_frozen = False

        self._first = self._last_used = first = self._compiled(Specialization())
        self.general = None if isinstance(first, Underspecified) else first
        if not isinstance(first, Underspecified):
            super().__init__(first.inputs, first.outputs, pickler)
        elif first.inputs or self.has_free_sizes:
            super().__init__(self._declared, template.outputs, pickler)
        else:
            raise UnsupportedError(str(first))  # no run could tell any more
        self._programs = ProgramCache[Runnable | Underspecified](
            KEPT_PROGRAMS, nbytes=self._freed_bytes, most_idle_bytes=KEPT_BYTES
        )

    @property
    def explanation(self) -> Explanation:
        """That of the last program used."""
        if isinstance(last := self._last_used, Underspecified):
            return Explanation(f"nothing is compiled until the first run, since {last}", ())
        return last.explanation

    @property
    def steps(self) -> Sequence[Step]:
        return () if isinstance(last := self._last_used, Underspecified) else last.steps

    def freeze(self) -> None:
        self._is_frozen = True

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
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
        failure: OpweldError,
    ) -> dict[Any, Array]:
        given = dict(zip(self._declared, self._signature.arrays(inputs), strict=True))
        arrays = {k: x for k, x in given.items() if not isinstance(self._declared[k], Container)}
        for key, array in arrays.items():
            _check_declared(key, array, self._declared[key])

        def attempt(known: Specialization) -> dict[Any, Array]:
            self._last_used = program = self._program(known)
            return _run(program, {key: given[key] for key in program.inputs}, out, stream)

        try:
            return most_general(attempt, arrays, self._declared, failure)
        except InvalidError as error:
            shapes = ", ".join(f"{key!r} {show(array.shape)}" for key, array in arrays.items())
            lead = f"{failure}; " if isinstance(failure, ShapeError) else f"for inputs {shapes}: "
            raise InvalidError(f"{lead}{error}") from None

    def _program(self, known: Specialization) -> Runnable:
        """Only callers that need the very program that is being compiled wait for it."""
        if (found := self._programs.get(key := known.key)) is None:
            if self._is_frozen:
                frozen = "this run needs another program, but `freeze` has forbidden compiling"
                raise UnsupportedError(f"{frozen}; run such inputs before it: {known.reason}")
            try:
                with self._compiling.setdefault(key, new_lock()):
                    found = self._programs.get(key) or self._programs.put(
                        key, self._compiled(known)
                    )
            finally:
                self._compiling.pop(key, None)
        if isinstance(found, Underspecified):
            raise copy(found)
        return found

    def _compiled(self, known: Specialization) -> Runnable | Underspecified:
        try:
            with self._importing:
                code = self._template.graph(
                    known.shapes, self._constants | known.values, known.pins
                )
            if known.reason:
                log.warning("compiling a program for this run, since %s", known.reason)
            self._latest = program = self._built(code)
            return program
        except Underspecified as lack:
            return copy(lack)  # without its frames, which hold weights
        finally:
            with self._importing:
                self._template.release()

    def _built(self, code: IRGraph | Block) -> Runnable:
        try:
            if isinstance(code, Block):
                return BlockProgram(compile_block(code, self._build))
            return self._build(code)
        except UnsupportedError as error:  # a kernel may need a size that is symbolic here
            deciding = code.deciding if isinstance(code, Block) else ()
            if deciding or _is_dynamic({key: value.type for key, value in code.inputs.items()}):
                raise Underspecified(str(error), deciding) from None
            raise

    def _freed_bytes(self, cached: Runnable | Underspecified) -> int:
        """What evicting this entry would free. A frozen program could not make it again."""
        if isinstance(cached, Underspecified) or self._is_frozen:
            return 0
        staying = self.general or self._latest
        shared = staying.constants.keys() & cached.constants.keys() if staying else ()
        return cached.nbytes - sum(cached.constants[key] for key in shared)


def _run(
    program: Runnable,
    inputs: Mapping[Any, object],
    out: Mapping[Any, Array] | None,
    stream: tuple[int, int] | None,
) -> dict[Any, Array]:
    if stream and isinstance(program, BlockProgram):
        return program.run(inputs, out, stream)
    return program.run(inputs, out)


def _is_dynamic(types: Mapping[Key, TensorType]) -> bool:
    return not all(isinstance(size, int) for tensor in types.values() for size in tensor.shape)


def _check_declared(key: Key, array: Array, declared: TensorType) -> None:
    pairs = zip(declared.shape, array.shape, strict=False)
    fits = array.ndim == declared.rank and all(n == m or not isinstance(n, int) for n, m in pairs)
    shapes = f"has shape {show(array.shape)}, but the model takes {show(declared.shape)}"
    require(fits, f"input {key!r} {shapes}")
