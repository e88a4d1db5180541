"""Partitions: the groups of ops that a caller compiles and runs one at a time."""

import itertools
from collections.abc import Iterable, Sequence

from opweld.compiler.options import Options
from opweld.errors import UnsupportedError, blaming, require
from opweld.frontends.onednn.dump import dump_graph, dump_subgraph
from opweld.frontends.onednn.execution import ports
from opweld.frontends.onednn.execution.compiled import CompiledPartition
from opweld.frontends.onednn.op_list import OpList
from opweld.frontends.onednn.operation import Operation
from opweld.frontends.onednn.provisional import provisional_graph
from opweld.partition.driver import partition
from opweld.partition.registry import Fusion
from opweld.runtime.limits import thread_count
from opweld.tensor.logical import LogicalTensor

POLICIES = ("fusion", "debug")

_ids = itertools.count()


class Partition:
    """`inputs` and `outputs` are its ports. The caller runs one that is not `supported`."""

    def __init__(
        self, ops: Sequence[Operation], whole: OpList, kind: str, fpmath: tuple[str, bool]
    ) -> None:
        self.id, self.ops, self.kind = next(_ids), tuple(ops), kind
        self._fpmath = fpmath  # the mode, and whether it applies to integers
        self.supported = all(op.kind != "Wildcard" for op in ops)
        inside = {op.id for op in ops}
        made = dict.fromkeys(tensor.id for op in ops for tensor in op.outputs)
        read = dict.fromkeys(tensor.id for op in ops for tensor in op.inputs)

        def leaves(id: int) -> bool:
            return id not in read or any(op.id not in inside for op in whole.readers[id])

        self.inputs = tuple(whole.tensors[id] for id in read if id not in made)
        self.outputs = tuple(whole.tensors[id] for id in made if leaves(id))

    def compile(
        self,
        inputs: Sequence[LogicalTensor] = (),
        outputs: Sequence[LogicalTensor] = (),
        *,
        threads: int | None = None,
    ) -> CompiledPartition:
        """Generate code for these descriptions of the ports. The graph's stand for the others.

        Inputs need concrete shapes. Outputs may leave theirs unknown, and their layouts "any".
        """
        if not self.supported:
            raise UnsupportedError(f"{self.ops[0]} stands for an op that you must run yourself")
        with blaming(f"partition {self.id}"):
            reads = ports.concrete_inputs(self.inputs, inputs)
            reshaped = not all(t.admits(reads[t.id].shape or ()) for t in self.inputs)
            writes = ports.wanted_outputs(self.outputs, outputs, reshaped)
            options = Options(threads=thread_count(threads), fpmath_mode=self._fpmath[0])
            dump_subgraph(self.id, self.ops, reads, writes, self._fpmath)
            return CompiledPartition(self.ops, reads, writes, options)

    def __repr__(self) -> str:
        note = "" if self.supported else ", unsupported"
        return f"<Partition {self.id}: {' + '.join(op.kind for op in self.ops)}{note}>"


def partitions(
    op_list: OpList, policy: str, fusions: Iterable[Fusion] | None, fpmath: tuple[str, bool]
) -> list[Partition]:
    """Every op in exactly one partition, producers first."""
    require(policy in POLICIES, f"policy is {policy!r}; it must be 'fusion' or 'debug'")
    by_id: dict[int | None, Operation] = {op.id: op for op in op_list.ops}
    found = []
    for part in partition(provisional_graph(op_list), [] if policy == "debug" else fusions):
        ops = [by_id[node.id] for node in part.nodes]
        found.append((ops, part.fusion.kind if part.fusion else "undef"))
    found += [([op], "undef") for op in op_list.ops if not op.outputs]
    parts = [Partition(ops, op_list, kind, fpmath) for ops, kind in found]
    dump_graph(op_list, map(_described, parts), fpmath)
    return parts


def _described(part: Partition) -> dict[str, object]:
    return {
        "id": part.id,
        "kind": part.kind,
        "supported": part.supported,
        "ops": [op.id for op in part.ops],
        "inputs": [tensor.id for tensor in part.inputs],
        "outputs": [tensor.id for tensor in part.outputs],
    }
