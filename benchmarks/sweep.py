"""Race single ops against ONNX Runtime, on one thread: `python -m benchmarks.sweep [PATTERN]`.

With one thread neither engine spins, so both run in this process, in turns.
"""

import argparse
import os
import re
import statistics
from functools import partial

import numpy as np
import onnxruntime

import opweld
from benchmarks.engines import times_of
from benchmarks.sweep_cases import CASES

TURN_SECONDS = 0.01
SLOW, CLIFF = 1.5, 2.5  # times ONNX Runtime's time


def race(case, free, turns):
    """The two median times. The answers must agree."""
    model, feed = case.model(free), case.feed()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    program = opweld.compile(model, threads=1)
    calls = partial(program.run, feed), partial(session.run, None, feed)
    for ours, theirs in zip(calls[0]().values(), calls[1](), strict=True):
        ours, theirs = np.float64(ours), np.float64(theirs)
        np.testing.assert_allclose(ours, theirs, 0, 1e-3 * np.abs(theirs).max(), err_msg=case.name)
    times = [], []
    for _ in range(turns):
        for call, own in zip(calls, times, strict=True):
            own += times_of(call, TURN_SECONDS)
    return map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the names of the cases to run")
    parser.add_argument("--turns", type=int, default=4)
    args = parser.parse_args()
    os.environ["OPWELD_CACHE_SIZE"] = "0"  # a thread would write the cache while the race runs
    print("| Case | Sizes | opweld, us | ONNX Runtime | Time over theirs |\n|---|---|--:|--:|--:|")
    ratios = []
    for case in (case for case in CASES if re.search(args.pattern, case.name)):
        for free in (False, True)[: 1 + case.has_free_sizes]:
            ours, theirs = race(case, free, args.turns)
            ratios.append(ours / theirs)
            cells = f"{ours * 1e6:.0f} | {theirs * 1e6:.0f} | {ratios[-1]:.2f}"
            print(f"| {case.name} | {'free' if free else 'fixed'} | {cells} |", flush=True)
    slow, cliffs = (sum(ratio > limit for ratio in ratios) for limit in (SLOW, CLIFF))
    print(
        f"\nOf {len(ratios)} cases, {slow} take over {SLOW}x ONNX Runtime's time and {cliffs} over "
        f"{CLIFF}x. The geometric mean is {statistics.geometric_mean(ratios):.2f}x its time."
    )


if __name__ == "__main__":
    main()
