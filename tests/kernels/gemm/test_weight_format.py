"""A new weight format is one class, which matmul and convolution both pick up."""

from dataclasses import dataclass

import numpy as np
import pytest

from opweld import ops
from opweld.formula.field import stored
from opweld.formula.operators import rint
from opweld.kernels.gemm import plan
from opweld.kernels.gemm.pack_a import pack_a
from opweld.kernels.gemm.weight_format import PreparedGemm, WeightFormat
from opweld.kernels.loopnest.kernel import plan_fields
from opweld.kernels.microkernel.dots import int16_dot
from opweld.tensor.dtypes import f32, s16
from opweld.tensor.layout import Layout
from opweld.tensor.memory import TensorView
from tests.helpers import check, normal

SCALE = 16


@dataclass(frozen=True, kw_only=True)
class FixedPointFormat(WeightFormat):
    """Products of int16 pairs, which are exact on small multiples of 1 / SCALE."""

    @classmethod
    def match(cls, spec, a, b, target):
        return cls(dot=int16_dot(s16)) if a.value.dtype is f32 and spec.is_k_contiguous else None

    def prepare(self, spec, a, b, context):
        def as_int16(view):
            codes = TensorView.temporary(Layout(view.shape, s16))
            context.define([plan_fields([(codes, rint(stored(view) * SCALE))], context.target)])
            return codes

        left = pack_a(spec, as_int16(a.floats()), self.dot, context)
        result = self.accumulator.astype(f32) / SCALE**2
        return PreparedGemm.of(spec, left, as_int16(b.floats()), result)


def multiples(*shape):
    return np.rint(normal(*shape) * SCALE) / SCALE


WINDOW = {"strides": (1, 1), "pads_begin": (1, 1), "pads_end": (1, 1), "dilations": (1, 1)}


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.ReLU()(x @ multiples(37, 21) + 1), (9, 37)),
        (lambda x: ops.Convolution(**WINDOW)(x, multiples(3, 3, 5, 19)), (2, 6, 7, 5)),
    ],
)
def test_a_format_needs_only_its_line_in_the_list(function, shape, monkeypatch):
    monkeypatch.setattr(plan, "FORMATS", (FixedPointFormat, *plan.FORMATS))
    program = check(function, multiples(*shape), shapes=[("n", *shape[1:])], tolerance=0)
    assert "s16 x s16" in program.explain()
