import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import opweld
from opweld import OpweldError
from tests.helpers import assert_close, normal


def model(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)


GROWING = model("""g (float[b,2,p,3] past, float[b,2,n,3] x, int64[1] at)
        => (float[b,2,t,3] present, float[b,2,1,3] y) {
    present = Concat <axis = 2> (past, x)
    sums = CumSum (present, axis)
    y = Gather <axis = 2> (sums, at)
}""")
GROWING.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "axis"))
SCATTERED = model("""g (float[5,3] past, float[1,3] x, int64[1,1] at)
        => (float[5,3] present, float[1,1] y) {
    present = ScatterND (past, at, x)
    y = ReduceSum (present)
}""")
RECURRENT = model("""g (float[b,3] past, float[b,3] x) => (float[b,3] present, float[b,3] y) {
    present = Add (past, x)
    y = Neg (past)
}""")
PAIR = {"past": "present"}


def step(program, state, x, at=-1, **options):
    return program.run({"x": x, "at": np.array([at])}, state=state, **options)["y"]


@pytest.fixture(scope="module")
def program():
    return opweld.compile(GROWING, state=PAIR)


def test_a_concatenation_grows_in_place(program):
    state, x, addresses = program.new_state(), normal(2, 2, 200, 3), set()
    assert (list(program.inputs), list(program.outputs), len(state)) == (["x", "at"], ["y"], 0)
    for start, stop in [(0, 3), (3, 3), *((i, i + 1) for i in range(3, 200))]:
        assert_close(
            step(program, state, x[:, :, start:stop]), x[:, :, :stop].sum(2, keepdims=True)
        )
        addresses.add(state.tensors["past"].address)
    np.testing.assert_array_equal(state["past"], x)
    assert state.length == 200 and len(addresses) < 9
    assert "1 updated in place" in program.explain()


@pytest.mark.parametrize("twin", [opweld.State.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_cutting_copying_and_resetting(program, twin):
    state, x = program.new_state(), normal(1, 2, 9, 3)
    step(program, state, x[:, :, :6])
    other = twin(state)
    state.truncate(2)
    step(program, state, x[:, :, 8:])
    step(program, other, x[:, :, 6:])
    np.testing.assert_array_equal(state["past"], x[:, :, [0, 1, 8]])
    np.testing.assert_array_equal(other["past"], x)
    state.reset()
    assert_close(step(program, state, normal(3, 2, 1, 3)), normal(3, 2, 1, 3))


@pytest.mark.parametrize("past", [0, 4])
def test_a_failed_run_changes_nothing(program, past):
    state, x = program.new_state(), normal(1, 2, past + 1, 3)
    if past:
        step(program, state, x[:, :, :past])
    with pytest.raises(OpweldError, match="out of range"):
        step(program, state, normal(1 if past else 5, 2, 50, 3), at=99)
    with pytest.raises(OpweldError, match="out"):
        step(program, state, x, out={"y": np.empty(1)})
    step(program, state, x[:, :, past:])
    np.testing.assert_array_equal(state["past"], x)


def test_threads_each_have_a_conversation_or_take_turns(program):
    shared, one = program.new_state(), np.ones((1, 2, 1, 3), np.float32)

    def talk(state):
        return [step(program, state, one).max() for _ in range(100)][-1]

    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(talk, [program.new_state(), program.new_state(), shared, shared]))
    assert ends[:2] == [100, 100] and max(ends[2:]) == shared.length == 200


def test_a_scatter_updates_in_place():
    program = opweld.compile(SCATTERED, state=PAIR)
    state, x = program.new_state(), normal(5, 3)
    for at in range(5):
        y = program.run({"x": x[at : at + 1], "at": [[at]]}, state=state)["y"]
        assert_close(y, x[: at + 1].sum(keepdims=True))
    assert len(program.steps) == 2
    np.testing.assert_array_equal(state["past"], x)


def test_a_recurrent_state_begins_as_given():
    program, x = opweld.compile(RECURRENT, state=PAIR), normal(2, 3)
    state = program.new_state({"past": x})
    for count in (1, 2, 3):
        assert_close(program.run({"x": x}, state=state)["y"], -count * x)
    with pytest.raises(OpweldError, match="does not grow"):
        state.truncate(0)
    state.reset()
    np.testing.assert_array_equal(state["past"], x)


def test_a_saved_or_pickled_program_keeps_its_state(program, tmp_path):
    program.save(tmp_path / "a.opweld")
    state, x = program.new_state(), normal(1, 2, 2, 3)
    for each in (program, opweld.load(tmp_path / "a.opweld"), pickle.loads(pickle.dumps(program))):
        step(each, state, x)
    assert "kernels" in str(program.profile({"x": x, "at": [0]}, 0.01, state))
    np.testing.assert_array_equal(state["past"], np.tile(x, (1, 1, 3, 1)))


def test_mistakes_are_named(program):
    x, plain = normal(1, 2, 1, 3), opweld.compile(RECURRENT)
    other = opweld.compile(RECURRENT, state=PAIR).new_state()
    for message, mistake in {
        "pass state=": lambda: step(program, None, x),
        "another program's": lambda: step(program, other, x),
        "comes from the state": lambda: program.run({"past": x}, state=program.new_state()),
        "keeps no state": lambda: plain.run({"past": x, "x": x}, state=other),
        "did you mean 'past'": lambda: opweld.compile(GROWING, state={"pasts": "present"}),
        "of one type": lambda: opweld.compile(GROWING, state={"at": "present"}),
        "must be a dict": lambda: opweld.compile(GROWING, state=["past"]),
        "from 0 to 0": lambda: program.new_state().truncate(1),
        "but the model takes": lambda: program.new_state({"past": x[0]}),
    }.items():
        with pytest.raises(OpweldError, match=message):
            mistake()


def test_a_copy_grows_along_the_axis_that_was_once_empty():
    text = """g (float[p,3] past, float[n,3] x) => (float[n,3] present, float[p,3] y) {
        present = Neg (x)
        y = Neg (past)
    }"""
    program = opweld.compile(model(text), state=PAIR)
    state = program.new_state({"past": normal(0, 3)})
    program.run({"x": normal(4, 3)}, state=state)
    assert state.copy().length == state.length == 4


def test_a_cache_of_fixed_size_cannot_be_cut():
    text = """<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[1,1,8] x, float[1,1,4,8] k, float[1,1,4,8] v, int32[1] last)
        => (float[1,1,8] y, float[1,1,4,8] keys, float[1,1,4,8] values) <int32 total = {4}> {
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
            (x, x, x, k, v, last, total)
    }"""
    program = opweld.compile(onnx.parser.parse_model(text), state={"k": "keys", "v": "values"})
    state, x = program.new_state(), normal(1, 1, 8)
    program.run({"x": x, "last": np.int32([0])}, state=state)
    with pytest.raises(OpweldError, match="does not grow"):
        state.truncate(1)
    assert_close(program.run({"x": x, "last": np.int32([1])}, state=state)["y"], x)
    assert "2 updated in place" in program.explain()
