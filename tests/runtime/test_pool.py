import ctypes
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.runtime.pool import pool
from tests.helpers import build, compile_for, normal

SETUP = """
import os, threading, time
import numpy as np, opweld
graph = opweld.Graph()
graph.output("y", graph.input("x", ("n", 256)) @ np.ones((256, 256), np.float32))
program, x = opweld.compile(graph, threads=3), np.ones((300, 256), np.float32)
def works():
    return bool((program.run({"x": x})["y"] == 256).all())
"""


def script(text):
    command = [sys.executable, "-W", "ignore", "-c", SETUP + textwrap.dedent(text)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def network(threads=2):
    first, second = normal(64, 200), normal(200, 64)
    graph, _ = build(
        lambda x: ops.Tanh()(x @ first) @ second + x, normal(1, 64), shapes=[("n", 64)]
    )
    return compile_for(graph, threads=threads)


def test_many_threads_run_one_program_at_different_shapes():
    program, feeds = network(), [{"x0": normal(n, 64)} for n in (1, 50, 333, 7, 900)]
    expected = [program.run(feed)["y0"] for feed in feeds]

    def agrees(turn):
        return np.array_equal(program.run(feeds[turn % 5])["y0"], expected[turn % 5])

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(agrees, range(400)))


def test_more_threads_than_cores_and_workers_that_sleep():
    feed = {"x0": normal(2000, 64)}
    expected, program = network(1).run(feed)["y0"], network(9)
    for pause in (0, 0, 0.001, 0.02, 0):
        time.sleep(pause)
        np.testing.assert_array_equal(program.run(feed)["y0"], expected)


def test_a_run_is_one_foreign_call_that_releases_the_gil(monkeypatch):
    program, calls, real = network(), [], pool().run
    monkeypatch.setattr(pool(), "run", lambda *args: calls.append(real(*args)))
    program.run({"x0": normal(100, 64)})
    assert len(calls) == 1
    assert not real._flags_ & ctypes._FUNCFLAG_PYTHONAPI


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads /proc")
def test_idle_workers_go_to_sleep():
    states = script("""
        assert works()
        def awake():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return [t for t in others if ") S " not in open(f"/proc/self/task/{t}/stat").read()]
        while awake():
            time.sleep(0.01)
        print("asleep", works())
    """)
    assert states == "asleep True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_run_works():
    statuses = script("""
        threading.Thread(target=lambda: [works() for _ in range(10**9)], daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                os._exit(not (works() and works()))
            print(os.waitpid(child, 0)[1], end="")
    """)
    assert statuses == "00000"


def test_denormals_are_flushed_and_the_callers_mode_restored():
    tiny = np.full(100, 1e-40, np.float32)
    graph, feed = build(lambda x: x * 2, tiny)
    assert not opweld.compile(graph).run(feed)["y0"].any()
    assert (tiny * 2 > 0).all()


def test_threads_may_compile_at_once():
    def compile_and_run(n):
        graph, feed = build(lambda x: x * float(n) + 0.125, np.ones(37 + n, np.float32))
        return opweld.compile(graph).run(feed)["y0"][0]

    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(compile_and_run, range(12))) == [n + 0.125 for n in range(12)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_compile_can_compile():
    statuses = script("""
        def fresh(n):
            graph = opweld.Graph()
            graph.output("y", graph.input("x", (3,)) * (n + os.getpid() / 2**23))
            return int(opweld.compile(graph).run({"x": [1, 1, 1]})["y"][0]) == n
        threading.Thread(target=lambda: list(map(fresh, range(10**9))), daemon=True).start()
        for n in range(5):
            time.sleep(0.013)
            if (child := os.fork()) == 0:
                os._exit(not (fresh(n) and works()))
            print(os.waitpid(child, 0)[1], end="")
    """)
    assert statuses == "00000"
