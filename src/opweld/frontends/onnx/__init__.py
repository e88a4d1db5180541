"""Import ONNX models."""

from opweld.frontends.onnx import converters  # noqa: F401 - this fills CONVERTERS
from opweld.frontends.onnx.model import Model

__all__ = ["Model"]
