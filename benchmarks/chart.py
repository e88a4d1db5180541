"""Draw the manual's table of ONNX models as docs/speed.svg: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"opweld": "#0b6bcb", "ONNX Runtime": "#9aa5b1", "OpenVINO": "#52606d"}


def table_of_models():
    """Each model's name, the milliseconds of each engine, and the speed-up as written."""
    _, section = (DOCS / "performance.md").read_text().split("## ONNX models")
    table = re.search(r"^\|--.*\n((?:\|.*\n)+)", section, re.M)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()]
    times = np.array([row[2:5] for row in rows], float)
    return [row[0] for row in rows], times, [row[5] for row in rows]


def main():
    names, times, labels = table_of_models()
    speeds, rows = times[:, 1:].min(1, keepdims=True) / times, np.arange(len(names))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "opweld", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(7.5, 6.2), layout="constrained")
    for at, (engine, colour) in enumerate(COLOURS.items()):
        bars = axes.barh(rows + 0.27 * (at - 1), speeds[:, at], 0.25, color=colour, label=engine)
        if at == 0:
            axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(yticks=rows, yticklabels=names, xlabel="Speed over the faster peer, 2 threads")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
