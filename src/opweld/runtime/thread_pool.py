"""The process's one pool of native worker threads.

Threads and locks come from CPython's portable C API, which needs no GIL, so this is the same on
every system and the workers are invisible to the interpreter.
"""

import ctypes
import os
import sys
from typing import Any

import numpy as np

from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.runtime.limits import MOST_THREADS, usable_cpus
from opweld.runtime.structures import PoolState, SchedulerCode, Worker
from opweld.support.locks import new_lock
from opweld.tensor.dtypes import Array

_WORD = ctypes.c_void_p
_native_lock = ctypes.CFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _WORD, _WORD)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class ThreadPool:
    def __init__(self, code: SchedulerCode) -> None:
        self.code = code
        self.run_job = ctypes.CFUNCTYPE(None, _WORD)(code.run_job.address)  # releases the GIL
        self._memory, self._table = _words(PoolState.WORDS), _words(MOST_THREADS)
        self.address = address_of(self._memory)
        self._shared = (ctypes.c_int64 * PoolState.WORDS).from_address(self.address)
        self._shared[PoolState.ACQUIRE] = _address(_acquire)
        self._shared[PoolState.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._shared[PoolState.YIELD] = _address(_yield_function())
        self._shared[PoolState.WORKERS] = address_of(self._table)
        self._shared[PoolState.CORES] = usable_cpus()
        self._growing = new_lock()
        self._records: list[Array] = []  # of the workers, which read them for as long as they live
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers outlive the interpreter

    def _forget_workers(self) -> None:
        """A forked child has none of its parent's threads."""
        self._shared[PoolState.STARTED] = self._shared[PoolState.CALLERS] = 0

    def ensure_workers(self, threads: int) -> None:
        """Before a run: start workers, if there are cores for them, until each caller could have
        this many threads. Asking for more threads than there are cores counts as having them."""
        shared = self._shared
        wanted = (shared[PoolState.CALLERS] + 1) * (threads - 1)
        if shared[PoolState.STARTED] < wanted or shared[PoolState.CORES] < threads:
            with self._growing:
                shared[PoolState.CORES] = max(shared[PoolState.CORES], threads)
                while shared[PoolState.STARTED] < min(wanted, shared[PoolState.CORES] - 1):
                    self._start_worker(shared[PoolState.STARTED])

    def _start_worker(self, number: int) -> None:
        worker, lock = _words(Worker.WORDS), _native_lock()
        _acquire(lock, 1)
        worker[[Worker.POOL, Worker.NUMBER, Worker.LOCK]] = self.address, number, lock
        self._records.append(worker)
        self._table[number] = address_of(worker)
        # If the system refuses, the other threads take this one's share of every step.
        _start_thread(self.code.worker_loop.address, address_of(worker))
        # Last, so that neither Ctrl-C nor a weak memory order shows a caller half a worker.
        self._shared[PoolState.STARTED] = number + 1


_pools: list[ThreadPool] = []


def thread_pool(code: SchedulerCode) -> ThreadPool:
    """The first executable that runs gives the pool its code."""
    if not _pools:
        _pools.append(ThreadPool(code))  # if two threads race here, the loser's stays unused
    return _pools[0]


def _words(count: int) -> Array:
    words = aligned_bytes(8 * count).view(np.int64)
    words[:] = 0
    return words


def _address(function: Any) -> int:
    return ctypes.cast(function, _WORD).value or 0


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield
