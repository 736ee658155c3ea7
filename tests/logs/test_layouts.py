"""One set of episodes, laid out as each library writes it, gives the same transitions."""

import json

import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal
from optional import import_or_skip

from jaxstab.log_io import source
from jaxstab.log_io.reading import read_log

# Observations, with the one that follows the last step; actions; rewards; whether it terminates.
EPISODES = [
    ([0, 1, 2], [0, 1], [1.0, 2.0], True),
    ([0, 2, 1, 3], [1, 1, 0], [3.0, 4.0, 5.0], False),
]
EPISODES = EPISODES * 6
STEPS = pd.DataFrame(
    [
        (i, t, seen[t], acts[t], gains[t], seen[t + 1], last and over, last and not over)
        for i, (seen, acts, gains, over) in enumerate(EPISODES)
        for t, last in enumerate(np.arange(len(acts)) == len(acts) - 1)
    ],
    columns=["eps_id", "t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"],
)
ENDED = (STEPS.terminateds | STEPS.truncateds).to_numpy()


def check(log, last_states=True, **options):
    reading = read_log(log, **options)
    found, states = (
        reading.log,
        reading.log.states.astype(float).reshape(len(reading.log.states), -1)[:, 0],
    )
    assert states[found.state].tolist() == STEPS.obs.tolist()
    assert found.actions[found.action].astype(int).tolist() == STEPS.actions.tolist()
    assert found.reward.tolist() == STEPS.rewards.tolist()
    assert found.terminated.tolist() == STEPS.terminateds.tolist()
    assert found.episode.tolist() == STEPS.eps_id.tolist()
    known = ~(STEPS.terminateds.to_numpy() if last_states else ENDED)
    assert ((found.next_state >= 0) & ~found.terminated).tolist() == known.tolist()
    assert states[found.next_state[known]].tolist() == STEPS.new_obs[known].tolist()
    return reading


def hdf5(path, arrays):
    path.parent.mkdir(exist_ok=True)
    with import_or_skip("h5py").File(path, "w") as file:
        file.update(arrays)
    return path


def test_d3rlpy_1(tmp_path):
    arrays = {"observations": STEPS[["obs"]], "actions": STEPS.actions, "rewards": STEPS.rewards}
    arrays |= {"terminals": 1.0 * STEPS.terminateds, "episode_terminals": 1.0 * ENDED}
    arrays["discrete_action"] = True
    check(hdf5(tmp_path / "a.h5", arrays | {"version": "1.0"}), last_states=False)
    assert "before 1.0" in get_refusal(hdf5(tmp_path / "b.h5", arrays))


@pytest.mark.parametrize("parts", [[""], ["_0", "_1"]])
def test_d3rlpy_2(tmp_path, parts):
    arrays = {"num_episodes": len(EPISODES), "version": "2.1"}
    for i, (seen, acts, gains, over) in enumerate(EPISODES):
        arrays |= {f"observations_{i}{part}": np.c_[seen[:-1]] for part in parts}
        arrays |= {
            f"actions_{i}": np.c_[acts],
            f"rewards_{i}": np.c_[gains],
            f"terminated_{i}": over,
        }
    reading = check(hdf5(tmp_path / "a.h5", arrays), last_states=False)
    assert reading.source.locate_row(3) == "episode 1, step 1"
    del arrays["actions_3"]
    with pytest.raises(ValueError, match="has no 'actions_3'"):
        read_log(hdf5(tmp_path / "a.h5", arrays))


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_rllib_json(tmp_path):
    batches = [{"type": "SampleBatch"} | STEPS[i : i + 4].to_dict("list") for i in range(0, 30, 4)]
    assert check(lines(tmp_path / "a.json", batches)).source.locate_row(5) == "line 2, step 1"
    (tmp_path / "out").mkdir()
    lines(tmp_path / "out" / "output-2.json", batches[:3])
    lines(tmp_path / "out" / "output-10.json", [{"policy_batches": {"p": x}} for x in batches[3:]])
    check(tmp_path / "out")
    infos = [{"TimeLimit.truncated": True} if cut else {} for cut in STEPS.truncateds]
    old = STEPS.drop(columns=["terminateds", "truncateds"]).assign(dones=ENDED, infos=infos)
    check(lines(tmp_path / "a.json", [old.to_dict("list")]))
    check(lines(tmp_path / "a.json", [STEPS.assign(dones=ENDED).to_dict("list")]))
    check(lines(tmp_path / "a.jsonl", STEPS.to_dict("records")))
    check(lines(tmp_path / "a.json", [STEPS.to_dict("records")]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"obs": "BCJNGGhAqAA", "actions": [0], "rewards": [1]}', "output_compress_columns"),
        ('{"policy_batches": {"a": {}, "b": {}}}', "2 policies"),
        (
            '\n{"obs": [0], "actions": [0, 1, 1], "rewards": [1]}',
            "line 2 .* 3 entries in 'actions'",
        ),
        ('{\n "obs": [0]\n}', "Line 1 of a.json is not a whole JSON record"),
        (
            '{"s": 0, "a": 0, "r": 1}\n{"s": 0, "a": 0}',
            "line 2 of a.json has nothing in column 'r'",
        ),
        ("7", "must be a dict"),
        ("", "has no rows"),
    ],
)
def test_bad_json_names_its_cause(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path / "a.json")


