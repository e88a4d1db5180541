"""Results lie in memory as eager's do, whatever their decompositions would give."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.common import check, compiled


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def assert_strides(function, *inputs, **options):
    got = check(function, *inputs, **options)
    assert [y.stride() for y in got] == [y.stride() for y in function(*inputs)]
    return got


@pytest.mark.parametrize(
    "x",
    [
        channels_last(2, 4, 6, 8),
        channels_last(1, 4, 6, 8),
        torch.randn(8, 2, 6, 4).permute(1, 3, 2, 0),
    ],
)
def test_decomposed_ops(x):
    def function(x):
        moved = x.roll(1, 2), x.roll(1, 1) * 2, x.roll(1, 2).contiguous(), x.rot90(1, (2, 3))
        shuffled = F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.pad(x, (1, 1, 1, 1), "reflect")
        return *moved, *shuffled, x.tril(), F.glu(x, 1), F.logsigmoid(x), F.group_norm(x, 2)

    assert_strides(function, x)


def test_views_and_writes_see_the_result_where_eager_puts_it():
    def function(x):
        y = x.roll(1, 2)
        y[:, 1:3] += 2
        return y, y[1], y.flatten(2)

    got = assert_strides(function, channels_last(2, 4, 6, 8), dynamic=True)
    assert len({y.untyped_storage().data_ptr() for y in got}) == 1


def test_training():
    def function(x):
        return x.roll(1, 2), checkpoint(lambda y: y.roll(1, 3).sin(), x, use_reentrant=False)

    assert_strides(function, channels_last(2, 4, 6, 8).requires_grad_())


def test_finding_the_strides_has_no_effects():
    calls = []

    @torch.library.custom_op("tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    counted.register_fake(torch.empty_like)

    def function(x):
        return counted(x.add_(1)).roll(1, 2) + torch.rand_like(x)

    x, results = channels_last(2, 4, 6, 8), []
    for each in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(each(x.clone()))
    assert torch.equal(*results) and len(calls) == 2


def test_ops_that_depend_on_strides_see_those_of_eager():
    def function(x):
        rolled = x.roll(1, 2)
        rolled.contiguous(memory_format=torch.channels_last).add_(1)  # the same tensor
        return rolled + 0, x.roll(1, 3).as_strided((5,), (1,)) + 0

    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.compile(function, backend="opweld")(x), function(x))
