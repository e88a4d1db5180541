"""What a program was made from, which is what its pickle holds.

Machine code and packed weights suit only one CPU, so the process that loads a pickle compiles it
for its own. It does so once: while the program lives, loading it again gives the same object.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.factory import ProgramFactory
from opweld.compiler.options import Options, Progress
from opweld.compiler.program import Program
from opweld.compiler.saving import save
from opweld.compiler.specialization import Specialization, Template, frozen_constants, is_dynamic
from opweld.compiler.specialize import Specializing, Variant
from opweld.compiler.stateful import Stateful, check_state
from opweld.errors import UnsupportedError, require
from opweld.ir.graph import Key
from opweld.support.locks import new_lock
from opweld.tensor.dtypes import Array
from opweld.version import VERSION

if TYPE_CHECKING:
    from opweld.jit.target import Target

_programs = WeakValueDictionary[bytes, Program]()
_loading = new_lock()


class CompileRequest(NamedTuple):
    """A model and the options to compile it with. `token` identifies it across processes."""

    source: Template
    constants: dict[Key, Array]
    options: Options
    token: bytes

    @classmethod
    def of(
        cls, source: Template, constants: Mapping[Key, object], options: Options
    ) -> CompileRequest:
        bound = frozen_constants(source, constants)
        if options.state:
            check_state(source, bound, dict(options.state))
        return cls(source, bound, options, os.urandom(16))

    def compile(
        self,
        progress: Progress | None = None,
        target: Target | None = None,
        loaded: list[Variant] | None = None,
    ) -> Program:
        """`loaded` are programs that exist already, the most general first."""
        require(progress is None or callable(progress), f"progress is {progress!r}, not a function")
        source, constants, options, token = self
        held = [program for _, program in loaded or ()]
        factory = ProgramFactory(source, constants, options, progress, target, held)
        variants = loaded or [(Specialization(), factory.program(Specialization()))]
        declared = {key: kind for key, kind in source.inputs.items() if key not in constants}
        program: Program
        may_need_more = (
            source.defaults or source.unused or (source.can_specialize and is_dynamic(declared))
        )
        if isinstance(first := variants[0][1], CompiledProgram) and not may_need_more:
            program = first
        else:
            program = Specializing(source, constants, variants, factory.program, options.seed)
        if options.state:
            program = Stateful(program, dict(options.state))
        program.origin, _programs[token] = self, program
        return program

    def reduce(self) -> tuple[Any, ...]:
        return _load, (_SameVersion(), self)

    def save(self, program: Program, path: str | os.PathLike[str], isa: str | None) -> None:
        program = program.inner if isinstance(program, Stateful) else program
        alone: list[Variant] = (
            [(Specialization(), program)] if isinstance(program, CompiledProgram) else []
        )
        variants = program.variants if isinstance(program, Specializing) else alone
        save(path, self.source, self.constants, self.options, variants, isa)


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
        return _programs.get(request.token) or request.compile()
