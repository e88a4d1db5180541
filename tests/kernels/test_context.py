"""Planners return kernels, and the context schedules the temporaries that they define."""

import pytest

from opweld import Layout
from opweld.ir.graph import TensorType, Value
from opweld.jit.target import host
from opweld.kernels.common import Declined
from opweld.kernels.context import PlanContext
from opweld.tensor.dtypes import f32
from opweld.tensor.memory import TensorView

PLAIN, TRANSPOSED = Layout((9, 20), f32), Layout((9, 20), f32, "ba")


@pytest.fixture
def context():
    return PlanContext(host(), 2, {})


def through_a_transposed_copy(src, dst):
    return lambda context: context.plan_copy(context.reordered(src, TRANSPOSED), dst)


def test_a_temporary_is_filled_once_before_its_first_use(context):
    src, first, second = (TensorView.external(PLAIN) for _ in range(3))
    fill, use = context.plan(through_a_transposed_copy(src, first))
    (again,) = context.plan(through_a_transposed_copy(src, second))
    assert src.buffer in fill.buffers
    assert fill.writes[0] in use.buffers and fill.writes[0] in again.buffers


def test_a_temporary_that_nothing_uses_costs_no_kernel(context):
    src, dst = TensorView.external(PLAIN), TensorView.external(PLAIN)

    def asks_and_forgets(draft):
        draft.reordered(src, TRANSPOSED)
        return []

    assert context.plan(asks_and_forgets) == []
    assert len(context.plan(through_a_transposed_copy(src, dst))) == 2


def test_a_planner_that_declines_leaves_no_trace(context):
    src, value = TensorView.external(PLAIN), Value(TensorType(f32, PLAIN.shape))
    before, made = context.allocate(value, (0, 1)), []

    def declines(draft):
        draft.allocate(value, (1, 0))
        made.append(draft.reordered(src, TRANSPOSED))
        raise Declined("never mind")

    with pytest.raises(Declined):
        context.plan(declines)
    assert context.view(value) is before
    assert context.reordered(src, TRANSPOSED) != made[0]
