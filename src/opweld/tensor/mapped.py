"""Arrays that lie in a file. Their pages can be given back, and return by themselves when read."""

import mmap
from typing import Any, BinaryIO

from opweld.tensor.dtypes import Array


class MappedFile(mmap.mmap):
    """Read-only, so the file always holds what the pages did."""

    def __new__(cls, file: BinaryIO) -> "MappedFile":
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def release(self) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)


def file_of(array: Array | None) -> MappedFile | None:
    """The file that an array is a view of, if any."""
    owner: Any = array
    while owner is not None and not isinstance(owner, MappedFile):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    found: MappedFile | None = owner
    return found
