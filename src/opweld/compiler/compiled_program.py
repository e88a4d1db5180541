"""A compiled program: an executable, and a description of the arrays that it takes and gives.

Both are plain data, so running one imports no planner, op or front end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from opweld.compiler.array_spec import (
    A,
    Binding,
    Spec,
    check_apart,
    check_output,
    check_output_names,
)
from opweld.compiler.binder import Binder, Interface, NumpyBinding
from opweld.compiler.program import Program, no_state
from opweld.errors import InternalError
from opweld.ir.graph import Key
from opweld.ir.signature import ShapeError
from opweld.runtime.arrays import address_of
from opweld.runtime.executable import THREADS, Step
from opweld.runtime.executor import Executor, ParallelRegion
from opweld.support.cached import cached_property
from opweld.support.deferred import Deferred
from opweld.support.recent import ByShape
from opweld.tensor.dims import Atom, SymbolValues
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.state import State
    from opweld.jit.target import Target
    from opweld.kernels.weight_layouts import WeightLayouts

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs, in order


class Notes(NamedTuple):
    """What a program knows of its making. No run needs it."""

    explanation: Explanation
    target: Target
    weight_layouts: WeightLayouts


class CompiledProgram(Program):
    """One fixed sequence of kernels.

    `in_place` has the pairs of an input and an output that may be given the same memory.
    """

    def __init__(
        self,
        interface: Interface,
        executor: Executor,
        notes: Deferred[Notes],
        in_place: frozenset[tuple[Key, Key]] = frozenset(),
    ) -> None:
        super().__init__(interface.signature.inputs, interface.output_types)
        self.interface, self.executor, self.notes = interface, executor, notes
        self._in_place = in_place
        self._bindings = ByShape[NumpyBinding]()

    @property
    def explanation(self) -> Explanation:
        return self.notes.value.explanation

    @property
    def steps(self) -> Sequence[Step]:
        return self.executor.executable.steps.value

    @property
    def segments(self) -> list[CompiledProgram]:
        return [self]

    @cached_property
    def weights(self) -> dict[int, Array]:
        """By their addresses. Other programs of the model may share them."""
        return {address_of(array): array for array in self.executor.executable.constants.values()}

    def take_weights_of(self, twin: CompiledProgram) -> None:
        """Use the equal weights of another program from the next run on, and so free its own."""
        executable = replace(self.executor.executable, constants=twin.executor.executable.constants)
        self.executor, self.weights = Executor(executable, self.executor.threads), twin.weights

    def run(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None = None,
        state: State | None = None,
    ) -> dict[Any, Array]:
        if state is not None:
            raise no_state()
        arrays = self.interface.signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        binding = self._bindings.get(shapes) or self._bind(shapes)
        return self._run_into(binding, arrays, out) if out else self.run_bound(binding, arrays)

    def run_at(self, sizes: SymbolValues, arrays: Sequence[Array]) -> list[Array]:
        """Run as a part of a larger program, which knows the sizes and has the inputs in order."""
        numbers = tuple([sizes[symbol] for symbol in self._symbols])
        if not (binding := self._bindings.get(numbers)):
            own = dict(zip(self._symbols, numbers, strict=True))
            binding = self._bindings.keep(numbers, self._binder.bind(own))
        for array, spec in zip(arrays, binding.inputs.values(), strict=True):
            if array.shape != spec.shape or array.dtype != spec.dtype:
                raise InternalError(f"a segment got {array.shape} for {spec.shape}; this is a bug")
        return list(self.run_bound(binding, arrays).values())

    def run_bound(
        self, binding: Binding[A, Spec], arrays: Sequence[A], parallel: ParallelRegion | None = None
    ) -> dict[Key, A]:
        """Run on any library's arrays, given in the order of the inputs, and allocate results."""
        arrays = binding.adopt(self.inputs, arrays)
        results = {key: spec.allocate() for key, spec in binding.outputs.items()}
        if self.interface.in_place:
            self._begin_results(arrays, results)
        addresses = [*map(binding.address_of, arrays), *map(binding.address_of, results.values())]
        self.executor.run(addresses, binding.sizes, parallel)
        return results

    def _begin_results(self, arrays: Sequence[Any], results: Mapping[Key, Any]) -> None:
        """Only a state's memory has the input at the start of its output already."""
        given = dict(zip(self.inputs, arrays, strict=True))
        for key, (result, _) in self.interface.in_place.items():
            results[result][(*map(slice, given[key].shape), ...)] = given[key]

    def binding(self, shapes: Shapes) -> NumpyBinding:
        return self._bindings.get(shapes) or self._bind(shapes)

    def accepts(self, shapes: Shapes) -> bool:
        """Whether inputs of these shapes meet every assumption."""
        try:
            return bool(self.binding(shapes))
        except ShapeError:
            return False

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self.interface)

    @cached_property
    def _symbols(self) -> list[Atom]:
        programs = self.interface.sizes, self.executor.executable.sizes
        return list({symbol: None for p in programs for symbol in p.symbols if symbol != THREADS})

    def _bind(self, shapes: Shapes) -> NumpyBinding:
        signature = self.interface.signature
        return self._bindings.keep(shapes, self._binder.bind(signature.symbols(shapes)))

    def _run_into(
        self, binding: NumpyBinding, arrays: list[Array], out: Mapping[Key, Array]
    ) -> dict[Key, Array]:
        """An array of `out` that kernels cannot write directly is filled by a copy afterwards."""
        arrays = binding.adopt(self.inputs, arrays)
        addresses = list(map(address_of, arrays))
        results = self._directly_writable(binding, addresses, out)
        copied = out.keys() - results.keys() if len(results) < len(out) else ()
        if copied:
            check_apart(out)
        if len(results) < len(binding.outputs):
            results = {
                key: results[key] if key in results else spec.allocate()
                for key, spec in binding.outputs.items()
            }
        if self.interface.in_place:
            self._begin_results(arrays, results)
        self.executor.run([*addresses, *map(address_of, results.values())], binding.sizes)
        for key in copied:
            out[key][...] = results[key]
            results[key] = out[key]
        return results

    def _directly_writable(
        self, binding: NumpyBinding, input_addresses: list[int], out: Mapping[Key, Array]
    ) -> dict[Key, Array]:
        """The arrays of `out` that fit and overlap no other array, in the order of the outputs."""
        if type(out) is not dict or out.keys() != binding.outputs.keys():
            check_output_names(out, binding.outputs)
        in_use = list(zip(self.inputs, input_addresses, binding.inputs.values()))  # noqa: B905
        writable = {}
        for key, spec in binding.outputs.items():
            if key in out:
                check_output(key, array := out[key], spec)
                start = address_of(array)
                for other_key, other_start, other in in_use:
                    if other_start - spec.nbytes < start < other_start + other.nbytes:
                        if start != other_start or (other_key, key) not in self._in_place:
                            break
                else:
                    if spec.fits(array):
                        writable[key] = array
                        in_use.append((None, start, spec))
        return writable
