"""The result of `improve`, and its report."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.log_io import side_files
from jaxstab.log_io.listing import episode_lines
from jaxstab.numerics import text
from jaxstab.numerics.solution import Status
from jaxstab.ope.policies.regions import Regions
from jaxstab.ope.results import comparison, outputs
from jaxstab.ope.results.evaluation import Evaluation

_HEADLINES = {
    "better": "Better: on held-out {unit}s the learned policy {better} than the logged one.",
    "worse": "Worse: on held-out {unit}s the learned policy {worse} than the logged one.",
    "cannot tell": "Cannot tell: the held-out {unit}s do not show which policy {better}.",
}
# Keyed by `minimize`.
_WORDS = {
    False: {"better": "is worth more", "worse": "is worth less"},
    True: {"better": "costs less", "worse": "costs more"},
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Improvement:
    """A learned policy, and how it does on episodes that it never saw. Print it for a report.

    Attributes:
        policy: The learned policy, in a form that `evaluate` takes. For ids, a DataFrame of state,
            action and probability. For numeric states, a function from a state to the probability
            of each of its `actions`, with its regions in `table`.
        evaluation: The policy's `Evaluation` on the held-out episodes.
        comparison: The logged and the learned policy on those episodes, as from `compare_policies`.
        kept_share: The share of the log's states in which the policy is still the logged one.
        status: How the learner's last fit ended.
        warnings: What went wrong in the learning.
        held_out: For each transition, whether it was kept from the learner.
        setup: How the policy was learned.
    """

    policy: pd.DataFrame | Regions
    evaluation: Evaluation
    comparison: pd.DataFrame
    kept_share: float
    status: Status
    warnings: list[str]
    held_out: np.ndarray
    setup: dict[str, Any]
    # The files that were read, by their argument's name.
    _inputs: tuple[tuple[str, Path], ...] = ()

    @property
    def difference(self) -> float:
        """The learned policy's value less the logged one's."""
        return float(self.comparison.loc["learned", "difference"])

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of that difference."""
        row = self.comparison.loc["learned"]
        return float(row["low"]), float(row["high"])

    @property
    def doubts(self) -> list[str]:
        """Reasons not to rely on the difference."""
        return list(self.comparison.attrs["policies"]["learned"]["doubts"])

    @property
    def verdict(self) -> str:
        """One of "better", "worse" and "cannot tell"."""
        return str(self.comparison.loc["learned", "verdict"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as a CSV file in UTF-8, which `evaluate` reads back."""
        outputs.check({"path": Path(path)}, self._inputs)
        table = self.policy.table if isinstance(self.policy, Regions) else self.policy
        side_files.write(table, path)

    def to_dict(self) -> dict[str, Any]:
        """All but the policy and `held_out`, ready for `json.dumps`."""
        names = "verdict", "difference", "interval", "doubts", "kept_share", "warnings", "setup"
        fields = {name: getattr(self, name) for name in names}
        fields |= {"reliable": not self.doubts, "status": self.status.name}
        logged = self.comparison.attrs["policies"]["logged"]["evaluation"]
        return text.for_json(fields | {"evaluation": self.evaluation.to_dict(), "logged": logged})

    def __repr__(self) -> str:
        setup, unit = self.setup, self.setup["unit"]
        where = (
            "states"
            if setup["regions"] is None
            else f"states (grouped in {text.counted(setup['regions'], 'region')})"
        )
        # Rounding must not say that all was kept.
        kept, of_rows = (
            min(x, 0.99) if x < 1 else x for x in (self.kept_share, setup["kept_share_of_rows"])
        )
        part = "last" if setup["split"] == "in time" else "other"
        horizon, starts = (self.evaluation.setup[x] for x in ("horizon", "averaged_over"))
        asked = f", for {text.counted(horizon, 'step')}" if horizon else ""
        asked += f", from {starts}"
        facts = {
            "Learned": (
                f"from {text.counted(setup['learned_from'], unit)} of "
                f"{self.evaluation.setup['log']}, by {text.counted(setup['iterations'], 'round')} "
                f"of policy iteration with {setup['algorithm']}"
            ),
            "Kept": (
                f"to the logged policy in {kept:.0%} of the {where}, which hold "
                f"{of_rows:.0%} of the rows. There no action is clearly beaten "
                f"by another, among those with at least {text.counted(setup['min_rows'], 'row')}."
            ),
            "Valued": (
                f"on the {part} {text.counted(setup['held_out'], unit)}{asked}. Quote these "
                "values: evaluating the policy on the whole log would flatter it."
            ),
        }
        lines = [
            self._headline().format(unit=unit, **_WORDS[setup["minimize"]]),
            "",
            *comparison.summary(self.comparison),
            "",
        ]
        lines += [*comparison.doubts(self.comparison)]
        lines += [text.wrapped(fact, f"{name:<9}") for name, fact in facts.items()]
        lines += ["", *episode_lines(self.evaluation.setup, "first held-out")]
        notes = [
            *self.warnings,
            *(x for x in self.evaluation.warnings if x not in self.evaluation.doubts),
        ]
        return "\n".join(lines + (["", "Notes", *text.bullets(notes)] if notes else []))

    def _headline(self) -> str:
        low, high = self.interval
        if self.verdict == "cannot tell" and self.doubts and (high < 0 or low > 0):
            looks = "worse" if (high < 0) != self.setup["minimize"] else "better"
            return f"Cannot tell: the learned policy looks {looks}, but a check puts that in doubt."
        if self.verdict == "cannot tell" and self.kept_share == 1:
            return "Cannot tell: the log shows no action to be clearly better, so none was changed."
        return _HEADLINES[self.verdict]
