"""What the subcommands that run a sweep share."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax

import jaxstab as js
from jaxstab.cli.algorithms import ALGORITHMS, CONTROL, PRESETS, AlgorithmName
from jaxstab.numerics import text
from jaxstab.numerics.solution import projection_note
from jaxstab.problems import random_walk
from jaxstab.problems.fixed import FixedRows
from jaxstab.sweeps.configuration import DType, configuration, draws, find_default_directory
from jaxstab.sweeps.files import find_figure_path, write_figure
from jaxstab.sweeps.grid import Axis, Parts, field_names, make_axes

if TYPE_CHECKING:
    import xarray as xr

PROBLEMS = {
    "boyan": js.BoyanChain,
    "baird": js.Baird,
    "chain-walk": js.ChainWalk,
    "garnet": js.Garnet,
    "replacement": js.Replacement,
    "random-walk": js.RandomWalk,
}
ProblemName: Any = Literal[*PROBLEMS]
# The problems without a known model, which only a sweep runs. A log can name one as its simulator.
SIMULATORS = {"cart-pole": js.CartPole, "mountain-car": js.MountainCar, "pendulum": js.Pendulum}
# The values of each flag that sets a field.
Flags = Mapping[str, tuple[Any, ...]]
_BASES = {
    "one-hot": js.OneHot,
    "polynomial": js.Polynomial,
    "radial": js.Radial,
    "fourier": js.Fourier,
}


@dataclasses.dataclass(frozen=True)
class StudyCommand:
    """A sweep of one study. The command line adds a flag for each field of the three parts."""

    problem: ProblemName
    algorithm: tuple[AlgorithmName, ...]
    seeds: int = 500
    """How many seeds. With more than before, only the new ones are computed."""
    root_seed: int = 0
    """Picks another family of seeds."""
    dtype: DType = "float32"
    """The precision."""
    out: Path | None = None
    """The directory for results.nc and figure.png; by default one under results/ for each
    configuration. An interrupted run resumes from it."""
    overwrite: bool = False
    """Start again, and replace what the directory holds once the new results are complete."""
    quiet: bool = False
    """Show no progress bar."""
    chunk_size: int | None = None
    """The most seeds in one compiled call; by default what fits in memory."""
    backend: str = "auto"
    """The loop that makes a rule's updates; by default the fastest that supports the rule. scan
    is the reference."""
    settings: Flags = dataclasses.field(default_factory=dict)

    study: ClassVar[type]
    # What to try next, and the command for it.
    suggestion: ClassVar[str]
    # The axes that are swept unless a flag says otherwise, where the parts have them.
    grid: ClassVar[Flags] = {}
    # The algorithms and problems whose fields have flags.
    offered: ClassVar[Mapping[str, Any]] = ALGORITHMS | PROBLEMS

    def report(self, runs: "xr.Dataset") -> None:
        """Print the results. Subclasses import pandas here, so that --help does not load it."""
        raise NotImplementedError

    def draw(self, runs: "xr.Dataset") -> Any:
        """Return the figure of the results."""
        return js.plot(runs)

    def next_step(self) -> str:
        """What to suggest after this run."""
        return self.suggestion

    def plan(self) -> tuple[Parts, Flags, str]:
        """Return the parts, the `over` argument of `sweep`, and the default directory's prefix."""
        parts, over = build_parts(
            self.study, self.algorithm, self.problem, self.grid, self.settings
        )
        return parts, over, "-".join([self.problem, *self.algorithm])

    def run(self) -> None:
        """Sweep, save, draw and report."""
        parts, over, name = self.plan()
        axes = make_axes(parts, over)
        config = configuration(parts, axes, draws(self.root_seed, self.dtype))
        out = self.out or find_default_directory(Path("results"), name, config)
        figure_path = find_figure_path(out)
        print_grid(parts, axes, self.seeds)
        with warnings.catch_warnings(record=True) as caught:
            runs = js.sweep(
                *parts,
                seeds=self.seeds,
                root_seed=self.root_seed,
                over=over,
                dtype=self.dtype,
                out=out,
                overwrite=self.overwrite,
                progress=False if self.quiet else None,
                chunk_size=self.chunk_size,
                backend=self.backend,
            )
        notes = [str(warning.message) for warning in caught]
        if "compiler" in (fallback := runs.attrs.get("fallback", "")):
            notes.append(f"These fits would run faster with a working GCC or Clang: {fallback}.")
        if jax.process_index() == 0:
            self.save_and_report(runs, figure_path, notes)

    def save_and_report(self, runs: "xr.Dataset", figure_path: Path, notes: Sequence[str]) -> None:
        """Save the figure and print the report, for results already saved beside `figure_path`."""
        write_figure(figure_path, self.draw(runs))
        self.report(runs)
        if "projected" in runs and (
            note := projection_note(runs["projected"].values, runs["projection_radius"].values)
        ):
            print(text.wrapped(note))
        for note in notes:
            print(text.wrapped(f"Warning: {note}"))
        print(f"Next, {self.next_step()}")
        if figure_path != (default_path := figure_path.with_name("figure.png")):
            print(text.wrapped(f"jaxstab did not draw {default_path}, so it is left as it is."))
        print(text.wrapped(f"Wrote {figure_path.with_name('results.nc')} and {figure_path}"))


