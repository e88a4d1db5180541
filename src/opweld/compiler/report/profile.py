"""Where a program's time goes."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from xml.etree.ElementTree import Element

import numpy as np

from opweld.compiler.report.explanation import Explanation, counted
from opweld.compiler.report.roofline import Peaks, measure_peaks
from opweld.display.markup import Content, bar, fragment, table, tag
from opweld.errors import require
from opweld.runtime.executable import Step
from opweld.runtime.timeline import Timeline, recording, steady_sizes
from opweld.support.cached import cached_property
from opweld.support.files import writing
from opweld.tensor.dims import SymbolValues
from opweld.tensor.dtypes import Array
from opweld.tensor.evaluation import resolve
from opweld.tensor.size_text import SizeSpeller

FEWEST_RUNS, MOST_RUNS = 3, 200  # for a median: one that ignores an outlier, and a settled one
FIGURES = ("ms", "count", "wait", "GFLOP/s", "(peak)", "GB/s", "(peak)")
LONGEST_LAYERS = 40  # characters of names in a row, beyond which the other layers are counted


@dataclass(frozen=True)
class StepProfile:
    """One kernel, with all its turns in a loop. Times are medians over the runs."""

    ops: str
    kernel: str
    seconds: float
    waiting: float  # of those seconds, what the average thread spent waiting for the others
    operations: int
    nbytes: int  # of the tensors that it reads and writes
    layer: str = ""  # the model's name for the op that its partition is built around


@dataclass(frozen=True)
class Group:
    """Some kernels taken together."""

    steps: tuple[StepProfile, ...]

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(step.layer for step in self.steps if step.layer))

    @property
    def label(self) -> str:
        """The first few layers, and how many more there are."""
        layers, shown = self.layers, 1
        while shown < len(layers) and len(", ".join(layers[: shown + 1])) <= LONGEST_LAYERS:
            shown += 1
        more = f" and {len(layers) - shown} more" if shown < len(layers) else ""
        return ", ".join(layers[:shown]) + more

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
    sizes: SymbolValues = field(default_factory=dict)  # those that had one value all through a run
    size_names: Mapping[str, str] = field(default_factory=dict)  # the formula of each short name

    @cached_property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def groups(self) -> list[Group]:
        """Kernels that do the same work, together. The slowest come first."""
        return self._grouped(lambda step: (step.ops, step.kernel))

    def by_op(self) -> list[Group]:
        """The kernels of the same fused ops together, at any sizes. The slowest come first."""
        return self._grouped(lambda step: step.ops)

    def _grouped(self, key: Callable[[StepProfile], Hashable]) -> list[Group]:
        alike = defaultdict[Hashable, list[StepProfile]](list)
        for step in self.steps:
            alike[key(step)].append(step)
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

        def line(group: Group, work: str) -> str:
            return columns(f"{self.share(group):.0%}", *self._figures(group), work)

        lines = [*self.summary(), "", columns("share", *FIGURES, "by op")]
        lines += [line(group, group.steps[0].ops) for group in self.by_op()]
        lines += ["", columns("share", *FIGURES, "by layer")]
        for group in self.groups():
            work = f"{group.steps[0].ops}: {group.steps[0].kernel}"
            lines.append(line(group, f"{group.label}  {work}".lstrip()))
        return "\n".join([*lines, *self._footnotes()])

    def _footnotes(self) -> list[str]:
        return [f"size {name} = {formula}" for name, formula in self.size_names.items()]

    def __repr__(self) -> str:
        return f"<opweld profile: {self.summary()[0]}>"

    def _repr_html_(self) -> str:
        tables = tag("div", self.op_table(), self.table())
        return fragment("; ".join(self.summary()), tables, self._footnotes())

    def op_table(self) -> Element:
        return self._table("ops", self.by_op(), lambda group: group.steps[0].ops)

    def table(self) -> Element:
        def work(group: Group) -> Element:
            first = group.steps[0]
            layers = tag("span.ow-layers", group.label, title="\n".join(group.layers) or None)
            return tag("div", first.ops, layers, tag("div.ow-kernel", first.kernel))

        return self._table("ops, layers and kernel", self.groups(), work)

    def _table(
        self, heading: str, groups: Sequence[Group], work: Callable[[Group], Content]
    ) -> Element:
        longest = max(map(self.share, groups), default=0)
        rows = ([work(g), bar(self.share(g), longest), *self._figures(g)] for g in groups)
        return table([heading, "share", *FIGURES], rows)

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
                "args": {"kernel": step.kernel, "layer": step.layer},
            }
            for step, threads in zip(ran, self.times.tolist(), strict=True)
            for thread, (began, idle, ended) in enumerate(threads)
            for name, start, end in ((step.ops, began, idle), ("waiting", idle, ended))
            if end >= start  # false for NaN
        ]
        with writing(path) as file:
            file.write(json.dumps({"traceEvents": events}).encode())


def profile(
    run: Callable[[], object], steps: Sequence[Step], explanation: Explanation, seconds: float
) -> Profile:
    """`steps` are all that `run` may run, however often, in the order of the `explanation`."""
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
    sizes = steady_sizes(recorded)
    speller = SizeSpeller(explanation.input_shapes, sizes)
    entries = [entry for entry in explanation.entries for _ in entry.kernels]
    rows = zip(entries, steps, np.median(durations, axis=0).T.tolist(), work, strict=True)
    found = tuple(
        StepProfile(entry.title, speller.text(step.description), took, waited, n, size, entry.name)
        for entry, step, (took, waited), (n, size) in rows
    )
    times = _end_to_end(timelines)
    peaks = measure_peaks(times.shape[1])
    return Profile(found, peaks, times, tuple(order), sizes, speller.definitions)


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
