import os
import struct
import sys

import psutil
import pytest

from opweld.support import hardware

KIB = 1024


def test_this_machine_is_described():
    assert hardware.physical_memory() == psutil.virtual_memory().total
    cpus = frozenset(hardware.allowed_cpus())
    assert 1 <= hardware.performance_cores(cpus) <= len(cpus)
    sizes = [size for level in (1, 2) if (size := hardware.cache_bytes(level))]
    assert all(8 * KIB <= size <= KIB * KIB * 32 for size in sizes) and sizes == sorted(sizes)


def record(kind, body):
    return struct.pack("<II", kind, 8 + len(body)) + body


def test_a_hybrid_cpu_as_windows_describes_it(monkeypatch):
    """Two cores with two threads each, and four efficiency cores."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    cores = [(1, 0x03), (1, 0x0C), *((0, 0x10 << n) for n in range(4))]
    caches = [(1, 32, 1, 0x03), (1, 48, 2, 0x03), (2, 1280, 0, 0x03), (3, 12288, 0, 0xFF)]
    information = b"".join(
        [record(0, struct.pack("<xB20xHQ8x", kind, 1, mask)) for kind, mask in cores]
        + [record(2, struct.pack("<B3xII18xHQ8x", n, k * KIB, t, 1, m)) for n, k, t, m in caches]
    )
    assert hardware.windows_cores(information, range(8)) == [1, 1, 0, 0, 0, 0]
    assert hardware.windows_cores(information, {4, 5}) == [1, 1]
    sizes = [hardware.windows_cache_bytes(information, level) for level in (1, 2, 3, 4)]
    assert sizes == [48 * KIB, 1280 * KIB, 2048 * KIB, None]


def test_processor_groups_repeat_their_masks(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    cores = [(3 << 2 * n, group) for group in (0, 1) for n in range(32)]
    information = b"".join(record(0, struct.pack("<22xHQH6x", 1, *core)) for core in cores)
    information += record(2, struct.pack("<B3xII18xHQH6x", 2, 1024 * KIB, 0, 1, 3, 0))
    assert len(hardware.windows_cores(information, range(128))) == 64
    assert len(hardware.windows_cores(information, range(8))) == 4
    assert hardware.windows_cache_bytes(information, 2) == 1024 * KIB


def test_an_apple_cpu_as_macos_describes_it(monkeypatch):
    facts = {
        "physicalcpu": 8,
        "l1dcachesize": 128 * KIB,
        "l2cachesize": 12288 * KIB,
        "cpusperl2": 4,
    }
    monkeypatch.setattr(hardware, "sysctl", {f"hw.perflevel0.{k}": n for k, n in facts.items()}.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert hardware.performance_cores.__wrapped__(frozenset(range(10))) == 8
    assert [hardware.cache_bytes(1), hardware.cache_bytes(2)] == [128 * KIB, 3072 * KIB]


@pytest.mark.skipif(sys.platform != "linux", reason="it writes Linux's files")
def test_cores_that_share_a_cache_have_a_part_each(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "DEVICES", tmp_path)
    (entry := tmp_path / "system/cpu/cpu0/cache/index2").mkdir(parents=True)
    facts = {"level": "2", "type": "Unified", "size": "2048K", "shared_cpu_list": "0-3"}
    for name, text in facts.items():
        (entry / name).write_text(text + "\n")
    assert [hardware.cache_bytes(1), hardware.cache_bytes(2)] == [None, 512 * KIB]


@pytest.mark.skipif(sys.platform != "linux", reason="it writes Linux's files")
def test_the_caches_are_those_of_a_big_core(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "DEVICES", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    for cpu, capacity, size in ("cpu0", "400", "128K"), ("cpu1", "1024", "512K"):
        (entry := tmp_path / "system/cpu" / cpu / "cache/index2").mkdir(parents=True)
        for name, text in {"level": "2", "size": size, "../../cpu_capacity": capacity}.items():
            (entry / name).write_text(text)
    assert hardware.cache_bytes(2) == 512 * KIB
