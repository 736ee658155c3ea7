"""The inverse question: how many samples a bound needs."""

import functools
from collections.abc import Callable
from typing import Any

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.bounds.constants import Constants, ConstantsSource
from jaxstab.bounds.result import Bound
from jaxstab.numerics import checks

_MAX_SAMPLES = 10**100


def samples_needed(
    bound: Callable[..., Bound],
    problem: ConstantsSource = None,
    algorithm: Algorithm | None = None,
    *,
    gap: float,
    **arguments: Any,
) -> int:
    """The least n at which `bound` applies and is at most `gap`.

    `bound` is any function of this package that takes `num_samples`, and `arguments` are its other
    keywords. If no n is enough, a ValueError says why.

    >>> import jaxstab as js
    >>> js.bounds.samples_needed(js.bounds.uniform_stability, gap=0.01, discount=0.5, radius=1,
    ...     max_feature_norm=1, max_reward=1, step_sizes=[0.1, 0.1], target_period=2)
    792
    """
    if not callable(bound):
        raise TypeError(f"bound must be a function such as uniform_stability, got {bound!r}.")
    gap = checks.positive("gap", gap)
    at = functools.partial(bound, Constants(problem, algorithm), **arguments)
    best = at(num_samples=_MAX_SAMPLES)
    if not 0 <= best <= gap:
        reason = " ".join(best.notes) or f"It levels off at {float(best):.6g}."
        raise ValueError(f"No number of samples brings the {best.name} bound to {gap:g}. {reason}")
    short, enough = 0, 1
    while at(num_samples=enough) > gap:
        short, enough = enough, 16 * enough
    while enough - short > 1:
        middle = (short + enough) // 2
        short, enough = (middle, enough) if at(num_samples=middle) > gap else (short, middle)
    return enough
