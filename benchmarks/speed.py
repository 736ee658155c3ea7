"""Time every feature beside a baseline or its floor: python -m benchmarks.speed [PATTERN ...]

Each case runs at its own size and at ten times that, cold and warm, through Python or the command
line. It exits with an error if versions of one job disagree.
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import command_cases, harness, log_cases, sweep_cases

CASES = sweep_cases.CASES | log_cases.CASES | command_cases.CASES
# Means that are more standard errors apart than this disagree.
_MAX_Z = 5


def run_version(name: str, version: str, argument: Any) -> Any:
    """Run a case or one of its baselines, by names that can be sent to another process."""
    return CASES[name].baselines.get(version, CASES[name].run)(argument)


def prepare_input(name: str, size: int, directory: Path) -> Any:
    """What the case's versions take."""
    return CASES[name].prepare(size, directory)


def compute_largest_z(first: np.ndarray, second: np.ndarray) -> float:
    """How many standard errors apart two samples' means are, at most. The seeds are last."""
    error = np.sqrt((first.var(-1, ddof=1) + second.var(-1, ddof=1)) / first.shape[-1])
    return float(np.max(abs(first.mean(-1) - second.mean(-1)) / error))


def time_case(name: str, scale: int, flags: argparse.Namespace) -> tuple[Any, ...]:
    """A row of the table. A warm ratio is a median over pairs of calls, so that drift cancels."""
    case = CASES[name]
    argument = size = scale * case.size
    with tempfile.TemporaryDirectory() as directory:
        if case.prepare:
            argument = harness.call_in_process(prepare_input, name, size, Path(directory))
        versions = ["jaxstab", *([] if flags.against else case.baselines)]
        jobs = {version: (run_version, name, version, argument) for version in versions}
        others = harness.race(jobs, flags.repeats, flags.against)
    ours, cells = others.pop("jaxstab"), []
    for version, theirs in others.items():
        ratio = statistics.median(np.divide(theirs.calls, ours.calls)[1:])
        cells.append(f"{version}: {ratio:.2g} ({theirs.cold / ours.cold:.2g})")
        if case.compared and size >= 10 and compute_largest_z(ours.result, theirs.result) > _MAX_Z:
            raise SystemExit(f"In the case {name!r}, jaxstab and {version} disagree.")
    if case.multiply_adds:
        floor = size * case.multiply_adds * harness.multiply_add_seconds()
        cells.append(f"arithmetic: {floor / ours.warm:.2g}")
    seconds = f"{ours.cold:.1f}", f"{ours.warm:.2g}" if ours.warm < 10 else f"{ours.warm:.0f}"
    return name, f"{size:,} {case.unit}", *seconds, f"{ours.gigabytes:.2f}", "; ".join(cells)


def time_cases(flags: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    """A row for each chosen case and scale."""
    for name in CASES:
        if re.search("|".join(flags.patterns), name):
            yield from (time_case(name, scale, flags) for scale in flags.scales)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the cases whose names match")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of size")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls of each version")
    parser.add_argument("--against", metavar="REVISION", help="use that commit as the baseline")
    flags = parser.parse_args()
    harness.print_machine()
    header = "case", "size", "cold, s", "warm, s", "peak GB", "baseline's time over jaxstab's"
    harness.print_table(header, time_cases(flags))


if __name__ == "__main__":
    main()
