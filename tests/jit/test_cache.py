import gc
import itertools
import os

import numpy as np
import pytest

import opweld
from opweld.jit import cache
from tests.helpers import build, normal

factors = itertools.count(1001)


@pytest.fixture
def compile_once(tmp_path, monkeypatch):
    """Compiles a kernel that no other test has, and says where its code came from."""
    opweld.compile(build(lambda x: x + 1, normal(1))[0]).run({"x0": normal(1)})  # starts the pool
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "kernels"))
    factor = next(factors)

    def once():
        gc.collect()
        before = cache.statistics.copy()
        graph, feed = build(lambda x: x * factor, normal(19))
        np.testing.assert_array_equal(opweld.compile(graph).run(feed)["y0"], feed["x0"] * factor)
        return set(cache.statistics - before) - {"shared"}

    return once


def test_dropped_code_comes_back_from_a_private_folder(compile_once):
    assert [compile_once(), compile_once()] == [{"compiled"}, {"read"}]
    assert cache.folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:-9] + b"x" * 9])
def test_a_damaged_entry_costs_a_recompile(compile_once, damage):
    compile_once()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_once(), compile_once()] == [{"compiled"}, {"read"}]


def test_another_version_is_ignored(compile_once, monkeypatch):
    compile_once()
    monkeypatch.setattr(cache, "_generator_digest", lambda: "another")
    assert compile_once() == {"compiled"}


def test_an_unusable_folder_costs_a_recompile(compile_once):
    cache.folder().write_text("a file is in the way")
    assert [compile_once(), compile_once()] == [{"compiled"}, {"compiled"}]


def test_a_trim_keeps_the_newest_entries_and_whatever_is_not_ours(compile_once):
    compile_once()
    ((entry, status),) = cache.entries()
    draft, stranger = cache.folder() / "opweld-killed.draft", cache.folder() / "notes.o"
    for path in (draft, stranger):
        path.write_bytes(b"x" * 100)
        os.utime(path, (0, 0))
    cache.trim(status.st_size + 1)
    assert set(cache.folder().iterdir()) == {entry, stranger}


def test_layers_that_differ_only_in_weights_share_code():
    def compiled_for(layers):
        def network(x):
            for seed in range(layers):
                x = opweld.ops.Tanh()(x @ normal(41, 41, seed=seed))
            return x

        return opweld.compile(build(network, normal(3, 41))[0])

    kept, before = compiled_for(1), cache.statistics.copy()
    assert compiled_for(5).explain() != kept.explain()
    assert (cache.statistics - before)["compiled"] == 0
