import pytest
import torch

import opweld.torch
from opweld.jit.target import host
from tests.frontends.torch.common import assert_same, compiled


@pytest.mark.skipif(host().isa not in ("avx2", "avx512"), reason="others stay in f32")
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_products_follow_torchs_setting(request, precision):
    layer, x = torch.nn.Linear(64, 128).requires_grad_(False), torch.randn(9, 64)
    expected = layer(x)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    with torch.no_grad():
        assert_same(compiled(layer)(x), expected, 1e-3)
    assert ("s16 x s16" in opweld.torch.explain()) == (precision == "high")
