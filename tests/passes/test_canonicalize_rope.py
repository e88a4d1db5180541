import pytest

from opweld import ops
from opweld.passes.canonicalize_rope import canonicalize_rope
from tests.helpers import check, normal
from tests.passes.rewriting import is_left_alone

NEGATE = ops.Negate()
ARRAYS = normal(2, 3, 5, 20), normal(5, 20), normal(1, 1, 5, 20, seed=1)


def rotary(x, cos, sin, starts=(10, 0), negate=NEGATE):
    shape = (*x.shape[:-1], 10)
    high, low = (ops.Slice(starts=(0, 0, 0, n), shape=shape, steps=[1] * 4)(x) for n in starts)
    return x * cos + ops.Concat(axis=-1)(negate(high), low) * sin


@pytest.mark.parametrize("negate", [NEGATE, lambda x: x * -1.0])
@pytest.mark.parametrize("length", [5, "n"])
def test_a_rotation_is_one_kernel(length, negate):
    shapes = [(2, 3, length, 20), (length, 20), (1, 1, length, 20)]
    program = check(lambda *x: rotary(*x, negate=negate), *ARRAYS, shapes=shapes)
    assert sum(len(entry.kernels) for entry in program.explanation.entries) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda *x: rotary(*x, starts=(0, 10)),
        lambda *x: rotary(*x, starts=(9, 0)),
        lambda *x: rotary(*x, negate=ops.Abs()),
        lambda x, cos, sin: rotary(x, normal(5, 1), sin),
    ],
)
def test_other_shuffles_stay(function):
    assert is_left_alone(canonicalize_rope, function, *ARRAYS)
