"""What a shape costs when it is new: `python -m benchmarks.new_shapes`.

Each model runs at many shapes that it has not met, and at once again at each. Both runs follow one
at a shape of about the same size, so the difference is what the first had to prepare.
"""

import logging
import statistics
import time

import numpy as np
import psutil

import opweld
from benchmarks.applications import APPLICATIONS

rng = np.random.default_rng(0)
SHAPES = {  # the arguments of each model's inputs
    "unet": rng.permutation([(1, h, w) for h in range(150, 170) for w in range(230, 240)]),
    "ocr-det": rng.permutation([(1, 32 * h, 32 * w) for h in range(6, 18) for w in range(6, 18)]),
    "smollm2": [(past,) for past in range(64, 264)],
}


class Warnings(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.levelno >= logging.WARNING


def timed(program, feed):
    start = time.perf_counter()
    program.run(feed)
    return time.perf_counter() - start


def measure(name):
    model, process = APPLICATIONS[name], psutil.Process()
    logging.getLogger("opweld").addHandler(compiles := Warnings())
    program, runs, memory = opweld.compile(model.path(), threads=2), [], []
    for arguments in SHAPES[name]:
        feed = model.inputs(*map(int, arguments))
        runs.append((timed(program, feed), timed(program, feed)))
        memory.append(process.memory_info().rss / 1e6)
    repeat = statistics.median(again for _, again in runs)
    extra = statistics.median(new - again for new, again in runs)
    cells = [name, len(runs), compiles.count, f"{repeat * 1e3:.1f}"]
    cells.append(f"{extra * 1e3:.2f} ms ({extra / repeat:.1%})")
    cells.append(f"{memory[len(memory) // 4]:.0f}, {memory[-1]:.0f}")
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    print("| Model | Shapes | Compiles | A repeat, ms | A new shape adds | MB early, at last |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in SHAPES:
        measure(name)
