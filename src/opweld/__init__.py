"""opweld: a deep-learning graph compiler for CPUs, in pure Python."""

from opweld import fusion, onednn, ops
from opweld.api import compile
from opweld.compiler.program import Program
from opweld.errors import OpweldError
from opweld.frontends.builder import Graph
from opweld.reorder import Reorder, transpose
from opweld.session import InferenceSession
from opweld.tensor.layout import Layout

__all__ = [
    "Graph",
    "InferenceSession",
    "Layout",
    "OpweldError",
    "Program",
    "Reorder",
    "compile",
    "fusion",
    "onednn",
    "ops",
    "transpose",
]
