"""A spoilt ONNX model is refused with an OpweldError, or else computes what it says."""

import pytest

from opweld.errors import InternalError
from opweld.frontends.onnx import Model
from opweld.frontends.onnx.context import CONVERTERS
from tests.frontends.fuzzing import accepted, damaged, is_small, plan, run_against_reference
from tests.frontends.onnx.mutants import mutant, seed


def imported(data, folder):
    (folder / "data").write_bytes(bytes(64))
    (folder / "model.onnx").write_bytes(data)
    return Model(folder / "model.onnx").graph({}, {})


def test_a_fault_in_a_converter_is_no_refusal(tmp_path, monkeypatch):
    for name in CONVERTERS:
        monkeypatch.setitem(CONVERTERS, name, lambda site: site.misspelt)
    with pytest.raises(InternalError, match="misspelt"):
        accepted(lambda rng: imported(seed(rng), tmp_path), 10)


def test_damaged_bytes(tmp_path):
    assert accepted(lambda rng: plan(imported(damaged(seed(rng), rng), tmp_path)), 600) > 20


def test_mutants(tmp_path):
    def attempt(rng):
        plan(imported(mutant(rng).SerializeToString(), tmp_path))

    assert accepted(attempt, 400) > 100


def test_mutants_that_are_accepted_compute_the_reference(tmp_path):
    def attempt(rng):
        if is_small(graph := imported(mutant(rng).SerializeToString(), tmp_path)):
            run_against_reference(graph)

    assert accepted(attempt, 50) > 10
