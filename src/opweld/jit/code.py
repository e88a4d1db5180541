"""Machine code as plain data, and its loading. Neither needs LLVM."""

import sys
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from opweld.jit.pages import ExecutablePages, c_function
from opweld.support.cached import cached_property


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
        return self._pages.address + self.entry

    @cached_property
    def _pages(self) -> ExecutablePages:
        image = bytearray(self.image)
        for offset, name in self.imports:
            image[offset : offset + 8] = c_function(name).to_bytes(8, sys.byteorder)
        return ExecutablePages(bytes(image))
