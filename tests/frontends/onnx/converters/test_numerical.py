"""Det, BitCast, MelWeightMatrix and the scatters that average."""

import numpy as np
import onnx
import pytest

import opweld
from tests.frontends.onnx.writing import agree, model, one_node
from tests.helpers import normal


def test_det_of_any_size():
    source, _ = one_node("Det", {"x": normal(1, 2, 2)}, free={"x": ("b", "n", "n")})
    shapes = (3, 1, 1), (2, 3, 3), (1, 19, 19), (0, 4, 4)
    program = agree(source, *({"x": normal(*shape)} for shape in shapes))
    assert program.explanation is program.general.explanation
    assert program.run({"x": normal(2, 0, 0)})["y"].tolist() == [1, 1]
    special = [[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]], [[0, 1], [np.nan, 1]]]
    np.testing.assert_array_equal(program.run({"x": np.float32(special)})["y"], [-1, 0, 0, np.nan])
    with pytest.raises(opweld.OpweldError, match="Det"):
        opweld.compile(one_node("Det", {"x": normal(2, 3)})[0])


@pytest.mark.parametrize("fixed", [(), ("x",)])
@pytest.mark.parametrize(("old", "new"), [("f2", "i2"), ("u2", "f2"), ("f4", "u4"), ("i8", "f8")])
def test_bit_cast_keeps_every_bit(old, new, fixed):
    """Random bits include denormals and signalling NaNs."""
    x = np.random.default_rng(0).integers(0, 256, (3, 8 * 1001), np.uint8).view(old)
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(new))
    source, feed = one_node("BitCast", {"x": x}, opset=26, fixed=fixed, free={"x": "mn"}, to=to)
    got = opweld.compile(source).run(feed)["y"]
    assert (got.dtype, got.shape, got.tobytes()) == (new, x.shape, x.tobytes())


def test_bit_cast_between_other_ops():
    text = """(float16[m, n] x) => (float16[n, m] y) {
        third = Div(x, three)
        turned = Transpose(third)
        bits = BitCast <to = 5> (turned)
        next = Add(bits, one)
        cast = BitCast <to = 10> (next)
        y = Neg(cast)
    }"""
    program = opweld.compile(model(text, 26, three=np.float16(3), one=np.int16(1)))
    for x in (normal(3, 19).astype(np.float16), np.ones((0, 2), np.float16)):
        expected = -((x / np.float16(3)).T.view(np.int16) + 1).view(np.float16)
        np.testing.assert_array_equal(program.run({"x": x})["y"], expected, strict=True)


def test_bit_cast_needs_one_width():
    with pytest.raises(opweld.OpweldError, match=r"BitCast.*width"):
        opweld.compile(one_node("BitCast", {"x": normal(2)}, opset=26, to=7)[0])


def test_mel_weights_of_any_size():
    text = """(float[b] bands, float[l] frame, int64 rate, float low, float high) => (float[?, ?] y)
    { count = Size(bands) length = Size(frame) y = MelWeightMatrix(count, length, rate, low, high) }
    """

    def feed(bands, length, rate, low, high):
        edges = {"low": np.array(low, np.float32), "high": np.array(high, np.float32)}
        return {"bands": normal(bands), "frame": normal(length), "rate": np.array(rate)} | edges

    usual = (80, 400, 16000, 0, 8000), (13, 510, 44100, 133.3, 7600), (40, 16, 8000, 20, 3000)
    program = agree(model(text), *(feed(*sizes) for sizes in (*usual, (0, 1, 100, 0, 20))))
    assert program.explanation is program.general.explanation
    for rate, low, high in (8000, 0, 6000), (0, 0, 0), (8000, -5, 100), (8000, 0, np.nan):
        with pytest.raises(opweld.OpweldError, match=r"MelWeightMatrix.*edges"):
            program.run(feed(4, 16, rate, low, high))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_mean_of_integers_does_not_overflow(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, updates = (rng.integers(limits.min, limits.max, n, dtype) for n in (9, 20))
    inputs = {"x": x, "places": rng.integers(0, 8, 20), "updates": updates}
    free = {"x": "n", "places": "k", "updates": "k"}
    source, feed = one_node("ScatterElements", inputs, opset=29, free=free, reduction="mean")
    groups = [[int(x[i]), *updates[inputs["places"] == i].tolist()] for i in range(9)]
    assert opweld.compile(source).run(feed)["y"].tolist() == [sum(g) // len(g) for g in groups]
