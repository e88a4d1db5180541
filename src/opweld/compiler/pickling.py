"""Compiled programs as the sections of an archive: one pickle, and each array's bytes apart.

An array's section is named by its digest, so equal weights are stored, and mapped, only once. The
pickle is for the very build of opweld that wrote it.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld.compiler.archive import Archive
from opweld.compiler.block_program import BlockProgram
from opweld.compiler.compiled_program import CompiledProgram
from opweld.runtime.executor import Executor
from opweld.support.digests import digest
from opweld.tensor.dtypes import as_dtype

PICKLE = "pickle"  # the name of its section


def as_sections(thing: object) -> dict[str, Any]:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(thing)
    return {PICKLE: stream.getvalue(), **pickler.arrays}


def from_sections(archive: Archive, threads: int, others: Sequence[Archive] = ()) -> Any:
    """Its programs run on that many threads. An array that one of the `others` holds is theirs."""
    return _Unpickler(archive, threads, others).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.arrays: dict[str, Any] = {}

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, Executor):
            return "executor", thing.executable
        if not isinstance(thing, np.ndarray) or thing.dtype.kind in "OSU":
            return None
        raw = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
        self.arrays[name := digest(raw)] = raw
        return name, as_dtype(thing.dtype), thing.shape

    def reducer_override(self, thing: Any) -> Any:
        """Elsewhere a program pickles as its compile request."""
        if isinstance(thing, CompiledProgram):
            return CompiledProgram, (thing.interface, thing.executor, thing.notes)
        return (BlockProgram, (thing.block,)) if isinstance(thing, BlockProgram) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: Archive, threads: int, others: Sequence[Archive]) -> None:
        super().__init__(io.BytesIO(archive.section(PICKLE)))
        self._archive, self._threads, self._others = archive, threads, others

    def persistent_load(self, reference: Any) -> Any:
        name, *details = reference
        if name == "executor":
            return Executor(details[0], self._threads)
        home = next((other for other in self._others if other.holds(name)), self._archive)
        dtype, shape = details
        array = np.frombuffer(home.section(name), dtype.numpy)
        return array if array.shape == shape else array.reshape(shape)
