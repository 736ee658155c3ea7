import io

import matplotlib.figure
import numpy as np
import pytest
import scipy.stats
import xarray as xr

import jaxstab as js
from jaxstab.cli.printing import print_means


def made_up(values, status, **coordinates):
    dims = (*list(coordinates)[:-1], "seed", "step")
    gaps = dict.fromkeys(["parameter_gap", "bellman_gap", "true_error_gap"], (dims, values))
    return xr.Dataset(gaps | {"status": (dims[:-1], status)}, coordinates, {"study": "Stability"})


@pytest.fixture
def runs():
    """Gaps that grow with the step and the period, and fall with undersampling; one run failed."""
    noise = np.random.default_rng(0).normal(size=(2, 3, 30, 4)) / 100
    values = (
        5 + noise + np.arange(4) + np.arange(2)[:, None, None, None] - np.arange(3)[:, None, None]
    )
    status = np.zeros((2, 3, 30), np.int8)
    values[1, 0, 4], status[1, 0, 4] = np.nan, js.Status.DIVERGED
    return made_up(
        values, status, target_period=[1, 9], undersampling=[1, 0.5, 0.1], step=[1, 2, 3, 4]
    )


def test_a_failed_run_is_counted_and_not_averaged(runs):
    kept = np.delete(runs["parameter_gap"].values[1, 0, :, -1], 4)
    row = js.summarize(runs).loc["parameter_gap", 9, 1.0]
    assert row.tolist() == pytest.approx([kept.mean(), kept.std(ddof=1) / 29**0.5, 29, 1, 0])
    earlier = js.summarize(runs.sel(step=1, target_period=1))
    assert earlier.loc[("bellman_gap", 0.1), "mean"] == pytest.approx(3, abs=0.01)


def test_findings_come_from_paired_differences(runs):
    table = js.findings(runs).xs("parameter_gap", level="variable")
    assert table["verdict"].tolist() == ["holds", "holds", "does not hold"]
    assert table["difference"].tolist() == pytest.approx([3, 1, -2], abs=0.01)
    assert table["failed"].tolist() == [0, 1, 0]
    assert set(js.findings(runs.isel(seed=[0]))["verdict"]) == {"unclear"}


def test_figure_1_has_a_row_for_each_axis_and_shows_failures(runs):
    figure = js.plot(runs)
    assert isinstance(figure, matplotlib.figure.Figure) and len(figure.axes) == 6
    first, second = ([t.get_text() for t in figure.axes[i].get_legend().texts] for i in (0, 3))
    assert first == ["K = 1", "K = 9, 1 of 30 diverged"]
    assert second == [f"undersampling = {u}" for u in (1, 0.5, 0.1)]
    drawn = figure.axes[4].lines[2].get_ydata()
    np.testing.assert_allclose(drawn, runs["bellman_gap"][0, 2].mean("seed"))


def test_other_grids_are_drawn(runs):
    point = runs.isel(target_period=1, undersampling=0)
    closed_form = point.isel(step=[0]).assign_coords(step=[0])
    failed = point.isel(seed=[4])
    for results, count in [(point, 3), (runs.isel(step=[0]), 3), (failed, 3), (closed_form, 3)]:
        figure = js.plot(results)
        figure.savefig(io.BytesIO(), dpi=20)
        assert len(figure.axes) == count
    together = js.plot({r"$\bad{$": point, "_LSTD": closed_form}, variables=["bellman_gap"])
    together.savefig(io.BytesIO(), dpi=20)
    assert len(together.axes[0].get_legend().texts) == 2
    assert together.axes[0].lines[1].get_ydata()[0] == pytest.approx(6, abs=0.01)
    with pytest.raises(ValueError, match="variables must be among"):
        js.plot(runs, variables=["gap"])


def test_failures_are_counted_in_short_runs_and_without_a_status(runs):
    runs["parameter_gap"][1, 0, :, -1] = np.nan
    for results in (runs, runs[["parameter_gap"]]):
        row = js.summarize(results).loc["parameter_gap", 9, 1.0]
        assert (row["runs"], row["failed"]) == (29, 1)
        assert row["mean"] == pytest.approx(8, abs=0.01)


def test_runs_that_all_diverged_are_not_reported_at_an_earlier_step(runs):
    runs["parameter_gap"][1, 0, :, -1], runs["status"][1, 0] = np.nan, js.Status.DIVERGED
    row = js.summarize(runs).loc["parameter_gap", 9, 1.0]
    assert np.isnan(row["mean"]) and row["failed"] == 30
    assert js.compare(runs, "target_period").loc[("parameter_gap", 9, 1.0), "failed"] == 30
    assert js.findings(runs).loc[("larger K, larger gaps", "parameter_gap"), "failed"] == 30


