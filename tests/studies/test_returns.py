"""The twins' policies and returns, and a policy that is taken out of a fit."""

import functools

import control_reference as reference
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import softmax

import jaxstab as js
from jaxstab.data.action_spaces import Discrete
from jaxstab.models import get_model
from jaxstab.models.policies import policy_at_rows

KEY = jax.random.key(0)
DECISIONS = ["policy_gap", "return", "return_gap"]
GARNET = js.Garnet(num_states=6, num_actions=3, branching=2, discount=0.8)


def study(size=30, every=100, metrics=DECISIONS, **settings):
    return js.Stability(size, 200, every, metrics=metrics, keep_weights=True, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        js.CQL(0.5, num_updates=200, penalty=0.1),
        js.LSTD(ridge=0.01),
        js.IQL(0.5, num_updates=200, **dict.fromkeys(js.IQL.networks, js.MLP(()))),
    ],
    ids=["cql", "lstd", "iql"],
)
def test_on_a_known_model_the_curves_are_exact(rule):
    def share(state, snapshot):
        rows = snapshot.held_out
        seen = (
            rows.observation if hasattr(rows, "action") else rows.features.reshape(-1, 3, 6).sum(1)
        )
        return seen[:, state].mean()

    metrics = {x: x for x in DECISIONS} | {f"at{k}": functools.partial(share, k) for k in range(6)}
    runs = js.sweep(study(10, metrics=metrics), rule, GARNET, seeds=12, backend="scan")
    for seed in range(12):
        run, tables = runs.isel(seed=seed, step=-1), []
        for name in ("weights", "twin_weights"):
            vector = run[name].values.astype(float)
            if isinstance(rule, js.IQL):
                tables.append(softmax(vector[:18].reshape(6, 3) + vector[18:21], 1))
            else:
                tables.append(np.eye(3)[vector.reshape(3, 6).argmax(0)])
        first, second = map(GARNET.policy_value, tables)
        gap = np.abs(tables[0] - tables[1]).sum(1) / 2 @ [run[f"at{k}"] for k in range(6)]
        found = [run[name] for name in DECISIONS]
        np.testing.assert_allclose(found, [gap, first, abs(first - second)], atol=1e-4)
    assert (runs["return_gap"] > 1e-3).any()


@pytest.mark.slow
def test_a_policy_that_never_ends_has_an_infinite_return_and_is_counted():
    """Action 0 stays, at a cost, and no data tell the fit so."""
    moves = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], float)
    rewards = np.array([[-1.0, -2.0], [0, 0]])
    problem = js.FiniteMDP(moves, rewards, 1.0, terminal=[False, True], start=[1, 0])
    runs = js.sweep(study(), js.TD(0.0, num_updates=1, backup="max"), problem, seeds=2)
    assert (runs["return"] == -np.inf).all() and (runs["return_gap"] == 0).all()
    assert js.summarize(runs).loc["return", "failed"] == 2


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("name", "changed"), [("double", "data"), ("iql", "none")])
def test_a_log_s_return_is_that_of_its_policy_in_gymnasium(name, changed):
    log = js.collect("CartPole-v1", num_steps=3000)
    problem = js.FixedData.from_log(log, discount=0.99, policy="uniform", simulator=js.CartPole())
    net = js.MLP((16,))
    settings = {"num_updates": 3000, "batch_size": 16, "optimizer": optax.adam, "value": net}
    rules = {
        "double": js.TD(0.01, 50, backup="double", **settings),
        "iql": js.IQL(0.01, 50, state_value=net, actor=net, **settings),
    }
    twins = study(1000, 1500, num_rollouts=100, changed=changed)
    run = js.sweep(twins, rules[name], problem, seeds=1).sel(seed=0, step=3000)
    assert (run["policy_gap"] + run["return_gap"] > 0) == (changed == "data")
    policy = js.FittedPolicy(rules[name], run, problem)
    layers = jax.device_get(policy.weights["actor"] if name == "iql" else policy.weights)

    # The scale that training saw, recovered from its rows.
    raw, seen = log.filter(regex="^state_").to_numpy(), np.asarray(problem.data.observation)
    spread = raw.std(0) / seen.std(0)

    def by_hand(state):
        outputs = reference.forward(layers, (state - raw[0]) / spread + seen[0])[0]
        return softmax(outputs) if name == "iql" else np.eye(2)[outputs.argmax()]

    ours = jax.vmap(policy.probabilities)(raw[:300])
    np.testing.assert_allclose(ours, [*map(by_hand, raw[:300])], atol=1e-4)
    lengths = js.collect("CartPole-v1", policy=by_hand, num_steps=8000).groupby("episode").size()
    lengths = lengths.iloc[:-1]
    error = lengths.std() * (1 / len(lengths) + 1 / 100) ** 0.5
    assert lengths.mean() > 50 and abs(run["return"] - lengths.mean()) < 4 * error

    env = gym.make("CartPole-v1")
    assert env.step(policy(env.reset(seed=0)[0]))[1] == 1
    draws = [policy(raw[0]) for _ in range(400)]
    assert np.mean(draws) == pytest.approx(by_hand(raw[0])[1], abs=0.1)
    evaluate = functools.partial(js.evaluate, log[:600], discount=0.9, features=js.Polynomial(1))
    values = [evaluate(policy=x, num_resamples=40) for x in (policy, by_hand)]
    assert values[0].value == pytest.approx(values[1].value, rel=1e-3)


