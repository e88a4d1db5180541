"""Machine code as plain data, and its loading. Neither needs LLVM."""

import ctypes
import mmap
import sys
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from opweld.errors import UnsupportedError
from opweld.support.cached import cached_property

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_system: Any = ctypes.CDLL(None, use_errno=True)


class Violation(IntEnum):
    """The words in which checked code reports its first stray access. Until then `CALLER` is 0."""

    CALLER, BUFFER, OFFSET, BYTES, IS_STORE, WORDS = range(6)


@dataclass(frozen=True, eq=False)
class Code:
    """One function, which can run at any address that starts a page. It is loaded when that is
    first asked for, and stays until the last reference to it goes."""

    image: bytes
    entry: int  # the function's offset in the image
    imports: tuple[tuple[int, str], ...] = ()  # where it needs the address of each C function

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.image, self.entry, self.imports)

    @cached_property
    def address(self) -> int:
        return _address_of(self._memory) + self.entry

    @cached_property
    def _memory(self) -> mmap.mmap:
        """It is never writable and executable at once."""
        memory = mmap.mmap(-1, len(self.image), mmap.MAP_PRIVATE)
        memory[:] = self.image
        for offset, name in self.imports:
            function = ctypes.cast(getattr(_system, name), _POINTER).value or 0
            memory[offset : offset + 8] = function.to_bytes(8, sys.byteorder)
        _make_executable(_POINTER(_address_of(memory)), _SIZE(len(memory)))
        return memory


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _make_executable(start: Any, size: Any) -> None:
    """Linux flushes the instruction cache by itself."""
    if _system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        why = f"error {ctypes.get_errno()} from mprotect"
        raise UnsupportedError(f"this system does not let a program run code that it makes: {why}")
    if sys.platform == "darwin":
        _system.sys_icache_invalidate(start, size)
