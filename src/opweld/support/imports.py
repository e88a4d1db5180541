"""Imports that are put off until they are needed, and that a fork waits for.

A child that inherited half of a module would wait for ever for the thread that was importing it.
What a library imports on first use, as NumPy does `numpy.ma`, opweld therefore imports up front.
"""

import logging  # noqa: F401 - a fork takes logging's lock, and must do so after it has waited here
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_importers: list[int] = []  # not a lock, since one thread's import may wait for another's


@contextmanager
def importing() -> Iterator[None]:
    _importers.append(me := threading.get_ident())
    try:
        yield
    finally:
        _importers.remove(me)


def _wait_for_imports() -> None:
    while set(_importers) - {threading.get_ident()}:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_imports)
