"""Products with int8 activations equal those of NumPy on activations that are rounded alike."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.compiler.weight_pool import WeightPool
from opweld.lowering.lower import lower
from tests.helpers import assert_close, build, normal
from tests.kernels.gemm.test_formats import ALL, codes, run_on, targets

TYPES = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]


def rounded(x, size=32):
    groups = x.reshape(*x.shape[:-1], -1, size)
    peaks = abs(groups).max(-1, keepdims=True)
    steps = np.rint(groups.astype(float) * (np.float32(127) / np.maximum(peaks, 1e-30)))
    return (steps * peaks / 127).reshape(x.shape).astype(np.float32)


def product(weights, groups, zero=None):
    """Its scales are powers of two, which f16 holds exactly."""
    shape = groups, weights.shape[1]
    scales = np.exp2(np.random.default_rng(0).integers(-9, 0, shape)).astype(np.float32)
    zeros = {"same": np.full(shape, 3, weights.dtype), "own": codes(weights.dtype, *shape, seed=2)}
    parameters = [scales, zeros[zero]] if zero else [scales]
    dequantize = ops.DynamicDequantize(qtype="per_group")
    return lambda x: ops.CoarseMatMul()(x, dequantize(weights, *parameters))


@given(
    targets,
    st.sampled_from(TYPES),
    st.sampled_from([None, "same", "own"]),
    st.sampled_from([(32, 1), (96, 1), (96, 3), (48, 3), (24, 3), (256, 2), (4160, 130)]),
    st.sampled_from([1, 2, 7, 13]),
    st.sampled_from([3, 32, 37]),
    st.booleans(),
)
def test_any_form_on_any_instruction_set(target, dtype, zero, grouping, rows, columns, is_free):
    depth, groups = grouping
    x = rounded(normal(rows, depth), np.gcd(depth // groups, 32))
    function = product(codes(dtype, depth, columns), groups, zero)
    program, got, expected = run_on(target, function, x, shapes=[["m" if is_free else rows, depth]])
    assert_close(got, expected)
    assert ("s8 x " in program.explain()) == (depth // groups * ml_dtypes.iinfo(dtype).bits > 32)


@pytest.mark.parametrize("target", sorted(ALL))
@pytest.mark.parametrize("dtype", TYPES)
def test_extreme_codes_do_not_saturate(target, dtype):
    info, x = ml_dtypes.iinfo(dtype), np.float32([[1], [-1]]).repeat(64, 1)
    weights = np.array([[info.min, info.max]] * 64).astype(dtype)
    _, got, expected = run_on(target, product(weights, 2), x)
    assert_close(got, expected)


def test_rows_are_rounded_by_group_and_apart():
    x, function = normal(6, 64), product(codes(np.int8, 64, 20), 2)
    x[0] *= 1e20
    x[1, :32] *= 1e-3
    x[2], x[3, 5], x[4, 40] = 0, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        got, expected = run_on("avx2", function, x)[1], run_on("avx2", function, rounded(x))[2]
    for row in (0, 1, 2, 5):
        assert_close(got[row], expected[row])
    assert not np.isfinite(got[3:5]).any()


def test_a_depth_that_has_no_groups_is_multiplied_in_f32():
    program, got, expected = run_on("avx2", product(codes(np.int8, 30, 20), 1), normal(3, 30))
    assert_close(got, expected)
    assert "f32 x s8" in program.explain()


@pytest.mark.parametrize("target", ["baseline", "avx2", "avxvnni", "avx512", "neon", "dotprod"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
def test_the_real_instructions_compile_for_each_cpu(target, dtype):
    graph, _ = build(product(codes(dtype, 64, 20), 2, "own"), normal(3, 64))
    kernels = lower(graph.to_ir(), ALL[target], 2).kernels
    assert all(kernel.source(ALL[target]).object_code() for kernel in kernels)


@pytest.mark.parametrize("weights", ["int4", "int8", None])
def test_a_second_program_shares_the_packed_weights(weights):
    pool, matrix, held = WeightPool(), normal(96, 4096), []
    options = Options(weights=weights, activations="int8", fpmath_mode="tf32")
    for rows in (40, 1):
        graph, feed = build(lambda x: x @ matrix, normal(rows, 96))
        program = compile_graph(graph.to_ir(), options=options, pool=pool)
        pool.add(program.weights, program.notes.value.weight_layouts)
        assert_close(program.run(feed)["y0"], feed["x0"] @ matrix, 0.12 if weights else 1e-3)
        held.append(program)
    largest = [max(each.weights, key=lambda at: each.weights[at].nbytes) for each in held]
    assert largest[0] == largest[1]
