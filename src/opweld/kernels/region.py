"""What a kernel family is handed: the ops to run, and the program that it adds kernels to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from opweld.formula.expr import Check, Expr, walk
from opweld.formula.field import At, Field, stored, table
from opweld.ir.graph import Node, Value
from opweld.jit.target import Target
from opweld.kernels.planning import Declined
from opweld.kernels.reorder import plan_reorder
from opweld.runtime.kernel import Kernel
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, Place


@dataclass(frozen=True)
class Wish:
    """Where a value's readers would like it: in this layout and, if there is one, this buffer."""

    layout: Layout
    buffer: Buffer | None = None


class Steps:
    """The kernels planned so far, and where each value lies."""

    def __init__(self, target: Target, threads: int, wishes: Mapping[Value, Wish]) -> None:
        self.target, self.threads, self.wishes = target, threads, wishes
        self.kernels: list[Kernel] = []
        self.places: dict[Value, Place] = {}
        self.checkers: dict[Buffer, Node] = {}  # the op that each fault speaks of
        self._copies: dict[tuple[Place, Layout], Place] = {}

    def place(self, value: Value) -> Place:
        if value not in self.places:
            assert value.constant is not None
            self.places[value] = Place.constant(value.constant)
        return self.places[value]

    def strided(self, value: Value) -> Place:
        place = self.place(value)
        if place.layout.is_strided:
            return place
        return self.arranged(place, Layout(value.shape, value.dtype))

    def field(self, value: Value) -> Field:
        if value.constant is not None and value.constant.size == 1:
            return table(value.constant)
        return stored(self.place(value))

    def copy(self, src: Place, dst: Place) -> None:
        if src != dst:
            self.kernels.append(plan_reorder(src, dst, self.target))

    def arranged(self, place: Place, layout: Layout) -> Place:
        """The tensor in that layout. Readers that want the same one share a reorder."""
        if (place.layout.factors, place.dtype) == (layout.factors, layout.dtype):
            return place
        if (place, layout) not in self._copies:
            self._copies[place, layout] = Place.temporary(layout)
            self.copy(place, self._copies[place, layout])
        return self._copies[place, layout]

    def contiguous_along(self, place: Place, order: Sequence[int]) -> Place:
        """The tensor, consecutive or broadcast along the last axis of `order`."""
        layout = place.layout
        if not layout.is_strided:
            return self.arranged(place, Layout.dense(place.shape, place.dtype, order))
        if layout.strides[order[-1]] in (0, 1):
            return place
        axes = zip(layout.shape, layout.strides, strict=True)
        shape = [1 if step == 0 else size for size, step in axes]
        distinct = place.viewed(layout.restrided(shape, layout.strides))  # broadcasts stay so
        copy = self.arranged(distinct, Layout.dense(shape, place.dtype, order))
        return copy.viewed(copy.layout.stretched(place.shape))

    def allot(self, value: Value, order: Sequence[int]) -> Place:
        """A place for a result that is best written in this order of axes.

        A wish is granted if it agrees on the innermost axis. The others cost a kernel nothing.
        """
        layout, wish = Layout.dense(value.shape, value.dtype, order), self.wishes.get(value)
        real = [axis for axis in order if value.shape[axis] != 1]
        if wish and wish.layout.is_strided and (not real or wish.layout.strides[real[-1]] == 1):
            layout = wish.layout
            if wish.buffer:
                self.places[value] = Place(wish.buffer, layout)
                return self.places[value]
        self.places[value] = Place.temporary(layout)
        return self.places[value]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undo the block's work if it declines."""
        counts = len(self.kernels), len(self.places), len(self._copies)
        try:
            yield
        except Declined:
            del self.kernels[counts[0] :]
            while len(self.places) > counts[1]:
                self.places.popitem()
            while len(self._copies) > counts[2]:
                self._copies.popitem()
            raise


@dataclass(frozen=True)
class Region:
    """Ops in order, and those of their results that are needed outside."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @property
    def inputs(self) -> list[Value]:
        inside = set(self.nodes)
        read = (value for node in self.nodes for value in node.inputs)
        return list(dict.fromkeys(value for value in read if value.producer not in inside))

    def of_kind(self, *kinds: type) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, kinds)]


def compose(nodes: Iterable[Node], fields: dict[Value, Field], steps: Steps) -> dict[Value, Field]:
    """Add the formulas of `nodes` to `fields`. What `fields` lacks is read from memory."""
    for node in nodes:
        if not hasattr(node.op, "formula"):
            raise Declined(f"{node} needs a kernel of its own")
        for value in node.inputs:
            if value not in fields:
                if value.constant is None and value not in steps.places:
                    raise Declined(f"{node} reads a value that the kernel does not keep")
                fields[value] = steps.field(value)
        results = node.op.fields((fields[value] for value in node.inputs), node.outputs[0].dtype)
        if any(value.dtype.is_integer for value in node.inputs[1:]):  # indices or zero points
            results = [_answering(node, result, steps) for result in results]
        fields.update((v, x.astype(v.dtype)) for v, x in zip(node.outputs, results, strict=False))
    return fields


def _answering(node: Node, field: Field, steps: Steps) -> Field:
    """The same field. Those of its checks that no earlier op answers for are the node's."""

    def element(at: At) -> Expr:
        for expr in walk([field[at]]):
            if isinstance(expr, Check):
                steps.checkers.setdefault(expr.fault, node)
        return field[at]

    return Field(field.shape, element)
