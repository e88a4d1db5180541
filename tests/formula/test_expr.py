import threading
from concurrent.futures import ThreadPoolExecutor

from opweld.formula.expr import Given
from opweld.tensor.dtypes import f32


def test_threads_that_make_an_expression_at_once_get_the_same_one(monkeypatch):
    both_have_missed = threading.Barrier(2, timeout=30)

    def init(self, *fields, usual=Given.__init__):
        both_have_missed.wait()
        usual(self, *fields)

    monkeypatch.setattr(Given, "__init__", init)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda name: Given(f32, (), name), ["raced"] * 2)
    assert first is second
