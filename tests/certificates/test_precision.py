"""The certificate is of the fit that the user gets, also where float64 would change it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref

import jaxstab as js

DATA, KEY = ref.random_transitions(0), jax.random.key(0)
ORDER = np.arange(30) % 12


class Noisy(js.Iterative):
    num_updates = 30

    def step(self, w, row, count, key):
        noisy = row.reward + jax.random.normal(key)
        return w - 0.1 * (row.features @ w - noisy) * row.features


class Congruential(js.Iterative):
    """Its noise comes from an integer that wraps around, at 32 bits or at 64."""

    num_updates = 30

    def init(self, weights):
        return weights, 1

    def step(self, state, row, count):
        w, seed = state[0], state[1] * 1664525 + 1013904223
        return w - 0.1 * (row.features @ w - row.reward - seed % 7) * row.features, seed

    def weights(self, state):
        return state[0]


class NoisySolver(js.LSTD):
    def solve(self, data, key, initial_weights):
        return js.Solution(data.reward.mean() + jax.random.normal(key, (5,)), js.Status.OK)


class CongruentialSolver(js.LSTD):
    def solve(self, data, key, initial_weights):
        seed = jnp.asarray(7) * 1103515245 * 1103515245
        return js.Solution(data.features[seed % 11], js.Status.OK)


NOISY_SGD = js.TD(num_updates=30, optimizer=lambda step: optax.noisy_sgd(step, key=0))


@pytest.mark.parametrize(
    "algorithm", [Noisy(), Congruential(), NOISY_SGD, NoisySolver(), CongruentialSolver()]
)
def test_random_draws_are_those_of_the_fit(algorithm):
    found = js.certify(algorithm, DATA, key=KEY)
    np.testing.assert_allclose(found.weights, js.fit(algorithm, DATA, key=KEY).weights, atol=1e-5)
    assert found.setup["precision"] == "float32" and "ran in float32" in found.warnings[0]


def test_twins_share_those_draws():
    """The noise of each update is read off a fit in which nothing else moves the weights."""

    class Draws(Noisy):
        def step(self, w, row, count, key):
            return jnp.full_like(w, jax.random.normal(key))

    noise = np.asarray(js.fit(Draws(), DATA, key=KEY, record_every=1).path[:, 0], float)

    def loop(removed):
        w = np.zeros(5)
        for i, drawn in zip(ORDER[removed != ORDER], noise[removed != ORDER], strict=True):
            w = w - 0.1 * (DATA.features[i] @ w - DATA.reward[i] - drawn) * DATA.features[i]
        return w

    found = js.certify(Noisy(), DATA, key=KEY, order="sequential")
    expected = [np.linalg.norm(loop(i) - loop(-1)) for i in range(12)]
    np.testing.assert_allclose(found.removal_gaps, expected, atol=1e-5)
    slopes = found.reward_sensitivity(np.eye(5)[0])
    assert slopes.shape == (12,) and np.isfinite(slopes).all()


def test_a_fit_that_overflows_only_in_float32_is_not_certified():
    class Large(js.Iterative):
        num_updates = 30

        def step(self, w, row, count):
            large = jnp.exp(100 + 0 * row.reward)
            return w + row.features * large / (large + 1) / 99

    assert js.fit(Large(), DATA, key=KEY).status == js.Status.DIVERGED
    assert js.certify(Large(), DATA, key=KEY).status is js.Status.DIVERGED


def test_a_user_who_works_in_float64_keeps_it(x64):
    found = js.certify(Noisy(), DATA, key=KEY)
    np.testing.assert_allclose(found.weights, js.fit(Noisy(), DATA, key=KEY).weights, rtol=1e-12)
    assert found.setup["precision"] == "float64" and not found.warnings


@pytest.mark.slow
@pytest.mark.usefixtures("cxx")
def test_a_network_s_twins_run_on_the_kernel_as_its_fit_does():
    """This smooth fit would end within rounding of its fit in float64."""
    rule = js.TD(0.01, num_updates=30, value=js.MLP((4,), jnp.tanh))
    rows = js.BoyanChain(degree=1).sample_experience(KEY, 12)
    certificate = js.certify(rule, rows, key=KEY)
    assert (certificate.setup["precision"], certificate.setup["backend"]) == ("float32", "kernel")
    expected = js.fit(rule, rows, key=KEY).weights
    jax.tree.map(np.testing.assert_array_equal, certificate.weights, expected)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == "f" else x, rows)
        exact = js.certify(rule, wide, key=KEY)
    assert exact.setup["precision"] == "float64"
    np.testing.assert_allclose(certificate.removal_gaps, exact.removal_gaps, rtol=1e-3, atol=1e-6)
