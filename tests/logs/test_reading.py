"""Every way to hold a log gives one answer, or a message that names the cause."""

import gzip
import io
import json
import pickle
from pathlib import Path

import logs_reference as ref
import numpy as np
import pandas as pd
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab.log_io import source
from jaxstab.log_io.reading import read_log

DATA = Path(__file__).parents[3] / "shared" / "data"
LOG = ref.simulate(ref.random_mdp(0), 25, seed=1)
CSV = LOG.to_csv(index=False)
EXPECTED = ref.dense_value(ref.one_hot(LOG, "uniform", 0.9, ref.first_states(LOG)))


def evaluate(log, **options):
    return js.evaluate(log, **{"discount": 0.9, "policy": "uniform", "num_resamples": 40} | options)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="log.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def renamed(*names):
    return LOG.set_axis(list(names), axis=1).to_csv(index=False)


def with_ids(ids):
    return LOG.assign(state=np.array(ids)[LOG.state], next_state=np.array(ids)[LOG.next_state])


TEXTS = {
    "clean": CSV,
    "tabs": LOG.to_csv(index=False, sep="\t"),
    "decimal commas": LOG.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": LOG.to_csv(index=False, decimal=","),
    "mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank rows": "\n" + CSV.replace("\n", "\n\n,,,,,\n   \n", 3),
    "title": "State action reward log, May\n\n" + CSV,
    "title with commas": "Log of state, action, reward\n" + CSV,
    "capital flags": CSV.replace("True", "TRUE").replace("False", "FALSE"),
    "index": LOG.to_csv(),
    "spaces": CSV.replace(",", " , "),
    "trailing separators": CSV.replace("\n", ",\n"),
    "names": renamed("Episode ID", "OBS", " Action", "Rewards", "Next Obs", "Terminal"),
    "short names": renamed("ep", "s", "a", "r", "s'", "done"),
    "sparse ids": with_ids([1, 302020, 17, 2**60, 2**60 + 1, 5, 9]).to_csv(index=False),
    "text ids": with_ids(["NA", "007", "7", "null", "$x$", "a,b", "None"]).to_csv(index=False),
    "no last state": LOG.assign(next_state=LOG.next_state.mask(LOG.done)).to_csv(index=False),
    "no next state": LOG.drop(columns="next_state").to_csv(index=False),
    "interleaved": LOG.drop(columns="next_state")
    .iloc[np.argsort(LOG.groupby("episode").cumcount(), kind="stable")]
    .to_csv(index=False),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(saved, name):
    result = evaluate(saved(TEXTS[name]))
    assert result.value == pytest.approx(EXPECTED)
    assert len(result.influence) == len(LOG)


def test_other_containers(tmp_path):
    arrays = {name: LOG[name].to_numpy() for name in LOG}
    np.savez(tmp_path / "log.npz", **arrays, note="a scalar")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    held = [LOG, LOG.set_index("episode"), LOG.convert_dtypes(), arrays, LOG.to_dict("list")]
    for log in [*held, tmp_path / "log.npz", str(tmp_path / "log.csv.gz")]:
        assert evaluate(log).value == pytest.approx(EXPECTED)


@pytest.mark.slow
def test_vectors_as_columns_arrays_and_lists(tmp_path):
    import_or_skip("pyarrow")
    points = np.random.default_rng(0).normal(size=(7, 2))
    rest = LOG.drop(columns=["state", "next_state"])
    own, following = points[LOG.state], points[LOG.next_state]
    expected = evaluate(rest.to_dict("series") | {"obs": own, "next_obs": following}).value
    rest.assign(obs=list(own), next_obs=list(following)).to_parquet(tmp_path / "log.parquet")
    assert evaluate(tmp_path / "log.parquet").value == pytest.approx(expected)
    numbered = rest.assign(obs_1=own[:, 1], obs_0=own[:, 0])
    assert evaluate(numbered).value == pytest.approx(expected)
    named = rest.assign(x=own[:, 0], y=own[:, 1], next_x=following[:, 0], next_y=following[:, 1])
    result = evaluate(named, columns={"state": ["x", "y"]})
    assert result.value == pytest.approx(expected)
    assert result.setup["columns"]["next_state"] == ["next_x", "next_y"]
    assert evaluate(numbered, features=js.OneHot()).value == pytest.approx(EXPECTED)


def test_d4rl_and_minari(tmp_path):
    h5py = import_or_skip("h5py")
    with h5py.File(tmp_path / "d4rl.hdf5", "w") as file:
        file["observations"], file["actions"] = LOG[["state"]], LOG.action
        file["rewards"], file["terminals"] = LOG[["reward"]], LOG[["done"]]
        file["metadata/algorithm"] = "random"
    (tmp_path / "set" / "data").mkdir(parents=True)
    with h5py.File(tmp_path / "set" / "data" / "main_data.hdf5", "w") as file:
        for number, part in LOG.groupby("episode"):
            group = file.create_group(f"episode_{number}")
            group["observations"] = [*part.state, part.next_state.iloc[-1]]
            group["actions"], group["rewards"] = part.action, part.reward
            group["terminations"] = group["truncations"] = part.done.to_numpy()
    for path in (tmp_path / "d4rl.hdf5", tmp_path / "set"):
        result = evaluate(path)
        assert result.value == pytest.approx(EXPECTED)
        np.testing.assert_allclose(result.influence, evaluate(LOG).influence, atol=1e-12)


def table(text):
    return pd.read_csv(io.StringIO(text.replace(" ", "\n")))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("s,a,r,sp,done,timeouts x,0,1,x,1,0", {}, 1),
        ("s,a,r,sp,done,timeouts x,0,1,x,0,1", {}, 2),
        ("s,a,r,sp,done,timeouts x,0,1,x,1,1", {"columns": {"truncated": None}}, 1),
        ("s,a,r,sp,done,terminated,truncated x,0,1,x,1,0,1", {}, 2),
        (
            "s,a,r,sp,done,terminal x,0,1,x,1,1 y,0,4,y,1,0",
            {"columns": {"ended": "done", "truncated": "terminal"}},
            3,
        ),
        # y's only row is cut by the time limit, and does not lead on to z.
        ("s,a,r,done,timeouts x,0,1,0,0 y,0,8,0,1 z,0,3,1,0", {}, 2),
        ("episode,s,a,r 1,x,0,1 2,x,0,3 3,y,0,8", {}, 4),
        ("episode,s,a,r 1,x,0,1 1,x,,", {}, 2),
        ("episode,s,a,r 1,x,0,1 1,x,,", {"episode_end": "terminated"}, 1),
        ("s,a,r,done x,0,1,0 x,,,1 y,0,3,1 x,,,", {}, 2),
        # With no episodes, the mean of V(1) = 3 and V(2) = 4.
        ("s,a,r,sp 1,1,1,2 2,1,4,3", {}, 3.5),
    ],
)
def test_ends_of_episodes(text, options, expected):
    assert evaluate(table(text), discount=0.5, **options).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("s,a,r,timeouts x,0,1,0 y,0,8,1", "Left out of the fit: 1 of 2 transitions"),
        ("episode,s,a,r 1,x,0,1 2,x,0,3", "2 episodes were taken as terminations"),
        ("episode,s,a,r,sp 1,x,0,1,x 2,x,0,3,x", "2 episodes were taken as time limits"),
        ("s,a,r,sp,done x,0,1,y,0 z,0,1,x,1", "end in a state other than the next row's"),
    ],
)
def test_assumptions_are_stated(text, warning):
    assert any(warning in sentence for sentence in evaluate(table(text)).warnings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\ns,a,r,sp\n\n1,0,1,2\n2,0,,1\n", "line 5 of log.csv has nothing in column 'r'"),
        ("s,a,r,sp\n1,0,1,2\n2,0,n/a,1\n", "line 3 of log.csv has 'n/a' in column 'r'"),
        ("s,a,r,sp\n1,0,inf,2\n", "line 2 of log.csv has inf in column 'r'"),
        ("s,a,r,sp\n1,0,1,2\n,0,1,1\n", "line 3 .* column 's', where a state is needed"),
        ("s,a,r\n1,0,1\nTotal,,1\n", "line 3 .* where an action is needed"),
        ("s,a,r\n1,0,1\nExported today\n", "line 3 .* where an action is needed"),
        ("s,a,r,done\n1,0,1,maybe\n", "'maybe' in column 'done'"),
        ("s,a,r,sp\n1,0,1,5,2\n", "line 2 of log.csv has more cells"),
        ("s,a,r,sp\n1,0,1,2\n1,0,1,5,2,7\n", "line 3 of log.csv has more cells"),
        ("s;a;r;sp\n1;0;1.234;2\n", "decimals or thousands: set decimal"),
        ('s,a,r,sp\n1,0,"1,234",2\n', "decimals or thousands: set decimal"),
        ("s,a,r,done,terminal\n1,0,1,1,0\n", "'done', 'terminal' could each be terminated"),
        ("s,a,r,r\n1,0,1,2\n", "'r', 'r' could each be reward"),
        ("s,a,gain\n1,0,1\n", r"no reward column among 's', 'a', 'gain'.*--reward"),
        ("episode,step,s,a,r\n1,1,x,0,1\n1,0,y,0,1\n", "sort by episode and step"),
        ("s,a,r,sp\n", "has no rows"),
        ("\n", "is empty"),
    ],
)
def test_bad_text_names_its_cause(saved, text, message):
    with pytest.raises(ValueError, match=message):
        evaluate(saved(text))


