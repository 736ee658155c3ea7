"""TD3+BC, IQL and behavior cloning, and a user's actors and critics."""

import dataclasses

import continuous_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab.numerics import keys

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
ORDER = RANDOM.integers(20, size=(30, 4))
NET = js.MLP((5,))
SHARED = {
    "step_size": 0.02,
    "num_updates": 30,
    "batch_size": 4,
    "optimizer": optax.sgd,
    "actor": NET,
}
SCALED = RANDOM.uniform(-1, 1, (20, 2))
NOW, FOLLOWING = RANDOM.normal(size=(2, 20, 3))
OUTCOME = RANDOM.normal(size=20), 0.9 * (np.arange(20) % 5 > 0), FOLLOWING
ROWS = js.Experience(NOW, SCALED * [2, 5] + [0, 15], *OUTCOME, action_bounds=([-2, 10], [2, 20]))
BACKENDS = ["scan", pytest.param("kernel", marks=pytest.mark.slow)]


def draw_layers(inputs, outputs):
    shapes = (inputs, 5), (5, outputs)
    return [(RANDOM.normal(size=x) / 2, RANDOM.normal(size=x[1]) / 2) for x in shapes]


START = {"value": draw_layers(5, 1), "second_value": draw_layers(5, 1), "actor": draw_layers(3, 2)}
IQL_START = START | {"state_value": draw_layers(3, 1), "log_std": np.array([-0.3, 2.5])}
TD3BC = js.TD3BC(**SHARED, value=NET, target_rate=0.3, policy_noise=0.6, alpha=1.5)
IQL = js.IQL(**SHARED, value=NET, state_value=NET, target_rate=0.3, expectile=0.8, temperature=2)


def assert_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-3, 1e-4), actual, expected)


def fit_in_order(rule, start, backend="scan", rows=ROWS):
    result = js.fit(rule, rows, key=KEY, order=ORDER, initial_weights=start, backend=backend)
    assert result.status == js.Status.OK
    return result.weights


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "kernel":
        request.getfixturevalue("cxx")
    return request.param


def test_td3bc_equals_a_plain_loop(backend):
    step_keys = (jax.random.fold_in(keys.stream(KEY, "steps"), count) for count in range(30))
    noise = np.clip([0.6 * jax.random.normal(key, (4, 2)) for key in step_keys], -0.5, 0.5)
    expected = reference.fit_td3bc(START, ROWS, SCALED, ORDER, noise, 0.02, 0.3, 1.5)
    assert_close(fit_in_order(TD3BC, START, backend), expected)


def test_iql_equals_a_plain_loop(backend):
    expected = reference.fit_iql(IQL_START, ROWS, SCALED, ORDER, 0.02, 0.3, 0.8, 2)
    assert_close(fit_in_order(IQL, IQL_START, backend), expected)


def test_cloning_equals_a_plain_loop(backend):
    rule, layers = js.BC(**SHARED), START["actor"]
    expected = reference.clone_continuous(layers, ROWS, SCALED, ORDER, 0.02)
    assert_close(fit_in_order(rule, {"actor": layers}, backend), expected)
    action, layers = np.arange(20) % 3, draw_layers(3, 3)
    legal = (RANDOM.random((20, 3)) < 0.6) | np.eye(3, dtype=bool)[action]
    rows = js.Experience(NOW, action, *OUTCOME, np.full((20, 3), 1 / 3), legal=legal)
    expected = reference.clone_discrete(layers, rows, ORDER, 0.02)
    assert_close(fit_in_order(rule, {"actor": layers}, backend, rows), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"), [(js.TD3BC, 0.355011), (js.IQL, 0.413728), (js.BC, 0)]
)
def test_the_known_actions_of_a_bandit(kind, expected, cxx):
    action, state = np.linspace(-1, 1, 2001)[:, None], np.ones((2001, 1))
    outcome = -1 - (action[:, 0] - 0.5) ** 2, np.zeros(2001), state
    rows = js.Experience(state, 10 + 4 * action, *outcome, action_bounds=(6, 14))
    rule = kind(optax.cosine_decay_schedule(3e-3, 8000), num_updates=8000, batch_size=128)
    policy = js.FittedPolicy(rule, js.fit(rule, rows, key=KEY), rows)
    assert (policy([1.0]) - 10) / 4 == pytest.approx([expected], abs=0.02)


