"""The interface of `onnx.backend`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opweld.compiler.options import Options
from opweld.compiler.program import Program
from opweld.compiler.request import CompileRequest
from opweld.errors import require
from opweld.frontends.declaration import Declaration
from opweld.frontends.onnx_source import OnnxSource


class Prepared(base.BackendRep):
    def __init__(self, program: Program, model: Declaration) -> None:
        self.program, self._model = program, model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs by name or in order. The outputs can be indexed by either."""
        if not isinstance(inputs, Mapping):
            names = list(self.program.inputs)
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            require(len(arrays) == len(names), f"got {len(arrays)} inputs; the model takes {names}")
            inputs = dict(zip(names, arrays, strict=True))
        results = self._model.listed(self.program.run(inputs), None)
        outputs: tuple[Any, ...] = base.namedtupledict("Outputs", self._model.output_names)(
            *results
        )
        return outputs


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`threads` is the one option."""
        require(cls.supports_device(device), f"the device is {device!r}; opweld runs on the CPU")
        source = OnnxSource(model)
        request = CompileRequest.of(source, {}, Options.of(threads=options.get("threads")))
        return Prepared(request.compile(), source.declaration)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """The inputs are in the node's order. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        require(len(inputs) == len(names), f"got {len(inputs)} inputs; the node takes {names}")
        given = map(onnx.numpy_helper.from_array, map(np.asarray, inputs), names)
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], node.op_type, [], outputs)
        arrays = {tensor.name: tensor for tensor in given}
        graph.input.extend(
            onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            for name, tensor in arrays.items()
        )
        version = options.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", version)])
        return cls.prepare(model, device, **options).run(dict(zip(names, inputs, strict=True)))
