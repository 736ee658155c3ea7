"""Tables and figures of returns and policy gaps, by algorithm, problem and control."""

import io

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
import xarray as xr

import jaxstab as js

ALGORITHMS, PROBLEMS = ["a", "b", "c"], ["expert", r"$\bad{$"]


@pytest.fixture
def runs():
    """Random results, in which the controls have the data's return, as they do in `Stability`."""
    labels = {"algorithm": ALGORITHMS, "problem": PROBLEMS, "changed": ["order", "data", "none"]}
    labels |= {"seed": np.arange(8), "step": [1, 2]}
    values = np.random.default_rng(0).uniform(size=(3, 3, 2, 3, 8, 2))
    values[0] = values[0, :, :, :1] * np.reshape([1, 1000], (2, 1, 1, 1))
    names = "return", "policy_gap", "return_gap"
    return xr.Dataset({k: (list(labels), x) for k, x in zip(names, values, strict=True)}, labels)


def get_legend_texts(panel):
    return [text.get_text() for text in panel.get_legend().texts]


def test_controls_share_a_panel_with_the_data_in_the_algorithm_s_color(runs):
    runs = runs.sel(problem="expert", drop=True)
    returns, gaps, _ = js.plot(runs, band="interval").axes
    drawn = np.reshape([line.get_ydata() for line in gaps.lines], (3, 3, 2))
    np.testing.assert_allclose(drawn, runs["policy_gap"].mean("seed"))
    assert [line.get_linestyle() for line in gaps.lines] == ["--", "-", "-."] * 3
    assert len(gaps.collections) == 9 and len(returns.lines) == 3
    labels = [*ALGORITHMS, "changed = data", "control: order", "control: none"]
    assert get_legend_texts(returns) == labels
    handles = returns.get_legend().legend_handles
    colors = [handle.get_color() for handle in handles[:3]]
    assert [line.get_color() for line in gaps.lines] == np.repeat(colors, 3).tolist()
    assert len(set(colors)) == 3 and [x.get_linestyle() for x in handles[3:]] == ["-", "--", "-."]


def test_each_problem_has_a_row_and_a_scale(runs):
    figure = js.plot(runs, variables="return")
    figure.savefig(io.BytesIO(), dpi=20)
    for panel, label in zip(figure.axes, PROBLEMS, strict=True):
        expected = runs["return"].sel(problem=label, changed="data").mean("seed")
        np.testing.assert_allclose([line.get_ydata() for line in panel.lines], expected)
        assert panel.get_ylim()[1] < 2 * expected.max()
    assert figure.axes[0].get_legend().get_title().get_text() == "problem = expert"
    assert len(js.plot(runs.isel(algorithm=0, changed=0), variables="return").axes) == 1


@pytest.mark.parametrize(
    ("selection", "across", "series"),
    [({"changed": 1}, "problem", "algorithm"), ({"problem": 0}, "algorithm", "changed")],
)
def test_a_categorical_axis_has_separate_points_with_intervals(runs, selection, across, series):
    runs = runs.isel(selection | {"step": -1})
    figure = js.plot(runs, band="interval")
    figure.savefig(io.BytesIO(), dpi=20)
    panel, table = figure.axes[1], js.summarize(runs, confidence=0.95).loc["policy_gap"]
    for line, bars, label in zip(panel.lines, panel.collections, runs[series].values, strict=True):
        expected = table.xs(label, level=series)
        assert line.get_linestyle() == "None"
        np.testing.assert_allclose(line.get_ydata(), expected["mean"])
        np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], expected[["low", "high"]])
        assert np.round(line.get_xdata()).tolist() == list(range(runs.sizes[across]))
    assert len({line.get_xdata()[0] for line in panel.lines}) == 3
    markers = [handle.get_marker() for handle in figure.axes[0].get_legend().legend_handles]
    assert markers == [line.get_marker() for line in panel.lines] and len(set(markers)) == 3
    ticks = [tick.get_text().replace(r"\$", "$") for tick in panel.get_xticklabels()]
    assert ticks == runs[across].values.tolist()


def test_sweeps_with_different_categories_are_aligned_by_label(runs):
    runs = runs.isel(problem=0, changed=1).rename(algorithm="network")
    sweeps = {"all": runs, "last": runs.isel(network=[2])}
    (panel,) = js.plot(sweeps, variables="return", across="network").axes
    assert [np.round(line.get_xdata()).tolist() for line in panel.lines] == [[0, 1, 2], [2]]


def test_the_return_is_drawn_beside_a_gap_unless_the_axes_are_given(runs):
    runs = runs.isel(problem=0)
    for name, label in {"policy_gap": "Policy gap", "return_gap": "Return gap"}.items():
        assert [x.get_ylabel() for x in js.plot(runs, variables=name).axes] == [label, "Return"]
    assert len(js.plot(runs.drop_vars("return"), variables="policy_gap").axes) == 1
    panel = matplotlib.figure.Figure().subplots()
    js.plot(runs, variables="policy_gap", axes=panel)
    assert panel.get_ylabel() == "Policy gap"


class OptionalCritic:
    """A study in which only LSTD has a `bellman_gap`, and some seeds of each algorithm diverge."""

    def coordinates(self, algorithm, problem):
        return {name: {"step": np.array([1, 2])} for name in ("parameter_gap", "bellman_gap")}

    def experiment(self, algorithm, problem):
        def run(key):
            draws = jax.random.uniform(key, (2,))
            has_diverged = draws[0] < 0.4
            gap = jnp.where(has_diverged, jnp.nan, draws + algorithm.ridge)
            results = {"parameter_gap": gap, "status": has_diverged.astype("int8")}
            return results | ({"bellman_gap": gap} if isinstance(algorithm, js.LSTD) else {})

        return run


def test_a_variable_that_an_algorithm_lacks_is_not_counted_as_failed(tmp_path):
    rules = {"actor": js.BRM(), "critic": js.LSTD()}
    with pytest.warns(RuntimeWarning, match="DIVERGED"):
        js.sweep(OptionalCritic(), rules, js.Baird(), seeds=8, over={"ridge": [1, 2]}, out=tmp_path)
    runs = js.load(tmp_path)
    failed_count = int(runs["status"][0, 0].sum())
    assert 0 < failed_count < 7

    for table in js.summarize(runs), js.summarize(runs, statistic="iqm"), js.compare(runs, "ridge"):
        assert table.loc["bellman_gap"].index.unique("algorithm").tolist() == ["critic"]
        assert table.loc["parameter_gap"].index.unique("algorithm").tolist() == list(rules)
        assert (table["failed"] == failed_count).all()
    assert js.compare(runs, "algorithm").index.unique("variable").tolist() == ["parameter_gap"]
    table = js.best(runs, "ridge", variable="bellman_gap")
    assert table[["ridge", "failed"]].T.to_dict("list") == {"critic": [1, failed_count]}
    assert set(js.best(runs, "algorithm", variable="bellman_gap")["algorithm"]) == {"critic"}

    (panel,) = js.plot(runs, variables="bellman_gap").axes
    assert [np.isfinite(line.get_ydata()).sum() for line in panel.lines] == [0, 0, 2, 2]
    actor = runs.sel(algorithm="actor")
    assert not any("Bellman" in panel.get_ylabel() for panel in js.plot(actor).axes)
    assert js.plot(actor, variables="bellman_gap").axes[0].texts[0].get_text() == "no results"
