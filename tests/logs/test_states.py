"""Ids, their spellings, and states of several columns or of none."""

import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal

import jaxstab as js
from jaxstab import cli
from jaxstab.log_io.reading import read_log


def labeled(role, labels, **options):
    return read_log(
        {"s": ["x"] * len(labels), "a": ["x"] * len(labels), "r": [0] * len(labels)}
        | {role: labels},
        **options,
    )


@pytest.mark.parametrize("role", ["s", "a"])
@pytest.mark.parametrize(
    "pair",
    [
        ("Email", "EMAIL"),
        ("caf\u00e9", "cafe\u0301"),
        ("e-mail", "email"),
        ("no op", "no_op"),
        ("go left", "go\u00a0 left."),
        ("room 5", "Room-5"),
        ("wait", "wait\u200b"),
    ],
)
def test_two_spellings_are_refused(role, pair):
    with pytest.raises(ValueError, match="similar_ids") as caught:
        labeled(role, [*pair, "other"])
    assert all(repr(text) in str(caught.value) for text in pair)
    log = labeled(role, [*pair, "other"], similar_ids="distinct").log
    assert len(log.states if role == "s" else log.actions) == 3


@pytest.mark.parametrize(
    "labels",
    [
        ["-1", "1", "stay"],
        ["dose 1.5", "dose 15", "dose .5", "dose 5"],
        ["(1, 12)", "(11, 2)", "(1, -12)", "(-1, 12)"],
        ["A", "A+", "A-", "<", ">", "?", "!"],
        ["X.O", ".XO", "XO.", "O.X", "..X"],
    ],
)
def test_ids_that_differ_are_not(labels):
    assert len(labeled("s", labels).log.states) == len(labels)


@pytest.mark.parametrize("options", [{}, {"sep": ";"}, {"sep": ";", "decimal": ","}])
def test_whole_numbers_with_three_decimals_are_ids(tmp_path, options):
    log = pd.DataFrame({"s": [0, 7, 12], "a": [1, 2, 1], "r": [0.5, 1, 1], "sp": [7, 12, 7]})
    log.astype(float).to_csv(tmp_path / "log.csv", index=False, float_format="%.3f", **options)
    np.testing.assert_equal(vars(read_log(tmp_path / "log.csv").log), vars(read_log(log).log))


def test_thousands_are_not_decimals():
    assert labeled("a", ["1", "1,000", "500"]).log.actions.tolist() == ["1", "1,000", "500"]


def several(first, second, **options):
    log = {"s_0": first, "s_1": second, "a": [0] * len(first), "r": [0] * len(first)}
    return read_log(log, **options)


def test_text_and_few_whole_numbers_are_ids():
    log = several(["a b", "a", "a", None, "a"], ["c", "b c", None, "c", "b c"]).log
    assert log.states[log.state].tolist() == ['"a b" c', 'a "b c"', 'a ""', '"" c', 'a "b c"']
    log = several(["hall", "hall", "yard"], [0, 1, 0]).log
    assert [log.cells(i) for i in log.state] == [("hall", 0), ("hall", 1), ("yard", 0)]
    with pytest.raises(ValueError, match="'Hall' and 'hall'"):
        several(["hall", "Hall"], [0, 1])


def test_text_and_gaps_beside_measurements_carry_value():
    random = np.random.default_rng(0)
    level, unit = random.random(200), random.choice(["icu", "east", "west"], 200)
    level[::5] = np.nan
    reward = np.where(np.isnan(level), 5, 2 * level) + 3 * (unit == "west")
    log = pd.DataFrame({"s_0": level, "s_1": unit, "a": 0, "r": reward, "done": 1})
    for cells in (log, log.astype(object).fillna("NA")):
        result = js.evaluate(
            cells, discount=1, policy="logged", features=js.Polynomial(1), num_resamples=40
        )
        assert result.diagnostics["training_error"] == pytest.approx(0, abs=1e-9)
    found = read_log(log).log
    assert [found.cells(i) for i in (0, 1)] == [(None, unit[0]), (level[1], unit[1])]


def test_bad_cells_of_several_columns_are_refused():
    for bad in ("high", np.inf):
        with pytest.raises(ValueError, match=r"index 2 .* column 's_0', where a finite number"):
            several([0.5, 1.5, bad], ["x", "y", "x"])
    with pytest.raises(ValueError, match="101 different texts"):
        several(np.linspace(0, 1, 101), [f"ward {i}" for i in range(101)])


def test_a_log_with_no_state(tmp_path, capsys):
    log = pd.DataFrame({"a": ["x", "y", "x"], "r": [1, 0, 0], "row": range(3), "city": list("uvu")})
    with pytest.raises(ValueError, match=r"no state column.*For a bandit log"):
        read_log(log, discount=0.9)
    message = get_refusal(log, discount=0)
    assert "'city'" in message and "'row'" not in message
    assert read_log(log.drop(columns="city"), discount=0)
    log.to_csv(tmp_path / "log.csv")
    cli.main(
        [
            "evaluate",
            str(tmp_path / "log.csv"),
            "--discount",
            "0.9",
            "--policy",
            "uniform",
            "--state",
            "",
            "--json",
        ]
    )
    assert '"value": 0.25' in capsys.readouterr().out


def test_the_logged_actions_may_be_the_policy():
    reading = read_log({"s": [0], "action": ["x"], "r": [1]}, policy_columns=["action"])
    assert reading.roles["action"] == reading.roles["policy"] == ["action"]


def test_totals_and_stray_episodes_are_refused(tmp_path):
    (path := tmp_path / "log.csv").write_text("a,r,\nx,1,\ny,2,\nx,4,\nTotal,7,\n")
    assert "line 5" in get_refusal(path)
    path.write_text("episode,s,a,r,done\n1,0,0,0,1\nn/a,0,0,0,0\n2,0,0,1,1\n")
    message = get_refusal(path)
    assert "'n/a'" in message
