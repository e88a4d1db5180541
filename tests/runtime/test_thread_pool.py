import ctypes
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import opweld
from opweld import ops
from opweld.jit.target import host
from opweld.runtime.scheduler import scheduler_code
from opweld.runtime.thread_pool import thread_pool
from tests.frontends.onnx.writing import model
from tests.helpers import build, compile_for, normal

SETUP = """
import os, threading, time
import numpy as np, opweld
graph = opweld.Graph()
graph.output("y", graph.input("x", ("n", 256)) @ np.ones((256, 256), np.float32))
program, x = opweld.compile(graph, threads=3), np.ones((300, 256), np.float32)
def works():
    return bool((program.run({"x": x})["y"] == 256).all())
def fresh(n, threads=2):  # two kernels that no cache has
    graph, factor = opweld.Graph(), n + os.getpid() / 2**23
    graph.output("y", graph.input("x", (3,)) * factor)
    graph.output("z", graph.input("w", (5,)) + factor)
    return int(opweld.compile(graph, None, threads).run({"x": [1] * 3, "w": [1] * 5})["y"][0]) == n
"""


def script(text, before=""):
    command = [sys.executable, "-W", "ignore", "-c", before + SETUP + textwrap.dedent(text)]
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
    program, calls, real = network(), [], thread_pool(scheduler_code(host())).run_job
    monkeypatch.setattr(
        thread_pool(scheduler_code(host())), "run_job", lambda *args: calls.append(real(*args))
    )
    program.run({"x0": normal(100, 64)})
    assert len(calls) == 1
    assert not real._flags_ & ctypes._FUNCFLAG_PYTHONAPI


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads /proc")
def test_idle_workers_go_to_sleep():
    states = script("""
        assert works()
        def awake(thread):
            try:
                return ") S " not in open(f"/proc/self/task/{thread}/stat").read()
            except OSError:  # it has ended
                return False
        while any(map(awake, set(os.listdir("/proc/self/task")) - {str(os.getpid())})):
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
        threading.Thread(target=lambda: list(map(fresh, range(10**9))), daemon=True).start()
        for n in range(5):
            time.sleep(0.013)
            if (child := os.fork()) == 0:
                os._exit(not (fresh(n) and works()))
            print(os.waitpid(child, 0)[1], end="")
    """)
    assert statuses == "00000"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_second_thread_may_fork_while_another_holds_a_lock():
    status = script("""
        from opweld.support.locks import new_lock
        def fork():
            if (child := os.fork()) == 0:
                with lock:
                    os._exit(not works())
            print(os.waitpid(child, 0)[1])
        with (lock := new_lock()):
            assert works()
            (forker := threading.Thread(target=fork)).start()
            forker.join()
    """)
    assert status == "0"


@pytest.mark.parametrize(
    ("cores", "threads", "workers"), [(4, 4, 3), (8, 2, 4), (3, 2, 2), (1, 1, 0)]
)
def test_callers_share_one_pool_that_never_outgrows_the_cores(cores, threads, workers):
    started = script(f"""
        from opweld.runtime.thread_pool import ThreadPool, _pools
        from opweld.runtime.structures import PoolState
        _pools[0] = ThreadPool(_pools[0].code)
        state = _pools[0]._shared
        state[PoolState.CORES], state[PoolState.CALLERS] = {cores}, 3
        program = opweld.compile(graph, threads={threads})
        print(works(), _pools[0]._shared[PoolState.STARTED])
    """)
    assert started == f"True {workers}"


