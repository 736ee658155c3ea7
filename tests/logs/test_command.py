"""`jaxstab evaluate`, its report and its figure."""

import io
import json

import pandas as pd
import pytest

import jaxstab as js
from jaxstab import cli
from jaxstab.cli.logs import Evaluate
from jaxstab.report.evaluation import plot_evaluation


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "$^log$.csv"
    path.write_text("place,a,r,done,p,q\nNA,0,1,1,1,0\nNA,0,2,1,1,0\nNA,0,9,1,1,0\nNA,1,0,1,1,0\n")
    return path


def run(log, **flags):
    Evaluate(log=log, **{"discount": 0.9, "policy": "uniform", "state": ("place",)} | flags).run()


def test_json_is_all_that_is_printed(log, capsys):
    run(log, json=True, policy=None, policy_columns=("p", "q"))
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert result["value"] == pytest.approx(4)
    assert result["interval"][0] < 4 < result["interval"][1]
    assert [x["transition"] for x in result["influential"]] == [2, 0, 1, 3]
    assert [x["change"] for x in result["influential"]] == pytest.approx([-2.5, 1.5, 1, 0])
    assert any("only 4 episodes" in sentence for sentence in result["warnings"])


def test_flags_reach_the_evaluation(log, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    command = ["evaluate", str(log), "--discount", "0.9", "--policy", "logged", "--json"]
    assert cli.main(command) == 2
    assert "no state column" in capsys.readouterr().err
    assert cli.main([*command, "--state", "place", "--algorithm", "brm", "--ridge", "0"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["value"], result["setup"]["algorithm"]) == (pytest.approx(3), "BRM")


def test_report_and_figure(log, capsys, tmp_path):
    run(log, figure=tmp_path / "figure.png")
    report = capsys.readouterr().out
    for words in ("2, the mean over episodes' first states", "sampling error only", "line 4", "NA"):
        assert words in report
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_fit_is_null_and_exits_with_1(log, capsys, tmp_path):
    settings = {"algorithm": "sarsa", "step_size": 5, "radius": float("inf")}
    with pytest.raises(SystemExit, match="1"):
        run(log, json=True, figure=tmp_path / "figure.png", **settings)
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["value"], result["status"]) == (None, "DIVERGED")
    assert result["diagnostics"]["stable_settings"]["step_size"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"policy": None}, "either --policy"),
        ({"discount": 1.5}, "discount must be a number from 0 to 1, got 1.5"),
        ({"step_size": 0.1}, "--step-size does not apply to --algorithm lstd"),
        ({"algorithm": "residual-gradient"}, "needs two independent outcomes"),
        ({"features": "cubic"}, "--features must be"),
        ({"features": "polynomial:2"}, "has 'NA' in column 'place'"),
    ],
)
def test_bad_flags(log, flags, message):
    with pytest.raises(ValueError, match=message):
        run(log, **flags)


def test_the_verdict_leads_the_report_the_json_and_the_figure(log, capsys):
    run(log, json=True, seed=7)
    found = json.loads(capsys.readouterr().out)
    assert (found["reliable"], found["seed"], found["version"]) == (False, 7, js.__version__)
    assert found["doubts"] == found["warnings"][:1] and found["observed"]["return"] == 3
    result = js.evaluate(log, discount=0.9, policy="uniform", columns={"state": "place"})
    assert repr(result).startswith("Not reliable:\n- The interval rests on only 4 episodes")
    verdict, reasons = (text.get_text() for text in plot_evaluation(result).texts)
    assert verdict == "Not reliable" and "only 4 episodes" in reasons and "$^log$" in reasons


def test_the_report_fits_100_columns():
    log = pd.DataFrame({"s": "x" * 150, "a": "y" * 60, "r": range(40), "done": 1, "note": "z" * 9})
    report = repr(js.evaluate(log, discount=1, policy="logged"))
    assert report.startswith("Reliable") and max(map(len, report.splitlines())) <= 100


def test_horizon_start_and_values(tmp_path, capsys):
    log, start, values = (tmp_path / f"{name}.csv" for name in ("log", "start", "values"))
    log.write_text("s,a,r,sp\n=1+1,go,1,-2\n-2,go,5,=1+1\n")
    start.write_text("state,probability\n-2,1\n")
    Evaluate(log=log, discount=1, policy="logged", horizon=3, start=str(start), values=values).run()
    assert "11, the mean over the given starts" in capsys.readouterr().out
    assert pd.read_csv(values).set_index("state").v.to_dict() == {"-2": 11, "'=1+1": 7}
    for taken in (log, start):
        with pytest.raises(ValueError, match=f"--values names the {taken.stem} itself"):
            Evaluate(log=log, discount=0.5, policy="logged", start=str(start), values=taken).run()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["td", "tdrc"])
def test_rules_reach_the_mean(log, capsys, name):
    run(log, json=True, algorithm=name, step_size=0.005, num_updates=4000, num_resamples=40)
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("count", [2_000_000_000, 20_000_001])
def test_too_many_updates_are_refused_before_the_log_is_read(capsys, monkeypatch, count):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    flags = f"--discount 0.9 --policy logged --algorithm sarsa --num-updates {count}"
    assert cli.main(["evaluate", "no-such-log.csv", *flags.split()]) == 2
    assert "num_updates times batch_size must be" in capsys.readouterr().err


def test_figure_shows_the_result():
    log = {"s": [0, 0, 0], "a": [0, 0, 0], "r": [1, 2, 9], "done": [1, 1, 1]}
    figure = plot_evaluation(js.evaluate(log, discount=0.9, policy="uniform"))
    figure.savefig(io.BytesIO(), format="png")
    assert [bar.get_width() for bar in figure.axes[1].patches] == pytest.approx([-2.5, 1.5, 1])
    assert figure.axes[1].get_yticklabels()[0].get_text() == "index 2"
