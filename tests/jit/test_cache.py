import ctypes
import errno
import gc
import itertools
import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

import opweld
from opweld.compiler.pipeline import lower
from opweld.ir.graph import KINDS
from opweld.jit import cache
from opweld.jit.elf import link
from opweld.jit.machine import Source
from opweld.jit.memory import Pointer
from opweld.jit.target import host
from opweld.onednn import LogicalTensor
from opweld.runtime.schedule import Schedule
from opweld.support import disk_cache
from opweld.tensor.dtypes import s64
from opweld.tensor.memory import Buffer
from tests.helpers import LIBRARY, build, normal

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


@pytest.mark.skipif(not hasattr(LIBRARY, "mallinfo2"), reason="needs glibc")
def test_dropped_code_leaves_nothing_in_llvm():
    class Heap(ctypes.Structure):
        _fields_ = [("words", ctypes.c_size_t * 10)]  # the eighth counts the bytes in use

    def bytes_after(numbers):
        for number in numbers:
            link(
                Source(
                    lambda at, n=number: Pointer.at(at, s64).store(at + n), 1, host()
                ).object_code()
            )
        gc.collect()
        return ctypes.CFUNCTYPE(Heap)(("mallinfo2", LIBRARY))().words[7]

    before = bytes_after(range(20))
    assert bytes_after(range(20, 220)) - before < 200 * 1000


def test_dropped_code_comes_back_from_the_folder(compile_once):
    assert [compile_once(), compile_once()] == [{"compiled"}, {"read"}]


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:-9] + b"x" * 9])
def test_a_damaged_entry_costs_a_recompile(compile_once, damage):
    compile_once()
    (entry,) = disk_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_once(), compile_once()] == [{"compiled"}, {"read"}]


def test_another_version_is_ignored(compile_once, monkeypatch):
    compile_once()
    monkeypatch.setattr(cache, "build_digest", lambda: "another")
    assert compile_once() == {"compiled"}


def test_an_unusable_folder_costs_a_recompile(compile_once):
    disk_cache.folder().write_text("a file is in the way")
    assert [compile_once(), compile_once()] == [{"compiled"}, {"compiled"}]


@pytest.mark.parametrize("call", ["os.replace", "pathlib.Path.mkdir"])
@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_a_recompile(compile_once, monkeypatch, call, error):
    def refuse(*args, **options):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(call, refuse)
    assert [compile_once(), compile_once()] == [{"compiled"}, {"compiled"}]
    assert not disk_cache.entries()


def start(folder, before=""):
    script = f"""
import os, signal, opweld
graph = opweld.Graph()
graph.output("y", graph.input("x", (3,)) * 3)
{before}
print(opweld.compile(graph).run({{"x": [1, 2, 3]}})["y"], sorted(opweld.jit.cache.statistics))
"""
    environment = os.environ | {"OPWELD_CACHE_DIR": str(folder)}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=-1, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="uses signals and limits")
@pytest.mark.parametrize(
    "mishap",
    [
        "os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
    ],
)
def test_a_writer_that_is_killed_or_cut_short_leaves_no_entry(tmp_path, mishap):
    printed = start(tmp_path, mishap).communicate()[0]
    assert printed.startswith("[3. 6. 9.]") == ("kill" not in mishap)
    assert not list(tmp_path.glob("*.o"))
    assert start(tmp_path).communicate()[0] == "[3. 6. 9.] ['compiled']\n"


def test_eight_processes_race_for_one_folder(tmp_path):
    racers = [start(tmp_path / "new") for _ in range(8)]
    assert all(racer.communicate()[0].startswith("[3. 6. 9.]") for racer in racers)
    assert start(tmp_path / "new").communicate()[0] == "[3. 6. 9.] ['read']\n"
    assert not list(tmp_path.glob("new/*.draft"))


