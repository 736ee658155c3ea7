"""What release 0.3 (45bfd7d) stored still opens, resumes and grows.

format_2/release-0.3 holds the output directories that it wrote, with 2 seeds and jax 0.11.2, for
the programs in release_0_3.py. probabilities.json is its result of `compute_probabilities`. Never
write them again with a later version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import release_0_3
import xarray as xr

import jaxstab as js
from jaxstab import cli

STORED = Path(__file__).parent / "format_2/release-0.3"
(CONTROL,) = (path.relative_to(STORED) for path in STORED.glob("results/*"))
USER_RULE = Path("user-rule")


def sweep_control(seeds, overwrite=False):
    """Run the command without --out, so it must find the stored directory by its default name."""
    flags = [*release_0_3.CONTROL_COMMAND.split(), "--seeds", str(seeds)]
    assert cli.main([*flags, "--overwrite"] if overwrite else flags) == 0
    assert list(Path("results").iterdir()) == [CONTROL]
    assert list(CONTROL.glob("*.png")) == [CONTROL / "figure.png"]


def sweep_user_rule(seeds, overwrite=False):
    release_0_3.sweep_user_rule(seeds=seeds, out=USER_RULE, overwrite=overwrite)


SWEEPS = {CONTROL: sweep_control, USER_RULE: sweep_user_rule}
each_directory = pytest.mark.parametrize("directory", SWEEPS, ids=["control", "user-rule"])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)


@each_directory
def test_stored_results_open_whole(directory):
    runs = js.load(directory)
    with xr.open_dataset(directory / "results.nc", engine="scipy") as raw:
        xr.testing.assert_equal(runs, raw)
    assert (runs["status"] == js.Status.OK).all()
    assert (js.summarize(runs).loc["parameter_gap", "mean"] > 0).all()
    assert any(panel.has_data() for panel in js.plot(runs).axes)


def test_kept_weights_give_the_same_policies():
    expected = json.loads(Path("probabilities.json").read_text())
    actual = release_0_3.compute_probabilities(js.load(CONTROL), "log.csv")
    for name, probabilities in expected.items():
        np.testing.assert_allclose(actual[name], probabilities, atol=1e-5)


@pytest.mark.slow
@each_directory
def test_an_output_directory_resumes_and_grows_with_the_same_numbers(directory, chunks):
    stored, sweep = js.load(directory), SWEEPS[directory]
    sweep(seeds=2)
    assert not chunks
    xr.testing.assert_equal(js.load(directory)[list(stored)], stored)

    sweep(seeds=3)
    assert {seed for chunk in chunks for seed in chunk.seeds} == {2}
    assert js.load(directory).sizes["seed"] == 3
    xr.testing.assert_equal(js.load(directory)[list(stored)].isel(seed=slice(2)), stored)

    sweep(seeds=2, overwrite=True)
    xr.testing.assert_allclose(js.load(directory)[list(stored)], stored, rtol=2e-3, atol=2e-4)
