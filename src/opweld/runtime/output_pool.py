"""Give a result the memory of an earlier one that the caller has dropped.

Fresh memory costs a page fault every 4 KB, which can take longer than the kernel that fills it.
"""

import sys
from collections import deque

from opweld.runtime.arrays import ALIGNMENT, address_of, aligned_bytes
from opweld.tensor.dtypes import Array

KEPT_BLOCKS = 2  # a loop still holds its last result while it computes the next
MOST_BYTES = 64 << 20  # in a block that is kept. Larger ones get huge pages, with few faults.
HEADROOM = 8  # a new block is larger by this part, for results that grow from run to run


class OutputPool:
    """For outputs of one size. A block's reference count tells whether any view of it is left."""

    def __init__(self, outputs: int = 1) -> None:
        self._blocks: deque[Array] = deque(maxlen=KEPT_BLOCKS * outputs)

    def take(self, count: int) -> Array:
        """Aligned bytes that nothing else refers to."""
        if count > MOST_BYTES:
            return aligned_bytes(count)
        block = self._unused(count + ALIGNMENT)
        if block is None:
            block = aligned_bytes(count + count // HEADROOM).base
            assert block is not None
        start = -address_of(block) % ALIGNMENT
        result = block[start : start + count]
        self._blocks.append(block)
        return result

    def _unused(self, size: int) -> Array | None:
        alone = object()  # counted as a block is, however this Python counts its locals
        for _ in range(len(self._blocks)):
            try:
                block = self._blocks.popleft()  # so that no other thread can take it too
            except IndexError:
                break
            if sys.getrefcount(block) > sys.getrefcount(alone):
                self._blocks.append(block)
            elif size <= block.size <= 2 * size:
                return block
        return None
