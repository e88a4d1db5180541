"""Compile each distinct function once: loaded code is shared, and object files are kept on disk.

An entry's name is a digest of the function's description, the target, LLVM's version and opweld's
source, so an entry from another version is never found.
"""

from collections import Counter
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from opweld.jit.code import Code
from opweld.jit.elf import link
from opweld.jit.machine import LLVM_VERSION, Source
from opweld.jit.target import Target
from opweld.support import disk_cache
from opweld.support.digests import build_digest, digest

_PLAIN = (type(None), bool, int, float, str, tuple, np.float64)

_loaded: WeakValueDictionary[tuple[str, Target], Code] = WeakValueDictionary()
statistics = Counter[str]()  # how many functions were "compiled", "read" from disk or "shared"


def compiled(description: str, target: Target, source: Callable[[], Source]) -> Code:
    """The code for `source()`, which `description` must determine in full."""
    if (code := _loaded.get((description, target))) is not None:
        statistics["shared"] += 1
        return code
    name = _name(description, target)
    object_code = disk_cache.read(name)
    statistics["compiled" if object_code is None else "read"] += 1
    if object_code is None:
        object_code = source().object_code()
        disk_cache.write(name, object_code)
        if name.startswith("00") and disk_cache.most_bytes():  # a trim has to list the folder
            disk_cache.trim(disk_cache.most_bytes())
    code = _loaded[description, target] = link(object_code)
    return code


def holds(description: str, target: Target) -> bool:
    """Whether `compiled` is likely to need no LLVM work."""
    if (description, target) in _loaded:
        return True
    return disk_cache.read(_name(description, target)) is not None


def covers(kind: type) -> bool:
    """Whether the class is plain data, or entries' names change with its source."""
    return kind in _PLAIN or kind.__module__.startswith("opweld.")


def _name(description: str, target: Target) -> str:
    return digest(repr((build_digest(), LLVM_VERSION, target, target.features, description))) + ".o"
