"""A kernel that runs only at some sizes, so that a program can hold two plans for one op."""

from dataclasses import dataclass

from opweld.jit.values import Val
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class Conditional(Kernel):
    kernel: Kernel
    is_chosen: Dim  # 1 or 0
    condition: str  # the same in words

    @property
    def tasks(self) -> Dim:
        return self.kernel.tasks * self.is_chosen

    @property
    def scratch_bytes(self) -> Dim:
        return self.kernel.scratch_bytes

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.kernel.writes

    @property
    def operations(self) -> Dim:
        return self.kernel.operations * self.is_chosen

    def describe(self) -> str:
        return f"{self.kernel.describe()}, {self.condition}"

    def emit(self, frame: Frame, task: Val) -> None:
        self.kernel.emit(frame, task)