def test_compare_pairs_the_seeds_along_any_axis(runs):
    table = js.compare(runs, "target_period", baseline=9).loc["bellman_gap"]
    before, after = runs["bellman_gap"].values[::-1, 0, :, -1]
    paired = scipy.stats.ttest_rel(after, before, nan_policy="omit").confidence_interval()
    row = table.loc[1, 1.0]
    assert (row["pairs"], row["failed"]) == (29, 1)
    assert row["difference"] == pytest.approx(np.nanmean(after - before))
    assert row["low"] <= paired.low + 1e-12 and paired.high - 1e-12 <= row["high"]
    assert row["high"] - row["low"] < 1.2 * (paired.high - paired.low)
    by_step = js.compare(runs.isel(target_period=0, undersampling=0), "step").loc["bellman_gap"]
    np.testing.assert_allclose(by_step["difference"], [1, 2, 3], atol=0.01)
    for arguments, cause in [({"axis": "seed"}, "axis must"), ({"baseline": 5}, "baseline must")]:
        with pytest.raises(ValueError, match=cause):
            js.compare(runs, **{"axis": "target_period"} | arguments)


def test_intervals_cover_the_mean_of_a_heavy_tail():
    values = np.random.default_rng(0).lognormal(0, 1.2, (4000, 50, 1))
    runs = made_up(values, np.zeros((4000, 50), int), trial=np.arange(4000), step=[1])
    table = js.summarize(runs, confidence=0.95, quantiles=[0.5]).loc["bellman_gap"]
    truth = np.exp(1.2**2 / 2)
    student = abs(table["mean"] - truth) < scipy.stats.t(49).isf(0.025) * table["standard_error"]
    assert student.mean() < 0.91 < 0.93 < ((table["low"] < truth) & (truth < table["high"])).mean()
    np.testing.assert_allclose(table["q0.5"], np.median(values[..., 0], 1))


def test_a_projection_that_acted_is_in_the_summary_and_the_legend(runs):
    runs["projected"] = xr.zeros_like(runs["status"], float)
    runs["projection_radius"] = runs["projected"] + 7
    assert "radius" not in js.summarize(runs)
    runs["projected"][0, 0] = 0.5
    assert js.summarize(runs).loc[("bellman_gap", 1, 1.0), ["projected", "radius"]].tolist() == [
        0.5,
        7,
    ]
    assert "radius 7 in 50% of epochs" in js.plot(runs).axes[0].get_legend().texts[0].get_text()


def test_a_dict_of_results_has_every_grid_value_and_a_legend_off_the_curves(runs):
    figure = js.plot({"a": runs, "b": runs + 0})
    assert [len(panel.lines) for panel in figure.axes] == [4] * 3 + [6] * 3
    figure.draw_without_rendering()
    legends = [figure.axes[k].get_legend().get_window_extent() for k in (0, 3)]
    assert not any(box.overlaps(panel.bbox) for box in legends for panel in figure.axes)


def test_own_axes_a_log_scale_and_each_band(runs):
    point = runs.isel(target_period=0, undersampling=0)
    values = point["bellman_gap"].values[:, 0]
    edges = {
        "standard_error": values.mean() + scipy.stats.sem(values),
        "interval": js.summarize(point.isel(step=0), confidence=0.95)["high"].iloc[1],
        "quantiles": np.quantile(values, 0.9),
    }
    for band in [*edges, None]:
        figure = matplotlib.figure.Figure()
        panel = figure.subplots()
        assert js.plot(point, variables="bellman_gap", axes=panel, log=True, band=band) is figure
        assert panel.get_yscale() == "log" and len(panel.collections) == bool(band)
        if band:
            x, y = panel.collections[0].get_paths()[0].vertices.T
            assert y[x == 1].max() == pytest.approx(edges[band])
    with pytest.raises(ValueError, match="axes must be 3 matplotlib Axes"):
        js.plot(point, axes=panel)


def test_a_table_gives_up_a_digit_of_its_errors_before_it_splits(capsys):
    dims, names = ("changed", "target_period", "seed"), tuple(f"{x}_gap" for x in "abcd")
    gaps = np.broadcast_to([1.05e-4, 1.61e-4], (2, 2, 2))
    runs = xr.Dataset(
        dict.fromkeys(names, (dims, gaps)) | {"status": (dims, np.zeros((2, 2, 2), int))},
        {"changed": ["data", "rounding"], "target_period": [1, 1000], "seed": [0, 1]},
    )
    print_means("Gaps", runs, names[:2])
    assert capsys.readouterr().out.count("0.000133 (2.8e-05)") == 8
    print_means("Gaps", runs, names)
    lines = capsys.readouterr().out.strip().splitlines()
    assert len(lines) == 7 and max(map(len, lines)) <= 100
    assert all(line.count("0.000133 (3e-05)") == 4 for line in lines[3:])
