"""RoiAlign, DeformConv, Col2Im and MaxUnpool agree with ONNX Runtime, at sizes that stay free."""

import numpy as np
import pytest

import opweld
from tests.frontends.onnx.node_cases import by_onnx_evaluator
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import assert_close, normal

FREE_BOXES = {"x": ("n", "c", "h", "w"), "boxes": ("r", 4), "images": ("r",)}


def agree_in_one_program(source, *feeds):
    program = agree(source, *feeds)
    assert program.explanation is program.general.explanation
    return program


def regions(shape, count):
    """Some boxes lie partly or wholly outside the image, and some are back to front."""
    rng = np.random.default_rng(count)
    corners = rng.uniform(-9, 2 * max(shape[2:]) + 2, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(-3, 25, (count, 2))]).astype(np.float32)
    return {"x": normal(*shape), "boxes": boxes, "images": rng.integers(0, shape[0], count)}


@pytest.mark.parametrize(
    ("opset", "mode", "ratio", "shift"),
    [
        (10, "avg", 0, None),
        (10, "max", 2, None),
        (16, "avg", 3, None),
        (16, "max", 0, "output_half_pixel"),
        (16, "avg", 0, "half_pixel"),
        (16, "max", 0, None),
    ],
)
def test_roi_align(opset, mode, ratio, shift):
    feeds = [regions((2, 43, 7, 9), 40), regions((1, 1, 1, 1), 9), regions((3, 5, 4, 2), 0)]
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": shift}
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    source, _ = one_node("RoiAlign", feeds[0], opset=opset, free=FREE_BOXES, **attributes, **bins)
    agree_in_one_program(source, *feeds)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_box_far_larger_than_the_image(mode):
    boxes = np.float32([[-300, -200, 150, 90], [-1.25, -1.25, 3, 3]])
    feed = {"x": -abs(normal(1, 3, 4, 5)), "boxes": boxes, "images": np.int64([0, 0])}
    program = agree(one_node("RoiAlign", feed, mode=mode, output_width=2)[0], feed)
    vast = program.run(feed | {"boxes": np.float32([[-1e15, -1e15, 1e15, 1e15]] * 2)})
    assert abs(vast["y"]).max() < 1e-20


def test_bad_boxes_are_errors():
    feed = regions((2, 3, 4, 5), 2) | {"boxes": np.zeros((2, 4), np.float32)}
    program = opweld.compile(one_node("RoiAlign", feed, free=FREE_BOXES)[0])
    for index in (-1, 2, 2**62):
        with pytest.raises(opweld.OpweldError, match=r"RoiAlign.*batch index"):
            program.run(feed | {"images": np.int64([0, index])})
    for edge in (np.nan, np.inf):
        with pytest.raises(opweld.OpweldError, match=r"RoiAlign.*not finite"):
            program.run(feed | {"boxes": np.float32([[0, 0, edge, 1]] * 2)})


def deformed(batch, height, width):
    positions = (height + 1 - 3) // 2 + 1, width + 3 - 2
    return {
        "x": normal(batch, 6, height, width),
        "w": normal(4, 3, 3, 2, seed=1),
        "offset": 2 * normal(batch, 36, *positions, seed=2),
        "b": normal(4, seed=3),
        "mask": normal(batch, 18, *positions, seed=4),
    }


@pytest.mark.parametrize("left_out", [(), ("b", "mask")])
def test_deform_conv(left_out):
    free = {"x": ("n", 6, "h", "w"), "offset": ("n", 36, "p", "q"), "mask": ("n", 18, "p", "q")}
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 1]}
    inputs = deformed(1, 4, 4) | dict.fromkeys(left_out)
    source, names = one_node(
        "DeformConv", inputs, opset=19, fixed=["w"], free=free, group=2, offset_group=3, **window
    )
    feeds = deformed(2, 7, 18), deformed(1, 2, 1), deformed(0, 3, 3)
    feeds[0]["offset"][0, :3, 0, 0] = np.inf, -np.inf, 1e30
    agree_in_one_program(source, *({name: feed[name] for name in names} for feed in feeds))


