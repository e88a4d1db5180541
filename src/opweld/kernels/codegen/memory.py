"""Vector loads and stores, chosen by how the address moves from lane to lane.

not at all                a scalar load, broadcast when it is used
by one element            a vector load or store
within a short run        vector loads and a shuffle
any other way             a gather or a scatter
"""

import operator

from opweld.formula.expr import TRUE, ZERO, Load
from opweld.jit.control import when
from opweld.jit.lanes import fold_lanes
from opweld.jit.memory import Pointer
from opweld.jit.values import Int, Val, select
from opweld.kernels.codegen.plan import Store
from opweld.kernels.codegen.scope import Scope
from opweld.kernels.codegen.shuffles import is_near, load_near
from opweld.tensor.dims import Dim, stride_of


def emit_load(scope: Scope, load: Load) -> Val:
    guard = None if load.guard is TRUE else scope[load.guard]
    shift = 0 if load.shift is ZERO else scope[load.shift]
    shifts_by_lane = isinstance(shift, Val) and shift.lanes > 1
    if _lane_stride(scope, load) == 0 and not shifts_by_lane:
        wanted = None if guard is None else fold_lanes(scope.in_real_lanes(guard), operator.or_)
        return _zero_unless(guard, (scope.pointer(load) + shift).load(1, wanted))
    mask = scope.mask
    if guard is not None:
        mask = guard if mask is None else guard & mask
    if not shifts_by_lane:
        if _lane_stride(scope, load) == 1:
            return (scope.pointer(load) + shift).load(scope.lanes, mask)
        # Few CPUs can mask the lanes of narrow elements.
        maskable = mask is None or mask.lanes == 1 or load.stored.bits >= 32
        if maskable and (near := scope.lane_offsets(load.offset)) and is_near(near):
            shares = len(set(near)) < len(near)
            value = load_near(scope.pointer(load) + shift, near, mask)
            return _zero_unless(guard if shares else None, value)
    base, offsets = _lane_addresses(scope, load)
    if isinstance(shift, Val):
        offsets = [shift.lane(lane) + offset for lane, offset in enumerate(offsets)]
    return base.gather(offsets, mask)


def _zero_unless(guard: Val | None, value: Val) -> Val:
    """For lanes that share an element, which is loaded if any of them wants it."""
    return value if guard is None or guard.lanes == 1 else select(guard, value, 0)


def emit_store(scope: Scope, store: Store) -> None:
    to, value = store.to, scope[store.unconverted].splat(scope.lanes)
    if not to.is_plain:
        # A position that comes from data must be the same in all lanes, which lie side by side.
        pointer = scope.pointer(to) + scope[to.shift]
        with when(scope[to.guard]):
            pointer.store(value, scope.mask)
    elif scope.lanes == 1 or _lane_stride(scope, to) == 1:
        scope.pointer(to).store(value, scope.mask)
    else:
        base, offsets = _lane_addresses(scope, to)
        base.scatter(offsets, value, scope.mask)


def _lane_stride(scope: Scope, load: Load) -> Dim | None:
    return stride_of(load.offset, scope.span.index) if scope.span else 0


def _lane_addresses(scope: Scope, load: Load) -> tuple[Pointer, list[Int]]:
    """A pointer, and each lane's offset from it."""
    if offsets := scope.lane_offsets(load.offset):
        return scope.pointer(load), list(offsets)
    if (stride := _lane_stride(scope, load)) is not None:
        step = scope.position(stride)
        return scope.pointer(load), [step * lane if lane else 0 for lane in range(scope.lanes)]
    positions = scope.in_every_lane(load.offset)
    base = scope.frame.pointer(load.buffer, load.stored)
    return base, [positions.lane(lane) for lane in range(scope.lanes)]
