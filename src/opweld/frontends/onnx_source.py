"""An ONNX model as files or bytes. It is parsed only if the cache cannot answer for it."""

from __future__ import annotations

import os
import pickle
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

from opweld.control.blocks import Block
from opweld.errors import InvalidError, MissingFileError
from opweld.frontends.declaration import TEXT_FORMS, Bundle, Declaration
from opweld.ir.graph import IRGraph, Key
from opweld.support import disk_cache
from opweld.support.cached import cached_property
from opweld.support.digests import build_digest, digest, file_digest
from opweld.support.files import checked_path
from opweld.support.garbage import collecting_seldom
from opweld.support.imports import importing
from opweld.tensor.dims import Shape
from opweld.tensor.dtypes import Array

if TYPE_CHECKING:
    from opweld.frontends.onnx import Model

MAIN = ""  # the model's own file, among those of its data, which are named by their locations


class OnnxSource:
    """`source` is a path, bytes, a `Bundle` or an `onnx.ModelProto`, which is never cached."""

    can_specialize = True

    def __init__(
        self,
        source: Any,
        outputs: tuple[Key, ...] | None = None,
        declaration: Declaration | None = None,
    ) -> None:
        self._outputs = tuple(map(str, outputs)) if outputs else None
        source = checked_path(source) if isinstance(source, str | os.PathLike) else source
        if isinstance(source, Path) and os.path.exists(source) and not os.path.isfile(source):
            source = _read(source)  # a pipe can be read only once
        self._source = Bundle(source, {}) if isinstance(source, bytes) else source
        self._path = source.absolute() if isinstance(source, Path) else None
        self._model: Model | None = None
        self._digests: dict[str, str] = {}
        self._unwritten: str | None = None  # the entry for its declaration, if the cache lacks it
        if not isinstance(self._source, Path | Bundle):
            declaration, self._source = self._parsed().declaration, None
        self.declaration = declaration or self._declared()
        self.inputs, self.outputs = self.declaration.inputs, self.declaration.outputs
        self.defaults, self.unused = self.declaration.defaults, self.declaration.unused

    @cached_property
    def identity(self) -> str | None:
        if self._source is None:
            return None
        return digest(repr(list(map(self._digest, (MAIN, *self.declaration.data_files)))))

    @property
    def is_secret(self) -> bool:
        names = (MAIN, *self.declaration.data_files) if self._path else ()
        return not all(_is_public(self._located(name)) for name in names)

    def graph(
        self, shapes: Mapping[Key, Shape], values: Mapping[Key, Array], pins: Mapping[str, int]
    ) -> IRGraph | Block:
        if self._model is None and (shapes or values or pins):
            self._check_unchanged("these inputs need a program of their own")
        return self._parsed().graph(shapes, values, pins)

    def release(self) -> None:
        """Let go of whatever can be read again, once a program has packed its weights."""
        if self._model:
            self._model.release()
        self._model = self._model if self._source is None else None

    def _check_unchanged(self, need: str) -> None:
        for name, known in list(self._digests.items()) if self._path else ():
            if self._current_digest(name) != known:
                changed = f"the file {self._located(name).name!r} has changed or gone"
                raise InvalidError(f"{self._source}: {need}, but {changed}; compile it again")

    def commit(self) -> None:
        """Parsing and hashing are two readings, so the declaration waits for this third one."""
        self._check_unchanged("it was being compiled")
        if name := self._unwritten:
            disk_cache.write(name, pickle.dumps(self.declaration), self.is_secret)
            self._unwritten = None

    def files(self) -> tuple[str, dict[str, Any]]:
        bundle = self._bundle("a saved program holds the model")
        return "onnx", {MAIN: bundle.model, **bundle.data}

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle holds the files themselves, which another machine may not have."""
        if self._source is None:
            return super().__reduce_ex__(protocol)
        model, data = self._bundle("a pickle holds the model")
        return OnnxSource, (
            Bundle(bytes(model), {name: bytes(x) for name, x in data.items()}),
            self._outputs,
        )

    def _declared(self) -> Declaration:
        name = f"{digest(repr((build_digest(), self._digest(MAIN), self._outputs)))}.model"
        if stored := disk_cache.read(name):
            declaration: Declaration = pickle.loads(stored)
        else:
            declaration = self._parsed().declaration
            self._unwritten = name
        for location in declaration.data_files:
            self._digest(location)
            self._model = None  # it must map each file only after that has been hashed
        return declaration

    def _parsed(self) -> Model:
        with importing(), collecting_seldom():
            from opweld.frontends.onnx import Model  # only now: onnx takes long to import
        if self._model is None:
            self._model = Model(self._source, self._path, self._outputs)
        return self._model

    def _bundle(self, need: str) -> Bundle:
        if not self._path:
            return self._source or Bundle(self._parsed().serialized(), {})
        self._check_unchanged(need)
        data = {name: _read(self._located(name)) for name in self.declaration.data_files}
        if self._path.suffix.lower() not in TEXT_FORMS:
            return Bundle(_read(self._path), data)
        with importing():
            from opweld.frontends.onnx.files import read_model
        return Bundle(read_model(self._path).SerializeToString(), data)

    def _digest(self, name: str) -> str:
        """As the file was when it was first met."""
        if name not in self._digests:
            self._digests[name] = self._current_digest(name)
        return self._digests[name]

    def _current_digest(self, name: str) -> str:
        """Empty for a file that cannot be read. Parsing then says why."""
        if not self._path:
            return digest(self._source.data.get(name, b"") if name else self._source.model)
        with suppress(OSError):
            return file_digest(path) if (path := self._located(name)).is_file() else ""
        return ""

    def _located(self, name: str) -> Path:
        assert self._path
        return self._path.parent / name if name else self._path


def _is_public(path: Path) -> bool:
    """Whether every user can reach the file and read it."""
    with suppress(OSError):
        folders = Path(os.path.realpath(path)).parents
        is_reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
        return is_reachable and bool(path.stat().st_mode & stat.S_IROTH)
    return False


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise MissingFileError(f"{path}: cannot read it: {error.strerror}") from None
