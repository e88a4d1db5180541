"""4-bit values as oneDNN stores them: two to a byte, the first in the low half.

A program's arrays hold one to a byte, so a packed buffer is converted on its way in or out.
"""

from opweld.jit.target import host
from opweld.kernels.reorder.int4 import Int4Repack
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.schedule import Schedule
from opweld.support.cached import cached_property
from opweld.tensor.dims import Argument
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer


class Int4Converter:
    """For packed buffers of `nbytes`. Each direction is compiled when it is first used."""

    def __init__(self, nbytes: int, threads: int) -> None:
        self._nbytes, self._threads = nbytes, threads

    def unpacked(self, packed: Array) -> Array:
        """Twice as many bytes, in the same order."""
        loose = aligned_bytes(2 * self._nbytes)
        self._unpack.run([address_of(packed), address_of(loose)], {})
        return loose

    def pack(self, loose: Array, packed: Array) -> None:
        self._pack.run([address_of(packed), address_of(loose)], {})

    @cached_property
    def _unpack(self) -> Schedule:
        return self._schedule(packs=False)

    @cached_property
    def _pack(self) -> Schedule:
        return self._schedule(packs=True)

    def _schedule(self, packs: bool) -> Schedule:
        packed, loose = Buffer("external", self._nbytes), Buffer("external", 2 * self._nbytes)
        kernel = Int4Repack(packed, loose, Argument(self._nbytes), packs)
        return Schedule([kernel], [packed, loose], host(), self._threads)
