"""The spectrum of one epoch of TD, which says whether the mean weights converge.

With H = E[phi phi^T], A = E[phi (phi - g psi)^T], a constant step and no projection, an epoch with
a hard target multiplies the mean weights' distance from the LSTD solution by I - S_K A, where
S_K = alpha sum_{j<K} (I - alpha H)^j. Here phi is a row's features, psi those of its next state,
and g its discount. The weights move only within the range of H.

A soft target with rate tau differs from the weights by a lag u = target - w. With G = S_K (H - A),
an epoch maps the weights and the lag together:

    w' = (I - S_K A) w + G u            u' = (1 - tau) (u + w - w')
"""

from typing import NamedTuple

import numpy as np

from jaxstab.bounds.constants import suppress_float_warnings


class Epoch(NamedTuple):
    """The matrices that determine an epoch's spectrum, restricted to the range of H.

    Attributes:
        curvature: The positive eigenvalues of H.
        matrix: H^-1 A in the basis of their eigenvectors, which need not be normalized.
    """

    curvature: np.ndarray
    matrix: np.ndarray

    @suppress_float_warnings()
    def radius(self, step: float, period: float, rate: float = 1.0) -> float:
        """The spectral radius for this alpha, K and tau. Rounding never carries it across 1."""
        # With the largest entries first, the QR algorithm keeps the digits of tiny eigenvalues.
        order = np.argsort(-self.curvature)
        fitted = gain(self.curvature[order], step, period)
        change = fitted[:, None] * self.matrix[np.ix_(order, order)]
        if not np.isfinite(change).all():
            return np.inf
        if rate == 1:
            decay = np.linalg.eigvals(change)
        else:
            decay = _soft_target_decay(change, np.diag(fitted) - change, rate)
        radius = float(np.abs(1 - decay).max(initial=0))
        # This is |1 - decay| < 1, in a form that loses no digits of a small decay.
        stable = np.all(2 * decay.real > np.abs(decay) ** 2)
        return min(radius, float(np.nextafter(1, 0))) if stable else max(radius, 1.0)


def _soft_target_decay(change: np.ndarray, pull: np.ndarray, rate: float) -> np.ndarray:
    """Return 1 minus each eigenvalue of the joint map of the lag and the weights.

    In the module's notation, `change` is S_K A, `pull` is G, and `rate` is tau.
    """
    lag = rate * np.eye(len(change)) + (1 - rate) * pull
    decay = np.linalg.eigvals(np.block([[lag, (rate - 1) * change], [-pull, change]]))
    # The block matrix loses the digits of its smallest eigenvalues. In those slow modes the lag is
    # at equilibrium, so it can be eliminated. The Schur complement that is left has its largest
    # rows first, as with a hard target, and so keeps those digits.
    slow = np.abs(decay) < min(1e-9 * np.abs(decay).max(initial=0), 1e-4 * rate)
    if not slow.any():
        return decay
    settled = np.linalg.eigvals(change - (1 - rate) * pull @ np.linalg.solve(lag, change))
    return np.append(decay[~slow], settled[np.argsort(np.abs(settled))[: slow.sum()]])


@suppress_float_warnings()
def gain(curvature: np.ndarray, step: float, period: float) -> np.ndarray:
    """Return the eigenvalues of S_K H: 1 - (1 - x)^K for x = step * curvature.

    The result stays accurate for a tiny x.
    """
    x = step * curvature
    return np.where(x < 1, -np.expm1(period * np.log1p(-x)), 1 - (1 - x) ** float(period))
