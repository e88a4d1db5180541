"""A compile joins the partitions into one program, with no copy that a layout can avoid."""

import numpy as np

from opweld import ops
from opweld.jit.target import host
from opweld.lowering.lower import lower
from opweld.runtime.arena import plan_arena
from tests.helpers import build, check, fused, normal

relu, IMAGE = ops.ReLU(), normal(1, 16, 5, 5)


def conv(x, seed=0):
    window = {"strides": (1, 1), "pads_begin": (0, 0), "pads_end": (0, 0), "dilations": (1, 1)}
    op = ops.Convolution(**window, data_format="NCX", weights_format="OIX")
    return op(x, normal(16, 16, 1, 1, seed=seed) / 4)


def runs(program):
    return [kernel for entry in program.explanation.entries for kernel in entry.kernels]


def stack(x, depth):
    for seed in range(depth):
        x = relu(conv(x, seed))
    return x


def test_a_layout_flows_from_one_partition_to_the_next():
    """Only the two ends are channels first, however many convolutions lie between."""
    short, long = (runs(check(lambda x, n=n: stack(x, n), IMAGE)) for n in (2, 5))
    assert len(long) == len(short) + 3 and len(short) <= 4


def test_readers_share_a_reorder():
    one = runs(check(lambda x: conv(x), IMAGE))
    assert len(runs(check(lambda x: conv(x) + conv(x, 1) + conv(x, 2), IMAGE))) == len(one) + 2


def test_reorders_that_undo_each_other_cost_nothing():
    def there_and_back(x):
        y = ops.Reorder()(relu(x).transpose(0, 2, 3, 1))
        return ops.Reorder()(y.transpose(0, 3, 1, 2))

    assert len(runs(check(there_and_back, IMAGE))) == 1


def test_a_transposed_operand_and_result_are_only_addresses():
    program = check(
        lambda x: ops.SoftMax(axis=-1)(x.transpose(1, 0, 2)).transpose(1, 0, 2), normal(3, 4, 20)
    )
    assert len(runs(program)) == 1


def test_a_concatenation_is_written_in_place():
    def joined(x):
        return ops.Concat(axis=1)(x @ normal(8, 5), ops.Concat(axis=1)(relu(x), ops.Exp()(x)))

    assert fused(check(joined, normal(6, 8))) == ["MatMul", "ReLU", "Exp"]


def test_weights_are_transformed_once():
    (entry,) = check(lambda x: x @ normal(200, 200), normal(60, 200)).explanation.entries
    assert (len(entry.prepared), len(entry.kernels)) == (1, 1)


def test_memory_is_reused_by_lifetime():
    def deep(x):
        for _ in range(20):
            x = ops.SoftMax()(x)
        return x

    kernels = lower(build(deep, normal(4, 8))[0].to_ir(), host(), 1).kernels
    temporaries = [[b for b in kernel.buffers if b.role == "temporary"] for kernel in kernels]
    assert (len(kernels), len(plan_arena(temporaries))) == (20, 2)


def test_one_value_can_be_several_outputs_and_an_input_too():
    check(lambda x: (y := relu(x), y, ops.Concat(axis=0)(y, x, y), x), np.float32([[1, -2]]))
