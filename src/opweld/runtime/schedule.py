"""Run a list of kernels on raw addresses, outside any program."""

from collections.abc import Sequence

from opweld.jit.target import Target
from opweld.runtime.executor import Executor
from opweld.runtime.kernel import Kernel
from opweld.runtime.link import Linker
from opweld.tensor.memory import Buffer


class Schedule(Executor):
    """Links the kernels and loads the result. `run` takes the addresses of the `externals`."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        externals: Sequence[Buffer],
        target: Target,
        threads: int,
        flush_denormals: bool = True,
    ) -> None:
        linker = Linker(target=target, threads=threads, flush_denormals=flush_denormals)
        super().__init__(linker.link(kernels, externals))
