"""The built-in rules against plain loops and published values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from reference import random_pairs, random_transitions
from rules import Polyak

import jaxstab as js

pytestmark = pytest.mark.usefixtures("x64")
ORDER = np.random.default_rng(0).integers(12, size=(60, 3))


def weights(rule, data, order=ORDER[:, 0], **options):
    solution = js.fit(rule, data, order=order, **options)
    assert solution.status in (js.Status.OK, js.Status.OUT_OF_RANGE)
    return solution.weights


@pytest.mark.parametrize(
    ("period", "rate", "ridge", "batch"),
    [(1, 1, 0, 1), (7, 1, 0.3, 1), (1, 0.1, 0, 3), (7, 0.4, 0.3, 3)],
)
def test_td(period, rate, ridge, batch):
    data, order, start = random_transitions(1), ORDER[:, :batch], np.arange(5.0)
    result = weights(js.TD(0.2, period, rate, 60, ridge, batch), data, order, initial_weights=start)
    np.testing.assert_allclose(result, reference.td(data, order, 0.2, period, rate, ridge, start))


def test_td_with_adam():
    data = random_transitions(2)
    result = weights(js.TD(0.1, 5, num_updates=60, batch_size=3, optimizer=optax.adam), data, ORDER)
    np.testing.assert_allclose(result, reference.td(data, ORDER, 0.1, 5, descend=reference.adam()))


def test_a_users_rule():
    data = random_transitions(3)
    expected = reference.td(data, ORDER[:, 0], 0.2, rate=0.3)
    np.testing.assert_allclose(weights(Polyak(0.2, 0.3, 60), data), expected)


@pytest.mark.parametrize(("beta", "eta"), [(0, 1), (1, 1), (0.3, 2)])
def test_tdrc(beta, eta):
    data = random_transitions(4)
    expected = reference.tdrc(data, ORDER[:, 0], 0.1, beta, eta)
    np.testing.assert_allclose(weights(js.TDRC(0.1, beta, eta, 60), data), expected)


def test_residual_gradient_and_its_limit():
    pairs = random_pairs(5, n=12)
    expected = reference.residual_gradient(pairs, ORDER[:, 0], 0.03)
    np.testing.assert_allclose(weights(js.ResidualGradient(0.03, 60), pairs), expected)
    pairs = random_pairs(6)
    limit = weights(js.ResidualGradient(1e-4, 200_000), pairs, np.arange(200_000) % 200)
    np.testing.assert_allclose(limit, js.fit(js.BRM(), pairs).weights, atol=3e-3)


class Expected(js.Iterative):
    """Another rule's mean update over a minibatch."""

    rule: js.Iterative
    num_updates, batch_size = 1000, 7

    def init(self, w):
        return self.rule.init(w)

    def step(self, state, rows, count):
        each = jax.vmap(self.rule.step, (None, 0, None))(state, rows, count)
        return jax.tree.map(lambda x: x.mean(0), each)

    def weights(self, state):
        return self.rule.weights(state)


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        (js.TD(0.01, num_updates=1000, batch_size=7), (114.433716, 6.85003, 335.001209)),
        (Expected(js.TDRC(0.01, beta=0)), (2.139814, 6.624945, -2.330666)),
        (Expected(js.TDRC(0.01, beta=1)), (2.997851, 6.351923, -0.302601)),
    ],
    ids=["td", "tdc", "tdrc"],
)
def test_expected_updates_on_bairds_counterexample(rule, values):
    phi = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
    data = js.Transitions(phi, np.zeros(7), np.full(7, 0.99), np.tile(phi[6], (7, 1)))
    start, order = [1] * 6 + [10, 1], np.tile(np.arange(7), (1000, 1))
    result = weights(rule, data, order, initial_weights=start)
    np.testing.assert_allclose(result, [values[0]] * 5 + list(values), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x: js.TD(x, 3, 0.5, 60),
        lambda x: js.TD(0.1, 3, x, 60),
        lambda x: js.TD(x, num_updates=60, optimizer=optax.adam),
        lambda x: js.FittedSARSA(x, 7, 60, optimizer=optax.adam),
        lambda x: js.TDRC(0.1, x, 1, 60),
        lambda x: Polyak(0.1, x, 60),
    ],
    ids=["step", "rate", "adam", "sarsa with adam", "tdrc", "own"],
)
def test_gradients_match_finite_differences(make):
    # With a table, most of an update's gradient is exactly 0, which is where Adam has no slope.
    table, random = np.eye(6), np.random.default_rng(0)
    now, following = table[np.arange(12) % 6], table[random.integers(6, size=12)]
    data = js.Transitions(now, random.normal(size=12), np.full(12, 0.9), following)
    size = jax.jit(lambda x: jnp.sum(js.fit(make(x), data, order=ORDER[:, 0]).weights ** 2))
    slope = float(size(0.1 + 1e-6) - size(0.1 - 1e-6)) / 2e-6
    assert jax.grad(size)(0.1) == pytest.approx(slope, rel=1e-5)


WARM_UP = optax.linear_schedule(0.0, 0.2, 30)


@pytest.mark.parametrize("kind", [js.TD, js.FittedSARSA])
def test_an_optimizer_that_remembers_its_step_size_follows_a_schedule(kind):
    data, injected = random_transitions(7), optax.inject_hyperparams(optax.sgd)
    rule = kind(WARM_UP, 1, num_updates=60, optimizer=injected)
    expected = reference.algorithm_1(data, ORDER[:, 0], 1, np.minimum(np.arange(60) / 150, 0.2))
    np.testing.assert_allclose(weights(rule, data), expected, rtol=1e-6)


def test_multi_steps_is_a_minibatch():
    data, gathered = random_transitions(8), optax.MultiSteps(optax.sgd(0.2), 3)
    result = weights(js.TD(num_updates=180, optimizer=gathered), data, ORDER.ravel())
    np.testing.assert_allclose(result, reference.td(data, ORDER, 0.2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau()),
        optax.rprop,
    ],
    ids=["lbfgs", "polyak", "plateau", "rprop"],
)
def test_optimizers_that_ask_for_more_than_a_gradient_find_the_minimum(optimizer):
    data = js.Transitions([[1.0]], [3.0], [0.0], [[0.0]])
    rule = js.FittedSARSA(num_updates=60, target_period=60, optimizer=optimizer)
    assert weights(rule, data, np.zeros(60, int)) == pytest.approx([3], abs=0.01)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "two sets of weights"),
        ({"optimizer": optax.contrib.reduce_on_plateau()}, "only scales another"),
        ({"optimizer": optax.rprop, "decay": "inverse"}, "a step size that changes"),
        ({"optimizer": optax.rprop, "step_size": WARM_UP}, "a step size that changes"),
    ],
)
def test_optimizers_that_cannot_run_say_why(settings, cause):
    with pytest.raises(ValueError, match=cause):
        weights(js.FittedSARSA(num_updates=60, **settings), random_transitions(0))
