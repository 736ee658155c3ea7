"""Numeric states' features take no more memory than they must."""

import numpy as np
import pytest

import jaxstab as js
from jaxstab.ope.estimators import blocks
from jaxstab.ope.estimators.encoding import rotated


@pytest.mark.parametrize("column_count", [5, 3])
def test_a_rotation_overwrites_the_features(column_count):
    random = np.random.default_rng(0)
    features, rotation = random.normal(size=(4500, 5)), random.normal(size=(5, column_count))
    expected = features @ rotation
    result = rotated(features, rotation, overwrite=True)
    np.testing.assert_allclose(result, expected, atol=1e-12)
    assert np.shares_memory(result, features)


def test_policies_on_one_log_share_their_features_and_keep_their_values(monkeypatch):
    random, degrees, legendre = np.random.default_rng(0), [], blocks.legendre
    state, action = random.normal(size=(2, 400)), random.integers(2, size=400)
    log = {"state": state[0], "action": action, "reward": state[0] * action, "next_state": state[1]}
    log |= {"done": np.ones(400)}
    policies = {"uniform": "uniform", "signed": lambda x: int(x[0] > 0)}
    options = {"discount": 0.5, "features": js.Polynomial(7)}
    expected = [js.evaluate(log, policy=x, **options).value for x in policies.values()]
    monkeypatch.setattr(blocks, "legendre", lambda *x: degrees.append(x[0].degree) or legendre(*x))
    np.testing.assert_allclose(js.compare_policies(log, policies, **options)["value"], expected)
    assert degrees.count(7) == 1
