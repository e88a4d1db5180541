"""A newer torch, or a bug in opweld, costs speed and never the result."""

import pytest
import torch
from torch.nn import functional as F

import opweld.torch
from opweld.frontends.torch import schemas, segment
from opweld.frontends.torch.context import LOWERINGS
from opweld.frontends.torch.decompositions import decompositions
from opweld.frontends.torch.schemas import ARGUMENTS
from tests.frontends.torch.common import assert_same, check, compiled

X = torch.linspace(-2, 2, 12).reshape(3, 4)


def test_the_arguments_of_every_lowered_op_are_listed():
    assert LOWERINGS.keys() <= ARGUMENTS.keys()


def test_the_installed_torch_has_the_listed_arguments():
    import torch._inductor.inductor_prims  # defines prims::fma

    for name in ARGUMENTS:
        space, packet, overload = [*name.replace("::", ".").split("."), "default"][:3]
        op = getattr(getattr(getattr(torch.ops, space), packet), overload)
        assert schemas.schema_change(op) is None, name


@pytest.mark.parametrize(
    ("known", "reason"),
    [
        (["self"], "argument 'approximate'"),
        (["approximate", "self"], "not (approximate, self)"),
    ],
)
def test_an_op_whose_schema_has_changed_is_left_to_torch(known, reason, monkeypatch):
    monkeypatch.setitem(ARGUMENTS, "aten::gelu", known)
    check(lambda x: F.gelu(x * 2, approximate="tanh") + 1, X, left={"aten::gelu"})
    assert reason in opweld.torch.left_to_torch()["aten::gelu"]


def test_so_is_one_that_opweld_would_decompose(monkeypatch, request):
    monkeypatch.setitem(ARGUMENTS, "aten::logit", ["self"])
    decompositions.cache_clear()
    request.addfinalizer(decompositions.cache_clear)
    check(lambda x: torch.logit(x.sigmoid(), 0.2), X, left={"aten::logit"})
    assert "'eps'" in opweld.torch.left_to_torch()["aten::logit"]


@pytest.mark.parametrize("passes_trial", [False, True])
def test_a_lowering_that_fails_leaves_only_its_op(passes_trial, monkeypatch):
    real = LOWERINGS["aten::tanh"]

    def broken(context, x):
        return real(context, x) if passes_trial and x.producer is None else [][0]

    monkeypatch.setitem(LOWERINGS, "aten::tanh", broken)
    check(lambda x: (x * 2).tanh() + 1, X, left={"aten::tanh"})
    assert "IndexError: list index out of range" in opweld.torch.left_to_torch()["aten::tanh"]
    assert "segment 1" in opweld.torch.explain()


def test_a_compile_that_fails_leaves_its_segment(monkeypatch):
    monkeypatch.setattr(segment, "program_for", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="leaves a part of the model to torch.*ZeroDivisionError"):
        assert_same(compiled(lambda x: x.exp() + 1)(X), X.exp() + 1)
    assert "ZeroDivisionError" in str(opweld.torch.left_to_torch())
