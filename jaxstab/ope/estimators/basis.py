"""Choose the default polynomial for numeric states, and find the values that other bases give."""

import math
from collections.abc import Callable

import numpy as np

from jaxstab.data.features import Features, Polynomial
from jaxstab.log_io.log import Log
from jaxstab.numerics.solution import Status
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.encoding import MAX_WEIGHTS
from jaxstab.ope.estimators.estimator import Reference, q_and_targets

_MAX_DEGREE = 12
# Limits on a default polynomial: its number of weights, and the entries of its feature matrix.
_MAX_WEIGHTS = 400
_MAX_NUMBERS = 40_000_000
_ROWS_PER_WEIGHT = 4
# By how many standard errors held-out rows must prefer a basis.
_CLEAR = 2


def choose(
    log: Log, features: Features | None, fit: Callable[[Features], Reference]
) -> tuple[Reference, dict[str, float]]:
    """Return the fit with `features` (None for the default), and rival bases' values by name."""
    if features is None:
        return _climb(log, fit)
    given = fit(features)
    if given.whole.status is not Status.OK or _weights(log, 1) > MAX_WEIGHTS:
        return given, {}
    default, rivals = _climb(log, fit)
    if default.whole.status is not Status.OK:
        return given, {}
    if _blocks(default).name == _blocks(given).name:
        return given, rivals
    # If held-out rows prefer the given features, the polynomial's value is no reason for doubt.
    best = given if _evidence(given, default) < -_CLEAR else default
    return given, _values([best])


def _climb(log: Log, fit: Callable[[Features], Reference]) -> tuple[Reference, dict[str, float]]:
    """Return the fit of the chosen degree, and the values of neighboring degrees by name.

    The degree rises while held-out rows prefer one of the next two. Two are tried, since a single
    degree may add nothing.
    """
    degree = _first_degree(log)
    fits = {degree: fit(Polynomial(degree))}
    while fits[degree].whole.status is Status.OK:
        higher = [k for k in (degree + 1, degree + 2) if _affordable(log, k)]
        fits = {k: fits.get(k) or fit(Polynomial(k)) for k in (degree, *higher)}
        higher = [k for k in higher if fits[k].whole.status is Status.OK]
        better = [k for k in higher if _evidence(fits[degree], fits[k]) > _CLEAR]
        if not better:
            lower = [fit(Polynomial(degree - 1))] if degree > 1 and not higher else []
            return fits[degree], _values([*lower, *(fits[k] for k in higher)])
        degree = better[0]
    return fits[degree], {}


def _evidence(fit: Reference, rival: Reference) -> float:
    """By how many standard errors the rival's features better predict the TD targets of `fit`.

    The errors are leave-one-out. Comparing the two fits' TD errors would not do: each fit has
    different targets, so a flatter function could win just by having less noisy ones.
    """
    target, errors = q_and_targets(fit.design, fit.whole)[1], []
    target = target / (np.abs(target).max() or 1)
    for design in map(_blocks, (fit, rival)):
        fitted, leverage = design.regression(target)
        errors.append((target - fitted) / np.where(leverage < 1 - 1e-6, 1 - leverage, np.nan))
    gain = errors[0] ** 2 - errors[1] ** 2
    gain = gain[np.isfinite(gain)]
    if len(gain) < 2 or abs(gain.mean()) <= 1e-16:
        return 0.0
    return float(gain.sum() / np.linalg.norm(gain))


def _values(fits: list[Reference]) -> dict[str, float]:
    return {_blocks(x).name: x.value for x in fits if np.isfinite(x.value)}


def _blocks(fit: Reference) -> BlockDesign:
    assert isinstance(fit.design, BlockDesign)
    return fit.design


def _weights(log: Log, degree: int) -> int:
    return math.comb(log.states.shape[1] + degree, degree) * len(log.actions)


def _first_degree(log: Log) -> int:
    """The highest degree up to 4 with at most 64 features, and 50 rarest-action rows for each."""
    room = min(len(log.actions) * min(64, np.bincount(log.action).min() / 50), MAX_WEIGHTS)
    return max([k for k in (2, 3, 4) if _weights(log, k) <= room], default=1)


def _affordable(log: Log, degree: int) -> bool:
    most = min(_MAX_WEIGHTS, _MAX_NUMBERS / len(log.states) * len(log.actions))
    most = min(most, len(log.row) / _ROWS_PER_WEIGHT)
    return degree <= _MAX_DEGREE and _weights(log, degree) <= most
