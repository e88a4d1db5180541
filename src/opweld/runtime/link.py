"""Link kernels into an `Executable`: compile them, number their arguments, and plan the arena."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opweld.jit.code import Code
from opweld.jit.target import Target
from opweld.runtime.arena import plan_arena
from opweld.runtime.arrays import ALIGNMENT
from opweld.runtime.executable import THREADS, Executable, Launch, MemoryPlan, Step
from opweld.runtime.kernel import VIOLATION_REPORT, Kernel
from opweld.runtime.scheduler import scheduler_code
from opweld.runtime.size_assembler import Opcode, SizeAssembler
from opweld.runtime.size_program import SizeProgram
from opweld.runtime.structures import counter_words
from opweld.support.deferred import Deferred
from opweld.tensor.dims import Argument, Dim
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer
from opweld.tensor.size_text import sized_text


@dataclass(frozen=True, kw_only=True)
class Linker:
    target: Target
    threads: int
    flush_denormals: bool = True
    codes: Mapping[str, Code] = field(default_factory=dict)  # compiled already, by fingerprint
    fault_messages: Mapping[Buffer, str] = field(default_factory=dict)  # in place of their labels

    def link(
        self,
        kernels: Sequence[Kernel],
        externals: Sequence[Buffer],
        contents: Mapping[Buffer, Array] | None = None,
    ) -> Executable:
        """`contents` gives some buffers other memory than their own data or the arena."""
        contents, slots = contents or {}, _Slots(externals)
        launches = tuple(self._launch(kernel, slots) for kernel in kernels)
        inner = [slot for slot in list(slots)[len(externals) :] if isinstance(slot, Buffer)]
        memory = {buffer: contents.get(buffer, buffer.data) for buffer in inner}
        in_arena = {b for b in inner if b.role == "temporary" and memory[b] is None}
        arena = plan_arena([[b for b in kernel.buffers if b in in_arena] for kernel in kernels])
        faults = (buffer for buffer in inner if buffer.role == "fault")
        sizes = {slot: dim for dim, slot in slots.items() if not isinstance(dim, Buffer)}
        return Executable(
            launches=launches,
            steps=Deferred(tuple(map(_step, kernels))),
            scheduler=scheduler_code(self.target),
            slot_count=len(slots),
            external_count=len(externals),
            sizes=self._size_program(kernels, sizes.values(), arena),
            size_slots=tuple(sizes),
            arena_slots=tuple(slots[buffer] for group in arena for buffer in group),
            constants={slots[b]: array for b, array in memory.items() if array is not None},
            faults={slots[b]: self.fault_messages.get(b, b.label) for b in faults},
            violation_report=slots.get(VIOLATION_REPORT),
            threads=self.threads,
            flush_denormals=self.flush_denormals,
        )

    def _size_program(
        self, kernels: Sequence[Kernel], sizes: Iterable[Dim], arena: Sequence[Sequence[Buffer]]
    ) -> SizeProgram:
        """The temporaries of each group of the arena share their memory."""
        code = SizeAssembler()

        def room_for(byte_counts: Iterable[Dim]) -> int:
            most = code.fold(Opcode.MAX, [0, *byte_counts])
            padded = code.apply(Opcode.ADD, most, code.of(ALIGNMENT - 1))
            return code.apply(Opcode.AND, padded, code.of(-ALIGNMENT))

        most_tasks = code.fold(Opcode.MAX, [1, *(kernel.tasks for kernel in kernels)])
        threads = code.apply(Opcode.MIN, most_tasks, code.of(THREADS))
        counters = code.of(8 * counter_words(code.named(threads)))
        scratch = room_for(kernel.scratch_bytes for kernel in kernels)
        end = code.apply(Opcode.ADD, counters, code.apply(Opcode.MUL, threads, scratch))
        offsets = []
        for group in arena:
            offsets += [end] * len(group)
            end = code.apply(Opcode.ADD, end, room_for(buffer.nbytes for buffer in group))
        plan = MemoryPlan(threads, counter_bytes=counters, scratch_bytes=scratch, nbytes=end)
        return code.program([*plan, *map(code.of, sizes), *offsets], self.target)

    def _launch(self, kernel: Kernel, slots: "_Slots") -> Launch:
        return Launch(
            code=self.codes.get(kernel.fingerprint.text) or kernel.compile(self.target),
            slots=tuple(map(slots.of, kernel.parameters(self.target))),
            tasks=slots.of(kernel.tasks),
        )


def _step(kernel: Kernel) -> Step:
    return Step(
        kind=type(kernel).__name__,
        description=sized_text(kernel.describe),
        operations=kernel.operations,
        buffers=tuple((buffer.role, buffer.nbytes) for buffer in kernel.buffers),
        scratch_bytes=kernel.scratch_bytes,
    )


class _Slots(dict[Buffer | Dim, int]):
    """Numbers buffers and sizes in order of first use. Equal sizes share a slot."""

    def __init__(self, externals: Sequence[Buffer]) -> None:
        super().__init__({buffer: slot for slot, buffer in enumerate(externals)})

    def of(self, parameter: Buffer | Dim) -> int:
        key = parameter.value if isinstance(parameter, Argument) else parameter
        return self.setdefault(key, len(self))
