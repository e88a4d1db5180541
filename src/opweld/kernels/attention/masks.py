"""Read off a softmax's input which keys it hides, whatever their scores.

No form of mask is singled out. Index comparisons, constant tensors and tensors that arrive at run
time all leave a formula that the kernel can evaluate before it multiplies anything.

A finite mask only outweighs scores of ordinary size. The kernel checks the keys that it skips, and
takes queries and scales to be below about 1e15.
"""

import math

import numpy as np

from opweld.formula.expr import Apply, Convert, Expr, Load, constant, walk
from opweld.formula.operators import where
from opweld.tensor.dims import Index
from opweld.tensor.dtypes import f32

HIDDEN = -1e30  # masks hold -inf or the least finite number, and both are below this
VISIBLE = -1e20  # beside a logit above this, the weight of a hidden key is exactly 0


def mask_of(logit: Expr, score: Expr, key: Index) -> Expr | None:
    """What the logit comes to if scores are negligible, or None if that cannot hide a key."""
    scored = {score}
    for expr in walk([logit]):
        if not scored.isdisjoint(expr.args):
            scored.add(expr)
    negligible, unknown = constant(0, f32), constant(math.inf, f32)

    def level(expr: Expr) -> Expr:
        if expr not in scored:
            return negligible if _is_mild_constant(expr) else expr.astype(f32)
        if key not in expr.indices:
            return negligible
        match expr:
            case Apply(function="add", args=(a, b)) if a not in scored or b not in scored:
                return level(a) + level(b)
            case Apply(function="where", args=(condition, a, b)) if condition not in scored:
                return where(condition, level(a), level(b))
            case Convert(operand=a) if expr.stored.is_float and expr.stored.bits >= 16:
                return level(a)
        return unknown

    mask = level(logit)
    return mask if key in mask.indices else None


def _is_mild_constant(expr: Expr) -> bool:
    """Such as a position bias, or the mask of zeros that an exporter leaves behind."""
    data = expr.buffer.data if isinstance(expr, Load) else None
    return data is not None and bool((abs(data.astype(np.float32, copy=False)) < -VISIBLE).all())
