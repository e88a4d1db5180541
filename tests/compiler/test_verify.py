import numpy as np
import pytest

from opweld import fusion, ops
from opweld.compiler.verify import relative_error, verify_graph
from tests.helpers import build


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([1, 4.5], [1, 4], 0.125),
        ([np.nan, np.inf, 2], [np.nan, np.inf, 2], 0),
        ([np.nan], [1], np.inf),
        ([1], [1, 1], np.inf),
        ([], [], 0),
    ],
)
def test_relative_error(got, expected, error):
    assert relative_error(np.array(got), np.array(expected)) == error


def test_integer_arithmetic_must_be_exact():
    @fusion.replacing(
        fusion.op(ops.Multiply, auto_broadcast=...).of(fusion.named("x"), fusion.named("y"))
    )
    def off_by_one(x, y):
        return ops.Maximum()(x + 1, y)

    graph, feed = build(ops.Multiply(), np.array([1_000_000], np.int32), np.ones(1, np.int32))
    assert verify_graph(graph.to_ir(), feed)
    assert not verify_graph(graph.to_ir(), feed, fusion.select(off_by_one))
