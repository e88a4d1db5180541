"""A program that is one schedule of kernels, and how a caller's arrays reach them."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from opweld.compiler.array_spec import Form
from opweld.compiler.program import Program
from opweld.compiler.report.explain import Explanation
from opweld.errors import InvalidError, require
from opweld.ir.graph import Graph, Key
from opweld.ir.signature import ShapeError, Signature, check_names
from opweld.lowering.lower import Lowered
from opweld.runtime.arrays import address_of
from opweld.runtime.executor import Executor
from opweld.runtime.output_pool import OutputPool
from opweld.support.recent import ByShape
from opweld.tensor.dims import SymbolValues
from opweld.tensor.dtypes import Array

Shapes = tuple[tuple[int, ...], ...]  # of the inputs, in order


class _Prepared(NamedTuple):
    sizes: SymbolValues
    reads: list[Form]
    writes: dict[Key, Form]


class Scheduled(Program):
    def __init__(
        self, graph: Graph, lowered: Lowered, executor: Executor, explanation: Explanation
    ) -> None:
        self._signature, self.executor, self.explanation = Signature(graph), executor, explanation
        self.inputs = self._signature.inputs
        self.outputs = {key: value.type for key, value in graph.outputs.items()}
        self.in_place: frozenset[tuple[Key, Key]] = frozenset()  # inputs that may be an output too
        self._layouts = [
            [p.layout for p in side.values()] for side in (lowered.inputs, lowered.outputs)
        ]
        self._memory = {key: OutputPool().take for key in self.outputs}
        self._shapes = ByShape[_Prepared]()

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        sizes, reads, writes = self._shapes.get(shapes) or self._prepare(shapes)
        arrays = [
            a if form.fits(a) else form.copy_of(a) for a, form in zip(arrays, reads, strict=True)
        ]
        addresses = list(map(address_of, arrays))
        results = self._direct(out, writes, addresses, reads) if out else {}
        late = out.keys() - results.keys() if out and len(results) < len(out) else ()
        if out and late:
            _check_apart(out)
        if len(results) < len(writes):
            results = {
                key: results[key] if key in results else form.allocate(self._memory[key])
                for key, form in writes.items()
            }
        self.executor.run([*addresses, *map(address_of, results.values())], sizes)
        if out:
            for key in late:
                out[key][...], results[key] = results[key], out[key]
        return results

    def accepts(self, shapes: Shapes) -> bool:
        """Whether inputs of these shapes meet every assumption."""
        try:
            return bool(self._shapes.get(shapes) or self._prepare(shapes))
        except ShapeError:
            return False

    def _prepare(self, shapes: Shapes) -> _Prepared:
        sizes = self._signature.sizes(shapes)
        reads, writes = ([Form.of(layout, sizes) for layout in side] for side in self._layouts)
        by_key = dict(zip(self.outputs, writes, strict=True))
        return self._shapes.keep(shapes, _Prepared(sizes, reads, by_key))

    def _direct(
        self, out: Mapping[Key, Array], writes: dict[Key, Form], fed: list[int], reads: list[Form]
    ) -> dict[Key, Array]:
        """The arrays of `out` that kernels can write where they lie, in the order of the outputs.

        `fed` has the inputs' addresses. An array that overlaps another is filled afterwards.
        """
        if type(out) is not dict or out.keys() != writes.keys():
            require(isinstance(out, Mapping), "out must be a dict from output names to arrays")
            check_names(out, writes, "output")
        taken, direct = list(zip(self.inputs, fed, reads)), {}  # noqa: B905 - strict is slow
        for key, form in writes.items():
            if key in out:
                form.check_output(key, array := out[key])
                start = address_of(array)
                for other, at, theirs in taken:
                    if at - form.nbytes < start < at + theirs.nbytes:
                        if start != at or (other, key) not in self.in_place:
                            break
                else:
                    if form.fits(array):
                        direct[key] = array
                        taken.append((None, start, form))
        return direct


def _check_apart(out: Mapping[Key, Array]) -> None:
    """Views that interleave, such as the columns of one array, are fine."""
    for (first, a), (second, b) in combinations(out.items(), 2):
        if np.shares_memory(a, b):
            raise InvalidError(f"out[{first!r}] and out[{second!r}] overlap; give each its own")
