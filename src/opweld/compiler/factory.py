"""Where a model's programs come from: the disk cache, or else the compiler.

The compiler is imported only once it is needed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING
from weakref import WeakSet

from opweld.compiler.block_program import Runnable
from opweld.compiler.options import Options, Progress
from opweld.compiler.specialization import Specialization, Template, Underspecified, is_dynamic
from opweld.compiler.store import ProgramStore
from opweld.control.blocks import Block
from opweld.errors import UnsupportedError
from opweld.ir.graph import IRGraph, Key
from opweld.runtime.limits import thread_count
from opweld.support import disk_cache
from opweld.support.cached import cached_property
from opweld.support.digests import digest
from opweld.support.garbage import collecting_seldom
from opweld.support.imports import importing
from opweld.support.locks import new_lock
from opweld.support.log import log
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.compiler.weight_pool import WeightPool
    from opweld.jit.target import Target


class ProgramFactory:
    """`target` is for a CPU other than this one. `loaded` are programs to share weights with."""

    def __init__(
        self,
        template: Template,
        constants: Mapping[Key, Array],
        options: Options,
        progress: Progress | None = None,
        target: Target | None = None,
        loaded: Iterable[Runnable | Underspecified] = (),
    ) -> None:
        self._template, self._constants, self._options = template, dict(constants), options
        self._progress, self._target = progress, target
        self._threads = thread_count(options.threads)
        self._programs = WeakSet[Runnable](p for p in loaded if isinstance(p, Runnable))
        self._importing = new_lock()  # a template is imported by one thread at a time

    def program(self, known: Specialization) -> Runnable | Underspecified:
        is_general = not known.reason
        if (found := self._store.get(known.key, is_general) if self._store else None) is None:
            with collecting_seldom():
                found = self._compiled(known)
            if self._store:
                self._store.put(known.key, found, is_general)
        if isinstance(found, Runnable):
            self._programs.add(found)
        return found

    @cached_property
    def _store(self) -> ProgramStore | None:
        """A user's fusion is any Python code, so nothing shows whether it has changed."""
        if self._options.fusions is not None or self._target or not disk_cache.most_bytes():
            return None
        if (template := self._template).identity is None:
            return None
        given = [(key, x.shape, digest(x.tobytes())) for key, x in self._constants.items()]
        identity = template.identity, self._options.of_code, given
        return ProgramStore(identity, self._threads, template.is_secret, template.commit)

    @cached_property
    def _pool(self) -> WeightPool:
        with importing():
            from opweld.compiler.weight_pool import WeightPool
        return WeightPool()

    def _compiled(self, known: Specialization) -> Runnable | Underspecified:
        try:
            with self._importing:
                values = self._constants | known.values
                code = self._template.graph(known.shapes, values, known.pins)
            if known.reason:
                log.warning("compiling a program for this run, since %s", known.reason)
            return self._built(code)
        except Underspecified as lack:
            return copy(lack)  # without its frames, which hold weights
        finally:
            with self._importing:
                self._template.release()

    def _built(self, code: IRGraph | Block) -> Runnable:
        with importing():
            from opweld.compiler.pipeline import Pipeline
            from opweld.jit.target import host
            from opweld.partition.registry import built_in
        options, target = self._options, self._target or host()
        for program in list(self._programs):
            for segment in program.segments:
                self._pool.add(segment.weights, segment.notes.value.weight_layouts)
        fusions = built_in(options.without) if options.fusions is None else options.fusions
        pipeline = Pipeline(target, self._threads, fusions, options, self._progress, self._pool)
        try:
            return pipeline.program(code)
        except UnsupportedError as error:  # a kernel may need a size that is symbolic here
            deciding = code.deciding if isinstance(code, Block) else ()
            types = {key: value.type for key, value in code.inputs.items()}
            if self._template.can_specialize and (deciding or is_dynamic(types)):
                raise Underspecified(str(error), deciding) from None
            raise
