import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial.legendre import legvander
from reference import td_errors

import jaxstab as js
from jaxstab.numerics.cosine import cos_pi
from jaxstab.problems.counted import draw_counted
from jaxstab.problems.generative import draw_states, simulated
from jaxstab.problems.modeled import known_model

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "problem",
    [
        js.BoyanChain(undersampling=0.3, degree=2),
        js.BoyanChain(degree=1, action_values=False),
        js.ChainWalk(20, features=js.Fourier(5), action_values=True),
        js.Garnet(num_states=6, action_values=False),
        js.Replacement(),
    ],
    ids=lambda problem: type(problem).__name__,
)
@pytest.mark.slow
def test_double_sampling_is_unbiased_and_single_sampling_is_not(problem):
    pairs = jax.jit(problem.sample_pairs, static_argnums=1)(KEY, 200_000)
    w = np.random.default_rng(0).normal(size=pairs.features.shape[1]) * 10
    w = np.asarray(js.fit(js.LSTD(ridge=1e-4), pairs).weights) + 0.3 * w
    first, second = (
        td_errors(
            js.Transitions(pairs.features, *(x[:, j] for x in list(vars(pairs).values())[1:])), w
        )
        for j in (0, 1)
    )
    truth = problem.msbe(w)
    assert abs(js.empirical_residual(w, pairs) - truth) < 4 * np.std(first * second) / 200_000**0.5
    assert np.mean(first**2) - truth > 4 * np.std(first**2) / 200_000**0.5


@pytest.mark.slow
@pytest.mark.parametrize("action_values", [True, False])
@pytest.mark.parametrize(("double", "every_action"), [(True, False), (False, True)])
def test_counted_rows_have_the_moments_of_the_rows(x64, action_values, double, every_action):
    problem = js.Garnet(5, 3, 2, features=js.Fourier(2), action_values=action_values)
    table = jax.numpy.asarray(np.random.default_rng(0).dirichlet(np.ones(3), 5))

    @jax.jit
    def both(key):
        states, options = (
            draw_states(problem, key, 500),
            {"double": double, "every_action": every_action},
        )
        makers = (
            simulated(problem, key, states, **options),
            draw_counted(known_model(problem), key, states, **options),
        )
        return [make(lambda states: table[states]) for make in makers]

    def moments(data):
        phi, r, g, psi = map(np.asarray, jax.tree.leaves(data))
        rows = np.column_stack([phi, r, (g[..., None] * psi).reshape(len(phi), -1)])
        return rows.T @ rows / len(rows)

    np.testing.assert_allclose(*map(moments, both(KEY)), atol=1e-12)


def test_boyan_data_follow_the_stated_distribution():
    chain = js.BoyanChain(undersampling=0.3, degree=1)
    data = jax.jit(chain.sample, static_argnums=1)(KEY, 100_000)
    blocks = np.asarray(data.features).reshape(-1, 2, 5)
    code = np.maximum(0, 1 - abs(np.arange(12)[:, None] - 4 * np.arange(4)) / 4)
    distances = abs(blocks.sum(1)[:, None, 1:] - code).max(2)
    states = distances.argmin(1)
    assert 0.1249 < distances.min(1).max() < 0.12501

    visits = np.zeros(14)
    visits[0] = 1
    for s in range(12):
        visits[s + 1 : s + 3] += visits[s] / 2
    expected = visits[:12] * np.where(np.arange(12) < 4, 0.3, 1)
    np.testing.assert_allclose(np.bincount(states) / 1e5, expected / expected.sum(), atol=0.004)
    assert blocks[:, 1, 0].mean() == pytest.approx(0.5, abs=0.006)
    noise = data.reward - np.where(states == 11, -2, -3)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.012)
    assert abs(noise).max() <= 4
    np.testing.assert_array_equal(data.discount == 0, states + blocks[:, 1, 0] + 1 >= 12)


def test_boyan_features_are_the_seventy_monomials():
    features = np.asarray(js.BoyanChain().sample(KEY, 5).features).reshape(5, 2, 70).sum(1)
    powers = [p for p in np.ndindex(5, 5, 5, 5) if sum(p) <= 4]
    expected = np.prod(features[:, None, 1:5].astype(float) ** np.array(powers), 2)
    np.testing.assert_allclose(np.sort(features), np.sort(expected), rtol=1e-5)


def test_pairs_extend_single_samples_and_draws_do_not_depend_on_precision():
    chain = js.BoyanChain(degree=1)
    single = chain.sample(KEY, 50)
    with jax.enable_x64(True):
        pairs = jax.device_get(chain.sample_pairs(KEY, 50))
    assert pairs.reward.dtype == np.float64
    np.testing.assert_allclose(pairs.reward[:, 0], single.reward, atol=1e-5)
    np.testing.assert_allclose(pairs.next_features[:, 0], single.next_features, atol=1e-6)


@pytest.mark.slow
def test_bases_match_their_formulas():
    s = np.arange(1.0, 51)[:, None]
    np.testing.assert_allclose(
        js.Polynomial(4)(s, 1, 50), legvander(np.linspace(-1, 1, 50), 4), atol=1e-5
    )
    gaussians = np.exp(-((s - np.linspace(1, 50, 10)) ** 2) / 32)
    np.testing.assert_allclose(js.Radial(10, 4)(s, 1, 50), np.hstack([s**0, gaussians]), atol=1e-5)
    np.testing.assert_allclose(
        js.Fourier(3)(s, 1, 50), np.cos(np.pi * (s - 1) / 49 * np.arange(4)), atol=1e-5
    )
    np.testing.assert_array_equal(js.OneHot()(s, 1, 50), np.eye(50))
    plane = np.random.default_rng(0).random((40, 2))
    assert np.linalg.matrix_rank(js.Polynomial(3)(plane, 0, 1)) == 10


def test_baird_s_expected_updates(x64):
    problem = js.Baird()
    phi, w = problem.state_features(problem.grid()), problem.initial_weights()
    rows = js.Transitions(phi, np.zeros(7), np.full(7, 0.99), np.tile(phi[6], (7, 1)))
    update = jax.vmap(lambda w, row: js.sarsa_update(w, w, row, step_size=0.01), (None, 0))
    w = jax.lax.fori_loop(0, 1000, lambda _, w: update(w, rows).mean(0), w)
    np.testing.assert_allclose(w, [114.433716] * 6 + [6.85003, 335.001209], atol=1e-5)


def test_the_polynomial_cosine_is_right_to_the_last_digits():
    t = np.float32(np.r_[np.linspace(-40, 40, 100_001), np.arange(-5, 6)])
    np.testing.assert_allclose(cos_pi(jnp.asarray(t)), np.cos(np.pi * t.astype(float)), 0, 3e-7)
    assert cos_pi(jnp.arange(4.0)).tolist() == [1, -1, 1, -1]
