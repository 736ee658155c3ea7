"""Every form of a policy gives one answer."""

import jax.numpy as jnp
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js

LOG = ref.simulate(ref.random_mdp(0), 25, seed=1)
TABLE = np.random.default_rng(0).dirichlet(np.ones(2), 6)
ROWS = pd.DataFrame(
    [(s, a, p) for (s, a), p in np.ndenumerate(TABLE)], columns=["state", "action", "probability"]
)


def evaluate(log, policy, **options):
    return js.evaluate(log, discount=0.9, policy=policy, num_resamples=40, **options)


def test_forms_agree(tmp_path):
    expected = ref.dense_value(ref.one_hot(LOG, TABLE, 0.9, ref.first_states(LOG)))
    ROWS[::-1].to_csv(tmp_path / "policy.csv", sep=";", decimal=",")
    log = LOG.assign(p0=TABLE[LOG.state, 0], p1=TABLE[LOG.state, 1])
    log["both"] = [str(p) for p in TABLE[LOG.state].tolist()]
    functions = [lambda s: TABLE[s], lambda s: {1: TABLE[s, 1], 0: TABLE[s, 0]}]
    functions.append(lambda s: pd.Series(TABLE[s, ::-1], ["1", "0"]))
    for policy in [TABLE, ROWS, tmp_path / "policy.csv", ["p0", "p1"], ["both"], *functions]:
        assert evaluate(log, policy).value == pytest.approx(expected)
    for names in ([1, 2], [9, 10]):
        relabeled = log.assign(action=np.array(names)[log.action])
        assert evaluate(relabeled, ["p0", "p1"]).value == pytest.approx(expected)


@pytest.mark.slow
def test_numeric_states_take_the_policy_from_the_next_row():
    log = LOG.assign(p0=TABLE[LOG.state, 0], p1=TABLE[LOG.state, 1])
    log = log.assign(took0=1 - log.action, took1=log.action)
    features = js.Polynomial(2)
    by_function = evaluate(log, lambda x: TABLE[int(x[0])], features=features)
    assert evaluate(log, ["p0", "p1"], features=features).value == pytest.approx(by_function.value)
    by_action = evaluate(log, ["took0", "took1"], features=features)
    assert evaluate(log, "logged", features=features).value == pytest.approx(by_action.value)


def test_unlogged_actions_are_renormalized_and_reported():
    log = {"s": ["x", "y", "y"], "a": [0, 0, 1], "r": [2, 10, 20], "done": [1, 1, 1]}
    result = evaluate(log, lambda s: {"x": [0.25, 0.75], "y": [0.5, 0.5]}[s])
    assert result.value == pytest.approx((2 + 15 + 15) / 3)
    assert result.diagnostics["renormalized_share"] == pytest.approx(0.75 / 3)
    assert any("25.0% of the policy's weight" in x for x in result.warnings)
    result = evaluate(log, lambda s: [0, 1])
    assert result.value == pytest.approx(40 / 3)
    assert result.diagnostics["dead_end_share"] == pytest.approx(1 / 3)
    assert not any("weight" in x for x in evaluate(log, "logged").warnings)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("greedy", "no file named 'greedy'"),
        (ROWS[ROWS.state != 3], "no row for 1 of the log's states, such as '3'"),
        (ROWS[:0], "has no rows"),
        (ROWS[1:], "for the state '0' sum to"),
        (pd.concat([ROWS, ROWS[:1]]), "lists twice"),
        (ROWS.assign(probability=50), "a probability from 0 to 1"),
        (ROWS.assign(action=ROWS.action + 5), "never takes an action that the log holds"),
        (ROWS.rename(columns={"probability": "q"}), "must have the columns"),
        (TABLE[:3], "rows for the states 0 to 2"),
        (lambda s: None, "but it gave None for the state"),
        (lambda s: [0.5, 0.5] if s else 0, "always in one form"),
        (lambda s: 0.7, "never takes an action that the log holds"),
        ({0: 1, 1: 0}, "no row for 4 of the log's states, such as '2'"),
        (lambda s: [1.5, -0.5], "include a negative number"),
        (lambda s: [1.0], "gives 1 probabilities"),
        (["missing"], "no column named 'missing'"),
        (["p", "q"], "differ between index"),
    ],
)
def test_bad_policies_name_their_cause(policy, message):
    with pytest.raises(ValueError, match=message):
        evaluate(LOG.assign(p=LOG.action, q=1 - LOG.action), policy)


