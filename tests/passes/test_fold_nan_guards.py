import numpy as np
import pytest

from opweld import ops
from opweld.passes.fold_nan_guards import fold_nan_guards
from tests.helpers import normal
from tests.passes.rewriting import is_left_alone, kinds

X = normal(4, 4)
X[0], X[1, 2], X[2, 3] = -np.inf, np.nan, np.inf
select, isnan = ops.Select(), ops.IsNaN()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("mode", ["none", "inf_as_zero"])
def test_the_guard_becomes_a_mode(axis, mode):
    def function(x):
        p = ops.SoftMax(axis=axis, mode=mode)(x)
        return select(isnan(p), 0.0, p)

    assert kinds(fold_nan_guards, function, X) == "SoftMax"


@pytest.mark.parametrize(
    "guard",
    [
        lambda x, p: select(isnan(p), p, 0.0),
        lambda x, p: select(isnan(p), 1.0, p),
        lambda x, p: select(isnan(x), 0.0, p),
        lambda x, p: select(isnan(p), np.zeros((2, 1, 1), np.float32), p),
        lambda x, p: (select(isnan(p), 0.0, p), p),
    ],
)
def test_anything_else_stays(guard):
    assert is_left_alone(fold_nan_guards, lambda x: guard(x, ops.SoftMax()(x)), X)
