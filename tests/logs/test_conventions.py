"""However a library writes its buffer, the reading is right or refused."""

import inspect
import json
import pickle

import buffers
import numpy as np
import pandas as pd
import pytest
from buffers import FORMS, Form, is_right, written
from logs_reference import CASES, get_refusal
from optional import import_or_skip

import jaxstab as js
from jaxstab import cli
from jaxstab.log_io.reading import read_log

OPTIONS = Form._fields[:5]


def evaluate(log, **options):
    return js.evaluate(log, **{"discount": 0.9, "policy": "uniform", "num_resamples": 40} | options)


def named(form):
    return "-".join(map(str, form))


@pytest.mark.parametrize(
    ("name", "options", "value", "stated"),
    [
        ("autoreset_next_step.csv", {}, 0.81, {"autoreset": "next_step"}),
        ("autoreset_same_step_limit.csv", {}, 8.1, {"autoreset": "same_step"}),
        ("reward_on_arrival.csv", {"policy": lambda s: int(s < 3)}, 2.71, {"reward_row": "next"}),
        ("unfilled_slots.npz", {}, 0.81, {"empty_slots": "zeros"}),
        ("games.csv", {"discount": 1, "policy": "logged"}, 0.088, {}),
        ("time_by_env.npz", {}, 0.81, {"time_axis": 0}),
        ("one_hot_actions.npz", {}, 0.81, {}),
    ],
)
def test_cases(name, options, value, stated):
    found, told = (evaluate(CASES / name, **options, **more) for more in ({}, stated))
    assert (found.value, found.doubts) == (pytest.approx(value), [])
    assert (told.value, told.doubts) == (pytest.approx(value), [])
    assert all(option in found.warnings[0] for option in stated)


@pytest.mark.parametrize(
    ("name", "stated", "count"),
    [
        ("autoreset_next_step.csv", {"autoreset": "disabled"}, 800),
        ("reward_on_arrival.csv", {"reward_row": "same"}, None),
        ("unfilled_slots.npz", {"empty_slots": "none"}, 1000),
    ],
)
def test_what_the_user_states_is_not_mended(name, stated, count):
    reading = read_log(CASES / name, **stated)
    assert len(reading.log.reward) == (count or len(pd.read_csv(CASES / name)))


def is_ambiguous(form):
    """A reward on arrival in the terminal state, beside any action, is also a step that exits."""
    return form[:3] == ("next_step", "next", "same") and form.rewards == "sparse"


def assert_right_or_refused(form, seed):
    log = written(form, seed)
    told = read_log(log, **form.conventions)
    assert is_right(told.log, form, seed), form
    try:
        found = read_log(log)
    except ValueError as error:
        assert any(name in str(error) for name in OPTIONS), form
        assert not (form[:3] == Form()[:3] and form.next_states and form.empty_slots == "none")
    else:
        assert is_right(found.log, form, seed) or is_ambiguous(form), form


@pytest.mark.parametrize("form", FORMS[::37], ids=named)
def test_some_combinations_are_right_or_refused(form):
    assert_right_or_refused(form, 0)


@pytest.mark.study
@pytest.mark.parametrize("seed", range(2))
def test_every_combination_is_right_or_refused(seed):
    failed = []
    for form in FORMS:
        try:
            assert_right_or_refused(form, seed)
        except AssertionError:
            failed.append(form)
    assert failed == []


@pytest.mark.parametrize(
    "form", [x for x in FORMS if x[3:] == (1, "zeros", True, False, "dense")], ids=named
)
def test_the_value_under_each_convention(form):
    found = evaluate(written(form), policy=lambda _: buffers.POLICY, **form.conventions)
    assert found.reliable
    assert found.value == pytest.approx(buffers.true_value("dense"), abs=np.ptp(found.interval))


