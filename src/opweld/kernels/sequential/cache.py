"""Plan a write to a cache: copy the old positions unless they are in place, and add the rest."""

from dataclasses import dataclass

from opweld.formula.expr import Expr, constant
from opweld.formula.field import stored
from opweld.jit.control import loop, when
from opweld.jit.values import Val, larger, smaller
from opweld.kernels.codegen.emitter import Emitter
from opweld.kernels.codegen.plan import Loop, Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.context import PlanContext
from opweld.kernels.region import Region
from opweld.kernels.sequential.kernel import only_node
from opweld.ops.cache import WriteCache
from opweld.runtime.frame import Frame
from opweld.runtime.kernel import Kernel
from opweld.tensor.dims import Dim, Index, ceil_div, maximum, unflatten
from opweld.tensor.memory import Buffer

TASK_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class CacheWriter(Kernel):
    """Writes each slot from the first that changes to the last."""

    batch: Index
    head: Index
    slot: Index
    token: Index
    feature: Loop
    first: Expr
    past: Dim
    fill: Store  # in terms of `token`
    clear: Store

    @property
    def _parts(self) -> Dim:
        return maximum(ceil_div(self.token.extent, TASK_TOKENS), 1)

    @property
    def tasks(self) -> Dim:
        return self.batch.extent * self._parts

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.fill.to.buffer,)

    def describe(self) -> str:
        return f"write {self.token.extent} positions of a cache"

    def emit(self, frame: Frame, task: Val) -> None:
        sizes = self.slot.extent, self.token.extent, self.past, self._parts
        slots, length, past, parts = map(frame.value, sizes)
        row, part = unflatten(task, [None, parts])
        scope = Emitter(frame).bind({self.batch: row})
        first = larger(smaller(scope[self.first], slots - length), 0)
        start = smaller(first, past)
        with loop(*(start + (slots - start) * n // parts for n in (part, part + 1))) as slot:
            is_new = (slot >= first) & (slot < first + length)
            for condition, store in ((is_new, self.fill), (~is_new, self.clear)):
                with when(condition):
                    self._slot(scope.bind({self.slot: slot, self.token: slot - first}), store)

    def _slot(self, scope: Scope, store: Store) -> None:
        for head in scope.steps(Loop(self.head)):
            for step in head.steps(self.feature):
                step.store(store)


def plan_cache_write(region: Region, context: PlanContext) -> list[Kernel] | None:
    if not (node := only_node(region, WriteCache)):
        return None
    (cache, new, first), lanes = map(context.strided, node.inputs), context.target.lanes
    dst = context.allocate(node.outputs[0], range(4))
    batch, head, slot, feature = at = tuple(map(Index, dst.shape))
    token = Index(new.shape[2])
    writer = CacheWriter(
        batch=batch,
        head=head,
        slot=slot,
        token=token,
        feature=Loop(feature, width=lanes, tail=lanes),
        first=stored(first)[(batch,)],
        past=cache.shape[2],
        fill=Store.at(stored(dst)[at], stored(new)[batch, head, token, feature]),
        clear=Store.at(stored(dst)[at], constant(0, dst.dtype.wide)),
    )
    if cache.buffer is dst.buffer:  # a state, in which the old positions come first
        return [writer]
    shape = (*dst.shape[:2], cache.shape[2], dst.shape[3])
    old, kept = (x.viewed(x.layout.restrided(shape, x.layout.strides)) for x in (cache, dst))
    return [*context.plan_copy(old, kept), writer]