def build_parts(
    study: type, names: Sequence[str], problem: Any, grid: Flags, flags: Flags
) -> tuple[Parts, dict[str, tuple[Any, ...]]]:
    """Build the parts from the flags, and return them with the `over` argument of `sweep`.

    An axis is a flag with several values, or a field of `grid`, the command's default axes.
    `problem` is a name, or a problem already built from a log, which no flag changes.
    """
    if not names or len(set(names)) < len(names):
        raise ValueError("--algorithm needs one or more algorithms, each named once.")
    named = isinstance(problem, str)
    classes = [
        study,
        *((ALGORITHMS | CONTROL)[name] for name in names),
        (PROBLEMS | SIMULATORS)[problem] if named else lambda: problem,
    ]
    source = f"--problem {problem}" if named else "--log"
    presets = [{}, *(PRESETS.get(name, {}) for name in names), {}]
    for name, preset in zip(names, presets[1:], strict=False):
        for field in preset.keys() & flags.keys():
            raise ValueError(f"--algorithm {name} sets --{field} itself: use --algorithm td.")
    known = {name for cls in classes for name in field_names(cls)}
    settings = {name: values for name, values in grid.items() if name in known}
    for name, values in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if name not in known:
            raise ValueError(
                f"{flag} does not apply to --algorithm {' '.join(names)} with {source}."
            )
        if not values:
            raise ValueError(f"{flag} needs at least one value.")
        if name == "features":
            walk_features = random_walk.FEATURES if named and problem == "random-walk" else ()
            values = tuple(x if x in walk_features else parse_basis(x) for x in values)
        settings[name] = values
    if "metrics" in settings:
        settings["metrics"] = (settings["metrics"],)
    over = {name: v for name, v in settings.items() if len(v) > 1 or name in grid}
    first, *algorithms, last = (
        cls(**{name: v[0] for name, v in settings.items() if name in field_names(cls)}, **preset)
        for cls, preset in zip(classes, presets, strict=True)
    )
    chosen = dict(zip(names, algorithms, strict=True)) if len(names) > 1 else algorithms[0]
    return (first, chosen, last), over


def print_grid(parts: Parts, axes: Sequence[Axis], seeds: int) -> None:
    """Say what is about to run."""
    if jax.process_index() > 0:
        return
    study, algorithm, problem = (type(part).__name__ for part in parts)
    problem = "the log" if isinstance(parts[2], FixedRows) else problem
    subject = "" if isinstance(parts[1], Mapping) else f" of {algorithm}"
    points = math.prod(len(axis.values) for axis in axes)
    where = f" at each of {points:,} grid points" if points > 1 else ""
    print(f"{study}{subject} on {problem}: {text.counted(seeds, 'seed')}{where}")
    for axis in axes:
        values = " ".join(str(label).removesuffix(".0") for label in axis.labels())
        print(text.wrapped(values, f"  --{axis.name.replace('_', '-')} "))
    print(flush=True)


def parse_basis(flag: str) -> Any:
    """The basis that a flag names, as in radial:10:4."""
    name, *numbers = flag.split(":")
    try:
        return _BASES[name](*map(float, numbers))
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "--features must be one-hot, polynomial:DEGREE, fourier:ORDER or radial:CENTERS:WIDTH, "
            f"got {flag!r}."
        ) from None