def test_numeric_states_refuse_what_they_cannot_estimate():
    with pytest.raises(ValueError, match="actions that the log never takes"):
        evaluate(LOG, lambda x: [0.4, 0.4, 0.2], features=js.Polynomial(1))
    with pytest.raises(ValueError, match="a table needs tabular features"):
        evaluate(LOG, TABLE, features=js.Polynomial(1))


def test_deterministic_forms_agree(tmp_path):
    best = np.array([0, 1, 1, 0, 1, 0])
    expected = ref.dense_value(ref.one_hot(LOG, np.eye(2)[best], 0.9, ref.first_states(LOG)))
    for names in (np.arange(2), np.array(["wait", "go"])):
        actions = names[best]
        log = LOG.assign(action=names[LOG.action], best=actions[LOG.state])
        table = pd.DataFrame({"state": range(6), "action": actions})
        table.to_csv(tmp_path / "policy.csv", index=False)
        forms = [table, tmp_path / "policy.csv", dict(enumerate(actions)), pd.Series(actions)]
        for policy in [*forms, actions, ["best"], "best", actions.__getitem__]:
            assert evaluate(log, policy).value == pytest.approx(expected)
        for policy in (["best"], lambda x, actions=actions: actions[int(x[0])]):
            assert evaluate(log, policy, features=js.Polynomial(5)).value == pytest.approx(expected)
    for policy in (list(best), lambda s: best[s] > 0, lambda s: jnp.argmax(jnp.eye(2)[best[s]])):
        assert evaluate(LOG, policy).value == pytest.approx(expected)


def test_states_of_several_columns_are_keyed_by_their_cells():
    log = {"u": [*"xxyy"], "v": [*"pppp"], "a": [0, 1, 0, 1], "r": [1, 2, 4, 8], "done": [1] * 4}
    for policy in ({("x", "p"): 0, ("y", "p"): 1}, lambda cells: cells == ("y", "p")):
        assert evaluate(log, policy, columns={"state": ["u", "v"]}).value == pytest.approx(4.5)


def test_cases():
    log = ref.CASES / "named_policy_columns.csv"
    result = evaluate(log, ["treat", "control"])
    assert result.value == pytest.approx(0.9) and result.reliable
    assert "treat is action 'treat'" in " ".join(repr(result).split())
    assert evaluate(log, ref.CASES / "policy_state_action.csv").value == pytest.approx(1)


@pytest.mark.parametrize(
    ("columns", "actions"),
    [
        (["P(Treat)", "P(control)"], ["treat", "control"]),
        (["prob_treat", "prob_no_treat"], ["treat", "no treat"]),
        (["pi_b", "pi_a"], ["b", "a"]),
        (["a_b", "a_a"], ["b", "a"]),
        (["treat", "otherwise"], ["treat", "control"]),
        (["p1", "p0"], [1, 0]),
        (["p_1", "p_-1"], [1, -1]),
        (["dose10", "dose5"], [10, 5]),
        (["p1", "p2"], [0, 1]),
        (["first", "second"], [0, 1]),
    ],
)
def test_columns_are_paired_with_actions(columns, actions):
    log = pd.DataFrame({"state": 0, "action": actions * 20, "reward": [1, 0] * 20, "done": 1})
    result = evaluate(log.assign(**dict(zip(columns, (0.9, 0.1), strict=True))), columns)
    assert result.value == pytest.approx(0.9) and result.reliable
    assert result.setup["pairing"] == dict(zip(columns, map(str, actions), strict=True))


def test_columns_are_not_paired_with_text_actions_by_the_alphabet():
    log = pd.read_csv(ref.CASES / "named_policy_columns.csv")
    with pytest.raises(ValueError, match="p0, p1 do not say which of the actions 'control', "):
        evaluate(log.rename(columns={"treat": "p0", "control": "p1"}), ["p0", "p1"])


@pytest.mark.parametrize("policy", [{"a": 0.25, "b": 0.75}, [0.25, 0.75], pd.Series([0.25, 0.75])])
def test_a_log_with_no_state_takes_the_actions_probabilities(policy):
    log = {"day": np.arange(40), "action": ["a", "b"] * 20, "reward": [0, 4] * 20}
    assert js.evaluate(log, discount=0, policy=policy).value == pytest.approx(3)


@pytest.mark.parametrize(
    "policy", [{"s": [0, 1], "a": ["a", "b"]}, {"a": [1.0, 0.0], "b": [0.0, 1.0]}], ids=str
)
def test_an_action_may_be_named_like_the_column_of_actions(policy):
    log = {"s": [0, 0, 1, 1], "a": ["a", "b"] * 2, "r": [1, 2, 4, 8]}
    assert js.evaluate(log, discount=0, policy=pd.DataFrame(policy)).value == 4.5
