"""Continuous, multi-discrete and multi-binary actions, in every format and layout."""

import functools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab import cli
from jaxstab.log_io.listing import Listing, episode_lines, first_episode
from jaxstab.log_io.reading import read_log

DATA = Path(__file__).parents[3] / "shared" / "data"
EPISODE_COUNT, STEP_COUNT = 40, 30


@functools.cache
def simulate(action_size=2, policy="random"):
    """[episode, time] arrays of a nonlinear system, with one more state than steps."""
    random, state_size = np.random.default_rng(0), 2 + 2 * action_size
    effect = random.normal(size=(action_size, state_size)) / (3 * action_size**0.5)
    gain = random.normal(size=(state_size, action_size)) / state_size**0.5
    states, actions = [random.normal(0.5, 0.05, (EPISODE_COUNT, state_size))], []
    for _ in range(STEP_COUNT):
        state, noise = states[-1], random.uniform(-1, 1, (EPISODE_COUNT, action_size))
        expert = np.tanh(2 * np.sin(2 * state) @ gain)
        actions.append({"random": noise, "noisy": expert + noise / 2, "expert": expert}[policy])
        drift = 0.7 * state + 0.3 * np.roll(np.tanh(state), 1, 1)
        states.append(drift + actions[-1] @ effect + random.normal(0, 0.02, state.shape))
    states, actions = (np.stack(x, 1).astype(np.float32) for x in (states, actions))
    return states, actions, 3 + states[:, 1:, 0] - (actions**2).mean(2)


def create_arrays(states, actions, rewards):
    """The [episode, time] arrays under D4RL's names."""
    timeouts = np.zeros(rewards.shape, bool)
    timeouts[:, -1] = True
    arrays = {"observations": states[:, :-1], "actions": actions, "rewards": rewards}
    flags = {"terminals": np.zeros_like(timeouts), "timeouts": timeouts}
    return arrays | {"next_observations": states[:, 1:]} | flags


def flatten(arrays, has_next_states=True):
    names = [name for name in arrays if has_next_states or name != "next_observations"]
    return {name: np.concatenate(arrays[name]) for name in names}


def create_frame(arrays):
    """A DataFrame with a list in each cell of a vector."""
    return pd.DataFrame({name: x.tolist() for name, x in arrays.items()})