def rollout(name, mode, steps, count, **settings):
    gym = import_or_skip("gymnasium")
    kind = {"autoreset_mode": gym.vector.AutoresetMode[mode.upper()]}
    env, rows = gym.make_vec(name, count, "sync", kind, **settings), []
    seen, real, resetting = env.reset(seed=0)[0], [], np.zeros(count, bool)
    env.action_space.seed(0)
    for _ in range(steps):
        after, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        rows.append((seen, action, reward, after, terminated, truncated))
        real.append(~resetting | (mode != "next_step"))
        seen, resetting = after, terminated | truncated
        if mode == "disabled" and resetting.any():
            seen = env.reset(options={"reset_mask": resetting})[0]
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)), np.array(real)


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 20), ("FrozenLake-v1", 12)])
def test_gymnasium_in_each_reset_mode(name, limit, mode):
    log, real = rollout(name, mode, 500, 4, max_episode_steps=limit)
    steps = {key: x.swapaxes(0, 1)[real.T] for key, x in log.items()}
    known = ~steps["terminated"] & ~(steps["truncated"] & (mode == "same_step"))
    for reading in read_log(log), read_log(log, autoreset=mode, time_axis=0):
        found, states = reading.log, reading.log.states.astype(steps["obs"].dtype)
        np.testing.assert_equal(states[found.state], steps["obs"])
        np.testing.assert_equal(found.reward, steps["reward"])
        np.testing.assert_equal(found.next_state >= 0, known)
        np.testing.assert_equal(states[found.next_state[known]], steps["next_obs"][known])


@pytest.mark.study
@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_cart_pole_has_its_monte_carlo_value(mode):
    other = rollout("CartPole-v1", "disabled", 50_000, 1)[0]
    lengths = np.diff(np.flatnonzero(other["terminated"]), prepend=-1)
    found = evaluate(rollout("CartPole-v1", mode, 2500, 4)[0], num_resamples=200)
    assert found.value == pytest.approx(np.mean(1 - 0.9**lengths) / 0.1, abs=0.1)


