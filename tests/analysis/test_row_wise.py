"""Wherever an op is found to be row-wise, some rows of its operands give those of its result."""

import numpy as np
import pytest

import opweld
from opweld.analysis.row_wise import SubAxis, on_rows, operand_parts
from opweld.passes.hoist_slices import RowRange
from tests.ops.cases import CASES, Dice


def narrowed(result, rows):
    """The op on those rows alone, or None if it is not row-wise along a whole axis."""
    node = result.producer
    parts = operand_parts(node, SubAxis(rows.axis, result.shape[rows.axis])) or ()
    pairs = list(zip(node.inputs, parts, strict=False))
    if not any(parts) or any(part and x.shape[part.axis] != part.extent for x, part in pairs):
        return None
    inputs = [rows._replace(axis=part.axis).taken(x) if part else x for x, part in pairs]
    return on_rows(node, inputs, rows.shape_of(result.shape))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_op_along_every_axis():
    row_wise = set()
    for kind, make in CASES.items():
        for seed in range(12):
            case, graph = make(Dice(seed, 1)), opweld.Graph()
            feed = {f"x{at}": array for at, array in enumerate(case.arrays)}
            result, *_ = case.apply(*(graph.input(k, x.shape, x.dtype) for k, x in feed.items()))
            for axis, size in enumerate(result.shape):
                rows = RowRange(axis, 1, size - 1, 1)
                if size > 1 and (part := narrowed(result, rows)):
                    graph.output(got := f"part {axis}", part)
                    graph.output(expected := f"whole {axis}", rows.taken(result))
                    found = {k: x.astype(float) for k, x in graph.reference(feed).items()}
                    assert found[got].shape == found[expected].shape, kind
                    np.testing.assert_allclose(
                        found[got], found[expected], 1e-3, 1e-3, err_msg=kind
                    )
                    row_wise.add(kind)
    assert {"RMSNorm", "SoftMax", "Add"} <= row_wise