def assert_transitions(log, states, actions, rewards, has_final_states=True):
    """The log has exactly these episodes, and each ends at a time limit."""
    assert log.has_continuous_actions and not log.terminated.any()
    np.testing.assert_array_equal(log.starts, np.arange(0, rewards.size, rewards.shape[1]))
    is_last = np.arange(rewards.size) % rewards.shape[1] == rewards.shape[1] - 1
    np.testing.assert_array_equal(log.truncated, is_last)
    known = ~is_last | has_final_states
    np.testing.assert_array_equal(log.next_state >= 0, known)
    for actual, expected in (
        (log.states[log.state], np.concatenate(states[:, :-1])),
        (log.actions[log.action], np.concatenate(actions)),
        (log.reward, rewards.ravel()),
        (log.states[log.next_state[known]], np.concatenate(states[:, 1:])[known]),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


def write_log(kind, directory, states, actions, rewards):
    """Return what `read_log` takes, for these episodes in one format or layout."""
    grid = create_arrays(states, actions, rewards)
    arrays, path = flatten(grid), directory / f"log.{kind.split()[-1]}"
    frame = create_frame(arrays)
    if kind == "numbered csv":
        parts = (pd.DataFrame(x).add_prefix(f"{name}_") for name, x in arrays.items() if x.ndim > 1)
        table = pd.concat([*parts, frame[["rewards", "terminals", "timeouts"]]], axis=1)
        names = {"actions_0": "action"} if actions.shape[2] == 1 else {}
        table.rename(columns=names).to_csv(path, index=False)
    elif kind == "quoted csv":
        frame.to_csv(path, index=False)
    elif kind == "parquet":
        import_or_skip("pyarrow")
        frame.to_parquet(path)
    elif kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif kind == "npz":
        np.savez(path, **arrays)
    elif kind == "imitation npz":
        indices = np.arange(1, EPISODE_COUNT) * STEP_COUNT
        steps = {"acts": arrays["actions"], "rews": arrays["rewards"], "indices": indices}
        np.savez(path, obs=np.concatenate(states), terminal=np.ones(EPISODE_COUNT, bool), **steps)
    elif kind == "D4RL hdf5":
        extra = {"infos/qpos": arrays["observations"], "infos/log_probs": -arrays["rewards"]}
        extra |= {"metadata/algorithm": "SAC", "metadata/policy/fc0/weight": np.ones((8, 4))}
        with import_or_skip("h5py").File(path, "w") as file:
            file.update(arrays | extra)
    else:
        return {
            "DataFrame": frame,
            "dict": arrays,
            "records": frame.to_dict("records"),
            "episodes": [{name: x[i] for name, x in grid.items()} for i in range(EPISODE_COUNT)],
            "time-major": {name: x.swapaxes(0, 1) for name, x in grid.items()},
            "environment-major": grid,
        }[kind]
    return path


@pytest.mark.parametrize("action_size", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [
        *("numbered csv", "quoted csv", "parquet", "jsonl", "npz", "imitation npz", "D4RL hdf5"),
        *("DataFrame", "dict", "records", "episodes", "time-major", "environment-major"),
    ],
)
def test_formats(kind, action_size, tmp_path):
    reading = read_log(write_log(kind, tmp_path, *simulate(action_size)))
    assert_transitions(reading.log, *simulate(action_size))
    assert any("read as continuous" in note for note in reading.notes)


def test_a_csv_column_of_continuous_actions_is_not_parsed_as_text(tmp_path):
    path = write_log("numbered csv", tmp_path, *simulate(1))
    assert read_log(path).source.columns["action"].dtype == np.float64


@pytest.mark.parametrize("has_next_states", [True, False])
def test_d4rl_terminations_and_time_limits(has_next_states, tmp_path):
    grid = create_arrays(*simulate())
    has_fallen = grid["next_observations"][..., 1] < -0.2
    grid |= {"terminals": has_fallen, "timeouts": grid["timeouts"] & ~has_fallen}
    is_logged = np.cumsum(has_fallen, 1) == has_fallen
    arrays = {name: x[is_logged.ravel()] for name, x in flatten(grid, has_next_states).items()}
    with import_or_skip("h5py").File(tmp_path / "log.hdf5", "w") as file:
        file.update(arrays | {name: arrays[name][:, None] for name in ("rewards", "terminals")})
    log = read_log(tmp_path / "log.hdf5").log
    assert len(log.starts) == EPISODE_COUNT and min(log.terminated.sum(), log.truncated.sum()) > 5
    np.testing.assert_array_equal(log.terminated, arrays["terminals"])
    np.testing.assert_array_equal(log.truncated, arrays["timeouts"])
    known = ~log.terminated & (~log.truncated | has_next_states)
    np.testing.assert_array_equal(log.next_state >= 0, known)
    expected = grid["next_observations"][is_logged][known]
    np.testing.assert_array_equal(log.states[log.next_state[known]], expected)


def test_d3rlpy(tmp_path):
    states, actions, rewards = simulate()
    with import_or_skip("h5py").File(tmp_path / "log.h5", "w") as file:
        file["num_episodes"] = EPISODE_COUNT
        for i in range(EPISODE_COUNT):
            file.update({f"observations_{i}": states[i, :-1], f"actions_{i}": actions[i]})
            file.update({f"rewards_{i}": rewards[i, :, None], f"terminated_{i}": False})
    assert_transitions(read_log(tmp_path / "log.h5").log, *simulate(), has_final_states=False)


def test_lerobot(tmp_path):
    import_or_skip("pyarrow")
    states, actions, rewards = simulate()
    for name in ("data/chunk-000", "meta"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "meta/info.json").write_text(json.dumps({"fps": 10}, indent=4))
    pd.DataFrame({"task_index": [0], "task": ["reach"]}).to_parquet(tmp_path / "meta/tasks.parquet")
    step = np.arange(STEP_COUNT)
    for i in range(EPISODE_COUNT):
        columns = {"observation.state": list(states[i, :-1]), "action": list(actions[i])}
        columns |= {"next.reward": rewards[i], "next.done": step == step[-1], "episode_index": i}
        columns |= {"frame_index": step, "timestamp": step / 10, "index": i * STEP_COUNT + step}
        frame = pd.DataFrame(columns | {"task_index": 0})
        frame.to_parquet(tmp_path / f"data/chunk-000/episode_{i:06d}.parquet")
    assert_transitions(read_log(tmp_path).log, *simulate(), has_final_states=False)


def assert_pendulum_dynamics(log):
    """Rewards and next states follow the equations of Gymnasium's Pendulum."""
    cosine, sine, speed = log.states[log.state].T
    angle, torque = np.arctan2(sine, cosine), np.clip(log.actions[log.action, 0], -2, 2)
    cost = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(log.reward, -cost, atol=1e-4)
    speed = np.clip(speed + (15 * sine + 3 * torque) / 20, -8, 8)
    expected = np.c_[np.cos(angle + speed / 20), np.sin(angle + speed / 20), speed]
    assert (log.next_state >= 0)[~log.truncated].all() and not log.terminated.any()
    # Old versions moved the angle before they clipped the speed.
    known = (log.next_state >= 0) & (abs(speed) < 8)
    np.testing.assert_allclose(log.states[log.next_state[known]], expected[known], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and a description.
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_that_minari_writes(data_format, tmp_path, monkeypatch):
    for name in ("h5py", "pyarrow"):
        import_or_skip(name)
    minari, gymnasium = import_or_skip("minari"), import_or_skip("gymnasium")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    environment = minari.DataCollector(gymnasium.make("Pendulum-v1"), data_format=data_format)
    for seed in range(3):
        environment.reset(seed=seed)
        for action in np.random.default_rng(seed).uniform(-2, 2, (200, 1)).astype(np.float32):
            environment.step(action)
    environment.create_dataset("pendulum/random-v0")
    environment.close()
    log = read_log(tmp_path / "pendulum/random-v0").log
    assert np.flatnonzero(log.truncated).tolist() == [199, 399, 599]
    assert (log.next_state >= 0).all()
    assert_pendulum_dynamics(log)


@pytest.mark.skipif(not DATA.is_dir(), reason="the sample logs are not here")
@pytest.mark.parametrize(
    ("name", "episode_count", "mean_return"),
    [
        ("stable_baselines/expert_pendulum.npz", 100, -149.87),
        ("imitation/pendulum.npz", 56, -189.4),
    ],
)
def test_pendulum_experts(name, episode_count, mean_return):
    log = read_log(DATA / name).log
    assert len(log.starts) == log.truncated.sum() == episode_count
    assert log.reward.sum() / episode_count == pytest.approx(mean_return, abs=0.005)
    assert_pendulum_dynamics(log)


@pytest.mark.skipif(not DATA.is_dir(), reason="the sample logs are not here")
def test_rllib():
    import_or_skip("pyarrow")
    log, frame = (read(DATA / "rllib/pendulum.parquet") for read in (read_log, pd.read_parquet))
    np.testing.assert_array_equal(log.log.actions[log.log.action], np.stack(frame.actions))
    np.testing.assert_array_equal(log.log.states[log.log.next_state], np.stack(frame.new_obs))


@pytest.mark.parametrize("policy", ["random", "noisy", "expert"])
@pytest.mark.parametrize("action_size", [1, 6])
@pytest.mark.parametrize("has_next_states", [True, False])
@pytest.mark.parametrize("fault", [None, "done", "empty slots", "padding", "reset rows"])
def test_conventions_are_inferred(fault, has_next_states, action_size, policy):
    episodes = simulate(action_size, policy)
    grid = create_arrays(*episodes)
    if fault == "done":
        del grid["terminals"]
        grid["done"] = grid.pop("timeouts")
    elif fault in ("padding", "reset rows"):
        count = 1 if fault == "reset rows" else 5
        grid = {name: np.hstack([x, np.zeros_like(x[:, :count])]) for name, x in grid.items()}
    if fault == "padding":
        grid["episode"] = np.indices(grid["rewards"].shape)[0]
    elif fault == "reset rows":
        grid["observations"][:, -1], grid["actions"][:, -1] = episodes[0][:, -1], episodes[1][:, 9]
        grid["next_observations"][:, -1] = np.roll(episodes[0][:, 0], -1, 0)
    arrays = flatten(grid, has_next_states)
    if fault == "empty slots":
        arrays = {name: np.r_[x, np.zeros_like(x[:50])] for name, x in arrays.items()}
    try:
        reading = read_log(arrays, action_type="continuous")
        assert len(reading.notes) == (fault is not None)
    except ValueError as error:
        assert fault == "reset rows" and not has_next_states and "'next_step'" in str(error)
        reading = read_log(arrays, autoreset="next_step")
    assert_transitions(reading.log, *episodes, has_next_states or fault == "reset rows")


@pytest.mark.parametrize("policy", ["random", "noisy", "expert"])
@pytest.mark.parametrize("action_size", [1, 6])
@pytest.mark.parametrize("action_row", ["same", "next"])
def test_late_rewards_are_inferred_or_refused(action_row, action_size, policy):
    states, actions, rewards = episodes = simulate(action_size, policy)
    grid = create_arrays(*episodes)
    grid = {name: np.hstack([np.zeros_like(x[:, :1]), x]) for name, x in grid.items()}
    grid["observations"] = states
    grid["actions"] = np.roll(grid["actions"], -(action_row == "same"), 1)
    arrays = flatten(grid, has_next_states=False)
    try:
        reading = read_log(arrays)
    except ValueError as error:
        assert "_row='next'" in str(error)
        reading = read_log(arrays, reward_row="next", action_row=action_row)
    assert_transitions(reading.log, states, actions, rewards)


def test_a_third_axis_does_not_imply_that_time_is_the_first():
    grid = create_arrays(*simulate())
    arrays = {name: grid[name] for name in ("observations", "actions", "rewards")}
    log = read_log(arrays | {"dones": grid["timeouts"]}).log
    assert_transitions(log, *simulate(), has_final_states=False)


def read_bandit(actions, **options):
    return read_log({"a": actions, "r": np.ones(len(actions))}, discount=0, **options)


@pytest.mark.parametrize(
    ("values", "row_count", "expected", "note"),
    [
        (np.arange(3) / 2, 1000, "discrete", None),
        (np.arange(25) / 4, 1000, "discrete", "read as discrete"),
        (np.arange(25) / 4, 100, "continuous", "read as continuous"),
        (np.arange(10) / 4, 10, "discrete", "read as discrete"),
        (np.arange(101) / 100, 50_000, "continuous", "read as continuous"),
        (np.arange(500), 1000, "discrete", None),
        (np.array([[0, 0.5], [1, 1]]), 1000, "continuous", "read as continuous"),
        (np.array([[0, 2], [1, 1]]), 1000, "discrete", "read as discrete"),
        (np.arange(400).reshape(-1, 2), 1000, "continuous", "read as continuous"),
    ],
)
def test_action_type(values, row_count, expected, note):
    actions = values[np.arange(row_count) % len(values)]
    reading = read_bandit(actions)
    assert reading.log.has_continuous_actions == (expected == "continuous")
    notes = [x for x in reading.notes if "action_type" in x]
    assert [note in x for x in notes] == [True] * (note is not None)
    assert read_bandit(actions, action_type="discrete").log.actions.shape == (len(values),)
    log = read_bandit(actions, action_type="continuous").log
    np.testing.assert_array_equal(log.actions[log.action], actions.reshape(row_count, -1))


@pytest.mark.parametrize("form", ["({}.5, 200.5]", "({}, 1)", "[{}, 1]"])
def test_text_that_is_not_a_vector_of_fractions_is_an_id(form):
    labels = [form.format(i) for i in range(30)]
    assert read_bandit(labels * 2).log.actions.tolist() == sorted(labels)


@pytest.mark.parametrize("level_count", [2, 3, 12])
def test_combinations(level_count, tmp_path, capsys):
    random = np.random.default_rng(0)
    actions = random.integers(level_count, size=(3000, 2))
    arrays = {
        "obs": random.integers(2, size=3000),
        "reward": actions @ [1.0, 2],
        "done": [1] * 3000,
    }
    log = read_log(arrays | {"action": actions}).log
    assert log.actions.tolist() == [f"{i} {j}" for i, j in np.ndindex(level_count, level_count)]
    np.testing.assert_array_equal(log.action, actions @ [level_count, 1])
    frame = pd.DataFrame(arrays | {"action_0": actions[:, 0], "action_1": actions[:, 1]})
    result = js.evaluate(frame, discount=0.9, policy="logged", num_resamples=40)
    assert result.value == pytest.approx(frame.reward.mean())
    frame.rename(columns={"action_0": "x", "action_1": "y"}).to_csv(path := tmp_path / "log.csv")
    flags = "--discount 0.9 --policy uniform --num-resamples 40 --action x y --json"
    cli.main(["evaluate", str(path), *flags.split()])
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(1.5 * (level_count - 1))


def test_one_hot_or_multi_binary():
    one_hot = np.eye(3)[[2, 0, 1, 2]]
    for log in (
        read_bandit(one_hot).log,
        read_bandit(one_hot, action_type="discrete").log,
        read_log(pd.DataFrame(one_hot > 0).add_prefix("a_").assign(r=1), discount=0).log,
    ):
        assert log.actions[log.action].tolist() == ["2", "0", "1", "2"]
    buttons = one_hot[:, 1:]
    with pytest.raises(ValueError, match=r"index 1 .* action_type='discrete'"):
        read_bandit(buttons)
    log = read_bandit(buttons, action_type="discrete").log
    assert log.actions[log.action].tolist() == ["0 1", "0 0", "1 0", "0 1"]


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize(
    "cell", [[np.nan] * 2, [0.5, None], [np.inf, 0], [0.5], [1, 2, 3], [], None, "left"], ids=str
)
def test_a_bad_action_names_its_row(cell, row, tmp_path):
    frame = create_frame(flatten(create_arrays(*simulate())))
    frame.at[row, "actions"] = cell
    with pytest.raises(ValueError, match=rf"index {row} .* column 'actions'"):
        read_log(frame)
    frame.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=rf"line {row + 2} .* column 'actions'"):
        read_log(tmp_path / "log.csv")


def test_only_a_wholly_empty_action_is_legal_beside_a_final_observation():
    frame = pd.DataFrame({"ep": 0, "s": [0.1, 0.2, 0.3], "r": [1, 2, None]})
    log = read_log(frame.assign(a_0=[0.5, 1, None], a_1=[2, 3, None])).log
    assert log.actions[log.action].tolist() == [[0.5, 2], [1, 3]]
    assert log.states[log.next_state, 0].tolist() == [0.2, 0.3]
    with pytest.raises(ValueError, match=r"index 2 .* nothing in column 'a_1'"):
        read_log(frame.assign(a_0=[0.5, 1, 4], a_1=[2, 3, None]))
    with pytest.raises(ValueError, match=r"index 2 .* \[4\] in column 'a', where 2 finite"):
        read_log(frame.assign(a=[[0.5, 2], [1, 3], [4]]))


@pytest.mark.parametrize("names", [["action"], ["action_0", "action_1"]])
def test_listing(names):
    _, actions, _ = episodes = simulate(len(names))
    reading = read_log(flatten(create_arrays(*episodes)))
    frame = Listing(reading.log, reading.source.locate_row)()
    np.testing.assert_array_equal(frame[names], np.concatenate(actions))
    steps = json.loads(json.dumps(first_episode(reading.log, reading.source)))
    assert [x["action"] for x in steps] == actions[0, [0, 1, 2, -3, -2, -1]].tolist()
    assert f"{actions[0, 0, -1]:.3g}" in "".join(episode_lines({"first_episode": steps}))


def test_memory(tmp_path):
    arrays = flatten(create_arrays(*(np.concatenate([x] * 80) for x in simulate(6))))
    np.savez(tmp_path / "log.npz", **arrays)
    size = sum(x.nbytes for x in arrays.values())
    tracemalloc.start()
    try:
        reading = read_log(tmp_path / "log.npz")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reading.log.states.dtype == reading.log.actions.dtype == np.float32
    assert held < 2 * size and peak < 3 * size
