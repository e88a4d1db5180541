import pickle

import numpy as np
import pytest

import opweld
from opweld import ops
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, build, normal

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


def unpickled(array, folder):
    """Only a large array stays in the pickle's bytes."""
    array = pickle.loads(pickle.dumps(np.resize(array, 8000), protocol=4))
    return np.broadcast_to(array[:8], (4, 8)), array


def mapped(array, folder):
    np.save(folder / "bias.npy", array)
    return np.load(folder / "bias.npy", "r"), np.load(folder / "bias.npy", "r+")


@pytest.mark.parametrize("form", [as_it_is, broadcast, folded, over_a_bytearray, unpickled, mapped])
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


def test_weights_are_joined_once():
    halves = normal(64, 96), normal(64, 96) + 1
    graph, feed = build(lambda x: x @ ops.Concat(axis=1)(*halves), normal(5, 64))
    program = opweld.compile(graph)
    assert_close(program.run(feed)["y0"], feed["x0"] @ np.hstack(halves))
    assert len(program.profile(feed).steps) == 1


def test_a_constant_is_joined_to_an_input_on_every_run():
    front = normal(64, 96)
    graph, feed = build(lambda x: ops.Concat(axis=0)(front, x @ front) @ front.T, normal(5, 64))
    program = opweld.compile(graph)
    for x in feed["x0"], -feed["x0"]:
        assert_close(program.run({"x0": x})["y0"], graph.reference({"x0": x})["y0"])
