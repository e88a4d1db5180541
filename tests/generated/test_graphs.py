import numpy as np
import pytest

from opweld.compiler.specialize import Specializing
from opweld.errors import UnsupportedError
from opweld.tensor import dims, estimates
from tests.generated.builder import Grade, Value
from tests.generated.cases import generate
from tests.generated.judging import Trial, difference, guessing
from tests.generated.workers import run_seeds

GRAPHS_PER_TEST = 6


@pytest.mark.parametrize("start", range(0, 4 * GRAPHS_PER_TEST, GRAPHS_PER_TEST))
def test_graphs_are_right_at_every_size_under_every_guess(start):
    report = run_seeds(range(start, start + GRAPHS_PER_TEST))
    assert not report.failures, "\n\n".join(report.failures)
    counts = report.counts
    compared = counts["general"] + counts["specialised"]
    assert counts["general"] >= 20 * GRAPHS_PER_TEST
    assert compared >= 0.9 * (compared + counts["refused"])
    assert counts["general"] >= 2 * (counts["specialised"] + counts["skipped"])


def test_a_refusal_is_listed_by_its_message_and_is_no_failure(monkeypatch):
    def refuse(*arguments):
        raise UnsupportedError("node 'v3': a window of 12 overhangs")

    monkeypatch.setattr(Specializing, "run", refuse)
    report = Trial(generate(7), lambda place: None).run()
    assert (report.failures, report.counts["general"]) == ([], 0)
    assert report.refusals["plain: a window of # overhangs"] == [7]


def test_a_seed_always_gives_the_same_case():
    first, second = generate(7), generate(7)
    assert (first.model, first.points) == (second.model, second.points)
    assert first.model != generate(8).model


def test_the_guess_reaches_estimates():
    size = dims.Symbol("n")
    before = estimates.estimate(size)
    with guessing(4096):
        assert estimates.estimate(size) == 4096
    assert estimates.estimate(size) == before


@pytest.mark.parametrize(
    ("grade", "error"), [(Grade.EXACT, 1e-6), (Grade.ROUNDED, 2e-4), (Grade.LARGE, np.nan)]
)
def test_one_wrong_element_is_noticed(grade, error):
    value, right = Value("y", (3,), "float32", grade), np.ones(3, np.float32)
    assert difference(value, right, right) is None
    assert "1 wrong values" in difference(value, right + np.float32([0, error, 0]), right)
