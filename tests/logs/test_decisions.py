"""Comparing policies, and learning one, where the true values are known."""

import json

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab import cli

MDP = ref.random_mdp(0)
LOG = ref.simulate(MDP, 1000, seed=1)
EVEN = np.full((6, 2), 0.5)
GREEDY = np.eye(2)[MDP[1].argmax(1)]
NEARBY, OPPOSITE = 0.98 * EVEN + 0.02 * GREEDY, 1 - GREEDY


def truth(policy):
    return ref.true_value(MDP, policy, 0.9)


def as_array(table):
    policy = np.zeros((6, 2))
    policy[table.state.astype(int), table.action.astype(int)] = table.probability
    return policy


def test_a_paired_difference_resolves_what_separate_intervals_cannot():
    policies = {"even": EVEN, "nearby": NEARBY, "opposite": OPPOSITE, "same": "uniform"}
    table = js.compare_policies(LOG, policies, discount=0.9)
    assert table["verdict"].tolist() == ["baseline", "better", "worse", "cannot tell"]
    assert table.loc["nearby", "value_low"] < table.loc["even", "value"]
    for name in ("nearby", "opposite"):
        row, alone = table.loc[name], js.evaluate(LOG, discount=0.9, policy=policies[name])
        assert row["low"] < truth(policies[name]) - truth(EVEN) < row["high"]
        assert (row["value"], row["value_low"], row["value_high"]) == pytest.approx(
            (alone.value, *alone.interval)
        )
    assert table.loc["same", ["difference", "low", "high"]].tolist() == [0, 0, 0]
    assert [len(panel.lines) for panel in js.plot(table).axes] == [8, 7]


def test_the_rows_that_a_difference_hangs_on():
    log, policies = LOG.copy(), {"greedy": GREEDY, "opposite": OPPOSITE}
    log.loc[300, "reward"] = -5000
    table = js.compare_policies(log, policies, discount=0.9)
    top, starts = table.attrs["policies"]["opposite"]["influential"][0], ref.first_states(log)
    old, new = (
        ref.dense_value(ref.one_hot(log.drop(300), x, 0.9, starts)) for x in policies.values()
    )
    assert top["transition"] == 300
    assert top["change"] == pytest.approx(new - old - table.loc["opposite", "difference"])


def test_a_doubt_leaves_the_verdict_open():
    table = js.compare_policies(LOG[LOG.episode < 25], {"a": OPPOSITE, "b": GREEDY}, discount=0.9)
    assert table.loc["b", "low"] > 0 and table.loc["b", "verdict"] == "cannot tell"
    assert "only 25 episodes" in table.loc["b", "doubts"] and not table["reliable"].any()


def test_an_error_names_its_policy():
    with pytest.raises(ValueError, match="For the policy 'new': The policy has no row"):
        js.compare_policies(LOG, {"old": "logged", "new": {0: 1}}, discount=0.9)


@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM()], ids=["lstd", "brm"])
def test_a_learned_policy_is_near_the_best_and_is_valued_honestly(algorithm):
    learned = js.improve(LOG, discount=0.9, algorithm=algorithm)
    best = max(truth(np.eye(2)[list(actions)]) for actions in np.ndindex(*[2] * 6))
    value = truth(as_array(learned.policy))
    assert best - value < 0.1 * (best - truth(EVEN)) and learned.verdict == "better"
    assert learned.evaluation.interval[0] < value < learned.evaluation.interval[1]
    assert learned.interval[0] < value - truth(EVEN) < learned.interval[1]


def test_the_learner_never_sees_the_episodes_that_value_it():
    learned = js.improve(LOG, discount=0.9)
    held = learned.held_out
    assert not set(LOG.episode[held]) & set(LOG.episode[~held])
    alone = js.evaluate(LOG[held], discount=0.9, policy=learned.policy)
    assert (alone.value, *alone.interval) == pytest.approx(
        (learned.evaluation.value, *learned.evaluation.interval)
    )
    flipped = js.improve(
        LOG.assign(action=np.where(held, 1 - LOG.action, LOG.action)), discount=0.9
    )
    pd.testing.assert_frame_equal(flipped.policy, learned.policy)
    assert flipped.verdict == "worse"


def test_too_few_rows_keep_the_logged_policy():
    state, action = np.repeat([0, 1], [400, 12]), np.arange(412) % 2
    log = pd.DataFrame({"s": state, "a": action, "r": action, "done": True})
    learned = js.improve(log, discount=1)
    policy, seen = as_array(learned.policy), log[~learned.held_out]
    assert policy[0, 1] == 1 and policy[1, 1] == pytest.approx(seen[seen.s == 1].a.mean())
    assert learned.kept_share == 0.5 and "in 50% of the states" in str(learned)


