"""The commands for the BRM paper's experiments: `residual` and `policy-iteration`."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jaxstab as js
from jaxstab.cli.common import AlgorithmName, Flags, ProblemName, StudyCommand

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True)
class Residual(StudyCommand):
    """Measure how the Bellman residual of a fit falls with the number of samples.

    Example: jaxstab residual --algorithm brm lstd --num-samples 1000 10000
    """

    problem: ProblemName = "chain-walk"
    """Where the data come from."""
    algorithm: tuple[AlgorithmName, ...] = ("brm",)
    """What to fit with. Several are run side by side, on the same draws."""

    study: ClassVar[type] = js.BellmanResidual
    suggestion: ClassVar[str] = (
        "set these beside their bounds: jaxstab bounds --setting brm-informative"
    )
    grid: ClassVar[Flags] = {"num_samples": (100, 1000, 10_000, 100_000)}

    def report(self, runs: "xr.Dataset") -> None:
        import pandas as pd

        from jaxstab.cli.printing import print_means, print_paragraph, print_table
        from jaxstab.report.findings import RATES

        print_paragraph(
            "Each seed fits one dataset. The residual is the fit's true mean squared Bellman "
            "error, and empirical_residual is its estimate from that dataset. residual_gap is how "
            "far the two differ, excess_residual is the residual less the least that the features "
            "allow, and value_error is the distance from the true values."
        )
        print_means("Residuals", runs, ("residual", "empirical_residual"))
        print_means("Errors", runs, RATES)
        if runs.sizes["num_samples"] > 1:
            slopes = js.findings(runs)
            if "algorithm" in runs.dims:
                slopes = pd.concat({n: js.findings(runs.sel(algorithm=n)) for n in self.algorithm})
            print_table(
                "Each error falls as n to this power, over the sizes at which no run failed", slopes
            )


@dataclasses.dataclass(frozen=True)
class PolicyIteration(StudyCommand):
    """Run policy iteration: BRM-PI with --algorithm brm, LSPI with --algorithm lstd.

    Example: jaxstab policy-iteration --algorithm brm lstd --num-states 20
    """

    problem: ProblemName = "chain-walk"
    """Where the data come from."""
    algorithm: tuple[AlgorithmName, ...] = ("brm",)
    """What evaluates each policy. Several are run side by side, on the same draws."""

    study: ClassVar[type] = js.PolicyIteration
    suggestion: ClassVar[str] = "set BRM beside LSPI: jaxstab policy-iteration --algorithm brm lstd"

    def report(self, runs: "xr.Dataset") -> None:
        from jaxstab.cli.printing import print_means, print_paragraph

        print_paragraph(
            "Each seed fits its policy's values and makes the policy greedy, again and again. The "
            "suboptimality is how far the last policy's values are from the best, and the residual "
            "is its fit's mean squared Bellman error. converged and cycling are the shares of "
            "seeds whose next policy would be the same, or an earlier one."
        )
        runs = runs.assign(cycling=runs["cycle_length"] > 1)
        print_means("The last policy", runs, ("suboptimality", "residual", "converged", "cycling"))
        if kept := int(runs["kept_policy"].sum()):
            print(f"In {kept:,} iterations the fit had no answer, so the policy was kept.")
