"""The bounds on residual minimization against worked values and sampled failure rates."""

import itertools
import math

import numpy as np
import pytest

import jaxstab as js
from jaxstab import bounds
from jaxstab.bounds import printed_brm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNIT = {"max_feature_norm": 1, "max_reward": 1}
FIRST = UNIT | {"discount": 0.5, "num_features": 2, "nu": 0.5, "c_pi": 1}
SECOND = UNIT | {"discount": 0.9, "num_features": 4, "nu": 0.1, "c_pi": 2}


@pytest.mark.parametrize(("column", "given", "n"), [(0, FIRST, 1e10), (1, SECOND, 1e16)])
def test_worked_values(column, given, n):
    c, ball = bounds.Constants(**given), {"num_samples": n, "weight_norm": 1}
    rows = [
        (c.xi, 0.125, 0.00025),
        (printed_brm.lemma_2(c), 8, 4000),
        (printed_brm.lemma_4(c), 170908535.9, 1.526137942e14),
        (printed_brm.lemma_1(c, **ball), 0.04890911445, 6.850317132e-05),
        (printed_brm.lemma_3(c, **ball), 0.008170749465, 1.544211946e-05),
        (printed_brm.corollary_5(c, num_samples=n), 24, 15200),
        (printed_brm.theorem_6(c, num_samples=n), 10.71305243, 6794.212636),
        (printed_brm.theorem_7(c, num_samples=n), 11.44751162, 7228.8334),
        (bounds.residual_gap(c, **ball), 0.0002154841769, 2.899555085e-07),
        (bounds.minimizer_threshold(c), 15405.49784, 9914369796),
        (bounds.excess_residual(c, num_samples=n), 2.732949144e-06, 1.171093427e-06),
    ]
    np.testing.assert_allclose([r[0] for r in rows], [r[1 + column] for r in rows], rtol=1e-8)


def test_value_errors_by_hand():
    c = bounds.Constants(**FIRST, min_residual=0.04, min_msve=0.01, kernel_norm=2)
    assert bounds.value_error(c, num_samples=1e30) == pytest.approx(0.4)
    printed = printed_brm.theorem_7_value_error(c, num_samples=1e10)
    assert printed**2 == pytest.approx(4 * (4 * 0.01 + 11.44751162))


def test_worked_values_of_theorem_8():
    given = {"discount": 0.9, "max_reward": 1, "c_rho_mu": 2}
    given |= {"max_residual": 0.01, "num_iterations": 20}
    assert printed_brm.theorem_8(**given) ** 2 == pytest.approx(4587.083609, rel=1e-9)
    assert bounds.suboptimality(**given) ** 2 == pytest.approx(792.8474845, rel=1e-9)


@pytest.mark.slow
def test_theorem_8_from_a_number_of_samples():
    c = bounds.Constants(**FIRST, c_rho_mu=2, min_residual=0.01)
    estimation = (96 * 2**0.5 + 1) * 37**2 * math.sqrt((4 * math.log(2) + 6 * math.log(960)) / 1e12)
    printed = printed_brm.theorem_8(c, num_iterations=3, num_samples=1e12)
    assert printed**2 == pytest.approx(16 * (2 * (0.01 + estimation) + 0.125))

    random = np.random.default_rng(0)
    tables = random.dirichlet(np.ones(3), (3, 2)), random.uniform(-1, 1, (3, 2))
    chain = js.FiniteMDP(*tables, 0.5, features=np.ones((3, 1)), action_values=False)
    policies = [np.eye(2)[[0, 0, 1]], np.eye(2)[[1, 1, 0]]]
    each = [bounds.Constants(chain, policy=policy) for policy in policies]
    worst = max(
        own.min_residual + bounds.excess_residual(own, num_samples=1e9, delta=0.01) for own in each
    )
    result = bounds.suboptimality(chain, num_iterations=5, num_samples=1e9, policies=policies)
    assert result == pytest.approx(
        bounds.suboptimality(chain, num_iterations=5, max_residual=worst)
    )
    few = bounds.suboptimality(chain, num_iterations=5, num_samples=10, policies=policies)
    assert "needs at least" in few.notes[0]
    with pytest.raises(ValueError, match="depend on the policy"):
        bounds.suboptimality(chain, num_iterations=5, num_samples=1e9)
    with pytest.raises(ValueError, match="either max_residual or num_samples"):
        bounds.suboptimality(chain, num_iterations=5)


