"""If, Loop, Scan and sequences, against ONNX Runtime."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, model
from tests.helpers import assert_close, normal

# As tf2onnx writes a Keras RNN: a counter, a condition, and rows that are stacked.
RECURRENT = """(float[b, t, 4] x, float[b, 8] start) => (last, all) {
    steps = Transpose <perm = [1, 0, 2]> (x)  shape = Shape (steps)  count = Gather (shape, zero)
    any = Less (zero, count)
    end, last, rows = Loop (count, any, zero, start) <body = step (
        int64 i, bool go, int64 at, float[b, 8] h) => (bool more, next, state, row) {
        one_x = Gather (steps, at)  a = MatMul (one_x, w)  c = MatMul (h, u)  s = Add (a, c)
        state = Tanh (s)  row = Identity (state)  next = Add (at, one)  more = Less (next, count)
    }>
    all = Transpose <perm = [1, 0, 2]> (rows) }"""
DOUBLING = """(float[n] x, float limit) => (y) {
    yes = Constant <value = bool {1}> ()
    y = Loop (, yes, x) <body = step (int64 i, bool go, float[m] v) => (bool more, grown) {
        grown = Concat <axis = 0> (v, v)  total = ReduceL1 <keepdims = 0> (grown)
        more = Less (total, limit)
    }> }"""


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("OPWELD_CHECK_BOUNDS", "1")


def recurrent():
    return model(RECURRENT, w=normal(4, 8), u=normal(8, 8) / 3, zero=0, one=1)


def sequences(*shapes):
    return [{"x": normal(b, t, 4), "start": normal(b, 8)} for b, t in shapes]


def test_a_recurrent_loop_of_any_length():
    agree(recurrent(), *sequences((1, 1), (3, 40), (2, 7)), frozen=True)


def test_a_loop_that_never_runs_gives_its_initial_values_and_no_rows():
    (feed,) = sequences((2, 0))
    last, rows = opweld.compile(recurrent()).run(feed).values()
    assert np.array_equal(last, feed["start"]) and not np.shares_memory(last, feed["start"])
    assert rows.shape == (2, 0, 8)


def test_a_carried_shape_that_grows_until_the_data_says_stop():
    feeds = (
        {"x": normal(n), "limit": np.array(top, "f")} for n, top in [(1, 0), (3, 500), (9, 50)]
    )
    agree(model(DOUBLING), *feeds, frozen=True)


def test_growth_without_end_is_a_clear_error(monkeypatch):
    program = opweld.compile(model(DOUBLING))
    monkeypatch.setattr("opweld.runtime.arrays.memory_limit", lambda: 1 << 20)
    with pytest.raises(opweld.OpweldError, match=r"Loop 'y'.*more than there is memory"):
        program.run({"x": [0.0], "limit": 1.0})


def test_ctrl_c_stops_an_endless_loop():
    text = """(float[2] x, int64 n) => (y) { y = Loop (n, , x) <body = step (
        int64 i, bool go, float[2] v) => (bool more, w) { w = Neg (v)  more = Identity (go) }> }"""
    program = opweld.compile(model(text))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            program.run({"x": [1, 2], "n": 2**62})
    finally:
        signal.signal(signal.SIGALRM, before)
    assert program.run({"x": [1, 2], "n": 3})["y"].tolist() == [-1, -2]


def test_nested_loops_and_branches_read_outer_values():
    text = """(float[n] x, int64 count) => (y, rows) {
        scale = Exp (x)  yes = Constant <value = bool {1}> ()
        y, rows = Loop (count, yes, x) <body = outer (int64 i, bool go, float[n] a)
            => (bool more, b, row) {
            more = Identity (go)  shifted = Add (a, scale)
            b = Loop (i, yes, a) <body = inner (int64 j, bool on, float[n] c) => (bool still, d) {
                still = Identity (on)  parity = Mod (j, two)  odd = Cast <to = 9> (parity)
                d = If (odd) <then_branch = t () => (e) { e = Sub (c, shifted) },
                              else_branch = f () => (g) { g = Mul (c, x) }>
            }>
            row = ReduceMax (b)
        }> }"""
    feeds = ({"x": normal(n) / 2, "count": np.array(count)} for n, count in [(3, 1), (17, 5)])
    agree(model(text, two=2), *feeds, frozen=True)


def test_a_branch_that_is_not_taken_need_not_be_valid():
    text = """(float[n] x, float[m] z, bool c) => (y) { y = If (c) <
        then_branch = t () => (a) { a = Add (x, z) },
        else_branch = e () => (b) { b = Neg (x) }> }"""
    feed = {"x": normal(3), "z": normal(4)}
    agree(model(text), feed | {"c": np.array(False)}, frozen=True)
    with pytest.raises(opweld.OpweldError, match="Add 'a'"):
        opweld.compile(model(text)).run(feed | {"c": True})


def test_branches_of_different_ranks_cost_one_more_program(caplog):
    text = """(float[n, 1] x, bool c) => (y) { z = If (c) <
        then_branch = t () => (a) { a = Squeeze (x, axis) },
        else_branch = e () => (b) { b = Identity (x) }>  y = Neg (z) }"""
    feeds = ({"x": normal(n, 1), "c": np.array(c)} for n in (2, 5) for c in (True, False))
    agree(model(text, axis=[1]), *feeds)
    assert len(caplog.records) == 1


def test_a_sequence_that_a_loop_fills():
    text = """(float[n, 3] x) => (seq(float[k, 3]) parts, joined) {
        empty = SequenceEmpty ()  shape = Shape (x)  count = Gather (shape, zero)
        yes = Constant <value = bool {1}> ()
        parts = Loop (count, yes, empty) <body = step (int64 i, bool go, seq(float[k, 3]) s)
            => (bool more, seq(float[k, 3]) t) {
            more = Identity (go)  start = Unsqueeze (i, axes)  tail = Slice (x, start, end)
            t = SequenceInsert (s, tail)
        }>
        joined = ConcatFromSequence <axis = 0> (parts) }"""
    source = model(text, zero=0, axes=[0], end=[2**63 - 1])
    agree(source, *({"x": normal(n, 3)} for n in (1, 4, 9)), frozen=True)


@pytest.mark.parametrize("length", ["t", 5, 40])
def test_a_scan(length):
    text = f"""(float[3] start, float[3, {length}] x) => (total, sums) {{
        total, sums = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = step (float[3] s, float[3] v) => (t, row) {{ t = Add (s, v)  row = Neg (t) }}
        > (start, x) }}"""
    lengths = (1, 33) if length == "t" else (length,)
    agree(model(text), *({"start": normal(3), "x": normal(3, n)} for n in lengths), frozen=True)


def test_a_block_runs_on_many_threads_pickles_verifies_and_profiles():
    program, feeds = (
        opweld.compile(recurrent()),
        sequences(*((1 + n % 3, n + 1) for n in range(12))),
    )
    expected = [program.run(feed)["all"] for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(pickle.loads(pickle.dumps(program)).run, feeds)
    assert all(np.array_equal(a["all"], b) for a, b in zip(results, expected, strict=True))
    assert opweld.fusion.verify(recurrent(), feeds[3])
    assert "MatMul" in str(program.profile(feeds[3], seconds=0))
    out = {"all": np.empty_like(expected[3])}
    assert_close(program.run(feeds[3], out)["all"], expected[3])
    assert_close(out["all"], expected[3])


@pytest.mark.parametrize("rows", [3, "n"])
def test_a_split_of_one_drops_the_axis_as_torch_expects_of_unbind(rows):
    text = f"(float[{rows}, 2] x) => (y) {{ y = SplitToSequence <keepdims = 0> (x, one) }}"
    program = agree(model(text, one=1), {"x": normal(3, 2)})
    assert [row.shape for row in program.run({"x": normal(3, 2)})["y"]] == [(2,)] * 3


def test_repeat_interleave_as_torch_exports_it_needs_one_program():
    text = """(float[n] x, int64[n] times) => (y) {
        count = Shape (x)  ones = ConstantOfShape <value = int64[1] {1}> (count)
        xs = SplitToSequence (x, ones)  ts = SplitToSequence (times, ones)  none = SequenceEmpty ()
        parts = Loop (count, yes, none) <body = step (int64 i, bool go, seq(float[?]) old) => (
            bool more, seq(float[?]) new) {
            item = SequenceAt (xs, i)  shape = SequenceAt (ts, i)  part = Expand (item, shape)
            new = SequenceInsert (old, part)  more = Identity (go)
        }>
        y = ConcatFromSequence <axis = 0> (parts) }"""
    feeds = [{"x": normal(len(t)), "times": np.array(t)} for t in ([2, 0, 1], [3], [1, 4])]
    agree(model(text, yes=True), *feeds, frozen=True)


def test_a_loop_that_changes_a_rank_may_have_no_iteration():
    text = """(float[n] x, int64 count, bool starts) => (y) {
        total = Loop (count, starts, zero) <body = step (int64 i, bool go, v) => (bool more, w) {
            w = Add (v, x)  more = Identity (go)
        }>
        y = Neg (total) }"""
    runs = [(2, True), (0, True), (3, False), (-1, True), (1, True)]
    feeds = [{"x": normal(3), "count": np.array(n), "starts": np.array(go)} for n, go in runs]
    program = agree(model(text, zero=np.float32(1)), *feeds)
    assert [program.run(feed)["y"].ndim for feed in feeds] == [1, 0, 0, 0, 1]


def test_two_programs_serve_every_expand_of_a_free_size():
    def feed(own, asked):
        return {"x": normal(own, 2), "shape": np.array([asked, 1])}

    source = model("(float[n, 2] x, int64[2] shape) => (y) { y = Expand (x, shape) }")
    program = agree(source, feed(3, 3), feed(1, 4))
    program.freeze()
    for own, asked, rows in [(1, 5, 5), (1, 0, 0), (1, 1, 1), (4, 1, 4), (0, 1, 0), (6, 6, 6)]:
        given = feed(own, asked)
        assert_close(program.run(given)["y"], np.broadcast_to(given["x"], (rows, 2)))
    for own, asked in [(2, 3), (1, -2)]:
        with pytest.raises(opweld.OpweldError):
            program.run(feed(own, asked))


def test_a_slice_of_one_row_broadcasts_in_a_loop():
    text = """(float[n, 2] x, int64 count) => (y) {
        y = Loop (count, yes, x) <body = step (int64 i, bool go, v) => (bool more, w) {
            next = Add (i, one)  first = Unsqueeze (i, axes)  last = Unsqueeze (next, axes)
            row = Slice (x, first, last)  w = Add (v, row)  more = Identity (go)
        }> }"""
    feeds = [{"x": normal(n, 2), "count": np.array(n)} for n in (3, 1, 0, 5)]
    agree(model(text, yes=True, one=1, axes=[0]), *feeds, frozen=True)


def test_a_slice_of_one_row_may_lie_outside_its_axis():
    text = "(float[n] x, int64[1] i) => (y) { next = Add (i, one)  y = Slice (x, i, next) }"
    agree(model(text, one=[1]), *({"x": normal(3), "i": np.array([i])} for i in range(-5, 5)))


def test_a_size_that_is_1_in_some_iterations_broadcasts(caplog):
    text = """(float[n] x, int64 count) => (y) { y = Loop (count, , x) <body = step (
        int64 i, bool go, float[m] a) => (bool more, b) {
        more = Identity (go)  q = Add (a, x)  b = ReduceSum (q) }> }"""
    agree(model(text), *({"x": normal(n), "count": np.array(3)} for n in (3, 1, 8)))
    assert len(caplog.records) <= 1


def test_the_steps_of_a_slice_decide_a_program_and_its_bounds_do_not(caplog):
    text = "(float[n] x, int64[1] s, int64[1] e, int64[1] t) => (y) { y = Slice (x, s, e, z, t) }"
    feeds = ({"s": np.array([s]), "e": np.array([9]), "t": np.array([2])} for s in range(4))
    agree(model(text, z=[0]), *({"x": normal(12)} | feed for feed in feeds))
    assert len(caplog.records) == 1
