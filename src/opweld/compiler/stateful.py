"""A program some of whose outputs are inputs of its next run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opweld.compiler.binder import NumpyBinding
from opweld.compiler.block_program import copied_into
from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.program import Program
from opweld.compiler.specialization import Template
from opweld.compiler.specialize import Specializing
from opweld.compiler.state import Carry, State
from opweld.errors import InvalidError, require
from opweld.ir.containers import ANY_RANK, Container
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import ShapeError, Signature, check_names, shape_of
from opweld.runtime.arrays import address_of
from opweld.runtime.executable import Step
from opweld.tensor.dims import Atom, Dim, Symbol, atoms_of
from opweld.tensor.dtypes import Array
from opweld.tensor.evaluation import resolve

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation
    from opweld.compiler.report.profile import Profile


def check_state(
    template: Template, constants: Mapping[Key, Array], state: Mapping[Key, Key]
) -> None:
    check_names(state, {k: t for k, t in template.inputs.items() if k not in constants}, "input")
    check_names(state.values(), template.outputs, "output")
    require(len(set(state.values())) == len(state), "state gives one output to several inputs")
    for key, result in state.items():
        old, new = template.inputs[key], template.outputs[result]
        pair = f"the state pairs input {key!r} ({old}) with output {result!r} ({new})"
        are_numbers = not isinstance(old, Container) and old.dtype.kind != "text"
        require(are_numbers and old.dtype is new.dtype, f"{pair}; they must be tensors of one type")


class Stateful(Program):
    """Its inputs and outputs are those of `inner` that the state does not hold."""

    def __init__(self, inner: Program, state: Mapping[Key, Key]) -> None:
        super().__init__(
            {key: kind for key, kind in inner.inputs.items() if key not in state},
            {key: kind for key, kind in inner.outputs.items() if key not in state.values()},
        )
        general = inner.general if isinstance(inner, Specializing) else inner
        self.inner, self._signature = inner, Signature.of(self.inputs)
        self._compiled = general if isinstance(general, CompiledProgram) else None
        self._in_place = self._compiled.interface.in_place if self._compiled else {}
        self._carries = {key: self._carry(key, result) for key, result in state.items()}
        self._updated = {result: key for key, (result, _) in self._in_place.items()}

    def _carry(self, key: Key, result: Key) -> Carry:
        """An axis grows if its new length is worked out from the old one."""
        old, new = self.inner.inputs[key], self.inner.outputs[result]
        if key in self._in_place:
            return Carry(old, result, self._in_place[key][1], True)
        pairs = enumerate(zip(old.shape, new.shape, strict=False))
        growing = (axis for axis, (a, b) in pairs if a != b and a in set(atoms_of(b)))
        return Carry(old, result, next(growing, None), False)

    @property
    def explanation(self) -> Explanation:
        return self.inner.explanation

    @property
    def steps(self) -> Sequence[Step]:
        return self.inner.steps

    def explain(self) -> str:
        copied = [key for key, carry in self._carries.items() if not carry.is_in_place]
        rest = f"; each run makes these anew: {', '.join(map(str, copied))}" if copied else ""
        return f"{super().explain()}\n\nstate: {len(self._in_place)} updated in place{rest}"

    def freeze(self) -> None:
        self.inner.freeze()

    def new_state(self, initial: Mapping[Any, object] | None = None) -> State:
        return State(self._carries, {} if initial is None else initial)

    def profile(
        self, inputs: Mapping[Any, object], seconds: float = 1.0, state: State | None = None
    ) -> Profile:
        """Every run starts from a copy of `state`, cut back if it has grown."""
        own = self._checked(state).copy() if state is not None else self.new_state()
        length, grows = own.length, own.can_truncate

        def run() -> None:
            self.run(inputs, state=own if grows else own.copy())
            if grows:
                own.truncate(length)

        return self._profile(run, seconds)

    def run(
        self,
        inputs: Mapping[Any, object],
        out: Mapping[Any, Array] | None = None,
        state: State | None = None,
    ) -> dict[Any, Array]:
        state = self._checked(state)
        require(isinstance(inputs, Mapping), "inputs must be a dict from input names to arrays")
        for key in inputs.keys() & self._carries.keys():
            raise InvalidError(f"input {key!r} comes from the state; give it to new_state()")
        own = {key: inputs[key] for key in self.inputs if key in inputs}
        has_more = len(own) < len(inputs)  # such as replaced initializers, or a mistake
        if len(own) < len(self.inputs):
            check_names(inputs, self.inputs, "input")
        given = dict(zip(self.inputs, self._signature.arrays(own), strict=True))
        with state.lock:
            unshaped = [key for key, held in state.tensors.items() if held.shape is None]
            try:
                for key in unshaped:
                    state.tensors[key].take(self._zeros(key, given))
                if not has_more and (binding := self._binding(given, state)):
                    return self._run_in_place(binding, given, out, state)
                arrays = {key: held.array for key, held in state.tensors.items()}
                return self._kept(self.inner.run({**inputs, **given, **arrays}), out, state)
            except BaseException:
                for key in unshaped:
                    state.tensors[key].shape = None
                raise

    def _checked(self, state: State | None) -> State:
        if not isinstance(state, State):
            raise InvalidError("this program keeps a state; pass state=program.new_state()")
        is_ours = state.carries is self._carries or state.carries == self._carries
        require(is_ours, "the state is another program's; make one with this one's new_state()")
        return state

    def _zeros(self, key: Key, given: Mapping[Key, Array]) -> Array:
        """A state begins with no positions. Its other sizes follow from the first run's inputs."""
        carry, sizes = self._carries[key], dict[Atom, int]()
        for name, array in given.items():
            axes = zip(self.inputs[name].shape, shape_of(array), strict=False)
            sizes |= {dim: size for dim, size in axes if isinstance(dim, Symbol)}
        lack = f"nothing tells the first shape of state input {key!r} ({carry.type})"
        unknown = InvalidError(f"{lack}; give its value, as in new_state({{{key!r}: array}})")

        def size(*dims: Dim) -> int:
            for dim in dims:
                if all(atom in sizes for atom in atoms_of(dim) if isinstance(atom, Symbol)):
                    return resolve(dim, sizes.__getitem__)
            raise unknown

        old, new = carry.type.shape, _ranked_like(self.inner.outputs[carry.result], carry.type)
        if old == ANY_RANK:
            raise unknown
        pairs = enumerate(zip(old, new, strict=True))
        shape = [
            0 if axis == carry.axis and isinstance(a, Symbol) else size(a, b)
            for axis, (a, b) in pairs
        ]
        return np.zeros(shape, carry.type.dtype.numpy)

    def _binding(self, given: Mapping[Key, Array], state: State) -> NumpyBinding | None:
        """None if the run needs another program than the general one."""
        if not self._compiled:
            return None
        tensors: dict[Key, Any] = {**given, **state.tensors}
        try:
            return self._compiled.binding(
                tuple([tensors[key].shape for key in self._compiled.inputs])
            )
        except ShapeError:
            return None

    def _run_in_place(
        self,
        binding: NumpyBinding,
        given: dict[Key, Array],
        out: Mapping[Key, Array] | None,
        state: State,
    ) -> dict[Key, Array]:
        """No array is made for what is updated in place: a decoder has dozens, and little time."""
        assert self._compiled
        held, specs, updated = state.tensors, binding.outputs, self._updated
        for result, key in updated.items():
            if specs[result].nbytes > held[key].memory.size:
                held[key].reserve(specs[result].nbytes)
        given |= {key: x.array for key, x in held.items() if key not in self._in_place}
        arrays = dict(zip(given, binding.adopt(given, given.values()), strict=True))
        results = {key: spec.allocate() for key, spec in specs.items() if key not in updated}
        addresses = [
            address_of(arrays[k]) if k in arrays else held[k].address for k in binding.inputs
        ]
        addresses += [
            held[updated[k]].address if k in updated else address_of(results[k]) for k in specs
        ]
        self._compiled.executor.run(addresses, binding.sizes)
        results = self._kept(results, out, state)
        for result, key in updated.items():
            held[key].shape = specs[result].shape
        return results

    def _kept(
        self, results: dict[Key, Array], out: Mapping[Key, Array] | None, state: State
    ) -> dict[Key, Array]:
        """The caller's results. The state takes the others last, when nothing can fail."""
        theirs = {key: results[key] for key in self.outputs}
        theirs = copied_into(out, theirs) if out else theirs
        if len(results) > len(theirs):
            for key, carry in self._carries.items():
                if carry.result in results:
                    state.tensors[key].take(results[carry.result])
        return theirs


def _ranked_like(new: TensorType, old: TensorType) -> tuple[Dim, ...]:
    return new.shape if new.rank == old.rank else old.shape
