"""Who owns an array's memory, and so whether a program may go on reading it where it lies."""

import mmap
import shutil
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, Self

import numpy as np

from opweld.tensor.dtypes import Array

MAPPING_LOCKS = sys.platform == "win32"


class Watched:
    """Marks memory that needs no copy: the torch front end discards the program if it changes."""


class MappedFile(mmap.mmap):
    """A model's file. Its pages can be given back, and return by themselves when they are read."""

    def __new__(cls, file: BinaryIO, may_lock: bool = False) -> Self:
        """Windows lets nobody replace or delete a mapped file, so there a user's file is copied."""
        if may_lock or not MAPPING_LOCKS:
            return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
        from tempfile import TemporaryFile  # only now: it is slow to import

        with TemporaryFile(prefix="opweld-") as copy:  # it lasts as long as the mapping
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            return super().__new__(cls, copy.fileno(), 0, access=mmap.ACCESS_READ)

    def release(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)


def file_of(array: Array | None) -> MappedFile | None:
    """The file that an array is a view of, if any."""
    *_, owner = _chain(array)
    return owner if isinstance(owner, MappedFile) else None


def may_change(array: Array) -> bool:
    """Being read-only proves nothing: that can be undone, or be true only of one view.

    Nor does lying in `bytes`, which NumPy writes to if it has unpickled them.
    """
    *views, owner = _chain(array)
    if isinstance(owner, bytes):
        return any(isinstance(view, np.ndarray) and view.flags.writeable for view in views)
    return not isinstance(owner, MappedFile | Watched)


def frozen(array: Array) -> Array:
    """A copy that nothing can change."""
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _chain(view: Any) -> Iterator[object]:
    """From a view, through what it is a view of, to the owner."""
    while isinstance(view, memoryview) or getattr(view, "base", None) is not None:
        yield view
        view = view.obj if isinstance(view, memoryview) else view.base
    yield view
