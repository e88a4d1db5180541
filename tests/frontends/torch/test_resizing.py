"""`interpolate` reads the elements that eager's kernels read."""

import math

import pytest
import torch
from torch.nn import functional as F

import opweld.torch
from opweld.frontends.torch.resizing import COMPOSITES, DECOMPOSITIONS
from tests.frontends.torch.common import assert_same, check, compiled

SMOOTH = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def test_an_axis_that_keeps_its_size_is_copied():
    def function(x):
        lines = F.interpolate(x[0], scale_factor=1.3, mode="linear")
        return lines, F.interpolate(x, scale_factor=1.3)

    got = check(function, torch.tensor([[[[1.0, 2]]]]))
    assert [y.flatten().tolist() for y in got] == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("x", "modes"),
    [
        (torch.randn(2, 2, 30), SMOOTH[1]),
        (torch.randn(1, 2, 3, 26), SMOOTH[2]),
        (torch.randn(1, 2, 3, 130).double(), []),
        (
            torch.randn(1, 130, 3, 4)
            .permute(0, 3, 2, 1)
            .contiguous(memory_format=torch.channels_last),
            [],
        ),
        (torch.randn(1, 2, 3, 2, 14), SMOOTH[3]),
    ],
)
def test_scales_that_are_not_ratios_of_the_sizes(x, modes):
    def function(x):
        targets = [{"scale_factor": 1.3}, {"scale_factor": 0.6, "recompute_scale_factor": True}]
        others = [{"scale_factor": 2.1}, {"size": [3] * (x.ndim - 3) + [82]}]
        nearest = ["nearest", "nearest-exact"]
        picked = [F.interpolate(x, mode=m, **t) for m in nearest for t in targets + others]
        return picked, [F.interpolate(x, mode=m, scale_factor=1.3) for m in modes]

    check(function, x)


def test_free_sizes_stay_in_one_program():
    def function(x):
        scaled = F.interpolate(x, scale_factor=1.3, mode="linear")
        return scaled, F.interpolate(x, 7, mode="linear", align_corners=True), F.interpolate(x, 82)

    fast = compiled(function, dynamic=True)
    for length in (30, 2, 3, 10, 3001):
        x = torch.randn(4, 5, length)
        assert_same(fast(x), function(x))
    assert not opweld.torch.left_to_torch()


def test_an_infinity_is_not_subtracted_from_itself():
    x = torch.tensor([[[1, math.inf, math.inf, 2, 3]]])
    check(lambda x: F.interpolate(x, scale_factor=2, mode="linear"), x)


def test_torch_keeps_fixed_point_and_antialiased_resizing():
    def function(x):
        smooth = F.interpolate(x.float(), scale_factor=0.7, mode="bilinear", antialias=True)
        return smooth, *(
            F.interpolate(x, scale_factor=1.3, mode=m) for m in ("nearest", *SMOOTH[2])
        )

    left = {f"aten::{name}" for name in ("upsample_bilinear2d", "upsample_bicubic2d")}
    x = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    check(function, x, left={*left, "aten::_upsample_bilinear2d_aa"})


def test_torchs_own_decompositions_are_restored():
    before = [dict(op.py_kernels) for op in DECOMPOSITIONS | COMPOSITES]
    check(lambda x: F.interpolate(x, 5), torch.randn(1, 1, 3))
    assert [op.py_kernels for op in DECOMPOSITIONS | COMPOSITES] == before
