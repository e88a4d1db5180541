"""Run generated ONNX graphs at many sizes, and compare them with ONNX Runtime."""

import argparse
import os
import sys
import tempfile
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from tests.generated.cases import generate
from tests.generated.workers import run_seeds


def show(report):
    for failure in report.failures:
        print(failure, end="\n\n", flush=True)


def summary(report, seconds):
    n = report.counts
    return (
        f"{n['graphs']} graphs in {seconds:.0f} s, {len(report.failures)} failed. "
        f"Runs compared: {n['general']} of the general program and {n['specialised']} specialised "
        f"({n['by the reference']} with the NumPy reference). "
        f"Not compared: {n['refused']} refused, {n['invalid']} at invalid sizes, "
        f"{n['skipped']} skipped to save a compile. "
        f"{n['no general program']} compiles gave no general program, "
        f"and {n['oracle died']} graphs crashed ONNX Runtime."
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="how many graphs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--seed", type=int, help="list and run this graph alone")
    options = parser.parse_args()
    seeds, start = range(options.start, options.start + options.count), time.monotonic()
    if options.seed is not None:
        seeds, case = [options.seed], generate(options.seed)
        print(case.listing(), *(f"{p.kind} {p.shapes}" for p in case.points), "", sep="\n")
    with tempfile.TemporaryDirectory(prefix="opweld-generated-") as folder:
        os.environ["OPWELD_CACHE_DIR"] = folder
        report = run_seeds(seeds, options.jobs, show)
    for message, found in sorted(report.refusals.items(), key=lambda item: -len(item[1])):
        print(f"refused in {len(found)} graphs, such as seed {min(found)}, {message}")
    print(summary(report, time.monotonic() - start))
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