def table_log(states, actions):
    """The first state's second action pays 1, and so does the second state's first."""
    rows = [
        (s, a, float(i != j), s, True) for i, s in enumerate(states) for j, a in enumerate(actions)
    ]
    return pd.DataFrame(rows * 5, columns=["state", "action", "reward", "next_state", "terminated"])


@pytest.mark.parametrize(
    ("states", "actions"), [([10, 9], [0, 2]), (["dry", "wet"], ["drain", "water"])]
)
def test_a_policy_speaks_in_the_log_s_own_states_and_actions(states, actions):
    log = table_log(states, actions)
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform")
    fitted = js.fit(js.LSTD(), problem.sample(KEY, problem.num_training))
    policy = js.FittedPolicy(js.LSTD(), fitted, problem)
    assert [policy(state) for state in states] == actions[::-1]
    assert js.evaluate(log, policy=policy, discount=0.9).value == pytest.approx(1)


@pytest.mark.slow
def test_a_log_s_simulator_may_know_its_model_and_more_actions():
    """The log has its states in the order 10, 9, and never takes the action 1."""
    moves, rewards = np.zeros((12, 3, 12)), np.zeros((12, 3))
    moves[:, :, 11], rewards[10], rewards[9] = 1, [0, -5, 1], [1, -5, 0]
    ends, start = np.arange(12) == 11, np.isin(np.arange(12), [9, 10]) / 2
    simulator = js.FiniteMDP(moves, rewards, 0.9, terminal=ends, start=start)
    log = table_log([10, 9], [0, 2])
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform", simulator=simulator)
    with pytest.raises(ValueError, match="the same discount"):
        js.FixedData.from_log(log, discount=0.5, policy="uniform", simulator=simulator)
    runs = js.sweep(js.Stability(15, metrics=["return"]), js.LSTD(), problem, seeds=2)
    np.testing.assert_allclose(runs["return"], 1, atol=1e-6)


