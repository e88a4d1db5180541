"""A compiled graph, ready to run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opweld.compiler.explain import Explanation
from opweld.compiler.forms import Form
from opweld.compiler.profile import Profile, profile
from opweld.errors import UnsupportedError, require
from opweld.ir.graph import Graph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature, Sizes, check_names
from opweld.passes.lower import Lowered
from opweld.runtime.arrays import address_of
from opweld.runtime.recycling import Recycler
from opweld.runtime.schedule import REMEMBERED_SHAPES, Schedule
from opweld.tensor.dtypes import Array


class Program:
    """Made by `opweld.compile`. Any number of threads may run it at once, and it pickles."""

    reduction: Callable[[], tuple[Any, ...]] | None = None  # set by its `Recipe`

    def __init__(
        self, graph: Graph, lowered: Lowered, schedule: Schedule, explanation: Explanation
    ) -> None:
        self._signature, self.schedule, self.explanation = Signature(graph), schedule, explanation
        self.inputs: dict[Key, TensorType] = self._signature.inputs
        self.outputs: dict[Key, TensorType] = {key: v.type for key, v in graph.outputs.items()}
        self.in_place: frozenset[tuple[Key, Key]] = frozenset()  # inputs that may be an output too
        self._layouts = [
            [p.layout for p in side.values()] for side in (lowered.inputs, lowered.outputs)
        ]
        self._memory = {key: Recycler().take for key in self.outputs}
        self._shapes: dict[object, tuple[Sizes, list[Form], dict[Key, Form]]] = {}

    def run(
        self, inputs: Mapping[Any, object], out: Mapping[Any, Array] | None = None
    ) -> dict[Any, Array]:
        """Compute the outputs, into the arrays of `out` where it has them.

        Results belong to the caller: a later run never overwrites them.
        """
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        sizes, reads, writes = self._shapes.get(shapes) or self._prepare(shapes)
        arrays = [
            a if form.fits(a) else form.copy_of(a) for a, form in zip(arrays, reads, strict=True)
        ]
        addresses = list(map(address_of, arrays))
        results = self._direct(out, writes, addresses, reads) if out else {}
        late = out.keys() - results.keys() if out and len(results) < len(out) else ()
        if len(results) < len(writes):
            results = {
                key: results[key] if key in results else form.allocate(self._memory[key])
                for key, form in writes.items()
            }
        self.schedule.run([*addresses, *map(address_of, results.values())], sizes)
        if out:
            for key in late:
                out[key][...], results[key] = results[key], out[key]
        return results

    def _accepts(self, shapes: Iterable[tuple[int, ...]]) -> bool:
        """Whether inputs of these shapes, in order, meet every assumption."""
        shapes = tuple(shapes)
        try:
            return bool(self._shapes.get(shapes) or self._prepare(shapes))
        except ShapeError:
            return False

    def profile(self, inputs: Mapping[Any, object], seconds: float = 1.0) -> Profile:
        """Run for about that long, and say where the time went. Print the result."""
        self.run(inputs)  # so that the explanation is of the program that these inputs get
        titles = [entry.title for entry in self.explanation.entries for _ in entry.kernels]
        return profile(lambda: self.run(inputs), titles, seconds)

    def explain(self) -> str:
        """Each partition with its pattern, kernels and layouts, and each refusal with why."""
        return str(self.explanation)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reduction is None:
            raise UnsupportedError("only a program that `opweld.compile` made can be pickled")
        return self.reduction()

    def __repr__(self) -> str:
        return f"<opweld.Program {self.inputs} -> {self.outputs}>"

    def _repr_html_(self) -> str:
        return self.explanation._repr_html_()

    def _prepare(
        self, shapes: tuple[tuple[int, ...], ...]
    ) -> tuple[Sizes, list[Form], dict[Key, Form]]:
        sizes = self._signature.sizes(shapes)
        reads, writes = ([Form.of(layout, sizes) for layout in side] for side in self._layouts)
        if len(self._shapes) >= REMEMBERED_SHAPES:
            self._shapes = {}
        found = self._shapes[shapes] = sizes, reads, dict(zip(self.outputs, writes, strict=True))
        return found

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