def test_iql_defaults_to_its_papers_settings_for_continuous_actions():
    def fit_weights(rule):
        return js.fit(rule, ROWS, key=KEY, backend="scan").weights

    small = {"num_updates": 5, "value": NET, "actor": NET, "state_value": NET}
    stated = js.IQL(3e-4, 1, 0.005, batch_size=64, optimizer=optax.adam, **small)
    omitted = dataclasses.replace(js.IQL(), **small)
    jax.tree.map(np.testing.assert_array_equal, fit_weights(omitted), fit_weights(stated))
    assert_close(jax.jit(fit_weights)(omitted), fit_weights(stated))
    assert (omitted.step_size, omitted.batch_size, omitted.optimizer) == (0.05, 1, None)


@pytest.mark.slow
def test_a_stated_setting_of_iql_is_kept_even_if_it_is_the_discrete_default():
    sizes = {"value": NET, "actor": NET, "state_value": NET, "optimizer": optax.sgd}
    order, start = ORDER[:, :1], IQL_START
    rule = js.IQL(0.05, target_rate=1.0, batch_size=1, num_updates=30, temperature=0.5, **sizes)
    expected = reference.fit_iql(start, ROWS, SCALED, order, 0.05, 1, 0.7, 0.5)
    assert_close(js.fit(rule, ROWS, order=order, initial_weights=start).weights, expected)
    periodic = js.IQL(0.02, 3, batch_size=4, num_updates=30, **sizes)
    hard = dataclasses.replace(periodic, target_rate=1.0)
    assert_close(fit_in_order(periodic, start), fit_in_order(hard, start))


class Deterministic(js.Iterative):
    """One critic, no target, and an actor that climbs it."""

    value: js.MLP = NET
    actor: js.MLP = NET
    networks = "value", "actor"
    continuous_actions = True
    num_updates, batch_size = 30, 4

    def step(self, weights, rows, count):
        critic = jax.vmap(self.value.apply, (None, 0, 0))

        def measure_loss(w):
            errors = critic(w["value"], rows.observation, rows.action)[:, 0] - rows.reward
            chosen = jnp.tanh(jax.vmap(self.actor.apply, (None, 0))(w["actor"], rows.observation))
            return jnp.mean(errors**2) - critic(weights["value"], rows.observation, chosen).mean()

        return jax.tree.map(lambda w, g: w - 0.02 * g, weights, jax.grad(measure_loss)(weights))


@pytest.mark.slow
def test_the_gaps_of_a_users_actor_and_critic_follow_their_definitions():
    def measure(weights, rows):
        chosen = jnp.tanh(jax.vmap(NET.apply, (None, 0))(weights["actor"], rows.observation))
        later = jnp.tanh(jax.vmap(NET.apply, (None, 0))(weights["actor"], rows.next_observation))
        critic = jax.vmap(lambda *x: NET.apply(weights["value"], *x)[0])
        backup = rows.reward + rows.discount * critic(rows.next_observation, later)
        return chosen / 2, (critic(rows.observation, rows.action) - backup) ** 2

    def compare(index, x):
        first, second = (measure(w, x.held_out)[index] for w in (x.weights, x.twin_weights))
        return jnp.abs(first - second).mean()

    metrics = {"policy_gap": "policy_gap", "actions": lambda x: compare(0, x)}
    metrics |= {"errors": lambda x: compare(1, x), "size": lambda x: abs(x.training.action).max()}
    study = js.Stability(10, num_held_out=4, metrics=metrics)
    runs = js.sweep(study, Deterministic(), js.FixedData(ROWS), seeds=3)
    assert (runs["policy_gap"] > 1e-5).all() and (runs["size"] <= 1).all()
    np.testing.assert_allclose(runs["policy_gap"], runs["actions"], 1e-3)
    np.testing.assert_allclose(runs["bellman_gap"], runs["errors"], 1e-3)


