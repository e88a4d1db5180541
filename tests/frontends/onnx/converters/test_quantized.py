import numpy as np
import pytest

from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import normal


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("depth", [96, 70])
@pytest.mark.parametrize("zero_points", [False, True])
def test_matmul_n_bits(bits, depth, zero_points):
    rng, columns, blocks = np.random.default_rng(0), 21, 3
    inputs = {
        "a": normal(2, 5, depth),
        "b": rng.integers(0, 256, (columns, blocks, 32 * bits // 8), np.uint8),
        "scales": normal(columns, blocks),
        "zeros": rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8),
        "order": None,
        "bias": normal(columns),
    }
    inputs["zeros"] = inputs["zeros"] if zero_points else None
    fixed = [name for name, array in inputs.items() if name != "a" and array is not None]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    program = agree(*one_node("com.microsoft.MatMulNBits", inputs, fixed=fixed, **sizes))
    assert depth % 32 or f"f32 x u{bits}" in program.explain()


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