def test_parquet_parts(tmp_path, monkeypatch):
    import_or_skip("pyarrow")
    for i in range(0, 30, 4):
        STEPS[i : i + 4].to_parquet(tmp_path / f"part-{i}.parquet", index=False)
    (tmp_path / "_SUCCESS").touch()
    check(tmp_path)
    STEPS.to_parquet(tmp_path / "by", partition_cols="eps_id")
    check(tmp_path / "by")
    with pytest.raises(ValueError, match="different columns"):
        read_log(tmp_path)
    (tmp_path / "part-0.parquet").write_text("s,a,r\n")
    with pytest.raises(ValueError, match="is not sound Parquet"):
        read_log(tmp_path / "part-0.parquet")
    monkeypatch.setattr(source, "MAX_ROWS", 29)
    for log in (tmp_path / "by", lines(tmp_path / "a.json", [STEPS.to_dict("list")])):
        with pytest.raises(ValueError, match="which is the limit"):
            read_log(log)


@pytest.mark.parametrize("dummy", [0, 99])
def test_rlds(dummy):
    episodes = [
        [
            {"observation": x, "action": [*acts, 7][t], "reward": [*gains, dummy][t], "discount": 1}
            | {
                "is_first": t == 0,
                "is_last": t == len(acts),
                "is_terminal": t == len(acts) and over,
            }
            for t, x in enumerate(seen)
        ]
        for seen, acts, gains, over in EPISODES
    ]
    flat = pd.DataFrame([step for steps in episodes for step in steps])
    options = {"reward_row": "same", "autoreset": "disabled"} if dummy else {}
    if dummy:
        assert "reward_row" in get_refusal(flat)
    for log in (flat, ({"steps": iter(steps)} for steps in episodes)):
        assert check(log, **options).log.actions.tolist() == ["0", "1"]
    assert len(read_log(flat, columns={"ended": "is_last"}).log.reward) == len(flat)


def test_mushroom_rl():
    arrays = {"state": STEPS[["obs"]].to_numpy(), "action": STEPS[["actions"]].to_numpy()}
    arrays |= {"reward": STEPS.rewards, "next_state": STEPS[["new_obs"]].to_numpy()}
    arrays |= {"absorbing": 1.0 * STEPS.terminateds, "last": 1.0 * ENDED}
    check(arrays)
    check(list(zip(*arrays.values(), strict=True)))


