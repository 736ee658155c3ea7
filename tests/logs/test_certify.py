"""The certificate of a log, against dense refits."""

import json

import logs_reference as ref
import numpy as np
import pytest

import jaxstab as js
from jaxstab import cli
from jaxstab.ope.estimators import fitting

LOG = ref.simulate(ref.random_mdp(0), 150, seed=1)


def dense(log):
    phi, reward, gammas, psi, start = ref.one_hot(log, "logged", 0.9, ref.first_states(log))
    weights = np.linalg.solve(phi.T @ (phi - gammas[:, None] * psi), phi.T @ reward)
    return weights, start @ weights


def test_each_episode_is_removed_whole():
    found, whole = js.certify_log(LOG, discount=0.9, policy="logged"), dense(LOG)
    for episode in range(0, 150, 10):
        weights, value = dense(LOG[LOG.episode != episode])
        assert found.removal_gaps[episode] == pytest.approx(np.linalg.norm(weights - whole[0]))
        assert found.value_gap.removals[episode] == pytest.approx(abs(value - whole[1]))
    assert found.parameter_gap.expected == pytest.approx(2 * found.removal_gaps.mean())
    assert len(found.bellman_gap.replacements) == 59 and found.value_gap.quantile > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["", "--num-removals 20", "--algorithm sarsa", "--algorithm brm", "--features polynomial:2"],
)
def test_the_command_names_an_outlier_as_it_stands_in_the_file(flags, tmp_path, capsys):
    log = LOG.assign(episode="stay " + LOG.episode.astype(str))
    log.loc[500, "reward"] = 900.0
    log.to_csv(tmp_path / "log.csv", index=False)
    command = [
        "certify",
        str(tmp_path / "log.csv"),
        "--discount",
        "0.9",
        "--policy",
        "uniform",
        *flags.split(),
    ]
    assert cli.main([*command, "--json", "--figure", str(tmp_path / "figure.png")]) == 0
    top = json.loads(capsys.readouterr().out)["influential"][0]
    assert (top["episode"], top["where"]) == (log.episode[500], "line 502")
    assert float(top["row"]["reward"]) == 900 and top["value_change"] < 0


def test_a_log_that_is_too_small_for_the_quantile():
    small = LOG[LOG.episode < 40]
    found = js.certify_log(small, discount=0.9, policy="uniform")
    assert found.parameter_gap.quantile is None and "59 spare episodes" in found.warnings[0]
    with pytest.raises(ValueError, match="59 spare episodes, and so a log of 148"):
        js.certify_log(small, discount=0.9, policy="uniform", quantile=0.95)


@pytest.mark.slow
def test_fixed_data_names_an_episode_as_the_log_does():
    log = LOG.assign(reward=LOG.reward + 100 * (LOG.episode == 120), episode=LOG.episode + 1000)
    data = js.FixedData.from_log(log, discount=0.9, policy="logged")
    top = js.certify(js.LSTD(), data).influential[0]
    assert str(top["episode"]) == "1120"
    assert top["from"] == f"index {np.argmax(log.episode == 1120)}"


@pytest.mark.slow
def test_a_stable_fit_that_is_wrong_is_doubted():
    def notes(**options):
        return " ".join(
            js.certify_log(LOG[:300], discount=0.9, num_removals=10, **options).warnings
        )

    assert "far from LSTD's" in notes(policy="logged", algorithm=js.TD(0.01, num_updates=20))
    assert "far from LSTD's" not in notes(
        policy="logged", algorithm=js.TD(0.01, num_updates=50_000)
    )
    log = {"s": [0, 1] * 20, "a": [0, 1] * 20, "r": np.arange(40), "done": [1] * 40}
    assert "log does not hold" in str(js.certify_log(log, discount=1, policy="uniform").warnings)


def test_the_heading_says_when_only_some_were_removed():
    assert "tried" in str(js.certify_log(LOG, discount=0.9, policy="logged", num_removals=20))


def test_doubts_come_first_and_apart_from_the_notes():
    options = {"discount": 0.9, "policy": "logged"}
    assert js.certify_log(LOG, **options).doubts == []
    log = LOG[(LOG.state != 0) | (LOG.action == 0)]
    options |= {"policy": "uniform", "columns": {"time": None}}
    found, doubt = js.certify_log(log, **options), js.evaluate(log, **options).doubts[0]
    assert doubt in found.doubts and doubt in found.warnings and doubt in found.to_dict()["doubts"]
    report = " ".join(str(found).split())
    assert report.count(doubt) == 1 and report.index(doubt) < report.index("matter most")


def test_the_whole_log_is_solved_once(monkeypatch):
    row_counts, solver_class = [], fitting.TabularBRM

    def record_row_count(design, ridge):
        row_counts.append(len(design.reward))
        return solver_class(design, ridge)

    monkeypatch.setattr(fitting, "TabularBRM", record_row_count)
    log = LOG[LOG.episode < 12]
    js.certify_log(log, discount=0.9, policy="logged", algorithm=js.BRM(0.01))
    assert row_counts.count(len(log)) == 1


def test_only_the_rows_of_a_log_get_the_note_on_its_scaling():
    from_log = js.FixedData.from_log(LOG[LOG.episode < 10], discount=0.9, policy="uniform")
    from_arrays = js.FixedData(js.Transitions([[1.0]] * 5, np.arange(5.0), [0.0] * 5, [[0.0]] * 5))
    for problem, expected in (from_log, True), (from_arrays, False):
        assert ("that from_log made" in str(js.certify(js.LSTD(0.1), problem).warnings)) == expected
