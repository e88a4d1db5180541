"""What torch expects of a backend, beyond the right numbers."""

import copy
import gc
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opweld.torch
from opweld.frontends.torch import programs, segment
from opweld.frontends.torch.weights import STEADY_CALLS
from opweld.jit.target import host
from opweld.runtime.scheduler import scheduler_code
from opweld.runtime.thread_pool import thread_pool
from tests.frontends.torch.common import assert_same, check, compiled


@pytest.fixture
def compilations(monkeypatch):
    """For each program that is compiled or loaded, whether it packs weights."""
    seen = []

    def program_for(graph, weights, *rest):
        seen.append(bool(weights))
        return programs.program_for(graph, weights, *rest)

    monkeypatch.setattr(segment, "program_for", program_for)
    return seen


def test_outputs_have_eagers_strides_and_aliases():
    def function(x, gaps):
        y = x.relu() + gaps
        return y, y[:, 1].transpose(0, 1), x[0], x.clone(), x.contiguous(), y.clone()

    x = torch.randn(2, 5, 3, 4).to(memory_format=torch.channels_last)
    gaps = torch.randn(9, 9)[1:7:2, 2:3].expand(3, 4)
    got = check(function, x, gaps)
    assert [y.stride() for y in got] == [y.stride() for y in function(x, gaps)]
    storages = [y.untyped_storage().data_ptr() for y in (*got, x)]
    assert [storages.index(address) for address in storages] == [0, 0, 2, 3, 4, 5, 2]
    x.resize_(999), got[0].resize_(999)  # sharing memory with NumPy would have forbidden this


def test_mutated_inputs_and_buffers_are_updated():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            x[1:].mul_(2)
            return self.total.add_(x) + 1

    model, x = Counter(), torch.ones(3)
    fast = compiled(model)
    assert [fast(x).tolist() for _ in range(2)] == [[2, 3, 3], [3, 7, 7]]
    assert (x.tolist(), model.total.tolist()) == ([1, 4, 4], [2, 6, 6])


def test_torch_runs_what_opweld_lacks():
    def function(x):
        spectrum = torch.fft.rfft(x.relu() + 1).abs()
        return torch.special.i0(x).t() * spectrum.sum() + x.t()

    left = {"aten::_fft_r2c", "aten::abs", "aten::i0"}
    check(function, torch.randn(3, 8), left=left)
    assert "Wildcard: 1 x aten::i0: opweld has no such op" in opweld.torch.explain()
    assert "complex64" in opweld.torch.left_to_torch()["aten::abs"]


@torch.library.custom_op("tests::strays", mutates_args=())
def strays(x: torch.Tensor, rows: int) -> torch.Tensor:
    return x[:rows].t().contiguous().t() + 1


strays.register_fake(lambda x, rows: torch.empty_like(x))


@pytest.mark.parametrize(("rows", "detours"), [(4, 0), (2, 1)])
def test_an_op_may_stray_from_its_traced_strides_or_shape(rows, detours):
    x = torch.randn(4, 3)
    assert_same(compiled(lambda x: strays(x, rows) * 2)(x), (x[:rows] + 1) * 2)
    assert opweld.torch.explain().count("not what torch traced") == detours


def test_sizes_may_come_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(lambda x: (x[x > 0] * 2).exp().sum() + x, fullgraph=True)
        for x in torch.tensor([[1.0, -1, 2], [-1, -1, -1], [0, 0, 1]]):
            assert_same(fast(x), (x[x > 0] * 2).exp().sum() + x)


def test_integer_arguments_may_vary():
    """As in transformers, which keeps the last `n` logits, or all of them for 0."""

    def function(x, n):
        return (x[-n:] @ x.t() + n).tanh()

    fast, x = compiled(function, dynamic=True), torch.randn(7, 4)
    for n in (0, -2, 3, 2):
        assert_same(fast(x, n), function(x, n))
    assert not opweld.torch.left_to_torch()


def test_scalars_and_empty_tensors():
    def function(empty, one):
        return empty.sum(0), empty.t() @ empty, empty * one, one.sum(0), one.argmax(), one.t() + 1

    check(function, torch.ones(0, 3), torch.tensor(2.0))


def test_random_draws_are_eagers():
    def function(x):
        return F.dropout(x.t() * 2, 0.3) + torch.rand_like(x.exp().t()) + F.dropout(x, 0.5).t()

    x, results = torch.randn(4, 6, requires_grad=True), []
    for each in (function, compiled(function)):
        torch.manual_seed(1)
        y = each(x)
        results.append([y, torch.autograd.grad(y.sum(), x)])
    assert_same(*results)


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_index_gets_torchs_error(bad):
    with pytest.raises(IndexError, match="out of range"):
        compiled(lambda ids, table: F.embedding(ids, table))(torch.tensor([bad]), torch.ones(5, 2))


