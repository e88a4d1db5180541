"""A partition, compiled for one description of its ports.

Some data is needed before code can run: constants are packed, and an input that stands for an
attribute fixes shapes. Both arrive only with `execute`, which finds or makes the program for them.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.options import Options
from opweld.compiler.pipeline import compile_graph
from opweld.compiler.program_cache import ProgramCache
from opweld.errors import InvalidError, require
from opweld.frontends.onednn.execution import ports
from opweld.frontends.onednn.execution.buffers import PortBuffer, is_flat
from opweld.frontends.onednn.importer import import_op_list
from opweld.frontends.onednn.operation import Operation, attribute_inputs
from opweld.ir.graph import IRGraph, Key
from opweld.ir.op import Pointwise
from opweld.jit.cache import covers
from opweld.runtime.arrays import address_of
from opweld.runtime.limits import thread_count
from opweld.tensor.dtypes import Array
from opweld.tensor.logical import LogicalTensor

SMALL_BYTES = 256  # scales and the like are often made anew for each call, so compare their values
PROGRAM_BYTES = 64 << 10  # roughly what a program costs, whatever its constants

compiled_cache = ProgramCache["Plan"](1024)  # entries; oneDNN's default too
constant_cache = ProgramCache[tuple[CompiledProgram, object]](1 << 30, patience=60)  # bytes


class Plan:
    """The graph and the program for one description of the ports and one set of attributes."""

    def __init__(
        self,
        ops: Sequence[Operation],
        inputs: ports.Ports,
        outputs: ports.Ports,
        attributes: Mapping[Key, Array],
        options: Options,
    ) -> None:
        threads = thread_count(options.threads)
        graph = import_op_list(ports.body(ops, inputs, outputs), attributes)
        self._graph, self._options = ports.with_chosen_layouts(graph, outputs), options
        self.outputs = {
            id: PortBuffer(ports.resolved(tensor, self._graph), threads, written=True)
            for id, tensor in outputs.items()
        }
        self.in_place = _in_place(self._graph, inputs, outputs)
        self.program = self._compiled({})

    def _compiled(self, constants: Mapping[Key, Array]) -> CompiledProgram:
        program = compile_graph(
            self._graph, constants, self._options.threads, options=self._options
        )
        pairs = frozenset(self.in_place)
        return CompiledProgram(program.interface, program.executor, program.notes, in_place=pairs)

    def packed(
        self, constants: Mapping[Key, Array], elements: Callable[..., Mapping[Key, Array]]
    ) -> CompiledProgram:
        """The program with these constants packed, or the plain one if the cache has no room.

        They are the caller's data, which `elements` converts only if the cache lacks them.
        """
        key = (self, *map(_constant_key, constants.values()))
        if found := constant_cache.get(key):
            return found[0]
        cost = PROGRAM_BYTES + sum(array.nbytes for array in constants.values())
        if not constant_cache.make_room(cost):
            return self.program
        program = self._compiled(elements(constants.keys(), constants))
        # The entry holds the arrays, so that no others can take their addresses.
        return constant_cache.put(key, (program, constants), cost)[0]


def _constant_key(array: Array) -> Hashable:
    """A constant's part of a cache key."""
    known = array.tobytes() if array.nbytes <= SMALL_BYTES else (address_of(array), array.strides)
    return known, array.dtype


def _in_place(graph: IRGraph, inputs: ports.Ports, outputs: ports.Ports) -> list[tuple[int, int]]:
    """The pairs of an input and an output that may share memory.

    Only pointwise ops surely read each element before they write it, and never again.
    """
    if len(outputs) != 1 or not all(isinstance(node.op, Pointwise) for node in graph.nodes):
        return []
    dst = ports.resolved(next(iter(outputs.values())), graph)
    return [
        (id, dst.id)
        for id, src in inputs.items()
        if src.property in ("undef", "variable") and src.layout == dst.layout and not is_flat(src)
    ]


