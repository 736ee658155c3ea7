"""`best`, `slope` and the sensitivity curve, on results whose answers are known."""

import numpy as np
import pytest
import xarray as xr

import jaxstab as js
from jaxstab.sweeps.grid import make_axes, variants

SIZES = 2.0 ** -np.arange(6, 0, -1)


def results(values, **axes):
    """The last two axes are the seeds and the steps. A run that ends in NaN has diverged."""
    dims = [*axes, "seed", "step"]
    status = np.isnan(values[..., -1]).astype(np.int8)
    counted = {"seed": np.arange(values.shape[-2]), "step": np.arange(1, values.shape[-1] + 1)}
    return xr.Dataset({"error": (dims, values), "status": (dims[:-1], status)}, axes | counted)


def six_rules():
    """Rule k is best at step size k, by its area and not by its last step. One run diverged."""
    distance = np.abs(np.arange(6)[:, None] - np.arange(6))[:, :, None, None]
    values = 5 + distance * np.array([3.0, -1.0]) + np.arange(4)[:, None]
    values[5, 5, 0, 1] = np.nan
    return results(values, algorithm=list("abcdef"), step_size=SIZES)


def test_the_best_has_the_least_area_and_no_failure():
    table = js.best(six_rules(), "step_size", variable="error")
    assert table["step_size"].tolist() == [*SIZES[:5], SIZES[4]]
    assert table["mean"].tolist() == [6.5] * 5 + [7.5] and not table["failed"].any()
    half = 3.182446 * np.std(range(4), ddof=1) / 2
    np.testing.assert_allclose(table.loc["a", ["low", "high"]], [6.5 - half, 6.5 + half])
    lost = js.best(
        six_rules().isel(algorithm=5, step_size=[5], seed=[0]), "step_size", variable="error"
    )
    assert lost[["step_size", "mean"]].isna().all(axis=None) and lost["failed"].item() == 1


def test_splitting_the_seeds_removes_the_flattery():
    noise = np.random.default_rng(0).normal(size=(400, 6, 10, 1))
    runs = results(noise, trial=np.arange(400), step_size=SIZES)
    same, split = (js.best(runs, "step_size", variable="error", split=x) for x in (False, True))
    assert same["mean"].mean() < -0.3 and abs(split["mean"].mean()) < 0.07
    assert (split["runs"] == 5).all()


def test_a_slope_and_the_coverage_of_its_interval():
    random, sizes = np.random.default_rng(0), np.array([10, 30, 100, 1000])
    luck = random.exponential(size=(1000, 1, 200, 1)) * random.exponential(size=(1000, 4, 200, 1))
    values = luck * sizes[:, None, None] ** -0.7
    values[0, 3, 0] = np.nan
    table = js.slope(results(values, trial=np.arange(1000), n=sizes), "n").loc["error"]
    assert table.loc[0, "slope"] == pytest.approx(
        np.polyfit(np.log(sizes[:3]), np.log(values[0, :3].mean((1, 2))), 1)[0]
    )
    assert table["to"][:2].tolist() == [100, 1000]
    assert 0.93 < ((table["low"] < -0.7) & (table["high"] > -0.7)).mean() < 0.98


def test_a_rule_without_the_field_has_no_best_value_and_no_slope():
    runs = six_rules()
    runs["error"][0] = runs["error"][0, 3].values / 7
    table = js.best(runs, "step_size", variable="error")
    assert table["step_size"].isna().tolist() == [True] + [False] * 5 and table["mean"].all()
    assert not js.slope(runs, "step_size").loc[("error", "a"), ["slope", "low", "high"]].any()


def test_zeros_before_the_twins_part_leave_the_scale_logarithmic():
    values = np.array([[[0, 1, 1.0]], [[0, 1e3, 1e6]]])
    (panel,) = js.plot(results(values, step_size=[1, 2]), variables="error").axes
    assert panel.get_yscale() == "log"


def test_a_behavior_policy_is_labeled_by_its_probabilities():
    over = {"behavior_policy": ["uniform", [0.3, 0.7]]}
    (axis,) = make_axes((js.Stability(), js.TD(), js.RandomWalk()), over)
    assert axis.labels().tolist() == ["uniform", "0.3, 0.7"]


