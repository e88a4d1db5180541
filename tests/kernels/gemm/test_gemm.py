import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld import ops
from opweld.jit.target import TARGETS
from opweld.kernels.gemm.kernel import Gemm
from opweld.lowering.lower import lower
from tests.helpers import build, check, compile_for, fused, normal

sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 49, 70])
isas = st.sampled_from(sorted(TARGETS))


@given(sizes, sizes, sizes, st.booleans(), st.booleans(), isas)
def test_matmul_with_tails_and_transposes(m, k, n, flip_a, flip_b, isa):
    a = normal(k, m) if flip_a else normal(m, k)
    b = normal(n, k, seed=1) if flip_b else normal(k, n, seed=1)
    product = ops.MatMul(transpose_a=flip_a, transpose_b=flip_b)
    program = check(
        lambda a, b, bias, residual: ops.ReLU()(product(a, b, bias) + residual),
        *(a, b, normal(n), normal(m, n, seed=2)),
        isa=isa,
    )
    assert fused(program) == ["MatMul + Add + ReLU"]


@pytest.mark.parametrize(("n", "is_copied"), [(20, False), (300, True)])
def test_a_large_transposed_operand_is_copied_if_many_columns_read_it(n, is_copied):
    a, b = normal(2, 301, 450), normal(301, n, seed=1)
    program = check(lambda a: ops.MatMul(transpose_a=True)(a, b), a)
    assert bool(re.search(r"(?<!once: )reorder", program.explain())) == is_copied


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 19)),
        ((3, 7, 5), (5,)),
        ((2, 1, 7, 5), (3, 5, 9)),
        ((2, 3, 7, 5), (2, 1, 5, 9)),
        ((13, 2500), (2500, 40)),
        ((100, 1031), (1031, 300)),
        ((1, 3000), (3000, 150)),
        ((0, 4), (4, 3)),
        ((3, 4), (4, 0)),
    ],
)
def test_vectors_batches_and_several_passes(a, b):
    check(lambda a, b: a @ b, normal(*a), normal(*b, seed=1))


@pytest.mark.parametrize("isa", sorted(TARGETS))
def test_every_size_may_be_symbolic(isa):
    shapes = [("b", "m", "k"), ("b", "k", "n"), ("n",)]
    for b, m, k, n in [(1, 1, 1, 1), (2, 7, 5, 17), (3, 20, 1100, 70), (1, 4, 0, 3), (2, 0, 3, 3)]:
        arrays = normal(b, m, k), normal(b, k, n, seed=1), normal(n)
        check(lambda a, b, c: a @ b + c, *arrays, shapes=shapes, isa=isa)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, dilations = each(1, 3), each(1, 2)
    space = [(k - 1) * d + n for k, d, n in zip(kernel, dilations, each(1, 7), strict=True)]
    inputs, outputs = draw(st.sampled_from([(1, 1), (1, 2), (3, 17), (8, 8), (19, 5)]))
    op = ops.Convolution(
        strides=each(1, 3),
        dilations=dilations,
        pads_begin=each(0, 3),
        pads_end=each(0, 3),
        auto_pad=draw(st.sampled_from(["none", "none", "same_upper", "same_lower", "valid"])),
        groups=groups,
        data_format=draw(st.sampled_from(["NCX", "NXC"])),
        weights_format=draw(st.sampled_from(["OIX", "XIO"])),
    )
    batch, channels, filters = draw(st.integers(1, 2)), inputs * groups, outputs * groups
    src = (batch, channels, *space) if op.data_format == "NCX" else (batch, *space, channels)
    weights = (
        (filters, inputs, *kernel) if op.weights_format == "OIX" else (*kernel, inputs, filters)
    )
    return op, normal(*src), normal(*weights, seed=1), normal(filters)


@given(convolutions(), isas, st.booleans())
def test_convolution(case, isa, symbolic):
    op, src, weights, bias = case
    channel = 1 if op.data_format == "NCX" else src.ndim - 1
    shape = [f"d{a}" if symbolic and a != channel else n for a, n in enumerate(src.shape)]
    program = check(lambda x: ops.ReLU()(op(x, weights, bias)), src, shapes=[shape], isa=isa)
    assert fused(program)[0] == "Convolution + ReLU"


def same_padded(x, weights):
    ones = {"strides": (1, 1), "dilations": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1)}
    return ops.Convolution(**ones, data_format="NCX", weights_format="OIX")(x, weights)


def test_deep_filters_take_several_passes():
    check(lambda x: same_padded(x, normal(20, 300, 3, 3)), normal(1, 300, 5, 6))


def test_the_same_bits_on_any_number_of_threads():
    weights = normal(1500, 200)
    graph, feed = build(lambda x: ops.SoftMax(axis=-1)(x @ weights * 0.05), normal(90, 1500))
    first, *others = (compile_for(graph, threads=n).run(feed)["y0"] for n in (1, 2, 5))
    assert all(np.array_equal(first, other) for other in others)


INSTRUCTIONS = {  # a vector multiply-add, and the stack pointer
    "avx2": (r"vfmadd\w+ps.*%ymm", r"\(%rsp"),
    "avx512": (r"vfmadd\w+ps.*%zmm", r"\(%rsp"),
    "neon": (r"fmla\s+v\d+\.4s", r"\[sp"),
}


@pytest.mark.parametrize("isa", INSTRUCTIONS)
def test_the_inner_loop_is_vector_fmas_without_spills(isa):
    target, (multiply_add, stack) = TARGETS[isa], INSTRUCTIONS[isa]
    graph, _ = build(lambda x: ops.GELU()(x @ normal(384, 768) + normal(768)), normal(120, 384))
    (kernel,) = (k for k in lower(graph.to_ir(), target, 2).kernels if isinstance(k, Gemm))
    source = kernel.source(target)
    loops = re.findall(
        r"^(\.LBB\w+):[^\n]*\n((?:(?!^\.LBB).)*?\1$)", source.assembly(), re.M | re.S
    )
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(multiply_add, body)))
    sums = kernel.space.blocking.mr * kernel.space.blocking.nr // target.lanes
    assert sums >= 0.75 * target.registers
    assert len(re.findall(multiply_add, inner)) == 4 * sums
    assert not re.search(stack, inner)
    machine = int.from_bytes(source.object_code()[18:20], "little")  # from the ELF header
    assert machine == (183 if isa == "neon" else 62)
