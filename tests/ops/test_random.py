"""The random ops: their statistics, and that only the key and the position decide their bits."""

import math

import numpy as np
import pytest

from opweld import OpweldError, ops
from opweld.tensor.dims import Symbol
from tests.helpers import build, compile_for, run

KEY, COUNT = np.array([7, 0, 0]), 1 << 18


def distance(samples, cdf):
    """The Kolmogorov-Smirnov statistic. A true sample exceeds 1.95 once in a thousand."""
    steps = (np.arange(samples.size) + 0.5) / samples.size
    return abs(cdf(np.sort(samples.astype(np.float64))) - steps).max() * math.sqrt(samples.size)


def correlation(a, b):
    """In standard errors."""
    return abs(np.corrcoef(a, b)[0, 1]) * math.sqrt(a.size)


@pytest.mark.parametrize(("dtype", "bits"), [("f32", 24), ("f64", 53)])
def test_uniform(dtype, bits):
    x = run(lambda key: ops.RandomUniform(shape=[COUNT])(key, dtype=dtype), KEY)
    assert x.min() >= 0 and x.max() < 1 and distance(x, lambda x: x) < 1.95
    assert abs((x * 2.0**bits % 2).mean() - 0.5) < 0.005 and not (x * 2.0**bits % 1).any()
    assert all(correlation(x[lag:], x[:-lag]) < 4 for lag in (1, 2, 4, 8, 256))


def test_normal():
    x = run(ops.RandomNormal(shape=[COUNT]), KEY)
    assert distance(x, np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)) < 1.95
    assert 4 < abs(x).max() < 6.6 and correlation(x[1:] ** 2, x[:-1] ** 2) < 4


def test_each_half_of_each_number_of_the_key_counts():
    program = compile_for(build(ops.RandomUniform(shape=[4096]), KEY)[0])
    changes = np.concatenate([np.eye(3, dtype=np.int64) * step for step in (1, 2**32, -(2**62))])
    first, *others = (program.run({"x0": KEY + change})["y0"] for change in (0, *changes))
    assert all(correlation(first, other) < 4 for other in others)


@pytest.mark.parametrize("kind", [ops.RandomUniform, ops.RandomNormal])
def test_the_bits_depend_on_neither_threads_nor_shape(kind):
    whole, op = run(kind(shape=[40_000]), KEY), kind(shape=[Symbol("m"), Symbol("n")])
    graph, _ = build(lambda key, _: op(key), KEY, whole[None], shapes=[(3,), ("m", "n")])
    for threads in (1, 5):
        program = compile_for(graph, threads=threads)
        for shape in (0, 3), (1, 1), (7, 19), (301, 131):
            got = program.run({"x0": KEY, "x1": np.zeros(shape, np.float32)})["y0"]
            assert got.shape == shape and got.tobytes() == whole[: got.size].tobytes()


def test_a_key_holds_three_numbers():
    with pytest.raises(OpweldError, match=r"RandomNormal.*three numbers"):
        ops.RandomNormal(shape=[2])(KEY[:2])
