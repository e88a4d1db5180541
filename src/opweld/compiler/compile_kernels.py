"""Generate the code of a program's kernels, tracing one while LLVM compiles another."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from threading import Event, Thread

from opweld.compiler.options import Progress
from opweld.jit.code import Code
from opweld.jit.machine import Source
from opweld.jit.target import Target
from opweld.runtime.kernel import Kernel

# Seconds. LLVM's thread needs the GIL twenty times a kernel, and would wait 5 ms for it each time.
SWITCH_INTERVAL = 1e-4

_usual_interval: list[float] = []  # while it is lowered


def compile_kernels(
    kernels: Sequence[Kernel], target: Target, threads: int, progress: Progress | None
) -> dict[str, Code]:
    """The code for each distinct fingerprint."""
    distinct = {kernel.fingerprint.text: kernel for kernel in kernels}
    missing = [kernel for kernel in distinct.values() if not kernel.is_cached(target)]
    report, codes = progress or (lambda done, total: None), dict[str, Code]()
    if min(threads, len(missing)) > 1:
        with _switching_often():
            codes = _overlapped(missing, target, lambda done: report(done, len(distinct)))
    for key, kernel in distinct.items():
        if key not in codes:
            codes[key] = kernel.compile(target)
        report(len(codes), len(distinct))
    return codes


def _overlapped(
    kernels: Sequence[Kernel], target: Target, report: Callable[[int], None]
) -> dict[str, Code]:
    """As much of the code as a second thread can make. The caller meets any error again."""
    traced, codes = SimpleQueue[tuple[Kernel, Source] | None](), dict[str, Code]()
    abandoned = Event()

    def compile_each() -> None:
        with suppress(Exception):
            while (pair := traced.get()) and not abandoned.is_set():
                kernel, source = pair
                codes[kernel.fingerprint.text] = kernel.compile(target, source)

    thread = Thread(target=compile_each, name="opweld-llvm", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to give, or the interpreter is ending
            return {}
        for kernel in kernels:
            traced.put((kernel, kernel.source(target)))
            report(len(codes))
        traced.put(None)
        thread.join()
    finally:
        abandoned.set()
        traced.put(None)
    return codes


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
