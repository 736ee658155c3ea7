"""The texts of a sweep's warnings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxstab.numerics.solution import Status, status_counts
from jaxstab.problems.fixed import FixedRows, count_usable_rows
from jaxstab.studies.stability import Stability
from jaxstab.sweeps.accumulator import ResultAccumulator
from jaxstab.sweeps.grid import Axis, Variant, are_numbers
from jaxstab.sweeps.output_directory import OutputDirectory
from jaxstab.sweeps.results import by_program


def describe_unused_rows(variants: Sequence[Variant], axes: Sequence[Axis]) -> str | None:
    """Return a warning if the largest `num_samples` is under a fifth of some fixed data's rows."""
    swept = (axis.values for axis in axes if axis.field == (0, "num_samples"))
    sizes: Any = next(swept, [getattr(variants[0].parts[0], "num_samples", None)])
    if not are_numbers(sizes):
        return None
    texts = [
        f"{problem.num_training:,} training rows, so num_samples can be up to "
        f"{_get_max_samples(study, problem):,}"
        if isinstance(problem, FixedRows) and 5 * max(sizes) < problem.num_training
        else ""
        for study, _, problem in (variant.parts for variant in variants)
    ]
    counts = by_program(texts, axes)
    summary = f"Each seed fits at most {max(sizes):,} rows, under a fifth of the data"
    return f"{summary} ({counts}). Raise the study's num_samples to fit more." if counts else None


def _get_max_samples(study: object, problem: FixedRows) -> int:
    if not isinstance(study, Stability):
        return problem.num_training
    return count_usable_rows(problem, study.changed == "episode", study.changed_fraction or 0)


def list_storage_warnings(
    directory: OutputDirectory | None, accumulators: Sequence[ResultAccumulator]
) -> Iterator[str]:
    """Yield what the user should know about the output directory."""
    if directory is None:
        return
    yield from directory.warnings
    if missing := sorted({name for x in accumulators for name in x.missing_names}):
        yield (
            f"Some runs in {directory.path} were stored without {', '.join(missing)}, which are "
            "blank for them. To fill those in, run again with --overwrite (in Python, "
            "overwrite=True)."
        )


def list_failures(runs: xr.Dataset) -> Iterator[str]:
    """Yield a count of the fits that ended with each status other than OK."""
    if "status" not in runs or (runs["status"].values <= Status.OK).all():
        return
    codes, finite = runs["status"].values, None
    if "bad_data" in runs:
        finite = ~runs["bad_data"].broadcast_like(runs["status"]).values
    for count, status, message in status_counts(codes, finite):
        if status is not Status.OK:
            total = np.count_nonzero(codes >= 0)
            yield f"{count:,} of {total:,} fits ended {status.name}. {message}"
