import os
import sys

import pytest

import opweld
from opweld import OpweldError, ops
from opweld.runtime import limits
from opweld.support import hardware
from tests.helpers import build, normal


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    """A machine with 16 CPUs, and a function that writes its control groups."""
    for name in ("OPWELD_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(limits, "_quota", limits._quota.__wrapped__)
    monkeypatch.setattr(hardware, "DEVICES", tmp_path)
    monkeypatch.setattr(limits, "performance_cores", hardware.performance_cores.__wrapped__)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


V1 = {"self": "3:cpu,cpuacct:/pod\n", "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}
SIBLINGS, ATOMS = "topology/thread_siblings_list", {"cpu_atom/cpus": "12-15"}


def each_cpu(name, text):
    return {f"system/cpu/cpu{number}/{name}": text(number) for number in range(16)}


@pytest.mark.skipif(sys.platform != "linux", reason="it writes Linux's files")
@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"self": "0::/\n", "cpu.max": "max 100000"}, 16),
        ({"self": "0::/\n", "cpu.max": "250000 100000"}, 3),
        ({"self": "0::/pod/app\n", "pod/app/cpu.max": "max 1000", "pod/cpu.max": "500 1000"}, 1),
        (V1 | {"cpu,cpuacct/pod/cpu.cfs_quota_us": "400000"}, 4),
        (V1 | {"cpu,cpuacct/pod/cpu.cfs_quota_us": "-1"}, 16),
        (V1 | {"self": "3:cpuacct,cpu:/pod\n", "cpu,cpuacct/pod/cpu.cfs_quota_us": "400000"}, 4),
        (each_cpu(SIBLINGS, lambda n: f"{n % 8},{n % 8 + 8}"), 8),
        (each_cpu(SIBLINGS, lambda n: f"{n & ~1}-{n | 1}" if n < 12 else str(n)) | ATOMS, 6),
        (each_cpu("cpu_capacity", lambda n: str([1024, 870, 870, 380][n % 4])), 12),
    ],
)
def test_the_default_follows_affinity_quota_and_cores(system, files, threads):
    system(files)
    assert limits.thread_count() == threads


def test_the_environment_overrides_it_and_the_caller_overrides_that(monkeypatch):
    usual = limits.thread_count()
    monkeypatch.setenv("OMP_NUM_THREADS", "auto")
    assert limits.thread_count() == usual
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert limits.thread_count() == 5
    monkeypatch.setenv("OPWELD_NUM_THREADS", "7")
    assert (limits.thread_count(), limits.thread_count(3)) == (7, 3)
    monkeypatch.setenv("OPWELD_NUM_THREADS", "many")
    with pytest.raises(OpweldError, match="OPWELD_NUM_THREADS is 'many'"):
        limits.thread_count()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(OpweldError, match="threads is"):
        limits.thread_count(threads)


@pytest.mark.parametrize("side", [2**21, 2**40])
def test_a_shape_too_large_for_memory_is_refused_with_its_size(side):
    graph, feed = build(lambda x: ops.Expand(shape=(side, side))(x) + 1, normal(1))
    with pytest.raises(OpweldError, match=r"needs (over )?[\d,]{18,} bytes"):
        opweld.compile(graph, threads=1).run(feed)
