"""The inner modules of ONNX Runtime that programs import from, mostly for its exceptions."""

from types import ModuleType

from opweld.onnxruntime.session import StandInSession
from opweld.session import NodeArg
from opweld.sessions import errors, options, values

MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")

_inner = ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
vars(_inner).update(
    errors.CLASSES,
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
