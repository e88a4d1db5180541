"""Greedy non-maximum suppression.

parallel for each image, and each class:                             a task
    list the boxes whose score is above the threshold                in scratch memory
    make that list a heap
    until the heap is empty or enough boxes are kept:
        take the best box from the heap
        for each vector of kept boxes, until one overlaps it too much:
            compute the intersection over union (IoU)
        keep the box if none did

The heap sorts no more boxes than are visited, and a box is compared only with those that were kept.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from opweld.formula.expr import TRUE, Expr, Load, as_load, constant
from opweld.formula.field import stored
from opweld.jit.control import Var, block, loop, repeat, when
from opweld.jit.lanes import bitmask, first_lanes
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, const, larger, select, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.kernels.sequential.nonzero import FLAGS_PER_STEP, true_positions
from opweld.kernels.sequential.sort_key import sort_key
from opweld.ops.selection import NonMaxSuppression
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, unflatten
from opweld.tensor.dtypes import boolean, f32, s32, s64
from opweld.tensor.memory import Buffer

# A heap entry is one word that orders as the boxes do: the score's key, and below it the box's
# number with these bits inverted, so that the first of equal scores is the greatest.
_NUMBER_BITS = 0xFFFFFFFF


class Rectangle(NamedTuple):
    """One box, or one in each lane."""

    left: Val
    top: Val
    right: Val
    bottom: Val

    @classmethod
    def from_corners(cls, x: Val, y: Val, other_x: Val, other_y: Val) -> Self:
        return cls(smaller(x, other_x), smaller(y, other_y), larger(x, other_x), larger(y, other_y))

    @classmethod
    def from_center(cls, x: Val, y: Val, width: Val, height: Val) -> Self:
        return cls(x - width * 0.5, y - height * 0.5, x + width * 0.5, y + height * 0.5)

    @property
    def area(self) -> Val:
        return (self.right - self.left) * (self.bottom - self.top)

    def overlaps(self, other: Self, most_iou: Val) -> Val:
        width = smaller(self.right, other.right) - larger(self.left, other.left)
        height = smaller(self.bottom, other.bottom) - larger(self.top, other.top)
        iou = width * height / (self.area + other.area - width * height)
        exceeds: Val = (width > 0) & (height > 0) & (iou > most_iou)
        return exceeds


@dataclass(frozen=True, kw_only=True)
class GreedySuppression(Kernel):
    image: Index
    category: Index
    scan: Loop  # over the boxes
    slots: Loop  # over the places in a row of `selected`
    coordinates: tuple[Expr, ...]
    centered: bool
    score: Expr
    is_candidate: Expr
    max_output: Expr
    iou_threshold: Expr
    selected: Load
    count: Load

    @property
    def tasks(self) -> Dim:
        return self.image.extent * self.category.extent

    @property
    def scratch_bytes(self) -> Dim:
        """The heap, and then an array for each side of the kept boxes."""
        return 8 * self.scan.index.extent + 4 * 4 * self.slots.index.extent

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.selected.buffer, self.count.buffer

    def describe(self) -> str:
        boxes, limit = self.scan.index.extent, self.slots.index.extent
        return f"{self.tasks} suppressions among {boxes} boxes, keeping up to {limit}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(self.image.extent), frame.value(self.category.extent)])
        scope = Emitter(frame).bind(dict(zip((self.image, self.category), at, strict=True)))
        scope.hoist([self.is_candidate, self.iou_threshold])
        for step in scope.steps(self.slots):
            step.store(Store(self.selected, constant(-1, s32)))
        heap, limit = frame.scratch.cast(s64), frame.value(self.slots.index.extent)
        after_heap = (heap + frame.value(self.scan.index.extent)).cast(f32)
        sides = [after_heap + side * limit for side in range(4)]
        wanted = smaller(scope[self.max_output], limit)
        size, count = Var(self._build_heap(scope, heap)), Var(0)

        def goes_on() -> Val:
            more: Val = (size.value > 0) & (count.value < wanted)
            return more

        with when(goes_on()), repeat(goes_on):
            number = ~heap[0] & _NUMBER_BITS
            size.value -= 1
            _sift_down(heap, heap[size.value], 0, size.value)
            box = self._box(scope, number)
            with when(~self._is_suppressed(scope, box, sides, count.value)):
                for side, value in zip(sides, box, strict=True):
                    side[count.value] = value
                scope.bind({self.slots.index: count.value}).pointer(self.selected).store(number)
                count.value += 1
        scope.pointer(self.count).store(count.value)

    def _build_heap(self, scope: Scope, heap: Pointer) -> Val:
        """Make a heap of the candidates, and return its size."""
        with block():
            size = Var(0)
            for number in true_positions(scope, self.scan, self.is_candidate):
                key = sort_key(scope.bind({self.scan.index: number})[self.score])
                heap[size.value] = key.to(s64) << 32 | ~number & _NUMBER_BITS
                size.value += 1
            with loop(0, size.value // 2) as i:
                parent = size.value // 2 - 1 - i
                _sift_down(heap, heap[parent], parent, size.value)
            return size.value

    def _box(self, scope: Scope, number: Val) -> Rectangle:
        there = scope.bind({self.scan.index: number})
        make = Rectangle.from_center if self.centered else Rectangle.from_corners
        return make(*(there[coordinate] for coordinate in self.coordinates))

    def _is_suppressed(self, scope: Scope, box: Rectangle, sides: list[Pointer], count: Val) -> Val:
        """Lanes beyond the kept boxes load as empty boxes, which overlap nothing."""
        lanes = self.slots.width
        with block():
            i, found = Var(0), Var(const(False, boolean))
            with repeat(lambda: (i.value < count) & ~found.value):
                mask = first_lanes(count - i.value, lanes)
                kept = Rectangle(*((side + i.value).load(lanes, mask) for side in sides))
                found.value = bitmask(box.overlaps(kept, scope[self.iou_threshold])).differs(0)
                i.value += lanes
            return found.value


def _sift_down(heap: Pointer, entry: Val, start: Int, size: Val) -> None:
    """Put an entry in the max-heap at `start`, or as far below it as it belongs."""
    with block():
        hole, left = Var(start), Var(2 * start + 1)
        with when(left.value < size), repeat(lambda: left.value < size):
            right = smaller(left.value + 1, size - 1)
            child = select(heap[right] > heap[left.value], right, left.value)
            left.value = size  # this ends the loop, unless the child moves up
            with when(heap[child] > entry):
                heap[hole.value] = heap[child]
                hole.value, left.value = child, 2 * child + 1
        heap[hole.value] = entry


def plan_suppression(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, NonMaxSuppression)):
        return None
    op, lanes = node.op, context.target.lanes
    assert isinstance(op, NonMaxSuppression)
    boxes = stored(context.strided(node.inputs[0]))
    scores = stored(context.contiguous_along(context.view(node.inputs[1]), (0, 1, 2)))
    max_output, iou_threshold, *score_threshold = (context.field(x)[()] for x in node.inputs[2:])
    selected, counts = (stored(context.allocate(x, range(x.rank))) for x in node.outputs)
    (image, category, number), slot = map(Index, scores.shape), Index(op.limit)
    score = scores[image, category, number]
    return [
        GreedySuppression(
            image=image,
            category=category,
            scan=Loop(number, width=FLAGS_PER_STEP, tail=lanes),
            slots=Loop(slot, width=lanes, tail=lanes),
            coordinates=tuple(boxes[image, number, i] for i in range(4)),
            centered=op.centered,
            score=score,
            is_candidate=score > score_threshold[0] if score_threshold else TRUE,
            max_output=max_output,
            iou_threshold=iou_threshold,
            selected=as_load(selected[image, category, slot]),
            count=as_load(counts[image, category]),
        )
    ]
