"""The constants that problems supply, and the split of the loss, against direct computation."""

import itertools
import math

import jax
import numpy as np
import pytest

import jaxstab as js
from jaxstab.bounds import Constants, split_loss
from jaxstab.problems.modeled import known_model


def test_boyan_chain():
    chain = js.BoyanChain(undersampling=0.03)
    c = Constants(chain)
    assert (c.num_features, c.max_reward, c.discount) == (140, 7, 0.99)
    assert c.max_feature_norm**2 == pytest.approx(8.7426, abs=5e-5)
    assert c.rho_max == pytest.approx(22.03, abs=5e-3)
    assert c.rho_min == pytest.approx(0.03 * c.rho_max)

    points = jax.jit(lambda key: known_model(chain).sample_support(key, 4000))(jax.random.key(0))
    assert np.linalg.norm(points.features, axis=1).max() == pytest.approx(c.max_feature_norm)
    assert np.abs(points.reward).max() == 7


@pytest.mark.slow
def test_c_pi_is_weighted_by_the_data():
    def of(mu):
        return Constants(js.FiniteMDP([[[0.0, 1.0]]] * 2, [[0.0]] * 2, 0.9, sampling=mu))

    assert of([0.99, 0.01]).c_pi == pytest.approx(9.011097427)
    assert of([0.99, 0.01]).kernel_norm == pytest.approx(10)
    assert of([0.99, 0.01]).nu == pytest.approx(0.01)
    assert of([0.5, 0.5]).c_pi == pytest.approx(1.347, abs=5e-4)
    assert of([0, 1]).c_pi == pytest.approx(1)
    assert of([0, 1]).nu == 0
    assert of([1, 0]).c_pi == of([1, 0]).kernel_norm == of([1, 0]).c_rho_mu == math.inf


@pytest.mark.parametrize("action_values", [False, True])
def test_constants_of_a_random_problem(action_values):
    random, gamma = np.random.default_rng(0), 0.1
    kernel, reward = random.dirichlet(np.full(2, 0.5), (2, 2)), random.normal(size=(2, 2))
    start, mu, *policy = random.dirichlet(np.ones(2), 4)
    policy, phi = np.array(policy), random.normal(size=(2, 1))
    fields = {"start": start, "sampling": mu, "features": phi, "action_values": action_values}
    c = Constants(js.FiniteMDP(kernel, reward, gamma, **fields), policy=policy)
    if action_values:
        chain = np.einsum("sat,tb->satb", kernel, policy).reshape(4, 4)
        weight, rows, paid = np.repeat(mu, 2) / 2, np.kron(phi, np.eye(2)), reward.ravel()
    else:
        chain = np.einsum("sa,sat->st", policy, kernel)
        weight, rows, paid = mu, phi, np.sum(policy * reward, 1)
    root, operator = np.diag(weight**0.5), np.eye(len(chain)) - gamma * chain

    def norm(matrix):
        return np.linalg.norm(root @ matrix @ np.linalg.inv(root), 2)

    assert c.c_pi == pytest.approx((1 - gamma) * norm(np.linalg.inv(operator)))
    assert c.kernel_norm == pytest.approx(norm(chain))
    assert c.nu == pytest.approx(np.linalg.eigvalsh(rows.T @ root**2 @ rows)[0])
    assert c.xi <= np.linalg.svd(root @ operator @ rows)[1][-1] ** 2
    assert c.min_residual == pytest.approx(
        np.linalg.lstsq(root @ operator @ rows, root @ paid)[1][0]
    )
    values = np.linalg.solve(operator, paid)
    assert c.min_msve == pytest.approx(np.linalg.lstsq(root @ rows, root @ values)[1][0])
    assert (c.max_reward, c.max_feature_norm) == (np.abs(reward).max(), np.abs(phi).max())

    # Every sequence of deterministic policies, up to a length beyond which the terms vanish.
    chains = [kernel[[0, 1], list(actions)] for actions in itertools.product((0, 1), repeat=2)]
    reached, ratios = start[None], []
    for _ in range(10):
        ratios.append((reached / mu).max())
        reached = np.concatenate([reached @ step for step in chains])
    ratios = 2 * np.array(ratios[:-1]) if action_values else ratios[1:]
    series = sum(m * gamma ** (m - 1) * ratio for m, ratio in enumerate(ratios, 1))
    assert c.c_rho_mu == pytest.approx((1 - gamma) ** 2 * series, rel=1e-6)


@pytest.mark.slow
def test_a_keyword_overrides_the_problem_and_what_follows_from_it():
    c = Constants(js.ChainWalk(4))
    assert Constants(c, nu=2 * c.nu).xi == pytest.approx(2 * c.xi)
    assert "max_reward        1\n" in repr(c)


def test_constants_from_a_grid_are_called_estimates():
    eps = js.bounds.uniform_stability(js.Replacement(), js.FittedSARSA(), num_samples=10)
    assert "estimates" in eps.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        js.BoyanChain(degree=1, undersampling=0.3, reward_noise=2),
        js.ChainWalk(4, success=0.7, action_values=False),
    ],
)
def test_the_split_matches_double_samples(problem):
    count = 200_000
    pairs = jax.jit(lambda key: problem.sample_pairs(key, count))(jax.random.key(0))
    pairs = jax.tree.map(lambda x: np.asarray(x, float), pairs)
    weights = 8 * np.random.default_rng(0).normal(size=pairs.features.shape[1])
    targets = pairs.reward + pairs.discount * (pairs.next_features @ weights)
    first, second = pairs.features @ weights - targets.T
    msbe, variance = split_loss(problem, weights)
    for exact, draws in [
        (msbe, first * second),
        (variance, (first - second) ** 2 / 2),
        (msbe + variance, first**2),
    ]:
        assert exact == pytest.approx(draws.mean(), abs=4 * draws.std() / math.sqrt(count))


@pytest.mark.slow
def test_the_variance_of_the_clipped_reward():
    noise = np.linspace(-12, 12, 240_001)
    density = np.exp(-(noise**2) / 2) / math.sqrt(2 * math.pi)
    expected = np.trapezoid(np.clip(noise, -4, 4) ** 2 * density, noise)
    variance = split_loss(js.BoyanChain(degree=1), np.zeros(10)).variance
    assert variance == pytest.approx(expected, rel=1e-8)
