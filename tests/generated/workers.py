"""Run cases in worker processes, so that a crash or a hang costs only its own case."""

import gc
import multiprocessing
import os
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tests.generated.cases import generate
from tests.generated.judging import Report, Trial, describe_failure

ENVIRONMENT = {
    "OPWELD_CHECK_BOUNDS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
PATIENCE = 120  # seconds for one compile or one run
CASES_PER_PROCESS = 250  # bounds the memory that loaded code takes


def _serve(pipe):
    """Answer each seed with a string before each stage, and then with a report."""
    gc.freeze()
    gc.set_threshold(100_000)  # tracing makes many objects, and few of them are garbage
    while True:
        case = generate(pipe.recv())
        try:
            pipe.send(Trial(case, pipe.send).run())
        except Exception:
            failure = describe_failure(case, "setting up", traceback.format_exc(limit=-2))
            pipe.send(Report(Counter(graphs=1), failures=[failure]))


class Worker:
    def __init__(self):
        self.process, self.served = None, 0

    def run(self, seed):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send(seed)
        report = self._wait(seed)
        self.served += 1
        if report.failures or self.served % CASES_PER_PROCESS == 0:
            self.stop()  # a failure may have damaged the heap
        return report

    def _wait(self, seed):
        place, problem = "starting", f"no progress in {PATIENCE} s"
        try:
            while self.pipe.poll(PATIENCE):
                if isinstance(message := self.pipe.recv(), Report):
                    return message
                place = message
        except (EOFError, ConnectionError):
            self.process.join()
            problem = f"the process died with status {self.process.exitcode}"
        if place.startswith("in ONNX Runtime"):
            self.stop()
            return Report(Counter({"graphs": 1, "oracle died": 1}))
        return Report(
            Counter(graphs=1), failures=[describe_failure(generate(seed), place, problem)]
        )

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None


def run_seeds(seeds, jobs=1, show=lambda report: None):
    """The report of all seeds. `show` is given that of each as it ends."""
    total, waiting, lock = Report(), list(seeds)[::-1], threading.Lock()

    def take():
        with lock:
            return waiting.pop() if waiting else None

    def work():
        worker = Worker()
        try:
            for seed in iter(take, None):
                report = worker.run(seed)
                with lock:
                    total.include(report)
                    show(report)
        finally:
            worker.stop()

    with mock.patch.dict(os.environ, ENVIRONMENT), ThreadPoolExecutor(jobs) as threads:
        try:
            for future in [threads.submit(work) for _ in range(jobs)]:
                future.result()
        finally:
            with lock:
                waiting.clear()
    return total