@pytest.mark.slow
def test_a_linear_policy_on_a_log_gets_its_basis_and_its_constant():
    log = js.collect("CartPole-v1", num_steps=500)
    raw = log.filter(regex="^state_").to_numpy()
    for features in (None, js.Fourier(1)):
        problem = js.FixedData.from_log(log, discount=0.9, policy="uniform", features=features)
        seen = np.asarray(problem.data.observation)
        for rows in [seen] if features else [seen, np.insert(seen, 0, 1, 1)]:
            weights = np.random.default_rng(0).normal(size=(2, rows.shape[1]))
            policy = js.FittedPolicy(js.CQL(), weights.ravel(), problem)
            found = jax.vmap(policy.probabilities)(raw).argmax(1)
            np.testing.assert_array_equal(found, (rows @ weights.T).argmax(1))
            assert 0 < found.mean() < 1


@pytest.mark.slow
def test_a_certificate_names_the_rows_that_change_the_decisions():
    """Two rows each decide a state alone. A third moves the weights most, and no decision."""
    state, action = np.array([0, 0, 1, 1, 2, 2, 2]), np.array([0, 1, 0, 1, 0, 0, 1])
    seen, reward = np.eye(3)[state], np.array([1, 2, 1, 2, 90, 10, 1])
    rows = js.Experience(seen, action, reward, np.zeros(7), seen, np.full((7, 2), 0.5))
    test = jax.tree.map(lambda x: x[np.array([0, 2, 2, 2, 4])], rows)
    rule = js.TD(0.5, num_updates=70, backup="double")
    found = js.certify(rule, rows, order="sequential", test=test)
    np.testing.assert_allclose(found.policy_gap.removals, [0, 0.2, 0, 0.6, 0, 0, 0])
    assert [x["index"] for x in found.decisive] == [3, 1]
    assert found.influential[0]["index"] in (4, 5)
    assert "change the decisions most" in str(found) and js.plot(found).axes
    assert found.to_dict()["policy_gap"]["expected"] == pytest.approx(2 * 0.8 / 7)
    by_episode = js.certify(rule, rows, order="sequential", test=test, episodes=[*"aabcddd"])
    assert [x["episode"] for x in by_episode.decisive] == ["c", "a"]
    assert js.certify(js.LSTD(), rows, test=test).policy_gap is None


@pytest.mark.slow
def test_a_kept_run_is_rebuilt_with_the_arrays_that_its_seed_drew():
    def init(key, observation):
        return {
            "params": {"w": jnp.ones((4, 3))},
            "batch_stats": {"b": jax.random.normal(key, (6, 4))},
        }

    network = js.Network(init, lambda w, x: x @ w["batch_stats"]["b"] @ w["params"]["w"])
    rule = js.CQL(num_updates=50, value=network)
    runs = js.sweep(study(), rule, GARNET, seeds=3, root_seed=7, backend="scan")
    for seed in range(3):
        policy = js.FittedPolicy(rule, runs.sel(seed=seed), GARNET)
        value = GARNET.policy_value(np.eye(3)[[policy(state) for state in range(6)]])
        assert value == pytest.approx(runs["return"][seed, -1].item(), abs=1e-4)
    with pytest.raises(ValueError, match="must be the sweep's own"):
        js.FittedPolicy(rule, runs.sel(seed=0), js.ChainWalk(6))
    with pytest.raises(ValueError, match="pass the run itself"):
        js.FittedPolicy(rule, runs["weights"][0, -1], GARNET)


def test_a_policy_takes_observations_that_are_dicts():
    seen = {"place": np.eye(2), "goal": np.zeros((2, 1))}
    rows = js.Experience(seen, [0, 1], [1, 1], [0, 0], seen, np.full((2, 2), 0.5))
    policy = js.FittedPolicy(js.CQL(), np.array([0, 1, 0, 0, 0, 1.0]), rows)
    assert [policy({"goal": [0], "place": x}) for x in ([1, 0], [0, 1])] == [0, 1]


