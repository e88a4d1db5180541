import itertools
import logging
import os
import subprocess
import sys

import pytest

import opweld
from opweld import ops
from opweld.fusion import Fusion, having, repeat, subgraph
from opweld.match.claims import Claims
from opweld.match.state import MatchState
from opweld.partition.driver import partition
from opweld.tensor.logical import LogicalTensor
from tests.helpers import build, normal
from tests.partition.random_graphs import check_partitions, check_results, random_graph

relu, exp, tanh = ops.ReLU(), ops.Exp(), ops.Tanh()
RELU, EXP, TANH = map(having, (ops.ReLU, ops.Exp, ops.Tanh))


def parts(function, *fusions, **options):
    graph = build(function, normal(4, 4))[0].to_ir()
    found = partition(graph, fusions, **options)
    return [(p.fusion and p.fusion.name, " ".join(n.op.kind for n in p.nodes)) for p in found]


def three(x):
    return tanh(exp(relu(x)))


def test_priority_decides_and_then_the_order_of_declaration():
    head, tail = Fusion("head", 1, "k", (RELU >> EXP,)), Fusion("tail", 1, "k", (EXP >> TANH,))
    assert parts(three, head, tail) == [("head", "ReLU Exp"), (None, "Tanh")]
    assert parts(three, tail, head) == [(None, "ReLU"), ("tail", "Exp Tanh")]
    assert parts(three, head, Fusion("tail", 2, "k", tail.patterns)) == parts(three, tail)


def test_the_first_of_several_patterns_that_matches_wins():
    several = Fusion("several", 1, "k", (RELU >> TANH, RELU >> EXP, RELU >> EXP >> TANH))
    assert parts(three, several)[0] == ("several", "ReLU Exp")


def test_a_fusion_for_another_engine_is_left_out():
    gpu = Fusion("gpu", 1, "k", (RELU >> EXP >> TANH,), engine="gpu")
    assert (len(parts(three, gpu)), len(parts(three, gpu, engine="gpu"))) == (3, 1)


def test_a_pattern_larger_than_what_is_free_is_not_tried():
    tried = []
    large = Fusion("large", 1, "k", (RELU.where(tried.append) >> EXP,))
    parts(three, Fusion("tail", 2, "k", (EXP >> TANH,)), large)
    assert not tried


def test_partitions_come_after_those_that_they_read():
    """The partition that ends last must run first, since its early result feeds the other."""
    pair = Fusion("pair", 1, "k", (RELU.exposing() >> TANH,))
    found = parts(lambda x: (exp(y := relu(x)), tanh(y)), pair)
    assert found == [("pair", "ReLU Tanh"), (None, "Exp")]


def unknown_sizes(kinds):
    """A chain of ops on logical tensors of which only the number type is known."""
    graph, tensors = opweld.Graph(), (LogicalTensor(id, "f32") for id in itertools.count())
    value = next(tensors)
    for kind in kinds.split():
        others = [next(tensors)] if kind in ("MatMul", "Add") else []
        graph.add_op(kind, [value, *others], [value := next(tensors)])
    return graph


def test_ops_fuse_before_their_shapes_are_known_but_never_with_a_wildcard():
    graph = unknown_sizes("MatMul Add ReLU Wildcard Exp Tanh")
    found = [(len(part.ops), part.supported) for part in graph.partitions()]
    assert found == [(3, True), (1, False), (2, True)]
    everything = Fusion("everything", 1, "k", (repeat(having(), at_most=9),))
    assert len(graph.partitions(fusions=[everything])) == 3
    assert len(graph.partitions("debug")) == 6


def layers(x, count):
    mask = relu(x)
    for _ in range(count):
        y = ops.LayerNorm(use_affine=False, keep_stats=False)(x)
        x = x + ops.SoftMax()(y @ y + mask) @ y
        x = x * ops.SoftMax()(ops.ReduceSum(axes=[1], keep_dims=True)(x) + exp(x))
    return x


def there_and_back(x, count):
    """Like a training step, in which the first results are read last."""
    copy = ops.Concat(axis=0)  # takes no post-ops
    saved = [x := relu(copy(x)) for _ in range(count)]
    for value in reversed(saved):
        x = copy(x) * value
    return x


@pytest.mark.parametrize(("model", "size"), [(layers, 30), (there_and_back, 200)])
def test_work_grows_linearly_with_the_graph(model, size, monkeypatch):
    calls = []
    for owner, name in [(MatchState, "taking"), (Claims, "_after")]:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, method=method: calls.append(1) or method(*a))

    def work(count):
        calls.clear()
        partition(build(lambda x: model(x, count), normal(4, 4))[0].to_ir())
        return len(calls)

    assert work(4 * size) < 4.2 * work(size)


GREEDY = [  # small groups with many outputs, so that cycles through earlier ones are common
    Fusion("forks", 3, "k", (having(ops.Add, ops.MatMul).exposing() >> having().at(None),)),
    Fusion("graphs", 2, "k", (having(ops.Multiply) >> subgraph(having().exposing(), at_most=3),)),
    Fusion("paths", 1, "k", (repeat(having(reads_match=True).at(None).exposing(), at_most=3),)),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_have_no_cycle_among_their_partitions(seed):
    graph = random_graph(seed, most_ops=40)[0].to_ir()
    for fusions in (None, GREEDY):
        check_partitions(graph, fusions)


@pytest.mark.parametrize("seed", range(100))
def test_random_graphs_give_the_same_results_fused_and_unfused(seed):
    check_results(seed)


def test_hits_and_near_misses_are_logged(caplog):
    picky = Fusion("picky", 99, "k", (RELU >> EXP.where(lambda node: False),))
    with caplog.at_level(logging.DEBUG, "opweld"):
        parts(lambda x: exp(relu(x)), picky, Fusion("one", 1, "k", (EXP,)))
    assert caplog.messages[0] == "one takes [Exp]"
    assert caplog.messages[1].startswith("near miss: picky stops at Exp: it fails the test at")


COMPILE = """
import opweld
graph = opweld.Graph()
graph.output("y", graph.input("x", [4]) * 2 + 1)
opweld.compile(graph)
"""


@pytest.mark.parametrize(("level", "lines"), [("0", 0), ("1", 2), ("debug", 3)])
def test_the_environment_turns_the_log_on(level, lines):
    env = os.environ | {"OPWELD_VERBOSE": level}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, lines)
    if lines:
        assert done.stderr.startswith("opweld: pointwise takes [Multiply, Add]\n")
        assert "opweld: compiled 2 ops in 1 kernel" in done.stderr
