"""Run the kernels that read only constants once, while compiling: so weights are packed."""

from collections.abc import Iterator, Sequence

from opweld.jit.target import Target
from opweld.runtime.arrays import address_of, aligned, aligned_bytes
from opweld.runtime.kernel import Kernel
from opweld.runtime.schedule import Schedule
from opweld.tensor.dims import Argument, Atom, Symbol, atoms_of, static
from opweld.tensor.memory import Buffer
from opweld.tensor.owners import file_of, may_change

BATCH_BYTES = 32 << 20  # of weights in a file, after which their pages are given back


def split_constant(kernels: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels to run once, and those to run every time."""
    last_writer = {buffer: i for i, kernel in enumerate(kernels) for buffer in kernel.writes}
    # The buffers whose contents never change. Each is taken to be one until it is found to vary.
    fixed = {b for b in last_writer if b.role == "temporary" and isinstance(b.nbytes, int)}

    def is_fixed(argument: Buffer | Atom) -> bool:
        if isinstance(argument, Buffer):
            return argument in fixed or argument.role in ("constant", "fault")
        value = argument.value if isinstance(argument, Argument) else argument
        return not any(isinstance(atom, Symbol) for atom in atoms_of(value))

    def runs_once(kernel: Kernel) -> bool:
        return fixed.issuperset(kernel.writes) and all(map(is_fixed, kernel.arguments))

    # A buffer may have several writers, as a Concat's does. If one runs every time, all must.
    count = None
    while count != len(fixed):
        count = len(fixed)
        for i, kernel in enumerate(kernels):
            if not runs_once(kernel):
                fixed.difference_update(b for b in kernel.buffers if last_writer.get(b, -1) >= i)
    return [k for k in kernels if runs_once(k)], [k for k in kernels if not runs_once(k)]


def precompute(
    once: Sequence[Kernel], always: Sequence[Kernel], target: Target, threads: int
) -> None:
    """Run `once`, and turn those of its results that `always` reads into constants."""
    read = dict.fromkeys(buffer for kernel in always for buffer in kernel.buffers)
    written = {buffer for kernel in once for buffer in kernel.writes}
    kept = [buffer for buffer in read if buffer in written]
    for buffer in read:
        if buffer.data is not None and may_change(buffer.data):
            buffer.data = buffer.data.copy()
    # One block, in order of use, is large enough for the system to give it huge pages.
    memory, start = aligned_bytes(sum(aligned(static(b.nbytes)) for b in kept)), 0
    addresses = []
    for buffer in kept:
        buffer.role, buffer.data = "constant", memory[start : start + static(buffer.nbytes)]
        addresses.append(address_of(buffer.data))
        start += aligned(buffer.data.size)
    for batch in _batches(once):
        Schedule(batch, kept, target, threads).run(addresses, {})
        for file in {file_of(buffer.data) for kernel in batch for buffer in kernel.buffers}:
            if file is not None:
                file.release()


def _batches(kernels: Sequence[Kernel]) -> Iterator[Sequence[Kernel]]:
    """Runs of kernels that share no temporary, so that no model is held both raw and packed."""
    last = {b: i for i, k in enumerate(kernels) for b in k.buffers if b.role == "temporary"}
    start = reach = size = 0
    for i, kernel in enumerate(kernels):
        reach = max([reach, *(last.get(buffer, 0) for buffer in kernel.buffers)])
        size += sum(static(b.nbytes) for b in kernel.buffers if file_of(b.data) is not None)
        if (size >= BATCH_BYTES and reach <= i) or i == len(kernels) - 1:
            yield kernels[start : i + 1]
            start, size = i + 1, 0
