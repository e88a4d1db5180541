"""The code for each kind of expression. A kernel's `emit` starts from `Emitter(frame)`."""

import operator
from collections.abc import Sequence

from opweld.errors import InternalError
from opweld.formula import expr as e
from opweld.formula.expr import Expr
from opweld.jit.control import when, word
from opweld.jit.convert import cast
from opweld.jit.lanes import fold_lanes
from opweld.jit.memory import Pointer
from opweld.jit.values import Val, const, const_vector, larger, smaller
from opweld.kernels.codegen.memory import emit_load, emit_store
from opweld.kernels.codegen.plan import Store
from opweld.kernels.codegen.primitives import emit_primitive
from opweld.kernels.codegen.reductions import emit_reduction
from opweld.kernels.codegen.scope import FAR, Scope
from opweld.tensor.dtypes import s32, u8


class Emitter(Scope):
    def emit(self, expr: Expr) -> Val:
        match expr:
            case e.Constant():
                return const(expr.value, expr.dtype)
            case e.Position():
                return self.in_every_lane(expr.value)
            case e.Load():
                return emit_load(self, expr)
            case e.Apply():
                return self._apply(expr)
            case e.Convert(operand=e.Position() as position) if expr.stored is s32:
                return self.in_every_lane(position.value, s32)
            case e.Convert():
                return cast(self[expr.operand], expr.stored)
            case e.Reduce():
                return emit_reduction(self, expr)
            case e.ScratchStore():
                self._scratch(expr).store(self[expr.operand].splat(self.lanes))
                return self[expr.operand]
            case e.ScratchLoad():
                return self._scratch(expr).load(self.lanes)
            case e.Check():
                with when(fold_lanes(self.in_real_lanes(~self[expr.operand]), operator.or_)):
                    self.frame.pointer(expr.fault, u8).store(const(1, u8))
                return self[expr.operand]
        raise InternalError(f"cannot emit {type(expr).__name__}")

    def store(self, store: Store) -> None:
        emit_store(self, store)

    def _apply(self, expr: e.Apply) -> Val:
        """Positions that differ by fixed amounts from lane to lane are compared in 32 bits."""
        margin = e.margin_of(expr)
        if margin is not None and (offsets := self.lane_offsets(margin)):
            # Margins that differ by a constant, as those of a window's taps do, share `first`.
            start = word(self.position(margin))
            shift = start.shift if max(map(abs, offsets)) + abs(start.shift) < FAR else 0
            first: Val = larger(smaller(start - shift, FAR), -FAR).to(s32)
            return const_vector([-offset - shift for offset in offsets], s32) <= first
        return emit_primitive(expr, [self[arg] for arg in expr.args])

    def _scratch(self, expr: e.ScratchSlot) -> Pointer:
        return self.frame.scratch.cast(expr.dtype) + self.position(expr.slot)


def store_interleaved(scopes: Sequence[Scope], stores: Sequence[Store]) -> None:
    """Make the stores in each scope. All scopes take each step of the formulas in turn, since a
    CPU cannot look far enough ahead to overlap long dependency chains that follow one another."""
    bound = scopes[0].at.keys()
    for expr in e.walk(store.unconverted for store in stores):
        if expr.indices <= bound:
            for scope in scopes:
                scope[expr]
    for scope in scopes:
        for store in stores:
            scope.store(store)
