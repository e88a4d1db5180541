import numpy as np
import pytest

import opweld
from opweld import ops
from tests.frontends.onnx.writing import model
from tests.helpers import build

ZEROS = np.zeros((4, 8), np.float32)


def as_it_is(array, folder):
    return array, array


def broadcast(array, folder):
    return np.broadcast_to(array, (4, 8)), array


def folded(array, folder):
    return ops.Expand(shape=(4, 8))(array), array


def over_a_bytearray(array, folder):
    memory = bytearray(array)
    return np.frombuffer(memoryview(memory).toreadonly(), np.float32), np.frombuffer(memory, "f4")


def mapped(array, folder):
    np.save(folder / "bias.npy", array)
    return np.load(folder / "bias.npy", "r"), np.load(folder / "bias.npy", "r+")


@pytest.mark.parametrize("form", [as_it_is, broadcast, folded, over_a_bytearray, mapped])
def test_a_program_keeps_the_constants_that_it_was_compiled_with(form, tmp_path):
    constant, memory = form(np.ones(8, np.float32), tmp_path)
    graph, feed = build(lambda x: x + constant, ZEROS)
    program = opweld.compile(graph)
    memory[...] = 5
    assert (program.run(feed)["y0"] == 1).all()


def test_an_input_that_is_bound_is_kept_too():
    bias = np.ones(8, np.float32)
    source = model("(float[n, 8] x, float[8] bias) => (float[n, 8] y) { y = Add (x, bias) }")
    program = opweld.compile(source, {"bias": bias})
    bias[...] = 5
    assert (program.run({"x": ZEROS})["y"] == 1).all()
