"""Format tags and the arguments of layouts and logical tensors, valid and not."""

import math

import numpy as np
import pytest

import opweld
from opweld.onednn import LogicalTensor, layout_id, layout_of
from tests.frontends.fuzzing import EDGES, accepted, damaged
from tests.helpers import fenced

TAGS = {"a": 1, "x": 1, "ba": 2, "AB4b2a": 2, "tnc": 3, "aBc8b": 3, "nChw16c": 4, "acdb": 4}
TAGS |= {"ABcd4b16a4b": 4, "OIhw2i4o": 4, "gOIhw4i4o": 5, "ldigo": 5}
STRANGE = [None, "", "ab", b"ab", 1.5, math.nan, True, {}, {1}, [[1]], [None], [1.0], object(), 3]
STRANGE += [np.array([2, 3]), np.array([[2]]), np.array(2), [10**400], range(10**12), [1] * 5000]


def arguments(rng):
    tag, rank = rng.choice(list(TAGS.items()))

    def numbers(usual):
        return [rng.choice(EDGES if rng.random() < 0.06 else usual) for _ in range(rank)]

    found = {"shape": numbers([1, 2, 3, 5]), "dtype": rng.choice(["f32", "u8", "s32"])}
    if rng.random() < 0.3:
        found |= {"strides": numbers([0, 1, 2, 7, 40]), "offset": rng.choice([0, 0, 5, -1, 2**63])}
    else:
        longer = tag.replace("4", str(rng.choice(EDGES)))
        found["tag"] = rng.choice([tag, longer, damaged(tag.encode(), rng).decode("latin-1")])
    if rng.random() < 0.3:
        found[rng.choice([*found, "extras"])] = rng.choice(STRANGE)
    return found


def test_a_layout_is_refused_or_sound():
    def attempt(rng):
        layout = opweld.Layout(**arguments(rng))
        assert repr(layout) and layout_of(layout_id(layout)) == layout
        if layout.tag is not None:
            assert opweld.Layout(layout.shape, layout.dtype, layout.tag) == layout
        assert LogicalTensor(0, None, None, layout).nbytes == layout.nbytes

    assert accepted(attempt, 2000) > 500


def test_a_logical_tensor_is_refused_or_sound():
    def attempt(rng):
        given = {k: v for k, v in arguments(rng).items() if k in ("shape", "dtype", "strides")}
        given["id"] = 1
        if rng.random() < 0.5:
            given[rng.choice(["id", "layout", "property"])] = rng.choice(STRANGE)
        tensor = LogicalTensor(**given)
        assert repr(tensor) and tensor.replace() == tensor and tensor.nbytes >= 0

    assert accepted(attempt, 2000) > 500


def test_a_reorder_from_any_layout_is_refused_or_right():
    def attempt(rng):
        layout = opweld.Layout(**arguments(rng))
        reorder = opweld.Reorder(layout, opweld.Layout(layout.shape, layout.dtype), threads=1)
        if layout.span < 10_000 and math.prod(n or 1 for n in layout.shape) < 10_000:
            data = fenced(np.arange(layout.span).astype(layout.dtype.numpy))
            expected = [data[layout.locate(at)] for at in np.ndindex(layout.shape)]
            np.testing.assert_array_equal(reorder(data), expected)

    assert accepted(attempt, 60) > 15


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shape": range(10**12)}, "shape has more than 128 entries"),
        ({"shape": [10**5000]}, "shape has a number beyond 64 bits"),
        ({"shape": [2], "strides": [2**63]}, "strides has a number beyond 64 bits"),
        ({"shape": [2], "tag": "A" + "2a" * 10**5}, "the most is 256"),
    ],
)
def test_a_layout_out_of_all_proportion_is_refused(given, message):
    with pytest.raises(opweld.OpweldError, match=message):
        opweld.Layout(dtype="f32", **given)
