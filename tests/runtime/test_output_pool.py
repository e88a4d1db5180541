import numpy as np
import pytest

from opweld.runtime.output_pool import OutputPool
from tests.helpers import build, compile_for


def test_dropped_memory_is_used_again():
    recycler = OutputPool()
    first = recycler.take(100_000).ctypes.data
    other = np.empty(112_500 + 128, np.uint8)  # would get that memory, had it been freed
    assert recycler.take(101_000).ctypes.data == first != other.ctypes.data


def test_a_result_survives_in_any_form_that_the_caller_keeps():
    torch = pytest.importorskip("torch")
    program = compile_for(build(lambda x: x + 1, np.zeros(50_000, np.float32))[0])
    for keep in (lambda y: y, lambda y: y[7:].T, memoryview, torch.from_numpy, torch.from_dlpack):
        kept = [keep(program.run({"x0": np.full(50_000, n, np.float32)})["y0"]) for n in range(5)]
        assert [float(y[0]) for y in kept] == [1, 2, 3, 4, 5]
