"""How near the speech models come to ONNX Runtime and to f64: `python -m benchmarks.speech`.

Kokoro takes the phase of a spectrum, which jumps by 2 pi where a bin crosses the negative axis. So
rounding alone parts any two engines. It is also checked in two halves: its pitch, and its waveform
when both engines are given the same spectrum.
"""

from unittest import mock

import numpy as np
import onnx
import onnxruntime

import opweld
from benchmarks.applications import APPLICATIONS
from benchmarks.engines import relative_error
from opweld.compiler.block_program import BlockProgram
from opweld.frontends.onnx.model import Model
from opweld.tensor.dtypes import convert, f32

LENGTHS = {"piper": (7, 40, 120, 300), "kokoro": (12, 40, 80)}


def in_f64(path):
    """The NumPy reference, which computes in f64, without its rounding to f32 after each op."""
    program = BlockProgram(Model(path).graph({}, {}))

    def unrounded(array, dtype):
        return np.asarray(array, np.float64) if dtype is f32 else convert(array, dtype)

    @mock.patch("opweld.ir.interpreter.convert", unrounded)
    @mock.patch("opweld.ir.signature.as_array", lambda key, array, dtype: array)
    def run(feed):
        return list(program.run(feed).values())

    return run


def engines(model):
    program = opweld.compile(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feed: list(program.run(feed).values()), lambda feed: session.run(None, feed)


def whole(name):
    path = APPLICATIONS[name].path()
    runs = *engines(onnx.load(path)), in_f64(path)
    for length in LENGTHS[name]:
        ours, theirs, exact = (run(APPLICATIONS[name].inputs(length))[0] for run in runs)
        pairs = (ours, theirs), (ours, exact), (theirs, exact)
        print(f"| {name} | {length} |", *(f"{relative_error(*pair):.0e} |" for pair in pairs))


def kokoro_in_halves():
    model = onnx.load(APPLICATIONS["kokoro"].path())
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum, pitch = stft.output[0], "/encoder/F0_proj/Conv_output_0"
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (pitch, spectrum))
    first = engines(model)
    model.graph.node.remove(stft)
    kind = onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, [1, "n", 11, 2])
    model.graph.input.append(kind)
    second = engines(model)
    for length in LENGTHS["kokoro"]:
        feed = APPLICATIONS["kokoro"].inputs(length)
        ours, theirs = (run(feed) for run in first)
        print(f"| kokoro's pitch | {length} | {relative_error(ours[1], theirs[1]):.0e} | | |")
        waves = (run(feed | {spectrum: theirs[2]})[0] for run in second)
        print(f"| kokoro from one spectrum | {length} | {relative_error(*waves):.0e} | | |")


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    print("| Model | Tokens | opweld to ONNX Runtime | opweld to f64 | ONNX Runtime to f64 |")
    print("|---|--:|--:|--:|--:|")
    whole("piper")
    whole("kokoro")
    kokoro_in_halves()
