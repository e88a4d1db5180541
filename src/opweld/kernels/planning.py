"""What planners share: how to decline, and how large a task should be."""

# Elements in a task of a memory-bound kernel: a few microseconds, so that claiming it is free,
# yet small enough that threads finish together.
TASK_WORK = 8192


class Declined(Exception):
    """A family will not run these ops as one kernel. The message says why."""
