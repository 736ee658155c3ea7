"""The spectral radius against published values, the epoch itself, and sampled runs."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js

PHI = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
BAIRD = js.Transitions(PHI, np.zeros(7), np.full(7, 0.99), np.tile(PHI[6], (7, 1)))
RADII = [1.002393, 1.018918, 0.979797, 0.988704]


@pytest.mark.parametrize("data", [js.Baird(), BAIRD, jax.tree.map(np.float32, BAIRD)])
def test_baird(data):
    radii = js.spectral_radius(data, step_size=0.01, target_period=[1, 10, 100, 500])
    np.testing.assert_allclose(radii, RADII, atol=6e-7)
    assert js.smallest_stable_period(data, step_size=0.01) == 77
    assert js.smallest_stable_period(data, step_size=0.01, max_period=76) is None


@pytest.mark.parametrize("step", [0.05, 0.9])
def test_it_is_the_radius_of_the_mean_over_every_order(step):
    random = np.random.default_rng(1)
    phi, psi = random.normal(size=(2, 4, 3))
    discount, mean = np.array([0.9, 0.9, 0, 0.9]), np.zeros((3, 3))
    for order in itertools.product(range(4), repeat=3):
        w = np.eye(3)
        for i in order:
            w = w - step * np.outer(phi[i], phi[i] @ w - discount[i] * psi[i])
        mean += w / 4**3
    data = js.Transitions(phi, np.zeros(4), discount, psi)
    result = js.spectral_radius(data, step_size=step, target_period=3)
    assert result == pytest.approx(np.abs(np.linalg.eigvals(mean)).max(), rel=1e-12)


def test_soft_targets_on_baird():
    rates = [1, 0.1, 0.01, 0.001, 0.0197, 0.0199]
    radii = js.spectral_radius(js.Baird(), step_size=0.01, target_period=1, target_rate=rates)
    np.testing.assert_allclose(radii[:4], [1.0023925, 1.00147408, 0.9996768, 0.99998942], atol=1e-8)
    assert radii[4] < 1 < radii[5]


def test_with_a_soft_target_it_is_the_radius_of_the_epoch_s_matrix():
    phi, psi = np.random.default_rng(2).normal(size=(2, 9, 3))
    w, target = np.split(np.eye(6), 2)
    for _ in range(4):
        w = w - 0.2 * phi.T @ (phi @ w - 0.9 * psi @ target) / 9
    epoch = np.vstack([w, target + 0.3 * (w - target)])
    data = js.Transitions(phi, np.zeros(9), np.full(9, 0.9), psi)
    result = js.spectral_radius(data, step_size=0.2, target_period=4, target_rate=0.3)
    assert result == pytest.approx(np.abs(np.linalg.eigvals(epoch)).max(), rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1, 0.1])
@pytest.mark.parametrize("centers", [15, 20, 30])
def test_on_policy_td_is_stable_however_alike_the_features(centers, rate):
    chain = js.ChainWalk(features=js.Radial(centers, 8.0))
    assert js.smallest_stable_period(chain, step_size=0.01, target_rate=rate) == 1


@pytest.mark.slow
def test_soft_runs_diverge_where_predicted():
    grid = {"step_sizes": [0.01], "target_periods": [1], "target_rates": [0.1, 0.01]}
    region = js.stable_region(js.Baird(), **grid, num_updates=50_000, seeds=4)
    assert region["divergence_rate"].values.ravel().tolist() == [1, 0]
    assert (region["divergence_rate"] == (region["spectral_radius"] > 1)).all()
    assert len(js.plot(region).axes) == 2


def test_rounding_does_not_turn_a_redundant_feature_into_a_direction():
    mix = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]
    rows = np.tile(PHI @ mix, (3, 1)) * (1 + 1e-7 * np.random.default_rng(1).normal(size=(21, 8)))
    data = js.Transitions(rows, np.zeros(21), np.full(21, 0.99), np.tile(rows[6], (21, 1)))
    result = js.spectral_radius(jax.tree.map(np.float32, data), step_size=0.01, target_period=100)
    assert result == pytest.approx(RADII[2], abs=1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_period_gives_a_number():
    steps = np.array([[1e-12], [0.01], [10]])
    radii = js.spectral_radius(BAIRD, step_size=steps, target_period=[1, 10**15])
    np.testing.assert_allclose(radii[:2], [[1, 0.99], [RADII[0], 0.99]], atol=1e-6)
    assert radii[2, 1] == math.inf


def test_under_jit_and_vmap():
    def of(data, period):
        return js.spectral_radius(data, step_size=0.01, target_period=period)

    periods = jnp.array([1, 10, 100, 500])
    np.testing.assert_allclose(jax.jit(jax.vmap(of, (None, 0)))(BAIRD, periods), RADII, atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda k: of(js.Baird(), k))(periods), RADII, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "step", "period", "error", "message"),
    [
        (BAIRD, -1, 1, ValueError, "step_size must be finite and above 0"),
        (BAIRD, 0.1, [1, 2.5], ValueError, r"target_period\[1\] is 2\.5"),
        (BAIRD, "fast", 1, ValueError, "step_size must be a number"),
        (PHI, 0.1, 1, TypeError, "data must be Transitions or a problem"),
    ],
)
def test_bad_input_is_named(data, step, period, error, message):
    with pytest.raises(error, match=message):
        js.spectral_radius(data, step_size=step, target_period=period)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_runs_on_a_dataset_diverge_where_predicted():
    rewarded = js.Transitions(PHI, np.arange(7.0), BAIRD.discount, BAIRD.next_features)
    grid = {"step_sizes": [0.01, 0.05], "target_periods": [1, 50, 100]}
    region = js.stable_region(rewarded, **grid, num_updates=100_000, seeds=4)
    assert region["divergence_rate"].values.tolist() == [[1, 1, 0], [1, 0, 0]]
    assert (region["divergence_rate"] == (region["spectral_radius"] > 1)).all()
    assert region["smallest_stable_period"].sel(step_size=0.01) == 77
    assert [text.get_text() for text in js.plot(region).axes[0].texts].count("100%") == 3
