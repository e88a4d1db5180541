"""opweld as an ONNX backend: `opweld.backend.prepare(model).run(inputs)`."""

from opweld.frontends.onnx.backend import Backend

is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
