"""Locks that a forked child finds free, since a thread that held one is not there to free it."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

_locks = WeakSet[Any]()


def new_lock() -> AbstractContextManager[Any]:
    """A plain lock: unlike one written in Python, Ctrl-C cannot leave it held."""
    _locks.add(lock := threading.Lock())
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `threading` and `logging` do for their own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)