@pytest.mark.slow
def test_where_no_action_matters_few_logs_get_better():
    flat = MDP[0][:, [0, 0]], MDP[1][:, [0, 0]]
    logs = (ref.simulate(flat, 150, seed) for seed in range(40))
    assert (
        sum(js.improve(x, discount=0.9, num_resamples=100).verdict == "better" for x in logs) <= 2
    )


def numeric_log():
    random = np.random.default_rng(0)
    x, y, action = *random.uniform(-1, 1, (2, 3000)), random.integers(2, size=3000)
    reward = np.where(action, x, -x) + random.normal(size=3000) / 2
    columns = {"state_0": x, "state_1": 1000 * y, "action": np.array(["=1+1", "go"])[action]}
    return pd.DataFrame(columns | {"reward": reward, "done": True})


def test_numeric_states():
    learned, x = js.improve(numeric_log(), discount=1), np.linspace(-1, 1, 101)
    states = np.reshape(np.meshgrid(x, 1000 * x), (2, -1)).T
    value = np.mean(learned.policy(states) @ [-1, 1] * states[:, 0])
    assert learned.verdict == "better" and value > 0.45  # The best is 0.5, and the logged 0.
    assert learned.evaluation.interval[0] < value < learned.evaluation.interval[1]
    with pytest.raises(ValueError, match="for the numeric states state_0, state_1"):
        js.evaluate(LOG, discount=0.9, policy=learned.policy.table)


LABELS = np.array(["=1+1", "'=1+1", "@a", "-b", "007", "a,b", "end"])
LABELED = LOG.assign(
    state=LABELS[LOG.state], next_state=LABELS[LOG.next_state], action=LABELS[LOG.action]
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "log", [LABELED, numeric_log(), LOG[["action", "reward"]]], ids=["ids", "numeric", "bandit"]
)
def test_the_commands_save_a_policy_and_read_it_back(log, tmp_path, monkeypatch, capsys):
    def run(command):
        assert cli.main([*command.split(), "--discount", "0.9", "--similar-ids", "distinct"]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    log.to_csv("log.csv", index=False)
    report = run("improve log.csv --out policy.csv --figure a.png")
    cells = pd.read_csv("policy.csv", dtype=str).filter(["state", "action"]).stack()
    assert not cells.str.match("[=+@-]").any()
    options = {"discount": 0.9, "similar_ids": "distinct"}
    expected = js.evaluate(log, policy=js.improve(log, **options).policy, **options).value
    found = json.loads(run("compare log.csv --policy logged policy.csv --json"))["policies"]
    assert found["policy.csv"]["value"] == pytest.approx(expected, rel=1e-9)
    report += run("compare log.csv --policy logged policy.csv --figure b.png")
    assert "hangs on" in report and max(map(len, report.splitlines())) <= 100
    assert cli.main(["improve", "log.csv", "--discount", "0.9", "--out", "log.csv"]) == 2


@pytest.mark.parametrize("by", ["state", "action"])
def test_rows_that_follow_each_other_by_chance_are_split_at_random(by):
    random = np.random.default_rng(0)
    state, action, after = random.integers([10, 2, 10], size=(4000, 3)).T
    reward = action * (state < 5) + 0.3 * random.normal(size=4000)
    log = pd.DataFrame({"state": state, "action": action, "reward": reward, "next_state": after})
    learned = js.improve(log.sort_values(by, kind="stable"), discount=0.5)
    assert learned.verdict == "better" and learned.interval[0] < 0.5 < learned.interval[1]
    assert 0.45 < learned.held_out[:2000].mean() < 0.55


def test_one_unbroken_run_is_split_in_time():
    random = np.random.default_rng(0)
    state, action = random.integers(3, size=1001), random.integers(2, size=1000)
    log = {"state": state[:-1], "action": action, "reward": action, "next_state": state[1:]}
    learned = js.improve(log, discount=0.5)
    assert learned.held_out.tolist() == [False] * 500 + [True] * 500
    assert "on the last 500 rows" in str(learned)


def test_a_half_of_one_episode_is_counted_as_one():
    setup = js.improve(LOG[LOG.episode < 2], discount=0.9).setup
    assert (setup["learned_from"], setup["held_out"]) == (1, 1)


def test_a_doubted_loss_is_in_the_headline():
    learned = js.improve(LOG, discount=0.9)
    learned.comparison.loc["learned", ["low", "high", "verdict"]] = -2, -1, "cannot tell"
    learned.comparison.attrs["policies"]["learned"]["doubts"] = ["A doubt."]
    assert "looks worse" in str(learned).splitlines()[0]
