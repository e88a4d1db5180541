"""Link kernels into an `Executable`: compile them, number their arguments, and plan the arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opweld.jit.machine import Code
from opweld.jit.target import Target
from opweld.runtime.arena import plan_arena
from opweld.runtime.executable import Executable, Step, Temporary
from opweld.runtime.kernel import VIOLATION_REPORT, Kernel
from opweld.tensor.dims import Argument, Dim
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer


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
        steps = tuple(self._step(kernel, slots) for kernel in kernels)
        inner = [slot for slot in list(slots)[len(externals) :] if isinstance(slot, Buffer)]
        memory = {buffer: contents.get(buffer, buffer.data) for buffer in inner}
        in_arena = {b for b in inner if b.role == "temporary" and memory[b] is None}
        arena = plan_arena([[b for b in kernel.buffers if b in in_arena] for kernel in kernels])
        faults = (buffer for buffer in inner if buffer.role == "fault")
        return Executable(
            steps=steps,
            slot_count=len(slots),
            external_count=len(externals),
            sizes={slot: dim for dim, slot in slots.items() if not isinstance(dim, Buffer)},
            constants={slots[b]: array for b, array in memory.items() if array is not None},
            faults={slots[b]: self.fault_messages.get(b, b.label) for b in faults},
            arena=tuple(tuple(Temporary(slots[b], b.nbytes) for b in group) for group in arena),
            violation_report=slots.get(VIOLATION_REPORT),
            threads=self.threads,
            flush_denormals=self.flush_denormals,
        )

    def _step(self, kernel: Kernel, slots: "_Slots") -> Step:
        return Step(
            code=self.codes.get(kernel.fingerprint.text) or kernel.compile(self.target),
            slots=tuple(map(slots.of, kernel.parameters(self.target))),
            tasks=slots.of(kernel.tasks),
            scratch_bytes=kernel.scratch_bytes,
            kind=type(kernel).__name__,
            description=kernel.describe(),
            operations=kernel.operations,
            buffers=tuple((buffer.role, buffer.nbytes) for buffer in kernel.buffers),
        )


class _Slots(dict[Buffer | Dim, int]):
    """Numbers buffers and sizes in order of first use. Equal sizes share a slot."""

    def __init__(self, externals: Sequence[Buffer]) -> None:
        super().__init__({buffer: slot for slot, buffer in enumerate(externals)})

    def of(self, parameter: Buffer | Dim) -> int:
        key = parameter.value if isinstance(parameter, Argument) else parameter
        return self.setdefault(key, len(self))