def test_options_are_checked():
    with pytest.raises(Exception, match=r"no option.*freezing"):
        compiled(torch.relu, options={"freezing": True})(torch.ones(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 16), nn.Parameter(torch.randn(40, 16))
        self.norm, self.mix, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 11)

    def forward(self, ids):
        x = self.words(ids) + self.places[: ids.shape[1]]
        q, k, v = self.mix(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        return self.out(F.gelu(x + mixed.flatten(2)))


def cnn():
    first = [
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*first, nn.Conv2d(8, 9, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@torch.no_grad()
def test_a_new_size_compiles_nothing(compilations):
    model = Block()
    fast = compiled(model, dynamic=True)
    for shape in [(2, 5), (3, 17), (2, 33)]:
        ids = torch.randint(0, 11, shape)
        assert_same(fast(ids), model(ids))
    assert (compilations, opweld.torch.left_to_torch()) == ([True], {})
    assert "[attention]" in opweld.torch.explain()


@torch.no_grad()
def test_images_of_any_size(compilations):
    model = cnn().eval()
    fast = compiled(model, dynamic=True)
    for shape in [(2, 3, 20, 15), (4, 3, 17, 30)]:
        x = torch.randn(shape)
        assert_same(fast(x), model(x))
    assert (compilations, opweld.torch.left_to_torch()) == ([True], {})
    assert "BatchNorm" not in opweld.torch.explain()


@pytest.mark.parametrize(
    ("make", "x", "labels"),
    [(cnn, torch.randn(4, 3, 10, 10), (4,)), (Block, torch.randint(0, 11, (2, 7)), (14,))],
)
def test_training_follows_eager(make, x, labels):
    model, labels = make(), torch.randint(0, 9, labels)
    twin, histories = copy.deepcopy(model), []
    for module, forward in [(model, model), (twin, compiled(twin))]:
        optimiser = torch.optim.SGD(module.parameters(), 0.05, momentum=0.5)
        histories.append([])
        for _ in range(20):
            optimiser.zero_grad()
            loss = F.cross_entropy(forward(x).flatten(0, -2), labels)
            loss.backward()
            histories[-1].append([loss, *(p.grad for p in module.parameters())])
            optimiser.step()
    assert_same(*histories, tolerance=1e-4)
    assert_same(dict(twin.state_dict()), dict(model.state_dict()), tolerance=1e-4)
    assert histories[1][-1][0] < 0.9 * histories[1][0][0]
    assert "backward graph" in opweld.torch.explain() and not opweld.torch.left_to_torch()


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(autocast):
    """Both sides round to 8 bits, at different places."""
    model, ids = Block() if autocast else Block().bfloat16(), torch.randint(0, 11, (2, 7))
    results = []
    for forward in (model, compiled(model)):
        with torch.autocast("cpu", enabled=autocast):
            y = forward(ids)
        results.append([y, torch.autograd.grad(y.square().sum(), list(model.parameters()))])
    assert_same(*results, tolerance=2**-5)
    assert y.dtype == torch.bfloat16 and not opweld.torch.left_to_torch()


def small():
    return nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30)).eval()


def stepped(model):
    """One element moves, and its version does not."""
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[3, 7] = 1
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


CHANGES = [
    lambda model: model.load_state_dict(small().state_dict()),
    stepped,
    lambda model: model[0].weight[3, 7].add_(1),
    lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(30, 20))),
    lambda model: setattr(model[0].weight, "data", torch.randn(30, 20)),
    lambda model: model[0].weight.data.mul_(2),
    lambda model: (model.train()(torch.randn(4, 20)), model.eval()),
]


@torch.no_grad()
def test_results_are_never_stale(compilations):
    model, x = small(), torch.randn(4, 20)
    fast = compiled(model)
    for change in CHANGES:
        opweld.torch.refresh()
        before = fast(x)
        assert compilations[-1]
        change(model)
        assert not torch.allclose(before, model(x))
        assert_same(fast(x), model(x))


@torch.no_grad()
def test_weights_are_packed_again_once_they_are_steady(compilations):
    model, x = small(), torch.randn(4, 20)
    fast = compiled(model)
    for _ in range(2 * STEADY_CALLS):
        model[0].bias.add_(1)
        fast(x)
    assert compilations == [True, False]
    for _ in range(2 * STEADY_CALLS):
        assert_same(fast(x), model(x))
    assert compilations == [True, False, True]


@torch.no_grad()
@pytest.mark.parametrize("packs", [True, False])
def test_one_element_written_through_data(packs):
    model, x = small(), torch.randn(4, 20)
    fast = compiled(model, options={"pack_weights": packs})
    fast(x)
    model[0].weight.data[3, 7] += 1
    if packs:
        opweld.torch.refresh()
    assert_same(fast(x), model(x))


@torch.no_grad()
def test_instances_share_a_graph_but_not_their_weights():
    def call(model, x):
        return model(x)

    fast, x, models = compiled(call), torch.randn(4, 20), [small(), small()]
    for model in models * (STEADY_CALLS + 2):
        assert_same(fast(model, x), model(x))
    assert opweld.torch.explain().count("inference graph") == 1
    storage = weakref.ref(model[0].weight.untyped_storage())
    del model, models[1]
    gc.collect()
    assert storage() is None


@torch.inference_mode()
def test_weights_without_a_version_are_not_packed(compilations):
    model, x = small(), torch.randn(4, 20)
    fast = compiled(model)
    for _ in range(2):
        assert_same(fast(x), model(x))
        model[0].weight[3, 7] += 1
    assert compilations == [False]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may have no OpenMP")
@torch.no_grad()
def test_it_needs_no_compiler_and_runs_on_torchs_threads(monkeypatch, request):
    monkeypatch.setenv("PATH", "")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    x, results = torch.randn(200, 200), []
    fast = compiled(lambda x: (x @ x).tanh())
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(fast(x))
        assert f"{threads} thread" in opweld.torch.explain()
        monkeypatch.setattr(
            thread_pool(scheduler_code(host())), "run_job", None
        )  # so opweld's own threads cannot run
    assert torch.equal(*results)
    assert_same(results[0], (x @ x).tanh(), 1e-4)
