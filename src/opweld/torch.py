"""The torch.compile backend. `torch.compile(model, backend="opweld")` needs no import of this."""

from opweld.frontends.torch.backend import backend, explain, left_to_torch, refresh

__all__ = ["backend", "explain", "left_to_torch", "refresh"]
