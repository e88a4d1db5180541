"""Segments' programs in the disk cache: a hit compiles nothing, and nothing stale is a hit."""

import copy
import subprocess
import sys
from functools import partial
from threading import Event

import numpy as np
import pytest
import torch
from torch import nn

import opweld.torch
from opweld import fusion, ops
from opweld.compiler import store
from opweld.frontends.torch import programs, segment
from opweld.frontends.torch.weights import STEADY_CALLS
from opweld.partition import registry
from tests.frontends.torch.common import assert_same, compiled

X = torch.linspace(-1, 1, 4 * 200).reshape(4, 200)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path))
    with torch.no_grad():
        yield tmp_path
    store.wait_for_writers()


@pytest.fixture
def compiles(monkeypatch):
    """Trace a model anew and check its result. Says whether a program had to be compiled."""
    calls, real = [], programs.compile_graph
    monkeypatch.setattr(programs, "compile_graph", lambda *a, **k: calls.append(1) or real(*a, **k))

    def run(model, x=X, tolerance=1e-5, **options):
        torch.compiler.reset()
        calls.clear()
        assert_same(compiled(model, **options)(x), model(x), tolerance)
        assert not opweld.torch.left_to_torch()
        store.wait_for_writers()
        return bool(calls)

    return run


def dense():
    return nn.Sequential(nn.Linear(200, 400), nn.LayerNorm(400), nn.LeakyReLU(0.1)).eval()


def sizes(folder):
    return sorted(path.stat().st_size for path in folder.glob("*.program"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_equal_model_is_a_hit(compiles, dynamic):
    model = dense()
    assert compiles(model, dynamic=dynamic)
    assert not compiles(copy.deepcopy(model), X[:3] if dynamic else X, dynamic=dynamic)
    assert "MatMul" in opweld.torch.explain()


def test_another_process_finds_the_program():
    script = f"""if True:
        import torch, opweld.torch
        torch.manual_seed(0)
        torch.set_num_threads({torch.get_num_threads()})
        model, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.ones(3, 8)
        fast = torch.compile(model, backend=opweld.torch.backend, dynamic=True)
        assert torch.allclose(fast(x), model(x), atol=1e-5) and not opweld.torch.left_to_torch()
    """
    exec(script, {})
    store.wait_for_writers()
    refusal = "import opweld.frontends.torch.programs as p; p.compile_graph = None\n"
    subprocess.run([sys.executable, "-c", refusal + script], check=True)


def test_any_change_to_the_model_or_the_input_is_a_miss(compiles):
    model = dense()
    assert compiles(model)
    model[0].weight.data[123, 45] += 1
    assert compiles(model)
    model[1].weight, model[1].bias = model[1].bias, model[1].weight
    assert compiles(model)
    model[1].eps = 0.5
    assert compiles(model)
    assert compiles(model, X[:3])
    assert compiles(model, X.t().contiguous().t())
    assert compiles(lambda x: x * 2) and compiles(lambda x: x * 3)
    assert not compiles(model)


def test_any_change_to_the_settings_is_a_miss(compiles, request, monkeypatch):
    model, matmul = dense(), torch.backends.mkldnn.matmul
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    monkeypatch.setattr(registry, "_disabled", set())
    assert compiles(model)
    torch.set_num_threads(torch.get_num_threads() + 1)
    assert compiles(model)
    fusion.disable("matmul")
    assert compiles(model) and not compiles(model)
    matmul.fp32_precision = "bf16"
    assert compiles(model, tolerance=0.02)


def test_a_users_fusion_is_never_cached(compiles, folder, monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    @fusion.define()
    def mine():
        return fusion.op(ops.Exp) >> fusion.op(ops.Tanh)

    fusion.register(mine)
    assert compiles(dense()) and not sizes(folder)


def test_the_cache_can_be_turned_off(compiles, folder, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "0")
    assert compiles(dense()) and not sizes(folder)


def test_a_write_to_the_weights_while_the_entry_is_written_does_not_reach_it(compiles, monkeypatch):
    model, changed, real = dense(), Event(), store.as_sections
    twin = copy.deepcopy(model)
    monkeypatch.setattr(store, "as_sections", lambda program: changed.wait(30) and real(program))
    compiled(model)(X)
    for parameter in model.parameters():
        parameter.data.add_(1)
    changed.set()
    assert not compiles(twin)


def test_weights_that_change_while_compiling_are_not_stored(folder, monkeypatch):
    model, real = dense(), programs.compile_graph

    def interrupted(*args, **options):
        model[0].bias.data.add_(1)
        return real(*args, **options)

    monkeypatch.setattr(programs, "compile_graph", interrupted)
    compiled(model)(X)
    store.wait_for_writers()
    assert not sizes(folder)


def test_only_a_graphs_first_weights_are_stored(folder):
    fast = compiled(model := dense())
    for _ in range(3):
        for _ in range(STEADY_CALLS + 1):
            assert_same(fast(X), model(X))
        model[0].weight.mul_(2)
    opweld.torch.refresh()
    fast(X)
    store.wait_for_writers()
    assert [size > model[0].weight.nbytes for size in sizes(folder)] == [False, True]


def test_the_graphs_of_a_model_store_their_weights_once(compiles, folder):
    fast = compiled(model := dense(), dynamic=False)
    for x in (X.repeat(9, 1), X.repeat(10, 1)):
        assert_same(fast(x), model(x))
    store.wait_for_writers()
    assert [size > model[0].weight.nbytes for size in sizes(folder)] == [False, True]
    programs._stores.clear()  # as in a new process, whose first graph is the second one
    assert not compiles(model, x)
    programs._stores.clear()
    max(folder.glob("*.program"), key=lambda path: path.stat().st_size).unlink()
    assert compiles(model, x) and not compiles(model, x)


def test_a_large_embedding_table_is_read_where_it_lies(compiles, folder):
    model, ids = nn.Embedding(segment.LARGE_TABLE // 64, 64), torch.tensor([5, 77])
    assert compiles(model, ids)
    model.weight.data[77, 3] = np.pi
    assert not compiles(model, ids) and sizes(folder)[-1] < model.weight.nbytes / 10


def test_training_reuses_both_graphs(monkeypatch):
    """As when transformers sets `config.problem_type` in the first step, so torch traces again."""
    model = dense().train()
    with torch.enable_grad():
        for _ in range(2):
            torch.compiler.reset()
            got = torch.autograd.grad(compiled(model)(X).square().sum(), model[0].weight)
            assert_same(got, torch.autograd.grad(model(X).square().sum(), model[0].weight), 1e-4)
            assert not opweld.torch.left_to_torch()
            model[0].weight.data.add_(0.01)
            monkeypatch.setattr(programs, "compile_graph", None)
