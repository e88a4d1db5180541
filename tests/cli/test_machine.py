import os
from pathlib import Path

import pytest

from opweld.jit.target import host
from opweld.runtime import limits
from opweld.version import VERSION


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{'a' * 64}.o").write_bytes(bytes(2048))
    (tmp_path / "opweld-x1.draft").touch()
    (tmp_path / "mine.o").touch()
    return tmp_path


def test_info(opweld, folder):
    report = opweld("info --json").json
    assert (report["versions"]["opweld"], report["isa"]) == (VERSION, host().isa)
    assert (report["cache"]["folder"], report["cache"]["bytes"]) == (str(folder), 2048)
    assert "2 files, 2 KiB of at most" in opweld("info").out


@pytest.mark.parametrize(
    ("variables", "allowed", "usable", "reason"),
    [
        ({"OPWELD_NUM_THREADS": "3", "OMP_NUM_THREADS": "5"}, 8, 8, "OPWELD_NUM_THREADS"),
        ({"OMP_NUM_THREADS": "5,1"}, 8, 8, "OMP_NUM_THREADS"),
        ({"OMP_NUM_THREADS": "0"}, 8, 8, "the number of CPUs"),
        ({}, 4, 4, "the CPU affinity"),
        ({}, 8, 7, "the number of performance cores"),
        ({}, 4, 2, "the control group's CPU quota"),
    ],
)
def test_info_says_where_the_threads_come_from(
    opweld, monkeypatch, variables, allowed, usable, reason
):
    for name in ("OPWELD_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed), raising=False)
    monkeypatch.setattr(limits, "_quota", lambda: usable)
    monkeypatch.setattr(limits, "performance_cores", lambda cpus: 6 if usable == 7 else len(cpus))
    assert opweld("info --json").json["threads_from"] == reason


def test_clearing_the_cache_deletes_only_its_entries(opweld, folder):
    before = set(folder.iterdir())
    assert opweld("cache --json").json["files"] == 2 and set(folder.iterdir()) == before
    report = opweld("cache clear --json").json
    assert (report["files"], report["removed_files"], report["removed_bytes"]) == (0, 2, 2048)
    gone = {path.name for path in before - set(folder.iterdir())}
    assert gone == {f"{'a' * 64}.o", "opweld-x1.draft"}


def test_a_cache_that_cannot_be_cleared_is_an_error(opweld, folder, monkeypatch):
    def refuse(path):
        raise PermissionError

    monkeypatch.setattr(Path, "unlink", refuse)
    status, _, error = opweld("cache clear")
    assert status == 1 and "cannot delete 2 files" in error


def test_a_missing_cache_is_empty_and_is_not_made(opweld, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "none"))
    assert opweld("cache clear --json").json["files"] == 0 and not (tmp_path / "none").exists()
