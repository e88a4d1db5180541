"""A guessed size chooses among correct plans, and decides no address or byte count."""

import itertools

import numpy as np
import pytest

import opweld
from opweld import Layout, ops
from opweld.errors import InternalError
from opweld.kernels.reorder import plan
from opweld.tensor import estimates, layout
from opweld.tensor.dims import Symbol, minimum, product, static
from opweld.tensor.dtypes import f32
from opweld.tensor.estimates import estimate, guessing
from opweld.tensor.evaluation import resolve
from tests.frontends.onnx.writing import agree, model
from tests.helpers import normal

B, N = Symbol("b"), Symbol("n")


def gated_wide_window():
    text = """(float[b, 4, n] x) => (float[b, 128, m] y) {
        c = Conv <strides = [128]> (x, w) p, q = Split <axis = 1, num_outputs = 2> (c)
        s = Sigmoid(q) y = Mul(p, s) }"""
    shapes = (1, 4, 640), (2, 4, 640), (3, 4, 256), (5, 4, 3000)
    return model(text, w=normal(256, 4, 256) / 32), *({"x": normal(*s)} for s in shapes)


def cropped_tiles():
    text = """(float[n, 8, h, w] x) => (float[n, m, h, 8] y) {
        t = Tile(x, times) s = Slice(t, start, end, axis)
        y = Transpose <perm = [0, 3, 2, 1]> (s) }"""
    made = model(text, times=[1, 1, 1, 8], start=[0], end=[-1], axis=[3])
    return made, *({"x": normal(*s)} for s in ((2, 8, 3, 1), (1, 8, 1, 2), (2, 8, 17, 33)))


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "1")


@pytest.mark.parametrize("guess", [1, 64, 4096])
@pytest.mark.parametrize("case", [gated_wide_window, cropped_tiles])
def test_answers_do_not_depend_on_the_guess(case, guess, monkeypatch):
    monkeypatch.setattr(estimates, "TYPICAL_SIZE", guess)
    agree(*case())


def test_the_checking_mode_catches_a_buffer_sized_by_a_guess(monkeypatch):
    monkeypatch.setattr(layout, "_nonnegative_strides", lambda factors: set())
    monkeypatch.setattr(layout, "maximum", lambda s, _: s if resolve(s, lambda _: 64) > 0 else 0)
    with pytest.raises(InternalError, match="was about to write"):
        agree(*gated_wide_window())


def test_the_checking_mode_catches_a_tile_that_steps_back_too_far(monkeypatch):
    monkeypatch.setattr(plan, "at_most", lambda step, extent: True)
    with pytest.raises(InternalError, match="was about to"):
        agree(*cropped_tiles())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_dense_layout_spans_its_elements_whatever_its_extents_look_like(order):
    shape = B, N // 128 - 1, 100 - N
    assert Layout.dense(shape, f32, order).span == product(shape)


@pytest.mark.parametrize("n", [0, 99, 100, 101, 300])
def test_a_stride_of_unknown_sign_counts_only_where_it_is_positive(n):
    strided = Layout([3, 2], "f32", strides=[N - 100, 1], offset=200)
    assert resolve(strided.span, lambda _: n) == 202 + 2 * max(n - 100, 0)


def test_overlap_is_ruled_out_only_by_proof():
    assert not Layout([B, N], "f32").may_overlap_itself
    assert Layout([B, N], "f32", strides=[1000, 1]).may_overlap_itself


def test_symbols_are_guessed_large_enough_to_leave_no_tensor_empty():
    frames = N // 128 - 1
    assert estimate(frames) >= 1
    with guessing([B, N, frames, minimum(B, 1)]):
        assert (estimate(B), estimate(N), estimate(frames)) == (64, 512, 3)
        assert Layout([B, 8, frames], "f32").order == (0, 1, 2)
    assert estimate(N) == 64


def test_a_symbol_is_not_static():
    assert static(3) == 3
    with pytest.raises(InternalError, match="the size n is needed"):
        static(N)


@pytest.mark.parametrize("shape", [(1000, 0), (0, 0), (7, 2), (2, 7), (9, 3)])
def test_generated_code_divides_sizes_as_the_arena_does(shape):
    graph = opweld.Graph()
    rows, columns = graph.input("x", ("b", "n")).shape
    quotients = rows // columns, (rows - 9) // (columns - 3), rows // -2
    ones = ops.Expand(shape=(2, quotients[0] + 1))(np.ones(1, np.float32))
    graph.output("sums", ops.Cumulative(axis=0)(ones))
    graph.output("quotients", ops.Sizes(values=quotients)())
    results, (b, n) = opweld.compile(graph).run({"x": np.zeros(shape, np.float32)}), shape
    expected = [b // n if n else 0, (b - 9) // (n - 3) if n > 3 else 0, b // -2]
    assert results["quotients"].tolist() == expected
    assert results["sums"].tolist() == [[total] * (expected[0] + 1) for total in (1, 2)]
