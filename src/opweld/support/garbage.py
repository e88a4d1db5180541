"""Keep Python's cycle collector from slowing a compile."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Objects made between two collections. A compile makes millions that stay alive for a while, and at
# the usual 700 it spends a fifth of its time looking at them again.
THRESHOLD = 100_000

_usual: list[tuple[int, ...]] = []  # while it is raised


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """The setting is the whole process's. The block that raised it restores it."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < THRESHOLD:
        yield
        return
    try:
        _usual.append(usual)
        gc.set_threshold(THRESHOLD)
        yield
    finally:
        _restore()


def _restore() -> None:
    with suppress(IndexError):
        gc.set_threshold(*_usual.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
