"""Depthwise convolution along rows whose width is a formula."""

from tests.frontends.onnx.writing import agree, model
from tests.helpers import normal


def test_a_width_too_intricate_to_prove_a_position_within():
    text = """(float[1, 4, n] x) => (float[1, 4, ?] y) {
        a, b, c = Split <axis = 2, num_outputs = 3> (x)
        y = Conv <group = 4, pads = [2, 2]> (c, w) }"""
    agree(model(text, w=normal(4, 1, 5)), *({"x": normal(1, 4, n)} for n in (3, 8, 100)))
