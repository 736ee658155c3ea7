"""The model that is trained is the user's: its ties, its extra entries and its statistics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optional import import_or_skip
from reference import random_experience

import jaxstab as js

DATA = jax.tree.map(jnp.asarray, dataclasses.replace(random_experience(0), discount=np.zeros(20)))
KEY, X, ORDER = jax.random.key(0), DATA.observation[0], np.arange(20)


def fit_td(network, **options):
    rule = js.TD(0.1, num_updates=20, value=network)
    return js.fit(rule, DATA, order=ORDER, backend="scan", **options)


def descend(apply, weights):
    """Plain gradient steps on the squared error of each row in turn."""

    def step(w, row):
        slope = jax.grad(lambda w: (apply(w, row.observation)[row.action] - row.reward) ** 2 / 2)(w)
        return jax.tree.map(lambda w, g: w - 0.1 * g, w, slope), None

    return jax.lax.scan(step, weights, DATA)[0]


def create_tied_model():
    nnx = import_or_skip("flax.nnx")

    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
            self.out = nnx.Linear(3, 2, rngs=nnx.Rngs(1))

        def __call__(self, x):
            return self.out(jnp.tanh(self.second(jnp.tanh(self.first(x)))))

    return nnx, Tied


@pytest.mark.slow
def test_shared_nnx_layers_stay_tied():
    nnx, create = create_tied_model()
    graph, state = nnx.split(create())
    expected = nnx.merge(graph, descend(lambda w, x: nnx.merge(graph, w)(x), state))(X)
    network = js.Network(lambda key, x: create(), lambda model, x: model(x))
    solution = fit_td(network, record_every=20)
    assert solution.weights.first is solution.weights.second and solution.path.shape == (1, 20)
    np.testing.assert_allclose(solution.weights(X), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda: fit_td(network).weights(X))(), expected, atol=1e-6)
    policy = js.FittedPolicy(js.TD(value=network), solution.path[0], DATA)
    np.testing.assert_allclose(policy.weights(X), expected, atol=1e-6)


@pytest.mark.slow
def test_a_layer_that_two_networks_share_is_refused():
    nnx, _ = create_tied_model()
    layer, network = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), js.Network(print, lambda m, x: m(x))
    start = {"value": nnx.Sequential(layer), "actor": nnx.Sequential(layer), "state_value": None}
    with pytest.raises(ValueError, match="share a layer"):
        js.fit(js.IQL(value=network, actor=network), DATA, key=KEY, initial_weights=start)


@pytest.mark.slow
@pytest.mark.parametrize("torso", ["plain", "gets its own", "gets all"])
def test_an_entry_beside_params_is_trained(torso):
    layer = import_or_skip("flax.linen").Dense(4)
    start = layer.init(KEY, X) | {"head": {"w": jnp.full((4, 2), 0.1)}}

    def apply(w, x):
        if torso == "plain":
            return (x @ w["params"]["kernel"]) @ w["head"]["w"]
        return (
            layer.apply(w if torso == "gets all" else {"params": w["params"]}, x) @ w["head"]["w"]
        )

    actual = fit_td(js.Network(lambda key, x: start, apply)).weights
    np.testing.assert_allclose(actual["head"]["w"], descend(apply, start)["head"]["w"], atol=1e-6)


class RunningMean(js.Iterative):
    """Decays every weight as an optimizer would, and then sets one statistic by its name."""

    value: js.Network = None
    name: str = js.static(default="batch_stats")
    num_updates = 20

    def step(self, w, row, count):
        decayed = jax.tree.map(lambda x: 0.5 * x, w)
        decayed["params"] = jax.tree.map(lambda x: jnp.clip(x, -9, 9), decayed["params"])
        return decayed | {self.name: {"mean": 0.9 * w[self.name]["mean"] + 0.1 * row.reward}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch_stats", "moments"])
def test_a_statistic_that_a_step_sets_is_kept(name):
    linen = import_or_skip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            mean = self.variable(name, "mean", jnp.zeros, ())
            return (
                linen.Dense(2)(x) * self.variable("fixed", "scale", jnp.ones, ()).value + mean.value
            )

    rule = RunningMean(js.Network(Model().init, Model().apply), name)
    weights = js.fit(rule, DATA, order=ORDER).weights
    expected = 0.1 * 0.9 ** ORDER[::-1] @ np.asarray(DATA.reward)
    assert type(weights) is dict and weights["fixed"]["scale"] == 1
    assert weights[name]["mean"] == pytest.approx(expected, rel=1e-5)
    study = js.Stability(10, keep_weights=True)
    runs = js.sweep(study, rule, problem := js.FixedData(DATA), seeds=1, backend="scan")
    assert js.FittedPolicy(rule, runs.sel(seed=0), problem).weights[name]["mean"] != 0


@pytest.mark.slow
def test_a_statistic_that_cannot_be_kept_is_refused():
    nnx = import_or_skip("flax.nnx")

    class Counting(js.Iterative):
        value: js.Network = None

        def step(self, model, row, count):
            model = nnx.clone(model)
            model.mean[...] = row.observation
            return model

    def init(key, x):
        return nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))

    with pytest.raises(ValueError, match=r"Counting.step changes weights.mean"):
        js.fit(Counting(js.Network(init, lambda model, x: model(x)[:2])), DATA, key=KEY)


@pytest.mark.slow
@pytest.mark.parametrize("inner", [optax.sgd(0.1), optax.contrib.schedule_free_sgd(0.1)])
def test_an_optimizer_s_mask_may_be_a_tree_from_equinox_filter(inner):
    eqx = import_or_skip("equinox")
    start = eqx.nn.MLP(3, 2, 4, 1, key=KEY)
    mask = jax.tree.map(lambda _: False, eqx.filter(start, eqx.is_array))
    mask = eqx.tree_at(lambda model: model.layers[0].weight, mask, True)
    optimizer = optax.chain(optax.masked(optax.set_to_zero(), lambda _: mask), inner)
    network = js.Network(lambda key, x: start, lambda model, x: model(x))
    rule = js.TD(num_updates=20, optimizer=optimizer, value=network)
    weights = js.fit(rule, DATA, order=ORDER, backend="scan").weights
    np.testing.assert_allclose(weights.layers[0].weight, start.layers[0].weight, atol=1e-6)
    assert abs(weights(X) - start(X)).max() > 0.01


@pytest.mark.parametrize("method", ["init", "apply"])
def test_a_network_that_expects_a_batch_axis_is_told_that_there_is_none(method):
    functions = {"init": lambda key, x: jnp.ones((3, 2)), "apply": lambda w, x: x @ w}
    network = js.Network(**functions | {method: lambda _, x: x.mean(axis=1)})
    with pytest.raises(ValueError, match=rf"(?s){method}.*shape \(3,\).*without a batch axis"):
        fit_td(network)


@pytest.mark.parametrize("kind", [js.TD, js.IQL])
def test_a_value_after_a_termination_may_be_nan(kind):
    def apply(w, x):
        return w @ (x / jnp.linalg.norm(x))

    network = js.Network(lambda key, x: jnp.zeros((1, 2)), apply)
    rows = js.Experience(np.eye(2), [0, 0], [0, 1], [0.9, 0], [[0, 1], [0, 0]], np.ones((2, 1)))
    others = {"state_value": network, "expectile": 0.5} if kind is js.IQL else {"backup": "max"}
    rule = kind(0.2, num_updates=500, value=network, **others)
    solution = js.fit(rule, rows, order="sequential", backend="scan")
    values = solution.weights["value"] if kind is js.IQL else solution.weights
    assert solution.status == js.Status.OK
    np.testing.assert_allclose(values, [[0.9, 1]], atol=1e-4)
