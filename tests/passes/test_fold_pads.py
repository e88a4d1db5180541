import numpy as np
import pytest

from opweld import ops
from opweld.passes.fold_pads import fold_pads
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds

X = normal(2, 4, 4, 4)
WINDOW = {"strides": (2, 1), "pads_begin": (1, 0), "pads_end": (0, 2), "dilations": (1, 2)}


@pytest.mark.parametrize("auto_pad", ["none", "valid", "same_upper", "same_lower"])
@pytest.mark.parametrize("data_format", ["NCX", "NXC"])
def test_zeros_join_the_convolutions_own_padding(data_format, auto_pad):
    def function(x):
        shift = 2 if data_format == "NCX" else 1
        before, after = np.roll([1, 2, 0, 0], shift), np.roll([0, 3, 0, 0], shift)
        convolve = ops.Convolution(**WINDOW, auto_pad=auto_pad, data_format=data_format)
        return convolve(ops.Pad(before=before, after=after)(x, 0.0), normal(3, 2, 4, 5), normal(5))

    assert kinds(fold_pads, function, X) == "Convolution"


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: ops.Pad(before=(0, 1, 1, 0), after=(0,) * 4)(x, 1.0),
        lambda x: ops.Pad(before=(0, 1, 1, 0), after=(0,) * 4, mode="edge")(x),
        lambda x: ops.Pad(before=(1, 1, 1, 0), after=(0,) * 4)(x),
    ],
)
def test_other_padding_stays(pad):
    convolve = ops.Convolution(**WINDOW)
    assert is_left_alone(fold_pads, lambda x: convolve(pad(x), normal(3, 2, 4, 5)), X)
