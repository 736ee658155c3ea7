"""`jaxstab bounds`."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jaxstab as js
from jaxstab.cli.common import (
    AlgorithmName,
    Flags,
    ProblemName,
    StudyCommand,
    build_parts,
    print_grid,
)
from jaxstab.numerics import text
from jaxstab.sweeps.configuration import configuration, draws, find_default_directory
from jaxstab.sweeps.files import find_figure_path
from jaxstab.sweeps.grid import Parts, make_axes, variants
from jaxstab.sweeps.points import Points

if TYPE_CHECKING:
    import xarray as xr

SettingName = Literal[
    "sarsa", "sarsa-informative", "brm", "brm-informative", "policy-iteration", "stable-region"
]

_SARSA: Flags = {"target_period": (1, 10, 100), "num_samples": (100, 1000)}
_SMALL_CHAIN: Flags = {"num_states": (4,), "action_values": (False,)}
# Each setting's study, algorithm and problem, and its defaults for the other flags.
_SETTINGS: dict[SettingName, tuple[type, AlgorithmName, ProblemName, Flags]] = {
    "sarsa": (js.Stability, "sarsa", "boyan", _SARSA),
    "sarsa-informative": (
        js.Stability,
        "sarsa",
        "chain-walk",
        {
            **_SMALL_CHAIN,
            "discount": (0.5,),
            "features": (js.OneHot(),),
            "step_size": (0.01,),
            "radius": (3.0,),
            "num_updates": (500,),
            "record_every": (50,),
            "target_period": (1, 10, 100),
            "num_samples": (1000, 10_000),
        },
    ),
    "brm": (js.BellmanResidual, "brm", "chain-walk", {"num_samples": (1000, 10_000, 100_000)}),
    "brm-informative": (
        js.BellmanResidual,
        "brm",
        "chain-walk",
        {
            **_SMALL_CHAIN,
            "discount": (0.3,),
            "features": (js.Polynomial(1),),
            "num_samples": (2000, 20_000, 200_000),
        },
    ),
    "policy-iteration": (js.PolicyIteration, "brm", "chain-walk", _SMALL_CHAIN),
    "stable-region": (
        js.Stability,
        "sarsa",
        "baird",
        {
            "step_size": (0.005, 0.01, 0.02, 0.05, 0.1),
            "target_period": (1, 5, 10, 20, 50, 100, 200, 500),
            "num_samples": (1000,),
            "num_updates": (20_000,),
        },
    ),
}


@dataclasses.dataclass(frozen=True)
class Bounds(StudyCommand):
    """Put each bound beside the quantity that it bounds. A flag with several values is an axis.

    Example: jaxstab bounds --setting sarsa-informative --seeds 50
    """

    problem: ProblemName | None = None  # type: ignore[assignment]
    """Where the data come from; by default the setting's."""
    algorithm: AlgorithmName | None = None  # type: ignore[assignment]
    """What to fit with; by default the setting's."""
    seeds: int = 200
    """How many seeds."""
    out: Path | None = None
    """The directory for results.nc and figure.png; by default one under results/ for each
    configuration."""
    setting: SettingName = "sarsa"
    """The preset to run, which sets the defaults of the other flags. The defaults listed below
    are those of --setting sarsa."""
    search_seeds: int = 8
    """How many searches for the worst changed transition, at each grid point."""
    delta: float = 0.05
    """The probability with which a bound on BRM's fit may fail."""

    # A comparison runs in float64 and chooses its chunks and back ends, so these are not flags.
    dtype: ClassVar[Literal["float64"]] = "float64"  # type: ignore[misc]
    chunk_size: ClassVar[None] = None  # type: ignore[misc]
    backend: ClassVar[str] = "auto"  # type: ignore[misc]
    study: ClassVar[type] = js.Stability
    grid: ClassVar[Flags] = _SARSA
    suggestion: ClassVar[str] = (
        "bound your own fit: jaxstab certify LOG --discount 0.99 --policy logged"
    )

    def run(self) -> None:
        """Measure, save, draw and report."""
        from jaxstab.sweeps.output_directory import OutputDirectory

        study, algorithm, problem, flags = _SETTINGS[self.setting]
        chosen = [self.algorithm or algorithm], self.problem or problem
        parts, over = build_parts(study, *chosen, flags, self.settings)
        over = {name: values for name, values in over.items() if len(values) > 1}
        axes = make_axes(parts, over)
        settings = draws(self.root_seed, "float64") | {"setting": self.setting, "delta": self.delta}
        config = configuration(parts, axes, settings)
        out = self.out or find_default_directory(Path("results"), f"bounds-{self.setting}", config)
        programs = [(v, Points.from_variant(v, settings)) for v in variants(parts, axes)]
        figure_path = find_figure_path(out)
        with OutputDirectory.open(out, config, programs, self.overwrite) as directory:
            directory.check_seed_count("seeds", self.seeds)
            if study is js.Stability:
                directory.check_seed_count("search_seeds", self.search_seeds)
            print_grid(parts, axes, self.seeds)
            with warnings.catch_warnings(record=True) as caught:
                results = self._measure(parts, over)
            for _, points in programs:
                directory.register_program(points)
            directory.save_results(results)
        self.save_and_report(
            results, figure_path, [*directory.warnings, *(str(w.message) for w in caught)]
        )

    def _measure(self, parts: Parts, over: Flags) -> "xr.Dataset":
        shared: dict[str, Any] = {"seeds": self.seeds, "root_seed": self.root_seed}
        shared["progress"] = False if self.quiet else None
        if self.setting != "stable-region":
            return js.compare_bounds(
                *parts, over=over, search_seeds=self.search_seeds, delta=self.delta, **shared
            )
        study, algorithm, problem = parts
        axes = {"step_size", "target_period", "target_rate"}
        single = {"num_samples", "num_updates", *vars(problem)}
        if not isinstance(algorithm, js.FittedSARSA | js.TD):
            raise ValueError("--setting stable-region needs --algorithm sarsa or td.")
        for name in (over.keys() | self.settings.keys() - single) - axes:
            allowed = "takes one value" if name in single else "does not apply"
            raise ValueError(f"--{name.replace('_', '-')} {allowed} with --setting stable-region.")
        steps, periods = (
            over.get(name, [getattr(algorithm, name)]) for name in ("step_size", "target_period")
        )
        return js.stable_region(
            problem,
            step_sizes=steps,
            target_periods=periods,
            target_rates=self.settings.get("target_rate"),
            num_updates=algorithm.num_updates,
            num_samples=study.num_samples,
            **shared,
        )

    def report(self, runs: "xr.Dataset") -> None:
        if self.setting == "stable-region":
            _print_region(runs, self.seeds)
        else:
            _print_bounds(runs)


