"""Run a model at every valid input, even where one program cannot.

One program with symbolic sizes serves almost every model. It holds only under its assumptions,
though, and some models cannot be imported until a shape, or the contents of a small input, is
known. Such a run gets a program of its own, and the most recently used of those are kept.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from opweld.compiler.program import Program
from opweld.compiler.report.explain import Explanation
from opweld.compiler.scheduled import Scheduled
from opweld.errors import InvalidError, UnsupportedError, require
from opweld.ir.graph import Graph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature, as_array, check_names
from opweld.support.locks import new_lock
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array
from opweld.tensor.owners import frozen
from opweld.tensor.shapes import show

KEPT_PROGRAMS = 8
KEPT_BYTES = 1 << 30  # in those that were not the last to be used: each has its own packed weights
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

    def graph(self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array]) -> Graph: ...

    def release(self) -> None: ...


def frozen_constants(template: Template, constants: Mapping[Key, object]) -> dict[Key, Array]:
    """Copies, since a program may be compiled from them at any later time."""
    require(isinstance(constants, Mapping), "constants must be a dict from input names to arrays")
    check_names(constants, template.inputs, "input")
    bound = {k: frozen(as_array(k, v, template.inputs[k].dtype)) for k, v in constants.items()}
    for key, array in bound.items():
        _check_declared(key, array, template.inputs[key])
    return bound


def compile_template(
    template: Template, constants: dict[Key, Array], build: Callable[[Graph], Scheduled]
) -> Program:
    program = Specializing(template, constants, build)
    return program.general if program.general and not _is_dynamic(program.declared) else program


class Specializing(Program):
    """A program that compiles others on demand. Its `explanation` is the last one used."""

    def __init__(
        self, template: Template, constants: dict[Key, Array], build: Callable[[Graph], Scheduled]
    ) -> None:
        self._template, self._constants, self._build = template, constants, build
        self.declared = {key: t for key, t in template.inputs.items() if key not in constants}
        self._signature, self._lock = Signature.of(self.declared), new_lock()
        self._deciding: tuple[Key, ...] = ()
        self._programs: dict[object, Scheduled | Underspecified] = {}
        self.general: Scheduled | None = None
        first = self._program({}, {})
        if isinstance(first, Underspecified) and not (first.inputs or _is_dynamic(self.declared)):
            raise UnsupportedError(str(first))  # no run could tell any more
        self.general = first if isinstance(first, Scheduled) else None
        self.inputs = self.general.inputs if self.general else self.declared
        self.outputs = self.general.outputs if self.general else template.outputs
        waiting = Explanation(f"nothing is compiled until the first run, since {first}", ())
        self.explanation = self.general.explanation if self.general else waiting

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        if self.general:
            try:
                self.explanation = self.general.explanation
                return self.general.run(inputs, out)
            except ShapeError as error:
                complaint = f"{error}; "
        else:
            complaint = ""
        arrays = dict(zip(self.declared, self._signature.arrays(inputs), strict=True))
        for key, array in arrays.items():
            _check_declared(key, array, self.declared[key])
        try:
            program = self._suited(arrays)
        except InvalidError as error:
            shapes = ", ".join(f"{key!r} {show(array.shape)}" for key, array in arrays.items())
            raise InvalidError(f"{complaint or f'for inputs {shapes}: '}{error}") from None
        self.explanation = program.explanation
        return program.run({key: arrays[key] for key in program.inputs}, out)

    def _suited(self, arrays: dict[Key, Array]) -> Scheduled:
        """The most general program that takes these inputs: sizes stay symbolic if they can."""
        shapes: dict[Key, Shape] = {}
        while True:
            found = self._program(shapes, {key: arrays[key] for key in self._deciding})
            if isinstance(found, Scheduled):
                if shapes or found.accepts(tuple(arrays[key].shape for key in found.inputs)):
                    return found
            elif found.inputs:
                self._deciding = tuple(dict.fromkeys(self._deciding + found.inputs))
                continue
            elif shapes or not _is_dynamic(self.declared):
                raise UnsupportedError(str(found))
            shapes = {key: array.shape for key, array in arrays.items()}

    def _program(
        self, shapes: dict[Key, Shape], values: dict[Key, Array]
    ) -> Scheduled | Underspecified:
        for key, array in values.items():
            if array.size > MOST_DECIDING_ELEMENTS:
                raise UnsupportedError(
                    f"shapes depend on the data in {key!r}; that is not supported"
                )
        name = (*shapes.values(),), *((k, a.shape, a.tobytes()) for k, a in values.items())
        with self._lock:
            found = self._programs.pop(name, None) or self._compiled(shapes, values)
            self._programs[name] = found
            while len(self._programs) > KEPT_PROGRAMS or self._idle_bytes() > KEPT_BYTES:
                del self._programs[next(iter(self._programs))]
        return found

    def _idle_bytes(self) -> int:
        *idle, _ = self._programs.values()
        programs = (p for p in idle if isinstance(p, Scheduled) and p is not self.general)
        return sum(program.executor.nbytes for program in programs)

    def _compiled(
        self, shapes: dict[Key, Shape], values: dict[Key, Array]
    ) -> Scheduled | Underspecified:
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


def _is_dynamic(types: Mapping[Key, TensorType]) -> bool:
    return not all(isinstance(size, int) for tensor in types.values() for size in tensor.shape)


def _check_declared(key: Key, array: Array, declared: TensorType) -> None:
    pairs = zip(declared.shape, array.shape, strict=False)
    fits = array.ndim == declared.rank and all(n == m or not isinstance(n, int) for n, m in pairs)
    shapes = f"has shape {show(array.shape)}, but the model takes {show(declared.shape)}"
    require(fits, f"input {key!r} {shapes}")
