"""The algebra of sizes simplifies, and never changes a value or proves a falsehood."""

import operator
import pickle
import random

import pytest

from opweld.tensor import dims
from opweld.tensor.dims import Index, Symbol, at_most, stride_of, unflatten
from opweld.tensor.evaluation import resolve, substitute
from opweld.tensor.shapes import Assumption, assuming, broadcast, solved

A, B, C = Symbol("a"), Symbol("b"), Symbol("c")
I, J = Index(A), Index(6)  # noqa: E741
DIVISORS = [1, 2, 3, 4, 6, A, B + 1, 2 * B + 2, A * (B + 1)]  # positive wherever `I` has a value
OPERATIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
OPERATIONS += [(dims.minimum, min), (dims.maximum, max)]


def point(rng):
    a = rng.randint(1, 7)
    return {A: a, B: rng.randint(0, 5), I: rng.randrange(a), J: rng.randrange(6)}


def expression(rng, points, depth):
    """A random `Dim`, and what plain integers make of it at each point."""
    if depth == 0:
        leaf = rng.choice([A, B, I, J, rng.randint(-3, 8)])
        return leaf, [at.get(leaf, leaf) for at in points]
    left, lefts = expression(rng, points, depth - 1)
    if rng.random() < 0.35:
        divisor, divide = rng.choice(DIVISORS), rng.choice([operator.floordiv, operator.mod])
        return divide(left, divisor), list(map(divide, lefts, values(divisor, points)))
    right, rights = expression(rng, points, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    return symbolic(left, right), list(map(plain, lefts, rights))


def values(dim, points):
    return [resolve(dim, at.__getitem__) for at in points]


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_agree_with_integers(seed):
    rng = random.Random(seed)
    points = [point(rng) for _ in range(12)]
    for _ in range(400):
        (x, xs), (y, ys) = (expression(rng, points, rng.randint(1, 3)) for _ in range(2))
        assert values(x, points) == xs, x
        assert substitute(x, points[0]) == xs[0], x
        assert not at_most(x, y) or all(map(operator.le, xs, ys)), (x, y)
        assert not at_most(0, x) or min(xs) >= 0, x
        if (stride := stride_of(x, J)) is not None:
            start = values(x, [at | {J: 0} for at in points])
            moves = zip(start, values(stride, points), points, strict=True)
            assert [first + step * at[J] for first, step, at in moves] == xs, x


def test_equal_values_have_one_form():
    assert (A + B) * (A - B) == A * A - B * B
    assert (A + 3) - A == 3 and type((A + 3) - A) is int
    assert A * B * 384 // (A * 12) == 32 * B
    assert unflatten(I * 6 + J, [A, 6]) == (I, J)
    assert dims.minimum(A, B) == dims.minimum(B, A) and dims.maximum(A, A + B) == A + B


def test_what_can_be_proved():
    assert at_most(I, A - 1) and at_most(J // 2, 2) and at_most(dims.minimum(A, 5), A)
    assert not at_most(A, B) and not at_most(1, A)


def test_dividing_by_an_empty_size_gives_zero():
    assert resolve(B // A, {A: 0, B: 5}.__getitem__) == 0


def test_sizes_survive_pickling_and_read_well():
    size = dims.ceil_div(A, 2) * B - 1
    assert pickle.loads(pickle.dumps(size)) == size
    assert repr(2 * A + B - 1) == "2*a + b - 1"


def test_what_broadcasting_cannot_decide_it_assumes():
    with assuming("here") as found:
        assert broadcast((A, 1, B + C), (4, B, A)) == (4, B, A)
    assert sorted(map(str, found)) == ["a == 4", "b + c == a"]


def test_equalities_are_solved_for_sizes_that_cannot_go_negative():
    assert (
        solved([Assumption(A + B, C, True)]) == solved([Assumption(C, A + B, True)]) == {C: A + B}
    )
    assert solved([Assumption(A, B, True), Assumption(B, 2 * C, True)]) == {A: 2 * C, B: 2 * C}
    assert solved([Assumption(A, 5, False), Assumption(2 * A, 3 * B, True)]) == {}
