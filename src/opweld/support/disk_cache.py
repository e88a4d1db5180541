"""The folder of cached files: where it is, whom it trusts, and how it is kept within its size.

Entries hold code that will run, so they are read only if nobody but this user or root can have
written them. They appear atomically. Any trouble with the disk costs only a compile.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from opweld.errors import InvalidError
from opweld.support.digests import digest
from opweld.support.imports import importing
from opweld.support.log import log

USUAL_BYTES = 4 << 30
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_ENTRY = r"[0-9a-f]{32,64}(-\d+)?\.(o|model|program)|opweld-\w+\.draft"
_HAS_OWNERS = hasattr(os, "geteuid")

_warned: set[tuple[Path, str]] = set()


def folder() -> Path:
    if chosen := os.environ.get("OPWELD_CACHE_DIR"):
        return Path(chosen)
    with importing():
        import platformdirs
    return platformdirs.user_cache_path("opweld")


def most_bytes() -> int:
    """0 turns the cache off."""
    if not (text := os.environ.get("OPWELD_CACHE_SIZE")):
        return USUAL_BYTES
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.lower())):
        raise InvalidError(f"OPWELD_CACHE_SIZE is {text!r}; write it as 500M or 4G, or 0 for none")
    return int(float(parts[1]) * _UNITS[parts[2]])


# ---- Reading ----


def opened(name: str) -> BinaryIO | None:
    """The entry, if it is there and can be trusted. It then counts as recently used."""
    if not most_bytes():
        return None
    try:
        file = _open_trusted(folder(), name)
    except PermissionError as error:
        _warn(f"is passed over: {error.strerror}")
        return None
    except OSError:
        return None
    with suppress(OSError):
        os.utime(folder() / name)
    return file


def read(name: str) -> bytes | None:
    """What `write` stored, unless it is damaged."""
    with suppress(OSError):
        if file := opened(name):
            with file:
                checksum, data = file.read(32), file.read()
            return data if checksum == _checksum(name, data) else None
    return None


def _open_trusted(home: Path, name: str) -> BinaryIO:
    """What is checked is the open folder and the open file, so neither can be swapped after it."""
    if not _HAS_OWNERS:
        return open(home / name, "rb")
    inside = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_trusted(os.fstat(inside), "it")
        handle = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=inside)
    finally:
        os.close(inside)
    try:
        _check_trusted(os.fstat(handle), "an entry")
        return open(handle, "rb")
    except OSError:
        os.close(handle)
        raise


def _check_trusted(status: os.stat_result, subject: str) -> None:
    if status.st_uid not in (0, os.geteuid()):
        raise PermissionError(0, f"{subject} belongs to another user, not to you or root")
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if by_group or status.st_mode & stat.S_IWOTH:
        raise PermissionError(0, f"other users can write to {subject}; use chmod go-w")


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and let it write to all that they make."""
    with importing(), suppress(KeyError):
        import grp
        import pwd

        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid())
        return number != 0 and group.gr_name == user.pw_name and not group.gr_mem
    return False


# ---- Writing ----


def write(name: str, data: bytes, is_secret: bool = False) -> None:
    with suppress(OSError), draft_of(name, len(data), is_secret) as file:
        file.write(_checksum(name, data) + data)


@contextmanager
def draft_of(name: str, nbytes: int, is_secret: bool = False) -> Iterator[BinaryIO]:
    """A file of about that size, which becomes the entry once the block has ended without an error.

    Entries are private, except that root fills a folder of its own choosing for everyone. Even
    then, what comes from a file that others may not read `is_secret`.
    """
    if nbytes > most_bytes():
        if most_bytes():
            _warn(f"is too small for an entry of {nbytes:,} bytes; raise OPWELD_CACHE_SIZE")
        raise OSError
    home = folder()
    draft = home / f"opweld-{os.urandom(8).hex()}.draft"
    is_shared = _HAS_OWNERS and os.geteuid() == 0 and bool(os.environ.get("OPWELD_CACHE_DIR"))
    mode = 0o644 if is_shared and not is_secret else 0o600
    try:
        home.mkdir(0o755 if is_shared else 0o700, parents=True, exist_ok=True)
        if _HAS_OWNERS:
            _check_trusted(home.stat(), "it")
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            yield file
        os.replace(draft, home / name)
    except OSError as error:
        if not os.path.isfile(home / name):  # on Windows a quicker writer's entry may be in use
            _warn(f"cannot be filled: {error.strerror}")
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def entries() -> list[tuple[Path, os.stat_result]]:
    """The files of the cache, most recently used first. Drafts of killed writers count too."""
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            with suppress(OSError):
                if re.fullmatch(_ENTRY, path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(room: int) -> None:
    """Delete the oldest entries that do not fit. A process that has one mapped keeps its bytes."""
    for path, status in entries():
        room -= status.st_size
        if room <= 0:
            with suppress(OSError):
                path.unlink()


def _checksum(name: str, data: bytes) -> bytes:
    return digest(name.encode() + data).encode()


def _warn(trouble: str) -> None:
    if (key := (folder(), trouble)) not in _warned:
        _warned.add(key)
        log.warning("the cache in %s %s", *key)