def test_options_settle_what_is_in_doubt(saved):
    path = saved("s;a;r;done\n1;0;1.234;1\n")
    assert evaluate(path, decimal=",").value == 1234
    assert evaluate(path, decimal=".").value == 1.234
    assert evaluate(saved("s;a;r;done\n1;0;1.234,5;1\n")).value == 1234.5
    assert evaluate(saved("s;a;r;done\n1;0;-1\u00a0234,5;1\n")).value == -1234.5
    path = saved("état,a,r,done\né,0,2,1\n", encoding="cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        evaluate(path)
    assert evaluate(path, encoding="cp1252", columns={"state": "État"}).value == 2


def test_a_placeholder_among_numbers_is_pointed_out(saved):
    result = evaluate(saved("s,a,r,done\n1,0,1,1\nNaN,0,3,1\n"))
    assert result.value == 2
    assert any("'NaN' was read as one more state" in sentence for sentence in result.warnings)


def test_rows_are_listed_as_they_stand(saved):
    path = saved("Title\ns;a;r;done;note\n007;0;1,50;TRUE;x\n\n007;0;9,00;TRUE;NA\n007;0;1;TRUE;\n")
    top = evaluate(path).influential[0]
    assert (top["transition"], top["where"]) == (1, "line 5")
    assert top["row"] == {"s": "007", "a": "0", "r": "9,00", "done": "TRUE", "note": "NA"}


def test_nothing_is_unpickled(tmp_path):
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(LOG))
    with pytest.raises(ValueError, match="is a pickle"):
        evaluate(tmp_path / "log.pkl")
    np.savez(tmp_path / "log.npz", s=np.array([{}], object), a=[0], r=[1])
    with pytest.raises(ValueError, match=r"'s' in log\.npz is not a plain array"):
        evaluate(tmp_path / "log.npz")