def test_misuse_names_what_is_allowed():
    with pytest.raises(ValueError, match="axis must be one of this sweep's axes"):
        js.best(six_rules(), "step", variable="error")
    with pytest.raises(ValueError, match="variable must be one of 'error'"):
        js.best(six_rules(), "step_size", variable="mspbe")
    with pytest.raises(ValueError, match="values of algorithm above 0"):
        js.slope(six_rules(), "algorithm")


def test_the_sensitivity_curve_has_each_rule_s_area_and_no_point_where_a_run_failed():
    (panel,) = js.plot(six_rules(), across="step_size", variables="error").axes
    assert panel.get_xscale() == "log" and len(panel.lines) == 6
    np.testing.assert_array_equal(panel.lines[0].get_xydata(), np.c_[SIZES, 6.5 + np.arange(6)])
    assert np.isnan(panel.lines[5].get_ydata()[-1])
    assert panel.get_legend().get_texts()[5].get_text() == "f, 1 of 24 diverged"


def test_an_exploding_setting_does_not_flatten_the_sensitivity_curve():
    runs = six_rules()
    runs["error"][0, 5] = 1e20
    (panel,) = js.plot(runs, across="step_size", variables="error").axes
    assert 11.5 < panel.get_ylim()[1] < 1000 and panel.get_ylim()[0] < 6.5


def test_six_rules_at_six_step_sizes_look_different_under_a_short_legend():
    (panel,) = js.plot(six_rules(), variables="error").axes
    assert len({(x.get_color(), str(x._unscaled_dash_pattern)) for x in panel.lines}) == 36
    assert len(panel.get_legend().get_texts()) == 12


@pytest.mark.parametrize(
    ("over", "labels"),
    [
        ({"hidden": [8, 16]}, [8, 16]),
        ({"value.hidden": [(8, 8), 16]}, ["8-8", "16"]),
        ({"value": [js.MLP((8, 8)), js.MLP(16, np.tanh)]}, ["MLP(8, 8)", "MLP(16, tanh)"]),
    ],
)
def test_a_network_s_width_is_swept_and_labeled_by_its_value(over, labels):
    parts = js.Stability(), js.TD(value=js.MLP()), js.Baird()
    axes = make_axes(parts, over)
    assert axes[0].labels().tolist() == labels
    assert [x.parts[1].value.hidden[0] for x in variants(parts, axes)] == [8, 16]


@pytest.mark.slow
def test_a_sweep_of_widths_resumes_beside_a_linear_rule(tmp_path):
    rules = {"linear": js.TD(num_updates=5), "network": js.TD(num_updates=5, value=js.MLP())}
    for widths in [2], [2, 3]:
        runs = js.sweep(
            js.Stability(5, 5, keep_weights=True),
            rules,
            js.Baird(),
            over={"hidden": widths},
            seeds=1,
            out=tmp_path,
        )
    assert runs["weights"].count("feature").squeeze().values.tolist() == [[8, 8], [21, 31]]


@pytest.mark.parametrize(
    ("name", "maximize", "index"),
    [("return", None, 1), ("return", False, 0), ("error", None, 0), ("error", True, 1)],
)
def test_the_best_follows_the_metric_s_direction(name, maximize, index):
    runs = results(np.arange(8.0).reshape(2, 2, 2), step_size=SIZES[:2]).rename(error=name)
    table = js.best(runs, "step_size", variable=name, maximize=maximize)
    assert (table["step_size"].item(), table["mean"].item()) == (SIZES[index], 1.5 + 4 * index)


def test_an_interval_stays_in_its_metric_s_range():
    values = np.array([[0, 0.1, 1], [1, 0.9, 0]])[:, :, None]
    runs = results(values, step_size=SIZES[:2]).rename(error="policy_gap")
    assert js.summarize(runs, confidence=0.95)[["low", "high"]].values.tolist() == [[0, 1]] * 2
    assert js.compare(runs, "step_size")[["low", "high"]].values.tolist() == [[-1, 1]]
    shifted = runs.assign(policy_gap=runs["policy_gap"] - 5)
    assert (js.summarize(shifted, confidence=0.95)["low"] < -5).all()


def test_steps_are_compared_with_the_first_that_has_results():
    values = np.array([[np.nan, 1, 4], [np.nan, 2, 7]])
    assert js.compare(results(values), "step")["difference"].tolist() == [4]
    with pytest.raises(ValueError, match="no run has results at step=1 and at another"):
        js.compare(results(values), "step", baseline=1)
