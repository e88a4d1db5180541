"""Write a saved program, and read its parts. `archive.py` describes the container.

    header["model"]       the kind of model, and the names of its files; each is a section "model/…"
    header["constants"]   the key, number type and shape of each; its bytes are "constant/<number>"
    header["options"]     those of `Options`, by name
    header["build"]       the opweld that wrote the remaining sections, which only it can read

The first three are kept readable by every later release, which compiles them again.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opweld.compiler.archive import Archive, write_archive
from opweld.compiler.block_program import Runnable
from opweld.compiler.factory import ProgramFactory
from opweld.compiler.options import Options
from opweld.compiler.pickling import as_sections, from_sections
from opweld.compiler.specialization import Template
from opweld.compiler.specialize import Variant
from opweld.errors import InvalidError, UnsupportedError, blaming
from opweld.ir.graph import Key
from opweld.jit.identity import machine_identity
from opweld.runtime.limits import thread_count
from opweld.support.digests import build_digest
from opweld.support.files import checked_path, writing
from opweld.support.imports import importing
from opweld.support.log import log
from opweld.tensor.dtypes import Array, as_dtype
from opweld.version import VERSION

SUFFIX = ".opweld"


def save(
    path: str | os.PathLike[str],
    template: Template,
    constants: Mapping[Key, Array],
    options: Options,
    variants: list[Variant],
    isa: str | None,
) -> None:
    with importing():
        from opweld.jit.target import named
    if options.fusions is not None:
        why = "no later release could compile it again"
        raise UnsupportedError(f"a program with fusions of your own cannot be saved: {why}")
    kind, files = template.files()
    if isa is not None:
        factory = ProgramFactory(template, constants, options, target=named(isa))
        variants = [(known, factory.program(known)) for known, _ in variants]
    programs = (program for _, program in variants if isinstance(program, Runnable))
    targets = {segment.notes.value.target for each in programs for segment in each.segments}
    header = {
        "model": {"kind": kind, "files": list(files)},
        "constants": [(key, as_dtype(x.dtype).name, x.shape) for key, x in constants.items()],
        "options": {k: v for k, v in options._asdict().items() if k not in ("threads", "fusions")},
        "build": {"version": VERSION, "digest": build_digest()},
        "machine": machine_identity() if all(target.runs_here for target in targets) else None,
        "targets": [vars(target) for target in targets],
    }
    sections = {f"model/{name}": data for name, data in files.items()}
    sections |= {f"constant/{at}": x.tobytes() for at, x in enumerate(constants.values())}
    sections |= as_sections((template.declaration, variants))
    with writing(path) as file:
        write_archive(file, header, sections)


class SavedProgram(NamedTuple):
    """`declaration` and `variants` are None if they have to be made again."""

    kind: str
    files: dict[str, memoryview]
    constants: dict[Key, Array]
    options: Options
    declaration: Any
    variants: list[Variant] | None


def read_saved(path: str | os.PathLike[str], threads: int | None) -> SavedProgram:
    with blaming(os.fspath(path)):
        try:
            with open(checked_path(path), "rb") as file:
                archive = Archive.open(file, is_cached=False)
        except OSError as error:
            raise InvalidError(f"cannot read it: {error.strerror}") from None
        header, model = archive.header, archive.header.get("model")
        if not model or header["options"].keys() - set(Options._fields):
            raise UnsupportedError("this opweld cannot read all that it holds; upgrade opweld")
    files = {name: archive.section(f"model/{name}") for name in model["files"]}
    constants = {
        key: np.frombuffer(archive.section(f"constant/{at}"), as_dtype(dtype).numpy).reshape(shape)
        for at, (key, dtype, shape) in enumerate(header["constants"])
    }
    stated: Any = {name: _with_tuples(value) for name, value in header["options"].items()}
    declaration = variants = None
    if reason := _why_not_runnable(header):
        log.warning("%s is compiled again, since %s", os.fspath(path), reason)
    else:
        declaration, variants = from_sections(archive, thread_count(threads))
    options = Options(threads=threads, **stated)
    return SavedProgram(model["kind"], files, constants, options, declaration, variants)


def _why_not_runnable(header: Mapping[str, Any]) -> str | None:
    if header["build"]["digest"] != build_digest():
        return f"another build of opweld saved it (version {header['build']['version']})"
    if header["machine"] == machine_identity():
        return None
    with importing():
        from opweld.jit.target import Target
    for target in (Target(**fields) for fields in header["targets"]):
        if not target.runs_here:
            return f"its code is for another CPU: {target.isa} ({target.cpu})"
    return None


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
