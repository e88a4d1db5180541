"""The file that holds a stored program: named sections of bytes, which are mapped and not read.

    magic, format version      16 bytes
    sections                   each at a multiple of 128
    header                     JSON, with the offset and the length of each section
    offset of the header       8 bytes
    XXH3-128 of all before it  16 bytes

Integers are little-endian. Saved programs are in this format, so it can change only with `FORMAT`.
"""

import json
import mmap
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from xxhash import xxh3_128

from opweld.errors import UnsupportedError, require
from opweld.runtime.arrays import ALIGNMENT
from opweld.tensor.owners import MappedFile

MAGIC, FORMAT = b"\x89OPWELD\n", 1
PIECE_BYTES = 8 << 20  # that are checked at once
# Linux caches a file in huge pages if it is written or read in such pieces. Weights stream faster.
HUGE_PAGE = 2 << 20
_START, _END = struct.Struct("<8sQ"), struct.Struct("<Q16s")
_DAMAGED = "it is truncated or has been altered; copy or save it again"


def write_archive(file: BinaryIO, header: Mapping[str, Any], sections: Mapping[str, Any]) -> None:
    """A section is anything whose buffer is contiguous bytes."""
    checksum, places, position, pending = xxh3_128(), {}, 0, bytearray()

    def append(data: Any) -> None:
        nonlocal position
        checksum.update(data)
        rest = memoryview(data).cast("B")
        position += len(rest)
        while len(rest) >= (room := HUGE_PAGE - len(pending)):
            pending.extend(rest[:room])
            file.write(pending)
            pending.clear()
            rest = rest[room:]
        pending.extend(rest)

    append(_START.pack(MAGIC, FORMAT))
    for name, data in sections.items():
        append(bytes(-position % ALIGNMENT))
        places[name] = position, len(data)
        append(data)
    append(json.dumps({**header, "sections": places}).encode() + position.to_bytes(8, "little"))
    file.write(pending + checksum.digest())


class Archive(MappedFile):
    """It is mapped for as long as any section is in use, even if the file is deleted."""

    header: dict[str, Any]

    @classmethod
    def open(cls, file: BinaryIO, is_cached: bool) -> "Archive":
        """All of a cache entry is needed. Of other files no page stays for having been checked."""
        start = file.read(_START.size)
        require(MAGIC.startswith(start[: len(MAGIC)]), "it is not a program that opweld has saved")
        require(os.fstat(file.fileno()).st_size > _START.size + _END.size, _DAMAGED)
        if (version := _START.unpack(start)[1]) != FORMAT:
            found = f"its format is {version}, and this opweld reads {FORMAT}"
            raise UnsupportedError(f"{found}; upgrade opweld or, if it is damaged, copy it again")
        archive = cls(file, may_lock=is_cached)
        if is_cached and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel may lack them
                archive.madvise(mmap.MADV_HUGEPAGE)
        header_offset, checksum = _END.unpack(archive[-_END.size :])
        require(archive._checksum(len(archive) - len(checksum), is_cached) == checksum, _DAMAGED)
        archive.header = json.loads(archive[header_offset : -_END.size])
        return archive

    def holds(self, name: str) -> bool:
        return name in self.header["sections"]

    def section(self, name: str) -> memoryview:
        offset, length = self.header["sections"][name]
        return memoryview(self)[offset : offset + length]

    def _checksum(self, end: int, stays_resident: bool) -> bytes:
        checksum, whole = xxh3_128(), memoryview(self)[:end]
        for start in range(0, end, PIECE_BYTES):
            checksum.update(whole[start : start + PIECE_BYTES])
            if not stays_resident and hasattr(mmap, "MADV_DONTNEED"):
                self.madvise(mmap.MADV_DONTNEED, start, PIECE_BYTES)
        return checksum.digest()
