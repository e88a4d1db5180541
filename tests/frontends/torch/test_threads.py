"""A child that is forked after torch's OpenMP threads have run."""

import multiprocessing
import sys
from functools import partial

import pytest
import torch

from opweld.frontends.torch import threads
from tests.frontends.torch.common import compiled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is torch safe to fork")


@pytest.fixture(autouse=True)
def two_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)


def holds_in_a_child(condition):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not condition()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_the_child_runs_programs_and_torchs_ops_and_compiles():
    x, fast = torch.rand(300, 300), compiled(lambda x: torch.special.i0((x @ x).sin()) + 1)
    expected = fast(x)

    def works():
        same = torch.equal(fast(x), expected) and torch.get_num_threads() == 2
        return same and torch.allclose(compiled(lambda x: x.t().exp())(x), x.t().exp())

    assert holds_in_a_child(works)
    assert torch.equal(fast(x), expected) and torch.get_num_threads() == 2


def test_without_a_way_to_release_the_threads_the_child_uses_its_own(monkeypatch):
    monkeypatch.setattr(threads, "_pause", None)
    x, fast = torch.rand(300, 300), compiled(lambda x: (x @ x).sin())
    expected = fast(x).numpy()
    assert holds_in_a_child(lambda: (fast(x).numpy() == expected).all())
