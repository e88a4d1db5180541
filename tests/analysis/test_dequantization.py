import numpy as np

from opweld import ops
from opweld.analysis.dequantization import dequantize_chain
from opweld.ir.graph import Value


def test_a_chain_goes_through_views_and_float_casts_only():
    codes = Value.of(np.ones((2, 3), np.int8))
    viewed = ops.Dequantize(scales=[0.5])(codes).transpose(1, 0)
    chain = dequantize_chain(ops.Cast()(viewed, dtype="bf16"))
    assert chain.codes is codes
    assert [node.op.kind for node in chain.conversions] == ["StaticTranspose", "Cast"]
    assert dequantize_chain(ops.Cast()(viewed, dtype="s32")) is None
    assert dequantize_chain(ops.ReLU()(viewed)) is None
