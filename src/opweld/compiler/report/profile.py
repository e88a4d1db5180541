"""Where a program's time goes."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from xml.etree.ElementTree import Element

import numpy as np

from opweld.compiler.report.explanation import counted
from opweld.compiler.report.roofline import Peaks, measure_peaks
from opweld.display.markup import Content, bar, fragment, table, tag
from opweld.errors import require
from opweld.runtime.executable import Step
from opweld.runtime.timeline import Timeline, recording
from opweld.support.cached import cached_property
from opweld.support.files import writing
from opweld.tensor.dims import resolve
from opweld.tensor.dtypes import Array

FEWEST_RUNS, MOST_RUNS = 3, 200  # for a median: one that ignores an outlier, and a settled one
FIGURES = ("ms", "count", "wait", "GFLOP/s", "(peak)", "GB/s", "(peak)")


@dataclass(frozen=True)
class StepProfile:
    """One kernel, with all its turns in a loop. Times are medians over the runs."""

    ops: str
    kernel: str
    seconds: float
    waiting: float  # of those seconds, what the average thread spent waiting for the others
    operations: int
    nbytes: int  # of the tensors that it reads and writes


@dataclass(frozen=True)
class Group:
    """Some kernels taken together."""

    steps: tuple[StepProfile, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def waiting(self) -> float:
        """As a share of their time."""
        return self._per_second(sum(step.waiting for step in self.steps))

    @property
    def flops(self) -> float:
        return self._per_second(sum(step.operations for step in self.steps))

    @property
    def bandwidth(self) -> float:
        return self._per_second(sum(step.nbytes for step in self.steps))

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    steps: tuple[StepProfile, ...]
    peaks: Peaks
    times: Array  # of one run, as in `Timeline`
    order: tuple[int, ...]  # the step of each of its rows, since a loop repeats some

    @cached_property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def groups(self) -> list[Group]:
        """Kernels that do the same work, together. The slowest come first."""
        alike = defaultdict[tuple[str, str], list[StepProfile]](list)
        for step in self.steps:
            alike[step.ops, step.kernel].append(step)
        return sorted((Group(tuple(steps)) for steps in alike.values()), key=lambda g: -g.seconds)

    def share(self, group: Group) -> float:
        return group.seconds / (self.seconds or 1)

    def summary(self) -> list[str]:
        total, waiting = self.seconds * 1e3, sum(step.waiting for step in self.steps) * 1e3
        flops, bandwidth = self.peaks.flops / 1e9, self.peaks.bandwidth / 1e9
        kernels = counted(len(self.steps), "kernel")
        return [
            f"{total:.3f} ms in {kernels}, of which {waiting:.3f} ms waiting",
            f"peaks: {flops:.0f} GFLOP/s in f32, {bandwidth:.0f} GB/s from memory",
        ]

    def __str__(self) -> str:
        columns = "{:>6} {:>8} {:>5} {:>5} {:>8} {:>6} {:>7} {:>6}  {}".format
        lines = [*self.summary(), columns("share", *FIGURES, "").rstrip()]
        for group in self.groups():
            work = f"{group.steps[0].ops}: {group.steps[0].kernel}"
            lines.append(columns(f"{self.share(group):.0%}", *self._figures(group), work))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<opweld profile: {self.summary()[0]}>"

    def _repr_html_(self) -> str:
        return fragment("; ".join(self.summary()), self.table())

    def table(self) -> Element:
        groups, rows = self.groups(), list[list[Content]]()
        for group in groups:
            work = tag("div", group.steps[0].ops, tag("div.ow-kernel", group.steps[0].kernel))
            share = bar(self.share(group), longest=self.share(groups[0]))
            rows.append([work, share, *self._figures(group)])
        return table(["ops and kernel", "share", *FIGURES], rows)

    def _figures(self, group: Group) -> list[str]:
        """The columns of `FIGURES`."""
        times = [f"{group.seconds * 1e3:.3f}", str(len(group.steps)), f"{group.waiting:.0%}"]
        flops = _against(group.flops, self.peaks.flops)
        return [*times, *flops, *_against(group.bandwidth, self.peaks.bandwidth)]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write one run in Chrome's trace format, which Perfetto and chrome://tracing open."""
        ran = [self.steps[number] for number in self.order]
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
            for step, threads in zip(ran, self.times.tolist(), strict=True)
            for thread, (began, idle, ended) in enumerate(threads)
            for name, start, end in ((step.ops, began, idle), ("waiting", idle, ended))
            if end >= start  # false for NaN
        ]
        with writing(path) as file:
            file.write(json.dumps({"traceEvents": events}).encode())


def profile(
    run: Callable[[], object], steps: Sequence[Step], titles: Sequence[str], seconds: float
) -> Profile:
    """`steps` are all that `run` may run, however often, and `titles` names the ops of each."""
    require(isinstance(seconds, Real), f"seconds is {seconds!r}; it must be a number")
    deadline, numbers = time.perf_counter() + seconds, {id(s): n for n, s in enumerate(steps)}
    durations, timelines = list[Array](), list[Timeline]()
    while len(durations) < (MOST_RUNS if time.perf_counter() < deadline else FEWEST_RUNS):
        with recording() as recorded:
            run()
        timelines = [line for line in recorded if line.steps and id(line.steps[0]) in numbers]
        durations.append(np.zeros((2, len(steps))))
        for line in timelines:
            durations[-1][:, [numbers[id(step)] for step in line.steps]] += _durations(line)
    order, work = list[int](), [[0, 0] for _ in steps]
    for line in timelines:
        for step in line.steps:
            order.append(number := numbers[id(step)])
            work[number][0] += resolve(step.operations, line.sizes.__getitem__)
            work[number][1] += sum(resolve(n, line.sizes.__getitem__) for _, n in step.buffers)
    rows = zip(titles, steps, np.median(durations, axis=0).T.tolist(), work, strict=True)
    found = (StepProfile(title, s.description, *times, *counts) for title, s, times, counts in rows)
    times = _end_to_end(timelines)
    return Profile(tuple(found), measure_peaks(times.shape[1]), times, tuple(order))


def _end_to_end(timelines: Sequence[Timeline]) -> Array:
    """The times of a run's segments as one array, each after the one before."""
    threads = max((line.times.shape[1] for line in timelines), default=1)
    parts, start = [np.empty((0, threads, 3))], 0.0
    for line in timelines:
        idle = (0, 0), (0, threads - line.times.shape[1]), (0, 0)
        parts.append(np.pad(line.times + start, idle, constant_values=np.nan))
        start += np.nan_to_num(line.times).max()
    return np.concatenate(parts)


def _against(rate: float, peak: float) -> list[str]:
    return [f"{rate / 1e9:.0f}", f"{rate / peak:.0%}"] if rate else ["", ""]


def _durations(timeline: Timeline) -> tuple[Array, Array]:
    """How long each step lasted, and how much of that the average thread did not work."""
    began, idle, _ = timeline.times.transpose(2, 0, 1)
    ends = np.maximum.accumulate(np.nan_to_num(np.fmax.reduce(idle, axis=1)))
    lengths = np.diff(ends, prepend=0)
    return lengths, np.maximum(lengths - np.nan_to_num(idle - began).mean(axis=1), 0)