@pytest.mark.parametrize("envs", [1, 3])
def test_stable_baselines3(tmp_path, envs):
    def buffer(values, *shape, spare=20):
        filled = np.asarray(values, float).reshape(envs, -1).T
        return np.r_[filled, np.zeros((spare, envs))].reshape(-1, envs, *shape)

    shared = {
        "observations": (STEPS.obs, 1),
        "actions": (STEPS.actions, 1),
        "rewards": (STEPS.rewards,),
    }
    replay = shared | {
        "next_observations": (STEPS.new_obs, 1),
        "dones": (ENDED,),
        "timeouts": (STEPS.truncateds,),
    }
    np.savez(tmp_path / "a.npz", **{key: buffer(*x) for key, x in replay.items()}, pos=30 // envs)
    assert "never filled" in check(tmp_path / "a.npz").notes[0]
    rollout = shared | {"episode_starts": (STEPS.t == 0,)}
    log = read_log({key: buffer(*x, spare=0) for key, x in rollout.items()}).log
    assert log.episode.tolist() == STEPS.eps_id.tolist()


def minari(directory, observations):
    arrays = {}
    for i, (seen, acts, gains, over) in enumerate(EPISODES):
        last = np.arange(len(acts)) == len(acts) - 1
        fields = {
            "actions": acts,
            "rewards": gains,
            "terminations": last & over,
            "truncations": last & (not over),
        }
        fields |= {f"observations{part}": x for part, x in observations(seen).items()}
        arrays |= {f"episode_{i}/{key}": x for key, x in fields.items()}
    return hdf5(directory / "data" / "main_data.hdf5", arrays).parents[1]


def test_minari_text_and_images(tmp_path):
    def jpeg(seen):
        return np.array([[255, 216, 255, x, 255, 217] for x in seen], np.uint8)

    reading = check(minari(tmp_path, lambda x: {"/at": x, "/task": ["go"] * len(x)}))
    assert "'task'" in reading.notes[0]
    for part in (jpeg, lambda seen: [f"room {x}" for x in seen]):
        path = minari(tmp_path, lambda x, f=part: {"/at": x, "/view": f(x)})
        assert "'view'" in get_refusal(path)
        assert "'view'" in check(path, columns={"state": "observations"}).notes[0]
    with pytest.raises(ValueError, match="JPEG images"):
        read_log(minari(tmp_path, lambda x: {"": jpeg(x)}))


def test_minari_in_parquet(tmp_path):
    import_or_skip("pyarrow")
    for i, steps in STEPS.groupby("eps_id"):
        (directory := tmp_path / "data" / str(i)).mkdir(parents=True)
        (directory / "metadata.json").write_text("{}")
        fields = {"actions": [*steps.actions, 0], "rewards": [*steps.rewards, 0]}
        fields |= {
            "terminations": [*steps.terminateds, False],
            "truncations": [*steps.truncateds, False],
        }
        seen = [{"at": [x, 0.5], "task": "go"} for x in EPISODES[i][0]]
        pd.DataFrame(fields | {"observations": seen}).to_parquet(directory / "part-0.parquet")
    check(tmp_path)


@pytest.mark.parametrize("name", ["_index_{}", "{}"])
def test_the_parts_of_a_tuple_keep_their_order(tmp_path, name):
    def get_parts(seen):
        return {f"/{name.format(i)}": np.add(seen, 10.5 * i) for i in range(12)}

    states = check(minari(tmp_path, get_parts)).log.states
    np.testing.assert_equal(states[0], 10.5 * np.arange(12))


def test_any_dtype_gives_the_plain_table(tmp_path):
    import_or_skip("pyarrow")
    vectors = {name: [[x, 0.5] for x in STEPS[name]] for name in ("obs", "new_obs")}
    STEPS.assign(**vectors).to_parquet(tmp_path / "a.parquet")
    for backend in ("pyarrow", "numpy_nullable"):
        check(pd.read_parquet(tmp_path / "a.parquet", dtype_backend=backend))
        check(STEPS.convert_dtypes(dtype_backend=backend))
    swapped = {name: x.to_numpy().astype(x.dtype.newbyteorder(">")) for name, x in STEPS.items()}
    check(swapped)
    check(pd.DataFrame(swapped))
    check(hdf5(tmp_path / "a.h5", swapped))
