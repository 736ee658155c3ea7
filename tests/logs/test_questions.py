"""Time limits, horizons, starts and loops, against known values."""

import pickle

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js

MDP = ref.random_mdp(0)
POLICY = np.random.default_rng(0).dirichlet(np.ones(2), 6)
LOG = ref.simulate(MDP, 60, seed=1)


def evaluate(log, **options):
    return js.evaluate(log, **{"discount": 1, "num_resamples": 40} | options)


@pytest.mark.parametrize(
    ("name", "options", "value"),
    [
        ("cut_at_limit", {"policy": "logged"}, 2),
        ("bandit_last_row", {"discount": 0, "policy": "uniform"}, 5 / 12),
        ("rare_loop", {"policy": lambda s: {0: 1}}, 0.99),
        ("start_weights", {"discount": 0.9, "policy": "uniform", "start": "uniform"}, 0.5),
        *(("fixed_horizon", {"policy": lambda s: 1, "horizon": n}, n - 1) for n in (1, 2, 3, 5)),
    ],
)
def test_cases(name, options, value):
    assert evaluate(ref.CASES / f"{name}.csv", **options).value == pytest.approx(value)


def halving(limits):
    """Every step pays 1, and exactly half of the episodes end at each: the value is 2."""
    rows = []
    for episode, (limit, number) in enumerate((x, n) for x in limits for n in range(1, 65)):
        length = (number & -number).bit_length()
        for step in range(min(length, limit)):
            done = step == length - 1
            rows.append((episode, 0, 0, 1.0, 0, done, not done and step == limit - 1, 1.0))
    names = ["episode", "state", "action", "reward", "next_state", "done", "truncated", "p"]
    return pd.DataFrame(rows, columns=names)


@pytest.mark.parametrize("limits", [(2,), (2, 3, 5)], ids=["one limit", "several"])
@pytest.mark.parametrize("dropped", [[], ["next_state"]], ids=["next states", "none"])
@pytest.mark.parametrize("features", [None, js.Polynomial(0)], ids=["table", "numeric"])
@pytest.mark.parametrize("policy", ["logged", ["p"], "uniform"], ids=str)
def test_leaving_rows_out_does_not_select_on_the_outcome(limits, dropped, features, policy):
    result = evaluate(halving(limits).drop(columns=dropped), policy=policy, features=features)
    assert result.value == pytest.approx(2)


@pytest.mark.parametrize("features", [None, js.Polynomial(5)], ids=["table", "numeric"])
def test_a_time_limit_on_a_random_problem(features):
    moves, rewards = ref.random_mdp(2, stop=0.4)
    mdp = moves, rewards + 3
    log = ref.limited(ref.simulate(mdp, 3000, seed=0), 3).drop(columns="next_state")
    log = log.assign(p0=POLICY[log.state, 0], p1=POLICY[log.state, 1])
    result = evaluate(log, policy=["p0", "p1"], features=features)
    assert result.value == pytest.approx(
        ref.true_value(mdp, POLICY, 1), abs=3 * result.resamples.std()
    )


def induction(log, horizon, starts):
    phi, reward, gammas, psi, start = ref.one_hot(log, POLICY, 0.9, starts)
    theta = np.zeros(phi.shape[1])
    for _ in range(horizon):
        theta = np.linalg.lstsq(phi, reward + gammas * (psi @ theta))[0]
    return start @ theta


@pytest.mark.slow
@pytest.mark.parametrize("features", [None, js.Polynomial(5)], ids=["table", "numeric"])
@pytest.mark.parametrize("horizon", [1, 4])
def test_a_horizon_is_backward_induction(features, horizon):
    options = {"discount": 0.9, "policy": lambda s: POLICY[int(np.ravel(s)[0])]}
    result, starts = (
        evaluate(LOG, horizon=horizon, features=features, **options),
        ref.first_states(LOG),
    )
    assert result.value == pytest.approx(induction(LOG, horizon, starts))
    assert result.interval[0] < ref.finite_value(MDP, POLICY, 0.9, horizon) < result.interval[1]
    changes = [induction(LOG.drop(i), horizon, starts) - result.value for i in LOG.index]
    top = result.influential[0]
    assert top["transition"] == np.abs(changes).argmax()
    assert top["change"] == pytest.approx(changes[top["transition"]])


@pytest.mark.parametrize("features", [None, js.Polynomial(2)], ids=["table", "numeric"])
def test_a_long_horizon_is_no_horizon(features):
    options = {"discount": 0.9, "policy": "uniform", "features": features}
    endless, long = evaluate(LOG, **options), evaluate(LOG, horizon=200, **options)
    assert [long.value, *long.interval] == pytest.approx([endless.value, *endless.interval])
    for key, number in endless.diagnostics.items():
        assert key == "condition_number" or long.diagnostics[key] == pytest.approx(number), key