@pytest.mark.parametrize("delta", [0.05, 0.5])
@pytest.mark.parametrize("seed", range(10))
def test_failure_rates_stay_below_delta(seed, delta):
    """A dataset on three states is a count of each (x, y, y'), so any n is cheap to draw."""
    random = np.random.default_rng(seed)
    d, gamma, trials = 1 + seed % 2, random.uniform(0.05, 0.9), 2000
    chain, mu = random.dirichlet(np.ones(3), 3), random.dirichlet(np.full(3, 5.0))
    phi, reward = random.normal(size=(3, d)), random.choice([-1.0, 1.0], 3)
    phi /= np.linalg.norm(phi, axis=1, keepdims=True)
    c = bounds.Constants(
        js.FiniteMDP(
            chain[:, None], reward[:, None], gamma, sampling=mu, features=phi, action_values=False
        )
    )
    x, y, z = np.indices((3, 3, 3)).reshape(3, -1)
    chance = mu[x] * chain[x, y] * chain[x, z]
    # B_n(w) is a quadratic form in (w, -1).
    u, v = (np.column_stack([phi[x] - gamma * phi[s], reward[x]]) for s in (y, z))
    forms = (u[:, :, None] * v[:, None] + v[:, :, None] * u[:, None]) / 2
    true = np.tensordot(chance, forms, 1)

    def sampled(n):
        return np.tensordot(random.multinomial(n, chance, trials) / n, forms, 1)

    def residual(form, w):
        extended = np.concatenate([w, -np.ones_like(w[..., :1])], -1)
        return np.einsum("...i,...ij,...j", extended, form, extended)

    def minimizer(form):
        return np.linalg.solve(form[..., :d, :d], form[..., :d, d:])[..., 0]

    points = random.normal(size=(64, 1, d))
    points *= 2 / np.linalg.norm(points, axis=-1, keepdims=True)
    gaps = np.abs(residual(sampled(30) - true, points)).max(0)
    assert (
        np.mean(gaps > bounds.residual_gap(c, num_samples=30, weight_norm=2, delta=delta)) <= delta
    )

    n = math.ceil(bounds.minimizer_threshold(c, delta=delta))
    assert np.mean(np.linalg.eigvalsh(2 * sampled(n)[:, :d, :d])[:, 0] < c.xi) <= delta

    n = math.ceil(bounds.minimizer_threshold(c, delta=delta / 2))
    empirical = sampled(n)
    fit, values = minimizer(empirical), np.linalg.solve(np.eye(3) - gamma * chain, reward)
    least = residual(true, minimizer(true))
    assert c.min_residual == pytest.approx(least, abs=1e-12)
    for bound, measured in [
        (bounds.residual_gap, np.abs(residual(true - empirical, fit))),
        (bounds.excess_residual, residual(true, fit) - least),
        (bounds.value_error, np.sqrt((fit @ phi.T - values) ** 2 @ mu)),
    ]:
        limit = bound(c, num_samples=n, delta=delta)
        assert math.isfinite(limit)
        assert np.mean(measured > limit) <= delta


