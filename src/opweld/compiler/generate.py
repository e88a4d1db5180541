"""Generate the code of a program's kernels, tracing one while LLVM compiles another."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from opweld.jit.machine import Code
from opweld.jit.target import Target
from opweld.runtime.kernel import Kernel

Progress = Callable[[int, int], None]  # kernels compiled, and kernels in all

# Seconds. LLVM's thread needs the GIL twenty times a kernel, and would wait 5 ms for it each time.
SWITCH_INTERVAL = 1e-4


def generate(
    kernels: Sequence[Kernel], target: Target, threads: int, progress: Progress | None
) -> list[Code]:
    """The distinct pieces of code. While they are held, schedules find them loaded."""
    distinct = {kernel.fingerprint.text: kernel for kernel in kernels}
    missing = [kernel for kernel in distinct.values() if not kernel.is_cached(target)]
    report = progress or (lambda done, total: None)
    started: dict[str, Future[Code]] = {}
    if min(threads, len(missing)) > 1:
        with _llvm_thread() as llvm:
            for kernel in missing:
                source = kernel.source(target)
                with suppress(RuntimeError):  # the system has no thread to give
                    started[kernel.fingerprint.text] = llvm.submit(kernel.compile, target, source)
                report(sum(future.done() for future in started.values()), len(distinct))
            for future in started.values():
                future.result()
    codes = []
    for kernel in distinct.values():
        codes.append(kernel.compile(target))
        report(max(len(codes), len(started)), len(distinct))
    return codes


@contextmanager
def _llvm_thread() -> Iterator[ThreadPoolExecutor]:
    thread, usual = ThreadPoolExecutor(1, "opweld-llvm"), sys.getswitchinterval()
    if lowers := usual > 2 * SWITCH_INTERVAL:  # otherwise another compile has, and will undo it
        sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        yield thread
    finally:
        if lowers:
            sys.setswitchinterval(usual)
        thread.shutdown(cancel_futures=True)
