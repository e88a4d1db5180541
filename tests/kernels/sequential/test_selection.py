"""The kernels that select by value, against the reference and on fenced memory."""

import numpy as np
import pytest

from opweld import ops
from opweld.tensor.dims import Symbol
from tests.helpers import build, check, compile_for, fenced, normal


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8"])
def test_nonzero_of_any_type(dtype):
    x = abs(normal(3, 43)).round().astype(dtype)
    x[0, :2] = (np.nan, -0.0) if x.dtype.kind == "f" else (1, 0)
    check(ops.NonZero(count=np.count_nonzero(x)), x)


def test_nonzero_of_free_sizes_with_a_count_that_may_be_wrong():
    op, shapes = ops.NonZero(count=Symbol("count")), [("a", "b", "c"), ("count",)]
    graph, _ = build(
        lambda x, _: op(x.transpose(1, 0, 2)), normal(1, 1, 1), normal(1), shapes=shapes
    )
    program = compile_for(graph)
    for shape in (0, 2, 3), (2, 3, 0), (1, 1, 1), (2, 4, 8), (5, 3, 19):
        x = normal(*shape).round()
        for count in 0, 1, np.count_nonzero(x), x.size + 3:
            expected = ops.NonZero(count=count).reference(x.transpose(1, 0, 2))
            out = {"y0": fenced(expected + 77)}
            got = program.run({"x0": fenced(x), "x1": normal(count)}, out=out)["y0"]
            np.testing.assert_array_equal(got, expected)


def test_binary_search_in_rows_of_every_length():
    graph, _ = build(
        ops.SearchSorted(), normal(1, 1), normal(1, 1), shapes=[("r", "n"), ("r", "m")]
    )
    program = compile_for(graph)
    for size in range(20):
        rows, queries = (
            np.sort(normal(size % 3 + 1, size).round()),
            normal(size % 3 + 1, 29 * size + 1),
        )
        queries[:, ::2], queries[:, 1:2] = queries[:, ::2].round(), np.nan
        got = program.run({"x0": fenced(rows), "x1": fenced(queries)})["y0"]
        np.testing.assert_array_equal(got, (rows[:, None] <= queries[..., None]).sum(-1))
