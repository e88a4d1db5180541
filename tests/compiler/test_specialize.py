"""Valid input always runs, and as few programs as possible serve it."""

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
    assert "nothing is compiled until the first run" in opweld.compile(source).explain()
    assert "Exp" in agree(source, {"x": normal(1)}, {"x": normal(5)}).explain()


def test_threads_specialise_at_once_and_few_programs_are_kept():
    program, x = opweld.compile(model(RESHAPE), threads=1), normal(720)

    def is_right(rows):
        return np.array_equal(program.run({"x": x, "s": [rows, -1]})["y"], -x.reshape(rows, -1))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [n for n in range(1, 21) if 720 % n == 0] * 2))
    assert program._programs.size == KEPT_PROGRAMS


def test_a_file_that_has_changed_is_not_mixed_in(tmp_path):
    onnx.save(model(ADD), tmp_path / "model.onnx")
    program = opweld.compile(tmp_path / "model.onnx")
    assert program.run({"x": [[1, 2, 3]], "z": np.ones((2, 3))})["y"].tolist() == [[2, 3, 4]] * 2
    onnx.save(model(RESHAPE), tmp_path / "model.onnx")
    assert program.run({"x": [[1, 2, 3]], "z": [[1, 1, 1]]})["y"].tolist() == [[2, 3, 4]]
    with pytest.raises(opweld.OpweldError, match=r"the file 'model\.onnx' has changed"):
        program.run({"x": normal(1, 3), "z": normal(7, 3)})


def test_the_kept_programs_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(specialize, "KEPT_BYTES", 100_000)
    text = "(float[n] x, int64[2] s) => (float[a, b] y) { r = Reshape (x, s) \n y = MatMul (r, w) }"
    program = opweld.compile(model(text, w=normal(100, 96)))  # 38,400 bytes in each program
    for rows in range(1, 7):
        assert program.run({"x": normal(100 * rows), "s": [rows, 100]})["y"].shape == (rows, 96)
    kept = [entry.value for entry in program._programs._entries.values()]
    assert sum(isinstance(value, opweld.Program) for value in kept) == 3
