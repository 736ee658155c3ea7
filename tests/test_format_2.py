"""What release 0.2 stored still opens, resumes and grows.

format_2 holds the directories that it wrote for the commands in commands.json and
default-names.json, for one with `--optimizer adam`, and for own_parts.py under two Pythons; and the
policies that `improve` saved for two logs. Never write them again with a later version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import own_parts
import pandas as pd
import pytest
import xarray as xr

import jaxstab as js
from jaxstab import cli

STORED = Path(__file__).parent / "format_2"
COMMANDS = json.loads((STORED / "commands.json").read_text())
DEFAULT_NAMES = json.loads((STORED / "default-names.json").read_text())


def assert_resumed(runs, stored, chunks):
    """Only the last seed was computed, and the stored ones are untouched."""
    assert {seed for chunk in chunks for seed in chunk.seeds} == {stored.sizes["seed"]}
    xr.testing.assert_equal(runs[list(stored)].isel(seed=slice(-1)), stored)


def assert_computed_again(runs, stored):
    """The release itself moves `true_error_gap` by 7e-5 from one jax to another."""
    xr.testing.assert_allclose(runs[list(stored)].isel(seed=slice(-1)), stored, 2e-3, 2e-4)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS | DEFAULT_NAMES)
def test_a_directory_resumes_and_grows_and_its_numbers_stand(name, tmp_path, monkeypatch, chunks):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    directory = Path(name) if name in COMMANDS else Path("results", name)
    command = DEFAULT_NAMES.get(name) or f"{COMMANDS[name]} --out {name}"
    flags, stored = command.replace("--seeds 3", "--seeds 4").split(), js.load(STORED / directory)
    assert cli.main(flags) == 0
    assert_resumed(js.load(directory), stored, chunks)
    assert cli.main([*flags, "--overwrite"]) == 0
    assert_computed_again(js.load(directory), stored)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["python-3.11", "python-3.13"])
def test_a_directory_of_the_user_s_own_parts_resumes_under_another_python(name, tmp_path, chunks):
    """The directories are from jax 0.10 and 0.12, and hold only the bytecode's digests."""
    stored, out = js.load(STORED / name), shutil.copytree(STORED / name, tmp_path / "out")
    assert_resumed(own_parts.sweep(seeds=3, out=out), stored, chunks)


@pytest.mark.study
@pytest.mark.parametrize("name", ["python-3.11", "python-3.13"])
def test_such_a_directory_is_refused_after_a_small_edit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(own_parts, "sarsa_update", lambda *a, **k: 1.001 * js.sarsa_update(*a, **k))
    with pytest.raises(ValueError, match=r"the code of study\.metrics or algorithm, or"):
        own_parts.sweep(seeds=3, out=shutil.copytree(STORED / name, tmp_path / "out"))


def test_a_default_directory_that_was_named_by_an_optimizer_s_bytecode_is_found(monkeypatch):
    def stop(*_, out, **__):
        raise SystemExit(out.name)

    monkeypatch.chdir(STORED)
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    monkeypatch.setattr(js, "sweep", stop)
    flags = "sweep --seeds 2 --problem baird --optimizer adam --target-period 1 --num-updates"
    for updates, found in ("100", True), ("200", False):
        with pytest.raises(SystemExit) as stopped:
            cli.main([*flags.split(), updates])
        assert (stopped.value.code == "baird-sarsa-68430965da") == found


def test_a_saved_table_keeps_its_value():
    """Every episode is one step, so the value is a weighted mean of mean rewards."""
    log = pd.read_csv(STORED / "ids.csv")
    mean, share = log.groupby(["state", "action"])["reward"].mean(), log["state"].value_counts()
    values = {
        "=low": mean["=low", "wait"],
        "mid": (21 * mean["mid", "treat"] + 22 * mean["mid", "wait"]) / 43,
        "high": mean["high", "treat"],
    }
    result = js.evaluate(STORED / "ids.csv", discount=1, policy=STORED / "ids-policy.csv")
    assert result.value == pytest.approx(share @ pd.Series(values) / len(log))


def test_saved_regions_keep_their_value():
    def value(policy):
        return js.evaluate(STORED / "numbers.csv", discount=1, policy=policy).value

    by_hand = value(lambda state: int(np.squeeze(state) > (0.5486 - 0.5039) / 2))
    assert value(STORED / "numbers-policy.csv") == pytest.approx(by_hand)


@pytest.mark.parametrize("header", ["CENTER_OBS_0,Action,Probability", "Center Obs 0,action,prob"])
def test_a_retyped_header_gives_the_same_policy(header, tmp_path):
    rows = (STORED / "numbers-policy.csv").read_text().partition("\n")[2]
    (tmp_path / "policy.csv").write_text(f"{header}\n{rows}")
    saved, retyped = (
        js.evaluate(STORED / "numbers.csv", discount=1, policy=path).value
        for path in (STORED / "numbers-policy.csv", tmp_path / "policy.csv")
    )
    assert retyped == saved
