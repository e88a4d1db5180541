"""Ops that select elements by their values. The size of each result is an attribute."""

import numpy as np

from opweld.errors import require
from opweld.ir.graph import TensorType
from opweld.ir.op import Op
from opweld.ir.ports import Ports
from opweld.tensor.dims import Dim, Shape
from opweld.tensor.dtypes import ALL, Array, s32
from opweld.tensor.shapes import may_fit, may_match, show


class NonZero(Op):
    """The coordinates of the first `count` elements that are not zero, as [rank, count].

    They come in row-major order, and NaN is not zero. If there are too few, zeros follow them.
    """

    ports = Ports("src: T -> dst: s64", T=ALL)
    count: Dim

    def output_shape(self, src: TensorType) -> Shape:
        require(may_fit(0, self.count), f"count is {self.count}; it cannot be negative")
        return (src.rank, self.count)

    def reference(self, src: Array) -> Array:
        assert isinstance(self.count, int)
        found = np.argwhere(src)[: self.count]
        return np.pad(found, [(0, self.count - len(found)), (0, 0)]).T


class NonMaxSuppression(Op):
    """For each image and class, go through the boxes by falling score, and keep each whose
    intersection over union with every box kept so far is at most `iou_threshold`.

    `boxes` [images, n, 4] are two opposite corners or, if `centered`, a centre and a size. `scores`
    are [images, classes, n]; equal ones keep their order, and NaN ranks first. The other inputs are
    scalars. Only scores above `score_threshold` count, and at most `max_output` boxes are kept.
    `selected` [images, classes, limit] holds the numbers of the first `limit` of them, and then -1.
    `counts` [images, classes] says how many it holds.
    """

    ports = Ports(
        "boxes: f32, scores: f32, max_output: s64, iou_threshold: f32, score_threshold?: f32"
        " -> selected: s32, counts: s64"
    )
    limit: Dim
    centered: bool = False

    def check(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> None:
        fits = scores.rank == 3 and may_match(boxes.shape, (*scores.shape[::2], 4))
        shapes = f"boxes are {show(boxes.shape)} and scores {show(scores.shape)}"
        require(fits, f"{shapes}; they must be [images, n, 4] and [images, classes, n]")
        require(may_fit(boxes.shape[1], s32.limits[1]), f"{shapes}; n must be less than 2^31")
        require(may_fit(0, self.limit), f"limit is {self.limit}; it cannot be negative")
        for port, tensor in zip(self.ports.inputs[2:], scalars, strict=False):
            require(tensor.rank == 0, f"{port.name} is {show(tensor.shape)}; it must be a scalar")

    def output_shape(self, boxes: TensorType, scores: TensorType, *_: TensorType) -> list[Shape]:
        return [(*scores.shape[:2], self.limit), scores.shape[:2]]

    def reference(
        self, boxes: Array, scores: Array, most: Array, most_iou: Array, floor: Array | None = None
    ) -> list[Array]:
        assert isinstance(self.limit, int)
        selected = np.full((*scores.shape[:2], self.limit), -1)
        for image, category in np.ndindex(scores.shape[:2]):
            row, (low, high) = scores[image, category], self._corners(boxes[image])
            waiting = np.lexsort([-row, ~np.isnan(row)])
            waiting = waiting if floor is None else waiting[row[waiting] > floor]
            for slot in range(min(int(most), self.limit)):
                if len(waiting):
                    selected[image, category, slot], rest = waiting[0], waiting[1:]
                    waiting = rest[~(_iou(low, high, waiting[0])[rest] > most_iou)]
        return [selected, (selected >= 0).sum(-1)]

    def _corners(self, boxes: Array) -> tuple[Array, Array]:
        """In f32, since its rounding decides which side of the threshold an overlap is on."""
        a, b = np.split(boxes.astype(np.float32), 2, axis=1)
        return (a - b / 2, a + b / 2) if self.centered else (np.minimum(a, b), np.maximum(a, b))


def _iou(low: Array, high: Array, box: int) -> Array:
    """The intersection over union of one box with each box. It is NaN where they do not meet."""
    with np.errstate(all="ignore"):
        sides = np.minimum(high, high[box]) - np.maximum(low, low[box])
        shared, areas = np.where(sides > 0, sides, np.nan).prod(1), (high - low).prod(1)
        return np.asarray(shared / (areas + areas[box] - shared))
