"""The stability bounds against worked values, a plain loop, and every order of draws."""

import itertools
import json
import math
import pickle

import jax
import numpy as np
import optax
import pytest

import jaxstab as js
from jaxstab import bounds
from jaxstab.bounds import printed_sarsa

# Overflow inside a bound must never reach the user as a warning.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNIT = {"discount": 0.5, "max_feature_norm": 1, "radius": 1, "max_reward": 1}
SHORT = UNIT | {"step_sizes": [0.1, 0.1], "target_period": 2}

# gamma, d, W, c, K, T, n; then M, L, E, Eq. 15 at rho_max = 2, eps and the parameter gap.
WORKED = [
    (
        (0.5, 2, 1, 0.1, 2, 100, 1e3),
        (10.60660172, 3.025, 0.1367350654, -15.72652987, 0.02219797219, 0.002959729625),
    ),
    (
        (0.9, 4, 1, 0.1, 10, 1000, 1e5),
        (36.48, 7.521853134, 0.01944714066, -73.92110572, 0.0006696722532, 6.350798644e-05),
    ),
    (
        (0.9, 1, 10, 0.5, 100, 5000, 1e6),
        (39.9, 8.131223551e18, 79537436.68, 159074473.4, 0.05204840174, 0.001174701316),
    ),
]


@pytest.mark.parametrize(("setting", "expected"), WORKED)
def test_worked_values(setting, expected):
    gamma, d, radius, scale, period, updates, n = setting
    steps = scale / np.arange(1, updates + 1)
    given = {"discount": gamma, "radius": radius, "step_sizes": steps, "target_period": period}
    c = bounds.Constants(num_features=d, **(UNIT | given))
    result = (
        printed_sarsa.lemma_4(c, num_samples=n, burn_in=0, parameter_gap=1) / math.sqrt(d),
        printed_sarsa.lemma_3(c) / scale,
        printed_sarsa.theorem_1(c, num_samples=n, rho_max=1),
        printed_sarsa.theorem_1(c, num_samples=n, rho_max=2),
        bounds.uniform_stability(c, num_samples=n),
        bounds.parameter_gap(c, num_samples=n),
    )
    np.testing.assert_allclose(result, expected, rtol=1e-9)


def test_values_by_hand():
    c = bounds.Constants(**SHORT, num_features=2, rho_max=2, rho_min=0.5)
    eps, worst = 0.079125, 6.25
    assert bounds.uniform_stability(c, num_samples=100) == pytest.approx(eps)
    assert bounds.parameter_gap(c, num_samples=100) == pytest.approx((0.525 + 0.53) / 100)
    assert bounds.generalization_gap(c, num_samples=100) == pytest.approx(eps + worst / 2)
    assert bounds.target_risk(c, num_samples=100, training_risk=1) == pytest.approx(2 + 2 * eps)
    assert bounds.off_distribution_stability(c, num_samples=100) == pytest.approx(worst + eps)
    thin = bounds.off_distribution_stability(c, num_samples=100, rho_max=1.1)
    assert thin == pytest.approx((worst + eps) / 2)
    assert printed_sarsa.lemma_1(c, epsilon=0.3) == 0.3
    assert printed_sarsa.lemma_2(c) == pytest.approx(1.15)
    assert printed_sarsa.lemma_4(c, num_samples=100, burn_in=5, parameter_gap=0) == 1.6


@pytest.mark.parametrize("seed", range(20))
def test_logarithms_agree_with_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    gamma, f, radius, r = random.uniform(0.1, [1, 2, 3, 2])
    steps = random.uniform(0, 2.5 / f**2, 11) * (random.random(11) < 0.8)
    period, n = int(random.integers(1, 14)), 10**6
    target, influence = r + gamma * f * radius, []
    for t, alpha in enumerate(steps):
        if t % period == 0:
            reach = radius
        stretch = max(1, alpha * f**2 - 1)
        influence = [g * (stretch + alpha * gamma * f**2) for g in influence]
        influence.append(2 * alpha * f * (f * reach + target))
        reach = stretch * reach + alpha * f * target
    error = (1 + gamma) * f * radius + r
    eps = sum(min(error**2, 2 * (1 + gamma) * f * error * g) for g in influence) / n
    c = bounds.Constants(
        discount=gamma,
        max_feature_norm=f,
        radius=radius,
        max_reward=r,
        step_sizes=steps,
        target_period=period,
    )
    assert bounds.uniform_stability(c, num_samples=n) == pytest.approx(eps, rel=1e-12)
    gap = sum(min(2 * radius, g) for g in influence) / n
    assert bounds.parameter_gap(c, num_samples=n) == pytest.approx(gap, rel=1e-12)


