"""Observations that are pytrees, against the same numbers in one array."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import random_experience

import jaxstab as js

KEY = jax.random.key(0)


def in_parts(x):
    return {"position": x[:, 1:].reshape(-1, 2, 1), "cell": x[:, 0].astype(int)}


def observed(data, change):
    sides = "observation", "next_observation"
    return dataclasses.replace(data, **{x: change(getattr(data, x)) for x in sides})


FLAT = observed(random_experience(0), lambda x: np.c_[np.rint(x[:, 0]), x[:, 1:]])
PARTS = observed(FLAT, in_parts)
SMALL = js.TD(num_updates=10, batch_size=2, value=js.MLP((3,)))


def by_name(w, x):
    assert jnp.issubdtype(x["cell"].dtype, jnp.integer)
    return w[:, 0] * x["cell"] + w[:, 1:] @ x["position"][:, 0]


def test_a_network_gets_the_dict_and_linear_values_its_leaves():
    network = js.Network(lambda key, x: jnp.zeros((2, 3)), by_name)
    options = {"key": KEY, "backend": "scan"}
    result = js.fit(js.TD(num_updates=10, value=network), PARTS, **options).weights
    for data in (PARTS, observed(FLAT, lambda x: (x[:, 0], x[:, 1:]))):
        linear = js.fit(js.TD(num_updates=10), data, **options).weights
        np.testing.assert_allclose(result.ravel(), linear, atol=1e-6)


class Known(js.FixedData):
    def true_values(self):
        return np.kron(np.eye(2), [[1.0, 0.5, -0.5], [2.0, 0.25, 3.0]]), np.arange(4.0)


@pytest.mark.slow
def test_the_kernel_takes_a_dict(cxx):
    result = js.fit(SMALL, PARTS, key=KEY, record_every=10, backend="kernel").path
    expected = js.fit(SMALL, FLAT, key=KEY, record_every=10, backend="scan").path
    np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param("data", marks=pytest.mark.slow),
        *(
            pytest.param(x, marks=pytest.mark.study)
            for x in ("target", "none", "order", "rounding", "episode")
        ),
    ],
)
def test_a_sweep_gives_the_flat_observations_gaps(changed):
    study = js.Stability(8, changed=changed)
    if changed == "episode":
        study = dataclasses.replace(study, sampling="trajectory")
    problems = (Known(x, episodes=np.arange(20) // 2) for x in (PARTS, FLAT))
    result, expected = (js.sweep(study, SMALL, x, seeds=2, backend="scan") for x in problems)
    assert (result["status"] == 0).all() and "true_error" in result
    for name in result:
        np.testing.assert_allclose(result[name], expected[name], atol=1e-6, err_msg=name)


@pytest.mark.study
@pytest.mark.parametrize("rule", [SMALL, js.LSTD()])
def test_a_certificate_gives_the_flat_observations_gaps(rule):
    def certified(data):
        return js.certify(rule, data, key=KEY, test=data, spare=data, quantile=0.5)

    result, expected = certified(PARTS), certified(FLAT)
    np.testing.assert_allclose(result.removal_gaps, expected.removal_gaps, atol=1e-9)
    assert result.removal_gaps.max() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_observation": FLAT.next_observation}, "next_observation must have shape {cell: "),
        ({"observation": {"a": np.ones(20), "b": np.ones(19)}}, "the same n in each of its arrays"),
        ({"observation": [{"a": 1.0}] * 20}, "has a dict for each row"),
        ({"observation": {"a": ["x"] * 20}}, r"observation\['a'\] must be an array of real"),
        (
            {"observation": PARTS.observation | {"cell": np.full(20, np.nan)}},
            r"observation\['cell'\] must be finite",
        ),
    ],
)
def test_a_bad_dict_names_its_fault(change, message):
    with pytest.raises(ValueError, match=message):
        js.fit(SMALL, dataclasses.replace(PARTS, **change), key=KEY)
