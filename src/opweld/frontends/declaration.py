"""What is known of an ONNX model without onnx."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from opweld.ir.graph import Key, TensorType


class Bundle(NamedTuple):
    """A model's files in memory, so that they can travel to another machine."""

    model: bytes | memoryview
    data: Mapping[str, bytes | memoryview]  # by the location that the model gives


class Declaration(NamedTuple):
    """What the file says of itself."""

    inputs: dict[Key, TensorType]
    outputs: dict[Key, TensorType]
    output_names: list[str]  # it may list one twice
    data_files: tuple[str, ...]

    def listed(self, results: Mapping[Key, Any], names: Sequence[str] | None) -> list[Any]:
        """An array of its own for each name, repeated or not. The default is the file's list."""
        unused = dict(results)
        return [
            unused.pop(name) if name in unused else deepcopy(results[name])
            for name in names or self.output_names
        ]
