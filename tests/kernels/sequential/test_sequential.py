"""Scatters, running sums and top-k, against the reference and on fenced memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opweld
from opweld import ops
from tests.helpers import assert_close, build, check, compile_for, normal, run

SHAPES = st.lists(st.sampled_from([1, 2, 3, 19]), min_size=1, max_size=3).map(tuple)
FOLDS = st.sampled_from(["add", "multiply", "maximum", "minimum"])


def free(shape, symbolic):
    return [f"n{axis}" if symbolic else size for axis, size in enumerate(shape)]


def positions(size, *shape):
    return np.random.default_rng(shape).integers(-size, size, shape)


@given(SHAPES, st.integers(0, 2), FOLDS, st.booleans())
def test_cumulative(shape, axis, fold, symbolic):
    op = ops.Cumulative(axis=axis % len(shape), fold=fold)
    check(op, normal(*shape), shapes=[free(shape, symbolic)])


def test_a_running_sum_of_halves_does_not_stall():
    assert run(ops.Cumulative(axis=0), np.ones(4000, np.float16))[-1] == 4000


@given(SHAPES, st.integers(0, 2), FOLDS | st.just("none"), st.booleans())
def test_scatter_elements(shape, axis, fold, broadcast):
    axis %= len(shape)
    wanted = (*shape[:axis], 5, *shape[axis + 1 :])
    indices = positions(shape[axis], *wanted[:-1], 1 if broadcast else wanted[-1])
    op = ops.ScatterElements(axis=axis, reduction=fold)
    check(
        lambda x, i, u: op(x, ops.Expand(shape=wanted)(i), u),
        *(normal(*shape), indices, normal(*wanted, seed=1)),
    )


@given(SHAPES, st.integers(1, 3), FOLDS | st.just("none"))
def test_scatter_nd(shape, depth, fold):
    indices = np.stack([positions(size, 7) for size in shape[:depth]], -1).astype(np.int32)
    check(ops.ScatterND(reduction=fold), normal(*shape), indices, normal(7, *shape[depth:], seed=1))


@pytest.mark.parametrize("index", [4, -5, 2**40])
@pytest.mark.parametrize("op", [ops.ScatterND(), ops.ScatterElements()])
def test_a_scatter_out_of_range_writes_nothing_and_fails(op, index):
    with pytest.raises(opweld.OpweldError, match=r"input 'x1'.*out of range"):
        run(op, normal(4, 1), np.array([[0], [index]]), normal(2, 1))


@given(SHAPES, st.integers(0, 2), st.integers(0, 19), st.booleans(), st.booleans())
def test_top_k_with_ties_and_nan(shape, axis, k, largest, symbolic):
    x, axis = normal(*shape).round(), axis % len(shape)
    x[x < -1] = np.nan
    op = ops.TopK(k=min(k, shape[axis]), axis=axis, largest=largest)
    check(lambda x: op.node([x]).outputs, x, shapes=[free(shape, symbolic)])


@given(
    st.sampled_from([33, 64, 65, 200, 1500]),
    st.sampled_from([1, 5, 64, 65, 130, 1500]),
    st.sampled_from([np.float32, np.float64, np.float16, np.int64, np.uint8]),
    st.sampled_from(["random", "rising", "falling"]),
    st.booleans(),
)
def test_top_k_of_long_rows(size, k, dtype, order, largest):
    x = abs(normal(3, size) * 30).round().astype(dtype)
    x = x if order == "random" else np.sort(x)[:, :: 1 if order == "rising" else -1].copy()
    op = ops.TopK(k=min(k, size), largest=largest)
    check(lambda x: op.node([x]).outputs, x, shapes=[(3, "n")])


def test_ties_keep_their_order_and_nan_ranks_first():
    x = np.array([2, np.nan, 7, 2, 7], np.float32)
    assert run(lambda x: ops.TopK(k=5).node([x]).outputs[1], x).tolist() == [1, 2, 4, 0, 3]
    assert run(ops.ArgMax(axis=0), x) == 1 and run(ops.ArgMax(axis=0, last=True), x[2:]) == 2


@pytest.mark.parametrize(
    ("cell", "gates", "count"),
    [("rnn", 1, 1), ("gru", 3, 2), ("gru_reset_after", 3, 2), ("lstm", 4, 3)],
)
@pytest.mark.parametrize(("runs", "batch", "units"), [(1, 2, 11), (2, 5, 37), (3, 1, 1)])
def test_recurrence(cell, gates, count, runs, batch, units):
    op = ops.Recurrence(cell=cell, activations=["sigmoid", "tanh", "tanh"][:count], clip=2.0)
    weights, extra = normal(runs, gates, units, units) / 4, normal(runs, gates, units)
    inputs = normal(runs, 4, batch, gates, units)
    initial = normal(runs, 2 if cell == "lstm" else 1, batch, units)
    check(op, inputs, weights, extra, initial, normal(runs, 4, batch) > -1)


@pytest.mark.parametrize(("time", "batch", "units"), [(3, 7, 9), (0, 2, 5), (2, 0, 3)])
def test_a_recurrence_of_unknown_sizes_has_the_same_bits_on_any_threads(time, batch, units):
    op = ops.Recurrence(cell="gru", activations=["sigmoid", "tanh"])
    shapes = [(2, "t", "b", 3, "u"), (2, 3, "u", "u"), (2, 3, "u"), (2, 1, "b", "u"), (2, "t", "b")]
    sizes = {"t": time, "b": batch, "u": units}
    *arrays, active = (normal(*(sizes.get(n, n) for n in shape)) for shape in shapes)
    graph, feed = build(op, *arrays, active > -1, shapes=shapes)
    one, many = (compile_for(graph, threads=n).run(feed)["y0"] for n in (1, 9))
    assert_close(one, graph.reference(feed)["y0"])
    assert one.tobytes() == many.tobytes()
