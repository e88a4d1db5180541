"""Run the kernels that read only constants once, while compiling. This packs the weights."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from opweld.analysis.constants import ConstantAnalysis
from opweld.compiler.weight_pool import HeldArrays, WeightPool
from opweld.runtime.arrays import ALIGNMENT, aligned, aligned_bytes
from opweld.runtime.executor import Executor
from opweld.runtime.kernel import Kernel
from opweld.runtime.link import Linker
from opweld.tensor.dims import Argument, Atom, Symbol, atoms_of, static
from opweld.tensor.dtypes import Array
from opweld.tensor.memory import Buffer
from opweld.tensor.owners import file_of, may_change

LARGEST_ELEMENT = 8  # bytes
BATCH_BYTES = 32 << 20  # of weights, after which a file's pages and any duplicates are given back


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
    once: Sequence[Kernel], always: Sequence[Kernel], linker: Linker, pool: WeightPool
) -> dict[Buffer, Array]:
    """Run `once`. Returns the contents of the constants that `always` reads, as bytes. Any that
    the pool holds already are shared."""
    read = dict.fromkeys(buffer for kernel in always for buffer in kernel.buffers)
    written = {buffer for kernel in once for buffer in kernel.writes}
    with pool.packing() as held:
        contents = _packed(once, [buffer for buffer in read if buffer in written], linker, held)
        raw = {b: b.data.view(np.uint8) for b in read if b.data is not None}
        contents |= {b: _unpacked(data, held) for b, data in raw.items() if file_of(data) is None}
        held.added += contents.values()
    return raw | contents


def _packed(
    once: Sequence[Kernel], wanted: Sequence[Buffer], linker: Linker, held: HeldArrays
) -> dict[Buffer, Array]:
    """A first program keeps all its results, so they share one block. A later one has a block for
    each batch, which it drops if it finds duplicates there."""
    results = _allocated(wanted) if held.is_empty else {}
    for batch in _batches(once, set(wanted)):
        written = {buffer for kernel in batch for buffer in kernel.writes} - results.keys()
        fresh = _allocated([buffer for buffer in wanted if buffer in written])
        Executor(linker.link(batch, (), results | fresh)).run((), {})
        for file in {file_of(buffer.data) for kernel in batch for buffer in kernel.buffers}:
            if file is not None:
                file.release()
        results |= _deduplicated(fresh, held)
    return results


def _deduplicated(fresh: Mapping[Buffer, Array], held: HeldArrays) -> Mapping[Buffer, Array]:
    """If any are held already, the others move to a smaller block, so that this one is freed."""
    shared = {b: x for b, array in fresh.items() if (x := held.find(array, ALIGNMENT)) is not None}
    if not shared:
        return fresh
    moved = _allocated([buffer for buffer in fresh if buffer not in shared])
    for buffer, array in moved.items():
        array[:] = fresh[buffer]
    return shared | moved


def _unpacked(data: Array, held: HeldArrays) -> Array:
    """A constant that kernels read as it is. It is copied if the caller could still change it."""
    if (found := held.find(data, LARGEST_ELEMENT)) is not None:
        return found
    return data.copy() if may_change(data) else data


def _allocated(buffers: Sequence[Buffer]) -> dict[Buffer, Array]:
    """One block, in order of use, which is large enough for the system to give it huge pages."""
    memory = aligned_bytes(sum(aligned(static(buffer.nbytes)) for buffer in buffers))
    parts, start = {}, 0
    for buffer in buffers:
        parts[buffer] = memory[start : start + static(buffer.nbytes)]
        parts[buffer][-ALIGNMENT:] = 0  # no kernel writes the slack at the end, but it is compared
        start += aligned(static(buffer.nbytes))
    return parts


def _batches(kernels: Sequence[Kernel], results: Container[Buffer]) -> Iterator[Sequence[Kernel]]:
    """Runs of kernels that share no temporary and finish their results, so that no model is held
    both raw and packed, or packed twice."""
    last_use = {
        buffer: i
        for i, kernel in enumerate(kernels)
        for buffer in kernel.buffers
        if buffer.role == "temporary" and (buffer not in results or buffer in kernel.writes)
    }
    start = reach = mapped = packed = 0
    for i, kernel in enumerate(kernels):
        reach = max([reach, *(last_use.get(buffer, 0) for buffer in kernel.buffers)])
        mapped += sum(static(b.nbytes) for b in kernel.buffers if file_of(b.data) is not None)
        packed += sum(static(b.nbytes) for b in set(kernel.writes) if b in results)
        if (max(mapped, packed) >= BATCH_BYTES and reach <= i) or i == len(kernels) - 1:
            yield kernels[start : i + 1]
            start, mapped, packed = i + 1, 0, 0
