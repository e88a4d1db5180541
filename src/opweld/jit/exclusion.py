"""One thread at a time in LLVM, and none while the process forks or ends.

llvmlite locks single calls. Holding its own lock for longer also guards the target machines and
LLVM's options, from other users of llvmlite too.
"""

import atexit
import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import binding

T = TypeVar("T")

_lock: Any = binding.ffi.lib._lock._lock
_dead = deque[Any]()


def in_llvm(work: Callable[[], T]) -> T:
    if _lock._is_owned():
        return work()
    try:
        _lock.acquire()
        _close_dead()
        return work()
    finally:
        _release()


def close_soon(resource: Any) -> None:
    """For finalisers, which may run under any other lock and so must never wait for this one."""
    _dead.append(resource)
    if not _lock._is_owned():
        try:
            if _lock.acquire(blocking=False):
                _close_dead()
        finally:
            _release()


def _close_dead() -> None:
    while _dead:
        _dead.pop().close()


def _release() -> None:
    """Every hold, since Ctrl-C can fall between llvmlite's taking the lock and its `with`."""
    while _lock._is_owned():
        _lock.release()


class _LastWord:
    """Dropped once every exit handler has run. Daemon threads then stay out of LLVM for good."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        _lock.acquire()


atexit.register(_LastWord())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_release, after_in_child=_release)
