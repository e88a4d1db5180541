import pytest

import opweld
from opweld.compiler.program_cache import ProgramCache


def test_a_full_cache_keeps_what_is_in_use():
    eager, patient = ProgramCache(2), ProgramCache(2, patience=3600)
    for cache in (eager, patient):
        (
            cache.put("a", 1),
            cache.put("b", 2),
            cache.get("a"),
            cache.put("c", 3),
            cache.put("d", 4, 3),
        )
    assert [eager.get(key) for key in "abcd"] == [1, None, 3, None]
    assert [patient.get(key) for key in "abcd"] == [1, 2, None, None]
    with pytest.raises(opweld.OpweldError, match="capacity"):
        eager.capacity = -1


def test_idle_entries_that_have_grown_are_evicted_but_the_latest_is_not():
    cache = ProgramCache(8, nbytes=len, most_idle_bytes=4)
    first, second = cache.put("a", [0]), cache.put("b", [0] * 100)
    assert cache.size == 2
    first += [0] * 4
    assert cache.get("b") is second
    assert (cache.size, cache.get("a")) == (1, None)