@pytest.mark.parametrize("space", [(9,), (3, 4, 5)])
def test_whole_offsets_shift_a_convolution(space):
    inputs = {"x": normal(2, 3, *space), "w": normal(5, 3, *[2] * len(space), seed=1)}
    offset = np.ones((2, 2 ** len(space) * len(space), *(n - 1 for n in space)), np.float32)
    source, feed = one_node("DeformConv", inputs | {"offset": offset}, opset=22)
    plain, _ = one_node("Conv", inputs, pads=[0] * len(space) + [1] * len(space))
    expected = opweld.compile(plain).run(inputs)["y"][(..., *[slice(1, None)] * len(space))]
    assert_close(opweld.compile(source).run(feed)["y"], expected)


def test_col2im_of_an_image_of_any_size():
    text = """(float[n, k, l] x, float[h, w] like) => (float[?, ?, ?, ?] y) {
        image = Shape(like)
        y = Col2Im <strides = [2, 3], dilations = [1, 2], pads = [1, 0, 2, 3]> (x, image, block)
    }"""
    feeds = [
        {"x": normal(n, 6 * c, (h // 2 + 1) * (w // 3 + 1)), "like": normal(h, w)}
        for n, c, h, w in [(2, 3, 7, 37), (1, 1, 1, 1), (0, 2, 4, 5)]
    ]
    agree_in_one_program(model(text, block=np.int64([3, 2])), *feeds)


def test_col2im_in_three_dimensions():
    """ONNX Runtime misplaces unequal pads unless the image has two dimensions."""
    inputs = {"x": normal(2, 8, 48), "image": np.int64([3, 8, 7]), "block": np.int64([2, 1, 2])}
    window = {"strides": [2, 3, 3], "dilations": [1, 2, 2], "pads": [2, 2, 2, 1, 0, 3]}
    source, feed = one_node("Col2Im", inputs, fixed=["image", "block"], **window)
    assert_close(opweld.compile(source).run(feed)["y"], *by_onnx_evaluator(source, feed))


@pytest.mark.parametrize("shape", ["", ", shape"])
def test_max_unpool_undoes_max_pool(shape):
    window = "<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0]>"
    text = f"""(float[n, c, h, w] x) => (float[?, ?, ?, ?] y) {{
        shape = Shape(x)
        peaks, places = MaxPool {window} (x)
        y = MaxUnpool {window} (peaks, places{shape})
    }}"""
    shapes = (2, 3, 7, 18), (1, 1, 1, 2), (0, 2, 3, 4)
    agree_in_one_program(model(text), *({"x": normal(*shape)} for shape in shapes))


PEAKS = {"x": normal(1, 1, 2), "places": np.int64([[[0, 3]]])}
COLUMNS = {"x": normal(1, 4, 4), "image": np.int64([3, 3]), "block": np.int64([2, 2])}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "complaint"),
    [
        ("MaxUnpool", PEAKS, {"kernel_shape": [2]}, "from 0 to 2"),
        ("MaxUnpool", PEAKS | {"places": np.int64([[[0, -1]]])}, {"kernel_shape": [3]}, "from 0"),
        ("MaxUnpool", PEAKS, {"kernel_shape": [2, 2]}, "1 positive entries"),
        ("Col2Im", COLUMNS | {"image": np.int64([3, 4])}, {}, "6 window positions"),
        ("Col2Im", COLUMNS | {"block": np.int64([-2, -2])}, {}, "must be positive"),
        ("Col2Im", COLUMNS | {"x": normal(1, 5, 4)}, {}, "multiple of the 4 taps"),
        ("DeformConv", deformed(1, 4, 4), {}, "1 group"),
        ("DeformConv", deformed(1, 4, 4), {"group": 2}, "offset is"),
        ("RoiAlign", regions((1, 1, 2, 2), 2), {"sampling_ratio": -1}, "sampling_ratio"),
        ("RoiAlign", regions((1, 1, 2, 2), 2) | {"images": np.int64([0])}, {}, "images is"),
    ],
)
def test_bad_input(op, inputs, attributes, complaint):
    source, feed = one_node(op, inputs, opset=22, **attributes)
    with pytest.raises(opweld.OpweldError, match=f"{op}.*{complaint}"):
        opweld.compile(source).run(feed)
