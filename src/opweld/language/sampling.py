"""Choose the next token from its scores."""

import math
from numbers import Integral, Real

import numpy as np

from opweld.errors import require
from opweld.tensor.dtypes import Array


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        valid = isinstance(temperature, Real) and 0 <= temperature < math.inf
        require(valid, f"temperature is {temperature!r}; it must be a number, 0 or more")
        valid = top_k is None or (isinstance(top_k, Integral) and top_k > 0)
        require(valid, f"top_k is {top_k!r}; it must be a whole number above 0, or None")
        valid = top_p is None or (isinstance(top_p, Real) and 0 < top_p <= 1)
        require(valid, f"top_p is {top_p!r}; it must be above 0 and at most 1, or None")
        valid = seed is None or (isinstance(seed, Integral) and seed >= 0)
        require(valid, f"seed is {seed!r}; it must be a whole number, 0 or more, or None")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, scores: Array) -> int:
        best = int(scores.argmax())  # the first NaN, if there is one
        require(np.isfinite(scores[best]), f"the model's best score is {scores[best]}")
        if self._temperature == 0:
            return best
        ids = np.arange(len(scores))
        if self._top_k and self._top_k < len(ids):
            ids = np.sort(np.argpartition(scores, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((scores[ids].astype(np.float64) - scores[best]) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            ids, weights = _nucleus(ids, weights, self._top_p)
        totals = np.cumsum(weights)
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _nucleus(ids: Array, weights: Array, share: float) -> tuple[Array, Array]:
    """The fewest tokens that have this share of the weight. Those that together fall short of the
    rest cannot be among them, and so are not sorted."""
    total = weights.sum()
    (likely,) = np.nonzero(weights >= (1 - share) * total / len(weights))
    order = likely[np.argsort(-weights[likely], kind="stable")]
    kept = order[: np.searchsorted(np.cumsum(weights[order]), share * total) + 1]
    return ids[kept], weights[kept]
