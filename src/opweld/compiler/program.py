"""A compiled graph, ready to run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.compiler.explain import Explanation
from opweld.compiler.profile import Profile, profile
from opweld.errors import InvalidError, require
from opweld.ir.graph import Graph, Key, TensorType
from opweld.ir.signature import ShapeError, Signature, Sizes, check_names
from opweld.passes.lower import Lowered
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.recycling import Recycler
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import resolve
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout
from opweld.tensor.shapes import show

REMEMBERED_SHAPES = 64
SMALL_BYTES = 4096  # below this, finding an aligned address costs more than it saves


@dataclass(frozen=True)
class Form:
    """What an array must be like for kernels to use it where it lies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]  # in bytes
    nbytes: int
    row_major: bool

    @classmethod
    def of(cls, layout: Layout, sizes: Sizes) -> "Form":
        shape = tuple(resolve(size, sizes.__getitem__) for size in layout.shape)
        item = layout.dtype.numpy.itemsize
        strides = tuple(resolve(stride, sizes.__getitem__) * item for stride in layout.strides)
        nbytes = 0 if 0 in shape else resolve(layout.span, sizes.__getitem__) * item
        return cls(
            shape, layout.dtype.numpy, strides, nbytes, layout == Layout(layout.shape, layout.dtype)
        )

    def fits(self, array: Array) -> bool:
        if self.row_major:
            return array.flags.c_contiguous
        return all(
            n < 2 or a == b for n, a, b in zip(self.shape, array.strides, self.strides, strict=True)
        )

    def allocate(self, source: Callable[[int], Array] = aligned_bytes) -> Array:
        if self.row_major and self.nbytes < SMALL_BYTES:
            return np.empty(self.shape, self.dtype)
        strides = None if self.row_major else self.strides
        return np.ndarray(self.shape, self.dtype, source(self.nbytes), 0, strides)

    def copy_of(self, array: Array) -> Array:
        copy = self.allocate()
        copy[...] = array
        if not self.row_major and copy.tobytes() != array.tobytes():
            raise InvalidError(
                f"an input is declared with byte strides {show(self.strides)}, which repeat "
                "elements, but the array's elements differ"
            )
        return copy


class Program:
    """Made by `opweld.compile`. Any number of threads may run it at once."""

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
        direct = self._usable(out, writes, arrays, reads) if out else {}
        results = {
            key: direct[key] if key in direct else form.allocate(self._memory[key])
            for key, form in writes.items()
        }
        self.schedule.run([*map(address_of, arrays), *map(address_of, results.values())], sizes)
        if out and len(direct) < len(out):
            for key in out.keys() - direct.keys():
                out[key][...] = results[key]
                results[key] = out[key]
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

    def __repr__(self) -> str:
        return f"<opweld.Program {self.inputs} -> {self.outputs}>"

    def _prepare(
        self, shapes: tuple[tuple[int, ...], ...]
    ) -> tuple[Sizes, list[Form], dict[Key, Form]]:
        sizes = self._signature.sizes(shapes)
        reads, writes = ([Form.of(layout, sizes) for layout in side] for side in self._layouts)
        if len(self._shapes) >= REMEMBERED_SHAPES:
            self._shapes = {}
        found = self._shapes[shapes] = sizes, reads, dict(zip(self.outputs, writes, strict=True))
        return found

    def _usable(
        self,
        out: Mapping[Key, Array],
        writes: dict[Key, Form],
        arrays: list[Array],
        reads: list[Form],
    ) -> dict[Key, Array]:
        """The arrays of `out` that kernels can write directly. The rest are filled afterwards."""
        require(isinstance(out, Mapping), "out must be a dict from output names to arrays")
        check_names(out, writes, "output")
        fed = zip(self.inputs, arrays, reads, strict=True)
        taken = [(key, address_of(array), form.nbytes) for key, array, form in fed]
        direct = {}
        for key, array in out.items():
            form = writes[key]
            if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (
                form.shape,
                form.dtype,
            ):
                found = (
                    f"{array.dtype}{show(array.shape)}"
                    if isinstance(array, np.ndarray)
                    else type(array)
                )
                wanted = f"{form.dtype}{show(form.shape)}"
                raise InvalidError(f"out[{key!r}] is {found}; it must be a {wanted} array")
            if not array.flags.writeable:
                raise InvalidError(f"out[{key!r}] is read-only")
            start = address_of(array)
            if form.fits(array) and all(
                start >= at + n
                or at >= start + form.nbytes
                or (at == start and (other, key) in self.in_place)
                for other, at, n in taken
            ):
                direct[key] = array
                taken.append((None, start, form.nbytes))
        return direct
