import os
import sys

import pytest

from opweld import OpweldError
from opweld.support import disk_cache

NAME = "a" * 32 + ".o"
has_owners = pytest.mark.skipif(sys.platform == "win32", reason="has no user ids")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@has_owners
@pytest.mark.parametrize(("user", "secret", "readable"), [(0, 0, 1), (0, 1, 0), (7, 0, 0)])
def test_only_root_fills_a_folder_for_everyone(folder, monkeypatch, user, secret, readable):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(disk_cache, "_check_trusted", lambda *_: None)
    disk_cache.write(NAME, b"code", secret)
    assert (folder / NAME).stat().st_mode & 0o077 == 0o044 * readable
    assert folder.stat().st_mode & 0o077 == (0 if user else 0o055)


@has_owners
@pytest.mark.parametrize(("owner", "trusted"), [(0, True), (7, True), (8, False)])
def test_only_roots_entries_and_ones_own_are_read(monkeypatch, caplog, owner, trusted):
    disk_cache.write(NAME, b"code")
    real = os.fstat
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    monkeypatch.setattr(
        os, "fstat", lambda fd: os.stat_result((*real(fd)[:4], owner, *real(fd)[5:]))
    )
    assert disk_cache.read(NAME) == (b"code" if trusted else None)
    assert ("belongs to another user" in caplog.text) != trusted


@has_owners
@pytest.mark.parametrize("entry", [NAME, ""], ids=["file", "folder"])
def test_what_others_can_write_is_passed_over_with_one_warning(folder, caplog, entry):
    disk_cache.write(NAME, b"code")
    (folder / entry).chmod(0o777)
    assert [disk_cache.read(NAME), disk_cache.read(NAME)] == [None, None]
    assert [(r.levelname, "chmod go-w" in r.message) for r in caplog.records] == [("WARNING", True)]


@pytest.mark.parametrize(
    ("text", "count"), [("0", 0), ("1500", 1500), ("2 MiB", 2 << 20), ("1.5G", 3 << 29)]
)
def test_its_size(monkeypatch, text, count):
    monkeypatch.setenv("OPWELD_CACHE_SIZE", text)
    assert disk_cache.most_bytes() == count


def test_a_size_that_means_nothing(monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "lots")
    with pytest.raises(OpweldError, match="OPWELD_CACHE_SIZE is 'lots'"):
        disk_cache.most_bytes()


def test_when_it_is_off_nothing_is_read_or_written(folder, monkeypatch, caplog):
    disk_cache.write(NAME, b"code")
    monkeypatch.setenv("OPWELD_CACHE_SIZE", "0")
    disk_cache.write("b" * 32 + ".o", b"code")
    assert disk_cache.read(NAME) is None and len(os.listdir(folder)) == 1 and not caplog.records


def test_reading_keeps_an_entry_from_eviction(folder):
    for name in NAME, "b" * 32 + ".o":
        disk_cache.write(name, bytes(100))
    os.utime(folder / NAME, (0, 0))
    os.utime(folder / name, (1, 1))
    disk_cache.read(NAME)
    disk_cache.trim(200)
    assert os.listdir(folder) == [NAME]
