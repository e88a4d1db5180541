"""Memory for machine code, on each system. It is never writable and executable at once (W^X)."""

import ctypes
import mmap
import sys
import weakref

from opweld.errors import UnsupportedError

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t


def _refused(why: str) -> UnsupportedError:
    return UnsupportedError(f"this system does not let a program run code that it makes: {why}")


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
    _system = ctypes.WinDLL("kernel32", use_last_error=True)
    _system.VirtualAlloc.restype = _POINTER
    _LIBRARIES = ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")  # the latter has `__chkstk`

    class ExecutablePages:
        def __init__(self, image: bytes) -> None:
            size, old = _SIZE(len(image)), ctypes.c_uint32()
            self.address: int = _system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise MemoryError
            start = _POINTER(self.address)
            # Workers still run the scheduler's code while the interpreter ends.
            weakref.finalize(self, _system.VirtualFree, start, _SIZE(0), _RELEASE).atexit = False
            ctypes.memmove(start, image, len(image))
            if not _system.VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(old)):
                raise _refused(f"error {ctypes.get_last_error()} from VirtualProtect")
            _system.FlushInstructionCache(_POINTER(-1), start, size)

else:
    _system = ctypes.CDLL(None, use_errno=True)
    _LIBRARIES = (_system,)

    class ExecutablePages:
        def __init__(self, image: bytes) -> None:
            self._memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
            self._memory[:] = image
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            start, size = _POINTER(self.address), _SIZE(len(image))
            if _system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise _refused(f"error {ctypes.get_errno()} from mprotect")
            if sys.platform == "darwin":  # Linux flushes the instruction cache by itself
                _system.sys_icache_invalidate(start, size)


def c_function(name: str) -> int:
    """The address of a function of the C library, which LLVM has called for."""
    for library in _LIBRARIES:
        try:
            return ctypes.cast(library[name], _POINTER).value or 0
        except AttributeError:
            continue
    raise UnsupportedError(f"a kernel needs the C function {name}, which this system lacks")
