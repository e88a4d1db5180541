"""Stop a run from another thread. Its remaining tasks are skipped, and it then raises an error."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opweld.errors import OpweldError


class Stopped(OpweldError):
    pass


class Stop:
    """It can never be unset, since a later kernel would then read what a skipped one left out."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64(0)
        self.address = ctypes.addressof(self._word)

    def set(self) -> None:
        self._word.value = 1

    def check(self) -> None:
        if self._word.value:
            raise Stopped("the run was stopped, since its terminate flag was set")


NEVER = Stop()
current_stop = ContextVar("current_stop", default=NEVER)


@contextmanager
def stoppable(stop: Stop) -> Iterator[None]:
    """For the runs that this thread starts in the block."""
    token = current_stop.set(stop)
    try:
        yield
    finally:
        current_stop.reset(token)