def test_size_limit(saved, monkeypatch):
    with pytest.raises(ValueError, match="more than 20,000,000 rows"):
        evaluate(dict.fromkeys("sar", np.broadcast_to(0, 20_000_001)))
    monkeypatch.setattr(source, "MAX_ROWS", len(LOG))
    assert evaluate(saved(CSV)).value == pytest.approx(EXPECTED)
    with pytest.raises(ValueError, match="which is the limit"):
        evaluate(saved(CSV + "not,even,a,row\n"))


def test_bad_arrays_name_their_cause():
    with pytest.raises(ValueError, match="'s' in the log has 3 rows, but 'r' has 2"):
        evaluate({"s": [0, 1, 2], "a": [0, 0], "r": [1, 1]})


@pytest.mark.skipif(not DATA.is_dir(), reason="the sample logs are not here")
@pytest.mark.parametrize("policy", ["uniform", "logged"])
@pytest.mark.parametrize(
    ("name", "transitions", "episodes"),
    [
        ("tictactoe/log.csv", 5000, 1227),
        ("acrobot/log.csv", 9804, 30),
        ("minari/cartpole/random-v0", 682, 40),
        ("minari/frozenlake", 252, 40),
    ],
)
def test_logs_written_by_other_tools(name, transitions, episodes, policy):
    if "minari" in name:
        import_or_skip("h5py")
    result = json.loads(json.dumps(evaluate(DATA / name, policy=policy).to_dict(), allow_nan=False))
    assert (result["setup"]["transitions"], result["setup"]["episodes"]) == (transitions, episodes)
    assert result["interval"][0] <= result["value"] < result["interval"][1]


def test_propensities(saved):
    text = "episode,s,a,r,{}\n1,x,0,1,0.25\n1,y,,,\n2,x,1,1,{}\n"
    named = {"columns": {"propensity": "mu"}}
    for header, options in (("mu", named), ("Action Prob", {})):
        log = read_log(saved(text.format(header, 1)), **options).log
        assert log.propensity.tolist() == [0.25, 1]
    assert read_log(saved(text.format("mu", 1))).log.propensity is None
    for bad in (0, 1.5, "", "high"):
        with pytest.raises(ValueError, match=r"line 4 .* column 'mu'"):
            read_log(saved(text.format("mu", bad)), **named)
        with pytest.raises(ValueError, match=r"line 4 .* column 'propensity'"):
            read_log(saved(text.format("propensity", bad)))
        reading = read_log(saved(text.format("Action Prob", bad)))
        assert (reading.log.propensity, reading.unused) == (None, ["Action Prob"])
        assert "line 4" in reading.notes[-1]


def test_a_column_of_actions_stays_text(saved):
    reading = read_log(saved("s,a,r,new\n1,007,1,7\n1,7,1,007\n"), policy_columns=["new"])
    codes, labels = reading.source.ids("new")
    assert labels[codes].tolist() == ["7", "007"]