class CompiledPartition:
    """Made by `Partition.compile`. Any number of threads may execute it at once."""

    def __init__(
        self,
        ops: tuple[Operation, ...],
        inputs: ports.Ports,
        outputs: ports.Ports,
        options: Options,
    ) -> None:
        self._ops, self._inputs, self._outputs, self._options = ops, inputs, outputs, options
        threads = thread_count(options.threads)
        self._reads = {
            id: PortBuffer(tensor, threads, written=False) for id, tensor in inputs.items()
        }
        # A blocked buffer is reordered for each execution.
        constant = (id for id, tensor in inputs.items() if tensor.property == "constant")
        self._constants = [id for id in constant if not self._reads[id].flat]
        self._attributes = [op.inputs[at].id for op in ops for at in attribute_inputs(op)]
        # A user's op may read globals that change between compiles, so its plans are not shared.
        self._owner = None if all(covers(type(op.op)) for op in ops) else object()
        self._plan = None if self._attributes else self._planned({})

    def _planned(self, attributes: Mapping[Key, Array]) -> Plan:
        described = [tuple(vars(t).values()) for t in (self._inputs | self._outputs).values()]
        values = [array.tobytes() for array in attributes.values()]
        key = (self._ops, self._owner, self._options, *described, *values)
        if plan := compiled_cache.get(key):
            return plan
        plan = Plan(self._ops, self._inputs, self._outputs, attributes, self._options)
        return compiled_cache.put(key, plan)

    @property
    def inputs(self) -> tuple[LogicalTensor, ...]:
        return tuple(self._inputs.values())

    @property
    def outputs(self) -> tuple[LogicalTensor, ...]:
        """With their shapes and layouts, unless these depend on the values of an input."""
        if self._plan is None:
            return tuple(self._outputs.values())
        return tuple(port.tensor for port in self._plan.outputs.values())

    @property
    def inplace_ports(self) -> list[tuple[int, int]]:
        """Pairs of an input's id and an output's id that may be given the same array."""
        return list(self._plan.in_place) if self._plan else []

    def query(self, id: int) -> LogicalTensor:
        """The port with this id."""
        found = {tensor.id: tensor for tensor in (*self.inputs, *self.outputs)}
        require(id in found, f"tensor {id!r} is not a port; they are {list(found)}")
        return found[id]

    def execute(
        self,
        inputs: Mapping[int, Any] | Sequence[Any],
        outputs: Mapping[int, Any] | Sequence[Any] | None = None,
    ) -> dict[int, Any]:
        """Run on arrays, listed in the order of the ports or keyed by id, and return the outputs.

        A dict may hold other tensors too. Outputs that are not given are allocated.
        """
        given = _by_id(inputs, self._inputs, "input")
        out = {} if outputs is None else _by_id(outputs, self._outputs, "output")
        if missing := [id for id in self._inputs if id not in given]:
            raise InvalidError(f"there is no array for input '{self._inputs[missing[0]]}'")
        arrays: dict[Key, Array] = {id: port.read(given[id]) for id, port in self._reads.items()}
        plan = self._plan or self._planned(self._elements(self._attributes, arrays))
        program = plan.program
        if self._constants:
            program = plan.packed({id: arrays[id] for id in self._constants}, self._elements)
        targets = {id: port.target(out[id]) for id, port in plan.outputs.items() if id in out}
        direct = {id: data for id, data in targets.items() if plan.outputs[id].is_direct(data)}
        results = program.run(self._elements(program.inputs, arrays), direct)
        results = {
            id: port.write(results[id], targets.get(id)) for id, port in plan.outputs.items()
        }
        return {id: out.get(id, array) for id, array in results.items()}

    def _elements(self, ids: Iterable[Any], data: Mapping[Key, Array]) -> dict[Key, Array]:
        return {id: self._reads[id].elements(data[id]) for id in ids}

    def explain(self) -> str:
        """The kernels, as they are when no constant is packed."""
        return self._plan.program.explain() if self._plan else "compiled when it is executed"

    def __repr__(self) -> str:
        return f"<CompiledPartition {list(self.inputs)} -> {list(self.outputs)}>"


def _by_id(given: object, ports: ports.Ports, noun: str) -> Mapping[int, Any]:
    if isinstance(given, Mapping):
        return given
    if not isinstance(given, list | tuple) or len(given) != len(ports):
        raise InvalidError(
            f"{noun}s must be a list of {len(ports)} arrays, for the tensors {list(ports)}, "
            "or a dict from ids to arrays"
        )
    return dict(zip(ports, given, strict=True))
