"""Plan one arena for all temporaries, from their lifetimes.

Buffers that are never live together share a slot. The sharing is decided once, on symbolic sizes,
so a new input shape only has to add up the slots.
"""

from collections import defaultdict
from collections.abc import Sequence

from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer


def share_slots(steps: Sequence[Sequence[Buffer]]) -> list[list[Buffer]]:
    """Group the temporaries that `steps` use. Each lives from its first step to its last."""
    last_use = {buffer: number for number, step in enumerate(steps) for buffer in step}
    slots: list[list[Buffer]] = []
    sizes: list[float] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    expiring = defaultdict[int, list[int]](list)
    for number, step in enumerate(steps):
        for buffer in step:
            if buffer.role != "temporary" or buffer in slot_of:
                continue
            size = estimate(buffer.nbytes)
            if free:
                # Grow as little as possible; among equals, the slot freed last is still in cache.
                slot = min(reversed(free), key=lambda s: max(size - sizes[s], 0))
                free.remove(slot)
            else:
                slot = len(slots)
                slots.append([])
                sizes.append(0)
            slots[slot].append(buffer)
            sizes[slot], slot_of[buffer] = max(sizes[slot], size), slot
            expiring[last_use[buffer]].append(slot)
        free += expiring.pop(number, [])
    return slots
