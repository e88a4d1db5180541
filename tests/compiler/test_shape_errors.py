"""An error leads with the input and its numbers, and suggests shapes that do work."""

import pickle
import re

import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.compiler.factory import ProgramFactory
from opweld.errors import blaming
from opweld.frontends.instance import instance
from opweld.ir.signature import Signature
from tests.frontends.onnx.writing import model
from tests.helpers import build, normal

# As in a feature pyramid, the sum needs sizes that are multiples of the stride.
PYRAMID = """(float[n, 1, unk__1, unk__2] x) => (y) {
    small = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (x)
    large = Resize (small, , scales)
    %s
}"""
SUM, COUNTED = "y = Add (x, large)", "sum = Add (x, large) \n y = NonZero (sum)"
BROADCAST = "(float[a, 3] x, float[b, 3] z) => (float[c, 3] y) { y = Add (x, z) }"


def pyramid(end=SUM):
    return opweld.compile(model(PYRAMID % end, scales=np.array([1, 1, 8, 8], np.float32)))


def message(program, feed, **more):
    with pytest.raises(opweld.OpweldError) as error:
        program.run(feed, **more)
    return str(error.value)


@pytest.mark.parametrize("end", [SUM, COUNTED])
@pytest.mark.parametrize(
    ("shape", "nearest"),
    [
        ((1, 1, 20, 16), [[1, 1, 16, 16], [1, 1, 24, 16]]),
        ((2, 1, 20, 35), [[2, 1, 16, 32], [2, 1, 24, 40]]),
        ((1, 1, 5, 16), [[1, 1, 8, 16]]),
    ],
)
def test_the_nearest_shapes_work(end, shape, nearest):
    program = pyramid(end)
    text = message(program, {"x": normal(*shape)})
    assert text.startswith(f"input 'x' has shape {list(shape)}, where") and "unk__" not in text
    assert ": Add:" not in text
    assert re.search("the nearest shapes? that works? (is|are) (.*)", text)[2] == " and ".join(
        map(str, nearest)
    )
    program.freeze()
    for each in nearest:
        program.run({"x": normal(*each)})


@pytest.mark.parametrize("end", [SUM, COUNTED])
def test_a_frozen_program_names_the_node_and_the_shapes_that_it_can_run(end):
    program = pyramid(end)
    program.freeze()
    assert re.search(
        r"input 'x' has shape \[1, 1, 20, 16\], where Add '\w+' needs equal sizes, but gets "
        r"(16 and 20|20 and 16); the nearest shapes that work are \[1, 1, 16, 16\] and",
        message(program, {"x": normal(1, 1, 20, 16)}),
    )


def test_a_distant_limit_is_found():
    text = "(float[n] x) => (y) { n = Shape (x) \n p = Slice (table, zero, n) \n y = Add (x, p) }"
    program = opweld.compile(model(text, table=normal(512), zero=[0]))
    assert message(program, {"x": normal(5000)}).endswith("the nearest shape that works is [512]")


def test_a_graph_advises_once_even_when_blamed_or_pickled():
    pool = ops.MaxPool(kernel=[4], strides=[1], pads_begin=[0], pads_end=[0], data_format="NCX")
    program = opweld.compile(build(pool, normal(1, 1, 9), shapes=[(1, 1, "n")])[0])
    with pytest.raises(opweld.OpweldError) as error, blaming("culprit"):
        program.run({"x0": normal(1, 1, 2)})
    text = str(pickle.loads(pickle.dumps(error.value)))
    assert text.startswith("culprit: input 'x0' has shape [1, 1, 2], where MaxPool needs a size")
    assert text.endswith("is [1, 1, 4]") and text.count("nearest") == 1


def test_mismatches_have_numbers_and_no_made_up_names():
    assert message(pyramid(), {"x": normal(1, 2, 8, 8)}).endswith("the model takes [n, 1, ?, ?]")
    text = message(opweld.compile(model(BROADCAST)), {"x": normal(2, 3), "z": normal(4, 3)})
    assert text.startswith(
        "input 'z' has shape [4, 3], but the model takes [2, 3] when input 'x' has shape [2, 3]"
    )


