"""An f16 or bf16 ONNX model computes in f32, and rounds only at a Cast and at its outputs."""

import ml_dtypes
import numpy as np
import pytest

import opweld
from tests.frontends.onnx.writing import agree, model
from tests.helpers import assert_close, fused, normal

F16, BF16 = np.float16, ml_dtypes.bfloat16


def run(text, *arrays, opset=18, **weights):
    program = opweld.compile(model(text, opset, **weights))
    return next(iter(program.run(dict(zip(program.inputs, arrays, strict=True))).values()))


@pytest.mark.parametrize(
    "squares",
    [
        "p = Mul(x, x) s = ReduceSum(p)",
        "p = Mul(x, x) s = ReduceSum <keepdims = 0> (p)",
        "s = ReduceSumSquare(x)",
        "s = MatMul(x, x)",
        "p = Mul(x, x) q = Concat <axis = 0> (p, p) s = ReduceSum(q) ",
    ],
)
def test_a_sum_of_squares_does_not_overflow(squares):
    text = f"(float16[n] x) => (float16[n] y) {{ {squares} r = Sqrt(s) y = Div(x, r) }}"
    expected = np.float32([0.6, 0.8]) / np.sqrt(1 + ("Concat" in squares))
    assert run(text, F16([300, 400])).tolist() == expected.astype(F16).tolist()


def test_a_spelled_out_norm_is_one_kernel_in_f32():
    text = """(float16[n, 64] x) => (float16[n, 64] y) {
        p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, eps) r = Sqrt(e)
        u = Div(x, r) y = Mul(u, gamma) }"""
    weights = {"two": F16(2), "last": [-1], "eps": F16(1e-3), "gamma": F16(normal(64))}
    program = agree(model(text, **weights), {"x": F16(400 * normal(5, 64))}, tolerance=1e-3)
    assert len(fused(program)) == 1


def test_attention_scores_may_exceed_the_type():
    text = """(float16[2, n, 16] q, float16[2, 16, n] k, float16[2, n, 16] v)
        => (float16[2, n, 16] y) { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    q, k, v = F16(300 * normal(2, 9, 16)), F16(300 * normal(2, 16, 9)), F16(normal(2, 9, 16))
    program = agree(model(text), {"q": q, "k": k, "v": v}, tolerance=1e-3)
    assert len(fused(program)) == 1
    assert "attention" in program.explain()


@pytest.mark.parametrize(("name", "dtype"), [("float16", F16), ("bfloat16", BF16)])
def test_only_a_cast_rounds(name, dtype):
    big, x = np.array(4096, dtype), np.array([1, 1.5], dtype)
    ends = f"({name}[2] x) => ({name}[2] y)"
    assert run(f"{ends} {{ s = Add(x, big) y = Sub(s, big) }}", x, big=big).tolist() == [1, 1.5]
    rounded = "s = Add(x, big) w = Cast <to = 1> (s) r = CastLike(w, x) y = Sub(r, big)"
    assert run(f"{ends} {{ {rounded} }}", x, big=big).tolist() == [0, 0]


def test_a_cast_between_wide_ops_rounds():
    text = "(float[2] x) => (float[2] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"
    assert run(text, np.float32([2049, 1e6])).tolist() == [2048, np.inf]


@pytest.mark.parametrize(
    ("name", "dtype", "held"), [("float16", F16, "f16"), ("bfloat16", BF16, "bf16")]
)
def test_weights_stay_narrow(name, dtype, held):
    text = f"({name}[n, 96] x) => ({name}[n, 80] y) {{ p = MatMul(x, w) y = Relu(p) }}"
    x, w = normal(3, 96).astype(dtype), normal(96, 80).astype(dtype)
    program = opweld.compile(model(text, w=w))
    expected = np.maximum(x.astype(np.float32) @ w.astype(np.float32), 0).astype(dtype)
    assert_close(program.run({"x": x})["y"], expected, 2**-8)
    assert f"x {held}, tile" in program.explain()


def test_a_cache_is_not_widened():
    text = """(float16[n, 8] past, float16[1, 8] x) => (float16[m, 8] present) {
        new = Mul(x, x) present = Concat <axis = 0> (past, new) }"""
    feed = {"past": F16(normal(5, 8)), "x": F16(normal(1, 8))}
    assert "f32" not in agree(model(text), feed, tolerance=0).explain()


@pytest.mark.parametrize(("alpha", "size"), [(1e-8, 1e4), (1e-7, 1e4), (1e5, 0.01)])
def test_an_attribute_is_not_rounded(alpha, size):
    text = f"(float16[1, 1] x) => (float16[1, 1] y) {{ y = Gemm <alpha = {alpha:e}> (x, x) }}"
    agree(model(text), {"x": F16([[size]])}, tolerance=1e-3)


def test_folded_constants_do_not_overflow():
    text = "(float16[2] x) => (float16[2] y) { p = Mul(w, w) r = Sqrt(p) y = Add(r, x) }"
    assert run(text, F16([1, 2]), w=F16([300, 400])).tolist() == [301, 402]


def test_an_output_is_not_rounded_for_its_other_readers():
    text = """(float16[2] x) => (float16[2] z, float16[2] y) {
        p = Mul(x, x) y = Where(c, p, x) z = Sqrt(y) }"""
    assert run(text, F16([300, 400]), c=[True, True]).tolist() == [300, 400]


def test_a_function_that_is_written_for_f32_keeps_its_type():
    text = "(float16[2, 3, 4, 5] x) => (float16[2, 3, 4, 5] y) { y = MeanVarianceNormalization(x) }"
    x = F16(normal(2, 3, 4, 5))
    wide, over = x.astype(np.float32), {"axis": (0, 2, 3), "keepdims": True}
    assert_close(run(text, x), F16((wide - wide.mean(**over)) / wide.std(**over)), 1e-3)
