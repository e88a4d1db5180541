"""Link an ELF object file that holds one function into an image that can run anywhere.

LLVM's own linker would do, but a stored program could not then start without LLVM. Little is needed
here: a kernel refers only to its own constants and, on the oldest CPUs, to a few C functions.

    [each section that is loaded, aligned] [for each C function: a jump, and room for its address]
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from opweld.errors import InternalError, UnsupportedError
from opweld.jit.code import Code

ENTRY = "entry"

_X86, _ARM = 62, 183
_SYMBOLS, _RELOCATIONS, _ZEROS, _IS_LOADED = 2, 4, 8, 2  # three types of section, and a flag
_JUMPS = {  # to the address in the 8 bytes that follow
    _X86: bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    _ARM: bytes.fromhex("50000058 00021fd6"),  # ldr x16, 8; br x16
}
_RELATIVE = {(_X86, 2), (_X86, 4), (_ARM, 261)}  # PC32, PLT32 and PREL32
_ARM_PAGE, _ARM_BRANCHES = 275, (282, 283)
_ARM_OFFSETS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # in a page: each with its shift


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # the section that holds its symbols, or their names
    info: int  # the section that it relocates
    alignment: int
    entry_size: int


def link(elf: bytes) -> Code:
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    if not elf.startswith(b"\x7fELF") or machine not in _JUMPS:
        raise UnsupportedError("opweld runs on x86-64 and 64-bit Arm only")
    rows = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    sections, image, starts = list(map(_Section._make, rows)), bytearray(), dict[int, int]()

    def append(data: bytes, alignment: int) -> int:
        image.extend(bytes(-len(image) % max(alignment, 1)) + data)
        return len(image) - len(data)

    for number, section in enumerate(sections):
        if section.flags & _IS_LOADED:
            starts[number] = append(_contents(elf, section), section.alignment)

    places, imports, entry = list[int](), list[tuple[int, str]](), 0
    for name, home, value in _symbols(elf, sections):
        if name and not home:
            places.append(append(_JUMPS[machine] + bytes(8), 8))
            imports.append((len(image) - 8, name))
        else:
            places.append(starts.get(home, 0) + value)
        entry = places[-1] if name == ENTRY else entry

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for at, kind, symbol, addend in struct.iter_unpack("<QIIq", _contents(elf, section)):
                place = starts[section.info] + at
                (word,) = struct.unpack_from("<I", image, place)
                word = _relocated(machine, kind, word, place, places[symbol] + addend)
                struct.pack_into("<I", image, place, word)
    return Code(bytes(image), entry, tuple(imports))


def _contents(elf: bytes, section: _Section) -> bytes:
    start, size = section.offset, section.size
    return bytes(size) if section.kind == _ZEROS else elf[start : start + size]


def _symbols(elf: bytes, sections: list[_Section]) -> Iterator[tuple[str, int, int]]:
    """Each one's name, its section (0 if it has none), and its offset in that."""
    table = next(section for section in sections if section.kind == _SYMBOLS)
    names = _contents(elf, sections[table.link])
    for name, home, value in struct.iter_unpack("<I2xHQ8x", _contents(elf, table)):
        yield names[name : names.index(0, name)].decode(), home, value


def _relocated(machine: int, kind: int, word: int, place: int, target: int) -> int:
    """The 32 bits at `place`, made to refer to `target`."""
    if (machine, kind) in _RELATIVE:
        return (target - place) % (1 << 32)
    if machine == _ARM and kind == _ARM_PAGE:
        pages = ((target >> 12) - (place >> 12)) % (1 << 21)
        return word | (pages & 3) << 29 | (pages >> 2) << 5
    if machine == _ARM and kind in _ARM_OFFSETS:
        return word | (target & 0xFFF) >> _ARM_OFFSETS[kind] << 10
    if machine == _ARM and kind in _ARM_BRANCHES:
        return word | (target - place >> 2) % (1 << 26)
    raise InternalError(f"LLVM made a relocation of type {kind}; this is a bug in opweld")
