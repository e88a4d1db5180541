import random

import pytest

from opweld.jit.target import host
from opweld.runtime.size_assembler import SizeAssembler
from opweld.runtime.size_program import SizeOverflow
from opweld.tensor.dims import Computed, Symbol, at_most, maximum, minimum
from opweld.tensor.evaluation import resolve

N, M, SIGNED = Symbol("n"), Symbol("m"), Computed("k", nonnegative=False)
OPERATIONS = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * 3 - b),
    *(lambda a, b: a // 4, lambda a, b: (a + 1) // 2, lambda a, b: a % 3),
    *(minimum, maximum),
]


def evaluated(dims, sizes):
    code = SizeAssembler()
    return code.program(list(map(code.of, dims)), host()).evaluate(sizes).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_simplified_sizes_their_code_and_proofs_about_them_match_plain_integers(seed):
    rng = random.Random(seed)
    points = [
        [rng.choice([0, 1, 2, 7, 100]) for _ in "nm"] + [rng.randint(-9, 9)] for _ in range(9)
    ]
    dims, numbers = [N, M, SIGNED, 5], [[*point, 5] for point in points]
    for _ in range(14):
        operation, a, b = rng.choice(OPERATIONS), *rng.choices(range(len(dims)), k=2)
        dims.append(operation(dims[a], dims[b]))
        for row in numbers:
            row.append(operation(row[a], row[b]))
    for row in numbers:
        sizes = dict(zip((N, M, SIGNED), row, strict=False))
        assert evaluated(dims, sizes) == [resolve(dim, sizes.get) for dim in dims] == row
    for i, a in enumerate(dims):
        for j, b in enumerate(dims):
            assert not at_most(a, b) or all(row[i] <= row[j] for row in numbers)


def test_the_code_is_linear_in_the_depth_of_a_chain():
    size, expected = N, 10**9
    for _ in range(40):
        size, expected = (maximum(x // 2, x - x // 3 - 1) for x in (size, expected))
    code = SizeAssembler()
    program = code.program([code.of(size)], host())
    assert len(program.instructions) < 1000 and program.evaluate({N: 10**9})[0] == expected


def test_overflow_is_an_error():
    with pytest.raises(SizeOverflow):
        evaluated([N * M], {N: 2**40, M: 2**40})
