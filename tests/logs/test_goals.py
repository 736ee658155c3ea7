"""What a decision aims at: lower or higher values, from which starts, and for how many steps."""

import json

import jax
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab import cli

COSTS = {"discount": 0, "columns": {"reward": "cost", "state": "segment"}}
MDP = ref.random_mdp(0)
LOG = ref.simulate(MDP, 600, seed=1)


def chosen(learned):
    """Each state's likeliest action."""
    rows = learned.policy.sort_values("probability").groupby("state").last()
    return rows["action"].to_dict()


def test_the_cheapest_action_is_learned():
    learned = js.improve(ref.CASES / "cost.csv", minimize=True, **COSTS)
    assert chosen(learned) == {"0": "2", "1": "2"}
    assert learned.verdict == "better" and learned.interval[1] < 0
    assert "costs less" in str(learned).splitlines()[0]


def test_minimizing_is_maximizing_the_negative():
    low = js.improve(LOG, discount=0.9, minimize=True)
    high = js.improve(LOG.assign(reward=-LOG.reward), discount=0.9)
    pd.testing.assert_frame_equal(low.policy, high.policy)
    assert low.interval == pytest.approx((-high.interval[1], -high.interval[0]))
    assert low.verdict == high.verdict == "better"


@pytest.mark.parametrize("name", ["cost", "Total Costs (EUR)", "stepLoss", "regret"])
def test_a_cost_is_never_maximized_in_silence(name):
    log = {"action": ["x", "y"] * 100, name: [1.0, 3.0] * 100}
    options = {"discount": 0, "columns": {"reward": name}}
    policies = {"old": "logged", "new": lambda state: "y"}
    for minimize, verdict in ((False, "better"), (True, "worse")):
        table = js.compare_policies(log, policies, minimize=minimize, **options)
        assert table.loc["new", "verdict"] == verdict
    for call in (
        lambda: js.compare_policies(log, policies, **options),
        lambda: js.improve(log, **options),
        lambda: js.FixedData.from_log(log, policy="uniform", **options),
    ):
        with pytest.raises(ValueError, match=r"named as a cost.*minimize=True"):
            call()


@pytest.mark.parametrize("minimize", [False, True])
def test_a_control_rule_learns_in_the_stated_direction(minimize):
    log = {
        "s": [0] * 200,
        "a": ["cheap", "dear"] * 100,
        "cost": [1.0, 3.0] * 100,
        "done": [1] * 200,
    }
    problem = js.FixedData.from_log(
        log, discount=0.9, policy="uniform", columns={"reward": "cost"}, minimize=minimize
    )
    rule, key = js.TD(0.1, backup="max", num_updates=200), jax.random.key(0)
    policy = js.FittedPolicy(rule, js.fit(rule, problem.sample(key, 100), key=key), problem)
    assert policy(0) == ("cheap" if minimize else "dear")


def test_the_commands_take_a_direction(capsys):
    def run(command):
        flags = f"{ref.CASES / 'cost.csv'} --discount 0 --reward cost --state segment --json"
        name, *more = command.split()
        return cli.main([name, *flags.split(), *more]), capsys.readouterr()

    code, printed = run("improve")
    assert code == 2 and "--minimize" in printed.err
    for flag, verdict, sign in (
        ("--maximize", "better", 1),
        ("--minimize", "better", -1),
    ):
        found = json.loads(run(f"improve {flag}")[1].out)
        assert (found["verdict"], np.sign(found["difference"])) == (verdict, sign)
    assert json.loads(run("compare --policy logged uniform --minimize")[1].out)["minimize"]
    code, printed = run("improve --minimize --maximize")
    assert code == 2 and "not both" in printed.err


def corridor(episodes=600):
    """In each of the states 0 to 3, take 1 and stop, or go on. Going on from 3 pays 1.5."""
    random, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        for state in range(4):
            go = random.random() < 0.7
            reward, done = (1.5 * (state == 3), state == 3) if go else (1, True)
            rows.append((episode, state, "go" if go else "take", reward, state + 1, done))
            if done:
                break
    return pd.DataFrame(
        rows, columns=["episode", "state", "action", "reward", "next_state", "done"]
    )


def as_numbers(log):
    return log.assign(state=log.state + 0.5, next_state=log.next_state + 0.5)


@pytest.mark.parametrize(
    ("horizon", "start", "value"), [(4, 0, 1.5), (3, 0, 1), (3, 1, 1.5), (1, 2, 1), (None, 2, 1.5)]
)
@pytest.mark.parametrize("numeric", [False, True])
def test_the_policy_is_the_best_for_its_horizon_and_start(numeric, horizon, start, value):
    """Each state comes at one step only, and must be judged by the steps that are left there."""
    options = {"log": corridor(), "start": {start: 1}}
    if numeric:
        options = {"log": as_numbers(corridor()), "start": [[start + 0.5]]}
        options["features"] = js.Polynomial(3)
    learned = js.improve(discount=1, horizon=horizon, num_resamples=40, **options)
    assert learned.evaluation.value == pytest.approx(value)
    # The logged policy goes on with probability 0.7. Its value has a standard error of up to 0.04.
    steps = min(horizon or 4, 4 - start)
    logged = 1 - 0.7**steps + 0.7**steps * 1.5 * (start + steps == 4)
    assert learned.comparison.loc["logged", "value"] == pytest.approx(logged, abs=0.08)


def test_a_horizon_answers_the_error_that_advises_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    LOG[~LOG.done].drop(columns="done").assign(next_state=lambda x: x.next_state % 6).to_csv(
        "log.csv", index=False
    )
    pd.DataFrame({"state": [0, 1], "probability": 0.5}).to_csv("start.csv", index=False)
    command = ["improve", "log.csv", "--discount", "1", "--num-resamples", "40"]
    command += ["--episode-end", "truncated"]
    assert cli.main(command) == 2 and "horizon" in capsys.readouterr().err
    command += ["--horizon", "3", "--start", "start.csv"]
    assert cli.main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["logged"]
    endless = MDP[0] / 0.85, MDP[1]
    truth = ref.finite_value(endless, np.full((6, 2), 0.5), 1, 3)
    assert found["interval"][0] < truth < found["interval"][1]
    assert cli.main([*command, "--out", "start.csv"]) == 2
    with pytest.raises(ValueError, match="the start itself"):
        js.improve("log.csv", discount=0.5, start="start.csv", episode_end="truncated").save(
            "start.csv"
        )
    with pytest.raises(ValueError, match="A horizon needs LSTD"):
        js.improve(LOG, discount=1, horizon=3, algorithm=js.BRM())


def test_regions_are_evaluated_from_given_starts():
    log, options = as_numbers(corridor()), {"discount": 1, "features": js.Polynomial(3)}
    policy = js.improve(log, num_resamples=40, **options).policy
    assert js.evaluate(log, policy=policy, start=[[2.5]], **options).value == pytest.approx(1.5)
