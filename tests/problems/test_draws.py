"""Each way to draw from a distribution, or to lay out features, gives the same numbers."""

import jax
import numpy as np
import pytest

from jaxstab.numerics import keys
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.numerics.linear import action_blocks


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("outcome_count", [3, 64, 65])
def test_a_draw_inverts_the_cdf(outcome_count, sequential):
    weights = np.random.default_rng(0).integers(4, size=outcome_count).astype("f")
    points = np.asarray(keys.uniform(key := jax.random.key(1), (500,))) * weights.sum()
    with tuned(Tuning(sequential)):
        drawn = jax.jit(keys.categorical, static_argnums=1)(key, 500, weights)
    np.testing.assert_array_equal(drawn, np.searchsorted(weights.cumsum(), points, "right"))


@pytest.mark.parametrize("row_count", [5, 500])
def test_each_action_has_a_block_of_features(row_count):
    features, policy = (np.random.default_rng(k).random((row_count, k), "f") for k in (3, 2))
    expected = [np.kron(*row) for row in zip(policy, features, strict=True)]
    np.testing.assert_array_equal(jax.jit(action_blocks)(features, policy), expected)
