"""The flags of the commands that fit a log."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jaxstab as js
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.cli.algorithms import ALGORITHMS, AlgorithmName
from jaxstab.cli.common import parse_basis
from jaxstab.cli.log_flags import DirectionFlags, LogFlags
from jaxstab.numerics.files import write_atomically
from jaxstab.ope.results import outputs

_SETTINGS = {field.name for kind in ALGORITHMS.values() for field in dataclasses.fields(kind)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitFlags(LogFlags):
    """Base of the commands that fit a log and print a report."""

    log: Path = dataclasses.field(metadata={"positional": True})
    """A CSV, Parquet, JSON lines, npz or HDF5 file, or a directory, of up to 20 million rows."""
    discount: float
    """Gamma, from 0 to 1."""
    json: bool = False
    """Print JSON in place of the report."""
    figure: Path | None = None
    """Save the figure to this file, such as figure.png."""
    algorithm: AlgorithmName = "lstd"
    """What to fit with. residual-gradient needs double samples, which a log does not hold, and
    emphatic-td needs a trace."""
    features: str | None = None
    """one-hot, polynomial:DEGREE, fourier:ORDER or radial:CENTERS:WIDTH. By default one-hot for
    ids, and a polynomial for numeric states."""
    ridge: float | None = None
    """For lstd, brm and td, the l2 penalty; 0 by default."""
    seed: int = 0
    """Seeds the resamples, the held-out split and a rule's draws."""

    # What to try next, and the command for it.
    suggestion: ClassVar[str]

    def fit_options(self) -> dict[str, Any]:
        """These flags as the arguments of `evaluate`."""
        features = None if self.features is None else parse_basis(self.features)
        options = {"discount": self.discount, "features": features, "seed": self.seed}
        return self.reading_options() | options | {"algorithm": self._algorithm()}

    def check_outputs(
        self, files: Mapping[str, Path | None], inputs: Iterable[tuple[str, Any]]
    ) -> None:
        """Raise, before any work, if a flag's file cannot be written or is one of the inputs."""
        outputs.check({"--figure": self._figure_file(), **files}, [("log", self.log), *inputs])

    def _figure_file(self) -> Path | None:
        """Return the figure's path with the suffix that matplotlib would add, so it is checked."""
        if self.figure is None:
            return None
        path = self.figure.expanduser()
        if path.suffix.strip(".") or path.is_dir():
            return path
        return path.with_name(f"{path.name.rstrip('.')}.png")

    def show(self, result: Any, report: object, record: dict[str, Any]) -> None:
        """Print `report`, or with --json `record`, and draw `result` if --figure is given."""
        print(
            json.dumps(record, indent=2, allow_nan=False)
            if self.json
            else f"{report}\n\nNext, {self.suggestion}"
        )
        if (path := self._figure_file()) is not None:
            write_atomically(path, js.plot(result).savefig, keep_suffix=True)

    def _algorithm(self) -> Algorithm:
        kind = ALGORITHMS[self.algorithm]
        given = {name: x for name, x in vars(self).items() if name in _SETTINGS and x is not None}
        for name in given.keys() - {field.name for field in dataclasses.fields(kind)}:
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} does not apply to --algorithm {self.algorithm}.")
        return kind(**given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleFlags(FitFlags):
    """Base of the commands that can also fit with a rule."""

    step_size: float | None = None
    """For a rule, the step size; 0.05 by default."""
    target_period: int | None = None
    """For sarsa and td, K, the number of updates in an epoch; 1 by default."""
    num_updates: int | None = None
    """For a rule, the number of updates in all; 5000 by default."""
    radius: float | None = None
    """For sarsa, the radius of the ball that holds the weights; 100 by default."""
    target_rate: float | None = None
    """For td, the Polyak averaging rate of the target; 1, a hard target, by default."""
    batch_size: int | None = None
    """For td, the number of transitions in each update; 1 by default."""
    beta: float | None = None
    """For tdrc, the penalty on the correction; 1 by default, and 0 gives TDC."""
    eta: float | None = None
    """For tdrc and gtd2, the correction's step size as a multiple of --step-size; 1 by default."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueFlags(FitFlags):
    """Base of the commands that estimate a value with an interval."""

    horizon: int | None = None
    """Count rewards over only this many steps."""
    start: str | None = None
    """The start states: uniform, or a CSV file with the columns state and probability; by default
    the episodes' first states."""
    num_resamples: int = 200
    """How many bootstrap resamples."""

    def fit_options(self) -> dict[str, Any]:
        names = "horizon", "start", "num_resamples"
        return super().fit_options() | {name: getattr(self, name) for name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionFlags(DirectionFlags, ValueFlags):
    """Base of the commands that say which policy is better."""

    quiet: bool = False
    """Show no progress bar."""

    def fit_options(self) -> dict[str, Any]:
        return super().fit_options() | {
            "minimize": self.get_minimize(),
            "progress": False if self.quiet else None,
        }
