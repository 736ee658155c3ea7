"""Every built-in metric, by name. Studies, certificates, summaries and plots all read `METRICS`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from jaxstab.metrics import errors, gaps
from jaxstab.metrics.fits import MetricContext, TwinFits

# `Stability` always records a "default" metric, and records the others on request. Plots lead with
# the "policy" metrics. A run fails if a default metric is not finite, or a policy metric is NaN.
type Group = Literal["default", "policy", "optional"]


@dataclasses.dataclass(frozen=True)
class Metric:
    """How one result variable is computed, shown and ranked.

    Attributes:
        label: The label of its axis in a plot, in matplotlib's math text.
        function: Maps `TwinFits` to a value for each record, or to None if it does not apply.
        group: When `Stability` records it; None for a variable of another study or a certificate.
        description: For reports. It completes the sentence "<name> is ...".
        low, high: The range of its values.
        maximize: Whether more is better.
        prepare: Does the work that all seeds share. Its result is the first argument of `function`.
        needs_critic: Whether it reads values, so that a model without them lacks it.
    """

    label: str
    function: Callable[..., Any] | None = None
    group: Group | None = None
    description: str = ""
    low: float = 0
    high: float = math.inf
    maximize: bool = False
    prepare: Callable[[MetricContext], Any] | None = None
    needs_critic: bool = False

    def bind(self, context: MetricContext) -> Callable[[TwinFits], Any]:
        """Run `prepare`, and return the function that measures one seed's twins."""
        assert self.function is not None
        if self.needs_critic and not context.model.has_critic:
            return lambda twins: None
        if self.prepare is None:
            return self.function
        return functools.partial(self.function, self.prepare(context))


def _make_exact_error(name: str) -> Metric:
    prepare = functools.partial(errors.build_error_function, name)
    return Metric(name.upper(), errors.measure_error, "optional", prepare=prepare)


METRICS: dict[str, Metric] = {
    "parameter_gap": Metric(
        r"Parameter gap $\|w - w'\|$",
        lambda twins: twins.weight_distance,
        "default",
        "the distance between the two fits' weights",
    ),
    "prediction_gap": Metric(
        r"Prediction gap $E\,|v - v'|$",
        gaps.measure_prediction_gap,
        "default",
        "the mean difference in their values on the test rows",
        needs_critic=True,
    ),
    "bellman_gap": Metric(
        r"Bellman error gap $E\,|\delta^2 - \delta'^2|$",
        gaps.measure_bellman_gap,
        "default",
        "the mean difference in their squared TD errors on the test rows",
        needs_critic=True,
    ),
    "generalization_gap": Metric(
        "Generalization gap",
        gaps.measure_generalization_gap,
        "default",
        low=-math.inf,
        needs_critic=True,
    ),
    "true_error": Metric(
        "True error $TE(w)$", gaps.measure_true_error, "default", needs_critic=True
    ),
    "true_error_gap": Metric(
        r"True error gap $|TE(w) - TE(w')|$",
        gaps.measure_true_error_gap,
        "default",
        needs_critic=True,
    ),
    "msve": _make_exact_error("msve"),
    "msbe": _make_exact_error("msbe"),
    "mspbe": _make_exact_error("mspbe"),
    "return": Metric(
        "Return",
        lambda twins: twins.returns[0],
        "policy",
        "the mean sum of rewards of the first twin's policy",
        low=-math.inf,
        maximize=True,
    ),
    "policy_gap": Metric(
        "Policy gap",
        lambda twins: twins.policy_distance,
        "policy",
        "the chance that the twins' policies choose differently on the test rows, or for "
        "continuous actions their mean distance, as a share of the range",
        high=1,
    ),
    "return_gap": Metric(
        "Return gap",
        gaps.measure_return_gap,
        "policy",
        "the absolute difference between their returns",
    ),
    "value_gap": Metric(
        "Gap in the policy's value",
        lambda twins: abs(twins.value_change),
        description="the difference in the policy's value",
    ),
    "worst_bellman_gap": Metric("Worst Bellman gap found"),
    "target_risk": Metric("Target risk"),
    "residual": Metric("True residual $B$"),
    "empirical_residual": Metric("Empirical residual $B_n$", low=-math.inf),
    "residual_gap": Metric("$|B - B_n|$"),
    "excess_residual": Metric(r"$B - \inf B$"),
    "value_error": Metric(r"Value error $\|f - V^\pi\|_\mu$"),
    "suboptimality": Metric(r"Suboptimality $\|V^* - V^\pi\|_\rho$"),
}


def get_metric(name: str) -> Metric:
    """Return a variable's entry. A user's variable is unbounded, and is labeled with its name."""
    return METRICS.get(name) or Metric(name.replace("$", r"\$"), low=-math.inf)


def get_metric_names(*groups: Group) -> list[str]:
    """Return the names of the metrics in these groups, in the registry's order."""
    return [name for name, metric in METRICS.items() if metric.group in groups]
