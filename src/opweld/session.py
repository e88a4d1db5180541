"""ONNX Runtime's way of calling a model, so that code written for it needs only a new import."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.compiler.options import Options
from opweld.errors import require
from opweld.frontends.declaration import Declaration
from opweld.frontends.sources import request_for
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import check_names
from opweld.tensor.dtypes import Array

__all__ = ["InferenceSession"]


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Its type reads like "tensor(float)", and a free size is a name."""

    name: str
    type: str
    shape: list[int | str]


class InferenceSession:
    """Compiles the model. Of `sess_options` only `intra_op_num_threads` is read, and whatever the
    `providers`, it runs on the CPU. `program` is what `opweld.compile` would give."""

    def __init__(
        self,
        path_or_bytes: object,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
    ) -> None:
        threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        request, loaded = request_for(path_or_bytes, {}, Options.of(threads=threads))
        declaration = request.source.declaration
        require(declaration, "a session takes an ONNX model; use opweld.compile for a graph")
        assert isinstance(declaration, Declaration)
        self._model, self.program = declaration, request.compile(loaded=loaded)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The outputs of these names, or with None all of them."""
        check_names(output_names or (), self.program.outputs, "output")
        return self._model.listed(self.program.run(input_feed), output_names)

    def get_inputs(self) -> list[NodeArg]:
        return _described(self._model.inputs.items())

    def get_outputs(self) -> list[NodeArg]:
        return _described((name, self.program.outputs[name]) for name in self._model.output_names)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]


def _described(tensors: Iterable[tuple[Key, TensorType]]) -> list[NodeArg]:
    from opweld.frontends.onnx.files import type_name

    return [
        NodeArg(str(key), type_name(t), [n if isinstance(n, int) else str(n) for n in t.shape])
        for key, t in tensors
    ]
