"""The public graph, which is built from values or from ops on logical tensors.

A `ValueBuilder` or an `OpBuilder` collects what is added. Either gives both the IR, to compile, and
an `OpList`, to partition or save.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opweld.compiler.options import FPMATH_MODES
from opweld.compiler.pipeline import bind_constants
from opweld.compiler.specialization import Template
from opweld.display.flow import notebook_flow
from opweld.errors import InvalidError, OpweldError, UnsupportedError, blaming, require
from opweld.frontends.fixed_graph import FixedGraph
from opweld.frontends.onednn import json
from opweld.frontends.onednn.op_builder import OpBuilder
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation, make_operation
from opweld.frontends.onednn.partitions import Partition, partitions
from opweld.frontends.onednn.whole import (
    OpListTemplate,
    import_whole,
    needs_specializing,
    with_outputs,
)
from opweld.frontends.summary import GraphSummary, summarize_ops
from opweld.frontends.value_builder import ValueBuilder
from opweld.ir.graph import IRGraph, Key, Value
from opweld.ir.interpreter import run_reference
from opweld.ir.op import Op
from opweld.partition.registry import Fusion
from opweld.support.files import writing
from opweld.tensor.dtypes import Array
from opweld.tensor.logical import LogicalTensor

_MIXED = "a graph is built with input() and output(), or with add_op(), but not with both"


class Graph:
    """Name the inputs, apply ops to them, and name the outputs:

        graph = Graph()
        x = graph.input("x", ("batch", 784))
        graph.output("y", ops.ReLU()(x @ weights + bias))

    Or, as in oneDNN Graph, add ops on logical tensors in any order, with `add_op`.
    `fpmath_mode` permits arithmetic in a narrower type, and never demands it.
    """

    def __init__(
        self, engine: str = "cpu", *, fpmath_mode: str = "strict", fpmath_on_integers: bool = False
    ) -> None:
        if engine == "gpu":
            raise UnsupportedError("opweld has no GPU engine; use engine='cpu'")
        require(engine == "cpu", f"engine is {engine!r}; it must be 'cpu'")
        modes = ", ".join(FPMATH_MODES)
        require(fpmath_mode in FPMATH_MODES, f"fpmath_mode is {fpmath_mode!r}; use one of {modes}")
        self.fpmath_mode, self.fpmath_on_integers = fpmath_mode, bool(fpmath_on_integers)
        self._values, self._ops = ValueBuilder(), OpBuilder()  # at least one stays empty
        self._op_list: OpList | None = None  # once finalised

    def input(self, name: str, shape: Sequence[int | str], dtype: object = "f32") -> Value:
        """A size given as a string is chosen by each run. Equal strings mean equal sizes."""
        self._check_open(other=self._ops)
        return self._values.input(name, shape, dtype)

    def output(self, name: str, value: Value | Array) -> None:
        self._check_open(other=self._ops)
        self._values.output(name, value)

    def add_op(
        self,
        kind: str | Op,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        attrs: Mapping[str, Any] | None = None,
        *,
        id: int | None = None,
        name: str = "",
    ) -> Operation:
        """Check an op's rules, as far as they can be yet, and add it. `id` is new by default."""
        self._check_open(other=self._values)
        id = self._ops.next_id if id is None else id
        return self._ops.add(make_operation(id, name, kind, attrs or {}, inputs, outputs))

    def _check_open(self, other: ValueBuilder | OpBuilder) -> None:
        require(other.is_empty, _MIXED)
        require(self._op_list is None, "the graph is finalised, so nothing can be added to it")

    def finalize(self) -> None:
        """Refuse cycles, two producers of a tensor and two descriptions of one. Add no more."""
        self._op_list = self._as_op_list()

    @property
    def is_finalized(self) -> bool:
        return self._op_list is not None

    def _as_op_list(self) -> OpList:
        if self._op_list is not None:
            return self._op_list
        return self._ops.op_list() if self._values.is_empty else self._values.op_list()

    @property
    def ops(self) -> tuple[Operation, ...]:
        """Every op, producers first."""
        return tuple(self._as_op_list().ops)

    def partitions(
        self, policy: str = "fusion", *, fusions: Iterable[Fusion] | None = None
    ) -> list[Partition]:
        """Groups of ops, in an order that they can run in. "debug" gives each op its own."""
        fpmath = self.fpmath_mode, self.fpmath_on_integers
        return partitions(self._as_op_list(), policy, fusions, fpmath)

    def reference(self, inputs: Mapping[Key, object]) -> dict[Key, Array]:
        """The outputs by NumPy, op by op in double precision: slow, but plainly right."""
        return run_reference(self.to_ir(inputs), inputs)

    def to_ir(self, constants: Mapping[Key, object] | None = None) -> IRGraph:
        """`constants` give the sizes and the attributes that depend on them."""
        if self._ops.is_empty:
            return self._values.to_ir()
        return import_whole(self._as_op_list(), constants if isinstance(constants, Mapping) else {})

    def to_source(
        self, constants: Mapping[Key, object], outputs: Sequence[Key] | None = None
    ) -> tuple[Template, Mapping[Key, object]]:
        """What to compile, and the constants that are still to be bound."""
        if not self._ops.is_empty and needs_specializing(op_list := self._as_op_list()):
            return OpListTemplate(op_list, outputs), constants
        return FixedGraph(
            bind_constants(with_outputs(self.to_ir(constants), outputs), constants)
        ), {}

    @classmethod
    def loads(cls, text: str | bytes) -> Graph:
        """A finalised graph from oneDNN's Graph JSON."""
        found = json.read(text)
        graph = cls(fpmath_mode=found.fpmath_mode, fpmath_on_integers=found.fpmath_on_integers)
        for position, operation in enumerate(found.ops):
            with blaming(f"graph[{position}]"):
                graph._ops.add(operation)
        graph.finalize()
        return graph

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Graph:
        with blaming(os.fspath(path)):
            try:
                with Path(path).open("rb") as file:
                    data = file.read(json.MOST_BYTES + 1)
            except OSError as error:
                raise InvalidError(f"cannot read it: {error.strerror}") from None
            return cls.loads(data)

    def dumps(self) -> str:
        """The graph as oneDNN's Graph JSON, which holds no data: constants become inputs."""
        return json.write(self._as_op_list(), self.fpmath_mode, self.fpmath_on_integers)

    def save(self, path: str | os.PathLike[str]) -> None:
        with writing(path) as file:
            file.write(self.dumps().encode())

    def __repr__(self) -> str:
        return f"<opweld.Graph: {self._summary().heading}>"

    def _repr_html_(self) -> str:
        return notebook_flow(*self._summary())

    def _summary(self) -> GraphSummary:
        """A graph that is still being built, or is wrong, can be looked at too."""
        try:
            return (
                self._values.summary() if self._ops.is_empty else summarize_ops(self._as_op_list())
            )
        except OpweldError as error:
            return GraphSummary(f"not valid, since {error}", [])

    def __eq__(self, other: object) -> bool:
        """The same ops on the same logical tensors, and one `fpmath_mode`. Data is not compared."""
        return isinstance(other, Graph) and self._compared() == other._compared()

    def _compared(self) -> object:
        return self.ops, self.fpmath_mode, self.fpmath_on_integers


def source_from_files(
    kind: str, files: Mapping[str, memoryview], outputs: Sequence[Key] | None
) -> Template:
    """The graph in a saved program."""
    if kind == "graph":
        return FixedGraph.from_files(files)
    return Graph.loads(bytes(files[""])).to_source({}, outputs)[0]
