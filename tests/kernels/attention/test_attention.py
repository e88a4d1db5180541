import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.formula.expr import Load, walk
from opweld.jit.target import TARGETS
from opweld.kernels.attention.masks import mask_of
from opweld.lowering.lower import lower
from opweld.tensor.dims import stride_of
from tests.helpers import assert_close, build, check, compile_for, normal, run

LOWEST = np.finfo(np.float32).min
select, scores_of = ops.Select(), ops.MatMul(transpose_b=True)


def attention(q, k, v, mask=None, mode="none"):
    scores = scores_of(q, k) * 0.3
    return ops.SoftMax(axis=-1, mode=mode)(scores if mask is None else scores + mask) @ v


def causal(q, k, v, fill=-np.inf, mode="none", shift=0):
    scores = scores_of(q, k) * 0.3
    seen = ops.GreaterEqual()(ops.GenIndex(axis=-2)(scores) + shift, ops.GenIndex(axis=-1)(scores))
    return ops.SoftMax(axis=-1, mode=mode)(select(seen, scores, float(fill))) @ v


def qkv(queries, keys, size=8):
    return normal(queries, size), normal(keys, size, seed=1), normal(keys, size, seed=2)


def only_kernel(program):
    kernel, *merge = (kernel for entry in program.explanation.entries for kernel in entry.kernels)
    assert merge in ([], ["merge the parts of a long cache"])
    assert kernel.startswith("attention")
    return kernel


