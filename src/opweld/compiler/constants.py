"""Run the kernels that read only constants once, while compiling. This packs the weights."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from opweld.analysis.constants import ConstantAnalysis
from opweld.runtime.arrays import aligned, aligned_bytes
from opweld.runtime.executor import Executor
from opweld.runtime.kernel import Kernel
from opweld.runtime.link import Linker
from opweld.tensor.dims import Argument, Atom, Symbol, atoms_of, static
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer
from opweld.tensor.owners import file_of, may_change

BATCH_BYTES = 32 << 20  # of weights in a file, after which their pages are given back


def split_constant(kernels: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels to run once, and those to run every time."""
    # A buffer may have several writers, as a Concat's does. Its contents depend on every kernel
    # that uses it up to the last of those, so if one of them runs every time, all must.
    last_writer = {buffer: i for i, kernel in enumerate(kernels) for buffer in kernel.writes}
    makers = defaultdict[Buffer, list[int]](list)
    for i, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if i <= last_writer.get(buffer, -1):
                makers[buffer].append(i)

    def sources(i: int) -> list[int] | None:
        if any(map(_is_given_at_run_time, kernels[i].arguments)):
            return None
        return [maker for buffer in kernels[i].buffers for maker in makers[buffer]]

    is_constant = ConstantAnalysis[int](sources, {})
    once = [kernel for i, kernel in enumerate(kernels) if is_constant(i)]
    return once, [kernel for i, kernel in enumerate(kernels) if not is_constant(i)]


def _is_given_at_run_time(argument: Buffer | Atom) -> bool:
    if isinstance(argument, Buffer):
        return argument.role == "external" or not isinstance(argument.nbytes, int)
    value = argument.value if isinstance(argument, Argument) else argument
    return any(isinstance(atom, Symbol) for atom in atoms_of(value))


def precompute(
    once: Sequence[Kernel], always: Sequence[Kernel], linker: Linker
) -> dict[Buffer, Array]:
    """Run `once`. Returns the contents of its results that `always` reads, and copies of those
    constants that the caller could still change."""
    read = dict.fromkeys(buffer for kernel in always for buffer in kernel.buffers)
    written = {buffer for kernel in once for buffer in kernel.writes}
    results = _allocated([buffer for buffer in read if buffer in written])
    for batch in _batches(once, results):
        Executor(linker.link(batch, (), results)).run((), {})
        for file in {file_of(buffer.data) for kernel in batch for buffer in kernel.buffers}:
            if file is not None:
                file.release()
    copies = {b: b.data.copy() for b in read if b.data is not None and may_change(b.data)}
    return results | copies


def _allocated(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    """One block, in order of use, which is large enough for the system to give it huge pages."""
    memory = aligned_bytes(sum(aligned(static(buffer.nbytes)) for buffer in buffers))
    parts, start = {}, 0
    for buffer in buffers:
        parts[buffer] = memory[start : start + static(buffer.nbytes)]
        start += aligned(static(buffer.nbytes))
    return parts


def _batches(kernels: Sequence[Kernel], results: Container[Buffer]) -> Iterator[Sequence[Kernel]]:
    """Runs of kernels that share no temporary, so that no model is held both raw and packed."""
    last_use = {
        buffer: i
        for i, kernel in enumerate(kernels)
        for buffer in kernel.buffers
        if buffer.role == "temporary" and buffer not in results
    }
    start = reach = size = 0
    for i, kernel in enumerate(kernels):
        reach = max([reach, *(last_use.get(buffer, 0) for buffer in kernel.buffers)])
        size += sum(static(b.nbytes) for b in kernel.buffers if file_of(b.data) is not None)
        if (size >= BATCH_BYTES and reach <= i) or i == len(kernels) - 1:
            yield kernels[start : i + 1]
            start, size = i + 1, 0
