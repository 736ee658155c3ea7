"""Checking that the current code reproduces the stored runs, before a sweep reuses them.

The check depends on how the current `TracedRun.digests` compare with the stored ones. If it fails,
the output directory is refused.

| the traced program | the libraries | what must hold |
|---|---|---|
| is the same | | nothing more |
| differs | are the same | every stored run is computed again, and equal |
| differs, or was not recorded | differ | a few runs at each point agree within a tolerance |
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxstab.numerics.context import trace_cache_key
from jaxstab.numerics.progress import progress_bar
from jaxstab.studies.study import Arrays
from jaxstab.sweeps.accumulator import ResultAccumulator
from jaxstab.sweeps.grid import Variant, assign, full_name
from jaxstab.sweeps.output_directory import REMEDY, OutputDirectory
from jaxstab.sweeps.plan import Plan
from jaxstab.sweeps.points import Overlap, Points
from jaxstab.sweeps.tolerance import find_mismatch
from jaxstab.sweeps.trace import TracedRun

GridIndex = tuple[int, ...]
# Each stored run's results, by grid point and then by seed.
StoredRuns = dict[GridIndex, dict[int, Arrays]]
# Runs that were computed again: each one's grid point, seed and results.
RecomputedRuns = Iterator[tuple[GridIndex, int, Arrays]]
# The check within a tolerance recomputes about `_SAMPLE_SIZE` runs of a program, and at least
# `_MIN_SEEDS` at each grid point that has so many.
_SAMPLE_SIZE, _MIN_SEEDS = 64, 4


@dataclasses.dataclass(frozen=True)
class Audit:
    """The check of one output directory. `make_plan` must use only this process's devices."""

    directory: OutputDirectory
    make_plan: Callable[[Variant], Plan]
    progress: bool | None

    def match_programs(self, accumulators: Sequence[ResultAccumulator]) -> list[list[int]]:
        """Return, for each accumulator, the indices of the stored programs that it may reuse."""
        program_indices = range(len(self.directory.programs))
        matches = [self._match_program(index, accumulators) for index in program_indices]
        return [[i for i in program_indices if k in matches[i]] for k in range(len(accumulators))]

    def _match_program(
        self, program_index: int, accumulators: Sequence[ResultAccumulator]
    ) -> list[int]:
        """Return the indices of the accumulators that may reuse one stored program's runs.

        Settings alone cannot tell two functions apart, so several may have the program's settings.
        Raise if some stored point is reproduced by none of them.
        """
        stored = self.directory.programs[program_index]
        matches, unverified, covered = [], [], np.zeros(stored.shape, bool)

        def accept(index: int, overlap: Overlap, traced: TracedRun | None) -> None:
            matches.append(index)
            covered[overlap.stored] = True
            # This changes only memory: configuration.json is not written until every check passes.
            digests = traced.digests if traced else None
            self.directory.programs[program_index] = dataclasses.replace(stored, digests=digests)

        for index, accumulator in enumerate(accumulators):
            if (overlap := stored.find_overlap(accumulator.points)) is None:
                continue
            has_code = accumulator.traced or stored.digests
            traced = _trace_on_stored_axes(accumulator, stored, overlap) if has_code else None
            if traced is None or traced.digests["program"] == (stored.digests or {}).get("program"):
                accept(index, overlap, traced)
            else:
                # The most similar settings are tried first, and then the nearest index.
                rank = stored.count_differences(accumulator.points), abs(index - program_index)
                unverified.append((rank, index, overlap, traced))

        failures = []
        for _, index, overlap, traced in sorted(unverified, key=lambda candidate: candidate[0]):
            if covered[overlap.stored].all():
                continue
            requested = accumulators[index].points
            if reason := self._find_mismatch(program_index, requested, traced):
                failures.append((requested.find_code() or stored.find_code(), reason))
            else:
                accept(index, overlap, traced)
        if not covered.all():
            code_paths, reason = failures[0]
            raise ValueError(
                f"{self.directory.path} holds another sweep: the code of "
                f"{' or '.join(code_paths)}, or something that it uses, has changed ({reason}). "
                f"Nothing is lost. Undo the change, or {REMEDY}"
            )
        return matches

    def _find_mismatch(
        self, program_index: int, requested: Points, traced: TracedRun
    ) -> str | None:
        """Say how the stored runs differ from those of the current code, or return None."""
        libraries = (self.directory.programs[program_index].digests or {}).get("libraries")
        exact = libraries is not None and libraries == traced.digests["libraries"]
        runs = self._load_runs(program_index, Points.from_variant(traced.variant, requested.draws))
        if not runs:
            if exact and self.directory.seed_counts:
                return "it traces to another program, and no chunk is left to compare"
            self.directory.backup_reason = "has no chunks by which to check your code"
            return None
        for run in (next(iter(by_seed.values())) for by_seed in runs.values()):
            # A later release may add results, which are blank for the stored runs.
            for name in sorted(run.keys() | traced.shapes.keys() if exact else run):
                there = run[name].shape if name in run else "none"
                if there != (here := traced.shapes.get(name, "none")):
                    return f"a run's {name} has shape {there} there and {here} here"
        recompute = self._recompute_all if exact else _recompute_sample
        for point, seed, current in recompute(runs, traced):
            if mismatch := find_mismatch(runs[point][seed], current, exact=exact):
                other_cause = "; under other library versions, a chaotic fit can also cause this"
                return f"seed {seed}'s {mismatch}{'' if exact else other_cause}"
        return None

    def _load_runs(self, program_index: int, requested: Points) -> StoredRuns:
        """Load the runs of a stored program, keyed by their indices in the grid of `requested`."""
        runs: StoredRuns = {}
        for shared, chunk, arrays in self.directory.read_chunks(program_index, requested):
            for k in range(max(map(len, (*shared.stored, *shared.requested)), default=1)):
                source, point = (tuple(int(x[k]) for x in side) for side in shared)
                for column, seed in enumerate(chunk.seeds.tolist()):
                    run = {name: np.asarray(x[*source, column]) for name, x in arrays.items()}
                    runs.setdefault(point, {})[seed] = run
        return dict(sorted(runs.items()))

    def _recompute_all(self, runs: StoredRuns, traced: TracedRun) -> RecomputedRuns:
        """Recompute every stored run as the sweep would, since an edit may change a single one."""
        with trace_cache_key(traced.cache_key):
            plan = self.make_plan(traced.variant)
        skipped = np.ones((*plan.grid, 1 + max(map(max, runs.values()))), bool)
        for point, by_seed in runs.items():
            skipped[point][list(by_seed)] = False
        with progress_bar(int((~skipped).sum()), "stored run", self.progress) as bar:
            for chunk in plan.chunks(skipped):
                arrays = plan.run(chunk)
                for index in np.ndindex(*chunk.shape, len(chunk.seeds)):
                    point = tuple(a + k for a, k in zip(chunk.corner, index[:-1], strict=True))
                    seed = int(chunk.seeds[index[-1]])
                    if not skipped[*point, seed]:
                        yield point, seed, {name: x[index] for name, x in arrays.items()}
                        bar.update(1)