def test_a_trim_keeps_the_newest_entries_and_whatever_is_not_ours(compile_once):
    compile_once()
    ((entry, status),) = disk_cache.entries()
    draft, stranger = disk_cache.folder() / "opweld-killed.draft", disk_cache.folder() / "notes.o"
    for path in (draft, stranger):
        path.write_bytes(b"x" * 100)
        os.utime(path, (0, 0))
    disk_cache.trim(status.st_size + 1)
    assert set(disk_cache.folder().iterdir()) == {entry, stranger}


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


# Each is a user's code, with no source file, for a kernel that stores the global NUMBER.
PRELUDE = """
from dataclasses import dataclass
from typing import NamedTuple
from opweld.jit.values import const
from opweld.runtime.kernel import Kernel
from opweld.tensor.dtypes import f32

@dataclass(frozen=True)
class Fill(Kernel):
    dst: object
    part: object = None
    tasks = 1

    def emit(self, frame, task):
        frame.pointer(self.dst, f32).store(const(self.number(), f32))

    def number(self):
        return self.part[0].number()
"""
USERS_CODE = {
    "method": "Fill.number = lambda self: NUMBER\nmake = Fill",
    "subclass": "class make(Fill):\n    def number(self): return NUMBER",
    "closure": "Fill.number = (lambda get: lambda self: get())(lambda: NUMBER)\nmake = Fill",
}
# Here the kernel passes for one of opweld's own, and only something in its plan is the user's.
HOLDS = "\n    def number(self): return NUMBER\nFill.__module__ = 'opweld.kernels.fill'\n"
USERS_CODE |= {
    "dataclass": f"@dataclass\nclass Part:{HOLDS}make = lambda dst: Fill(dst, (Part(),))",
    "tuple": f"class Part(NamedTuple):{HOLDS}make = lambda dst: Fill(dst, (Part(),))",
    "integer": f"class Part(int):{HOLDS}make = lambda dst: Fill(dst, (Part(),))",
}


@pytest.mark.parametrize("case", USERS_CODE)
def test_a_users_kernel_runs_the_code_that_it_has_now(case, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path))
    buffer, held = Buffer("external"), []

    def defined(number):
        names = {"NUMBER": number, "__name__": __name__}
        exec(PRELUDE + USERS_CODE[case], names)
        return names

    def stored(kernel):
        result = np.zeros(1, np.float32)
        held.append(Schedule([kernel], [buffer], host(), threads=1))
        held[-1].run([result.ctypes.data], {})
        return result[0]

    assert [stored(defined(number)["make"](buffer)) for number in (1, 2)] == [1, 2]
    names = defined(3)
    assert stored(kernel := names["make"](buffer)) == 3
    names["NUMBER"] = 4
    assert stored(kernel) == 4
    held.clear()
    gc.collect()
    before = cache.statistics.copy()
    assert [stored(defined(number)["make"](buffer)) for number in (1, 5, 5)] == [1, 5, 5]
    assert cache.statistics - before == {"read": 1, "compiled": 1, "shared": 1}


def test_a_users_op_runs_the_formula_that_it_has_now():
    def results(op):
        graph, feed = opweld.Graph(), {0: np.float32([1])}
        graph.add_op(op, [LogicalTensor(0, "f32", (1,))], [LogicalTensor(1, "f32")])
        held.extend([opweld.compile(graph), graph.partitions()[0].compile()])
        return [held[-2].run(feed)[1][0], held[-1].execute(feed)[1][0]]

    def Scaled(x):
        return x * factor

    factor, held = 2, []
    with patch.dict(KINDS):
        op = opweld.fusion.pointwise(Scaled)()
        assert results(op) == [2, 2]
        factor = 3
        assert results(op) == [3, 3]


def test_opwelds_own_kernels_are_found_without_tracing():
    def network(x):
        y = opweld.ops.SoftMax(axis=-1)(x @ normal(16, 16) * 0.3)
        return opweld.ops.GELU()(y @ x.transpose((1, 0)))

    kernels = lower(build(network, normal(8, 16))[0].to_ir(), host(), 1).kernels
    assert kernels and all(kernel.fingerprint.determines_code for kernel in kernels)
