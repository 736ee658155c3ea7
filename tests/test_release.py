"""What the release 19e1f71 stored still opens, resumes and grows, and its numbers stand.

format_1/commands holds the directories that it wrote for the commands in format_1/commands.json,
under their default names. Never write them again with a later version.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import toy
import xarray as xr
from matplotlib.figure import Figure

import jaxstab as js
from jaxstab import cli
from jaxstab.sweeps import files, plan

STORED = Path(__file__).parent / "format_1"
COMMANDS = json.loads((STORED / "commands.json").read_text())
RESUMABLE = [name for name, command in COMMANDS.items() if not command.startswith("bounds")]


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """Works in an empty directory, and lists the seeds that are computed there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    seeds, run = [], plan.Plan.run
    monkeypatch.setattr(
        plan.Plan, "run", lambda self, chunk: seeds.extend(chunk.seeds) or run(self, chunk)
    )
    return seeds


def assert_holds(runs, stored, **tolerance):
    for name, old in stored.items():
        new = runs[name].sel({dim: old[dim] for dim in old.dims})
        if tolerance and name == "status":  # That release had no status for this.
            new = new.where(new != js.Status.OUT_OF_RANGE, 0)
        if tolerance and old.dtype.kind == "f":
            xr.testing.assert_allclose(new, old, **tolerance)
        else:
            xr.testing.assert_equal(new, old)


def assert_same_numbers_in_the_same_place(name):
    assert cli.main(COMMANDS[name].split()) == 0
    stored = js.load(STORED / "commands" / name)
    assert_holds(js.load(Path("results", name)), stored, rtol=2e-3, atol=1e-5)
    shutil.rmtree("results")


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_directory_has_the_same_numbers_and_resumes_under_its_default_name(name, computed):
    assert_same_numbers_in_the_same_place(name)
    computed.clear()
    stored, directory = js.load(STORED / "commands" / name), Path("results", name)
    shutil.copytree(STORED / "commands" / name, directory)
    assert cli.main(COMMANDS[name].split()) == 0
    assert computed == []
    assert_holds(js.load(directory), stored)

    assert cli.main(COMMANDS[name].replace("--seeds 3", "--seeds 5").split()) == 0
    assert set(computed) == {3, 4}
    assert js.load(directory).sizes["seed"] == 5
    assert_holds(js.load(directory), stored)
    assert list(Path("results").iterdir()) == [directory]


@pytest.mark.slow
def test_a_directory_takes_new_values_and_keeps_runs_that_lack_a_variable(computed, capsys):
    name = "boyan-sarsa-e921933ec6"
    shutil.copytree(STORED / "commands" / name, "out")
    assert cli.main([*COMMANDS[name].split(), "0.5", "--out", "out"]) == 0
    runs = js.load("out")
    assert sorted(computed) == [0, 1, 2]
    assert_holds(runs, js.load(STORED / "commands" / name))
    assert runs["projected"].isnull().all(["target_period", "seed"]).values.tolist() == [1, 1, 0]
    assert "stored without prediction_gap, projected, projection_radius" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - RESUMABLE))
def test_a_directory_of_bounds_has_the_same_numbers_and_takes_more_seeds(name, computed):
    assert_same_numbers_in_the_same_place(name)
    shutil.copytree(STORED / "commands" / name, Path("results", name))
    assert cli.main(COMMANDS[name].replace("--seeds 3", "--seeds 5").split()) == 0
    assert json.loads(js.load(Path("results", name)).attrs["configuration"])["seeds"] == 5
    assert cli.main(COMMANDS[name].split()) == 2
    assert json.loads(js.load(Path("results", name)).attrs["configuration"])["seeds"] == 5


@pytest.mark.parametrize("name", COMMANDS)
def test_stored_results_are_drawn(name):
    assert any(panel.has_data() for panel in js.plot(js.load(STORED / "commands" / name)).axes)


@pytest.mark.parametrize("algorithm", ["lstd", "sarsa", "brm"])
def test_evaluate_gives_the_same_value_under_the_same_keys(algorithm, computed, capsys):
    flags = f"--discount 0.9 --policy uniform --json --algorithm {algorithm}".split()
    assert cli.main(["evaluate", str(STORED / "log.csv"), *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    stored = json.loads((STORED / "evaluate.json").read_text())[algorithm]
    assert result["value"] == pytest.approx(stored["value"], rel=1e-9)
    assert set(stored["keys"]) <= result.keys()


def test_results_of_format_1_load():
    runs = js.load(STORED / "sweep/results.nc")
    assert runs.attrs["format_version"] == 1
    assert runs["parameter_gap"].dims == ("target_period", "projection", "seed", "step")
    assert runs["projection"].values.tolist() == ["l2", "none"]
    assert runs["parameter_gap"].sel(
        target_period=10, projection="l2", seed=1, step=200
    ) == pytest.approx(0.2352318)
    assert js.summarize(runs)["runs"].tolist() == [3] * 20
    assert len(js.plot(runs).axes) == 6


def test_a_directory_of_format_1_resumes(tmp_path, monkeypatch):
    shutil.copytree(STORED / "toy", tmp_path / "out")
    monkeypatch.setattr(plan.Plan, "run", lambda *_: pytest.fail("a saved chunk was recomputed"))
    with monkeypatch.context() as edit:
        uniform = jax.random.uniform
        edit.setattr(jax.random, "uniform", lambda *arguments: 1.1 * uniform(*arguments))
        with pytest.raises(ValueError, match=r"the code of study.*seed 0's value is"):
            toy.sweep(seeds=2, out=tmp_path / "out")
    runs = toy.sweep(seeds=2, out=tmp_path / "out")
    np.testing.assert_allclose(runs["value"], toy.expected(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("version", "dpi", "expected"),
    [(1, 200, "figure.png"), (1, 100, "figure-2.png"), (2, 200, "figure-2.png")],
)
def test_an_unmarked_figure_is_replaced_only_if_format_1_drew_it(version, dpi, expected, tmp_path):
    (tmp_path / "configuration.json").write_text(json.dumps({"format_version": version}))
    Figure(figsize=(1, 1)).savefig(tmp_path / "figure.png", dpi=dpi)
    assert files.find_figure_path(tmp_path).name == expected