@pytest.mark.parametrize("flag", ["done", "truncated"])
@pytest.mark.parametrize("features", [None, js.Polynomial(1)], ids=["table", "numeric"])
def test_a_reward_at_the_last_step_counts_once(flag, features):
    step, action = np.tile(np.arange(4), 100), np.random.default_rng(0).integers(2, size=400)
    reward = action + 10 * (step == 3)
    log = {"s": np.arange(400) % 3, "a": action, "r": reward, flag: step == 3}
    result = evaluate(log, policy=lambda s: 1, horizon=4, features=features)
    assert result.value == pytest.approx(14) and result.reliable


def test_steps_are_counted_in_time_and_not_in_the_file():
    log = LOG.assign(clock=LOG.index, propensity=0.5)
    options = {"policy": POLICY, "discount": 0.9, "horizon": 3, "columns": {"time": "clock"}}
    ordered, shuffled = (evaluate(x, **options) for x in (log, log.sample(frac=1, random_state=0)))
    assert shuffled.observed == pytest.approx(ordered.observed)
    assert shuffled.estimates["importance"].value == pytest.approx(
        ordered.estimates["importance"].value
    )


def test_forms_of_start_agree(tmp_path):
    expected = ref.dense_value(ref.one_hot(LOG, POLICY, 0.9, [2, 5, 5, 5]))
    table = pd.DataFrame({"state": [2, 5], "probability": [0.25, 0.75]})
    table.to_csv(tmp_path / "start.csv", index=False)
    for start in ({2: 1, "5": 3}, [0, 0, 0.25, 0, 0, 0.75, 0], table, tmp_path / "start.csv"):
        result = evaluate(LOG, discount=0.9, policy=POLICY, start=start)
        assert result.value == pytest.approx(expected)
    row = result.influential[0]["transition"]
    without = ref.dense_value(ref.one_hot(LOG.drop(row), POLICY, 0.9, [2, 5, 5, 5]))
    assert result.influence[row] == pytest.approx(without - expected)
    options = {"policy": lambda x: POLICY[int(x[0])], "features": js.Polynomial(5)}
    numeric = evaluate(LOG, discount=0.9, start=[[2], [5], [5], [5]], **options)
    assert numeric.value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": {9: 1}}, "no row of the log leaves, such as '9'"),
        ({"start": {0: -1, 1: 2}}, "weights of at least 0"),
        ({"start": {0: 0}}, "a weight above 0"),
        ({"start": 3}, "a dict from state to weight"),
        ({"start": "first"}, "no file named 'first'"),
        ({"start": {0: 1}, "features": js.Polynomial(1)}, r"shape \[starts, 1\]"),
        ({"start": [[0.0]], "features": js.Polynomial(1)}, "known only at the log's own rows"),
        ({"horizon": 0}, "horizon must be a whole number from 1"),
        ({"horizon": 3, "algorithm": js.BRM()}, "A horizon needs LSTD"),
    ],
)
def test_bad_questions_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(LOG, policy="logged", **options)


@pytest.mark.parametrize("features", [None, lambda x: x == np.arange(6)], ids=["table", "numeric"])
def test_the_table_of_values(features):
    result = evaluate(LOG, discount=0.9, policy="uniform", features=features)
    table = pickle.loads(pickle.dumps(result)).values()
    phi, reward, gammas, psi, _ = ref.one_hot(LOG, "uniform", 0.9, [0])
    q = np.linalg.solve(phi.T @ (phi - gammas[:, None] * psi), phi.T @ reward)
    np.testing.assert_allclose(table.q, q)
    np.testing.assert_allclose(table.v, q.reshape(6, 2).mean(1).repeat(2))
    assert table.iloc[:, :2].astype(int).to_numpy().tolist() == [*map(list, np.ndindex(6, 2))]


def test_rewards_on_the_way_into_an_idle_loop_count():
    rows = [("a", 0, 2, "b", 0), ("b", 0, 3, "c", 0), ("c", 0, 0, "c", 0), ("c", 1, 7, "", 1)]
    rows += [("a", 0, 1, "d", 0), ("d", 0, 0, "d", 0), ("d", 0, 4, "", 1)]
    log = pd.DataFrame(rows, columns=["state", "action", "reward", "next_state", "done"])
    result = evaluate(log, policy=lambda s: 0)
    assert result.value == pytest.approx(5)
    assert result.influence[6] == pytest.approx(-2)
    assert ref.doubted(result, "50% the policy reaches a state after which")