def test_a_run_that_gets_a_second_program_logs_numbers_and_seeks_no_advice(caplog, monkeypatch):
    monkeypatch.setattr(Signature, "advice", None)
    text = "(float[n] x) => (y) { n = Shape (x) \n y = Slice (table, zero, n) }"
    program = opweld.compile(model(text, table=normal(8), zero=[0]))
    assert program.run({"x": normal(11)})["y"].shape == (8,)
    why = "input 'x' has shape [11], where Slice 'y' needs a size of at most 8, but gets 11"
    assert caplog.messages == [f"compiling a program for this run, since {why}"]


def test_a_wrong_guess_is_not_called_a_mismatch(caplog):
    source = model(
        """(float[n] x) => (y) {
        n = Size (x)
        c = Equal (n, one)
        y = If (c) <
            then_branch = yes () => (z) { z = Unsqueeze (x, axes) },
            else_branch = no () => (z) { z = Exp (x) }>
    }""",
        one=1,
        axes=[0],
    )
    program = opweld.compile(source)
    assert [program.run({"x": normal(n)})["y"].ndim for n in (1, 5)] == [2, 1]
    assert "where If 'y' needs another case than the one that was compiled" in caplog.text


def test_bad_data_in_a_second_program_gets_no_advice_on_shapes():
    text = """(float[n] x, int64[1] i) => (y) {
        n = Shape (x) \n p = Slice (table, zero, n) \n y = Gather (p, i) }"""
    program = opweld.compile(model(text, table=normal(8), zero=[0]))
    found = message(program, {"x": normal(11), "i": [50]})
    assert "Gather" in found and "nearest" not in found


def test_mistyped_names_are_reported_before_compiling(monkeypatch):
    program, x, one_row = opweld.compile(model(BROADCAST)), normal(4, 3), normal(1, 3)
    monkeypatch.setattr(ProgramFactory, "_compiled", None)
    assert "no input 'zz' (did you mean 'z'?)" in message(program, {"x": x, "zz": one_row})
    assert "no output 'yy'" in message(program, {"x": x, "z": one_row}, out={"yy": x.copy()})
    for source in (model(BROADCAST), build(ops.ReLU(), x)[0]):
        with pytest.raises(opweld.OpweldError, match="no input 'zz'"):
            opweld.compile(source, constants={"zz": one_row})


@pytest.mark.parametrize(
    ("node", "indices", "ending"),
    [
        ("Gather (pooled, i)", [99], "each must be from -5 to 4"),
        ("GatherND (pooled, i)", [[99]], "out of range for [5, 3]"),
        ("ScatterND (pooled, i, row)", [[99]], "out of range for [5, 3]"),
    ],
)
def test_an_index_error_has_the_numbers_of_the_run(node, indices, ending, tmp_path):
    indices = np.array(indices)
    text = f"""(float[unk__1, 3] x, int64{list(indices.shape)} i) => (y) {{
        pooled = Slice (x, zero, far, zero, two) \n y = {node} }}"""
    numbers = {"zero": [0], "far": [2**62], "two": [2], "row": normal(1, 3)}
    program = opweld.compile(model(text, **numbers))
    program.save(tmp_path / "saved")
    for each in program, opweld.load(tmp_path / "saved"):
        assert message(each, {"x": normal(9, 3), "i": indices}).endswith(ending)


def test_verifying_leads_with_the_input_too():
    source = model(PYRAMID % SUM, scales=np.array([1, 1, 8, 8], np.float32))
    with pytest.raises(opweld.OpweldError, match=r"^input 'x' has shape \[1, 1, 20, 16\], where"):
        instance(source, {"x": normal(1, 1, 20, 16)})


def test_a_program_prints_without_made_up_names():
    assert "f32[n, 1, x[2], x[3]]" in repr(pyramid()) and "unk__" not in repr(pyramid())
