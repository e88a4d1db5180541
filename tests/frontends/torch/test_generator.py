"""Generated functions with free sizes, and the generator's own checks."""

import pytest
import torch

from opweld.errors import InvalidError
from opweld.runtime.executor import Executor
from tests.frontends.torch import generator
from tests.frontends.torch.generator import Case, check, generate


@pytest.mark.parametrize("seed", [1, 2])
def test_a_generated_function_agrees_with_eager(seed):
    check(generate(seed))


def test_a_window_wider_than_the_guessed_size():
    lines = ["a, b = F.conv1d(x0, self.w0, stride=128).split(128, 1)", "return a.sigmoid() * b,"]
    inputs = [torch.randn(1, 4, 640), torch.randn(2, 4, 640)]
    check(Case(inputs, lines, {"w0": torch.randn(256, 4, 256) / 32}))


def test_an_op_left_to_torch_is_a_failure(monkeypatch, capsys):
    case = Case([torch.ones(2)], ["return x0.i0() * 2,"])
    monkeypatch.setattr(generator, "generate", lambda seed: case)
    assert generator.main(["--count", "1", "--seed", "7"]) == 1
    printed = capsys.readouterr().out
    assert "seed 7 fails" in printed and "aten::i0" in printed and case.source in printed


def test_a_segment_that_torch_runs_is_a_failure(monkeypatch):
    def refuse(*_):
        raise InvalidError("an index is out of range")

    monkeypatch.setattr(Executor, "run", refuse)
    with pytest.raises(AssertionError, match="torch ran a segment"):
        check(Case([torch.ones(2)], ["return x0 * 2,"]))
