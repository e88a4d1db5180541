import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import Layout, OpweldError
from opweld.tensor.dims import Symbol
from opweld.tensor.tags import parse_tag, spell_tag

NAMES = {
    "x": "a",
    "nc": "ab",
    "io": "ba",
    "nwc": "acb",
    "nchw": "abcd",
    "nhwc": "acdb",
    "chwn": "bcda",
    "ndhwc": "acdeb",
    "nChw16c": "aBcd16b",
    "NCw16n16c": "ABc16a16b",
    "hwio": "cdba",
    "hwigo": "decab",
    "OIhw4i16o4i": "ABcd4b16a4b",
    "OIw8i16o2i": "ABc8b16a2b",
    "OIdhw8o16i2o": "ABcde8a16b2a",
    "gOIhw2i8o4i": "aBCde2c8b4c",
    "Goihw16g": "Abcde16a",
    "ntc": "bac",
    "ldgoi": "abdec",
}


@pytest.mark.parametrize(("name", "letters"), NAMES.items())
def test_usual_names(name, letters):
    rank = len(set(filter(str.isalpha, letters.lower())))
    assert spell_tag(*parse_tag(name, rank)) == letters


@pytest.mark.parametrize(
    ("tag", "at", "rule"),
    [
        ("abxd", 2, "one of a, b, c, d"),
        ("nchq", 3, "expected an axis"),
        ("ab d", 2, "expected an axis"),
        ("abbd", 2, "twice"),
        ("abc", 3, "too few"),
        ("", 0, "too few"),
        ("abcde", 4, "too many"),
        ("aBcd", 1, "needs a block"),
        ("abcd8b", 1, "in capitals"),
        ("aBcd0b", 4, "size of a block"),
        ("aBcd8bb", 6, "size of a block"),
        ("aBcd16", 6, "block's axis"),
        ("nChw16B", 6, "one of n, c, h, w"),
    ],
)
def test_a_bad_tag_points_at_the_character(tag, at, rule):
    with pytest.raises(OpweldError, match=rule) as caught:
        Layout((2, 3, 4, 5), "f32", tag)
    assert str(caught.value).splitlines()[-2:] == [f"  {tag}", "  " + " " * at + "^"]


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({"shape": 3}, "sequence of whole numbers"),
        ({"shape": (2.0, 3)}, "sequence of whole numbers"),
        ({"shape": {2, 3}}, "sequence of whole numbers"),
        ({"shape": (2, -3)}, "cannot be negative"),
        ({"dtype": "float"}, "not a number type"),
        ({"tag": (3, 1)}, "not a format tag"),
        ({"strides": (1,)}, "needs one an axis"),
        ({"strides": (1, None)}, "sequence of whole numbers"),
        ({"strides": (3, 1), "tag": "ab"}, "not both"),
        ({"offset": 0.5}, "whole number"),
        ({"extras": []}, "hashable"),
    ],
)
def test_bad_arguments(arguments, rule):
    with pytest.raises(OpweldError, match=rule):
        Layout(**{"shape": (2, 3), "dtype": "f32"} | arguments)


@pytest.mark.parametrize(
    ("shape", "one", "other"),
    [
        ((2, 1, 4, 5), {"tag": "nchw"}, {"tag": "nhwc"}),
        ((2, 8, 4, 5), {"tag": "nChw8c"}, {"tag": "nhwc"}),
        ((2, 32, 1, 1), {"tag": "nChw8c"}, {"tag": "nChw16c"}),
        ((1, 3), {"strides": np.array([99, 1])}, {}),
        ((0, 3), {"strides": (7, 2), "offset": 3}, {"tag": "bA4a"}),
    ],
)
def test_layouts_that_place_alike_are_equal(shape, one, other):
    assert len({Layout(shape, "f32", **one), Layout(np.array(shape), np.float32, **other)}) == 1


@settings(max_examples=200)
@given(st.data(), st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 13]), min_size=1, max_size=4))
def test_a_layout_gives_a_tag_that_makes_it_again(data, shape):
    axes = range(len(shape))
    blocks = st.lists(st.tuples(st.integers(1, 4), st.sampled_from(axes)), max_size=3)
    layout = Layout(shape, "s8", spell_tag(data.draw(st.permutations(axes)), data.draw(blocks)))
    assert Layout(shape, "s8", layout.tag) == layout


def test_tags_and_what_they_cannot_say():
    assert Layout((1, 19, 4, 5), "f32", "nChw8c").tag == "aBcd8b"
    assert Layout((Symbol("n"), 3, 4), "f32", "nwc").tag == "acb"
    assert Layout((), "f32").tag == ""
    plain = Layout((2, 3), "s8")
    for other in ({"strides": (4, 1)}, {"strides": (0, 1)}, {"offset": 1}, {"extras": "sums"}):
        assert Layout((2, 3), "s8", **other).tag is None
        assert Layout((2, 3), "s8", **other) != plain


def test_sizes_include_padding():
    assert Layout((2, 19, 4, 5), "f32", "nChw8c").nbytes == 2 * 24 * 20 * 4
    assert Layout((3, 3), "s4").nbytes == 5
    assert Layout((3, 0), "f32").nbytes == 0
