"""What a model becomes for given inputs: the reference to check its program by."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opweld.compiler.block_program import BlockProgram
from opweld.compiler.options import Options
from opweld.compiler.specialization import Specialization, check_declared, most_general
from opweld.compiler.verify import Verdict, tolerance_for, verify_graph
from opweld.control.blocks import Block, Environment, HostOp
from opweld.control.segments import Compute
from opweld.errors import InvalidError
from opweld.frontends.sources import request_for
from opweld.ir.containers import Container
from opweld.ir.graph import IRGraph, Key, TensorType
from opweld.ir.interpreter import run_reference
from opweld.ir.signature import Signature, where_it_fails
from opweld.partition.registry import Fusion, chosen
from opweld.tensor.dims import SymbolValues
from opweld.tensor.dtypes import Array


class Operands(NamedTuple):
    inputs: Mapping[Key, object]
    sizes: SymbolValues


@dataclass(frozen=True)
class Instance:
    graphs: dict[IRGraph, Operands]  # each that runs, with what it is last given
    outputs: Callable[[], dict[Key, Array]]  # by the NumPy reference

    @property
    def tolerance(self) -> float:
        return max(map(tolerance_for, self.graphs), default=0.0)

    def verify(
        self, fusions: Iterable[Fusion] | None, tolerance: float | None, threads: int | None = None
    ) -> Verdict:
        """That on the first graph that is wrong, or else the one with the largest error."""
        verdicts, fusions = [], chosen(fusions)
        for graph, (inputs, sizes) in self.graphs.items():
            verdicts.append(verify_graph(graph, inputs, fusions, tolerance, threads, sizes))
            if not verdicts[-1]:
                return verdicts[-1]
        return max(verdicts, key=lambda verdict: verdict.error, default=Verdict(0.0, 0.0))


def input_types(source: object) -> dict[Key, TensorType]:
    request, _ = request_for(source, {}, Options())
    return {k: kind for k, kind in request.source.inputs.items() if k not in request.constants}


def instance(source: object, inputs: Mapping[Key, object], seed: int = 0) -> Instance:
    """Of the most general form of the model that takes these inputs."""
    (model, constants, *_), _ = request_for(source, {}, Options())
    if not model.can_specialize and isinstance(graph := model.graph({}, {}, {}), IRGraph):
        return _of_graph(graph, inputs)
    types = {key: kind for key, kind in model.inputs.items() if key not in constants}
    given = dict(zip(types, Signature.of(types).arrays(inputs), strict=True))

    def attempt(known: Specialization) -> Instance:
        try:
            code = model.graph(known.shapes, constants | known.values, known.pins)
        except InvalidError as error:
            if not known.shapes:
                raise
            raise InvalidError(f"{where_it_fails(known.shapes)}{error}") from None
        read = {key: given[key] for key in code.inputs}
        return _of_block(code, read, seed) if isinstance(code, Block) else _of_graph(code, read)

    arrays = {k: x for k, x in given.items() if not isinstance(model.inputs[k], Container)}
    for key, array in arrays.items():
        check_declared(key, array, types[key])
    return most_general(attempt, arrays, model.inputs)


def _of_graph(graph: IRGraph, inputs: Mapping[Key, object]) -> Instance:
    _, sizes = Signature(graph).accept(inputs)
    return Instance({graph: Operands(inputs, sizes)}, lambda: run_reference(graph, inputs))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Recorded(Compute):
    graphs: dict[IRGraph, Operands]

    def run(self, environment: Environment, operands: list[Any]) -> Sequence[Any]:
        feed = dict(zip(self.graph.inputs, operands, strict=True))
        self.graphs[self.graph] = Operands(feed, dict(environment.sizes))
        return super().run(environment, operands)


def _of_block(block: Block, inputs: Mapping[Key, object], seed: int) -> Instance:
    """Only running it shows which graphs run."""
    graphs: dict[IRGraph, Operands] = {}

    def recorded(op: HostOp) -> HostOp:
        return _Recorded(graph=op.graph, graphs=graphs) if isinstance(op, Compute) else op

    outputs = BlockProgram(block.mapped(recorded)).run(inputs, random_stream=(seed, 0))
    return Instance(graphs, lambda: outputs)
