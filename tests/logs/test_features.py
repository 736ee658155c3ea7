"""Offsets and redundancy in a user's features, and a user's own algorithms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js

RANDOM = np.random.default_rng(0)
X, REWARD = RANDOM.random(201), RANDOM.normal(size=200) + 2
LOG = {"s": X[:-1], "a": np.zeros(200), "r": REWARD, "sp": X[1:]}


def evaluate(log, **options):
    return js.evaluate(log, **{"discount": 0.5, "policy": "uniform", "num_resamples": 40} | options)


@pytest.mark.parametrize("seed", [*range(6), 7, 10, 13])
def test_a_constant_added_to_a_feature_changes_nothing(seed):
    random = np.random.default_rng(seed)
    offsets, copies = 10 ** random.uniform(3, 10, 2) * random.choice([-1, 1], 2), seed % 3

    def features(x, offsets):
        varying = jnp.array([x[0], jnp.sin(5 * x[0])]) + offsets
        return jnp.concatenate([jnp.ones(1), varying, varying[:copies], jnp.zeros(seed % 2)])

    plain, moved = (
        evaluate(LOG, features=lambda x, c=c: features(x, c), start=[[0.1]])
        for c in (0 * offsets, offsets)
    )
    assert "3 features" in moved.setup["features"]
    assert moved.value == pytest.approx(plain.value, abs=1e-4)
    np.testing.assert_allclose(moved.influence, plain.influence, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.float64, 1), (np.float32, 1), (np.int64, 1), (np.int64, 10**9)]
)
def test_unix_times(dtype, unit):
    random = np.random.default_rng(1)
    times = ((1_700_000_000 + random.integers(3600, size=200)) * unit).astype(dtype)
    hours = (times.astype(float) / unit - 1_700_000_000) / 3600
    log = {"s": times, "a": np.zeros(200), "r": hours, "done": np.ones(200)}
    result = evaluate(log, features=lambda t: jnp.append(1.0, t), start=times[:1, None])
    assert result.value == pytest.approx(hours[0], abs=1e-6)


def doubled(x):
    return jnp.array([1, x[0], x[0], 1])


class Averaged(js.Iterative):
    step_size: float = 0.05
    num_updates: int = js.static(default=300)

    def init(self, weights):
        return weights, weights

    def step(self, state, row, count):
        w = js.sarsa_update(state[0], state[0], row, step_size=self.step_size)
        return w, state[1] + (w - state[1]) / (count + 1)

    def weights(self, state):
        return state[1]


class Halved(js.LSTD):
    def solve(self, data, key, initial_weights):
        solution = super().solve(data, key, initial_weights)
        return js.Solution(solution.weights / 2, solution.status)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        js.FittedSARSA(num_updates=300, projection="box", radius=0.7),
        js.TD(target_period=10, target_rate=0.5, num_updates=300),
        js.LSTD(ridge=0.1),
        Averaged(),
        Halved(),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_an_algorithm_gets_the_features_as_they_were_given(algorithm):
    phi = np.stack([1 + 0 * X, X, X, 1 + 0 * X], 1)
    with jax.enable_x64(True):
        data = js.Transitions(phi[:-1], REWARD, np.full(200, 0.5), phi[1:])
        weights = np.asarray(js.fit(algorithm, data, key=jax.random.key(0)).weights)
    result = evaluate(LOG, features=doubled, algorithm=algorithm)
    assert result.value == pytest.approx(phi[:-1].mean(0) @ weights, rel=1e-8)