@pytest.mark.parametrize("next_states", [True, False])
@pytest.mark.parametrize("reset_in", ["old", "new"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_reset_may_have_the_id_of_either_episode(reset_in, interleaved, next_states):
    form = Form("next_step", time_axis=1, next_states=next_states)
    log = written(form)
    ended = log["terminated"] + log["truncated"]
    count = np.pad(ended.cumsum(1), [(0, 0), (1 + (reset_in == "old"), 0)])[:, : ended.shape[1]]
    log["episode"] = count + 1000 * np.arange(len(count))[:, None]
    table = {name: (x.T if interleaved else x).ravel() for name, x in log.items()}
    told = read_log(table, autoreset="next_step")
    assert is_right(told.log, form)
    try:
        assert is_right(read_log(table).log, form)
    except ValueError as error:
        assert "autoreset" in str(error)


def test_late_flags_may_open_the_next_episode():
    log = written(form := Form("same_step", "next", time_axis=1))
    log["episode"] = (log["terminated"] + log["truncated"]).cumsum(1) + np.c_[0:3000:1000]
    assert is_right(read_log(log, **form.conventions).log, form)
    with pytest.raises(ValueError, match="name the column of the environment"):
        read_log({x: y.T.ravel() for x, y in log.items()}, autoreset="same_step", reward_row="next")


def test_late_rewards_beside_flags_that_are_not():
    form = Form("next_step")
    log = written(form)
    log["reward"] = np.r_[0, log["reward"][:-1]]
    assert "reward_row" in get_refusal(log)
    told = read_log(log, autoreset="next_step", reward_row="next")
    assert is_right(told.log, form)


def test_flags_that_alone_are_late():
    log = written(Form("same_step", next_states=False))
    log["done"] = np.r_[0, (log.pop("terminated") + log.pop("truncated"))[:-1]]
    assert "is_first" in get_refusal(log)


@pytest.mark.parametrize("written_as", ["blanks", "one-hot"])
def test_first_rows_with_nothing_in_them(written_as):
    form = Form(reward_row="next", action_row="next", next_states=False)
    log = written(form)
    first = np.r_[True, (log["terminated"] + log["truncated"])[:-1] > 0]
    log["propensity"] = np.where(first, np.nan, 0.25 + log["action"] / 2)
    if written_as == "blanks":
        log |= {name: np.where(first, np.nan, log[name]) for name in ("action", "reward")}
    else:
        log["action"] = np.eye(2)[log["action"]] * ~first[:, None]
    found = read_log(log)
    assert is_right(found.log, form)
    np.testing.assert_equal(found.log.propensity, 0.25 + found.log.action / 2)


def test_a_wrong_statement_that_loses_rewards_is_refused():
    for stated in {"autoreset": "next_step"}, {"reward_row": "next"}:
        message = get_refusal(written(Form(next_states=False)), **stated)
        assert "rewards that belong to no step" in message


def test_a_column_may_mark_the_empty_slots():
    log = written(form := Form(time_axis=0, empty_slots="zeros", numeric=True))
    log["mask"] = log["obs"] > 0
    log["obs"] = np.where(log["mask"], log["obs"], np.nan)
    assert is_right(read_log(log, columns={"valid": "mask"}).log, form)


def test_one_run_that_is_cut_into_episodes_has_no_resets():
    random = np.random.default_rng(0)
    states = np.cumsum(random.integers(-1, 2, 2001)) % 12
    log = {"s": states[:-1], "a": random.integers(2, size=2000), "r": states[1:], "sp": states[1:]}
    reading = read_log(log | {"truncated": np.arange(2000) % 20 == 19})
    assert (reading.log.next_state >= 0).all()


@pytest.mark.parametrize("order", ["as run", "by step"])
def test_a_time_limit_may_lead_to_some_first_state_by_chance(order):
    states = np.random.default_rng(0).integers(5, size=(100, 7))
    log = {"s": states[:, :-1], "sp": states[:, 1:], "episode": np.indices((100, 6))[0]}
    log |= {"a": 0 * log["s"], "r": log["s"], "truncated": np.indices((100, 6))[1] == 5}
    reading = read_log({x: (y.T if order == "by step" else y).ravel() for x, y in log.items()})
    assert reading.notes == []


@pytest.mark.parametrize("stickiness", [0, 0.8, 1])
def test_a_policy_with_memory_or_stuck_at_zero_is_no_convention(stickiness):
    import_or_skip("gymnasium")
    random, last = np.random.default_rng(0), [0]

    def act(_):
        last[0] = last[0] if random.random() < stickiness else int(random.integers(4))
        return last[0]

    reading = read_log(js.collect("FrozenLake-v1", policy=act, num_steps=2000).iloc[:, 2:])
    assert len(reading.log.reward) == 2000


def test_games_in_numbers_and_games_that_are_cut():
    log = pd.read_csv(CASES / "games.csv")
    codes = {x: i + 0.5 for i, x in enumerate(["s", "m", "n", "won", "lost"])}
    numeric = log.assign(State=log.State.map(codes), NextState=log.NextState.map(codes))
    assert read_log(numeric).log.terminated.tolist() == log.NextState.isin(["won", "lost"]).tolist()
    cut = log.drop(log.index[log.State == "n"][::5])
    assert "no row leaves" in get_refusal(cut)


def test_torchrl_s_nested_dict():
    with np.load(CASES / "one_hot_actions.npz") as arrays:
        log = {name: x for name, x in arrays.items() if "." not in name}
        log["next"] = {name[5:]: x for name, x in arrays.items() if "." in name}
    assert evaluate(log).value == pytest.approx(0.81)
    assert evaluate(log | {"action": log["action"] + 1}).value == pytest.approx(0.81)


def test_a_rollout_buffer_before_and_after_get():
    log = written(Form("same_step", time_axis=0, numeric=True))
    ended = (log["terminated"] + log["truncated"]) > 0
    before = {"observations": log["obs"][..., None], "actions": log["action"][..., None]}
    rest = {"rewards": log["reward"], "episode_starts": np.r_[ended[:1] | True, ended[:-1]]}
    after = {name: x.swapaxes(0, 1).reshape(-1, 1) for name, x in before.items()}
    for arrays in before, after:
        found = read_log(arrays | rest, episode_end="terminated").log
        np.testing.assert_equal(found.states[found.state, 0], log["obs"].T.ravel())
        np.testing.assert_equal(found.reward, log["reward"].T.ravel())
        # Where the buffer stops, nothing says that an episode ends.
        stops = np.arange(len(ended))[:, None] == len(ended) - 1
        np.testing.assert_equal(found.terminated, (ended & ~stops).T.ravel())


@pytest.mark.parametrize(
    ("form", "stated", "message"),
    [
        (Form(), {"autoreset": "next"}, "autoreset must be one of 'next_step'"),
        (Form(), {"time_axis": 0}, "name the column that tells them apart"),
        (Form(time_axis=0), {"time_axis": 2}, "time_axis must be one of 0, 1"),
    ],
)
def test_bad_options(form, stated, message):
    with pytest.raises(ValueError, match=message):
        read_log(written(form), **stated)


def test_arrays_that_do_not_fit_the_axes_are_refused():
    log = written(Form(time_axis=0))
    with pytest.raises(ValueError, match=r"'obs' .* first two axes"):
        read_log(log | {"obs": log["obs"].ravel()})


def test_resets_cannot_be_found_without_ends():
    log = {name: x for name, x in written(Form("next_step")).items() if name[0] != "t"}
    with pytest.raises(ValueError, match="no end flag"):
        read_log(log, autoreset="next_step")


@pytest.mark.parametrize("command", ["evaluate", "compare", "improve", "certify"])
def test_every_command_takes_the_conventions(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    form = Form("next_step", "next", "next", 1, "zeros")
    np.savez(tmp_path / "log.npz", **written(form, count=60))
    flags = [f"--{x.replace('_', '-')}={y}" for x, y in form.conventions.items()]
    policy = {"compare": "--policy logged uniform", "improve": ""}.get(command, "--policy logged")
    assert (
        cli.main([command, str(tmp_path / "log.npz"), "--discount=0.9", *flags, *policy.split()])
        == 0
    )
    report = capsys.readouterr().out
    step = report.split("episode as it was read\n")[1].splitlines()[1].split()
    # The first step leaves state 0, and earns 1, or with action 1 earns 3.
    assert step[6] == "0" and int(step[8]) == 1 + 2 * int(step[7])


def test_the_verbs_have_the_same_options():
    verbs = js.evaluate, js.compare_policies, js.improve, js.certify_log, js.FixedData.from_log
    assert all(set(OPTIONS) < set(inspect.signature(x).parameters) for x in verbs)
    with pytest.raises(TypeError, match="auto_reset"):
        evaluate(CASES / "games.csv", auto_reset="next_step")


def test_a_sweep_s_rows_follow_the_conventions():
    # Only the option shows that this log's rewards are a row late.
    log = {"s": [0, 1, 2] * 40, "a": [0] * 120, "r": [0, 0, 1] * 40, "done": [0, 0, 1] * 40}
    problem = js.FixedData.from_log(log, discount=0.9, policy="logged", reward_row="next")
    assert np.asarray(problem.data.reward).tolist() == [0, 1] * 40


def test_the_transitions_as_they_were_read(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    path = CASES / "autoreset_next_step.csv"
    steps = pd.read_csv(path).query("obs < 3")
    flags = f"--discount 0.9 --policy uniform --json --transitions {tmp_path / 'read.csv'}"
    assert cli.main(["evaluate", str(path), *flags.split()]) == 0
    first = json.loads(capsys.readouterr().out)["setup"]["first_episode"]
    assert [(x["where"], x["next_state"], x["end"]) for x in first] == [
        ("line 2", "1", None),
        ("line 3", "2", None),
        ("line 4", None, "terminated"),
    ]
    stored = pickle.loads(pickle.dumps(evaluate(path)))
    for table in pd.read_csv(tmp_path / "read.csv"), stored.transitions():
        assert table["where"].tolist() == [f"line {i + 2}" for i in steps.index]
        assert table.state.astype(int).tolist() == steps.obs.tolist()
        assert table.next_state.isna().tolist() == steps.terminated.tolist()


def test_a_long_episode_is_shown_by_its_ends():
    steps = np.arange(40) % 20
    log = {"s": steps, "a": 0 * steps, "r": steps, "done": steps == 19}
    shown = evaluate(log).setup["first_episode"]
    assert [x["step"] for x in shown] == [x["reward"] for x in shown] == [0, 1, 2, 17, 18, 19]
