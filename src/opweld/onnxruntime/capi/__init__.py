"""The inner modules of ONNX Runtime that programs import from, mostly for its exceptions."""

from types import ModuleType
from typing import Any

from opweld.onnxruntime import real
from opweld.onnxruntime.session import StandInSession
from opweld.session import NodeArg
from opweld.sessions import errors, options, values

MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")


def _native_tool(name: str) -> Any:
    """ONNX Runtime's block quantisers import native helpers from here. Those run no model."""
    if not (name.startswith("quantize_") and real.folder()):
        raise AttributeError(f"opweld's stand-in for onnxruntime.capi has no {name!r}")
    return getattr(real.module().capi._pybind_state, name)


_inner = ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
vars(_inner).update(
    errors.CLASSES,
    __getattr__=_native_tool,
    ExecutionMode=options.ExecutionMode,
    GraphOptimizationLevel=options.GraphOptimizationLevel,
    IOBinding=values.IOBinding,
    InferenceSession=StandInSession,
    NodeArg=NodeArg,
    OrtValue=values.OrtValue,
    RunOptions=options.RunOptions,
    Session=StandInSession,
    SessionOptions=options.SessionOptions,
)
onnxruntime_pybind11_state = _pybind_state = onnxruntime_inference_collection = _inner
