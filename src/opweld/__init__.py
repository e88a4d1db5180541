"""opweld: a deep-learning graph compiler for CPUs, in pure Python."""

import importlib
from typing import TYPE_CHECKING

from opweld.errors import OpweldError
from opweld.support.imports import importing
from opweld.version import VERSION as __version__

if TYPE_CHECKING:
    from opweld import fusion, onednn, ops
    from opweld.api import compile, load
    from opweld.compiler.program import Program
    from opweld.compiler.state import State
    from opweld.frontends.builder import Graph
    from opweld.language.model import LanguageModel
    from opweld.reorder import Reorder, transpose
    from opweld.session import InferenceSession
    from opweld.tensor.layout import Layout

__all__ = [
    "Graph",
    "InferenceSession",
    "LanguageModel",
    "Layout",
    "OpweldError",
    "Program",
    "Reorder",
    "State",
    "__version__",
    "compile",
    "fusion",
    "load",
    "onednn",
    "ops",
    "transpose",
]

# Each name is imported when it is first used, so that a program pays only for what it needs.
_MODULES = ("backend", "fusion", "onednn", "onnxruntime", "ops", "torch")
_HOMES = {
    "Graph": "frontends.builder",
    "InferenceSession": "session",
    "LanguageModel": "language.model",
    "Layout": "tensor.layout",
    "Program": "compiler.program",
    "Reorder": "reorder",
    "State": "compiler.state",
    "compile": "api",
    "load": "api",
    "transpose": "reorder",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in (*_MODULES, *_HOMES):
            raise AttributeError(f"module 'opweld' has no attribute {name!r}")
        with importing():
            module = importlib.import_module(f"opweld.{_HOMES.get(name, name)}")
        globals()[name] = module if name in _MODULES else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
