"""What all planners share: how to decline, and how large a task should be."""

# Elements in a task of a memory-bound kernel: a few microseconds, so that claiming it is free,
# yet small enough that threads finish together.
TASK_WORK = 8192


class Declined(Exception):
    """A planner will not run these ops together. The message says why."""
