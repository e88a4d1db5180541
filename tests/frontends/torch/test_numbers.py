"""Scalars and conversions round and wrap just as in eager mode."""

import math
import platform

import pytest
import torch
from torch.nn import functional as F

from tests.frontends.torch.common import check, compiled

S, T = 1.7003, 0.3337  # neither bf16 nor f16 holds these


def halves(dtype):
    """Enough for eager to use whole vectors only: its scalar loops round more often."""
    return torch.cat([torch.tensor([S, -S, 1, 0.5]), torch.randn(252) * 2]).to(dtype)


def test_a_scalar_is_rounded_before_it_is_added():
    assert compiled(lambda x: x + 1.7)(torch.tensor([-1.7]).bfloat16()).tolist() == [0]


@pytest.mark.parametrize(("dtype", "s"), [(torch.bfloat16, S), (torch.float16, torch.tensor(S))])
def test_each_op_rounds_its_scalar_or_does_not(dtype, s):
    def function(x, counts):
        sums = x + s, x - s, s - x, x.add(s, alpha=T), torch.rsub(x, s, alpha=T), x + counts
        products = x * s, torch.mul(s, x), x / s, s / x, (x * 64).div(s, rounding_mode="trunc")
        others = (
            x % s,
            x.fmod(s),
            x.abs() ** s,
            s**x,
            x.lerp(x * 3, s),
            counts.cumsum(0, dtype=dtype),
        )
        choices = x > s, x == s, x.clamp(-s, s), x.where(x > 0, s), x.masked_fill(x > 0, s)
        return sums, products, others, choices

    check(function, halves(dtype), torch.arange(256) % 2 * 257, tolerance=0)


def test_decompositions_round_their_scalars_as_eager_does():
    def function(x, y):
        shrunk = F.threshold(x, S, T), F.softshrink(x, S), F.hardshrink(x, S), x.lerp(y, T)
        return shrunk, x.addcdiv(x, y, value=T), x.logit(1e-6), x.addr(x, y, alpha=T, beta=S)

    x = halves(torch.bfloat16)
    check(function, x, x.flip(0), tolerance=0)


def test_a_sum_in_bytes_wraps():
    assert compiled(lambda x: x.sum(dtype=torch.uint8))(torch.tensor([-1.0, -2])).item() == 253


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_floats_and_numbers_wrap_into_narrow_integers(dtype):
    def function(x, n):
        folds = x.sum(dtype=dtype), x[:3].prod(dtype=dtype), x.cumsum(0, dtype=dtype)
        copies = x.to(dtype), x.half()[:5].to(dtype), n.clone().copy_(x), n.clone().fill_(x[3])
        fills = torch.full_like(n, -1), n.masked_fill(x > 0, 2.7), n.select_scatter(x[3], 0, 1)
        numbers = n + 70000, n == -1, n < 300, n.clamp(min=-1), n.add(n, alpha=-3)
        return folds, copies, fills, numbers, torch.linspace(1.7, 34.6, 7, dtype=dtype)

    x = torch.tensor([-1, -2.5, 203, 300, -200, 4e4, 7e4])
    check(function, x, x.to(dtype))


def test_a_number_that_torch_refuses_is_still_refused():
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda n: n.clamp(min=300))(torch.ones(2, dtype=torch.uint8))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="eager saturates on Arm")
def test_floats_beyond_every_integer_convert_as_on_x86():
    dtypes = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    x = torch.tensor([2.0**31, 3e9, -3e9, 2.0**63, -1e19, math.inf, -math.inf, math.nan])
    check(lambda x: [x.to(dtype) for dtype in dtypes], x)


def test_the_sign_of_negative_zero_is_positive_zero():
    check(lambda x: 1 / x.sign(), torch.tensor([-0.0, 0.0, -2, math.nan]))


def test_a_large_whole_exponent_keeps_its_parity():
    assert compiled(lambda x: x.pow(2**24 + 1))(torch.tensor([-1.0])).tolist() == [-1]
