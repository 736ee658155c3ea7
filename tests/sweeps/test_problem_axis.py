"""A dict of problems as an axis, and the warning for a sweep that fits little of its data."""

import json
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from toy import Toy

import jaxstab as js
from jaxstab.numerics.record import Record, static

RULES = {"plain": js.LSTD(), "ridge": js.LSTD(0.5)}


class Constant(Record):
    """A study that fits nothing, so that it compiles quickly."""

    num_samples: int = static(default=100)

    def coordinates(self, algorithm, problem):
        return {}

    def experiment(self, algorithm, problem):
        return lambda key: {"value": jnp.ones(())}


def make_rows(row_count, **options):
    ones = np.ones((row_count, 1))
    return js.FixedData(js.Transitions(ones, np.arange(row_count), ones[:, 0] / 2, ones), **options)


def make_log(mean):
    states = np.random.default_rng(0).normal(mean, 2, size=51)
    log = {"s": states[:-1], "a": np.zeros(50), "r": np.ones(50), "sp": states[1:]}
    return js.FixedData.from_log(log, discount=0.5, policy="uniform")


def test_problems_of_different_classes_and_sizes_equal_their_separate_sweeps():
    study, rule = js.Stability(20, 5, keep_weights=True), js.LSTD(0.1)
    problems = {"garnet": js.Garnet(num_states=4, num_actions=3), "rows": make_rows(50)}
    over = {"discount": [0.5, 0.9]}
    runs = js.sweep(study, {"lstd": rule}, problems, seeds=3, over=over)
    assert runs["status"].dims == ("algorithm", "problem", "discount", "seed")
    for label, grid in {"garnet": over, "rows": None}.items():
        expected = js.sweep(study, rule, problems[label], seeds=3, over=grid)
        actual = runs.sel(algorithm="lstd", problem=label, feature=expected["feature"], drop=True)
        for name in expected:
            xr.testing.assert_equal(*xr.broadcast(actual[name], expected[name]))
    table = js.summarize(runs)
    assert table.loc["true_error"].index.unique("problem").tolist() == ["garnet"]
    assert not table["failed"].any()


def test_one_more_problem_computes_only_its_runs(tmp_path, chunks):
    problems = {"baird": js.Baird(discount=0.1), "walk": js.ChainWalk(4, discount=0.2)}
    js.sweep(Toy(), RULES, problems["baird"], seeds=2, out=tmp_path)
    for expected_count in 4, 0:
        chunks.clear()
        runs = js.sweep(Toy(), RULES, problems, seeds=2, out=tmp_path)
        assert sum(chunk.runs for chunk in chunks) == expected_count
    offsets = runs["value"] - runs["value"][0, 0]
    np.testing.assert_allclose(offsets.mean(["seed", "step"]), [[0, 10], [5, 15]], atol=1e-4)
    xr.testing.assert_equal(js.load(tmp_path), runs)
    config = json.loads(runs.attrs["configuration"])
    assert (config["problem"], config["axes"]) == ("swept", ["algorithm", "problem"])
    assert config["over"]["problem"]["walk"]["num_states"] == 4

    table = js.compare(runs, "problem").loc["value"]
    np.testing.assert_allclose(table["difference"], 10, atol=1e-4)
    assert js.best(runs, "problem", variable="value")["problem"].tolist() == ["baird"] * 2

    with pytest.raises(ValueError, match=r"\(problem.num_states is 4 there and 5 here\)"):
        changed = problems | {"walk": js.ChainWalk(5, discount=0.2)}
        js.sweep(Toy(), RULES, changed, seeds=2, out=tmp_path)
    with pytest.raises(ValueError, match="holds another sweep"):
        js.sweep(Toy(), RULES, {"baird": problems["baird"]}, seeds=2, out=tmp_path)


def test_each_log_s_transform_is_stored_under_its_label():
    problems = {1: make_log(3), 2.5: make_log(30), 4: js.Baird()}
    runs = js.sweep(Constant(), js.LSTD(), problems, seeds=1)
    transforms = json.loads(runs.attrs["observation_transform"])
    assert list(transforms) == [str(label) for label in runs["problem"].values[:2]]
    means = [np.ravel(x["encoder"]["mean"]).item() for x in transforms.values()]
    assert means == pytest.approx([3, 30], abs=1)


@pytest.mark.parametrize(
    ("problems", "error", "cause"),
    [
        ({}, ValueError, "The dict of problems is empty"),
        ({1: js.Baird(), "1": js.Baird()}, ValueError, "Each problem needs a name"),
        ({"expert": "expert.csv"}, TypeError, "problem must be an object with sample"),
    ],
)
def test_a_bad_dict_of_problems_is_refused(problems, error, cause):
    with pytest.raises(error, match=cause):
        js.sweep(Toy(), js.LSTD(), problems)


def test_the_warning_of_unused_rows_comes_once_and_names_each_large_problem():
    problems = {"small": make_rows(125), "large": make_rows(126), "model": js.Baird()}
    with pytest.warns(UserWarning, match="^Each seed fits at most 20 rows") as caught:
        js.sweep(Constant(), RULES, problems, seeds=1, over={"num_samples": [20, 5]})
    (warning,) = caught
    assert "(problem=large: 101 training rows, so num_samples can be up to 101)" in str(
        warning.message
    )
    assert warning.filename == __file__
    with warnings.catch_warnings(action="error"):
        js.sweep(Constant(5), js.LSTD(), problems, seeds=1, over={"num_samples": [5, 21]})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("changed", "limit"), [("data", 799), ("episode", 790)])
def test_the_warning_precedes_the_runs_and_gives_the_limit_for_twins(changed, limit, chunks):
    study = js.Stability(sampling="trajectory", changed=changed)
    problem = make_rows(1000, episodes=np.arange(1000) // 10)
    with pytest.raises(UserWarning, match=rf"100 rows.*\(800 training rows.* up to {limit}\)"):
        js.sweep(study, js.LSTD(), problem, seeds=1)
    assert not chunks


def test_a_fitted_policy_checks_the_problem_of_its_own_run(tmp_path):
    problems, rule = {"near": make_log(3), "far": make_log(30)}, js.LSTD(0.1)
    js.sweep(js.Stability(20, keep_weights=True), rule, problems, seeds=1, out=tmp_path)
    runs = js.load(tmp_path)
    run = runs.sel(problem="far", seed=0)
    policy = js.FittedPolicy(rule, run, problems["far"])
    np.testing.assert_array_equal(np.ravel(policy.weights), run["weights"][-1])
    with pytest.raises(ValueError, match="another scaling"):
        js.FittedPolicy(rule, run, problems["near"])
    with pytest.raises(ValueError, match="no label on the axis problem"):
        js.FittedPolicy(rule, runs.sel(problem="far", seed=0, drop=True), problems["far"])
