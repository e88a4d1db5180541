"""Memory planning: put all temporaries in one arena, from their live ranges.

Buffers that are never live together form a group, and share their memory. The groups are decided
once, on guessed sizes. A new input shape only has to add up the real size of each group.
"""

from collections import defaultdict
from collections.abc import Sequence

from opweld.tensor.estimates import estimate
from opweld.tensor.memory import Buffer


def plan_arena(steps: Sequence[Sequence[Buffer]]) -> list[list[Buffer]]:
    """Group the buffers that `steps` use. Each lives from its first step to its last."""
    last_use = {buffer: number for number, step in enumerate(steps) for buffer in step}
    groups: list[list[Buffer]] = []
    sizes: list[float] = []
    placed: set[Buffer] = set()
    free: list[int] = []
    expiring = defaultdict[int, list[int]](list)
    for number, step in enumerate(steps):
        for buffer in step:
            if buffer in placed:
                continue
            size = estimate(buffer.nbytes)
            if free:
                # Grow as little as possible; among equals, the group freed last is still in cache.
                group = min(reversed(free), key=lambda g: max(size - sizes[g], 0))
                free.remove(group)
            else:
                group = len(groups)
                groups.append([])
                sizes.append(0)
            groups[group].append(buffer)
            placed.add(buffer)
            sizes[group] = max(sizes[group], size)
            expiring[last_use[buffer]].append(group)
        free += expiring.pop(number, [])
    return groups
