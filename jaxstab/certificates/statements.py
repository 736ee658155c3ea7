"""From a fit's twins to its certificate. Arrays, `FixedData` and logs all come through here.

When a rule's twin lacks a unit, absent rows stand in its place, and their number is called the
slot. A plain removal has a slot as long as the unit, and so depends on the unit's length. The bound
in expectation needs a twin that does not depend on the unit at all. So it uses a neutral slot,
whose length the other units decide, and a slot that differs from the unit's length is "resized".
See docs/proofs.md.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxstab.certificates.certificate import GAPS, Certificate, Gap
from jaxstab.certificates.confidence import Level
from jaxstab.certificates.measurement import PLAIN, Measured, Twins
from jaxstab.certificates.units import Units
from jaxstab.numerics import text
from jaxstab.numerics.solution import Solution, Status

NUM_LISTED = 10
# The most twins with a resized slot that are fitted for the bound in expectation.
_MAX_RESIZED = 100

ONE_RUN = (
    "The data are one unbroken run, so their rows are not independent. There are no bounds, and "
    "only the removals can be trusted. Several independent episodes would give bounds."
)
CUT_EPISODES = (
    "By their `first`, some rows continue an episode that has another label, so the labeled parts "
    "are not independent. There are no bounds, and only the removals can be trusted. Leave out "
    "episodes= to remove whole episodes."
)
_GIVEN_ORDER = (
    "There are no bounds, since order= names rows by their places, and so does not say how to fit "
    "the data once an episode is replaced by one of another length. For bounds, use "
    "order='uniform', 'shuffled' or 'sequential'."
)
_INTERLEAVED = (
    "There is no bound in expectation, since this fit depends on the order of the rows, and "
    "episodes of unequal length are interleaved. For that bound, sort the rows by episode."
)


class Scope(NamedTuple):
    """Which bounds docs/proofs.md proves for a fit and what they leave out, as the report says.

    Attributes:
        no_bounds: If no bound is proved, a note that says why, and what would give a proof.
        no_expected: Such a note for when only the bound in expectation is not proved.
        leaves_out: The replacements that the bound in expectation does not cover. Each completes
            "It leaves out any replacement that".
    """

    no_bounds: str | None = None
    no_expected: str | None = None
    leaves_out: tuple[str, ...] = ("makes the fit fail",)

    def exclude_replacements(self, replacements: str) -> "Scope":
        """Add one more kind of replacement that the bound in expectation does not cover."""
        return self._replace(leaves_out=(*self.leaves_out, replacements))

    def restrict_to_ordered_fit(
        self, units: Units, lengths: np.ndarray, given_order: bool
    ) -> "Scope":
        """Narrow the scope for a fit that depends on the order of its rows.

        `lengths` is the number of rows in each unit. `given_order` says that the user passed the
        order of updates as an array.
        """
        if given_order and np.ptp(lengths):
            return self._replace(no_bounds=self.no_bounds or _GIVEN_ORDER)
        if units.interleaved and np.ptp(lengths[units.members]):
            return self._replace(no_expected=_INTERLEAVED)
        if units.interleaved or (given_order and lengths.max() > 1):
            return self.exclude_replacements("has another length")
        return self


class TwinPlan(NamedTuple):
    """Which twins to fit.

    Attributes:
        share: Each unit's weight in the mean removal gap; 0 for one that is not removed. If the
            removed units are a random sample, the weighted mean is unbiased for the mean over all.
        spare: The units that are each put in the place of a fitted one.
        replaced: The fitted unit that each spare one replaces, drawn uniformly.
        random: Draws a sample of the twins with a resized slot. Without it all are fitted.
    """

    share: np.ndarray
    spare: np.ndarray
    replaced: np.ndarray
    random: np.random.Generator | None

    @property
    def removed(self) -> np.ndarray:
        """The units that are removed."""
        return np.flatnonzero(self.share)

    @property
    def num_twins(self) -> int:
        """The number of removals and replacements, not counting twins with a resized slot."""
        return len(self.removed) + len(self.spare)


def describe_outcome(solution: Solution) -> str:
    """What the report says of a fit that failed or was projected; empty for any other."""
    if solution.status == Status.OK and not solution.projected:
        return ""
    return solution.message.removeprefix(Status.OK.message).strip()


def build_certificate(
    twins: Twins, plan: TwinPlan, scope: Scope, level: Level, unit: str
) -> Certificate:
    """Fit the planned twins, and state what they prove. `unit` is "row" or "episode"."""
    removed, is_finite = plan.removed, twins.is_finite
    removals = {name: np.full(len(plan.share), np.nan) for name in twins.gaps}
    for name, gaps in twins.measure(removed).items() if is_finite else ():
        removals[name] = np.full(len(plan.share), np.nan)
        removals[name][removed] = gaps

    fields: dict[str, Any]
    if not is_finite or twins.status is Status.DIVERGED:
        notes = [f"The fit failed, so there are no bounds. {twins.remark}"]
        quantile = np.nan if len(plan.spare) else None
        fields = {x: Gap(np.nan, quantile, None, removals[x], np.empty(0)) for x in twins.gaps}
    else:
        bounds, notes = _compute_bounds(twins, plan, scope, level, removals, unit)
        fields = dict(bounds)
        notes = [twins.remark] * bool(twins.remark) + notes
        if "loss_growth" in removals:
            share = plan.share[removed]
            growth = share @ removals["loss_growth"][removed] / (share @ twins.lengths[removed])
            fields["generalization_estimate"] = float(growth)

    sizes, policy_gaps = removals["parameter_gap"], removals.get("policy_gap", np.empty(0))
    if is_finite:
        sizes = np.where(np.isnan(sizes) & (plan.share > 0), np.inf, sizes)
    setup = twins.describe_fit() | {"unit": unit, "removed": len(removed), "spare": len(plan.spare)}
    return Certificate(
        status=twins.status,
        weights=twins.weights,
        influential=_list_top_units(sizes, sizes, removals),
        decisive=_list_top_units(np.where(policy_gaps > 0, policy_gaps, np.nan), sizes, removals),
        warnings=notes,
        setup=setup | level._asdict() | {"leaves_out": list(scope.leaves_out)},
        **fields,
    )


def _compute_bounds(
    twins: Twins, plan: TwinPlan, scope: Scope, level: Level, removals: Measured, unit: str
) -> tuple[dict[str, Gap], list[str]]:
    """Return each gap's bounds by name, and the report's notes on them, such as why one is inf."""
    replacements = {name: np.empty(0) for name in twins.gaps}
    if len(plan.spare):
        replacements = twins.measure(plan.replaced, plan.spare)
    tried = {"removed": removals["parameter_gap"][plan.removed]}
    if not scope.no_bounds:
        tried["replaced"] = replacements["parameter_gap"]
    notes = [x for x in [scope.no_bounds or scope.no_expected] if x]
    means = dict.fromkeys(twins.gaps, np.inf)
    if not notes and not any(np.isnan(x).any() for x in tried.values()):
        means, resized = _average_removal_gaps(twins, plan, removals)
        tried["replaced by absent rows"] = resized
        if len(resized):
            notes.append(
                f"An {unit} of another length shifts the rule's order of updates, so the bounds "
                "include the noise of that order. A removal keeps the order, and its gap does not."
            )

    bounds = {}
    for name in (x for x in GAPS if x in twins.gaps):
        draws = replacements[name]
        quantile = mean = None
        if len(draws):
            quantile = np.inf if scope.no_bounds else level.upper_quantile(draws)
            if name == "parameter_gap" and twins.diameter < np.inf:
                mean = np.inf if scope.no_bounds else level.upper_mean(draws, twins.diameter)
        bounds[name] = Gap(2 * means[name], quantile, mean, removals[name], draws)
    return bounds, notes + [
        f"In {text.counted(count, 'twin')} of {len(gaps):,} with one {unit} {change}, the fit "
        "diverged or had no answer. Such a gap counts as infinite: add a ridge, or use fewer "
        "features or a smaller step."
        for change, gaps in tried.items()
        if (count := int(np.isnan(gaps).sum()))
    ]


def _average_removal_gaps(
    twins: Twins, plan: TwinPlan, removals: Measured
) -> tuple[dict[str, float], np.ndarray]:
    """Return each gap's mean over twins with neutral slots, and the resized twins' parameter gaps.

    A rule's plain removal depends on the unit's length, through the updates that it skips. Where
    that is not the neutral length, a twin with a resized slot takes its place in the mean.
    """
    removed, slots = plan.removed, twins.get_neutral_slots(plan.removed)
    others = np.flatnonzero(slots != PLAIN)
    plain = np.delete(removed, others)
    means = {name: plan.share[plain] @ removals[name][plain] for name in twins.gaps}
    resized = {"parameter_gap": np.empty(0)}
    if len(others):
        sample = others if plan.random is None else plan.random.permutation(others)[:_MAX_RESIZED]
        twins.tick(-len(sample))  # The progress bar's total does not count these twins.
        resized = twins.measure(removed[sample], slots=slots[sample])
        share = plan.share[removed[sample]] * len(others) / len(sample)
        means = {name: mean + share @ resized[name] for name, mean in means.items()}
    means = {name: np.inf if np.isnan(mean) else float(mean) for name, mean in means.items()}
    return means, resized["parameter_gap"]


def _list_top_units(
    ranking: np.ndarray, sizes: np.ndarray, removals: Measured
) -> list[dict[str, Any]]:
    """List the units with the highest `ranking`, but for NaN. `sizes` are the parameter gaps."""
    columns = {"gap": sizes}
    columns |= {name: removals[name] for name in ("value_change", "policy_gap") if name in removals}
    return [
        {"index": int(i)} | {name: float(x[i]) for name, x in columns.items()}
        for i in np.argsort(-ranking, kind="stable")[:NUM_LISTED]
        if not np.isnan(ranking[i])
    ]
