"""Collecting a log, and drawing twin datasets from one."""

import collections

import jax
import logs_reference as ref
import numpy as np
import pandas as pd
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab import cli

gym = import_or_skip("gymnasium")
KEY = jax.random.key(0)


def test_a_collected_log_replays_in_its_environment():
    log, env = js.collect("MountainCar-v0", num_steps=450, seed=3), gym.make("MountainCar-v0")
    state = env.reset(seed=3)[0]
    for row in log.itertuples():
        assert (row.state_0, row.state_1) == tuple(state)
        state, reward, *ends, _ = env.step(row.action)
        assert (row.next_state_0, row.next_state_1, row.reward) == (*state, reward)
        state = env.reset()[0] if any(ends) else state
    assert np.flatnonzero(log.truncated).tolist() == [199, 399, 449] and not log.terminated.any()
    assert js.evaluate(log, discount=0.9, policy="logged").value == pytest.approx(-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Blackjack-v1", "CartPole-v1"])
def test_evaluate_reads_a_collected_log_with_no_options(name):
    log = js.collect(name, num_steps=1500)
    result = js.evaluate(log, discount=0.9, policy="uniform", num_resamples=40)
    assert result.setup["episodes"] == log.episode.nunique() and result.setup["transitions"] == 1500
    assert result.setup["unused_columns"] == []
    assert result.interval[0] <= result.observed["return"] <= result.interval[1]


def test_a_policy_s_probabilities_are_followed_and_kept():
    log = js.collect("CartPole-v1", policy=lambda x: [0.2, 0.8], num_steps=2000)
    assert log.action.mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_allclose(log.propensity, np.where(log.action == 1, 0.8, 0.2))
    assert "propensity" not in js.collect("FrozenLake-v1", policy=[1] * 16, num_steps=5)


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        ("Pendulum-v1", {0: 1}, "policy must be a function"),
        ("Nothing-v0", "uniform", "Gymnasium cannot make"),
        ("CartPole-v1", lambda x: 2, "an action from 0 to 1"),
    ],
)
def test_what_cannot_be_collected(env, policy, message):
    with pytest.raises(ValueError, match=message):
        js.collect(env, policy=policy)


@pytest.mark.slow
def test_lstd_on_a_log_s_rows_gives_the_dense_fit(x64):
    log = ref.simulate(ref.random_mdp(0), 100, seed=1)
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform")
    parts = (
        problem.sample(KEY, problem.num_training),
        problem.sample_held_out(KEY, problem.num_held_out),
    )
    rows = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    assert len(rows.reward) == len(log)
    weights = js.fit(js.LSTD(), rows).weights.reshape(2, -1)
    starts = ref.first_states(log)
    expected = ref.dense_value(ref.one_hot(log, "uniform", 0.9, starts))
    assert weights.mean(0)[starts].mean() == pytest.approx(expected)


@pytest.mark.slow
def test_episodes_are_held_out_whole_and_do_not_set_the_scale(x64):
    log = js.collect("CartPole-v1", num_steps=400)
    log = log.assign(reward=log.episode)
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform")
    training, held = (
        problem.sample(KEY, problem.num_training),
        problem.sample_held_out(KEY, problem.num_held_out),
    )
    assert not set(training.reward.tolist()) & set(held.reward.tolist())
    np.testing.assert_allclose(training.observation.mean(0), 0, atol=1e-9)
    np.testing.assert_allclose(training.observation.std(0), 1)


