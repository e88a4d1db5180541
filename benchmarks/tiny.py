"""The cost of a call, on a graph of one small op: `python -m benchmarks.tiny`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.engines import runners, take_turns

MODEL = """<ir_version: 10, opset_import: ["" : 20]>
tiny (float[1, 8] x) => (float[1, 8] y) { y = Relu (x) }"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(MODEL), path := Path(folder) / "tiny.onnx")
        with runners(path, {"x": np.ones((1, 8), np.float32)}, 2) as start:
            take_turns(sides := [start("opweld"), start("onnxruntime")], 5)
    print("opweld {:.1f} us, ONNX Runtime {:.1f} us".format(*(s.latency * 1e6 for s in sides)))


if __name__ == "__main__":
    main()