class Small:
    """A few extreme points, and Algorithm 1 on every order of draws at once."""

    def __init__(self, seed, count, updates):
        self.random = random = np.random.default_rng(seed)
        self.d, self.box = int(random.integers(1, 4)), seed % 3 == 0
        self.gamma, f, self.radius, r = random.uniform(0.1, [1, 2, 2, 2])
        self.steps = 10 ** random.uniform(-2.5, 0.7) / f**2 * random.uniform(0.5, 1, updates)
        self.period = int(random.integers(1, updates + 1))
        directions = random.normal(size=(2 * count + 1, self.d))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        self.phi, self.psi = f * directions[:count], f * directions[count:-1]
        self.start = self.radius * directions[-1]
        self.reward = r * random.choice([-1, 1], count)
        self.discount = self.gamma * (random.random(count) < 0.9)
        self.constants = bounds.Constants(
            discount=self.gamma,
            max_feature_norm=f,
            radius=self.radius,
            max_reward=r,
            step_sizes=self.steps,
            target_period=self.period,
            num_features=self.d,
            projection="box" if self.box else "l2",
        )

    def fits(self, dataset):
        draws = np.array(list(itertools.product(dataset, repeat=len(self.steps))))
        w = target = np.tile(self.start, (len(draws), 1))
        for t, (alpha, i) in enumerate(zip(self.steps, draws.T, strict=True), 1):
            goal = self.reward[i] + self.discount[i] * np.sum(self.psi[i] * target, 1)
            w = w - alpha * self.phi[i] * (np.sum(self.phi[i] * w, 1) - goal)[:, None]
            if t % self.period == 0 or t == len(self.steps):
                length = np.abs(w) if self.box else np.linalg.norm(w, axis=1, keepdims=True)
                w = target = w * self.radius / np.maximum(length, self.radius)
        return w

    def losses(self, w):
        return (w @ (self.phi - self.discount[:, None] * self.psi).T - self.reward) ** 2


def test_no_small_problem_breaks_the_stability_bounds():
    fractions = []
    for seed in range(300):
        n, updates = 2 + seed % 3, 1 + seed % 5
        small = Small(seed, 12, updates)
        fits = [small.fits([*range(n - 1), version]) for version in range(12)]
        twins = list(itertools.combinations(fits, 2))
        loss = max(np.abs(small.losses(w) - small.losses(v)).mean(0).max() for w, v in twins)
        gap = max(np.linalg.norm(w - v, axis=1).mean() for w, v in twins)
        eps = bounds.uniform_stability(small.constants, num_samples=n)
        fractions.append((loss / eps, gap / bounds.parameter_gap(small.constants, num_samples=n)))
    # Some problem comes close to each bound, so a bound half as large would fail here.
    assert np.all((np.max(fractions, 0) > 0.5) & (np.max(fractions, 0) <= 1 + 1e-12))


@pytest.mark.parametrize("shift", [0, 0.05, 1])
def test_no_small_problem_breaks_the_off_distribution_bounds(shift):
    for seed in range(60):
        small, n = Small(seed, 3, 3), 3
        data, other = small.random.dirichlet(np.ones(3), 2)
        target = (1 - shift) * data + shift * other
        rho = target / data
        c = bounds.Constants(small.constants, rho_max=max(1, rho.max()), rho_min=min(1, rho.min()))
        datasets = list(itertools.product(range(3), repeat=n))
        loss = {rows: small.losses(small.fits(rows)).mean(0) for rows in datasets}
        chance = {rows: data[list(rows)].prod() for rows in datasets}
        training = sum(chance[rows] * loss[rows][list(rows)].mean() for rows in datasets)
        risk = sum(chance[rows] * loss[rows] @ target for rows in datasets)
        epsilon = max(
            np.abs(loss[rows] - rho * loss[*rows[:-1], last]).max()
            for rows in datasets
            for last in range(3)
        )
        assert abs(risk - training) <= bounds.generalization_gap(c, num_samples=n)
        assert risk <= bounds.target_risk(c, num_samples=n, training_risk=training)
        assert epsilon <= bounds.off_distribution_stability(c, num_samples=n)
        assert abs(risk - training) <= printed_sarsa.lemma_1(c, epsilon=epsilon) + 1e-12


@pytest.mark.slow
def test_a_counterexample_breaks_the_printed_theorem_and_not_the_corrected_one():
    d, n, updates = 140, 100_000, 1000
    steps, ones = 0.1 / np.arange(1, updates + 1), np.ones((2, d))
    # Row 0 stands for all shared transitions, which keep w at 0, and row 1 for the changed one.
    with jax.enable_x64(True):
        twin = js.Transitions(ones / 2, np.array([0.0, 1.0]), np.full(2, 0.9), ones)
        options = {"step_size": steps[:, None], "radius": 1.0, "projection": "box"}
        drawn_once = np.eye(updates, dtype=int)[:, :, None]
        fits = jax.vmap(lambda order: js.sarsa_epochs(np.zeros(d), twin, order, **options))
        weights = np.asarray(fits(drawn_once))
    loss_gaps = (1.9 * weights.sum(1) + 1) ** 2 - 1
    at_least = loss_gaps.sum() / n * (1 - 1 / n) ** (updates - 1)

    setting = UNIT | {"discount": 0.9, "step_sizes": steps, "target_period": 1, "rho_max": 1}
    c = bounds.Constants(**setting, num_features=d, projection="box")
    printed = printed_sarsa.theorem_1(c, num_samples=n)
    assert at_least == pytest.approx(58.8, abs=0.1)
    assert printed == pytest.approx(9.22, abs=0.005)
    assert printed.verdict == "invalid"
    assert at_least < bounds.uniform_stability(c, num_samples=n, max_feature_norm=math.sqrt(d))


