"""One thread at a time in LLVM, never the main one, and none while the process forks or ends.

llvmlite locks single calls. Holding its own lock for longer also guards the target machines and
LLVM's options, from other users of llvmlite too. The main thread stays out because signals are
handled there, and an exception in the middle of llvmlite can leak its lock or free a thing twice.
"""

import _thread
import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from llvmlite import binding

T = TypeVar("T")

_lock: Any = binding.ffi.lib._lock._lock


def in_llvm(work: Callable[[], T]) -> T:
    outcome = SimpleQueue[Any]()

    def attempt() -> None:
        try:
            with _lock:
                outcome.put(work())
        except Exception as error:
            outcome.put(error)

    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main or _lock._is_owned() or not _started(attempt):
        attempt()
    result: T = outcome.get()
    if isinstance(result, Exception):
        raise result
    return result


def _started(work: Callable[[], None]) -> bool:
    """False if the system has no thread to give, or the interpreter is ending."""
    with suppress(RuntimeError):
        _thread.start_new_thread(work, ())  # unlike `threading`, it takes no lock
        return True
    return False


class _LastWord:
    """Dropped once every exit handler has run. Other threads then stay out of LLVM for good."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        _lock.acquire()


atexit.register(_LastWord())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
