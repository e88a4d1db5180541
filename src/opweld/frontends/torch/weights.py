"""Decide when a model's weights may be packed, and notice when they change.

torch hands the weights over anew on each call, and every instance of a module shares one graph. So
each set of weights gets its own packed programs, for as long as it is unchanged. Weights that have
just changed may well change again, so they run unpacked until they have been steady for a while.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from opweld.compiler.compiled_program import CompiledProgram
from opweld.compiler.program_cache import ProgramCache
from opweld.frontends.torch.tensors import array_at
from opweld.runtime.limits import MOST_THREADS
from opweld.tensor.dtypes import u8

STEADY_CALLS = 16  # packing a model takes about as long as this many unpacked runs lose
# Elements of each tensor whose bits are compared on every call. `.data` and batch norm's running
# statistics are written without a new version, but mostly as a whole. Each costs a cache miss.
SAMPLES = 8


def programs_by_threads() -> ProgramCache[CompiledProgram]:
    """For one set of weights, with room for every thread count that torch may be set to."""
    return ProgramCache(MOST_THREADS)


class Snapshot:
    """One set of weights as they were when first seen, and the programs that have them packed."""

    def __init__(self, weights: Sequence[torch.Tensor], calls: int, is_first: bool) -> None:
        self.calls = calls  # counts up; the weights run packed once it is positive
        self.is_first = is_first  # another process will seldom see the later weights of a segment
        self.programs = programs_by_threads()
        self._stamps, self._identities = _stamps(weights), frozenset(map(id, weights))
        storages = [tensor.untyped_storage() for tensor in weights]  # so no address is reused
        addresses = np.concatenate([_sampled_bytes(tensor) for tensor in weights])
        low, high = (int(addresses.min()), int(addresses.max())) if addresses.size else (1, 0)
        self._memory = array_at(low, [high + 1 - low], [1], u8, storages)
        self._positions = addresses - low
        self._samples = self._sampled()
        _snapshots.add(self)

    def invalidate(self, written: set[int]) -> None:
        """Stop matching if the `id` of one of the weights is among these."""
        if not written.isdisjoint(self._identities):
            self._stamps = []

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether the weights are unchanged, by their addresses, versions and sampled bytes."""
        if _stamps(weights) != self._stamps:
            return False
        return self._sampled() == self._samples

    def _sampled(self) -> bytes:
        return bytes(self._memory.take(self._positions).data)


_snapshots = weakref.WeakSet[Snapshot]()


def _after_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimisers leave versions alone, and may change only a few rows of an embedding."""
    if not torch.compiler.is_compiling() and _snapshots:
        groups = optimiser.param_groups
        written = {id(p) for group in groups for p in group["params"] if p.grad is not None}
        for snapshot in list(_snapshots):
            snapshot.invalidate(written)


register_optimizer_step_post_hook(_after_step)


class Watch:
    """The snapshots of the sets of weights that one segment is called with, while those live."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Snapshot, list[Any]]] = {}
        self._patience = 0  # the first weights are packed at once
        self._has_seen_weights = False

    def steady(self, weights: Sequence[torch.Tensor]) -> Snapshot | None:
        """The snapshot of these weights, if they are to run packed."""
        key = tuple(map(id, weights))
        snapshot, watchers = self._known.get(key, (None, []))
        if snapshot is None or not snapshot.holds(weights):
            if any(tensor.is_inference() for tensor in weights):  # they have no version
                return None
            known = self._known
            watchers = watchers or [weakref.ref(t, lambda _: known.pop(key, None)) for t in weights]
            snapshot = Snapshot(weights, -self._patience, is_first=not self._has_seen_weights)
            self._patience, self._has_seen_weights = STEADY_CALLS, True
            known[key] = snapshot, watchers
        snapshot.calls += 1
        return snapshot if snapshot.calls > 0 else None

    def forget(self) -> None:
        self._known.clear()
        self._patience = 0


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor._version) for tensor in weights]


def _sampled_bytes(tensor: torch.Tensor) -> Any:
    """The addresses of the bytes of some elements, spread from the first to the last."""
    count, size = tensor.numel(), tensor.element_size()
    if not tensor.data_ptr() or not count:
        return np.zeros(0, np.intp)
    picked = np.linspace(0, count - 1, min(count, SAMPLES)).astype(np.intp)
    offsets = np.dot(tensor.stride() or [0], np.unravel_index(picked, tensor.shape or [1]))
    return (tensor.data_ptr() + offsets[:, None] * size + np.arange(size)).ravel()
