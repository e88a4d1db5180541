"""Run packages unedited on both engines, and compare: `python -m benchmarks.packages [NAME...]`.

Each job is a script in `jobs/` that prints its answers. It is timed from the start of its process
to the end. The packages get an environment of their own, beside the models.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.models import FOLDER

ROOT, TURNS, TOLERANCE = Path(__file__).parents[1], 3, 1e-3
JOBS = {
    "rapidocr": "read_text",
    "magika": "file_types",
    "fastembed": "embed",
    "silero-vad": "find_speech",
    "piper": "speak",
    "sentence-transformers": "sentences",
}
PACKAGES = """fastembed magika==1.0.3 onnxruntime optimum-onnx piper-tts rapidocr==3.10.0
    sentence-transformers silero-vad==6.2.3 torch==2.13.0"""


def interpreter():
    folder = FOLDER / "packages"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *PACKAGES.split(), "--editable", ROOT], check=True)
        (folder / "ready").touch()
    compileall.compile_dir(ROOT / "src", quiet=1)  # as pip does, unless editable
    return python


def run(command, cache):
    environment = os.environ | {"OPWELD_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return time.perf_counter() - start, json.loads(done.stdout.splitlines()[-1])


def difference(a, b):
    """The largest between any two numbers. All else must be equal."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return max(map(difference, a, b), default=0.0)
    if isinstance(a, float) and isinstance(b, float):
        return abs(a - b)
    return 0.0 if a == b else float("inf")


def race(name, python):
    script = ROOT / "benchmarks" / "jobs" / f"{JOBS[name]}.py"
    sides = [python, script], [python, "-m", "opweld.onnxruntime", script]
    with tempfile.TemporaryDirectory() as cache:
        (_, expected), (cold, answers) = (run(side, cache) for side in sides)  # and downloads
        times = [[run(side, cache)[0] for side in sides] for _ in range(TURNS)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    error = difference(answers, expected)
    cells = [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{cold:.1f}"]
    print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)
    return error <= TOLERANCE


if __name__ == "__main__":
    python = interpreter()
    print("| Package | ONNX Runtime, s | opweld | Speed-up | With an empty cache | Difference |")
    print("|---|--:|--:|--:|--:|--:|")
    agreed = [race(name, python) for name in sys.argv[1:] or JOBS]
    sys.exit(0 if all(agreed) else "some answers differ")
