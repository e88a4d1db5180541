"""Import ONNX models."""

import importlib
import pkgutil

from opweld.frontends.onnx.model import Model

for _module in pkgutil.iter_modules(__path__):  # each family registers its converters
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Model"]
