"""Compile each distinct function once: loaded code is shared, and object files are kept on disk.

An entry's name is a digest of the function's description, the target, LLVM's and opweld's versions
and the source of the generator, so an entry from another version is never found. Its contents
carry a checksum and appear atomically. Any trouble with the disk costs only a recompile.
"""

import hashlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import platformdirs

from opweld.jit.machine import LLVM_VERSION, Code, Source
from opweld.jit.target import Target
from opweld.version import VERSION

# The packages whose code may run while a kernel is traced.
_GENERATOR = ("support", "tensor", "formula", "ir", "ops", "analysis", "jit", "runtime", "kernels")
_PLAIN = (type(None), bool, int, float, str, tuple, np.float64)
_DIGEST_BYTES = 32
MOST_BYTES = 256 << 20  # on disk: the kernels of some hundreds of models

_loaded: WeakValueDictionary[tuple[str, Target], Code] = WeakValueDictionary()
statistics = Counter[str]()  # how many functions were "compiled", "read" from disk or "shared"


def compiled(description: str, target: Target, source: Callable[[], Source]) -> Code:
    """The code for `source()`, which `description` must determine in full."""
    if (code := _loaded.get((description, target))) is not None:
        statistics["shared"] += 1
        return code
    name = _name(description, target)
    object_code = _read(name)
    statistics["compiled" if object_code is None else "read"] += 1
    if object_code is None:
        object_code = source().object_code()
        _write(name, object_code)
        if name.startswith("00"):  # one write in 256, since a trim has to list the folder
            trim(MOST_BYTES)
    code = _loaded[description, target] = Code(object_code)
    return code


def holds(description: str, target: Target) -> bool:
    """Whether `compiled` is likely to need no LLVM work."""
    return (description, target) in _loaded or os.path.exists(_path(_name(description, target)))


def covers(kind: type) -> bool:
    """Whether the class is plain data, or entries' names change with its source."""
    top, package, *_ = *kind.__module__.split("."), ""
    return kind in _PLAIN or (top == "opweld" and package in _GENERATOR)


def folder() -> Path:
    return Path(os.environ.get("OPWELD_CACHE_DIR") or platformdirs.user_cache_path("opweld"))


def entries() -> list[tuple[Path, os.stat_result]]:
    """The files of the cache, newest first. Drafts that a killed writer left count too."""
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            with suppress(OSError):
                if re.fullmatch(r"[0-9a-f]{64}\.o|opweld-\w+\.draft", path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(most_bytes: int) -> None:
    """Delete the oldest entries that do not fit."""
    for path, status in entries():
        most_bytes -= status.st_size
        if most_bytes <= 0:
            with suppress(OSError):
                path.unlink()


def _name(description: str, target: Target) -> str:
    identity = (VERSION, _generator_digest(), LLVM_VERSION, target, target.features, description)
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _path(name: str) -> Path:
    return folder() / f"{name}.o"


def _checksum(name: str, object_code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + object_code).digest()


def _read(name: str) -> bytes | None:
    try:
        with _path(name).open("rb") as file:
            # This is code that will run, so another user's file is not trusted.
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, object_code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return object_code if checksum == _checksum(name, object_code) else None


def _write(name: str, object_code: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(".draft", "opweld-", dir=folder())
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, object_code) + object_code)
            os.replace(draft, _path(name))
        finally:
            Path(draft).unlink(missing_ok=True)


@cache
def _generator_digest() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(p for package in _GENERATOR for p in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