def build_linen(output_count, final=lambda x: x):
    nn = import_or_skip("flax.linen")

    class Layers(nn.Module):
        @nn.compact
        def __call__(self, *inputs):
            return final(nn.Dense(output_count)(nn.relu(nn.Dense(5)(jnp.concatenate(inputs)))))

    def get_layers(weights):
        return [
            (x["kernel"], x["bias"]) for _, x in sorted(weights["params"].items(), reverse=True)
        ]

    return js.Network(Layers().init, Layers().apply), get_layers


def build_nnx(output_count):
    nnx = import_or_skip("flax.nnx")

    def init(key, *inputs):
        rngs, size = nnx.Rngs(key), sum(x.size for x in inputs)
        return nnx.Sequential(
            nnx.Linear(size, 5, rngs=rngs), nnx.relu, nnx.Linear(5, output_count, rngs=rngs)
        )

    def get_layers(model):
        return [(x.kernel[...], x.bias[...]) for x in (model.layers[0], model.layers[2])]

    return js.Network(init, lambda model, *x: model(jnp.concatenate(x))), get_layers


def build_equinox(output_count):
    eqx = import_or_skip("equinox")

    def init(key, *inputs):
        return eqx.nn.MLP(sum(x.size for x in inputs), output_count, 5, 1, key=key)

    def get_layers(model):
        return [(x.weight.T, x.bias) for x in model.layers]

    return js.Network(init, lambda model, *x: model(jnp.concatenate(x))), get_layers


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_linen, build_nnx, build_equinox])
def test_a_librarys_models_train_as_the_same_layers_do(build):
    (critic, get_layers), actor = build(1), build(2)[0]
    start = {"actor": actor.init(KEY, NOW[0])}
    for index, name in enumerate(["value", "second_value"], 1):
        start[name] = critic.init(jax.random.key(index), NOW[0], SCALED[0])
    rule = dataclasses.replace(TD3BC, value=critic, actor=actor)
    expected = fit_in_order(TD3BC, {name: get_layers(x) for name, x in start.items()})
    actual = fit_in_order(rule, start, "auto")
    assert_close({name: get_layers(x) for name, x in actual.items()}, expected)
    assert js.fit(dataclasses.replace(IQL, value=critic, actor=actor), ROWS, key=KEY).status == 0


@pytest.mark.slow
def test_an_actors_final_tanh_is_not_applied_twice():
    def fit_actor(final):
        rule = js.BC(**SHARED | {"actor": build_linen(2, final)[0]})
        return js.FittedPolicy(rule, js.fit(rule, ROWS, key=KEY), ROWS)(NOW[0])

    expected = fit_actor(lambda x: x)
    finals = jnp.tanh, lambda x: 1.0 * jnp.tanh(x), lambda x: jnp.clip(jnp.tanh(x), -1, 1)
    assert_close([fit_actor(x) for x in finals], [expected] * 3)
    with pytest.raises(ValueError, match="scaled tanh"):
        fit_actor(lambda x: 2 * jnp.tanh(x))


@pytest.mark.slow
def test_the_two_critics_draw_separate_dropout_and_only_in_training():
    def apply(weights, observation, action, key):
        kept = 1 if key is None else 2 * jax.random.bernoulli(key, 0.5, (3,))
        return NET.apply(weights, observation * kept, action)

    rule = dataclasses.replace(TD3BC, value=js.Network(lambda *_: START["value"], apply))
    weights = fit_in_order(rule, None)
    assert np.abs(weights["value"][0][0] - weights["second_value"][0][0]).max() > 1e-3
    plain = fit_in_order(TD3BC, START | {"second_value": START["value"]})
    assert_close(plain["value"], plain["second_value"])


def replace_row(action):
    return dataclasses.replace(ROWS, action=[*ROWS.action[:7], action, *ROWS.action[8:]])


