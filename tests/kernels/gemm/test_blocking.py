import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.cli.demo import resnet50
from opweld.compiler.constants import split_constant
from opweld.jit.target import TARGETS
from opweld.lowering.lower import lower
from opweld.tensor.evaluation import resolve
from tests.helpers import check, normal


def encoder_layer(length):
    graph, width, heads = opweld.Graph(), 768, 12
    x = graph.input("x", (length, width))

    def dense(x, columns):
        return x @ np.zeros((x.shape[-1], columns), np.float32)

    q, k, v = (dense(x, width).reshape(-1, heads, 64).transpose(1, 0, 2) for _ in range(3))
    mixed = ops.SoftMax(axis=-1)(ops.MatMul(transpose_b=True)(q, k)) @ v
    x = dense(mixed.transpose(1, 0, 2).reshape(-1, width), width) + x
    graph.output("y", dense(ops.GELU()(dense(x, 4 * width)), width))
    return graph


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("threads", [8, 64])
@pytest.mark.parametrize(
    "graph", [resnet50(), encoder_layer(128), encoder_layer("length")], ids=["resnet", "128", "any"]
)
def test_plans_feed_many_cores(graph, threads, isa):
    """If all tasks of a kernel took equally long, threads would work for most of a run."""
    _, kernels = split_constant(lower(graph.to_ir(), TARGETS[isa], threads).kernels)
    work, tasks = np.array(
        [[resolve(n, lambda _: 128) for n in (k.operations, k.tasks)] for k in kernels]
    ).T
    elapsed = work / tasks * np.ceil(tasks / threads)
    assert work.sum() / threads / elapsed.sum() > 0.75


@pytest.mark.parametrize("rows", [1, 4, "m"])
@pytest.mark.parametrize(("depth", "columns"), [(301, 333), (2052, 70), (2054, 70), (3, 40_001)])
def test_weights_in_streams(rows, depth, columns, linked):
    for count in [1, 31] if rows == "m" else [rows]:
        x, weights = normal(2, count, depth)[0], normal(depth, columns)
        check(lambda x, w=weights: x @ w, x, shapes=[(rows, depth)], isa="avx2")
    in_pieces = rows == "m" and depth == 2054
    assert linked[0].space.blocking.streams == (1 if in_pieces else 4)


@pytest.mark.parametrize(("rows", "heights"), [(196, [6]), (1021, [6]), (49, [6, 5])])
def test_the_last_tile_repeats_rows_only_if_they_are_few(rows, heights, linked):
    weights = normal(1100, 16)
    check(lambda x: ops.ReLU()(x @ weights), normal(rows, 1100), isa="avx2")
    assert linked[0].space.blocking.heights(rows) == heights


def test_a_tile_is_tall_enough_to_pay_for_its_loads_from_l2(linked):
    weights = normal(440, 440)
    check(lambda x: x @ weights, normal(196, 440), isa="avx2")
    assert linked[0].space.blocking.heights(196)[0] >= 4


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("k", [200_000, "k"])
def test_a_long_sum_keeps_its_digits(rows, k):
    x, y = np.full((rows, 200_000), 1.1, np.float32), np.full((200_000, 3), 1.1, np.float32)
    check(lambda x, y: x @ y, x, y, shapes=[(rows, k), (k, 3)], tolerance=2e-5)


@pytest.mark.parametrize("k", [768, 3072])
def test_a_tall_product_reuses_each_fetch_of_a_large_weight(k):
    graph = opweld.Graph()
    graph.output("y", graph.input("x", (4096, k)) @ np.zeros((k, 768), np.float32))
    _, (kernel,) = split_constant(lower(graph.to_ir(), TARGETS["avx512"], 2).kernels)
    assert kernel.space.blocking.tiles_per_task >= 12
    assert kernel.space.blocking.tasks_share_b == (k > 1024)
