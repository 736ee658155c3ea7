"""Flax and Equinox models as people write them, against loops in each library's own idiom."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optional import import_or_skip
from reference import random_experience

import jaxstab as js

DATA = jax.tree.map(jnp.asarray, random_experience(0))
ORDER = np.random.default_rng(1).integers(20, size=(6, 4))
KEY, X = jax.random.key(0), DATA.observation[0]
ADAMW = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05, weight_decay=0.5))


def linen_model():
    """A network, how its library splits off the parameters, and how it joins them again."""
    nn = import_or_skip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            scale = self.variable(
                "fixed", "scale", lambda: 2 + jax.random.uniform(self.make_rng("params"))
            )
            pick = self.variable("fixed", "pick", lambda: jnp.array([1, 0]))
            x = nn.BatchNorm(use_running_average=True)(nn.Dense(4)(x))
            x = nn.max_pool(nn.Dropout(0.5, deterministic=True)(x)[:, None], (2,), (2,))
            return scale.value * x[pick.value, 0]

    def split(w):
        return w["params"], {name: x for name, x in w.items() if name != "params"}

    return js.Network(Model().init, Model().apply), split, lambda p, rest: {"params": p, **rest}


def nnx_model():
    nnx = import_or_skip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
            self.dropout, self.scale = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.array(2.0))
            self.shift = nnx.Variable(0.5)
            self.eval()

        def __call__(self, x):
            return self.scale * self.dropout(self.norm(self.linear(x))) + self.shift

    def split(model):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        return params, (graph, rest)

    network = js.Network(lambda key, x: Model(nnx.Rngs(key)), lambda model, x: model(x))
    return network, split, lambda p, rest: nnx.merge(rest[0], p, rest[1], copy=True)


def equinox_model():
    eqx = import_or_skip("equinox")

    class Model(eqx.Module):
        linear: eqx.nn.Linear
        pick: jax.Array
        dropout: eqx.nn.Dropout = eqx.nn.Dropout(inference=True)
        pools: tuple = eqx.nn.MaxPool1d(2, 2), eqx.nn.AvgPool1d(2, 2)
        scale: float = 2.0
        width: int = 8
        squash: bool = True
        name: str = "tanh"

        def __call__(self, x):
            x = self.dropout(self.linear(x)).reshape(1, self.width)
            x = getattr(jnp, self.name)(x) if self.squash is True else x
            return self.scale * self.pools[1](self.pools[0](x))[0, self.pick]

    def init(key, x):
        return Model(eqx.nn.Linear(3, 8, key=key), jnp.array([1, 0]))

    split = functools.partial(eqx.partition, filter_spec=eqx.is_inexact_array)
    return js.Network(init, lambda model, x: model(x)), split, eqx.combine


def td_loss(values, params, target, rows):
    ahead = jax.vmap(values, (None, 0))(target, rows.next_observation)
    now = jax.vmap(values, (None, 0))(params, rows.observation)[jnp.arange(4), rows.action]
    goal = rows.reward + rows.discount * jnp.sum(rows.next_policy * ahead, 1)
    return jnp.mean((now - goal) ** 2) / 2


def adamw_step(values, state, rows, ridge):
    params, target, moments = state
    slope = jax.grad(td_loss, 1)(values, params, target, rows)
    slope = jax.tree.map(lambda g, w: g + ridge * w, slope, params)
    change, moments = ADAMW.update(slope, moments, params)
    params = optax.apply_updates(params, change)
    return params, optax.incremental_update(params, target, 0.3), moments


class Own(js.Iterative):
    network: js.Network = None
    num_updates = 6
    batch_size = 4

    def init(self, weights):
        return weights, weights, ADAMW.init(weights)

    def step(self, state, rows, count):
        return adamw_step(self.network.apply, state, rows, 0.0)

    def weights(self, state):
        return state[0]


def plain(tree):
    def leaf(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x).tolist()

    return [leaf(x) for x in jax.tree.leaves(tree) if not callable(x)]


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True], ids=["TD", "own rule"])
@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model])
def test_only_parameters_are_trained(make, own):
    network, split, join = make()
    start, ridge = network.init(KEY, X), 0.0 if own else 0.2
    params, rest = split(start)
    step = jax.jit(functools.partial(adamw_step, lambda p, x: network.apply(join(p, rest), x)))
    state = params, params, ADAMW.init(params)
    for rows in ORDER:
        state = step(state, jax.tree.map(lambda x, rows=rows: x[rows], DATA), ridge)

    rule = Own(network) if own else js.TD(0.05, 1, 0.3, 6, ridge, 4, ADAMW, network)
    found = js.fit(rule, DATA, order=ORDER, initial_weights=start, record_every=6, backend="scan")
    expected = jax.flatten_util.ravel_pytree(state[0])[0]
    np.testing.assert_allclose(found.path[-1], expected, atol=1e-5)
    assert plain(split(found.weights)[1]) == plain(rest)
    np.testing.assert_allclose(
        network.apply(found.weights, X), network.apply(join(state[0], rest), X), atol=1e-5
    )


def test_a_rule_that_calls_its_model_directly_leaves_its_numbers_alone():
    eqx = import_or_skip("equinox")

    class Model(eqx.Module):
        w: jax.Array
        scale: float = 2.0

    class Direct(js.Iterative):
        num_updates = 1

        def step(self, w, row, count):
            slope = jax.grad(
                lambda w: w["a"].scale * w["a"].w * w["b"]["batch_stats"]["m"] * w["c"]
            )(w)
            return jax.tree.map(lambda w, g: w - g, w, slope)

    start = {
        "a": Model(jnp.ones(())),
        "b": {"params": {}, "batch_stats": {"m": jnp.array(3.0)}},
        "c": 1.0,
    }
    found = js.fit(Direct(), DATA, order=[0], initial_weights=start).weights
    assert jax.tree.leaves(found) == [-5.0, 2.0, 3.0, -5.0]


def linen_dropout(named):
    """v = dropout(w), of 64 numbers that start at 1, summed in two halves."""
    nn = import_or_skip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            w = self.param("w", nn.initializers.ones, (2, 32))
            return nn.Dropout(0.5, deterministic=not train)(w).sum(1)

    def apply(w, x, key):
        return Model().apply(w, x, rngs={"dropout": key})

    return js.Network(Model().init, apply if named else Model().apply)


def nnx_dropout(named):
    nnx = import_or_skip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.w, self.dropout = nnx.Param(jnp.ones((2, 32))), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, rngs=None):
            return self.dropout(self.w[...], rngs=rngs).sum(1)

    if named:
        return js.Network(lambda key, x: Model(None), lambda m, x, key: m(x, nnx.Rngs(key)))
    return js.Network(lambda key, x: Model(nnx.Rngs(key)), lambda m, x: m(x))


def equinox_dropout(named):
    eqx = import_or_skip("equinox")

    def apply(m, x, key):
        return m[1](m[0], key=jax.random.split(key)[0]).sum(1)

    return js.Network(
        lambda key, x: (jnp.ones((2, 32)), eqx.nn.Dropout(0.5)),
        apply if named else lambda m, x: m[1](m[0]).sum(1),
    )


LOOP = js.Experience([[0.0]], [0], [1.0], [0.5], [[0.0]], next_policy=[[0.0, 1.0]])


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True], ids=["no key", "key"])
@pytest.mark.parametrize("make", [linen_dropout, nnx_dropout, equinox_dropout])
def test_dropout_has_a_new_mask_at_each_step_and_none_in_the_target(make, named):
    rule = js.TD(1e-3, 100, num_updates=2, value=make(named))
    path = js.fit(rule, LOOP, key=KEY, record_every=1, backend="scan").path[:, :32]
    before = np.stack([np.ones(32), path[0]])
    kept = path != before
    assert 4 < kept[0].sum() < 28 and (kept[0] != kept[1]).any()
    # The next value is exactly 32, and a weight that is kept counts twice.
    errors = np.sum(2 * kept * before, 1, keepdims=True) - (1 + 0.5 * 32)
    np.testing.assert_allclose(path, before - 1e-3 * errors * 2 * kept, rtol=1e-6)


class Subclass(js.TD):
    def step(self, state, row, count):
        return super().step(state, row, count)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [js.CQL, js.IQL, Subclass])
def test_every_rule_with_a_target_trains_with_dropout(kind):
    network = equinox_dropout(False)
    others = {"actor": network, "state_value": js.MLP(())} if kind is js.IQL else {}
    rule = kind(1e-3, num_updates=1, value=network, **others)
    weights = js.fit(rule, LOOP, key=KEY, backend="scan").weights
    models = [weights["value"], weights["actor"]] if others else [weights]
    masks = [np.asarray(model[0][0] != 1) for model in models]
    assert all(4 < x.sum() < 28 for x in masks) and len({x.tobytes() for x in masks}) == len(masks)
    with pytest.raises(ValueError, match="dropout draws at random: pass key"):
        js.fit(rule, LOOP, order=[0])


@pytest.mark.slow
def test_twins_share_their_dropout_and_are_scored_without_it():
    study = js.Stability(10, keep_weights=True)
    rule = js.TD(1e-3, num_updates=20, value=equinox_dropout(True))
    data = js.FixedData(dataclasses.replace(DATA, action=0 * DATA.action))
    runs = js.sweep(study, rule, data, seeds=2, backend="scan").isel(step=-1)
    change = (runs["weights"] - runs["twin_weights"]).values
    # With other masks the twins would be about as far from each other as from their start.
    assert 0 < runs["parameter_gap"].max() < 0.2 * np.linalg.norm(runs["weights"][0] - 1)
    np.testing.assert_allclose(runs["prediction_gap"], abs(change[:, :32].sum(1)), atol=1e-5)


def linen_batch_norm():
    model = import_or_skip("flax.linen").BatchNorm(use_running_average=False)
    return js.Network(model.init, lambda w, x: model.apply(w, x, mutable=True)[0][:2])


def nnx_batch_norm():
    nnx = import_or_skip("flax.nnx")
    return js.Network(lambda key, x: nnx.BatchNorm(3, rngs=nnx.Rngs(key)), lambda m, x: m(x)[:2])


def equinox_batch_norm():
    nn = import_or_skip("equinox").nn
    return js.Network(
        lambda key, x: nn.make_with_state(nn.BatchNorm)(3, "batch", mode="batch"),
        lambda w, x: w[0](x, w[1])[0][:2],
    )


def linen_without_a_key():
    network = linen_dropout(False)
    return js.Network(network.init, lambda w, x: network.apply(w, x))


def always_noisy():
    return js.Network(lambda key, x: jnp.ones(2), lambda w, x, key: w * jax.random.normal(key))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        pytest.param(linen_batch_norm, "BatchNorm does in training", marks=pytest.mark.slow),
        pytest.param(nnx_batch_norm, "BatchNorm does in training", marks=pytest.mark.slow),
        pytest.param(equinox_batch_norm, "BatchNorm does in training", marks=pytest.mark.slow),
        pytest.param(linen_without_a_key, "dropout has no key", marks=pytest.mark.slow),
        (always_noisy, "could not be switched off"),
    ],
)
def test_what_cannot_run_says_why(make, cause):
    with pytest.raises(ValueError, match=cause):
        js.fit(js.TD(num_updates=1, value=make()), DATA, key=KEY)


@pytest.mark.slow
def test_a_network_in_bfloat16_is_summarized_and_stored(tmp_path):
    network = js.Network(lambda key, x: jnp.zeros((2, 3)), lambda w, x: (w @ x).astype("bfloat16"))
    rules = {"narrow": js.TD(num_updates=20, value=network)}
    study = js.Stability(10, keep_weights=True)
    runs = js.sweep(study, rules, js.FixedData(DATA), seeds=2, out=tmp_path, backend="scan")
    assert js.load(tmp_path)["prediction_gap"].dtype == np.float32
    gap = runs["prediction_gap"].isel(step=-1).mean().item()
    assert gap > 0 and js.summarize(runs).loc["prediction_gap"]["mean"].item() == pytest.approx(gap)


@pytest.mark.parametrize("verb", [js.fit, js.certify])
@pytest.mark.parametrize(
    "network",
    [js.MLP((100_000, 10_000_000)), js.Network(lambda k, x: jnp.ones((10**6, 10**6)), jnp.dot)],
    ids=["MLP", "Network"],
)
def test_a_network_too_large_for_memory_is_refused(verb, network):
    with pytest.raises(
        ValueError, match=r"Training a network of 1,000,0\d\d,\d+,\d+ weights would"
    ):
        verb(js.TD(value=network), DATA, key=KEY)