def _recompute_sample(runs: StoredRuns, traced: TracedRun) -> RecomputedRuns:
    """Recompute the first stored seeds at each grid point."""
    seed_count = max(_MIN_SEEDS, math.ceil(_SAMPLE_SIZE / len(runs)))
    for point, by_seed in runs.items():
        for seed in sorted(by_seed)[:seed_count]:
            yield point, seed, traced.compute_run(point, seed)


def _trace_on_stored_axes(
    accumulator: ResultAccumulator, stored: Points, overlap: Overlap
) -> TracedRun:
    """Trace the current code on the stored program's axes, so that their digests are comparable.

    An axis that the stored program lacks is fixed at the value that it had there.
    """
    if accumulator.traced and list(stored.axes.items()) == list(accumulator.points.axes.items()):
        return accumulator.traced
    parts, axes = accumulator.variant.parts, {}
    for axis, indices in zip(accumulator.variant.axes, overlap.requested, strict=True):
        values = [axis.values[index] for index in indices.ravel()]
        if (name := full_name(axis.field)) in stored.axes:
            axes[name] = dataclasses.replace(axis, values=values)
        else:
            parts = assign(parts, [axis.field], values)
    variant = Variant(parts, tuple(axes[name] for name in stored.axes if name in axes))
    return TracedRun(variant, accumulator.points.draws["root_seed"])
