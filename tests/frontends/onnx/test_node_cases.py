"""Each of ONNX's node tests passes or is refused, as the manual says."""

import re

import onnx
import pytest

from tests.frontends.onnx.node_cases import PAGE, cases_by_op, row, tally

SHARDS = 8


@pytest.mark.parametrize("shard", range(SHARDS))
def test_none_is_wrong_and_the_manual_is_true(shard):
    rows = [row(op, tally(op)) for op in list(cases_by_op())[shard::SHARDS]]
    if f"onnx {onnx.__version__}:" in PAGE.read_text():  # other versions have other tests
        assert [line for line in rows if line not in PAGE.read_text()] == []


def test_most_pass():
    assert sum(map(int, re.findall(r"^\| \w+ \| (\d+)", PAGE.read_text(), re.M))) >= 1200
