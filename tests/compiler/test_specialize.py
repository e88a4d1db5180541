"""Valid input always runs, and as few programs as possible serve it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import opweld
from opweld.compiler import specialize
from opweld.compiler.specialize import KEPT_PROGRAMS
from opweld.jit import cache
from tests.frontends.onnx.writing import agree, model
from tests.helpers import normal

ADD = "(float[a, 3] x, float[b, 3] z) => (float[c, 3] y) { y = Add (x, z) }"
SUM = "(float[a, b, c] x, int64[1] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"
RESHAPE = "(float[n] x, int64[2] s) => (float[a, b] y) { r = Reshape (x, s) \n y = Neg (r) }"


def test_sizes_that_must_be_equal_become_one_symbol():
    source = model("""(float[p, 3] past, float[n, 3] new, float[total, 1] mask, float[q, 3] other)
        => (float[m, 3] y, float[p, 3] z) {
            all = Concat <axis = 0> (past, new)
            y = Mul (all, mask)
            z = Add (past, other)
        }""")
    shapes = [str(tensor) for tensor in opweld.compile(source).inputs.values()]
    assert shapes == ["f32[p, 3]", "f32[n, 3]", "f32[n + p, 1]", "f32[p, 3]"]


def test_a_free_size_of_one_broadcasts():
    agree(
        model(ADD), *({"x": normal(a, 3), "z": normal(b, 3)} for a, b in [(4, 4), (1, 5), (2, 1)])
    )


def test_sizes_that_cannot_all_be_equal_may_still_broadcast():
    text = "(float[n] x) => (float[3] y, float[4] z) { y = Add (x, u) \n z = Add (x, v) }"
    agree(model(text, u=normal(3), v=normal(4)), {"x": normal(1)})


def test_invalid_shapes_get_the_message_of_the_op():
    program = opweld.compile(model(ADD))
    with pytest.raises(opweld.OpweldError, match=r"input 'z'.*Add 'y'.*do not broadcast"):
        program.run({"x": normal(2, 3), "z": normal(4, 3)})


@pytest.mark.parametrize(
    ("start", "end", "step"), [(2, 5, 1), (-3, 99, 1), (-100, -1, 2), (4, -(2**40), -1), (0, 70, 3)]
)
def test_slices_clamp_at_every_length(start, end, step):
    bounds = {"s": [start], "e": [end], "a": [0], "d": [step]}
    source = model("(float[n] x) => (float[m] y) { y = Slice (x, s, e, a, d) }", **bounds)
    agree(source, *({"x": normal(length)} for length in (120, 1, 3, 6, 80)))


def test_a_shape_given_as_an_input():
    program = agree(model(RESHAPE), *({"x": normal(12), "s": np.array([n, -1])} for n in (3, 4, 3)))
    made = cache.statistics.total()
    assert program.run({"x": normal(30), "s": [3, -1]})["y"].shape == (3, 10)
    assert cache.statistics.total() == made  # the length stayed symbolic
    with pytest.raises(opweld.OpweldError, match="12 elements, which do not fill"):
        program.run({"x": normal(12), "s": [5, -1]})


def test_a_constant_may_decide_a_shape():
    program = opweld.compile(model(RESHAPE), constants={"s": [2, -1]})
    assert list(program.inputs) == ["x"]
    assert program.run({"x": [1, 2, 3, 4]})["y"].tolist() == [[-1, -2], [-3, -4]]


def test_a_branch_on_a_size():
    source = model(
        """(float[n] x) => (float[n] y) {
            n = Size (x)
            c = Equal (n, one)
            y = If (c) <
                then_branch = yes () => (float[n] z) { z = Neg (x) },
                else_branch = no () => (float[n] z) { z = Exp (x) }>
        }""",
        one=1,
    )
    text = agree(source, {"x": normal(1)}, {"x": normal(5)}, frozen=True).explain()
    assert "Branch" in text and "Negate" in text and "Exp" in text


def test_an_axis_as_an_input_gets_a_program_of_its_own_and_a_warning(caplog):
    assert "nothing is compiled until the first run" in opweld.compile(model(SUM)).explain()
    feeds = [{"x": normal(n, 3, 4), "axes": np.array([axis])} for n in (2, 5) for axis in (0, 2)]
    agree(model(SUM), *feeds)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "since ReduceSum 'y': input 1 must be known" in caplog.text


def test_a_frozen_program_runs_what_it_has_and_compiles_no_more():
    program, x = opweld.compile(model(SUM)), np.ones((2, 3, 4), np.float32)
    program.run({"x": x, "axes": [0]})
    program.freeze()
    assert program.run({"x": x[:1, :2], "axes": [0]})["y"].shape == (2, 4)
    with pytest.raises(opweld.OpweldError, match=r"`freeze` has forbidden compiling.*ReduceSum"):
        program.run({"x": x, "axes": [1]})


def test_a_compile_blocks_no_caller_of_another_program():
    compiling, finished = threading.Event(), threading.Event()

    def progress(done, total):
        if threading.current_thread() is not threading.main_thread():
            compiling.set()
            assert finished.wait(30)

    program, x = opweld.compile(model(SUM), progress=progress), normal(2, 3, 4)
    program.run({"x": x, "axes": [0]})
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(program.run, {"x": x, "axes": [1]})
        assert compiling.wait(30)
        assert program.run({"x": x, "axes": [0]})["y"].shape == (3, 4)
        finished.set()
        assert other.result()["y"].shape == (2, 4)


def test_a_name_that_stands_for_two_sizes_costs_one_program_for_all(caplog):
    text = "(float[n] x, float[n] z) => (y) { y = Concat <axis = 0> (x, z) }"
    agree(model(text), *({"x": normal(a), "z": normal(b)} for a, b in [(2, 2), (2, 1), (9, 0)]))
    assert len(caplog.records) == 1


def test_a_broken_hope_costs_one_program_for_all_sizes(caplog):
    text = "(float[n] x) => (y) { n = Shape (x)  y = Slice (table, zero, n) }"
    agree(model(text, table=normal(5), zero=[0]), *({"x": normal(n)} for n in (3, 6, 9, 5, 70)))
    assert len(caplog.records) == 1


def test_threads_specialise_at_once_and_few_programs_are_kept():
    program, z = opweld.compile(model(ADD), threads=1), normal(1, 3)

    def is_right(rows):
        return np.array_equal(program.run({"x": (x := normal(rows, 3)), "z": z})["y"], x + z)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [*range(2, 14)] * 2))
    assert program._programs.size == KEPT_PROGRAMS


def test_a_file_that_has_changed_is_not_mixed_in(tmp_path):
    onnx.save(model(ADD), tmp_path / "model.onnx")
    program = opweld.compile(tmp_path / "model.onnx")
    assert program.run({"x": [[1, 2, 3]], "z": np.ones((2, 3))})["y"].tolist() == [[2, 3, 4]] * 2
    onnx.save(model(RESHAPE), tmp_path / "model.onnx")
    assert program.run({"x": [[1, 2, 3]], "z": [[1, 1, 1]]})["y"].tolist() == [[2, 3, 4]]
    with pytest.raises(opweld.OpweldError, match=r"the file 'model\.onnx' has changed"):
        program.run({"x": normal(1, 3), "z": normal(7, 3)})


@pytest.mark.parametrize(("rows", "kept"), [(2, 6), (80, 3)])
def test_the_kept_programs_are_bounded_in_bytes_that_are_their_own(rows, kept, monkeypatch):
    """All share 160,000 bytes of weights. Each has a temporary of 400 bytes a row."""
    monkeypatch.setattr(specialize, "KEPT_BYTES", 100_000)
    text = "(float[a, 100] x, float[b, 100] z) => (y) { r = Add (x, z) \n y = MatMul (r, w) }"
    program = opweld.compile(model(text, w=normal(100, 400)), threads=1)
    for n in range(rows, rows + 6):
        assert program.run({"x": normal(n, 100), "z": normal(1, 100)})["y"].shape == (n, 400)
    assert program._programs.size == kept
