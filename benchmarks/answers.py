"""Whether models give ONNX Runtime's answers on a system where that may not run itself.

    python -m benchmarks.answers record minilm     where ONNX Runtime runs
    python -m benchmarks.answers check minilm      there, or under an emulator

The answers lie beside the models, so both commands need the same OPWELD_MODELS.
"""

import argparse
import platform

import numpy as np

import opweld
from benchmarks.models import MODELS

TOLERANCE = 1e-4  # of an output's largest value


def record(model):
    import onnxruntime

    session = onnxruntime.InferenceSession(model.path())
    names = [output.name for output in session.get_outputs()]
    answers = dict(zip(names, session.run(names, model.inputs()), strict=True))
    np.savez(model.path().with_name("answers.npz"), **answers)


def check(model):
    got = opweld.compile(model.path()).run(model.inputs())
    with np.load(model.path().with_name("answers.npz")) as answers:
        error = max(np.abs(got[key] - x).max() / np.abs(x).max() for key, x in answers.items())
    print(f"{model.name} on {platform.system()} {platform.machine()}: error {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"that is over {TOLERANCE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("models", nargs="+", choices=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        (record if arguments.action == "record" else check)(MODELS[name])
