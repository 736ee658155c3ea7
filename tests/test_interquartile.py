"""The interquartile mean and its bootstrap interval, against SciPy and a known distribution."""

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import jaxstab as js


def make_runs(values):
    """Runs with the axes of `values` as trial and seed. A NaN is a run that diverged."""
    dims = "trial", "seed"
    return xr.Dataset({"gap": (dims, values), "status": (dims, np.isnan(values).astype(np.int8))})


def compute_iqm(values, axis=-1):
    return scipy.stats.trim_mean(values, 0.25, axis)


def test_every_count_of_failed_runs_matches_scipy():
    values = np.random.default_rng(0).lognormal(size=(13, 12))
    values[np.tril_indices(13, -1, 12)] = np.nan
    runs = make_runs(values)
    table = js.summarize(runs, statistic="iqm")
    expected = [compute_iqm(row[~np.isnan(row)]) for row in values[:12]]
    np.testing.assert_allclose(table["iqm"], [*expected, np.nan])
    assert table["failed"].tolist() == list(range(13))
    assert table["low"].isna().tolist() == [False] * 11 + [True] * 2
    assert table.iloc[:, :-3].equals(js.summarize(runs))
    assert list(table)[-3:] == ["iqm", "low", "high"]


@pytest.mark.parametrize("confidence", [None, 0.5])
def test_the_interval_matches_scipy_s_and_depends_only_on_its_own_runs(confidence):
    values = np.random.default_rng(0).lognormal(size=(3, 41))
    table = js.summarize(make_runs(values), statistic="iqm", confidence=confidence)
    options = {"method": "percentile", "confidence_level": confidence or 0.95, "rng": 0}
    low, high = scipy.stats.bootstrap((values,), compute_iqm, axis=1, **options).confidence_interval
    errors = np.abs(table[["low", "high"]].values.T - [low, high]) / (high - low)
    assert errors.max() < 0.07
    alone = js.summarize(make_runs(values[2:, ::-1]), statistic="iqm", confidence=confidence)
    np.testing.assert_allclose(alone.iloc[0], table.iloc[2], rtol=1e-12)


@pytest.mark.parametrize("seed_count", [10, 50])
def test_the_interval_covers_the_true_value(seed_count):
    distribution = scipy.stats.lognorm(1.2)
    true_iqm = distribution.expect(lb=distribution.ppf(0.25), ub=distribution.ppf(0.75)) * 2
    values = distribution.rvs((4000, seed_count), random_state=0)
    table = js.summarize(make_runs(values), statistic="iqm")
    coverage = ((table["low"] < true_iqm) & (true_iqm < table["high"])).mean()
    assert coverage == pytest.approx(0.94, abs=0.01)


def test_a_plot_draws_the_same_estimate_and_interval():
    runs = make_runs(np.random.default_rng(0).lognormal(size=(2, 30))).assign_coords(trial=[1, 2])
    table = js.summarize(runs, statistic="iqm")
    (panel,) = js.plot(runs, variables="gap", band="iqm").axes
    np.testing.assert_allclose(panel.lines[0].get_ydata(), table["iqm"])
    edges = np.unique(panel.collections[0].get_paths()[0].vertices[:, 1])
    np.testing.assert_allclose(edges, np.unique(table[["low", "high"]]))


def test_an_unknown_statistic_is_refused():
    with pytest.raises(ValueError, match="statistic must be one of 'mean', 'iqm'"):
        js.summarize(make_runs(np.ones((1, 2))), statistic="median")