def noisy_policy_iteration(mdp, random, count, noise):
    """Each policy's suboptimality and the residual of a perturbed evaluation of it."""
    kernel, reward, gamma = mdp.transitions, mdp.rewards, mdp.discount
    states = np.arange(len(kernel))

    def values(actions):
        system = np.eye(len(states)) - gamma * kernel[states, actions]
        return np.linalg.solve(system, reward[states, actions])

    every = [values(list(actions)) for actions in itertools.product((0, 1), repeat=len(states))]
    actions = random.integers(0, 2, len(states))
    for _ in range(count):
        own = values(actions)
        if mdp.action_values:
            q = reward + gamma * kernel @ own + noise * random.normal(size=reward.shape)
            squares = np.mean((q - reward - gamma * kernel @ q[states, actions]) ** 2, 1)
        else:
            fit = own + noise * random.normal(size=len(states))
            q = reward + gamma * kernel @ fit
            squares = (fit - q[states, actions]) ** 2
        yield math.sqrt(mdp.start @ (np.max(every, 0) - own) ** 2), mdp.sampling @ squares
        actions = q.argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("action_values", [False, True])
def test_no_small_problem_breaks_the_corrected_theorem_8(action_values):
    broken = {"corrected": 0, "printed": 0, "as for state values": 0}
    for seed in range(60):
        random = np.random.default_rng(seed)
        start, mu = random.dirichlet(np.full(3, 5.0), 2)
        mdp = js.FiniteMDP(
            random.dirichlet(np.full(3, 0.3), (3, 2)),
            random.uniform(-1, 1, (3, 2)),
            [0.02, 0.2, 0.7][seed % 3],
            start=start,
            sampling=mu,
            action_values=action_values,
        )
        c = bounds.Constants(mdp)
        for noise in (0, 0.1, 1):
            worst = 0.0
            for k, (loss, residual) in enumerate(noisy_policy_iteration(mdp, random, 6, noise), 1):
                given = {"num_iterations": k, "max_residual": worst}
                broken["corrected"] += loss > bounds.suboptimality(c, **given) + 1e-12
                broken["printed"] += loss > printed_brm.theorem_8(c, **given) + 1e-12
                with_gamma = bounds.suboptimality(c, **given, action_values=False)
                broken["as for state values"] += loss > with_gamma + 1e-12
                worst = max(worst, residual)
    assert broken["corrected"] == 0
    assert broken["printed"] > 0
    assert (broken["as for state values"] > 0) == action_values


def test_below_its_threshold_a_theorem_gives_nothing():
    needed = math.ceil(printed_brm.lemma_4(**FIRST, delta=0.025))
    below = printed_brm.theorem_7(**FIRST, num_samples=needed - 1)
    assert (below, below.verdict) == (math.inf, "inapplicable")
    assert f"needs at least {needed:,} samples" in repr(below)
    assert printed_brm.theorem_7(**FIRST, num_samples=needed) == pytest.approx(below.formula)
    assert bounds.samples_needed(printed_brm.theorem_7, gap=1e9, **FIRST) == needed
    assert bounds.samples_needed(bounds.excess_residual, gap=0.01, **FIRST) == 2_732_950


ESCAPING = js.FiniteMDP(
    [[[0.0, 1.0]]] * 2, [[1.0]] * 2, 0.9, sampling=[1, 0], features=np.ones((2, 1))
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "given", "cause"),
    [
        (js.Baird(), {}, "Gram matrix is singular"),
        (ESCAPING, {}, "Support is missing"),
        (js.BoyanChain(discount=1, degree=1), {}, "discount below 1"),
        (js.ChainWalk(4), {"max_reward": math.inf}, "rewards are unbounded"),
    ],
)
@pytest.mark.parametrize("bound", [bounds.value_error, printed_brm.theorem_6])
def test_a_failed_assumption_is_named(bound, problem, given, cause):
    result = bound(problem, num_samples=1e40, **given)
    assert (result, result.verdict, len(result.notes)) == (math.inf, "inapplicable", 1)
    assert cause in result.notes[0]


@pytest.mark.parametrize("delta", [0, 1, -0.1, "small"])
def test_delta_must_be_a_probability(delta):
    with pytest.raises(ValueError, match="delta must be"):
        bounds.excess_residual(**FIRST, num_samples=10, delta=delta)
