import threading
from concurrent.futures import ThreadPoolExecutor

from opweld.formula.expr import Placeholder
from opweld.tensor.dtypes import f32


def test_threads_that_make_an_expression_at_once_get_the_same_one(monkeypatch):
    both_have_missed = threading.Barrier(2, timeout=30)

    def init(self, *fields, usual=Placeholder.__init__):
        both_have_missed.wait()
        usual(self, *fields)

    monkeypatch.setattr(Placeholder, "__init__", init)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda name: Placeholder(f32, (), name), ["raced"] * 2)
    assert first is second
