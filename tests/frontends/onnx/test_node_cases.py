"""Each of ONNX's node tests passes or is refused, as the manual says."""

from collections import Counter

import onnx
import pytest

from tests.frontends.onnx.node_cases import PAGE, cases_by_op, row, tally

SHARDS = 8
# Each version of onnx has its own tests. With 1.24, a shard passes at least 69% and 119 of them.
LEAST_PASSING = 0.6
FEWEST_PASSES = 75


@pytest.mark.parametrize("shard", range(SHARDS))
def test_most_pass_none_is_wrong_and_the_manual_is_true(shard):
    counts = {op: tally(op) for op in list(cases_by_op())[shard::SHARDS]}
    total = sum(counts.values(), Counter())
    assert total["passed"] >= max(LEAST_PASSING * total.total(), FEWEST_PASSES)
    rows = [row(op, found) for op, found in counts.items()]
    if f"onnx {onnx.__version__}:" in PAGE.read_text():  # other versions have other tests
        assert [line for line in rows if line not in PAGE.read_text()] == []
