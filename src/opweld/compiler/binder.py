"""Check a program's assumptions and find the shapes of its arrays, for the sizes of one run.

Both are one native call. A decoder has a hundred ports but only a few layouts, so ports that are
laid out alike share their spec, and the pool that results are allocated from.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from opweld.compiler.array_spec import Binding, NumpySpec
from opweld.ir.graph import Key, TensorType
from opweld.ir.signature import Signature
from opweld.runtime.arrays import address_of
from opweld.runtime.output_pool import OutputPool
from opweld.runtime.size_program import SizeOverflow, SizeProgram
from opweld.tensor.dims import Dim, SymbolValues
from opweld.tensor.dtypes import Array
from opweld.tensor.layout import Layout

NumpyBinding: TypeAlias = Binding[Array, NumpySpec]


@dataclass(frozen=True, kw_only=True)
class Interface:
    """An executable's inputs and outputs, in the order of its external slots. It pickles."""

    signature: Signature
    output_types: dict[Key, TensorType]
    input_layouts: dict[Key, Layout]
    output_layouts: dict[Key, Layout]
    sizes: SizeProgram  # gives whether an assumption is broken, and then the `port_sizes`
    # Inputs that kernels read from the start of an output, which grows along that axis or none.
    in_place: dict[Key, tuple[Key, int | None]]


def port_sizes(layouts: Iterable[Layout]) -> list[Dim]:
    return list({n: None for x in dict.fromkeys(layouts) for n in (*x.shape, *x.strides, x.span)})


class Binder:
    def __init__(self, interface: Interface) -> None:
        self._signature = interface.signature
        self._inputs, self._input_numbers = _distinct(interface.input_layouts)
        self._outputs, self._output_numbers = _distinct(interface.output_layouts)
        users = Counter(self._output_numbers.values())
        self._pools = [OutputPool(users[number]) for number in range(len(self._outputs))]
        self._program, self._dims = interface.sizes, port_sizes(self._inputs + self._outputs)

    def bind(self, sizes: SymbolValues) -> NumpyBinding:
        try:
            is_broken, *numbers = self._program.evaluate(sizes).tolist()
        except SizeOverflow:
            self._signature.check(sizes)  # a broken assumption is the better explanation
            raise
        if is_broken:
            self._signature.check(sizes)
        number = dict(zip(self._dims, numbers, strict=True)).__getitem__
        inputs = [NumpySpec(layout, number) for layout in self._inputs]
        pooled = zip(self._outputs, self._pools, strict=True)
        outputs = [NumpySpec(layout, number, pool.take) for layout, pool in pooled]
        return Binding(
            sizes=sizes,
            inputs={key: inputs[at] for key, at in self._input_numbers.items()},
            outputs={key: outputs[at] for key, at in self._output_numbers.items()},
            address_of=address_of,
        )


def _distinct(layouts: Mapping[Key, Layout]) -> tuple[list[Layout], dict[Key, int]]:
    numbers = {layout: at for at, layout in enumerate(dict.fromkeys(layouts.values()))}
    return list(numbers), {key: numbers[layout] for key, layout in layouts.items()}
