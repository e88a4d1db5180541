"""Import ONNX models."""

from opweld.frontends.onnx import arithmetic, layers, shapes  # noqa: F401 - they register ops
from opweld.frontends.onnx.importer import import_model

__all__ = ["import_model"]
