"""A bound on BRM's excess residual from the sample itself. See docs/proofs.md."""

from typing import Any

import jax
import numpy as np

from jaxstab.algorithms.brm import BRM
from jaxstab.algorithms.fit import convert_data
from jaxstab.bounds.constants import (
    Constants,
    ConstantsSource,
    broken,
    caveats,
    max_td_feature_norm,
    suppress_float_warnings,
)
from jaxstab.bounds.result import Bound, create_bound
from jaxstab.data.transitions import DoubleSample
from jaxstab.numerics import checks


@suppress_float_warnings()
def empirical_excess_residual(
    pairs: DoubleSample, problem: ConstantsSource = None, *, delta: float = 0.05, **constants: Any
) -> Bound:
    """Bound the excess residual B(fit) - inf B from the sample itself, for BRM without a ridge.

    The bound holds with probability 1 - delta. It puts an empirical Bernstein interval around each
    entry of BRM's system A w = b, so the only constants that it needs are `discount`,
    `max_feature_norm` and `max_reward`.

    >>> import jaxstab as js
    >>> chain = js.ChainWalk(4, discount=0.3, features=js.Polynomial(1))
    >>> empirical_excess_residual(chain.sample_pairs(jax.random.key(0), 20_000), chain).verdict
    'informative'
    """
    c, delta = Constants(problem, **constants), checks.open_fraction("delta", delta)
    with jax.enable_x64(True):
        data = jax.tree.map(lambda x: np.asarray(x, float), convert_data(BRM(), pairs, linear=True))
    u, v = (data.features - data.discount[:, k, None] * data.next_features[:, k] for k in (0, 1))
    (size, width), largest = u.shape, max_td_feature_norm(c)
    unmet = broken(c, "max_feature_norm", "max_reward")
    if max(np.abs([u, v]).max() / largest, np.abs(data.reward).max() / c.max_reward) > 1 + 1e-6:
        unmet.append("The data exceed max_feature_norm or max_reward.")
    log = np.log(2 * width * (width + 3) / delta)

    def margin(mean: np.ndarray, square: np.ndarray, limit: float) -> np.ndarray:
        """The half-width of Maurer and Pontil's empirical Bernstein interval for a mean.

        The terms lie within `limit` of 0, and `square` is the mean of their squares.
        """
        spread = np.sqrt(2 * np.maximum(square - mean**2, 0) * log / np.float64(size - 1))
        return spread + 14 * limit * log / np.float64(3 * (size - 1))

    cross, squares = u.T @ v / size, ((u**2).T @ v**2 + (u * v).T @ (u * v)) / size
    matrix, terms = cross + cross.T, u * data.reward[:, 1:] + v * data.reward[:, :1]
    on_matrix = margin(matrix, squares + squares.T, 2 * largest**2)
    on_vector = margin(terms.mean(0), np.mean(terms**2, 0), 2 * largest * c.max_reward)
    (values, vectors), excess = np.linalg.eigh(matrix), np.inf
    if values[0] > 0 and np.isfinite(on_matrix).all():
        root, inverse = np.abs(vectors / np.sqrt(values) @ vectors.T), vectors / values @ vectors.T
        gradient = on_matrix @ np.abs(inverse @ terms.mean(0)) + on_vector
        if (slack := 1 - np.linalg.norm(root @ on_matrix @ root, 2)) > 0:
            excess = gradient @ np.abs(inverse) @ gradient / (2 * slack)
    if excess == np.inf and not unmet:
        unmet.append("The sample is too small to show that the true residual has one minimum.")
    return create_bound(
        "empirical excess residual", excess, c.max_reward**2, unmet=unmet, notes=caveats(c)
    )
