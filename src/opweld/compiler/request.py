"""What a program was made from, which is what its pickle holds.

Machine code and packed weights suit only one CPU, so the process that loads a pickle compiles it
for its own. It does so once: while the program lives, loading it again gives the same object.
"""

import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from opweld.compiler.compile_kernels import Progress
from opweld.compiler.pipeline import bind_constants, compile_graph
from opweld.compiler.program import Program
from opweld.compiler.specialize import Template, compile_template, frozen_constants, picklable
from opweld.compiler.weight_pool import WeightPool
from opweld.errors import UnsupportedError, require
from opweld.ir.flat import Flat
from opweld.ir.graph import IRGraph, Key
from opweld.partition.registry import Fusion
from opweld.support.locks import new_lock
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import TensorView
from opweld.version import VERSION

_programs = WeakValueDictionary[uuid.UUID, Program]()
_loading = new_lock()


class Options(NamedTuple):
    threads: int | None = None  # if the caller left it open, so does the pickle
    fusions: list[Fusion] | None = None
    weights: str | None = None
    seed: int | None = None


@dataclass(frozen=True)
class CompileRequest:
    """A model and the options to compile it with. `token` identifies it across processes."""

    source: Flat | Template
    constants: dict[Key, Array]  # of a template
    options: Options
    checksum: int = 0  # of a graph's constants, which are still the caller's arrays
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    @classmethod
    def of(
        cls, source: IRGraph | Template, constants: Mapping[Key, object], options: Options
    ) -> "CompileRequest":
        if not isinstance(source, IRGraph):
            return cls(source, frozen_constants(source, constants), options)
        flat = Flat.of(bind_constants(source, constants))
        return cls(flat, {}, options, _checksum(flat))

    def compile(self, progress: Progress | None = None) -> Program:
        threads, fusions, weights, seed = self.options
        build = partial(
            compile_graph,
            threads=threads,
            progress=progress,
            fusions=fusions,
            weights=weights,
            pool=WeightPool(),
        )
        program: Program
        if isinstance(self.source, Flat):
            program = picklable(build(self.source.graph()), self._pickler)
        else:
            program = compile_template(self.source, self.constants, build, self._pickler, seed)
        _programs[self.token] = program
        return program

    def _pickler(self) -> tuple[Any, ...]:
        changed = _checksum(self.source) != self.checksum
        rule = "a pickle holds the arrays that the program was compiled from"
        require(not changed, f"{rule}, but one has been changed; compile it again")
        return _load, (_SameVersion(), self)


class _SameVersion:
    """Comes first in a pickle, and stops it from loading if the rest could be misread."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _check_version, (VERSION,)


def _check_version(theirs: str) -> None:
    if theirs != VERSION:
        found = f"the program was pickled by opweld {theirs}, but this is {VERSION}"
        raise UnsupportedError(f"{found}; use one version throughout, or compile the model here")


def _load(version_check: None, request: CompileRequest) -> Program:
    with _loading:
        if found := _programs.get(request.token):
            return found
        return replace(request, checksum=_checksum(request.source)).compile()  # strides may differ


def _checksum(source: Flat | Template) -> int:
    if not isinstance(source, Flat):
        return 0
    checksum = 0
    for value in source.values:
        if value.constant is not None:
            span = TensorView.constant(value.constant).buffer.data
            checksum = zlib.crc32(np.asarray(span).view(np.uint8).data, checksum)
    return checksum