@pytest.mark.slow
def test_the_command_sweeps_a_network_on_a_log_and_resumes(tmp_path, capsys, chunks, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    js.collect("CartPole-v1", num_steps=300).to_csv("log.csv", index=False)
    command = "sweep --log log.csv --discount 0.9 --policy uniform --algorithm td --network 4 4"
    command += " --num-updates 20 --changed data order --out out --seeds"
    assert cli.main([*command.split(), "2"]) == 0
    printed = capsys.readouterr().out
    assert "scaled to mean 0 and standard deviation 1" in printed
    assert "Stability of TD on the log: 2 seeds" in printed
    assert (js.load("out")["prediction_gap"] > 0).all() and (tmp_path / "out/figure.png").exists()
    chunks.clear()
    assert cli.main([*command.split(), "3"]) == 0
    assert {seed for chunk in chunks for seed in chunk.seeds} == {2}
    pd.read_csv("log.csv").assign(reward=2).to_csv("log.csv", index=False)
    assert cli.main([*command.split(), "3"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--log log.csv --policy uniform", "needs one --discount"),
        ("--policy uniform", "--policy applies only with --log"),
        ("--network 8 --algorithm lstd", "--network needs --algorithm td"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert cli.main(["sweep", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_learned_table_and_a_dict_can_be_rolled_out():
    table = pd.DataFrame({"state": map(str, range(16)), "action": "2", "probability": 1.0})
    for policy in (table, lambda state: {2: 1.0}):
        log = js.collect("FrozenLake-v1", policy=policy, num_steps=50)
        assert set(log.action) == {2} and set(log.propensity) == {1}


@pytest.mark.slow
def test_an_interval_wider_than_the_rewards_allow_is_a_doubt():
    held_out = js.improve(js.collect("CartPole-v1", num_steps=2000), discount=0.9).evaluation
    assert held_out.interval == pytest.approx((0, 10))
    assert "that any policy could earn" in " ".join(held_out.doubts)


class Ring(gym.Env):
    """Three states from `first` on, visited in turn, and three actions."""

    def __init__(self, first=0):
        self.first, self.action_space = first, gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.Discrete(3, start=first)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.first, {}

    def step(self, action):
        self.time += 1
        return self.first + self.time % 3, float(action), self.time == 6, False, {}


# Its columns sum to 1 too, so reading it by column raises no error.
CHANCES = np.array([[0.1, 0.9, 0], [0, 0.1, 0.9], [0.9, 0, 0.1]])
WIDE = pd.DataFrame(CHANCES)
LONG = WIDE.stack().rename_axis(["state", "action"]).rename("probability").reset_index()


@pytest.mark.parametrize(
    "policy",
    [
        CHANCES,
        WIDE,
        WIDE.add_prefix("p_").iloc[::-1, ::-1],
        WIDE.iloc[::-1].reset_index(names="state"),
        LONG.rename(columns={"state": "obs", "probability": "p"}),
        {str(state): dict(enumerate(row)) for state, row in enumerate(CHANCES)},
        "policy.csv",
    ],
    ids=["array", "wide", "named columns", "state column", "long", "dict", "file"],
)
def test_collect_and_evaluate_read_a_policy_alike(policy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LONG.to_csv("policy.csv", index=False)
    log = js.collect(Ring(), policy=policy, num_steps=120)
    np.testing.assert_allclose(log.propensity, CHANCES[log.state, log.action])
    options = {"discount": 1, "horizon": 1, "start": {0: 1}, "num_resamples": 40}
    value = js.evaluate(js.collect(Ring(), num_steps=120), policy=policy, **options).value
    assert value == pytest.approx(0.9)


def test_a_negative_state_has_no_row_in_an_array():
    with pytest.raises(ValueError, match="no row for the observation -1"):
        js.collect(Ring(first=-1), policy=CHANCES)
    log = js.collect(Ring(first=-1), policy=WIDE.set_axis([-1, 0, 1]), num_steps=30)
    np.testing.assert_allclose(log.propensity, CHANCES[log.state + 1, log.action])


def test_tables_over_tuples_and_with_defaults():
    sticks = np.zeros((32, 11, 2), int)
    sticks[:17] = 1
    by_default = collections.defaultdict(int, dict.fromkeys(np.ndindex(17, 11, 2), 1))
    for policy in (sticks, by_default):
        log = js.collect("Blackjack-v1", policy=policy, num_steps=100)
        assert (log.action == (log.state_0 < 17)).all()


def test_regions_act_by_their_actions_names(tmp_path):
    table = pd.DataFrame({"center_state": [0.0, 2.0], "action": [2, 0], "probability": 1})
    table.to_csv(tmp_path / "policy.csv", index=False)
    log = js.collect(Ring(), policy=tmp_path / "policy.csv", num_steps=3)
    assert log.action[[0, 2]].tolist() == [2, 0]