def test_a_policy_knows_a_log_s_columns_by_name_and_keeps_its_masks():
    log = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "v"])
    log = log.assign(action=np.arange(40) % 2, terminated=True, a0=1, a1=1)
    log["reward"] = log["action"] * log["x"]
    settings = {"discount": 0.0, "policy": "uniform", "scale": False}
    problem = js.FixedData.from_log(log, columns={"state": ["x", "v"]}, **settings)
    policy = js.FittedPolicy(js.CQL(), np.array([0, 0, 1, 0.0]), problem)
    assert policy([2, -2]) == policy({"x": 2, "v": -2}) == 1
    evaluate = functools.partial(js.evaluate, log, discount=0, features=js.Polynomial(1))
    value = evaluate(policy=policy, columns={"state": ["v", "x"]}).value
    assert value == pytest.approx(np.maximum(log["x"], 0).mean())
    with pytest.raises(ValueError, match="has the keys"):
        policy({"x": 2, "speed": -2})

    masked = js.FixedData.from_log(
        log, columns={"state": ["x", "v"]}, legal=["a0", "a1"], **settings
    )
    with pytest.raises(ValueError, match="needs one for each observation"):
        js.FittedPolicy(js.CQL(), np.zeros(4), masked)([2, -2])
    log = table_log([0, 1], [0, 1]).query("state == 1 or action == 0")
    problem = js.FixedData.from_log(log, legal="logged", **settings)
    assert [*map(js.FittedPolicy(js.CQL(), np.array([0, 0, 1, 1.0]), problem), (0, 1))] == [0, 1]


def test_with_only_next_masks_the_policies_are_compared_where_those_are_known():
    masks = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]], bool)
    same = jnp.ones((3, 1))
    rows = js.Experience(same, None, None, jnp.array([1, 1, 0]), same, None, next_legal=masks)
    model = get_model(js.CQL())
    each = [policy_at_rows(model, jnp.array(w), rows) for w in ([1.0, 2, 3], [1.0, 3, 2])]
    assert Discrete(3).distance(*each) == 0.5


def test_a_simulator_that_did_not_make_the_log_is_refused():
    log = js.collect("CartPole-v1", num_steps=200)
    read = functools.partial(js.FixedData.from_log, discount=0.9, policy="uniform")
    with pytest.raises(ValueError, match=r"MountainCar cannot simulate .* has 2 numbers"):
        read(log, simulator=js.MountainCar())
    with pytest.raises(ValueError, match="have the action 2"):
        read(log.assign(action=log["action"] + 1), simulator=js.CartPole())
    with pytest.raises(TypeError, match="simulator must be"):
        read(log, simulator=gym.make_vec("CartPole-v1", 2))
    swapped = {"state": [f"state_{k}" for k in (1, 0, 2, 3)]}
    swapped["next_state"] = [f"next_{x}" for x in swapped["state"]]
    with pytest.raises(ValueError, match="order of the state's columns"):
        read(log, columns=swapped, simulator=js.CartPole())
    assert read(log.round(3), simulator=js.CartPole()).simulator == js.CartPole()


def on(problem, rule=None):
    return js.sweep(study(5), rule or js.TD(num_updates=1), problem, seeds=1, backend="scan")


def fixed():
    return js.FixedData.from_log(
        table_log([0, 1], [0, 1]), discount=0.9, policy="uniform", held_out=0.5
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: js.sweep(js.Stability(5, metrics=["return"]), js.LSTD(), fixed()), "name none"),
        (lambda: on(js.BoyanChain(degree=1, action_values=False)), "action_values=True"),
        (lambda: js.FittedPolicy(js.CQL(), np.ones(3), fixed()), "has 3 numbers, .* fits 4"),
        (lambda: js.FittedPolicy(js.CQL(), np.ones((2, 4)), fixed()), "those of one run"),
        (lambda: js.FittedPolicy(js.CQL(), np.full(4, np.nan), fixed()), "had diverged"),
        (lambda: js.FittedPolicy(js.CQL(), np.ones(4), fixed())([1, 2]), "has 2 numbers"),
        (lambda: js.FittedPolicy(js.CQL(), np.ones(4), fixed())(0, [0, 0]), "allows no action"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
