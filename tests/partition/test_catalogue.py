"""What each family fuses, that the result is right, and how many kernels it takes."""

import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.partition.driver import partition
from tests.helpers import build, check, fused, normal

relu, sigmoid, exp = ops.ReLU(), ops.Sigmoid(), ops.Exp()
norm = ops.LayerNorm(use_affine=False, keep_stats=False)
mean = ops.ReduceMean(axes=[-1], keep_dims=True)
CODING = {"scales": [0.25], "zps": [3]}
WINDOW = {"strides": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0)}
IMAGE, ROWS = normal(1, 4, 4, 8), normal(6, 20)
CODES = np.arange(128, dtype=np.uint8).reshape(IMAGE.shape)


def conv(x, seed=0, groups=1):
    weights = normal(1, 1, 8 // groups, 8, seed=seed)
    return ops.Convolution(**WINDOW, dilations=(1, 1), groups=groups)(x, weights)


def dense(x, seed=0):
    return x @ normal(20, 20, seed=seed)


def decode(x):
    return ops.Dequantize(**CODING)(x)


def encode(x):
    return ops.Quantize(**CODING)(x, dtype="u8")


def softmax_by_hand(x):
    powers = exp(x - ops.ReduceMax(axes=[-1], keep_dims=True)(x))
    return powers / ops.ReduceSum(axes=[-1], keep_dims=True)(powers)


def twenty_post_ops(x):
    y = dense(x)
    for step in range(10):
        y = ops.Tanh()(y) + normal(20, seed=step)
    return y


def embed(ids):
    return norm(ops.Gather()(normal(9, 20), ids) + ops.Gather()(normal(9, 20, seed=1), ids))


ONE_KERNEL = {
    "matmul": [(twenty_post_ops, ROWS), (lambda x: sigmoid(y := dense(x)) * relu(y), ROWS)],
    "convolution": [
        (lambda x: relu(conv(x) + x), IMAGE),
        (lambda x: relu(conv(x, groups=8)), IMAGE),
    ],
    "transposed_convolution": [
        (
            lambda x: relu(ops.ConvTranspose(**WINDOW, dilations=(1, 1))(x, normal(1, 1, 8, 8))),
            IMAGE,
        )
    ],
    "pooling": [
        (lambda x: relu(ops.MaxPool(**WINDOW, kernel=(2, 2))(x)) + 1, IMAGE),
        (lambda x: encode(ops.MaxPool(**WINDOW, kernel=(2, 2))(decode(x)).reshape(-1)), CODES),
    ],
    "interpolation": [(lambda x: relu(ops.Interpolate(mode="nearest", sizes=(8, 8))(x)), IMAGE)],
    "normalization": [
        (lambda x: ops.GELU()(norm(x + relu(x))), ROWS),
        (lambda x: ops.Log()(ops.SoftMax()(x + normal(20))), ROWS),
        (embed, np.array([3, 0, 8])),
    ],
    "reduction": [
        (lambda x: sigmoid(ops.ReduceSum(axes=[0])(exp(x) * x)), ROWS),
        (lambda x: x * sigmoid(mean(x * x)), ROWS),
        (softmax_by_hand, ROWS),
        (softmax_by_hand, ROWS[:1]),
    ],
    "formula": [(lambda ids: relu(ops.Gather()(normal(9, 20), ids)), np.array([3, 0, 8]))],
    "pointwise": [
        (lambda x: exp(x) * sigmoid(x) + relu(x), ROWS),
        (lambda x: (y := relu(x), exp(y), y + 1), ROWS),
        (lambda x: encode(relu(decode(x))), CODES),
    ],
}


@pytest.mark.parametrize(
    ("name", "function", "array"), [(n, *case) for n, cases in ONE_KERNEL.items() for case in cases]
)
def test_a_family_runs_as_one_kernel(name, function, array):
    (entry,) = (entry for entry in check(function, array).explanation.entries if entry.kernels)
    assert (entry.pattern, len(entry.kernels)) == (name, 1)


def gated_mlp(x):
    up, gate = dense(x), dense(x, 1)
    return dense(up * (gate * sigmoid(gate)), 2)


def attention_backward(x):
    weights = exp((x @ x) * 0.1 - 2)
    excess = x @ normal(6, 6) - ops.ReduceSum(axes=[-1], keep_dims=True)(x * normal(6, 6))
    scores = weights * excess * 0.1
    return weights @ x, scores @ x, ops.MatMul(transpose_a=True)(scores, x)


@pytest.mark.parametrize(
    ("name", "function", "array", "kernels"),
    [
        ("gated_mlp", gated_mlp, ROWS, 3),
        ("scaled_matmul", lambda x: relu(dense(relu(x * normal(20)))), ROWS, 2),
        ("residual_block", lambda x: relu(conv(relu(conv(x)), 1) + x), IMAGE, 2),
        ("residual_block", lambda x: relu(conv(relu(conv(x)), 1) + conv(x, 2)), IMAGE, 3),
        ("convolution_depthwise", lambda x: relu(conv(relu(conv(x)), groups=8)), IMAGE, 2),
        ("attention_backward", attention_backward, normal(6, 6), 6),
    ],
)
def test_a_block_is_one_partition_but_compiles_to_its_own_fusions(name, function, array, kernels):
    (part,) = partition(build(function, array)[0].to_ir())
    assert part.fusion.name == name
    program = check(function, array)
    assert len(fused(program)) == kernels
    assert name not in program.explain() and "split up" not in program.explain()


def test_a_shared_result_is_stored_beside_its_activation():
    program = check(lambda x: dense(relu(y := dense(x)), 1) + y, ROWS)
    assert fused(program) == ["MatMul + ReLU", "MatMul + Add"]


def test_statistics_may_leave_a_fused_norm():
    def with_stats(x):
        dst, *stats = ops.LayerNorm(use_affine=False).node([x]).outputs
        return relu(dst), *stats

    assert fused(check(with_stats, ROWS)) == ["LayerNorm + ReLU"]


def test_a_broadcast_ends_the_post_ops_but_keeps_the_earlier_ones():
    program = check(lambda x, y: relu(dense(x)) + exp(y), ROWS, normal(3, 6, 20))
    assert fused(program) == ["MatMul + ReLU", "Exp + Add"]
    assert "near miss: matmul stops at Add: it fails keeps_shape" in program.explain()


def test_a_broadcast_producer_is_not_computed_over_and_over():
    assert fused(check(lambda x, y: relu(x) + exp(y), ROWS, normal(20))) == ["Exp", "ReLU + Add"]


def test_work_on_large_constants_runs_once():
    large = normal(300, 300)
    program = check(lambda x: x + exp(ops.MatMul()(large, large / 300)), large)
    assert fused(program) == ["Add"]


def test_a_dequantisation_goes_to_its_reader_and_not_to_the_quantisation_before_it():
    def twice(x):
        pool = ops.AvgPool(**WINDOW, kernel=(1, 1), exclude_pad=False)
        y = encode(pool(decode(encode(relu(decode(x))))))
        return conv(decode(y))

    assert fused(check(twice, CODES)) == [
        "Dequantize + ReLU + Quantize",
        "Dequantize + AvgPool + Quantize",
        "Dequantize + Convolution",
    ]


def test_a_quantised_residual_sum_is_a_post_op():
    def block(x):
        return encode(decode(encode(conv(decode(x)) / 16)) + decode(x))

    assert len(fused(check(block, CODES))) == 1


@pytest.mark.parametrize("axis", [0, 2, -1])
def test_a_quantised_concatenation_stores_no_floats(axis):
    def joined(x, y):
        whole = ops.Concat(axis=axis)(decode(x), ops.Dequantize(scales=[0.5])(y))
        scales = [0.5 + n for n in range(whole.shape[-1])]
        return ops.Quantize(qtype="per_channel", axis=-1, scales=scales)(whole, dtype="s8")

    (entry,) = check(joined, CODES, CODES[:, ::-1].copy()).explanation.entries
    assert (entry.pattern, len(entry.kernels)) == ("concat", 2)


def test_a_bad_index_is_blamed_on_its_own_input_even_in_a_shared_kernel():
    def two(a, b):
        first, second = ops.Gather()(ROWS, a, name="words"), ops.Gather()(ROWS, b, name="types")
        return norm(first + second)

    graph, feed = build(two, np.array([1, 2]), np.array([1, 6]))
    program = opweld.compile(graph)
    assert len(fused(program)) == 1
    with pytest.raises(opweld.OpweldError, match=r"^input 'x1', read by Gather 'types': an index"):
        program.run(feed)
