"""Where a program's time goes."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opweld.errors import InvalidError
from opweld.runtime.peaks import Peaks, measure_peaks
from opweld.runtime.timeline import Timeline, recording
from opweld.tensor.dims import resolve
from opweld.tensor.dtypes import Array

FEWEST_RUNS, MOST_RUNS = 3, 200


@dataclass(frozen=True)
class Step:
    """One kernel. Times are medians over the runs."""

    ops: str
    kernel: str
    seconds: float
    waiting: float  # of those seconds, what the average thread spent waiting for the others
    operations: int
    nbytes: int  # of the tensors that it reads and writes


@dataclass(frozen=True)
class Profile:
    steps: tuple[Step, ...]
    peaks: Peaks
    times: Array  # of one run, as in `Timeline`

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __str__(self) -> str:
        """Kernels that do the same work share a line. The slowest come first."""
        groups = defaultdict[tuple[str, str], list[Step]](list)
        for step in self.steps:
            groups[step.ops, step.kernel].append(step)
        total, waiting = self.seconds * 1e3, sum(step.waiting for step in self.steps) * 1e3
        flops, bandwidth = self.peaks.flops / 1e9, self.peaks.bandwidth / 1e9
        lines = [
            f"{total:.3f} ms in {len(self.steps)} kernels, of which {waiting:.3f} ms waiting",
            f"peaks: {flops:.0f} GFLOP/s in f32, {bandwidth:.0f} GB/s from memory",
            "      ms share count  wait  GFLOP/s (peak)    GB/s (peak)",
        ]
        ranked = sorted(groups.values(), key=lambda steps: -sum(step.seconds for step in steps))
        return "\n".join(lines + [self._line(steps) for steps in ranked])

    def _line(self, steps: Sequence[Step]) -> str:
        seconds = sum(step.seconds for step in steps) or 1e-12
        flops, traffic = (
            sum(getattr(step, name) for step in steps) / seconds
            for name in ("operations", "nbytes")
        )
        waiting = sum(step.waiting for step in steps) / seconds
        rate = f"{flops / 1e9:8.0f} {flops / self.peaks.flops:6.0%}" if flops else " " * 15
        share = f"{seconds * 1e3:8.3f} {seconds / (self.seconds or 1):5.0%} {len(steps):5}"
        memory = f"{traffic / 1e9:7.0f} {traffic / self.peaks.bandwidth:6.0%}"
        return f"{share} {waiting:5.0%} {rate} {memory}  {steps[0].ops}: {steps[0].kernel}"

    def save_trace(self, path: str | Path) -> None:
        """Write one run in Chrome's trace format, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": name,
                "ph": "X",
                "pid": 0,
                "tid": thread,
                "ts": start * 1e6,
                "dur": (end - start) * 1e6,
                "args": {"kernel": step.kernel},
            }
            for step, threads in zip(self.steps, self.times.tolist(), strict=True)
            for thread, (began, idle, ended) in enumerate(threads)
            for name, start, end in ((step.ops, began, idle), ("waiting", idle, ended))
            if end >= start  # false for NaN
        ]
        try:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        except OSError as error:
            raise InvalidError(f"cannot write {path}: {error.strerror}") from None


def profile(run: Callable[[], object], titles: Sequence[str], seconds: float) -> Profile:
    """`titles` names the ops of each kernel that `run` runs."""
    deadline = time.perf_counter() + seconds
    with recording() as runs:
        while len(runs) < FEWEST_RUNS or (time.perf_counter() < deadline and len(runs) < MOST_RUNS):
            run()
    lengths, waits = np.median([_durations(timeline) for timeline in runs], axis=0)
    size = runs[0].sizes.__getitem__
    steps = (
        Step(
            title,
            k.describe(),
            float(length),
            float(wait),
            resolve(k.operations, size),
            sum(resolve(b.nbytes, size) for b in k.buffers),
        )
        for title, k, length, wait in zip(titles, runs[0].kernels, lengths, waits, strict=True)
    )
    return Profile(tuple(steps), measure_peaks(runs[0].times.shape[1]), runs[-1].times)


def _durations(timeline: Timeline) -> tuple[Array, Array]:
    """How long each step lasted, and how much of that the average thread did not work."""
    began, idle, _ = timeline.times.transpose(2, 0, 1)
    ends = np.maximum.accumulate(np.nan_to_num(np.fmax.reduce(idle, axis=1)))
    lengths = np.diff(ends, prepend=0)
    return lengths, np.maximum(lengths - np.nan_to_num(idle - began).mean(axis=1), 0)
