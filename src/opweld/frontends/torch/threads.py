"""Run programs on torch's OpenMP threads, and keep those threads from hanging a forked child.

GNU OpenMP keeps a team of threads for each thread that has opened a parallel region. A forked child
inherits the record of that team but not its threads, and would wait for them for ever. So the team
is released before each fork, and the parent and the child each start a new one when they need it.
"""

import ctypes
import os
from functools import cache
from typing import Any

import torch

from opweld.runtime.executor import ParallelRegion

_PAUSE_SOFT = 1  # `omp_pause_soft`, which keeps the runtime's settings


def _openmp_function(name: str, result: Any, *arguments: Any) -> Any:
    """From the runtime that torch has loaded, or None if it has no such function."""
    try:
        function = getattr(ctypes.CDLL(torch._C.__file__), name)
    except (OSError, AttributeError):
        return None
    function.restype, function.argtypes = result, arguments
    return function


# LLVM's and Intel's runtimes have GNU's entry point too.
_parallel = _openmp_function(
    "GOMP_parallel", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
)
_pause = _openmp_function("omp_pause_resource_all", ctypes.c_int, ctypes.c_int)
_is_released = False  # whether the team was released before the latest fork


@cache
def torchs_threads(count: int) -> ParallelRegion | None:
    """None if opweld must use its own pool, which would otherwise spin while these threads work."""
    if _parallel is None:
        return None
    return lambda function, argument: _parallel(function, argument, count, 0)


def _release_team() -> None:
    global _is_released
    _is_released = _pause is not None and _pause(_PAUSE_SOFT) == 0


def _avoid_inherited_team() -> None:
    """A runtime from before OpenMP 5.0 cannot release its team."""
    global _parallel
    if not _is_released:
        _parallel = None
        torchs_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_team, after_in_child=_avoid_inherited_team)
