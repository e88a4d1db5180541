"""The real ONNX Runtime, for models that opweld refuses. It is imported only for those."""

import importlib
import importlib.machinery
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum
from pathlib import Path
from typing import Any

from opweld.sessions.errors import CLASSES
from opweld.sessions.options import RunOptions, SessionOptions
from opweld.sessions.values import OrtValue
from opweld.support.imports import importing
from opweld.support.locks import new_lock

NAME = "onnxruntime"
SHIM = str(Path(__file__).with_name("shim"))

_module: list[Any] = []
_lock = new_lock()


def folder() -> str | None:
    """Where it is installed, if it is."""
    spec = importlib.machinery.PathFinder.find_spec(NAME, [p for p in sys.path if p != SHIM])
    return spec.submodule_search_locations[0] if spec and spec.submodule_search_locations else None


def set_aside() -> dict[str, Any]:
    """Take all modules of that name out of `sys.modules`. The real one is remembered."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == NAME]
    taken = {name: sys.modules.pop(name) for name in names}
    if not _module and getattr(taken.get(NAME), "__name__", None) == NAME and folder():
        _module.extend([taken[NAME]] * hasattr(taken[NAME], "InferenceSession"))
    return taken


def module() -> Any:
    """While it is imported, it needs its name back."""
    with _lock, importing():
        if not _module:
            ours, path = set_aside(), sys.path.copy()
            try:
                sys.path[:] = [entry for entry in path if entry != SHIM]
                _module.append(importlib.import_module(NAME))
            finally:
                sys.path[:] = path
                if ours:
                    set_aside()
                    sys.modules.update(ours)
    return _module[0]


class RealSession:
    """Takes the stand-in's options and values, and raises its errors."""

    def __init__(self, source: Any, options: Any) -> None:
        self._arguments = source, options if isinstance(options, SessionOptions) else None
        with _translating():
            self._options = _converted(options) if isinstance(options, SessionOptions) else options
            self.session = module().InferenceSession(
                source, self._options, ["CPUExecutionProvider"]
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """ONNX Runtime's own sessions do not pickle, so the model is loaded again."""
        return RealSession, self._arguments

    def run(self, names: Sequence[str] | None, feed: Mapping[Any, Any], options: object) -> Any:
        theirs = module().RunOptions()

        def stop() -> None:
            theirs.terminate = True

        watching = options.watching(stop) if isinstance(options, RunOptions) else nullcontext()
        with _translating(), watching:
            return self.session.run(names, feed, theirs)


def _converted(options: SessionOptions) -> Any:
    """It keeps the values alive, which ONNX Runtime does not."""
    theirs = type("Options", (module().SessionOptions,), {})()
    theirs.kept = []

    def convert(value: Any) -> Any:
        if isinstance(value, OrtValue):
            theirs.kept.append(value := module().OrtValue.ortvalue_from_numpy(value.held))
        elif isinstance(value, Enum):
            return getattr(getattr(module(), type(value).__name__), value.name)
        return list(map(convert, value)) if isinstance(value, list) else value

    for name, value in vars(options).items():
        if name != "calls":
            setattr(theirs, name, convert(value))
    for method, arguments in options.calls:
        getattr(theirs, method)(*map(convert, arguments))
    return theirs


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (kind := CLASSES.get(type(error).__name__)) is None:
            raise
        raise kind(str(error)) from None
