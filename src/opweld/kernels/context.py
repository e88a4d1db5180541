"""What a planner is given: the target, where each value lies, and a way to ask for temporaries.

A planner returns the kernels that compute its region's results. When it needs an operand in another
form, such as packed or padded, it *defines* a temporary by the kernels that fill it. Those are
scheduled just before the first kernel that uses the temporary, and never if none does.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opweld.formula.field import Field, stored, table
from opweld.ir.graph import Node, Value
from opweld.jit.target import Target
from opweld.kernels.conditional import Conditional
from opweld.kernels.reorder.plan import plan_reorder
from opweld.kernels.weight_layouts import WeightLayouts
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim
from opweld.tensor.layout import Layout
from opweld.tensor.memory import Buffer, TensorView


@dataclass(frozen=True)
class LayoutHint:
    """Where a value's readers would like it: in this layout and, if there is one, this buffer."""

    layout: Layout
    buffer: Buffer | None = None


class PlanContext:
    def __init__(
        self,
        target: Target,
        threads: int,
        hints: Mapping[Value, LayoutHint],
        weight_layouts: WeightLayouts | None = None,
        fpmath_mode: str = "strict",
    ) -> None:
        self.fpmath_mode = fpmath_mode
        self.target, self.threads, self.hints = target, threads, hints
        self.weight_layouts = weight_layouts or WeightLayouts()
        self.views = ChainMap[Value, TensorView]()
        self.fault_origins = ChainMap[Buffer, Node]()  # the op whose input check sets each flag
        self._shared = ChainMap[Hashable, TensorView]()
        self._definitions = ChainMap[Buffer, Sequence[Kernel]]()  # those not yet scheduled

    def plan(self, planner: Callable[[PlanContext], Sequence[Kernel]]) -> list[Kernel]:
        """The planner's kernels, in order with those that fill their temporaries.

        The planner works on a draft, so this context is unchanged if it raises `Declined`.
        """
        draft = copy.copy(self)
        tables = {name: x for name, x in vars(self).items() if isinstance(x, ChainMap)}
        vars(draft).update({name: own.new_child() for name, own in tables.items()})
        kernels = planner(draft)
        for name, own in tables.items():
            own.update(vars(draft)[name].maps[0])
        return self._scheduled(kernels, [view.buffer for view in draft.views.maps[0].values()])

    def only_if(
        self, is_chosen: Dim, condition: str, planner: Callable[[PlanContext], Sequence[Kernel]]
    ) -> list[Kernel]:
        """The planner's kernels, made to run only where `is_chosen` is 1. So are those that fill
        its temporaries, which no other planner may therefore share."""
        draft = copy.copy(self)
        draft._shared, draft._definitions = self._shared.new_child(), ChainMap()
        kernels = draft._scheduled(planner(draft), [])
        return [Conditional(kernel=k, is_chosen=is_chosen, condition=condition) for k in kernels]

    def _scheduled(self, kernels: Sequence[Kernel], results: Sequence[Buffer]) -> list[Kernel]:
        ordered: dict[int, Kernel] = {}  # by identity, since equal plans may both have to run

        def fill(buffers: Iterable[Buffer]) -> None:
            for buffer in buffers:
                add(self._definitions.pop(buffer, ()))

        def add(kernels: Sequence[Kernel]) -> None:
            for kernel in kernels:
                if id(kernel) not in ordered:
                    fill(kernel.buffers)
                    ordered[id(kernel)] = kernel

        add(kernels)
        fill(results)
        return list(ordered.values())

    # ---- Where values lie ----

    def view(self, value: Value) -> TensorView:
        if value not in self.views:
            assert value.constant is not None
            self.views[value] = TensorView.constant(value.constant)
        return self.views[value]

    def is_in_memory(self, value: Value) -> bool:
        return value.constant is not None or value in self.views

    def strided(self, value: Value) -> TensorView:
        """The value in a layout that is not blocked."""
        view = self.view(value)
        if view.layout.is_strided:
            return view
        return self.reordered(view, Layout(value.shape, value.dtype))

    def field(self, value: Value) -> Field:
        if value.constant is not None and value.constant.size == 1:
            return table(value.constant)
        return stored(self.view(value))

    def allocate(self, value: Value, order: Sequence[int]) -> TensorView:
        """Memory for a result that is best written in this order of axes.

        The value's layout hint is followed if it agrees on the innermost axis, since the order of
        the other axes costs a kernel nothing.
        """
        layout, buffer = Layout.dense(value.shape, value.dtype, order), None
        hint, real = self.hints.get(value), [axis for axis in order if value.shape[axis] != 1]
        if hint and hint.layout.is_strided and (not real or hint.layout.strides[real[-1]] == 1):
            layout, buffer = hint.layout, hint.buffer
        self.views[value] = TensorView(buffer, layout) if buffer else TensorView.temporary(layout)
        return self.views[value]

    # ---- Temporaries ----

    def define(self, kernels: Sequence[Kernel]) -> None:
        """Make these kernels the definition of the temporaries that they write."""
        for kernel in kernels:
            for buffer in dict.fromkeys(kernel.writes):
                self._definitions[buffer] = (*self._definitions.get(buffer, ()), kernel)

    def shared(self, key: Hashable, make: Callable[[], TensorView]) -> TensorView:
        """A temporary that is made once for all planners that ask for it by the same key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def plan_copy(self, src: TensorView, dst: TensorView) -> list[Kernel]:
        return [] if src == dst else [plan_reorder(src, dst, self.target)]

    def reordered(self, view: TensorView, layout: Layout) -> TensorView:
        """The tensor in that layout and its number type."""
        if (view.layout.factors, view.dtype) == (layout.factors, layout.dtype):
            return view

        def make() -> TensorView:
            result = TensorView.temporary(layout)
            self.define(self.plan_copy(view, result))
            return result

        return self.shared((view, layout), make)

    def contiguous_along(self, view: TensorView, order: Sequence[int]) -> TensorView:
        """The tensor, consecutive or broadcast along the last axis of `order`."""
        layout = view.layout
        if not layout.is_strided:
            return self.reordered(view, Layout.dense(view.shape, view.dtype, order))
        if layout.strides[order[-1]] in (0, 1):
            return view
        # A broadcast axis is copied once, and is broadcast again afterwards.
        axes = zip(layout.shape, layout.strides, strict=True)
        shape = [1 if stride == 0 else size for size, stride in axes]
        distinct = view.viewed(layout.restrided(shape, layout.strides))
        result = self.reordered(distinct, Layout.dense(shape, view.dtype, order))
        return result.viewed(result.layout.stretched(view.shape))
