import pickle
import subprocess
import sys

import numpy as np
import pytest

import opweld
from tests.helpers import assert_close, build, normal

ONES = np.ones(4, np.float32)
RUNNER = """
import pickle, sys
from opweld.compiler.compiled_program import CompiledProgram
from opweld.runtime.executor import Executor

interface, executable, feed = pickle.load(sys.stdin.buffer)
results = CompiledProgram(interface, Executor(executable), notes=None).run(feed)
pickle.dump((results, list(sys.modules)), sys.stdout.buffer)
"""


def test_an_executable_runs_in_a_process_that_has_no_compiler():
    weights, feed = normal(16, 24), {"x0": normal(16, 5).T}
    graph, _ = build(lambda x: opweld.ops.GELU()(x @ weights), feed["x0"], shapes=[("n", 16)])
    program = opweld.compile(graph, threads=2)
    data = pickle.dumps((program.interface, program.executor.executable, feed))
    answer = subprocess.check_output([sys.executable, "-c", RUNNER], input=data)
    results, modules = pickle.loads(answer)
    assert_close(results["y0"], graph.reference(feed)["y0"])
    parts = ("kernels", "lowering", "passes", "ops", "frontends")
    assert not {"onnx", "llvmlite", *(f"opweld.{part}" for part in parts)} & set(modules)


def test_outputs_may_interleave_but_not_overlap():
    graph, feed = build(lambda x: (x + 1, x + 2), ONES)
    program, memory = opweld.compile(graph), np.zeros(8, np.float32)
    program.run(feed, out={"y0": memory[0::2], "y1": memory[1::2]})
    assert memory.tolist() == [2, 3] * 4
    for second in (memory[:4], memory[3:7], memory[::2]):
        with pytest.raises(opweld.OpweldError, match=r"out\['y0'\] and out\['y1'\] overlap"):
            program.run(feed, out={"y0": memory[:4], "y1": second})
    assert memory.tolist() == [2, 3] * 4


def test_an_integer_that_a_double_would_round_is_refused():
    graph, _ = build(lambda x: x + 1, np.zeros(1))
    program = opweld.compile(graph)
    assert program.run({"x0": np.array([2**52])})["y0"] == 2**52 + 1
    with pytest.raises(opweld.OpweldError, match="do not fit f64"):
        program.run({"x0": np.array([2**53 + 1])})


def test_progress_must_be_a_function():
    with pytest.raises(opweld.OpweldError, match="progress is 3"):
        opweld.compile(build(lambda x: x + 1, ONES)[0], progress=3)
