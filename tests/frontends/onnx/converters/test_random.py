"""ONNX's random ops, held to their distributions and their ranges."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import opweld
from tests.frontends.onnx.node_cases import assert_rate
from tests.frontends.onnx.writing import agree, one_node
from tests.helpers import normal

COUNT = 100_003


def compiled(op, inputs, *outputs, **options):
    seed = 1 if op == "Dropout" else 1.0
    return opweld.compile(one_node(op, inputs, *outputs, opset=22, seed=seed, **options)[0])


def draw(op, inputs, **options):
    return compiled(op, inputs, **options).run(inputs)["y"]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.float32, -3e38, 3e38),
        (np.float32, 2.0**24 - 64, 2.0**24),
        (np.float16, 0.0, 1.0),
        (ml_dtypes.bfloat16, -1.003, 0.0),
        (np.float64, 2.0, 5.0),
    ],
)
def test_uniform_never_reaches_high(dtype, low, high):
    y = draw(
        "RandomUniformLike", {"x": np.zeros(COUNT, dtype)}, low=low, high=high, free={"x": "n"}
    )
    low, high = np.float32([low, high]).tolist()
    share = (y.astype(np.float64) - low) / (high - low)
    assert y.dtype == dtype and share.min() >= 0 and share.max() < 1
    assert_rate(share < 0.25, 0.25)


def test_normal_is_scaled_and_never_infinite():
    y = draw("RandomNormal", {}, shape=[COUNT], mean=3.0, scale=2.0)
    assert abs(y.mean() - 3) < 0.03 and abs(y.std() - 2) < 0.03
    y = draw(
        "RandomNormalLike", {"x": np.zeros((9, 11), np.int32)}, dtype=TensorProto.FLOAT16, scale=6e4
    )
    assert (y.dtype, y.shape, abs(y).max()) == (np.float16, (9, 11), 65504)


def test_bernoulli():
    chances = np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))
    program = compiled("Bernoulli", {"x": chances}, dtype=TensorProto.BOOL, free={"x": "mn"})
    y = program.run({"x": chances})["y"]
    assert y.dtype == bool and not y[:, 0].any() and y[:, 2].all()
    assert_rate(y, chances[0])
    assert program.run({"x": chances[:0]})["y"].shape == (0, 3)
    with pytest.raises(opweld.OpweldError, match="probability of Bernoulli must be from 0 to 1"):
        program.run({"x": chances * 2})


def test_multinomial():
    chances = np.float32([[0, 0.5, 0.1, 0.4, 0], [0.25, 0, 0, 0, 0.75]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 200
    program = compiled("Multinomial", {"x": logits}, sample_size=COUNT, free={"x": "mn"})
    y = program.run({"x": logits})["y"]
    assert y.dtype == np.int32 and np.take_along_axis(chances, y, 1).all()
    assert_rate(y.T[..., None] == np.arange(5), chances)
    for bad in np.nan, np.inf, -np.inf:
        with pytest.raises(opweld.OpweldError, match="Multinomial's input needs a finite number"):
            program.run({"x": np.full((1, 3), bad, np.float32)})


def test_dropout_whose_mode_and_ratio_come_at_run_time():
    def feed(ratio, training, size=COUNT):
        return {"x": normal(size), "ratio": np.array(ratio, "f4"), "training": np.array(training)}

    source, _ = one_node("Dropout", feed(0, True), ("y", "mask"), free={"x": "n"}, seed=1)
    program = agree(source, feed(0.3, False), feed(0, True), feed(0.3, True, size=0))
    y, mask = program.run(feed(0.3, True)).values()
    assert_rate(mask, 0.7)
    np.testing.assert_allclose(y, mask * normal(COUNT) / 0.7, 1e-6)
    assert (program.run(feed(0.3, True))["mask"] != mask).any()
    with pytest.raises(opweld.OpweldError, match="ratio of Dropout must be at least 0 and less"):
        program.run(feed(1, True))


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("RandomUniform", {"shape": [2], "low": 2.0}, "raise high"),
        ("RandomUniform", {"shape": [-2]}, "negative"),
        ("RandomNormal", {"shape": [2], "scale": np.inf}, "must be finite"),
        ("RandomNormal", {"shape": [2], "dtype": TensorProto.INT32}, "float type"),
    ],
)
def test_bad_attributes_are_refused(op, attributes, message):
    with pytest.raises(opweld.OpweldError, match=f"{op}.*{message}"):
        draw(op, {}, **attributes)
