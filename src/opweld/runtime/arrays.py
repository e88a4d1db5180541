"""NumPy arrays as raw memory."""

import ctypes
import mmap
import sys
from functools import cache

import numpy as np

from opweld.errors import UnsupportedError
from opweld.runtime.limits import memory_limit
from opweld.tensor.dtypes import Array

ALIGNMENT = 128  # a pair of cache lines, so that threads never share one across buffers
HUGE_PAGE = 2 << 20

_word_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def address_of(array: Array) -> int:
    """Five times as fast as `array.ctypes.data`: NumPy's ABI puts it right after the header."""
    return _word_at(id(array) + _HEADER).value


def aligned_bytes(count: int, spare: int = 0) -> Array:
    """With `spare` bytes more, if they fit in memory too."""
    try:
        if count > memory_limit():
            raise MemoryError
        count += spare if count + spare <= memory_limit() else 0
        block = np.empty(count + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise UnsupportedError(f"this needs {count:,} bytes, more than there is memory") from None
    start = -address_of(block) % ALIGNMENT
    return block[start : start + count]


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """For fresh memory that NumPy did not allocate. Faulting in small pages can take longer than
    the kernel that fills them."""
    start = address + -address % HUGE_PAGE
    if (
        sys.platform == "linux"
        and (length := (address + nbytes - start) // HUGE_PAGE * HUGE_PAGE) > 0
    ):
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
