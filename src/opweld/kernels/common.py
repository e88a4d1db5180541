"""What all planners share: how to decline, and how large a task should be."""

from opweld.tensor.dims import Argument, Dim, maximum, minimum

# Elements in a task of a memory-bound kernel: a few microseconds, so that claiming it is free,
# yet small enough that threads finish together.
TASK_WORK = 8192


class Declined(Exception):
    """A planner will not run these ops together. The message says why."""


def if_at_most(size: Dim, limit: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then if size <= limit else otherwise`, for sizes that may be unknown until run time."""
    exceeds = minimum(maximum(size - limit, 0), 1)
    return then + exceeds * (otherwise - then)


def as_argument(size: Dim) -> Dim:
    """A known size stays a constant of the code. Any other is computed once for each shape, rather
    than by every task."""
    return size if isinstance(size, int) else Argument(size)
