"""A stand-in for the `onnxruntime` module. See docs/stand-in.md."""

from typing import Any

from opweld.frontends.declaration import Metadata as ModelMetadata
from opweld.onnxruntime import capi, settings
from opweld.onnxruntime.hook import API_VERSION, install
from opweld.onnxruntime.session import StandInSession as InferenceSession
from opweld.session import CPU, NodeArg
from opweld.sessions.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from opweld.sessions.values import IOBinding, OrtValue
from opweld.version import VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "set_seed",
]

__version__ = API_VERSION
package_name = "onnxruntime"


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"opweld {VERSION}, standing in for ONNX Runtime {API_VERSION}"


def set_seed(seed: int) -> None:
    """For the random ops of sessions that are made from now on."""
    settings.options["seed"] = seed % 2**63


def _nothing_to_do(*_: Any, **__: Any) -> None:
    """opweld sends no telemetry, loads no libraries, and logs through Python's `logging`."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
set_global_thread_pool_sizes = _nothing_to_do
