"""The tensors that a program keeps from one run to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from opweld.compiler.specialization import check_declared
from opweld.errors import require
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import as_array, check_names
from opweld.runtime.arrays import address_of, aligned_bytes
from opweld.support.locks import new_lock
from opweld.tensor.dtypes import Array


class Carry(NamedTuple):
    """An input that takes the value of the output `result` after each run."""

    type: TensorType
    result: Key
    axis: int | None  # along which it grows, if that is known
    is_in_place: bool  # and then that axis is outermost in memory


class HeldTensor:
    """Memory, and the shape of the tensor at its start. There is none before the first run."""

    __slots__ = ("address", "axis", "dtype", "memory", "order", "shape")

    def __init__(self, carry: Carry) -> None:
        is_fixed = carry.axis is None or isinstance(carry.type.shape[carry.axis], int)
        self.dtype, self.axis = carry.type.dtype.numpy, None if is_fixed else carry.axis
        self.order = [carry.axis] if carry.is_in_place and carry.axis is not None else []
        self.shape: tuple[int, ...] | None = None
        self._hold(np.empty(0, np.uint8))

    @property
    def array(self) -> Array:
        assert self.shape is not None
        order = self._axes(len(self.shape))
        stored: Array = np.ndarray([self.shape[axis] for axis in order], self.dtype, self.memory)
        return stored.transpose(np.argsort(order).tolist())

    def take(self, array: Array) -> None:
        """The array is this tensor's own from now on."""
        stored = np.ascontiguousarray(array.transpose(self._axes(array.ndim)))
        self._hold(stored.reshape(-1).view(np.uint8))
        self.shape = array.shape
        if self.axis is None and array.shape.count(0) == 1:
            self.axis = array.shape.index(0)

    def reserve(self, nbytes: int) -> None:
        """Twice as much, so that growing costs a constant for each position. Pages cost nothing
        until they are used."""
        used, memory = self.array.nbytes, aligned_bytes(nbytes, nbytes)
        memory[:used] = self.memory[:used]
        self._hold(memory)

    def truncate(self, length: int) -> None:
        assert self.shape is not None and self.axis is not None
        if self.order:
            self.shape = (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])
        else:
            self.take(self.array.take(range(length), self.axis))

    def _axes(self, rank: int) -> list[int]:
        return list(dict.fromkeys([*self.order, *range(rank)]))

    def _hold(self, memory: Array) -> None:
        self.memory, self.address = memory, address_of(memory)


class State(Mapping[Any, Array]):
    """Made by `Program.new_state`. It maps the names of the inputs that it feeds to copies of
    their values, once those have a shape. Runs that share one state take turns."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, carries: dict[Key, Carry], initial: Mapping[Key, object]) -> None:
        require(isinstance(initial, Mapping), "initial must be a dict from input names to arrays")
        check_names(initial, carries, "state input")
        self.carries, self.lock = carries, new_lock()
        self._initial = {
            k: as_array(k, x, carries[k].type.dtype).copy() for k, x in initial.items()
        }
        for key, array in self._initial.items():
            check_declared(key, array, carries[key].type)
        self.reset()

    def reset(self) -> None:
        """Make it as it was when it was new."""
        with self.lock:
            self.tensors = {key: HeldTensor(carry) for key, carry in self.carries.items()}
            for key, array in self._initial.items():
                self.tensors[key].take(array.copy())

    @property
    def length(self) -> int:
        """The positions in its shortest growing tensor."""
        held = self.tensors.values()
        return min((x.shape[x.axis] for x in held if x.shape and x.axis is not None), default=0)

    @property
    def can_truncate(self) -> bool:
        """Whether every tensor grows."""
        return all(held.axis is not None for held in self.tensors.values())

    def truncate(self, length: int) -> None:
        """Keep only the first `length` positions."""
        with self.lock:
            for key, held in self.tensors.items():
                fix = "keep a copy() of the state to go back to"
                require(held.axis is not None, f"{key!r} does not grow, so it has no prefix; {fix}")
            valid = isinstance(length, Integral) and 0 <= length <= self.length
            require(valid, f"length is {length!r}; it must be from 0 to {self.length}")
            for held in self.tensors.values():
                if held.shape is not None:
                    held.truncate(int(length))

    def copy(self) -> State:
        """One that goes on independently from here."""
        return _restored(*self.__reduce__()[1])

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            arrays = {key: self.tensors[key].array.copy("K") for key in self}
            axes = {key: held.axis for key, held in self.tensors.items()}
        return _restored, (self.carries, self._initial, arrays, axes)

    def __getitem__(self, key: Any) -> Array:
        with self.lock:
            if self.tensors[key].shape is None:
                raise KeyError(key)
            return self.tensors[key].array.copy()

    def __iter__(self) -> Iterator[Any]:
        return (key for key, held in self.tensors.items() if held.shape is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<opweld.State of {len(self.carries)} tensors, {self.length} positions>"


def _restored(
    carries: dict[Key, Carry],
    initial: dict[Key, Array],
    now: dict[Key, Array],
    axes: dict[Key, int | None],
) -> State:
    state = State(carries, initial)
    for key, array in now.items():
        state.tensors[key].take(array)
        state.tensors[key].axis = axes[key]
    return state
