"""The result of `evaluate`, and its report."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.log_io.listing import episode_lines
from jaxstab.numerics import text
from jaxstab.numerics.solution import Status, is_complete

_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One method's value, its 95% interval, and its effective sample size in episodes."""

    value: float
    interval: tuple[float, float]
    effective_sample_size: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A policy's estimated value, and how far to trust it. Print it for a report.

    Attributes:
        value: The estimate; NaN unless the status is OK.
        interval: A 95% interval (low, high) that contains the value. It covers sampling error only.
        status: How the fit ended.
        warnings: The doubts, and then routine notes on what was assumed or left out.
        influential: The transitions that move the value most, largest effect first. Each is a dict
            of `transition` (counted from 0), `change` (the value without it less the value with
            it), `where` it is in the log, and the `row` as it stands there.
        influence: That change for every transition; NaN where it is not known.
        resamples: The value on each bootstrap resample.
        diagnostics: Bellman errors, conditioning, coverage and, for a rule, its stability and
            the `backend` that ran it.
        setup: What was read, and how it was evaluated.
        doubts: Reasons not to rely on the value and its interval.
        observed: The episodes' count, lengths and mean discounted return, as they were logged.
        estimates: "fitted", which is the value above, and with propensities "importance" and
            "doubly_robust".
        seed, version: What it takes to repeat the evaluation.
        values: Call it for a DataFrame of the fitted Q and V of each state.
        transitions: Call it for a DataFrame of the transitions as they were read.
    """

    value: float
    interval: tuple[float, float]
    status: Status
    warnings: list[str]
    influential: list[dict[str, Any]]
    influence: np.ndarray
    resamples: np.ndarray
    diagnostics: dict[str, Any]
    setup: dict[str, Any]
    doubts: list[str] = dataclasses.field(default_factory=list)
    observed: dict[str, Any] = dataclasses.field(default_factory=dict)
    estimates: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    version: str | None = None
    values: Callable[[], pd.DataFrame] = dataclasses.field(default_factory=lambda: pd.DataFrame)
    transitions: Callable[[], pd.DataFrame] = dataclasses.field(
        default_factory=lambda: pd.DataFrame
    )

    @property
    def reliable(self) -> bool:
        """Whether there is a value, and no check put it in doubt."""
        return self.status is Status.OK and not self.doubts

    def to_dict(self) -> dict[str, Any]:
        """All but the arrays and tables, ready for `json.dumps`. NaN and infinity become None."""
        omitted = "influence", "resamples", "values", "transitions"
        fields = {name: x for name, x in vars(self).items() if name not in omitted}
        verdict = {"reliable": self.reliable, "doubts": self.doubts}
        estimates = {name: vars(estimate) for name, estimate in self.estimates.items()}
        return text.for_json(
            verdict | fields | {"status": self.status.name, "estimates": estimates}
        )

    def __repr__(self) -> str:
        lines = ["Reliable: no check put the value in doubt." if self.reliable else "Not reliable:"]
        lines += [*text.bullets(self.doubts), ""]
        lines += [text.wrapped(fact, f"{name:<15}") for name, fact in self._facts()]
        lines += ["", *episode_lines(self.setup)]
        if self.influential:
            lines += ["", "Most influential transitions (the value without each, less with it)"]
            lines += influence_table(self.influential)
        if notes := [x for x in self.warnings if x not in self.doubts]:
            lines += ["", "Notes", *text.bullets(notes)]
        return "\n".join(lines)

    def _facts(self) -> list[tuple[str, str]]:
        setup, found = self.setup, self.diagnostics
        facts = [("Value", f"none ({self.status.name})")]
        if is_complete(self.status):
            bounds = _bounds(self.interval)
            facts = [
                ("Value", f"{self.value:.6g}, the mean over {setup['averaged_over']}"),
                ("95% interval", f"{bounds}, for sampling error only ({setup['bootstrap']})"),
            ]
        for name, other in list(self.estimates.items())[1:]:
            found_value = (
                "none"
                if math.isnan(other.value)
                else f"{other.value:.6g} ({_bounds(other.interval)})"
            )
            size = f"effective sample size {other.effective_sample_size:,.0f}"
            facts.append((name.replace("_", " ").capitalize(), f"{found_value}, {size}"))
        if self.observed:
            facts.append(("Observed", _observed(self.observed)))
        policy = f"{setup['policy']}, at discount {setup['discount']:g}"
        if setup["horizon"]:
            policy += f", for {text.counted(setup['horizon'], 'step')}"
        for column, action in setup["pairing"].items():
            policy += f"; {column} is action {action!r}"
        size = text.counted(setup["transitions"], "transition")
        if setup["episodes"] is not None:
            size += f" in {text.counted(setup['episodes'], 'episode')}"
        columns = "; ".join(f"{role}: {_listed(names)}" for role, names in setup["columns"].items())
        if setup["unused_columns"]:
            columns += f"; not used: {_listed(setup['unused_columns'])}"
        facts += [
            ("Policy", policy),
            ("Log", f"{setup['log']}: {size}"),
            ("Columns", columns),
            ("Fit", f"{setup['algorithm']}; {setup['features']}"),
            ("Conditioning", f"condition number {found['condition_number']:.3g}"),
        ]
        if "training_error" in found:
            errors = "not known, since four fifths of the log could not be fitted"
            if not math.isnan(found["training_error"]):
                errors = (
                    f"{found['training_error']:.4g} in training, {found['held_out_error']:.4g} "
                    f"held out (mean squares, split by {setup['unit']})"
                )
            if found["held_out_unseen"] > 0:
                errors += f"; {found['held_out_unseen']:.1%} of held-out rows have an unseen pair"
            facts.append(("Bellman error", errors))
        if "renormalized_share" in found:
            shares = (
                f"{found['renormalized_share']:.2%} of the policy's weight is on unlogged actions; "
                f"{found['dead_end_share']:.2%} reaches states that are never left"
            )
            facts.append(("Coverage", shares))
        if "unsupported_share" in found:
            share = f"{found['unsupported_share']:.0%} of the policy's weight"
            facts.append(("Coverage", f"{share} is on actions that are not logged nearby"))
        if "effective_episodes" in found:
            count = f"{found['effective_episodes']:,.0f}"
            episodes = "1 episode" if count == "1" else f"{count} episodes"
            facts.append(("Support", f"as much as {episodes} of the policy itself"))
        if found.get("spectral_radius") is not None:
            radius = f"spectral radius {found['spectral_radius']:.9g}"
            if stable := found["stable_settings"]:
                radius += "; stable at K = {target_period}, step size {step_size:g}".format(
                    **stable
                )
            facts.append(("Stability", radius))
        if "influence" in setup:
            facts.append(("Influence", setup["influence"]))
        return facts


def influence_table(influential: list[dict[str, Any]]) -> list[str]:
    """Format the first few influential rows as a table, with their cells from the log."""
    return text.table(
        [
            {"transition": x["transition"], "change": f"{x['change']:+.3g}", "at": x["where"]}
            | {f" {name}": cell for name, cell in x["row"].items()}
            for x in influential[:_SHOWN]
        ]
    )


def _bounds(interval: tuple[float, float]) -> str:
    return "none" if math.isnan(interval[0]) else f"{interval[0]:.6g} to {interval[1]:.6g}"


def _observed(seen: dict[str, Any]) -> str:
    if seen["episodes"] is None:
        return f"no episodes; the mean reward is {seen['mean_reward']:.6g}"
    error = "" if seen["episodes"] == 1 else f" (standard error {seen['standard_error']:.2g})"
    cut = f", {seen['cut']:,} of them cut short" if seen["cut"] else ""
    episodes = text.counted(seen["episodes"], "episode")
    length = text.counted(seen["longest"], "step")
    if seen["shortest"] < seen["longest"]:
        length = f"{seen['shortest']:,} to {length} (mean {seen['mean_length']:.1f})"
    if math.isnan(seen["return"]):
        return f"{episodes} of {length}{cut}"
    return f"a mean discounted return of {seen['return']:.6g}{error} in {episodes} of {length}{cut}"


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [names[0], "...", names[-1]])
