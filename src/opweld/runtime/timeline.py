"""Record when each thread works and waits in each step of a run."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opweld.runtime.executable import Step
from opweld.tensor.dims import Atom
from opweld.tensor.dtypes import Array


@dataclass(frozen=True)
class Timeline:
    steps: Sequence[Step]
    sizes: dict[Atom, int]
    # [step, thread]: seconds into the run at which the thread began, ran out of tasks, and saw
    # the step end. NaN where it took no part.
    times: Array


def steady_sizes(timelines: Iterable[Timeline]) -> dict[Atom, int]:
    """The sizes that had one value throughout. A loop may change others from turn to turn."""
    values = defaultdict[Atom, set[int]](set)
    for timeline in timelines:
        for symbol, value in timeline.sizes.items():
            values[symbol].add(value)
    return {symbol: min(seen) for symbol, seen in values.items() if len(seen) == 1}


recorder: ContextVar[list[Timeline] | None] = ContextVar("recorder", default=None)


@contextmanager
def recording() -> Iterator[list[Timeline]]:
    """Collect a timeline of each run that this thread starts in the block."""
    timelines: list[Timeline] = []
    token = recorder.set(timelines)
    try:
        yield timelines
    finally:
        recorder.reset(token)
