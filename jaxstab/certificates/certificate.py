"""The result of `certify`, and its report."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxstab.bounds.result import Bound
from jaxstab.certificates import rewards
from jaxstab.certificates.certification_inputs import CertificationInputs
from jaxstab.metrics.registry import METRICS
from jaxstab.numerics import text
from jaxstab.numerics.solution import Status

# The metrics for which a `Certificate` has a field.
GAPS = "parameter_gap", "value_gap", "prediction_gap", "bellman_gap", "policy_gap"
_MAX_SHOWN = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Gap:
    """Bounds on one gap between the fit and a twin in which a row, or an episode, is replaced.

    A bound is infinite where none is proved or too many twins have no answer, and the
    certificate's `warnings` say which. It is NaN if the fit itself failed.

    Attributes:
        expected: The bound in expectation. Averaged over the datasets on which the fit succeeds, it
            is at least the mean gap, leaving out replacements that make the fit fail. It carries no
            confidence level.
        quantile: With the stated confidence, the stated share of fresh rows, each put in a random
            place, cause at most this gap. None without spare rows.
        mean: With the stated confidence, the mean gap that a fresh row causes is at most this. None
            without spare rows, or where no projection limits the gap.
        removals: The gap without each row; NaN where that fit has no answer or was not made.
        replacements: The gap that each spare row caused.
    """

    expected: float
    quantile: float | None
    mean: float | None
    removals: np.ndarray = dataclasses.field(repr=False)
    replacements: np.ndarray = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate:
    """How much one fit depends on single rows or episodes. Print it to see what each number means.

    Attributes:
        status: How the fit ended.
        weights: The fitted weights w.
        parameter_gap: Bounds on |w - w'|, where w' is a twin's weights.
        value_gap: Bounds on the difference in the policy's value; None unless the data are a log.
        prediction_gap: Bounds on the test rows' mean of |v(w) - v(w')|; None without test rows.
        bellman_gap: Bounds on the test rows' mean of |delta^2(w) - delta^2(w')|, where delta is
            the TD error; None without test rows.
        worst_over_pool: Whichever two pool rows are put in one place of the data, the two fits'
            squared TD errors at any pool row differ by at most this. That holds with the stated
            confidence, for the stated share of orders and places. None without a pool.
        generalization_estimate: The mean growth of a row's squared TD error when it is left out.
            It estimates the expected generalization gap, and bounds nothing.
        influential: The rows or episodes with the largest removal gaps, each as a dict. Those
            without which the fit has no answer come first, with an infinite gap.
        warnings: The `doubts`, followed by notes on what failed or was left out.
        doubts: For a log, reasons to think that this is not the fit that was meant.
        setup: What was certified, how, and at which `quantile` and `confidence`.
        policy_gap: Bounds on the test rows' mean total variation between the two fits' policies.
            None without test rows, or unless the rule aims at the optimal values or has an actor.
        decisive: The rows or episodes whose removal changes the policy most, each as a dict.
    """

    status: Status
    weights: Any
    parameter_gap: Gap
    value_gap: Gap | None = None
    prediction_gap: Gap | None = None
    bellman_gap: Gap | None = None
    worst_over_pool: float | None = None
    generalization_estimate: float | None = None
    influential: list[dict[str, Any]]
    warnings: list[str]
    doubts: list[str] = dataclasses.field(default_factory=list)
    setup: dict[str, Any]
    policy_gap: Gap | None = None
    decisive: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    _inputs: CertificationInputs | None = None
    # If some of the user's rows were held out: the fitted rows' indices, and the total row count.
    _fitted: tuple[np.ndarray, int] | None = None

    @property
    def removal_gaps(self) -> np.ndarray:
        """How far the weights move without each row, or each episode by first appearance."""
        return self.parameter_gap.removals

    def reward_sensitivity(self, readout: ArrayLike) -> np.ndarray:
        """The derivative of the dot product readout . w with respect to each reward.

        With a state's features as `readout`, that product is the state's value.
        """
        slopes = rewards.compute_sensitivity(self._require_inputs(), readout)
        if self._fitted is None:
            return slopes
        rows, size = self._fitted
        every = np.zeros(size)
        every[rows] = slopes
        return every

    def reward_bound(self, readout: ArrayLike, *, num_rewards: int = 1, size: float = 1.0) -> Bound:
        """The most that readout . w can move if `num_rewards` rewards each change by up to `size`.

        Some such change attains the bound. If the fit is not known to be linear in such changes,
        the bound is infinite and its `notes` say why.
        """
        return rewards.bound_change(self._require_inputs(), readout, num_rewards, size)

    def to_dict(self) -> dict[str, Any]:
        """Every field but the arrays, ready for `json.dumps`. NaN and infinity become None."""
        fields = {name: x for name, x in vars(self).items() if name != "weights" and name[0] != "_"}
        for name, gap in self._get_gaps().items():
            fields[name] = {"expected": gap.expected, "quantile": gap.quantile, "mean": gap.mean}
        return text.for_json(
            fields | {"status": self.status.name, "promises": self._get_promises()}
        )

    def __repr__(self) -> str:
        setup, unit = self.setup, self.setup["unit"]
        size = text.counted(setup["rows"], "row")
        size += f" in {text.counted(setup['units'], unit)}" if unit != "row" else ""
        where = f" of {setup['log']}" if "log" in setup else ""
        lines = [text.wrapped(f"Stability of {setup['algorithm']} on {size}{where}")]
        if self.doubts:
            lines += ["", "Doubts about the fit itself", *text.bullets(self.doubts)]
        if self.influential:
            tried = setup["removed"]
            among = f" of the {tried:,} tried" if tried < setup["units"] else ""
            lines += ["", f"The {unit}s that matter most{among} (exact: the same fit without each)"]
            lines += text.table([_format_cells(x) for x in self.influential[:_MAX_SHOWN]])
        if self.decisive:
            lines += ["", f"The {unit}s that change the decisions most"]
            lines += text.table([_format_cells(x) for x in self.decisive[:_MAX_SHOWN]])
        if self._has_bound("expected", "quantile"):
            lines += ["", f"Bounds on the gap if one {unit} were replaced by a fresh one"]
            lines += [
                *text.table(self._tabulate_bounds()),
                "",
                *text.bullets(self._get_promises().values()),
            ]
        if notes := [x for x in self.warnings if x not in self.doubts]:
            lines += ["", "Notes", *text.bullets(notes)]
        return "\n".join(lines)

    def _require_inputs(self) -> CertificationInputs:
        if self._inputs is None:
            raise ValueError("For the rewards of a log, pass its rows to certify, as FixedData.")
        return self._inputs

    def _get_gaps(self) -> dict[str, Gap]:
        return {name: gap for name in GAPS if (gap := getattr(self, name)) is not None}

    def _has_bound(self, *bounds: str) -> bool:
        """Whether some gap has a finite bound of one of these kinds."""
        values = (getattr(gap, name) for gap in self._get_gaps().values() for name in bounds)
        return any(x is not None and np.isfinite(x) for x in values)

    def _tabulate_bounds(self) -> list[dict[str, Any]]:
        titles = {
            "in expectation": "expected",
            f"{100 * self.setup['quantile']:g}% quantile": "quantile",
            "mean": "mean",
        }
        titles = {
            title: x for title, x in titles.items() if getattr(self.parameter_gap, x) is not None
        }
        return [
            {"": name}
            | {title: _format_cell(getattr(gap, x), "none") for title, x in titles.items()}
            for name, gap in self._get_gaps().items()
        ]

    def _get_promises(self) -> dict[str, str]:
        setup, unit = self.setup, self.setup["unit"]
        share, level = (f"{100 * setup[name]:g}%" for name in ("quantile", "confidence"))
        meanings = "; ".join(f"{name} is {METRICS[name].description}" for name in self._get_gaps())
        promises = {"gaps": f"A gap compares two fits: {meanings}."}
        promises["expected"] = "In expectation: there is no bound, and the notes say why."
        if self._has_bound("expected"):
            promises["expected"] = (
                "In expectation: averaged over seeds, and over the datasets on which the fit "
                "succeeds, this is at least the mean gap. It leaves out any replacement that "
                f"{', or that '.join(setup['leaves_out'])}. It carries no confidence level, and on "
                f"one dataset it can fall short. It assumes that the {unit}s are independent draws "
                "from one source."
            )
        if self.parameter_gap.quantile is not None:
            promises["quantile"] = "Quantile: there is no bound, and the notes say why."
        if self._has_bound("quantile"):
            promises["quantile"] = (
                f"Quantile: with {level} confidence, {share} of fresh {unit}s, each put in the "
                f"place of a random {unit}, cause at most this gap. In one chosen place they may "
                f"cause more. It assumes that the {setup['spare']:,} spare {unit}s are independent "
                "draws, like the fresh one, that the fit never saw."
            )
        if "second_fit" in setup:
            subject = "quantiles and the gaps" if setup["spare"] else "gaps"
            promises["second_fit"] = (
                f"The {subject} on test rows are for a second fit, to {setup['second_fit']:,} of "
                f"the {unit}s, since the others are held out. They do not bound the whole log's."
            )
        if self._has_bound("mean"):
            promises["mean"] = (
                f"Mean: with {level} confidence the mean gap is at most this, on that same "
                "assumption. It needs thousands of spare rows to come near."
            )
        if self.worst_over_pool is not None:
            promises["worst_over_pool"] = (
                f"Worst over the pool: with {level} confidence, for {share} of orders and places, "
                "swapping one pool row for another there changes no pool row's squared TD error "
                f"by more than {self.worst_over_pool:.4g}. It says nothing of other rows."
            )
        if self.generalization_estimate is not None and np.isfinite(self.generalization_estimate):
            promises["generalization_estimate"] = (
                f"An estimate, not a bound: on fresh rows the squared TD error is higher than in "
                f"training by {self.generalization_estimate:.4g}, on average over datasets."
            )
        return promises


def _format_cells(entry: dict[str, Any]) -> dict[str, Any]:
    """The report's table cells for one listed row or episode. Cells quoted from a log come last."""
    cells = {name.replace("_", " "): _format_cell(x, "no answer") for name, x in entry.items()}
    cells.pop("row", None)
    if cells.keys() & {"episode", "where"}:
        cells.pop("index", None)
    return cells | {f" {name}": x for name, x in entry.get("row", {}).items() if name != "episode"}


def _format_cell(cell: Any, not_finite: str) -> Any:
    if not isinstance(cell, float):
        return cell
    return f"{cell:.4g}" if np.isfinite(cell) else not_finite
