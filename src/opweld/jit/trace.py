"""The function being traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from opweld.jit.fast_builder import FastBuilder, Numbering
from opweld.jit.target import Target

POINTER, WORD, VOID = ir.PointerType(), ir.IntType(64), ir.VoidType()


class Trace:
    def __init__(self, module: ir.Module, function: ir.Function, target: Target) -> None:
        self.module, self.function, self.target = module, function, target
        self.entry, self.builder = (FastBuilder(function.append_basic_block()) for _ in range(2))
        self.variables: list[Any] = []  # the `Var`s in scope
        self.addresses: dict[object, ir.Value] = {}  # see `once`


_current: ContextVar[Trace] = ContextVar("trace")
current = _current.get


def builder() -> ir.IRBuilder:
    return _current.get().builder


@contextmanager
def at_entry() -> Iterator[None]:
    """Put the block's code, which has no branches, before the rest of the function."""
    trace = current()
    here = trace.builder, trace.addresses
    trace.builder, trace.addresses = trace.entry, {}
    yield
    trace.builder, trace.addresses = here


def once(instruction: str, *operands: Any, **options: Any) -> ir.Value:
    """Emit a step of address arithmetic, unless this block or one around it already has."""
    trace, key = current(), (instruction, *map(_identity, (*operands, *options.values())))
    if key not in trace.addresses:
        trace.addresses[key] = getattr(trace.builder, instruction)(*operands, **options)
    return trace.addresses[key]


def _identity(operand: Any) -> object:
    return operand[0] if isinstance(operand, list) else operand


def new_module(target: Target) -> ir.Module:
    module = ir.Module("opweld", ir.Context())
    module.triple = target.triple
    return module


@contextmanager
def function(module: ir.Module, name: str, arity: int, target: Target) -> Iterator[Sequence[Any]]:
    """Trace `void name(i64, ...)`. The block receives the arguments as LLVM values."""
    code = ir.Function(module, ir.FunctionType(VOID, [WORD] * arity), name)
    code.attributes.add("nounwind")
    code.scope = Numbering()
    trace = Trace(module, code, target)
    token = _current.set(trace)
    try:
        yield code.args
        trace.entry.branch(code.blocks[1])
        trace.builder.ret_void()
    finally:
        _current.reset(token)


def call(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    module = current().module
    callee = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [arg.type for arg in args]), name
    )
    return builder().call(callee, args)


def mangle(kind: ir.Type) -> str:
    """A type as the names of intrinsics spell it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangle(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else str(kind.intrinsic_name)
