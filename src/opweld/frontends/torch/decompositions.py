"""Ops that are traced as several simpler ones.

Most decompositions are torch's own. Those here replace the ones whose results are not eager's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import core_aten_decompositions
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._refs.nn.functional import softshrink

from opweld.frontends.torch import resizing
from opweld.frontends.torch.context import LOWERINGS
from opweld.frontends.torch.schemas import schema_change

aten = torch.ops.aten

Decomposition: TypeAlias = Callable[..., Any]

_NARROW = torch.bfloat16, torch.float16
# Pointwise ops whose decompositions would widen a number or a 0-d tensor without rounding it.
_ROUNDING = aten.lerp, aten.logaddexp, aten.logaddexp2, aten.special_xlog1py, aten.xlogy


@cache
def decompositions() -> dict[Any, Decomposition]:
    """torch's own, for what has no lowering. Random ops stay whole, to draw what eager draws."""
    table = {
        op: function
        for op, function in core_aten_decompositions().items()
        if op.name() not in LOWERINGS and torch.Tag.nondeterministic_seeded not in op.tags
    }
    for op in table:
        if getattr(op, "overloadpacket", None) in _ROUNDING:
            table[op] = partial(_with_rounded_operands, op, table[op])
    corrections: dict[Any, Decomposition] = {
        aten.addcdiv.default: _in_f32,
        aten.addr.default: _addr,
        aten.linspace.default: _linspace,
        aten.logit.default: _logit,
        aten.select_scatter.default: _select_scatter,
    }
    table |= {op: partial(correct, table[op]) for op, correct in corrections.items()}
    table |= resizing.DECOMPOSITIONS | resizing.COMPOSITES | {aten.native_dropout.default: _dropout}
    return _with_known_schemas(table)


def _with_known_schemas(table: dict[Any, Any]) -> dict[Any, Decomposition]:
    return {op: function for op, function in table.items() if not schema_change(op)}


@contextmanager
def own_composites() -> Iterator[None]:
    """Replace the decompositions that torch applies before it consults a backend's table.

    They are kernels of the Python dispatcher. `torch.export` replaces them in the same way. An op
    whose kernels are only removed reaches the table, and stays whole if the table declines it.
    """
    keys = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    composites: dict[Any, Decomposition] = dict(resizing.COMPOSITES)
    if torch.__version__ < "2.14":  # from then on, eager rounds the threshold too
        composites[aten.softshrink.default] = partial(_in_f32, softshrink)
    replaced = _with_known_schemas(composites | resizing.DECOMPOSITIONS)
    saved = {op: dict(op.py_kernels) for op in replaced}

    def install(op: Any, kernels: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()

    try:
        for op, kernels in saved.items():
            others = {key: kernel for key, kernel in kernels.items() if key not in keys}
            install(
                op, others | dict.fromkeys(keys, composites[op]) if op in composites else others
            )
        yield
    finally:
        for op, kernels in saved.items():
            install(op, kernels)


def _rounded(x: Any, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)


def _with_rounded_operands(op: Any, usual: Decomposition, *args: Any, **kwargs: Any) -> Any:
    """Eager rounds each tensor operand to the result's type, and only then widens it."""
    formals = op._schema.arguments[: len(args)]
    operands = {at: args[at] for at, formal in enumerate(formals) if str(formal.type) == "Tensor"}
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    dtype = elementwise_dtypes(*operands.values(), type_promotion_kind=kind)[1]
    if dtype in _NARROW:
        args = tuple(_rounded(x, dtype) if at in operands else x for at, x in enumerate(args))
    return usual(*args, **kwargs)


def _in_f32(usual: Decomposition, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager rounds neither the op's number nor its intermediate results."""
    if x.dtype not in _NARROW or any(isinstance(y, Tensor) and y.dtype != x.dtype for y in args):
        return usual(x, *args, **kwargs)
    widened = (y.float() if isinstance(y, Tensor) else y for y in (x, *args))
    return usual(*widened, **kwargs).to(x.dtype)


def _addr(
    usual: Decomposition, x: Tensor, u: Tensor, v: Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    """Eager rounds both factors and every product."""
    if x.dtype not in _NARROW or not x.dtype == u.dtype == v.dtype:
        return usual(x, u, v, beta=beta, alpha=alpha)
    outer = (u * _rounded(alpha, x.dtype))[:, None] * v
    return outer if beta == 0 else x * _rounded(beta, x.dtype) + outer


def _linspace(usual: Decomposition, start: float, end: float, steps: int, **kwargs: Any) -> Any:
    """For integers, eager truncates the ends and steps between them in f64."""
    dtype = kwargs.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return usual(start, end, steps, **kwargs)
    ends = map(torch.sym_int, (start, end))
    return usual(*ends, steps, **kwargs | {"dtype": torch.float64}).to(dtype)


def _logit(usual: Decomposition, x: Tensor, eps: float | None = None) -> Any:
    """Eager rounds `eps`, so the upper bound is often 1."""
    if x.dtype not in _NARROW or eps is None or eps < 0:
        return usual(x, eps)
    low = _rounded(eps, x.dtype)
    x = torch.where(x < low, low, x.clamp(max=1 - low))
    return (x / (1 - x)).log()


def _select_scatter(usual: Decomposition, x: Tensor, part: Tensor, *position: int) -> Any:
    return usual(x, part.to(x.dtype), *position)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """The mask does not depend on `x`, so torch can draw every mask before the first segment."""
    if train is False or not 0 < p < 1:
        return NotImplemented
    order = torch.empty_like(x).dim_order()  # eager draws in the order of memory
    blank = torch.empty([x.shape[axis] for axis in order], dtype=x.dtype, device=x.device)
    drawn = aten.bernoulli.p(blank, 1 - p)
    mask = drawn.permute([order.index(axis) for axis in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask != 0
