"""Whether plain TD steps converge on a log, and which settings would."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigs

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.algorithms.sarsa import FittedSARSA
from jaxstab.algorithms.td import TD
from jaxstab.bounds.epoch import Epoch, gain
from jaxstab.numerics.overrides import behaves_as
from jaxstab.ope.estimators.lstd import LinearLSTD, TabularLSTD

_DENSE_PAIRS = 500


def td_stability(algorithm: Algorithm, limit: TabularLSTD | LinearLSTD) -> dict[str, Any]:
    """Return the diagnostics `spectral_radius` (one epoch, largest step) and `stable_settings`.

    Stable settings have a radius below 1, and a step so short that no update overshoots. Both are
    None unless the algorithm takes plain TD steps, which are all that `Epoch` describes.
    """
    if behaves_as(algorithm, FittedSARSA) and algorithm.optimizer is None:
        with jax.enable_x64(True):
            step, period, rate = float(algorithm.step_sizes().max()), algorithm.target_period, 1.0
    elif (
        behaves_as(algorithm, TD)
        and not (algorithm.optimizer or algorithm.ridge)
        and not callable(algorithm.step_size)
    ):
        step, period, rate = algorithm.step_size, algorithm.target_period, algorithm.target_rate
    else:
        return {"spectral_radius": None, "stable_settings": None}
    radius = functools.cache(functools.partial(_radius(limit), rate=rate))
    longest = 1.0
    if isinstance(limit, LinearLSTD):
        longest = float(np.sum(limit.design.features**2, 1).max())
    safe = step if 0 < step * longest <= 1 else _rounded_down(1 / longest)
    periods = [period, *(10**k for k in range(7) if 10**k > period)]
    stable = (
        {"step_size": alpha, "target_period": k, "spectral_radius": radius(alpha, k)}
        for alpha, k in itertools.product((safe, safe / 10), periods)
        if radius(alpha, k) < 1
    )
    return {"spectral_radius": radius(step, period), "stable_settings": next(stable, None)}


def _radius(limit: TabularLSTD | LinearLSTD) -> Callable[..., float]:
    """The epoch's spectral radius, as a function of step size, target period and target rate."""
    size = len(limit.ones)
    if isinstance(limit, LinearLSTD):
        scales, vectors = np.linalg.eigh(limit.design.whole_gram / size)
        seen = scales > 1e-13 * scales[-1]
        scales, vectors = scales[seen], vectors[:, seen]
        return Epoch(scales, vectors.T @ limit.matrix @ vectors / (size * scales[:, None])).radius
    table = limit.design
    counts = table.counts(limit.ones)
    arrivals, policy = table.arrivals().tocoo(), table.policy_matrix(counts)
    entries = arrivals.data / counts[table.pair], (table.pair, arrivals.col)
    moves = type(policy)(entries, shape=(table.size, table.num_states))
    if table.size <= _DENSE_PAIRS:
        return Epoch(counts / size, np.eye(table.size) - (moves @ policy).toarray()).radius

    def sparse_radius(step: float, period: int, rate: float) -> float:
        # The epoch's matrix I - S_K A (see `Epoch`) is nonnegative, so its radius is 1 less the
        # least eigenvalue of S_K A. ARPACK gets the inverse, whose top one is well separated.
        if step * counts.max() >= size or step == 0 or rate != 1 or limit.never_ending.any():
            return np.nan
        fitted = gain(counts / size, step, period)

        def inverse(x: np.ndarray) -> np.ndarray:
            return x / fitted + moves @ limit.solve(limit.chain, policy @ (x / fitted))

        operator = LinearOperator((table.size,) * 2, inverse, dtype=float)
        try:
            top = eigs(operator, 1, v0=np.ones(table.size), tol=1e-6, maxiter=50)[0]
        except ArpackError:
            return np.nan
        return float(1 - 1 / np.abs(top[0]))

    return sparse_radius


def _rounded_down(number: float) -> float:
    exponent = int(np.floor(np.log10(number)))
    return float(f"{int(number / 10.0**exponent)}e{exponent}")
