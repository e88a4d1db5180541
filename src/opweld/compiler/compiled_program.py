"""A compiled program: an executable, and a description of the arrays that it takes and gives.

Both are plain data, so running one imports no planner, op or front end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opweld.compiler.array_spec import A, Binding, NumpySpec, Spec
from opweld.compiler.program import Pickler, Program
from opweld.errors import InvalidError, require
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import ShapeError, Signature, check_names
from opweld.runtime.arrays import address_of
from opweld.runtime.executor import Executor, ParallelRegion
from opweld.runtime.output_pool import OutputPool
from opweld.support.recent import ByShape
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout

if TYPE_CHECKING:
    from opweld.compiler.report.explanation import Explanation

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of the inputs, in order
NumpyBinding: TypeAlias = Binding[Array, NumpySpec]


@dataclass(frozen=True, kw_only=True)
class Interface:
    """An executable's inputs and outputs, in the order of its external slots. It pickles."""

    signature: Signature
    output_types: dict[Key, TensorType]
    input_layouts: dict[Key, Layout]
    output_layouts: dict[Key, Layout]


class CompiledProgram(Program):
    """One fixed sequence of kernels.

    `in_place` has the pairs of an input and an output that may be given the same memory.
    """

    def __init__(
        self,
        interface: Interface,
        executor: Executor,
        explanation: Explanation,
        *,
        in_place: frozenset[tuple[Key, Key]] = frozenset(),
        pickler: Pickler | None = None,
    ) -> None:
        super().__init__(interface.signature.inputs, interface.output_types, pickler)
        self.interface, self.executor, self._explanation = interface, executor, explanation
        self._in_place = in_place
        self._pools = {key: OutputPool() for key in self.outputs}
        self._bindings = ByShape[NumpyBinding]()

    @property
    def explanation(self) -> Explanation:
        return self._explanation

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        arrays = self.interface.signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        binding = self._bindings.get(shapes) or self._bind(shapes)
        return self._run_into(binding, arrays, out) if out else self.run_bound(binding, arrays)

    def run_bound(
        self, binding: Binding[A, Spec], arrays: Sequence[A], parallel: ParallelRegion | None = None
    ) -> dict[Key, A]:
        """Run on any library's arrays, given in the order of the inputs, and allocate results."""
        arrays = binding.adopt(self.inputs, arrays)
        results = {key: spec.allocate() for key, spec in binding.outputs.items()}
        addresses = [*map(binding.address_of, arrays), *map(binding.address_of, results.values())]
        self.executor.run(addresses, binding.sizes, parallel)
        return results

    def accepts(self, shapes: Shapes) -> bool:
        """Whether inputs of these shapes meet every assumption."""
        try:
            return bool(self._bindings.get(shapes) or self._bind(shapes))
        except ShapeError:
            return False

    def _bind(self, shapes: Shapes) -> NumpyBinding:
        interface = self.interface
        sizes = interface.signature.sizes(shapes)
        inputs = {key: NumpySpec(layout, sizes) for key, layout in interface.input_layouts.items()}
        outputs = {
            key: NumpySpec(layout, sizes, self._pools[key].take)
            for key, layout in interface.output_layouts.items()
        }
        binding = Binding(sizes=sizes, inputs=inputs, outputs=outputs, address_of=address_of)
        return self._bindings.keep(shapes, binding)

    def _run_into(
        self, binding: NumpyBinding, arrays: list[Array], out: Mapping[Key, Array]
    ) -> dict[Key, Array]:
        """An array of `out` that kernels cannot write directly is filled by a copy afterwards."""
        arrays = binding.adopt(self.inputs, arrays)
        addresses = list(map(address_of, arrays))
        results = self._directly_writable(binding, addresses, out)
        copied = out.keys() - results.keys() if len(results) < len(out) else ()
        if copied:
            _check_apart(out)
        if len(results) < len(binding.outputs):
            results = {
                key: results[key] if key in results else spec.allocate()
                for key, spec in binding.outputs.items()
            }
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
            require(isinstance(out, Mapping), "out must be a dict from output names to arrays")
            check_names(out, binding.outputs, "output")
        in_use = list(zip(self.inputs, input_addresses, binding.inputs.values()))  # noqa: B905
        writable = {}
        for key, spec in binding.outputs.items():
            if key in out:
                spec.check_output(key, array := out[key])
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


def _check_apart(out: Mapping[Key, Array]) -> None:
    """Refuse outputs that overlap. Views that interleave, such as one array's columns, are fine."""
    for (first, a), (second, b) in combinations(out.items(), 2):
        if np.shares_memory(a, b):
            raise InvalidError(f"out[{first!r}] and out[{second!r}] overlap; give each its own")
