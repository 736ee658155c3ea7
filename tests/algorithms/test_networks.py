"""Networks, against a loop that is differentiated by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optional import import_or_skip
from reference import adam, chain_walk, random_experience

import jaxstab as js

DATA = random_experience(0)
ORDER = np.random.default_rng(1).integers(20, size=(30, 4))
KEY = jax.random.key(0)


def by_hand(start, backup, period, rate, step, ridge, descend):
    """A tanh layer and a linear one."""
    w = target = [np.array(x, float) for layer in start for x in layer]
    for t, rows in enumerate(ORDER):
        gradient = [ridge * x for x in w]
        for i in rows:
            ahead = (
                np.tanh(DATA.next_observation[i] @ target[0] + target[1]) @ target[2] + target[3]
            )
            backed = ahead.max() if backup == "max" else DATA.next_policy[i] @ ahead
            hidden = np.tanh(DATA.observation[i] @ w[0] + w[1])
            error = (
                (hidden @ w[2] + w[3])[DATA.action[i]] - DATA.reward[i] - DATA.discount[i] * backed
            )
            out = error * np.eye(2)[DATA.action[i]] / len(rows)
            inner = w[2] @ out * (1 - hidden**2)
            parts = np.outer(DATA.observation[i], inner), inner, np.outer(hidden, out), out
            gradient = [g + part for g, part in zip(gradient, parts, strict=True)]
        w = [x - step * f(g, t + 1) for x, f, g in zip(w, descend, gradient, strict=True)]
        if (t + 1) % period == 0:
            target = [old + rate * (new - old) for old, new in zip(target, w, strict=True)]
    return w


@pytest.mark.slow
@pytest.mark.parametrize("backup", ["expected", "max"])
@pytest.mark.parametrize(("period", "rate", "optimizer"), [(7, 1.0, None), (1, 0.1, optax.adam)])
def test_two_layers_equal_a_loop_differentiated_by_hand(x64, backup, period, rate, optimizer):
    network = js.MLP((5,), jnp.tanh, num_actions=2)
    start = network.init(KEY, DATA.observation[0])
    rule = js.TD(0.1, period, rate, 30, 0.01, 4, optimizer, network, backup)
    fitted = js.fit(rule, DATA, order=ORDER, initial_weights=start).weights
    descend = [adam() if optimizer else lambda g, t: g for _ in range(4)]
    expected = by_hand(start, backup, period, rate, 0.1, 0.01, descend)
    for own, other in zip(jax.tree.leaves(fitted), expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["map", "vmap"])
def test_a_linear_network_gives_the_linear_path_s_gaps(x64, mapping):
    linear = js.Network(lambda key, x: {"w": jnp.zeros((2, x.size))}, lambda w, x: w["w"] @ x)
    rule = js.TD(num_updates=60, batch_size=2)
    rules = {"plain": rule, "network": dataclasses.replace(rule, value=linear)}
    parts = js.Stability(20, 30, 25), rules, js.BoyanChain(0.3, degree=1)
    runs = js.sweep(*parts, seeds=2, over={"target_period": [1, 7]}, mapping=mapping)
    assert {"prediction_gap", "true_error"} <= set(runs) and runs["parameter_gap"].max() > 0
    for name, values in runs.items():
        np.testing.assert_allclose(values[1], values[0], rtol=1e-8, atol=1e-12, err_msg=name)


@pytest.mark.slow
def test_fitted_q_iteration_reaches_the_optimal_values(x64):
    moves, reward = chain_walk(4, [2, 3])
    # Ten rows for each pair hold the chances exactly.
    s, a, after = np.repeat(np.argwhere(moves > -1), np.rint(10 * moves).astype(int).ravel(), 0).T
    uniform = np.full((80, 2), 0.5)
    data = js.Experience(np.eye(4)[s], a, reward[s], np.full(80, 0.8), np.eye(4)[after], uniform)
    optimal = np.zeros((4, 2))
    for _ in range(200):
        optimal = reward[:, None] + 0.8 * moves @ optimal.max(1)
    network, order = js.MLP((16,), jnp.tanh), np.tile(np.arange(80), (6000, 1))
    rule = js.TD(0.2, 100, num_updates=6000, batch_size=80, value=network, backup="max")
    weights = js.fit(rule, data, order=order).weights
    np.testing.assert_allclose([network.apply(weights, x) for x in np.eye(4)], optimal, atol=1e-3)


def flax_network():
    nn = import_or_skip("flax.linen")
    model = nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(2)])

    def layers(weights):
        return [(x["kernel"], x["bias"]) for x in weights["params"].values()]

    return js.Network(model.init, model.apply), layers


def equinox_network():
    eqx = import_or_skip("equinox")

    def init(key, x):
        return eqx.nn.MLP(x.size, 2, 5, 1, jnp.tanh, key=key)

    return js.Network(init, lambda model, x: model(x)), lambda m: [
        (x.weight.T, x.bias) for x in m.layers
    ]


@pytest.mark.slow
@pytest.mark.parametrize("make", [flax_network, equinox_network])
def test_a_library_s_model_trains_like_the_same_layers_by_hand(x64, make, tmp_path):
    network, layers = make()
    start = network.init(KEY, DATA.observation[0])
    rule = js.TD(0.1, 7, num_updates=30, batch_size=4, value=network)
    fitted = js.fit(rule, DATA, order=ORDER, initial_weights=start).weights
    expected = by_hand(layers(start), "expected", 7, 1, 0.1, 0, [lambda g, t: g] * 4)
    for own, other in zip(jax.tree.leaves(layers(fitted)), expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-9, atol=1e-12)
    runs = js.sweep(js.Stability(10), rule, js.FixedData(DATA), seeds=2, out=tmp_path)
    assert (js.load(tmp_path)["prediction_gap"] > 0).all() and "true_error" not in runs


def test_a_callable_pytree_in_a_rule_keeps_its_arrays_traced():
    class Scaled(js.Iterative):
        scale: object = None

    rule = Scaled(jax.tree_util.Partial(jnp.multiply, jnp.array(3.0)))
    assert jax.tree.leaves(rule) == [3.0]
    assert jax.tree.leaves(jax.grad(lambda r: r.scale(2.0))(rule)) == [2.0]


class Own(js.Iterative):
    network: js.MLP = js.MLP((5,))
    num_updates: int = js.static(default=30)

    def step(self, weights, row, count):
        ahead = row.next_policy @ self.network.apply(weights, row.next_observation)
        goal = row.reward + row.discount * ahead
        slope = jax.grad(lambda w: (self.network.apply(w, row.observation)[row.action] - goal) ** 2)
        return jax.tree.map(lambda w, g: w - 0.025 * g, weights, slope(weights))


@pytest.mark.slow
def test_a_user_s_rule_trains_a_network_from_the_same_start_and_order(x64):
    rules = {"own": Own(), "td": js.TD(num_updates=30, value=js.MLP((5,)))}
    gaps = js.sweep(js.Stability(5), rules, js.FixedData(DATA), seeds=2)["prediction_gap"]
    assert gaps.min() > 0
    np.testing.assert_allclose(gaps[0], gaps[1], rtol=1e-9)


@pytest.mark.slow
def test_a_network_that_blows_up_says_so():
    solution = js.fit(js.TD(50.0, num_updates=200, value=js.MLP((5,))), DATA, key=KEY)
    assert solution.status == js.Status.DIVERGED


NETWORK = js.TD(num_updates=5, value=js.MLP((3,)))


@pytest.mark.parametrize(
    "ask",
    [
        lambda: js.bounds.uniform_stability(js.BoyanChain(), NETWORK, num_samples=10),
        lambda: js.compare_bounds(js.Stability(), NETWORK, js.BoyanChain()),
        lambda: js.sweep(js.WorstCase(), NETWORK, js.BoyanChain()),
        lambda: js.sweep(js.BellmanResidual(), NETWORK, js.ChainWalk()),
        lambda: js.sweep(js.Stability(metrics=["msve"]), NETWORK, js.ChainWalk()),
        lambda: js.spectral_radius(NETWORK, step_size=0.1, target_period=1),
    ],
)
def test_linear_theory_says_that_it_does_not_apply(ask):
    with pytest.raises(ValueError, match="does not apply"):
        ask()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": DATA.action + 1}, r"action must be a whole number from 0 to 1"),
        ({"next_policy": DATA.next_policy / 2}, "the sum of next_policy must be 1"),
        (
            {"next_observation": DATA.observation[:, :2]},
            r"next_observation must have shape \(20, 3\)",
        ),
        ({"observation": DATA.observation * np.nan}, "observation must be finite"),
        ({"next_policy": np.full((20, 4), 0.25)}, r"an array of shape \(4,\), but gave \(2,\)"),
    ],
)
def test_bad_experience_names_its_fault(change, message):
    rule = js.TD(num_updates=5, value=js.MLP((3,), num_actions=2))
    with pytest.raises(ValueError, match=message):
        js.fit(rule, dataclasses.replace(DATA, **change), key=KEY)
