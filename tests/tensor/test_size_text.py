"""Sizes read as one would write them, and a text can be spelled again with numbers or names."""

import math
import pickle
import random
import re

import pytest

from opweld.tensor.dims import Argument, Index, Symbol, ceil_div, maximum
from opweld.tensor.evaluation import resolve, substitute
from opweld.tensor.size_text import LONGEST_SIZE, SizeSpeller, sized_text
from tests.tensor.test_dims import A, B, I, J, expression, point


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (-A, "-a"),
        (B - A, "b - a"),
        (1 - 2 * A, "1 - 2*a"),
        (A // 2, "a // 2"),
        (-(A // 2), "-(a // 2)"),
        ((A + 1) // 4 * 3, "3*((a + 1) // 4)"),
        (ceil_div(ceil_div(A, 2), 2) * B, "ceil(a/4)*b"),
        (ceil_div(A * B, 8), "ceil((a*b)/8)"),
        (A % 16, "a % 16"),
        (maximum(-maximum(A - B, -1), 0), "max(-max(-1, a - b), 0)"),
        (Argument(A + 1) * 2, "2*(a + 1)"),
    ],
)
def test_formulas(size, text):
    assert repr(size) == f"{size}" == text


def test_a_spelled_size_and_its_definitions_give_its_value():
    rng, named = random.Random(0), 0
    for _ in range(600):
        at = point(rng)
        size = substitute(expression(rng, [at], 4)[0], {I: A + B, J: 5})
        if isinstance(size, int):
            continue
        speller = SizeSpeller({}, {})
        text, scope = speller.size(size), {"a": at[A], "b": at[B], "ceil": math.ceil}
        for name, formula in speller.definitions.items():
            scope[name] = eval(formula, scope)
        assert eval(text, scope) == resolve(size, at.__getitem__), text
        assert len(text) <= LONGEST_SIZE
        named += bool(speller.definitions)
    assert named > 50


def test_a_text_keeps_its_sizes_through_a_pickle():
    text = sized_text(lambda: f"{A + 1} x {Argument(B)} x {Argument(4)} of [{A + 1}, {A * B}]")
    assert text == "(a + 1) x b x 4 of [a + 1, a*b]" and f"{A}" == "a"
    loaded = pickle.loads(pickle.dumps(text))
    assert loaded == text
    assert SizeSpeller({}, {A: 2, B: 5}).text(loaded) == "3 x 5 x 4 of [3, 10]"
    assert SizeSpeller({}, {A: 2}).text(loaded) == "3 x b x 4 of [3, 2*b]"


def test_a_loop_index_stays_text():
    text = sized_text(lambda: f"{Index(A) + 1}")
    assert type(text) is str and re.fullmatch(r"i\d+ \+ 1", text)


def test_made_up_symbols_are_called_after_their_input_and_new_names_are_unused():
    height, taken = Symbol("DynamicDimension.1"), Symbol("d1")
    speller = SizeSpeller({"x": (taken, 3, height)}, {})
    assert speller.size(ceil_div(height, 2) * taken) == "ceil(x[2]/2)*d1"
    assert speller.size(sum(height // n for n in range(2, 9))) == "d2"


def test_deep_sizes_stay_short():
    size = A
    for n in range(140):
        size = maximum(size - B, n) * 2
    speller = SizeSpeller({}, {})
    assert max(map(len, [speller.size(size), repr(size), *speller.definitions.values()])) < 80
