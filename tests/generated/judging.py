"""Compile a case under each guessed size, run it at each of its points, and judge the answers."""

import logging
import re
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from opweld.compiler.block_program import BlockProgram
from opweld.compiler.options import Options
from opweld.compiler.request import CompileRequest
from opweld.control.blocks import Block
from opweld.errors import InvalidError, UnsupportedError
from opweld.frontends.onnx.model import Model
from opweld.frontends.onnx_source import OnnxSource
from opweld.ir.interpreter import run_reference
from opweld.jit.target import TARGETS, host
from opweld.tensor import estimates
from tests.generated.builder import Grade
from tests.helpers import fenced

logging.getLogger("opweld").addHandler(logging.NullHandler())  # second programs are expected

GUESSES = (1, 64, 4096)
TOLERANCE = 1e-4
# ONNX Runtime's long sums drift. This near to it, the f64 reference decides, within `TOLERANCE`.
PEER_DRIFT = 1e-3
# An output can be small because its terms cancel, and then its own scale understates the error.
LEAST_SCALE = {Grade.ROUNDED: 0.1, Grade.LARGE: 4.0}
REFUSALS = (InvalidError, UnsupportedError)


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    refusals: dict[str, list[int]] = field(default_factory=dict)  # the seeds of each message
    failures: list[str] = field(default_factory=list)

    def include(self, other):
        self.counts.update(other.counts)
        self.failures += other.failures
        for message, seeds in other.refusals.items():
            self.refusals.setdefault(message, []).extend(seeds)


def describe_failure(case, place, problem):
    heading = f"FAILED seed {case.seed}, threads {case.threads}, isa {case.isa or 'host'}, {place}"
    return f"{heading}\n" + re.sub("(?m)^", "    ", f"{problem}\n{case.listing()}")


@contextmanager
def guessing(size):
    """Plan for another size, with no remembered results."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("opweld.passes", "opweld.kernels", "opweld.tensor")):
            for member in vars(module).values():
                if hasattr(member, "cache_clear") and member.__module__ == name:
                    member.cache_clear()
    with mock.patch.object(estimates, "TYPICAL_SIZE", size):
        yield


def difference(value, got, expected, tolerance=TOLERANCE):
    """What is wrong with an output, if anything."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{value.name} is {got.dtype}{got.shape}, not {expected.dtype}{expected.shape}"
    if value.grade == Grade.EXACT:
        wrong = got != expected
    else:
        scale = np.abs(expected).max(initial=LEAST_SCALE[value.grade], where=np.isfinite(expected))
        with np.errstate(invalid="ignore"):
            wrong = ~(np.abs(got - expected) <= tolerance * scale) & (got != expected)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    first = f"the first, at {at}, is {got[at]} for {expected[at]}"
    return f"{value.name} of shape {got.shape} has {wrong.sum()} wrong values; {first}"


def _accepts(program, shapes):
    """A block finds out only as it runs."""
    return isinstance(program, BlockProgram) or program.accepts(shapes)


class Trial:
    """One case. `announce` is told what is about to happen, in case the process dies of it."""

    def __init__(self, case, announce):
        self.case, self.announce, self.report = case, announce, Report(Counter(graphs=1))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.peer = None
        with suppress(Fail):  # its shape inference miscounts some ceil-mode windows
            self.peer = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        self.feeds = {point: case.feed(point) for point in case.points}
        self.answers = {point: self._ask_peer(point) for point in self.feeds}
        self.place = ""

    def run(self):
        for turn, guess in enumerate(GUESSES):
            with guessing(guess):
                try:
                    problem = self._run_all(guess, turn == self.case.seed % len(GUESSES))
                except Exception:
                    problem = traceback.format_exc(limit=-2).strip()
            if problem:
                self.report.failures.append(describe_failure(self.case, self.place, problem))
                break
        return self.report

    def _enter(self, place):
        self.place = place
        self.announce(place)

    def _ask_peer(self, point):
        if point.kind == "invalid" or self.peer is None:
            return None
        self._enter(f"in ONNX Runtime, {point.kind} shapes {point.shapes}")
        try:
            return self.peer.run(None, self.feeds[point])
        except Exception:  # its errors share no other base
            return None

    def _reference(self, point):
        """What opweld's NumPy backend gives for the model imported at these shapes."""
        feed = self.feeds[point]
        try:
            graph = Model(self.case.model).graph({k: array.shape for k, array in feed.items()}, {})
            run = (
                BlockProgram(graph).run
                if isinstance(graph, Block)
                else partial(run_reference, graph)
            )
            return list(run({key: feed[key] for key in graph.inputs}).values())
        except REFUSALS:
            return None

    def _run_all(self, guess, may_specialise):
        """The first problem. Compiles take most of the time, so few points get one to itself."""
        case, counts = self.case, self.report.counts
        self._enter(f"guess {guess}, compiling")
        target = TARGETS[case.isa].hosted() if case.isa else host()
        request = CompileRequest.of(OnnxSource(case.model), {}, Options(case.threads))
        try:
            program = request.compile(target=target)
        except REFUSALS as error:
            return self._refused("compiling", error, len(case.points))
        general = program.general
        counts["no general program"] += general is None
        special = [p for p in case.points if not (general and _accepts(general, p.shapes))]
        valid = [point for point in special if point.kind != "invalid"]
        skipped = set(valid if may_specialise else special)
        if valid and may_specialise:
            skipped.remove(valid[case.seed % len(valid)])
        for point in case.points:
            if point in skipped:
                counts["skipped"] += point in valid
                continue
            self._enter(f"guess {guess}, {point.kind} shapes {point.shapes}")
            route = "specialised" if point in special else "general"
            if problem := self._judge(program, point, route):
                return problem
        return None

    def _judge(self, program, point, route):
        counts, expected = self.report.counts, self.answers[point]
        try:
            got = self._fenced_run(program, point)
        except REFUSALS as error:
            if expected is not None:
                return self._refused(point.kind, error)
            counts["invalid"] += 1
            return None
        problem = expected and self._compare(got, expected)
        # ONNX Runtime leaves results unwritten, or misshapen, when a tensor is empty.
        doubtful = problem and (
            point.kind == "degenerate" or not self._compare(got, expected, PEER_DRIFT)
        )
        if point.kind != "invalid" and (not expected or doubtful):
            if reference := self._reference(point):
                expected, problem = reference, self._compare(got, reference)
                counts["by the reference"] += 1
        counts[route if expected else "invalid"] += 1
        return problem

    def _fenced_run(self, program, point):
        """Inputs and outputs end at unreadable pages, and outputs start with wrong values."""
        feed = {name: fenced(array) for name, array in self.feeds[point].items()}
        if expected := self.answers[point]:
            pairs = zip(self.case.outputs, expected, strict=True)
            out = {value.name: fenced(np.full_like(array, 77)) for value, array in pairs}
            with suppress(InvalidError):  # if an output has another shape, the next run shows it
                return list(program.run(feed, out).values())
        return list(program.run(feed).values())

    def _compare(self, got, expected, tolerance=TOLERANCE):
        triples = zip(self.case.outputs, got, expected, strict=True)
        return next(filter(None, (difference(*triple, tolerance) for triple in triples)), None)

    def _refused(self, when, error, runs=1):
        reason = re.sub(r"\[.*?\]|\(.*?\)|-?\b[a-z]?\d[\d_]*", "#", str(error).split(": ")[-1])
        self.report.counts["refused"] += runs
        self.report.refusals[f"{when}: {reason}"] = [self.case.seed]
