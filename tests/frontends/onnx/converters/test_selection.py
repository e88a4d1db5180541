"""NonZero, Compress, NonMaxSuppression and Unique, against ONNX Runtime."""

import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import normal

UNIQUE = ("y", "firsts", "inverse", "counts")


def test_nonzero_of_free_sizes():
    arrays = [normal(*shape).round() for shape in [(3, 1, 47), (0, 2, 3), (1, 1, 1), (4, 4, 4)]]
    arrays[0][0, 0, :2] = np.nan, -0.0
    source, _ = one_node("NonZero", {"x": arrays[0]}, free={"x": "abc"})
    agree(source, *({"x": x} for x in [*arrays, arrays[3] * 0]))


def test_nonzero_of_a_scalar():
    source, _ = one_node("NonZero", {"x": np.int64(3)})
    agree(source, {"x": np.array(2**40)}, {"x": np.array(0)})


@pytest.mark.parametrize("axis", [{}, {"axis": -1}])
def test_compress_with_too_few_or_too_many_flags(axis):
    sizes = (3, 7, 7), (3, 7, 2), (2, 3, 19), (2, 3, 0), (0, 3, 3)
    feeds = [{"x": normal(m, n), "flags": normal(k) > 0} for m, n, k in sizes]
    agree(one_node("Compress", feeds[0], free={"x": "mn", "flags": "k"}, **axis)[0], *feeds)


def detections(images, classes, size, most=2**63 - 1, iou=0.5, floor=-0.5):
    """Whole numbers make equal scores, empty boxes, and overlaps that equal the threshold."""
    return {
        "boxes": (normal(images, size, 4) * 2 + [0, 0, 2, 2]).round().astype(np.float32),
        "scores": (normal(images, classes, size) * 2).round() / 2,
        "most": np.array([most]),
        "iou": np.float32([iou]),
        "floor": np.float32([floor]),
    }


@pytest.mark.parametrize("centered", [0, 1])
def test_suppression_with_thresholds_that_come_at_run_time(centered):
    feeds = [detections(*shape) for shape in [(2, 3, 211), (1, 1, 1), (1, 2, 0), (0, 2, 3)]]
    feeds += [detections(2, 2, 64, most=most) for most in (-1, 0, 1, 9)]
    feeds += [detections(1, 2, 77, iou=iou) for iou in (0, 1 / 3, 1)]
    feeds += [detections(1, 2, 9, floor=floor) for floor in (-np.inf, np.inf, np.nan)]
    feeds[0]["boxes"].flat[::37], feeds[0]["boxes"].flat[::41] = np.nan, np.inf
    feeds[0]["scores"].flat[::29] = np.nan
    free = {"boxes": ("b", "n", 4), "scores": "bcn"}
    source, _ = one_node("NonMaxSuppression", feeds[0], free=free, center_point_box=centered)
    program = agree(source, *feeds)
    with pytest.raises(opweld.OpweldError, match="iou_threshold of NonMaxSuppression must be from"):
        program.run(detections(1, 1, 3, iou=1.5))


@pytest.mark.parametrize(("given", "most"), [(2, 0), (3, 4), (4, 2**63 - 1)])
def test_suppression_with_constant_or_absent_thresholds(given, most):
    inputs = dict(list(detections(2, 3, 70, most).items())[:given])
    inputs["scores"][0, 0, :2] = -np.inf, np.inf
    agree(*one_node("NonMaxSuppression", inputs, fixed=list(inputs)[2:]))


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [("f4", {}), ("i8", {"sorted": 0}), ("i1", {"axis": 1}), ("f8", {"axis": -3, "sorted": 0})],
)
def test_unique(dtype, attributes):
    shapes = (37, 2, 1), (1, 1, 1), (2, 33, 1), (4, 4, 4)
    feeds = [{"x": normal(*shape).round().astype(dtype)} for shape in shapes]
    agree(one_node("Unique", feeds[0], UNIQUE, free={"x": "abc"}, **attributes)[0], *feeds)


@pytest.mark.parametrize(
    "x",
    [
        np.float16([np.nan, 1, -np.inf, -np.nan, 0, np.inf, -0.0, -1]),
        np.uint64([2**63, 1, 2**64 - 1, 1]),
        np.array([True, False, True]),
    ],
)
def test_unique_agrees_with_numpy_where_onnx_runtime_has_no_answer(x):
    program = opweld.compile(one_node("Unique", {"x": x}, UNIQUE, free={"x": "n"})[0])
    for part in x, x[:0]:
        results = program.run({"x": part}).values()
        for got, expected in zip(results, np.unique(part, True, True, True), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
