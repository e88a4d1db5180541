import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import opweld
from opweld import ops
from opweld.compiler import constants
from opweld.compiler.pipeline import compile_graph
from opweld.compiler.store import wait_for_writers
from opweld.compiler.weight_pool import WeightPool
from opweld.jit.target import TARGETS
from opweld.runtime.arrays import address_of
from tests.frontends.onnx.writing import model
from tests.helpers import assert_close, build, fenced, normal
from tests.kernels.gemm.test_int8_saturating import trained
from tests.kernels.test_tasks import convolution, dense

AVX2 = TARGETS["avx2"].hosted()
WIDE = 56  # columns: one row takes them as one tile, and many rows as several


def compiled(function, shape, pool, free=None):
    """The program, checked against the reference."""
    graph, feed = build(function, normal(*shape), shapes=[free or shape])
    program = compile_graph(graph.to_ir(), threads=2, target=AVX2, pool=pool)
    assert_close(program.run({"x0": fenced(feed["x0"])})["y0"], graph.reference(feed)["y0"], 2e-5)
    return program


def arrays(program):
    return list(program.executor.executable.constants.values())


def addresses(program):
    return set(map(address_of, arrays(program)))


def in_integers(x):
    codes = ops.Quantize(scales=[0.05], zps=[128])(x, dtype="u8")
    weights = ops.Dequantize(scales=[0.01])(trained(1101, 250))
    return ops.Dequantize(scales=[0.05], zps=[128])(codes) @ weights


@pytest.mark.parametrize("order", [(1, "m"), (50, 1)], ids=str)
@pytest.mark.parametrize(
    ("function", "depth"),
    [
        (dense(1101, 250), 1101),
        (dense(1101, 250, np.int8), 1101),
        (dense(1104, 250, ml_dtypes.int4), 1104),
        (in_integers, 1101),
    ],
    ids=["f32", "int8", "int4", "int8 x int8"],
)
def test_products_share_their_weights_at_any_number_of_rows(function, depth, order):
    pool = WeightPool()
    first, second = (
        compiled(function, (13 if rows == "m" else rows, depth), pool, (rows, depth))
        for rows in order
    )
    assert addresses(second) <= addresses(first)


def test_many_rows_keep_their_tile_on_weights_that_were_packed_for_one():
    pool, function = WeightPool(), dense(600, WIDE)
    one, many = (compiled(function, (rows, 600), pool) for rows in (1, 60))
    assert "tile 1x56" in one.explain() and "x8," in many.explain()
    assert addresses(many) == addresses(one)


@pytest.mark.parametrize("sides", [(2, 24), (24, 2)], ids=str)
def test_a_convolution_follows_the_algorithm_of_the_first_program(sides):
    pool, function = WeightPool(), convolution(64, 64, 3, 3)
    first, second = (compiled(function, (1, side, side, 64), pool) for side in sides)
    assert ("winograd" in first.explain()) == (sides[0] == 24)
    assert addresses(second) == addresses(first)


def test_a_first_program_is_planned_as_if_alone():
    def twice(x):
        weights = normal(600, WIDE)
        return x @ weights + ops.ReduceMax(axes=[0], keep_dims=True)(x) @ weights

    pool = WeightPool()
    first, second = (compiled(twice, (60, 600), pool) for _ in range(2))
    assert "tile 1x56" in first.explain() and "tile 6x16" in first.explain()
    assert addresses(second) == addresses(first)


@pytest.mark.parametrize("op", [ops.MatMul(), ops.Multiply()], ids=["packed", "unpacked"])
def test_only_equal_bytes_are_shared(op):
    pool, weights = WeightPool(), normal(64, 64)
    weights[40, 41] = 0.0
    first, same = (compiled(lambda x: op(x, weights), (64, 64), pool) for _ in range(2))
    weights[40, 41] = -0.0
    other = compiled(lambda x: op(x, weights), (64, 64), pool)
    assert addresses(same) == addresses(first) != addresses(other)


def test_empty_weights():
    pool = WeightPool()
    programs = [compiled(dense(0, 5), (rows, 0), pool) for rows in (1, 9)]
    assert not any(array.size for program in programs for array in arrays(program))


def test_the_pool_forgets_what_no_program_uses():
    pool, function = WeightPool(), convolution(64, 64, 3, 3)
    first = compiled(function, (1, 2, 2, 64), pool)
    held = list(map(weakref.ref, arrays(first)))
    del first
    gc.collect()
    assert held and all(array() is None for array in held)
    assert "winograd" in compiled(function, (1, 24, 24, 64), pool).explain()


def test_threads_that_compile_at_once_share_too():
    pool, function = WeightPool(), dense(600, 48)
    with ThreadPoolExecutor(2) as threads:
        a, b = threads.map(lambda rows: compiled(function, (rows, 600), pool), (1, 60))
    assert addresses(a) == addresses(b)


def test_duplicates_are_freed_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(constants, "BATCH_BYTES", 2 << 20)
    pool, layers = WeightPool(), [normal(512, 512, seed=seed) for seed in range(16)]

    def program(chosen):
        graph, _ = build(lambda x: [x @ weights for weights in chosen], normal(1, 512))
        return compile_graph(graph.to_ir(), threads=2, pool=pool)

    first = program(layers[1:])
    tracemalloc.start()
    second = program(layers)
    gc.collect()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(addresses(second) - addresses(first)) == 1
    assert kept < 1.5 * 2**20 and peak < 7 * 2**20
    x = normal(1, 512)
    for got, weights in zip(second.run({"x0": x}).values(), layers, strict=True):
        assert_close(got, x @ weights)


@pytest.mark.parametrize("cache", ["0", "1G"])
def test_the_programs_of_one_model_share_a_pool(tmp_path, monkeypatch, cache):
    """The contents of `axes` decide each program, for which the file is read again."""
    monkeypatch.setenv("OPWELD_CACHE_SIZE", cache)
    table, weights = normal(300, 64), normal(64, 200)
    text = """(int64[12] ids, int64[1] axes) => (y) {
        x = Gather (table, ids) p = MatMul (x, weights) y = ReduceMax (p, axes) }"""
    onnx.save(model(text, table=table, weights=weights), tmp_path / "model.onnx")
    program, ids, found = opweld.compile(tmp_path / "model.onnx"), np.arange(12), []
    for axis in 0, 1:
        got = program.run({"ids": ids, "axes": np.array([axis])})["y"]
        assert_close(got, (table[ids] @ weights).max(axis, keepdims=True))
        found.append(program._last_used)
    wait_for_writers()
    assert found[0] is not found[1] and addresses(found[0]) == addresses(found[1]) != set()
