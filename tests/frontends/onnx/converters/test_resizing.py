"""Resize picks the elements that ONNX Runtime picks, and gives the same sizes."""

from typing import get_args

import numpy as np
import pytest

import opweld
from opweld.frontends.decompositions.resize import Rounding
from tests.frontends.onnx.writing import agree, model, one_node

TRANSFORMS = ["asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"]
TRANSFORMS += ["tf_half_pixel_for_nn", "align_corners", "tf_crop_and_resize"]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(1, 1, *shape)


def every_rounding(transform, shape, operands, **weights):
    """A Resize of `x` for each way to round, and for each of the scales or sizes in `operands`."""
    nodes = [
        f'Resize <coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">'
        f" (x, roi, {operand})"
        for rounding in get_args(Rounding)
        for operand in operands
    ]
    outputs = ", ".join(f"float[1, 1, ?, ?] y{i}" for i in range(len(nodes)))
    body = "\n".join(f"y{i} = {node}" for i, node in enumerate(nodes))
    roi = np.float32([0, 0, 0, 0.1, 1, 1, 1, 0.7])
    return model(f"(float[{shape}] x) => ({outputs}) {{ {body} }}", 19, roi=roi, **weights)


def test_a_third_takes_every_third_element():
    source, feed = one_node(
        "Resize",
        {"x": ramp(1, 9), "roi": None, "scales": np.float32([1, 1, 1, 1 / 3])},
        fixed=["scales"],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    assert opweld.compile(source).run(feed)["y"].ravel().tolist() == [0, 3, 6]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_scales_that_f32_cannot_hold(transform):
    scales = {f"s{i}": np.float32([1, 1, 1, s]) for i, s in enumerate([1 / 3, 0.6, 1.2, 1.3])}
    agree(every_rounding(transform, "1, 1, 1, 30", scales, **scales), {"x": ramp(1, 30)})


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_sizes_of_a_free_axis(transform):
    source = every_rounding(transform, "1, 1, 1, n", [", sizes"], sizes=[1, 1, 1, 6])
    lengths = [n for n in (*range(1, 60), 333, 1000) if n != 6 or "crop" not in transform]
    program = agree(source, *({"x": ramp(1, n)} for n in lengths))
    assert program.explanation is program.general.explanation


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scale", [1.25, 1.3])
def test_scales_that_change_no_size_change_nothing(mode, scale):
    inputs = {"x": ramp(2, 3), "roi": None, "scales": np.float32([1, 1, scale, scale])}
    source, _ = one_node(
        "Resize", inputs, fixed=["scales"], free={"x": [1, 1, "h", "w"]}, mode=mode
    )
    agree(source, *({"x": ramp(*shape)} for shape in [(2, 3), (3, 10)]))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize(
    ("shape", "sizes"), [((6, 9), (7, 7)), ((10, 15), (7, 11)), ((6, 3), (5, 5))]
)
def test_a_kept_aspect_ratio(policy, shape, sizes):
    inputs = {"x": ramp(*shape), "roi": None, "scales": None, "sizes": np.array(sizes)}
    agree(
        *one_node("Resize", inputs, fixed=["sizes"], axes=[2, 3], keep_aspect_ratio_policy=policy)
    )


def test_antialiasing_skips_an_axis_that_keeps_its_size():
    inputs = {"x": ramp(4, 9), "roi": None, "scales": np.float32([1, 1, 1.1, 0.6])}
    agree(*one_node("Resize", inputs, fixed=["scales"], mode="linear", antialias=1))


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_interpolating_integers(dtype, antialias):
    inputs = {"x": dtype([[[[0, 101, 200]]]]), "roi": None, "scales": None, "sizes": [1, 1, 2, 7]}
    agree(*one_node("Resize", inputs, fixed=["sizes"], mode="linear", antialias=antialias))


@pytest.mark.parametrize("axis", range(4))
def test_repeating_pixels_of_an_empty_image(axis):
    x = np.ones([0 if at == axis else 3 for at in range(4)], np.float32)
    source, feed = one_node(
        "Resize",
        {"x": x, "roi": None, "scales": np.float32([1, 1, 2, 2])},
        fixed=["scales"],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    assert opweld.compile(source).run(feed)["y"].shape == x.repeat(2, 2).repeat(2, 3).shape
