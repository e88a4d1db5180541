"""The command line of a race, which prints a Markdown table with a row for each model."""

import argparse
import statistics

from opweld.compiler.report.roofline import fma_peak
from opweld.jit.target import host


def parse_spec(spec):
    """`minilm:8,512` is a model's name and the arguments of its inputs."""
    name, _, arguments = spec.partition(":")
    return name, [int(number) for number in arguments.split(",") if number]


def tabulate(race, models, description, heading, legend, others=()):
    """`race(spec, threads, turns)` gives a speed-up and the cells of a row. `others` are raced
    only if they are asked for."""
    known = [*models, *others]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=list(models), help=", ".join(known))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=8)
    args = parser.parse_args()
    for name, _ in map(parse_spec, args.models):
        if name not in known:
            parser.error(f"there is no model {name!r}; choose from {', '.join(known)}")
    peak = f"FMA peak {fma_peak(1) / 1e9:.0f} GFLOP/s a core"
    print(f"{host().cpu} ({host().isa}), {args.threads} threads, {peak}\n\n{heading}")
    ratios = []
    for spec in args.models:
        ratio, cells = race(spec, args.threads, args.turns)
        ratios.append(ratio)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}x{legend}")
