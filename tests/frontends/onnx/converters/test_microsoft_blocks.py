"""The forms of block quantisation that ONNX Runtime's own quantiser does not write."""

import ml_dtypes
import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, one_node, peer
from tests.helpers import assert_close, normal


def packed(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def with_weights(op, inputs, fed, **attributes):
    fixed = [name for name, array in inputs.items() if name != fed and array is not None]
    return one_node(f"com.microsoft.{op}", inputs, fixed=fixed, **attributes)


def n_bits_model(depth, bits=4, zeros=None, groups=None, codes=None):
    codes = packed(21, 3, 4 * bits) if codes is None else codes
    inputs = {"a": normal(2, 5, depth), "b": codes, "scales": normal(21, 3), "zeros": zeros}
    inputs |= {"groups": groups, "bias": normal(21)}
    return with_weights("MatMulNBits", inputs, "a", K=depth, N=21, bits=bits, block_size=32)


def n_bits(*arguments, **options):
    return agree(*n_bits_model(*arguments, **options))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "zero_points"), [(96, False), (96, True), (70, True)])
def test_matmul_n_bits(bits, depth, zero_points):
    zeros = packed(21, -(-3 * bits // 8)) if zero_points else None
    assert f"f32 x u{max(bits, 4)}" in n_bits(depth, bits, zeros).explain()


@pytest.mark.parametrize("zeros", [None, normal(21, 3) + 8])
def test_rows_in_any_groups(zeros):
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(96).astype(np.int32) // 32
    assert "f32 x u4" in n_bits(96, zeros=zeros, groups=shuffled).explain()
    n_bits(96, zeros=zeros, groups=rng.integers(0, 3, 96, np.int32))


def test_groups_with_packed_zero_points():
    """ONNX Runtime 1.32 misreads these, so the same zero points as floats are the reference."""
    zeros, groups = packed(21, 2), np.arange(96, dtype=np.int32) % 3
    floats = np.stack([zeros & 15, zeros >> 4], -1).reshape(21, 4)[:, :3].astype(np.float32)
    source, feed = n_bits_model(96, zeros=zeros, groups=groups)
    expected = peer(n_bits_model(96, zeros=floats, groups=groups)[0]).run(None, feed)[0]
    assert_close(opweld.compile(source).run(feed)["y"], expected)


def test_an_omitted_projection():
    n_bits(96, codes=packed(0, 3, 16))


@pytest.mark.parametrize(("bits", "zero_points"), [(2, True), (4, True), (4, False), (8, False)])
def test_gathering_packed_rows(bits, zero_points):
    inputs = {"table": packed(50, 6 * bits), "ids": np.array([[0, -1, 7], [50, -51, 49]])}
    inputs |= {
        "scales": normal(50, 3),
        "zeros": packed(50, -(-3 * bits // 8)) if zero_points else None,
    }
    program = agree(*with_weights("GatherBlockQuantized", inputs, "ids", bits=bits, block_size=16))
    assert "[50, 48]" not in program.explain()


@pytest.mark.parametrize(("gathered", "blocked"), [(0, 0), (1, 0), (0, 1)])
def test_gathering_along_any_axis(gathered, blocked):
    blocks = (3, 40) if blocked == 0 else (40, 3)
    table, zeros = ((packed(*shape) % 16).astype(ml_dtypes.uint4) for shape in ((40, 40), blocks))
    inputs = {
        "table": table,
        "ids": np.int32([39, 2, 17]),
        "scales": normal(*blocks),
        "zeros": zeros,
    }
    axes = {"gather_axis": gathered, "quantize_axis": blocked}
    agree(*with_weights("GatherBlockQuantized", inputs, "ids", block_size=16, opset=21, **axes))
