import numpy as np
import pytest

from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import normal


def test_qlinear_conv_with_a_bias_and_scales_by_channel():
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.integers(0, 256, (1, 5, 7, 7), np.uint8),
        "x_scale": np.float32(2**-4),
        "x_zero": np.uint8(130),
        "w": rng.integers(-60, 60, (9, 5, 3, 3), np.int8),  # small enough for the peer to be exact
        "w_scale": np.exp2(-5 - np.arange(9) % 3).astype(np.float32),
        "w_zero": np.zeros(9, np.int8),
        "y_scale": np.float32(0.5),
        "y_zero": np.uint8(100),
        "bias": rng.integers(-9000, 9000, 9, np.int32),
    }
    program = agree(*one_node("QLinearConv", inputs, fixed=list(inputs)[1:], pads=[1, 1, 1, 1]))
    assert "x s8" in program.explain()


def test_dynamic_quantisation_of_all_zeros():
    agree(*one_node("DynamicQuantizeLinear", {"x": np.zeros(9, np.float32)}, ("y", "s", "z")))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_dynamic_quantisation_answers_for_any_value(bad):
    source, feed = one_node("DynamicQuantizeLinear", {"x": np.float32([1, bad, -2, 3])}, "ysz")
    agree(source, feed, {"x": np.float32([bad] * 4)})


@pytest.mark.parametrize(("scale", "zero"), [([0.5, 0, 0], [3, 3, 3]), (0, 3)])
@pytest.mark.parametrize("codes", [np.uint8, np.int8])
def test_a_pruned_channel_has_a_scale_of_zero(scale, zero, codes):
    inputs = {"x": np.float32([[1, 0, -1], [0, 2, 0]]), "s": np.float32(scale), "z": codes(zero)}
    agree(*one_node("QuantizeLinear", inputs, fixed="sz"))


def test_qlinear_where():
    scales = np.float32([0.5, 0.25, 1])
    inputs = {"c": [True, False, True], "a": np.uint8([2, 40, 250]), "as": scales[0]}
    inputs |= {"az": np.uint8(10), "b": np.uint8([[8], [100]]), "bs": scales[1], "bz": np.uint8(4)}
    agree(*one_node("com.microsoft.QLinearWhere", inputs | {"s": scales[2], "z": np.uint8(9)}))


def test_qgemm_scales_its_bias_and_may_give_floats():
    rng = np.random.default_rng(0)
    inputs = {"a": rng.integers(0, 256, (7, 3), np.uint8), "as": np.float32(0.1), "az": np.uint8(9)}
    inputs |= {"b": rng.integers(-60, 60, (7, 5), np.int8), "bs": normal(5)}
    inputs |= {"bz": np.zeros(5, np.int8), "c": rng.integers(-9000, 9000, (3, 5), np.int32)}
    agree(*one_node("com.microsoft.QGemm", inputs, transA=1, alpha=0.5))