@pytest.mark.parametrize(
    ("rule", "rows", "message"),
    [
        (TD3BC, replace_row([2.5, 12]), r"Row 7 has the action \[ ?2.5 .*\[-2, 10\] to \[2, 20\]"),
        (TD3BC, replace_row([np.nan, 12]), r"Row 7 has the action \[nan"),
        (TD3BC, dataclasses.replace(ROWS, action_bounds=None), "action_bounds=\\(low, high\\)"),
        (TD3BC, dataclasses.replace(ROWS, action_bounds=([0] * 3, 1)), "2 dimensions, got 3"),
        (TD3BC, js.Experience(NOW, [0] * 20, *OUTCOME, np.ones((20, 1))), "these are discrete"),
        (js.CQL(value=NET), ROWS, "use TD3BC, IQL or BC"),
        (js.LSTD(), ROWS, "use TD3BC, IQL or BC"),
        (js.BC(actor=js.MLP(num_actions=3)), ROWS, r"'actor' must give .* \(2,\), but gave \(3,\)"),
        (js.TD3BC(value=js.MLP(num_actions=2)), ROWS, "'value' must give one number"),
    ],
)
def test_bad_input_names_its_cause(rule, rows, message):
    with pytest.raises(ValueError, match=message):
        js.fit(rule, rows, key=KEY)


def test_ragged_actions_and_bounds_that_cross_are_refused():
    with pytest.raises(ValueError, match="Row 7's action has size 1, and row 0's 2"):
        replace_row([1.0])
    with pytest.raises(ValueError, match=r"at least 0.*\[1\] is -1"):
        dataclasses.replace(ROWS, action_bounds=([0, 2], [1, 1]))


@pytest.mark.slow
def test_a_traced_action_out_of_bounds_is_a_failure():
    def get_status(rows):
        return js.fit(js.BC(**SHARED), rows, key=KEY).status

    wrong = dataclasses.replace(ROWS, action=ROWS.action + 1)
    assert [jax.jit(get_status)(x) for x in (ROWS, wrong)] == [js.Status.OK, js.Status.DIVERGED]


@pytest.mark.slow
@pytest.mark.parametrize("rule", [TD3BC, IQL, js.BC(**SHARED)], ids=["td3bc", "iql", "bc"])
def test_a_certificate_has_the_gap_of_a_refit(rule):
    order = ORDER[:, :1].repeat(4, 1)  # A removed row then takes its whole minibatch with it.
    test = dataclasses.replace(ROWS, observation=FOLLOWING)
    result = js.certify(rule, ROWS, key=KEY, order=order, test=test)
    assert (result.bellman_gap is None) == isinstance(rule, js.BC)
    drawn = np.isin(range(20), order)
    assert (result.policy_gap.removals[drawn] > 0).all()
    assert not result.policy_gap.removals[~drawn].any()
    assert "policy_gap" in str(result) or "policy gap" in str(result).lower()
    if isinstance(rule, js.BC):
        start = js.fit(dataclasses.replace(rule, step_size=0), ROWS, key=KEY).weights["actor"]
        start = jax.device_get(start)
        orders = order, order[order[:, 0] != order[0, 0]]
        fits = (reference.clone_continuous(start, ROWS, SCALED, x, 0.02)["actor"] for x in orders)
        first, second = (reference.evaluate_actor(x, FOLLOWING) for x in fits)
        expected = np.abs(first - second).mean() / 2
        assert result.policy_gap.removals[order[0, 0]] == pytest.approx(expected, rel=1e-2)
    with pytest.raises(ValueError, match="test must have the data's action_bounds"):
        js.certify(rule, ROWS, key=KEY, test=dataclasses.replace(test, action_bounds=(-30, 30)))


@pytest.mark.slow
def test_a_constant_dimension_is_no_part_of_the_gap_or_of_a_critics_input():
    rows = js.Experience(
        NOW, np.c_[SCALED[:, 0], [5.0] * 20], *OUTCOME, action_bounds=([-1, 5], [1, 5])
    )
    blind = {
        name: [(x[0][0] * [[1], [1], [1], [1], [0]], x[0][1]), x[1]]
        for name, x in START.items()
        if name != "actor"
    }
    actors = [fit_in_order(TD3BC, START | change, rows=rows)["actor"] for change in ({}, blind)]
    assert_close(*actors)
    constant = js.FixedData(js.Experience(NOW, np.full((20, 1), 5.0), *OUTCOME))
    study = js.Stability(10, num_held_out=4, changed="order", metrics="policy_gap")
    runs = js.sweep(study, js.BC(**SHARED), constant, seeds=2)
    assert (runs["policy_gap"] == 0).all() and (runs["parameter_gap"] > 0).all()
