"""Pack 4-bit values two to a byte, the first in the low half, or unpack them to one a byte.

parallel for each TASK_BYTES of packed values:                       a task
    for each vector of pairs, and then each pair left over: join or split it
"""

from dataclasses import dataclass

from opweld.jit.control import loop
from opweld.jit.values import Val, smaller
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, ceil_div
from opweld.tensor.dtypes import u8, u16
from opweld.tensor.memory import Buffer

LANES = 32
TASK_BYTES = 32 * 1024  # packed: a few microseconds, which hides the cost of taking a task


@dataclass(frozen=True)
class Int4Repack(Kernel):
    packed: Buffer
    loose: Buffer
    pairs: Dim
    packs: bool

    @property
    def tasks(self) -> Dim:
        return ceil_div(self.pairs, TASK_BYTES)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.packed if self.packs else self.loose,)

    def describe(self) -> str:
        return f"{'pack' if self.packs else 'unpack'} {self.pairs} pairs of 4-bit values"

    def emit(self, frame: Frame, task: Val) -> None:
        packed, loose = frame.pointer(self.packed, u8), frame.pointer(self.loose, u16)
        start = task * TASK_BYTES
        stop = smaller(start + TASK_BYTES, frame.value(self.pairs))
        tail = stop - stop % LANES
        for first, last, lanes in ((start, tail, LANES), (tail, stop, 1)):
            with loop(first, last, lanes) as i:
                if self.packs:
                    pair = (loose + i).load_bits(lanes)
                    (packed + i).store_bits((pair | pair >> 4).to(u8))
                else:
                    pair = (packed + i).load_bits(lanes).to(u16)
                    (loose + i).store_bits((pair | pair << 4) & 0x0F0F)
