"""Generate the code of a program's kernels, planning one while LLVM compiles another."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from threading import Event, Thread

from opweld.compiler.options import Progress
from opweld.jit.code import Code
from opweld.jit.machine import Source
from opweld.jit.target import Target
from opweld.runtime.kernel import Kernel
from opweld.runtime.scheduler import scheduler_code

# Seconds. LLVM's thread needs the GIL twenty times a kernel, and would wait 5 ms for it each time.
SWITCH_INTERVAL = 1e-4

_usual_interval: list[float] = []  # while it is lowered


class KernelCompiler(ExitStack):
    """With several threads, a kernel is traced as soon as it is planned, and a second thread runs
    LLVM on it. What that thread fails at is compiled again by the caller, who meets the error."""

    def __init__(self, target: Target, threads: int, progress: Progress | None) -> None:
        super().__init__()
        self._target, self._overlaps = target, threads > 1
        self._report = progress or (lambda done, total: None)
        self._seen, self._codes = set[str](), dict[str, Code]()
        self._traced, self._abandoned = SimpleQueue[tuple[Kernel, Source] | None](), Event()
        self._thread: Thread | None = None

    def begin(self, kernels: Iterable[Kernel]) -> None:
        for kernel in kernels if self._overlaps else ():
            if (key := kernel.fingerprint.text) not in self._seen:
                self._seen.add(key)
                if not kernel.is_cached(self._target) and self._has_thread():
                    self._traced.put((kernel, kernel.source(self._target)))
                    self._report(len(self._codes), len(self._seen))

    def finish(self, kernels: Sequence[Kernel]) -> dict[str, Code]:
        """The code for each distinct fingerprint."""
        self.begin(kernels)
        if self._thread:
            self._traced.put(None)
            self._thread.join()
        distinct, codes = {kernel.fingerprint.text: kernel for kernel in kernels}, self._codes
        for key, kernel in distinct.items():
            if key not in codes:
                codes[key] = kernel.compile(self._target)
            self._report(len(codes), len(distinct))
        return codes

    def _has_thread(self) -> bool:
        if self._overlaps and not self._thread:
            self.enter_context(_switching_often())
            self.callback(self._traced.put, None)
            self.callback(self._abandoned.set)
            try:
                (thread := Thread(target=self._run_llvm, name="opweld-llvm", daemon=True)).start()
                self._thread = thread
            except RuntimeError:  # the system has no thread to give, or the interpreter is ending
                self._overlaps = False
        return self._overlaps

    def _run_llvm(self) -> None:
        with suppress(Exception):
            scheduler_code(self._target)  # while the first kernel is traced
            while (pair := self._traced.get()) and not self._abandoned.is_set():
                kernel, source = pair
                self._codes[kernel.fingerprint.text] = kernel.compile(self._target, source)


@contextmanager
def _switching_often() -> Iterator[None]:
    """Shorten the whole process's GIL switch interval. The first compile to end restores it."""
    if (usual := sys.getswitchinterval()) > 2 * SWITCH_INTERVAL:
        _usual_interval.append(usual)
        sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        yield
    finally:
        _restore_interval()


def _restore_interval() -> None:
    with suppress(IndexError):
        sys.setswitchinterval(_usual_interval.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_interval)
