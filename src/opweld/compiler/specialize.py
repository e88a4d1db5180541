"""Run a model at every valid input, even where one program cannot.

One program with symbolic sizes serves almost every model. It holds only under its assumptions,
though, and some models cannot be imported until a shape, or the contents of a small input, is
known. Such a run gets a program of its own, and the most recently used of those are kept.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.program import Pickler, Program
from opweld.compiler.program_cache import ProgramCache
from opweld.compiler.report.explanation import Explanation
from opweld.errors import InvalidError, UnsupportedError, require
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature, as_array, check_names
from opweld.support.locks import new_lock
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array
from opweld.tensor.owners import frozen
from opweld.tensor.shapes import show

T = TypeVar("T")

KEPT_PROGRAMS = 8
KEPT_BYTES = 1 << 30  # for all cached programs but the latest; each has its own packed weights
MOST_DECIDING_ELEMENTS = 64  # shapes, axes and pads are shorter; anything longer is data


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

    def graph(self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array]) -> IRGraph: ...

    def release(self) -> None: ...


def frozen_constants(template: Template, constants: Mapping[Key, object]) -> dict[Key, Array]:
    """Copies, since a program may be compiled from them at any later time."""
    require(isinstance(constants, Mapping), "constants must be a dict from input names to arrays")
    check_names(constants, template.inputs, "input")
    bound = {k: frozen(as_array(k, v, template.inputs[k].dtype)) for k, v in constants.items()}
    for key, array in bound.items():
        _check_declared(key, array, template.inputs[key])
    return bound


def most_general(
    attempt: Callable[[dict[Key, Shape], dict[Key, Array]], T | Underspecified],
    arrays: Mapping[Key, Array],
    *,
    has_free_sizes: bool,
    deciding: Iterable[Key] = (),
) -> T:
    """Tell `attempt` more about these inputs until it succeeds, so that sizes stay symbolic.

    It is given shapes and contents for some inputs: at first only the contents of `deciding`, then
    those of any input that it asks for, and as a last resort the shapes of all.
    """
    shapes: dict[Key, Shape] = {}
    values = {key: arrays[key] for key in deciding}
    while isinstance(found := attempt(shapes, values), Underspecified):
        if set(found.inputs) - values.keys():
            values = values | {key: arrays[key] for key in found.inputs}
        elif has_free_sizes and not shapes:
            shapes = {key: array.shape for key, array in arrays.items()}
        else:
            raise UnsupportedError(str(found))
    return found


def compile_template(
    template: Template,
    constants: dict[Key, Array],
    build: Callable[[IRGraph], CompiledProgram],
    pickler: Pickler | None = None,
) -> Program:
    """A model whose sizes are all fixed needs only its general program."""
    program = Specializing(template, constants, build, pickler)
    if program.general and not program.has_free_sizes:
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
    ) -> None:
        self._template, self._constants, self._build = template, constants, build
        self._declared = {key: t for key, t in template.inputs.items() if key not in constants}
        self.has_free_sizes = _is_dynamic(self._declared)
        self._signature = Signature.of(self._declared)
        self._deciding: tuple[Key, ...] = ()  # the inputs whose contents decide a shape or a branch
        self._lock = new_lock()  # a template is imported by one thread at a time

        first = self._compiled({}, {})
        self.general = first if isinstance(first, CompiledProgram) else None
        if isinstance(first, CompiledProgram):
            super().__init__(first.inputs, first.outputs, pickler)
        elif first.inputs or self.has_free_sizes:
            super().__init__(self._declared, template.outputs, pickler)
        else:
            raise UnsupportedError(str(first))  # no run could tell any more
        self._last_used = first
        self._programs = ProgramCache[CompiledProgram | Underspecified](
            KEPT_PROGRAMS, nbytes=partial(_freed_bytes, self.general), most_idle_bytes=KEPT_BYTES
        )
        self._programs.put(_cache_key({}, {}), first)

    @property
    def explanation(self) -> Explanation:
        """That of the last program used."""
        if isinstance(last := self._last_used, CompiledProgram):
            return last.explanation
        return Explanation(f"nothing is compiled until the first run, since {last}", ())

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        complaint = ""
        if general := self.general:
            if self._last_used is not general:
                self._last_used = general
            try:
                return general.run(inputs, out)
            except ShapeError as error:
                complaint = f"{error}; "
        arrays = dict(zip(self._declared, self._signature.arrays(inputs), strict=True))
        for key, array in arrays.items():
            _check_declared(key, array, self._declared[key])
        try:
            program = most_general(
                partial(self._attempt, arrays),
                arrays,
                has_free_sizes=self.has_free_sizes,
                deciding=self._deciding,
            )
        except InvalidError as error:
            shapes = ", ".join(f"{key!r} {show(array.shape)}" for key, array in arrays.items())
            raise InvalidError(f"{complaint or f'for inputs {shapes}: '}{error}") from None
        self._last_used = program
        return program.run({key: arrays[key] for key in program.inputs}, out)

    def _attempt(
        self, arrays: dict[Key, Array], shapes: dict[Key, Shape], values: dict[Key, Array]
    ) -> CompiledProgram | Underspecified:
        """The program for these shapes and contents, if there is one and it takes `arrays`."""
        for key, array in values.items():
            if array.size > MOST_DECIDING_ELEMENTS:
                raise UnsupportedError(
                    f"shapes depend on the data in {key!r}; that is not supported"
                )
        name = _cache_key(shapes, values)
        with self._lock:
            found = self._programs.get(name)
            if found is None:
                found = self._programs.put(name, self._compiled(shapes, values))
        if isinstance(found, Underspecified):
            if found.inputs:
                self._deciding = tuple(dict.fromkeys(self._deciding + found.inputs))
        elif not shapes and not found.accepts(tuple(arrays[key].shape for key in found.inputs)):
            return Underspecified("the inputs break an assumption about symbolic sizes")
        return found

    def _compiled(
        self, shapes: dict[Key, Shape], values: dict[Key, Array]
    ) -> CompiledProgram | Underspecified:
        copies = {key: array.copy() for key, array in values.items()}
        try:
            graph = self._template.graph(shapes, self._constants | copies)
            try:
                return self._build(graph)
            except UnsupportedError as error:  # a kernel may need a size that is symbolic here
                if _is_dynamic({key: value.type for key, value in graph.inputs.items()}):
                    return Underspecified(str(error))
                raise
        except Underspecified as lack:
            return Underspecified(str(lack), lack.inputs)  # without its frames, which hold weights
        finally:
            self._template.release()


def _cache_key(shapes: dict[Key, Shape], values: dict[Key, Array]) -> Hashable:
    contents = [(key, array.shape, array.tobytes()) for key, array in values.items()]
    return tuple(shapes.values()), *contents


def _freed_bytes(general: CompiledProgram | None, cached: CompiledProgram | Underspecified) -> int:
    """What evicting this entry would free. The general program stays alive in any case."""
    return (
        cached.executor.nbytes
        if isinstance(cached, CompiledProgram) and cached is not general
        else 0
    )


def _is_dynamic(types: Mapping[Key, TensorType]) -> bool:
    return not all(isinstance(size, int) for tensor in types.values() for size in tensor.shape)


def _check_declared(key: Key, array: Array, declared: TensorType) -> None:
    pairs = zip(declared.shape, array.shape, strict=False)
    fits = array.ndim == declared.rank and all(n == m or not isinstance(n, int) for n, m in pairs)
    shapes = f"has shape {show(array.shape)}, but the model takes {show(declared.shape)}"
    require(fits, f"input {key!r} {shapes}")