def test_the_printed_theorem_says_when_it_is_negative():
    printed = printed_sarsa.theorem_1(**SHORT, num_features=2, rho_max=1.01, num_samples=1e9)
    assert printed < 0
    assert "negative" in repr(printed)


def test_the_default_boyan_chain_gets_only_the_trivial_bound():
    eps = bounds.uniform_stability(js.BoyanChain(), js.FittedSARSA(), num_samples=100)
    assert round(eps) == 354_501
    assert (eps.verdict, eps.trivial) == ("trivial", eps)
    assert "no better than the trivial" in repr(eps)


def test_an_algorithm_supplies_its_schedule():
    algorithm = js.FittedSARSA(0.1, 3, 7, radius=1, decay="inverse", count_by="epoch")
    steps = 0.1 / np.array([1, 1, 1, 2, 2, 2, 3])
    by_hand = bounds.uniform_stability(**UNIT, step_sizes=steps, target_period=3, num_samples=50)
    result = bounds.uniform_stability(None, algorithm, **UNIT, num_samples=50)
    assert result == pytest.approx(by_hand, rel=1e-14)


@pytest.mark.parametrize("period", [1, 1000, 10**12])
@pytest.mark.parametrize("step", [0.0, 1e-300, 0.1, 50.0, 1e300])
def test_nothing_overflows(period, step):
    steps = np.full(100_000, step)
    c = bounds.Constants(**UNIT, step_sizes=steps, target_period=period, num_features=3, rho_max=2)
    eps = bounds.uniform_stability(c, num_samples=1e7)
    assert 0 <= eps <= 6.25 * 1e5 / 1e7 * (1 + 1e-9)
    assert (eps == 0) == (step == 0)
    assert 0 <= bounds.parameter_gap(c, num_samples=1e7) <= 2
    assert not math.isnan(printed_sarsa.theorem_1(c, num_samples=1e7))
    assert not math.isnan(printed_sarsa.lemma_3(c))


@pytest.mark.parametrize(
    ("problem", "algorithm", "given", "cause"),
    [
        (js.ChainWalk(4), js.FittedSARSA(), {"max_reward": math.inf}, "rewards are unbounded"),
        (js.ChainWalk(4), js.FittedSARSA(projection="none"), {}, "no projection"),
        (js.ChainWalk(4), js.FittedSARSA(radius=math.inf), {}, "radius is infinite"),
        (js.ChainWalk(4), js.FittedSARSA(optimizer=optax.adam), {}, "has an optimizer"),
        (js.Baird(), js.FittedSARSA(radius=5), {}, "initial weights"),
        (js.BoyanChain(undersampling=0, degree=1), js.FittedSARSA(), {}, "Support is missing"),
    ],
)
def test_a_failed_assumption_is_named(problem, algorithm, given, cause):
    gap = bounds.generalization_gap(problem, algorithm, num_samples=10**9, **given)
    assert (gap, gap.verdict, len(gap.notes)) == (math.inf, "inapplicable", 1)
    assert cause in gap.notes[0]


def test_a_bound_is_a_plain_float():
    eps = bounds.uniform_stability(**SHORT, num_samples=100)
    assert isinstance(eps, float)
    assert json.loads(json.dumps(eps)) == float(f"{eps}") == np.asarray(eps) == eps
    assert pickle.loads(pickle.dumps(eps)).verdict == "informative"
    assert bounds.uniform_stability(**SHORT, num_samples=2).verdict == "weak"


def test_samples_needed_is_the_least_that_suffice():
    assert bounds.samples_needed(bounds.uniform_stability, gap=1e-3, **SHORT) == 7913
    assert bounds.samples_needed(bounds.uniform_stability, gap=7, **SHORT) == 1
    huge = bounds.samples_needed(bounds.uniform_stability, gap=1e-30, **SHORT)
    assert huge == pytest.approx(7.9125e30)
    with pytest.raises(ValueError, match=r"levels off at 3\.125"):
        bounds.samples_needed(bounds.generalization_gap, gap=1, rho_max=2, **SHORT)
    with pytest.raises(ValueError, match="no projection"):
        bounds.samples_needed(bounds.uniform_stability, gap=1, projection="none", **SHORT)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"discount": 1.5}, ValueError, "discount must be a number from 0 to 1"),
        ({"num_samples": 0}, ValueError, "num_samples must be"),
        ({"step_sizes": 0.1}, ValueError, "one number for each update"),
        ({"step_sizes": [0.1, -1]}, ValueError, r"step_sizes\[1\] is -1"),
        ({"max_reward": math.nan}, ValueError, "max_reward must be"),
        ({"projection": "box"}, ValueError, "needs num_features"),
        ({"max_rewards": 1}, TypeError, "did you mean 'max_reward'"),
        ({"problem": js.Baird}, TypeError, "problem must be an object"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        bounds.uniform_stability(**(SHORT | {"num_samples": 10} | change))
