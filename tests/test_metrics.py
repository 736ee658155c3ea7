"""The metric registry: one entry reaches sweeps, summaries, plots and certificates."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxstab as js
from jaxstab.metrics.registry import METRICS, Metric, get_metric

RULE, PROBLEM = js.TD(0.1, num_updates=20), js.BoyanChain(degree=1)


@pytest.mark.parametrize(("group", "requested"), [("optional", ["size"]), ("default", [])])
def test_one_entry_reaches_a_sweep_its_summary_and_its_plot(group, requested, monkeypatch):
    with pytest.raises(ValueError, match="got 'size'"):
        js.Stability(metrics="size")
    entry = Metric("Largest weight", lambda twins: abs(twins.weights[0]).max(1), group)
    monkeypatch.setitem(METRICS, "size", entry)
    # No other test uses these settings, so no compiled program predates the entry.
    study = js.Stability(11, 7, 10, metrics=requested, keep_weights=True)
    runs = js.sweep(study, RULE, PROBLEM, seeds=3)

    expected = abs(runs["weights"]).max("feature")
    assert expected.min() > 0
    np.testing.assert_array_equal(runs["size"], expected)
    summary = js.summarize(runs).loc["size"]
    assert summary["mean"] == pytest.approx(expected.isel(step=-1).mean().item())
    assert js.plot(runs, variables="size").axes[0].get_ylabel() == "Largest weight"


def test_a_certificate_reads_the_function_label_and_description(monkeypatch):
    changed = dataclasses.replace(
        METRICS["bellman_gap"],
        label="Twice the prediction gap",
        function=lambda twins: 2 * METRICS["prediction_gap"].function(twins),
        description="a multiple",
    )
    monkeypatch.setitem(METRICS, "bellman_gap", changed)
    rows = js.Transitions([[1.0]] * 3, [1.0, 2.0, 6.0], [0.0] * 3, [[0.0]] * 3)
    certificate = js.certify(js.LSTD(), rows, test=rows)

    np.testing.assert_allclose(certificate.bellman_gap.removals, [2, 1, 3])
    assert "bellman_gap is a multiple" in certificate.to_dict()["promises"]["gaps"]
    assert js.plot(certificate).axes[-1].get_xlabel() == "Twice the prediction gap"


def test_preparation_runs_once_for_all_seeds(monkeypatch):
    problems = []

    def prepare(context):
        problems.append(context.problem)
        return 2

    entry = Metric("", lambda x, twins: x * twins.weight_distance, "optional", prepare=prepare)
    monkeypatch.setitem(METRICS, "doubled", entry)
    run_seed = js.Stability(10, 5, 10, metrics="doubled").experiment(RULE, PROBLEM)
    for seed in range(2):
        assert jax.eval_shape(run_seed, jax.random.key(seed))["doubled"].shape == (2,)
    assert len(problems) == 1 and problems[0] is PROBLEM


def test_only_the_return_is_maximized_and_a_user_s_variable_is_unbounded():
    assert [name for name, metric in METRICS.items() if metric.maximize] == ["return"]
    assert (get_metric("policy_gap").low, get_metric("policy_gap").high) == (0, 1)
    unknown = get_metric("cost in $")
    assert (unknown.low, unknown.high, unknown.label) == (-np.inf, np.inf, r"cost in \$")
