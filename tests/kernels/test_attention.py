import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.jit.target import TARGETS
from opweld.passes.lower import lower
from tests.helpers import build, check, fused, normal, run


def attention(q, k, v, mask=None, mode="none", axis=-1):
    scores = ops.MatMul(transpose_b=True)(q, k) * 0.3
    return ops.SoftMax(axis=axis, mode=mode)(scores if mask is None else scores + mask) @ v


@given(
    st.sampled_from([1, 5, 16, 17, 40]),
    st.sampled_from([1, 7, 64, 300, 600]),
    st.sampled_from([3, 8, 20, 64]),
    st.sampled_from([1, 16, 21]),
    st.sampled_from(["keys", "queries and keys", "all"]),
    st.sampled_from(sorted(TARGETS)),
    st.booleans(),
)
def test_one_kernel_for_any_size_and_mask(queries, keys, size, columns, masked, isa, symbolic):
    shapes = [(2, 3, "q", size), (2, 1, "k", size), (2, 3, "k", columns)]
    shapes.append(
        {"keys": (2, 1, 1, "k"), "queries and keys": ("q", "k"), "all": (2, 3, "q", "k")}[masked]
    )
    real = [[{"q": queries, "k": keys}.get(n, n) for n in shape] for shape in shapes]
    q, k, v, mask = (normal(*shape, seed=i) for i, shape in enumerate(real))
    mask[..., 1:][mask[..., 1:] > 0.5] = -np.inf
    program = check(attention, q, k, v, mask, shapes=shapes if symbolic else None, isa=isa)
    assert fused(program)[0] == "MatMul + Multiply + Add + SoftMax + MatMul"


@pytest.mark.parametrize("mode", ["none", "inf_as_zero", "nan_as_zero"])
def test_masked_rows_give_what_the_unfused_graph_gives(mode):
    mask = np.zeros((5, 700), np.float32)
    mask[0], mask[1, :-2], mask[2, 3], mask[3, 650] = -np.inf, -np.inf, np.nan, np.inf
    arrays = normal(5, 8), normal(700, 8), normal(700, 8, seed=1), mask
    check(lambda *x: attention(*x, mode=mode), *arrays)
    result = run(lambda *x: attention(*x, mode=mode), *arrays)
    assert np.isfinite(result[[1, 4]]).all()
    assert np.isnan(result[0]).all() if mode == "none" else not result[0].any()


def test_a_softmax_over_another_axis_is_not_attention():
    q, k, v = (
        np.zeros((4, 4, 2, 8), "f4"),
        np.zeros((4, 4, 3, 8), "f4"),
        np.ones((4, 4, 3, 8), "f4"),
    )
    assert (run(lambda *x: attention(*x, axis=0), q, k, v) == 0.75).all()


@pytest.mark.parametrize("isa", sorted(TARGETS))
def test_scores_are_never_stored_whole_and_it_compiles_for_every_cpu(isa):
    graph, _ = build(attention, *[normal(1, 64)] * 3, shapes=[(4096, 64)] * 3)
    (kernel,) = lower(graph.to_ir(), TARGETS[isa], 2).kernels
    assert kernel.scratch_bytes < 256 * 1024
    assert kernel.source(TARGETS[isa]).object_code().startswith(b"\x7fELF")