def test_workers_leave_the_cores_to_callers_and_come_back():
    printed = script("""
        from opweld.runtime.thread_pool import _pools
        from opweld.runtime.structures import PoolState
        from opweld.runtime.timeline import recording
        def threads_at_work(other_callers, enough):
            _pools[0]._shared[PoolState.CALLERS], most = other_callers, 0
            for turn in range(10**9):
                with recording() as runs:
                    assert works()
                most = max(most, np.isfinite(runs[0].times).any((0, 2)).sum())
                if most >= enough and turn >= 10:
                    return most
        _pools[0]._shared[PoolState.CORES], x = 3, np.ones((30000, 256), np.float32)
        print(threads_at_work(2, 1), threads_at_work(1, 2), threads_at_work(0, 3))
    """)
    assert printed == "1 2 3"


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize("work", ["works()", "fresh(n)"])
def test_ctrl_c_leaves_everything_working(work):
    printed = script(f"""
        import itertools, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        numbers = itertools.count(2)
        for turn in range(6):
            try:
                threading.Timer(0.01 * turn, os.kill, (os.getpid(), signal.SIGINT)).start()
                for n in numbers:
                    # Python drops an interrupt that falls into a finaliser.
                    {work}, n % 20 or os.kill(os.getpid(), signal.SIGINT)
            except KeyboardInterrupt:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                time.sleep(0.06)
                print(int(works() and fresh(1)), end="")
                signal.signal(signal.SIGINT, signal.default_int_handler)
    """)
    assert printed == "111111"


@pytest.mark.parametrize("work", ["works()", "fresh(n)"])
def test_the_interpreter_ends_cleanly_during_a_run_or_a_compile(work):
    for pause in (0.01, 0.1):
        printed = script(f"""
            threading.Thread(target=lambda: [{work} for n in range(10**9)], daemon=True).start()
            time.sleep({pause})
            print("done")
        """)
        assert printed == "done"


def test_a_thread_that_outlives_the_main_one_can_compile():
    assert script("threading.Timer(0.05, lambda: print(fresh(7), works())).start()") == "True True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_the_onnx_importer_loads_can_use_it():
    status = script("""
        import sys
        def refuses_junk():
            try:
                opweld.compile(b"junk")
            except opweld.OpweldError:
                return True
        threading.Thread(target=refuses_junk).start()
        while "onnx" not in sys.modules:
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            os._exit(not refuses_junk())
        print(os.waitpid(child, 0)[1])
    """)
    assert status == "0"


def test_nothing_is_imported_where_a_fork_would_not_wait_for_it(tmp_path):
    onnx.save(model("(float[N] x) => (float[N] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    watch = """import pickle, sys, threading, numpy, opweld
from opweld.support.imports import _importers
def report(event, details):
    if event == "import" and threading.get_ident() not in _importers:
        print(details[0])
sys.addaudithook(report)"""
    imported = script(
        f"""
        assert fresh(1) and works()
        opweld.transpose(x, (1, 0))
        str(program.profile({{"x": x}}, 0)), program.explain(), program._repr_html_()
        graph.reference({{"x": x}}), graph._repr_html_()
        pickle.loads(pickle.dumps(opweld.compile(graph, weights="int4"))).run({{"x": x}})
        graph.save(saved := {str(tmp_path / "graph.json")!r})
        opweld.compile(saved)
        session = opweld.InferenceSession({str(tmp_path / "relu.onnx")!r})
        session.get_inputs(), session.run(None, {{"x": [1.0]}})
        sys.stdout = None
        """,
        before=watch,
    )
    assert imported == ""


def test_exit_handlers_may_compile_and_wait_for_threads_that_do():
    first = """import atexit, threading
go = threading.Event()
(late := threading.Thread(target=lambda: print(go.wait() and fresh(8)), daemon=True)).start()
atexit.register(lambda: (go.set(), late.join(), print(fresh(9))))"""
    assert script("", before=first).split() == ["True", "True"]


def test_ctrl_c_at_any_line_of_the_pool_or_of_llvms_lock_does_no_harm():
    printed = script("""
        import itertools, sys
        from opweld.runtime.thread_pool import ThreadPool, _pools
        def interrupted(lines, files, work):
            left = iter(range(lines))
            def trace(frame, event, argument):
                if frame.f_code.co_filename.endswith(files) and next(left, None) is None:
                    raise KeyboardInterrupt
                return trace
            sys.settrace(trace)
            try:
                work()
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
        for lines in range(0, 60, 2):
            _pools[0], program = ThreadPool(_pools[0].code), None
            program = opweld.compile(graph, threads=3)
            interrupted(lines, "pool.py", works)
            assert works()
        interrupted(0, "ffi.py", lambda: print(fresh(4, threads=1)))  # never entered here
        (other := threading.Thread(target=lambda: print(fresh(5)))).start()
        other.join()
    """)
    assert printed.split() == ["True", "True"]
