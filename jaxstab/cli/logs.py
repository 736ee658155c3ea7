"""The commands that fit a log: `evaluate`, `compare`, `improve` and `certify`."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

import jaxstab as js
from jaxstab.cli.fit_flags import DecisionFlags, RuleFlags, ValueFlags
from jaxstab.cli.log_flags import PolicyFlags


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(ValueFlags, RuleFlags, PolicyFlags):
    """Estimate a policy's value from a log, and say how far to trust it.

    Example: jaxstab evaluate log.csv --discount 0.99 --policy policy.csv
    """

    values: Path | None = None
    """Save the fitted Q and V of each state to this CSV file."""
    transitions: Path | None = None
    """Save the transitions, as they were read, to this CSV file."""

    suggestion: ClassVar[str] = (
        "compare two policies: jaxstab compare LOG --discount G --policy logged POLICY.csv"
    )

    def run(self) -> None:
        """Print the evaluation. The exit code is 1 if the fit has no answer."""
        from jaxstab.log_io import side_files

        policy = self.chosen_policy()
        self.check_outputs(
            {"--values": self.values, "--transitions": self.transitions},
            [("policy", self.policy), ("start", self.start)],
        )
        result = js.evaluate(self.log, policy=policy, **self.fit_options())
        self.show(result, result, result.to_dict())
        if self.values is not None:
            side_files.write(result.values(), self.values)
        if self.transitions is not None:
            side_files.write(result.transitions().reset_index(), self.transitions)
        if result.status is not js.Status.OK:
            raise SystemExit(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare(DecisionFlags, RuleFlags):
    """Say from a log whether each policy is better than the first.

    Example: jaxstab compare log.csv --discount 0.99 --policy logged new.csv
    """

    policy: tuple[str, ...]
    """Two or more policies. Each is uniform, logged, a CSV file with the columns state, action and
    probability, or a column of the log that holds each row's action or list of probabilities."""

    suggestion: ClassVar[str] = (
        "learn a policy from the log: jaxstab improve LOG --discount G --out POLICY.csv"
    )

    def run(self) -> None:
        """Print the comparison. The exit code is 1 if a fit has no answer."""
        from jaxstab.ope.results import comparison

        if len(self.policy) < 2 or len(set(self.policy)) < len(self.policy):
            raise ValueError(
                "--policy needs two or more policies, each named once. The first is the baseline."
            )
        self.check_outputs({}, [("start", self.start), *(("policy", x) for x in self.policy)])
        policies = {name: name for name in self.policy}
        table = js.compare_policies(self.log, policies, **self.fit_options())
        self.show(table, comparison.report(table), comparison.as_dict(table))
        if table["value"].isna().any():
            raise SystemExit(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Improve(DecisionFlags):
    """Learn a policy from part of a log, and test it on the rest.

    Example: jaxstab improve log.csv --discount 0.99 --out policy.csv
    """

    out: Path | None = None
    """Save the policy to this CSV file, which --policy of the other commands reads."""
    algorithm: Literal["lstd", "brm"] = "lstd"
    """What the learner fits with."""
    held_out: float = 0.5
    """The share of the episodes that the learner never sees."""
    min_rows: int = 10
    """An action with fewer rows than this in a state keeps its logged probability there."""

    suggestion: ClassVar[str] = (
        "value the saved policy on a new log: jaxstab evaluate NEW --discount G --policy POLICY.csv"
    )

    def run(self) -> None:
        """Save the policy and print the report. The exit code is 1 if a fit has no answer."""
        self.check_outputs({"--out": self.out}, [("start", self.start)])
        result = js.improve(
            self.log, held_out=self.held_out, min_rows=self.min_rows, **self.fit_options()
        )
        ending = "To keep the policy, run this again with --out policy.csv."
        if self.out is not None:
            result.save(self.out)
            ending = f"Wrote {self.out}"
        self.show(result, f"{result}\n\n{ending}", result.to_dict())
        if not result.setup["iterations"] or result.evaluation.status is not js.Status.OK:
            raise SystemExit(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certify(RuleFlags, PolicyFlags):
    """Find the episodes that a fit depends on most, and bound a fresh one's effect.

    Example: jaxstab certify log.csv --discount 0.99 --policy logged --figure certificate.png
    """

    quantile: float | None = None
    """The share of fresh episodes that the quantile bounds cover; by default 0.95, if the log has
    the 148 episodes that this needs."""
    confidence: float = 0.95
    """The probability with which each quantile bound is right."""
    num_removals: int | None = None
    """The most leave-one-episode-out refits to make; by default fewer for a larger log."""
    quiet: bool = False
    """Show no progress bar."""

    suggestion: ClassVar[str] = (
        "get the value and its interval: jaxstab evaluate LOG --discount G --policy P"
    )

    def run(self) -> None:
        """Print the certificate. The exit code is 1 if the fit has no answer."""
        from jaxstab.log_io.listing import episode_lines

        policy = self.chosen_policy()
        self.check_outputs({}, [("policy", self.policy)])
        result = js.certify_log(
            self.log,
            policy=policy,
            quantile=self.quantile,
            confidence=self.confidence,
            num_removals=self.num_removals,
            progress=False if self.quiet else None,
            **self.fit_options(),
        )
        report = "\n".join([str(result), "", *episode_lines(result.setup)])
        self.show(result, report, result.to_dict())
        if result.status is not js.Status.OK:
            raise SystemExit(1)