def _print_region(region: "xr.Dataset", seeds: int) -> None:
    from jaxstab.cli.printing import print_table

    radii, rates = (
        region[name].to_series().unstack("target_period", sort=False)
        for name in ("spectral_radius", "divergence_rate")
    )
    print_table("Spectral radius of one epoch: below 1, the mean of the weights converges", radii)
    rates["smallest stable"] = region["smallest_stable_period"].to_series()
    print_table(f"Share of {seeds} runs that diverged", rates)


def _print_bounds(table: "xr.Dataset") -> None:
    """Print the grid's first and last points at their last steps. The figure shows the others."""
    from jaxstab.cli.printing import print_paragraph, print_table

    print_paragraph(
        "Each quantity is measured over the seeds, and set beside this project's bound on it and "
        "the paper's bound as printed. The ratio is the bound over what is measured. A bound is "
        "informative if it is under a tenth of the trivial one, which needs no theorem."
        + " The certificate is what jaxstab certify's bound in expectation gives, on average."
        * bool(table["certificate"].notnull().any())
    )
    grid = [str(dim) for dim in table["note"].dims if dim not in ("quantity", "form")]
    columns = ["measured", "certificate", "bound", "ratio", "trivial", "verdict", "printed"]
    for end in (0, -1) if grid else (0,):
        point = table.isel(dict.fromkeys(grid, end))
        printed = point["bound"].sel(form="printed", drop=True)
        derived = point.sel(form="derived", drop=True).assign(printed=printed)[columns]
        rows = derived.reset_coords(drop=True).to_dataframe(list(point["measured"].dims))
        rows = rows[rows["verdict"] != ""].groupby("quantity", sort=False).tail(1)
        settings = {dim: point[dim].item() for dim in grid}
        settings |= dict(zip(rows.index.names[1:], rows.index[-1][1:], strict=False))
        title = ", ".join(f"{name} = {value}" for name, value in settings.items())
        rows.index = rows.index.get_level_values(0).rename(None)
        print_table(f"At {title}" if title else "The bounds", rows.dropna(axis=1, how="all"))
    notes = point["note"].sel(form="derived")
    for note in filter(None, dict.fromkeys(notes.values.tolist())):
        print(
            text.wrapped(
                f"{', '.join(notes['quantity'].values[notes.values == note])}: {note}", "- "
            )
        )
    if (point["verdict"].sel(form="printed") == "invalid").any():
        print("- A printed bound here is false in general: docs/papers.md says why.")
    print()
