"""A loop nest with a loop-carried dependency, for scatters and cumulative sums.

    parallel for each value of the independent indices:                  a task
        for each value of the ordered indices, one at a time:
            for each vector of the innermost index:
                make the stores

A step may read what earlier steps wrote. So, unlike in the generic nest, no load is hoisted.
"""

from dataclasses import dataclass

from opweld.ir.graph import Node
from opweld.jit.values import Val
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.common import Declined
from opweld.kernels.region import Region
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, minimum, product, unflatten
from opweld.tensor.memory import Buffer


@dataclass(frozen=True, kw_only=True)
class SequentialNest(Kernel):
    independent: tuple[Index, ...]
    ordered: tuple[Index, ...]
    inner: Loop
    stores: tuple[Store, ...]

    @property
    def tasks(self) -> Dim:
        """An empty tensor gets none, however long its other axes are."""
        each = product(index.extent for index in (*self.ordered, self.inner.index))
        return self._independent_count * minimum(each, 1)

    @property
    def _independent_count(self) -> Dim:
        return product(index.extent for index in self.independent)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(store.to.buffer for store in self.stores)

    def describe(self) -> str:
        steps = product(index.extent for index in self.ordered)
        width = self.inner.index.extent
        return f"{self._independent_count} x {steps} steps in order, each over {width}"

    def emit(self, frame: Frame, task: Val) -> None:
        at = unflatten(task, [frame.value(index.extent) for index in self.independent])
        self._descend(Emitter(frame).bind(dict(zip(self.independent, at, strict=True))), 0)

    def _descend(self, scope: Scope, depth: int) -> None:
        if depth < len(self.ordered):
            for inner in scope.steps(Loop(self.ordered[depth])):
                self._descend(inner, depth + 1)
            return
        for inner in scope.steps(self.inner):
            for store in self.stores:
                inner.store(store)


def only_node(region: Region, kind: type) -> Node | None:
    """The region's op, if it is of this kind. No sequential kernel has an epilogue."""
    if not region.of_kind(kind):
        return None
    if len(region.nodes) > 1:
        raise Declined("an op whose steps run in order takes no post-ops")
    return region.nodes[0]
