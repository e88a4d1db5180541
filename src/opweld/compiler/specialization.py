"""How little an import has to be told about a run, for a model that one program cannot serve."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from opweld.control.blocks import Block
from opweld.errors import InvalidError, OpweldError, UnsupportedError, require
from opweld.ir.containers import ANY_RANK, Container
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.signature import ShapeError, as_array, check_names, misshapen
from opweld.tensor.dims import Computed, Dim, Shape, Symbol, atoms_of
from opweld.tensor.dtypes import Array
from opweld.tensor.evaluation import resolve
from opweld.tensor.owners import frozen

T = TypeVar("T")

MOST_DECIDING_ELEMENTS = 64  # axes and ranks are shorter; anything longer is data


class Underspecified(UnsupportedError):
    """There is no graph until the contents of `inputs` are known or, with none, all shapes."""

    def __init__(self, message: str, inputs: tuple[Key, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


class Template(Protocol):
    """A model that can be imported again."""

    inputs: dict[Key, TensorType]
    outputs: dict[Key, TensorType]
    defaults: dict[Key, TensorType]  # further inputs, which `graph` takes if `shapes` names them
    unused: tuple[Key, ...]  # further inputs, which are ignored

    @property
    def can_specialize(self) -> bool:
        """Whether `graph` makes use of what it is told."""

    @property
    def identity(self) -> str | None:
        """A digest of its contents, if its programs may be cached."""

    @property
    def is_secret(self) -> bool:
        """Whether other users may not read it."""

    @property
    def declaration(self) -> object:
        """What a saved program keeps, so that it opens without parsing the model."""

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> IRGraph | Block: ...

    def release(self) -> None: ...

    def commit(self) -> None:
        """Called before a program is cached. Raises an error if the model has changed meanwhile."""

    def files(self) -> tuple[str, dict[str, Any]]:
        """Its kind, and its contents in a form that every later release can read."""


def frozen_constants(template: Template, constants: Mapping[Key, object]) -> dict[Key, Array]:
    """Copies, since a program may be compiled from them at any later time."""
    constants = {key: value for key, value in constants.items() if key not in template.unused}
    check_names(constants, types := template.inputs | template.defaults, "input")
    for key in constants:
        kind = types[key]
        require(not isinstance(kind, Container), f"{key!r} is a {kind}; a constant is a tensor")
        require(kind.dtype.kind != "text", f"{key!r} is text; give it with each run instead")
    bound = {k: frozen(as_array(k, v, types[k].dtype)) for k, v in constants.items()}
    for key, array in bound.items():
        check_declared(key, array, types[key])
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
        return tuple(self.shapes.items()), tuple(sorted(self.pins.items())), *contents

    def after(
        self, failure: OpweldError, arrays: Mapping[Key, Array], declared: Mapping[Key, TensorType]
    ) -> Specialization:
        """As little more as may overcome the failure. `arrays` are the run's tensors."""
        more = replace(self, reason=failure.args[0])
        shapes: dict[Key, Shape] = {key: array.shape for key, array in arrays.items()}
        if isinstance(failure, Underspecified) and set(failure.inputs) - self.values.keys():
            return replace(more, values=self.values | _contents(failure.inputs, arrays))
        if not getattr(failure, "rule", None) and self.shapes.keys() < arrays.keys():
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
    """Files often give one name to sizes that differ, or state no rank. Those sizes get a name
    each, if there are any."""
    met = defaultdict[Dim, dict[int, int]](dict)

    def renamed(dim: Dim, size: int) -> Dim:
        number = met[dim].setdefault(size, len(met[dim]))
        return Symbol(f"{dim}#{number + 1}") if number else dim

    shapes = {k: tuple(map(renamed, ranked(k, declared[k], x), x.shape)) for k, x in arrays.items()}
    return shapes if any(shape != declared[key].shape for key, shape in shapes.items()) else None


def ranked(key: Key, declared: TensorType, array: Array) -> Shape:
    """The declared shape or, if there is none, free sizes of the array's rank."""
    if declared.shape != ANY_RANK:
        return declared.shape
    return tuple(Symbol(f"{key}[{axis}]") for axis in range(array.ndim))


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
    known: Specialization | None = None,
) -> T:
    """Tell `attempt` more about a run until it succeeds. With `known`, it met that `failure`."""
    known = known or Specialization()
    while True:
        if failure:
            known = known.after(failure, arrays, declared)
        try:
            return attempt(known)
        except (Underspecified, ShapeError) as error:
            failure = copy(error)


def is_dynamic(types: Mapping[Key, TensorType]) -> bool:
    return not all(isinstance(size, int) for tensor in types.values() for size in tensor.shape)


def check_declared(key: Key, array: Array, declared: TensorType) -> None:
    pairs = zip(shape := ranked(key, declared, array), array.shape, strict=False)
    fits = array.ndim == len(shape) and all(n == m or not isinstance(n, int) for n, m in pairs)
    if not fits:
        raise InvalidError(misshapen(key, array.shape, declared.shape))