@given(
    st.sampled_from([1, 3, 5, 17, 100]),
    st.sampled_from([1, 7, 64, 300, 600]),
    st.sampled_from([1, 3, 8, 20, 64]),
    st.sampled_from([1, 16, 21, 70]),
    st.sampled_from([(2, 1, 1, "k"), ("q", "k"), (2, 3, "q", "k"), ("q", 1)]),
    st.sampled_from(sorted(TARGETS)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_one_kernel_for_any_size_layout_and_mask(queries, keys, size, columns, masked, isa, flags):
    symbolic, *flipped = flags
    shapes = [(2, 3, "q", size), (2, 1, "k", size), (2, 3, "k", columns), masked]
    for port in np.flatnonzero(flipped) + 1:
        shapes[port] = (*shapes[port][:2], *shapes[port][:1:-1])
    real = [[{"q": queries, "k": keys}.get(n, n) for n in shape] for shape in shapes]
    q, k, v, mask = (normal(*shape, seed=i) for i, shape in enumerate(real))
    mask[..., 1:][mask[..., 1:] > 0.5] = mask[..., keys // 2 + 1 :] = -np.inf

    def function(q, k, v, mask):
        pairs = zip((k, v), flipped, strict=True)
        return attention(q, *(x.transpose(0, 1, 3, 2) if flip else x for x, flip in pairs), mask)

    only_kernel(check(function, q, k, v, mask, shapes=shapes if symbolic else None, isa=isa))


def test_one_program_serves_a_prompt_and_a_growing_cache():
    shapes = [("b", 2, "q", "d"), ("b", 2, "k", "d"), ("b", 2, "k", "c")]
    graph, _ = build(attention, *[normal(1, 2, 1, 1)] * 3, shapes=shapes)
    program = compile_for(graph)
    for queries, keys, size in [(40, 40, 16), (1, 41, 16), (2, 1030, 5), (0, 3, 4), (5, 0, 4)]:
        sizes = [(queries, size), (keys, size), (keys, size + 1)]
        feed = {f"x{i}": normal(3, 2, *shape, seed=i) for i, shape in enumerate(sizes)}
        assert_close(program.run(feed)["y0"], graph.reference(feed)["y0"])


@pytest.mark.parametrize("mode", ["none", "inf_as_zero", "nan_as_zero"])
def test_masked_rows_give_what_the_unfused_graph_gives(mode):
    mask = np.zeros((6, 700), np.float32)
    mask[0], mask[1, :-2], mask[2, 3], mask[3, 650] = -np.inf, -np.inf, np.nan, np.inf
    mask[5] = -np.inf

    def function(q, k, v, mask):
        softmax = ops.SoftMax(axis=-1, mode=mode).node([scores_of(q, k) + mask], [None, None])
        return softmax.outputs[0] @ v, softmax.outputs[1]

    graph, feed = build(function, *qkv(6, 700), mask)
    program = compile_for(graph)
    only_kernel(program)
    (result, stats), expected = program.run(feed).values(), graph.reference(feed)
    assert_close(result, expected["y0"])
    assert_close(stats, expected["y1"])
    assert np.isfinite(result[[1, 4]]).all()
    assert np.isnan(result[0]).all() if mode == "none" else not result[0].any()


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("shift", [0, 200, -7])
def test_causal_by_index(fill, shift):
    """With a negative shift, the first rows see no key. A finite fill then weighs all alike."""
    program = check(lambda *x: causal(*x, fill, "inf_as_zero", shift), *qkv(110, 310))
    assert "skipping hidden keys" in only_kernel(program)


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_constant_sliding_window(fill):
    distance = np.subtract.outer(np.arange(200), np.arange(200))
    mask = np.where((distance >= 0) & (distance < 30), 0, fill).astype(np.float32)
    mask[150] = fill
    program = check(lambda *x: attention(*x, mask), *qkv(200, 200))
    assert "skipping hidden keys" in only_kernel(program)


def test_hidden_keys_are_really_skipped(monkeypatch):
    """Told that a mask of -1 hides them, the kernel must lose the keys at both ends."""
    q, k, v = qkv(7, 96)
    expected = run(attention, q, k[32:64], v[32:64])
    monkeypatch.setattr("opweld.kernels.attention.plan.mask_of", lambda *x: mask_of(*x) * 1e31)
    mask = np.where(np.arange(96) // 32 == 1, 0, -1).astype(np.float32)
    assert_close(run(attention, q, k, v, mask), expected)


@pytest.mark.parametrize("port", [1, 2])
def test_a_nan_behind_the_mask_spreads_as_it_does_unfused(port):
    arrays = [*qkv(9, 100), np.where(np.arange(100) < 20, 0, -np.inf).astype(np.float32)]
    arrays[port][98, 3] = np.nan
    check(attention, *arrays)


def test_a_mask_of_zeros_is_not_searched():
    program = check(lambda *x: attention(*x, np.zeros((5, 40), np.float32)), *qkv(5, 40))
    assert "skipping" not in only_kernel(program)


def test_soft_capped_scores_and_post_ops():
    def function(q, k, v, seen, residual):
        capped = ops.Tanh()(ops.MatMul(transpose_b=True)(q, k, normal(50)) / 5.0) * 5.0
        weights = ops.SoftMax(axis=1)(select(seen, capped, -np.inf))
        return ops.GELU()(ops.MatMul()(weights, v, normal(8))) + residual

    only_kernel(check(function, *qkv(9, 50), np.tri(9, 50, 4, bool), normal(9, 8, seed=3)))


@pytest.mark.parametrize(("queries", "rows"), [(1, 3), (10, 30), ("q", "3*q")])
def test_grouped_heads_share_their_keys_with_no_copy(queries, rows):
    def repeated(x):
        return ops.Expand(shape=(2, 2, 3, 40, 8))(x.reshape(2, 2, 1, 40, 8)).reshape(2, 6, 40, 8)

    def function(q, k, v, mask):
        keys = repeated(k).reshape(12, 40, 8).transpose(0, 2, 1).reshape(2, 6, 8, 40)
        weights = ops.SoftMax(axis=-1)((q * 0.5) @ (keys * 0.5) + mask)
        mixed = select(ops.IsNaN()(weights), 0.0, weights) @ repeated(v)
        return mixed.transpose(0, 2, 1, 3).reshape(2, -1, 48)

    shapes = [(2, 6, queries, 8), (2, 2, 40, 8), (2, 2, 40, 8), (6, queries, 40)]
    arrays = [normal(*(7 if n == "q" else n for n in s), seed=i) for i, s in enumerate(shapes)]
    assert f"4 x ({rows} queries" in only_kernel(check(function, *arrays, shapes=shapes))


@pytest.mark.parametrize("axis", [2, 3])
def test_views_between_the_products_and_weights_on_the_right(axis):
    def function(k, q, v, mask):
        scores = (k @ q).reshape(2, 5, 3, 5).transpose(0, 2, 1, 3) + mask
        return v @ ops.SoftMax(axis=axis)(scores).transpose(0, 2, 1, 3).reshape(2, 5, 15)

    program = check(function, normal(2, 5, 4), normal(2, 4, 15), normal(2, 6, 5), normal(3, 5, 5))
    assert ("attention 2 x (15 queries" in str(program.explanation)) == (axis == 2)


def quantized(p):
    return ops.Dequantize(scales=[1 / 16])(ops.Quantize(scales=[1 / 16])(p, dtype="u8"))


def dropped(p):
    return ops.Dropout()(p, np.int64(7), np.int64(3), np.float32(0.4))


@pytest.mark.parametrize("queries", [2, 9])
@pytest.mark.parametrize("between", [quantized, dropped, lambda p: p + 0.25])
def test_ops_on_the_finished_weights(between, queries):
    def function(q, k, v, mask):
        return between(ops.SoftMax(axis=1, mode="inf_as_zero")(scores_of(q, k) + mask)) @ v

    mask = np.where(np.tri(queries, 300, -1, bool), 0, -np.inf).astype(np.float32)
    only_kernel(check(function, *qkv(queries, 300), mask))


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_operands(dtype, queries):
    arrays = [array.astype(dtype) for array in qkv(queries, 45, 20)]
    only_kernel(check(attention, *arrays, tolerance=2 * float(ml_dtypes.finfo(dtype).eps)))


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize(("dtype", "group"), [(np.int8, 32), (ml_dtypes.int4, 16), (np.int8, 4)])
def test_a_compressed_cache_is_decoded_as_it_is_read(dtype, group, queries):
    decode = ops.DynamicDequantize(qtype="per_group", group_shape=(1, group))

    def function(q, k, v, scales, zeros):
        return attention(q, *(decode(x, scales, zeros, dtype="f32") for x in (k, v)))

    q, k, v = qkv(queries, 37, 64)
    k, v, zeros = (np.clip(3 * x, -7, 7).astype(np.int8).astype(dtype) for x in (k, v, k * v))
    arrays = q, k, v, normal(37, 64 // group) / 8, zeros[:, : 64 // group].copy()
    only_kernel(check(function, *arrays))
    (kernel,) = lower(build(function, *arrays)[0].to_ir(), TARGETS["avx2"], 2).kernels
    loads = (x for x in walk([kernel.k.element]) if isinstance(x, Load))
    assert all(stride_of(x.offset, kernel.k.along) in (0, 1) for x in loads) == (group >= 8)


def test_the_same_bits_at_any_thread_count():
    graph, feed = build(causal, *qkv(300, 300))
    one, three = (compile_for(graph, threads=n).run(feed)["y0"] for n in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("isa", sorted(TARGETS))
def test_scores_stay_in_cache_and_it_compiles_for_every_cpu(isa):
    graph, _ = build(causal, *qkv(1, 1), shapes=[(4096, 64)] * 3)
    (kernel,) = lower(graph.to_ir(), TARGETS[isa], 2).kernels
    assert kernel.scratch_bytes < TARGETS[isa].l2_bytes
    assert kernel.source(TARGETS[isa]).object_code().startswith(b"\x7fELF")
