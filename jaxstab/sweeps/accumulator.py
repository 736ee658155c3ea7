"""Collecting one program's results: load those that are stored, and compute the rest."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxstab.studies.study import Arrays, refine_results
from jaxstab.sweeps import migrations
from jaxstab.sweeps.devices import Devices
from jaxstab.sweeps.grid import Variant, assign
from jaxstab.sweeps.output_directory import OutputDirectory
from jaxstab.sweeps.plan import Chunk, Layout, Plan
from jaxstab.sweeps.points import Index, Overlap, Points
from jaxstab.sweeps.results import blank
from jaxstab.sweeps.trace import TracedRun

# An array of indices for each axis. The subgrid has all of their combinations.
Subgrid = list[np.ndarray]


class ResultAccumulator:
    """One program's results so far.

    Attributes:
        traced: The trace of one run if the program holds user-defined code, and otherwise None.
        arrays: Each result, by grid point and seed.
        done: Whether each run has its results, by grid point and seed.
        missing_names: The names of results that some stored runs are too old to have.
        backends: The back ends that computed the runs.
        fallbacks: The kernel's reasons for refusing runs, if it did.
    """

    def __init__(
        self, variant: Variant, points: Points, traced: TracedRun | None, layout: Layout, seeds: int
    ) -> None:
        self.variant, self.points, self.traced = variant, points, traced
        self.done = np.zeros((*points.shape, seeds), bool)
        self.arrays = {
            name: np.full(self.done.shape + x.shape, np.array(blank(x.dtype)).astype(x.dtype))
            for name, x in layout.items()
        }
        self.missing_names: set[str] = set()
        self.backends: set[str] = set()
        self.fallbacks: set[str] = set()

    def load_stored(self, directory: OutputDirectory, program_indices: Iterable[int]) -> None:
        """Load the runs of these stored programs.

        If `results.nc` has more seeds than this sweep, replacing it would lose them. So this raises
        unless chunks hold those seeds too.
        """
        seeds = self.done.shape[-1]
        extra_seeds = np.arange(seeds, directory.seed_counts.get("seeds", 0))
        is_stored = np.zeros(self.points.shape, bool)
        has_chunk = np.zeros((*self.points.shape, len(extra_seeds)), bool)
        for index in program_indices:
            overlap = directory.programs[index].find_overlap(self.points)
            assert overlap is not None
            is_stored[overlap.requested] = True
            for shared, chunk, arrays in directory.read_chunks(index, self.points):
                self._check_shapes(directory, chunk, arrays)
                self.missing_names |= migrations.find_missing_results(self.arrays, arrays)
                self._add_chunk(shared, chunk, arrays)
                columns = np.intersect1d(chunk.seeds, extra_seeds) - seeds
                has_chunk[_append_seeds(shared.requested, columns)] = True
        if not has_chunk[is_stored].all():
            directory.check_seed_count("seeds", seeds)

    def _check_shapes(self, directory: OutputDirectory, chunk: Chunk, arrays: Arrays) -> None:
        for name in arrays.keys() & self.arrays.keys():
            there = arrays[name].shape[len(chunk.corner) + 1 :]
            if there != (here := self.arrays[name].shape[self.done.ndim :]):
                raise directory.make_error(
                    f"a run's {name} has shape {there} there and {here} here"
                )

    def _add_chunk(self, shared: Overlap, chunk: Chunk, arrays: Arrays) -> None:
        columns = np.flatnonzero(chunk.seeds < self.done.shape[-1])
        if not len(columns):
            return
        self.backends.update(chunk.backends)
        self.fallbacks.update(chunk.fallbacks)
        source = _append_seeds(shared.stored, columns)
        target = _append_seeds(shared.requested, chunk.seeds[columns])
        for name in arrays.keys() & self.arrays.keys():
            self.arrays[name][target] = arrays[name][source]
        self.done[target] = True

    def broadcast(self, devices: Devices) -> None:
        """Send every process what the leader loaded from the output directory."""
        self.done = devices.share(self.done)
        if self.done.any():
            self.arrays = devices.share(self.arrays)
            self.backends = devices.share_texts(self.backends)
            self.fallbacks = devices.share_texts(self.fallbacks)

    def compute_missing(
        self,
        full_plan: Plan | None,
        make_plan: Callable[[Variant], Plan],
        devices: Devices,
        directory: OutputDirectory | None,
        on_progress: Callable[[int], object],
    ) -> None:
        """Compute the missing runs, with a plan for each subgrid that lacks the same seeds.

        `full_plan` is the plan for the whole grid, if one exists. `on_progress` is called with the
        number of runs in each finished chunk.
        """
        for subgrid in list(_find_missing(self.done)):
            plan, pairs = full_plan, zip(self.variant.axes, subgrid, strict=True)
            if plan is None or tuple(map(len, subgrid)) != plan.grid:
                axes = (dataclasses.replace(a, values=[a.values[i] for i in at]) for a, at in pairs)
                plan = make_plan(Variant(self.variant.parts, tuple(axes)))
            self._compute_subgrid(plan, subgrid, devices, directory, on_progress)
        self._refine_results()

    def _compute_subgrid(
        self,
        plan: Plan,
        subgrid: Subgrid,
        devices: Devices,
        directory: OutputDirectory | None,
        on_progress: Callable[[int], object],
    ) -> None:
        chunks = list(plan.chunks(self.done[np.ix_(*subgrid)]))
        plan.compiled  # noqa: B018 - compiled here once, and not by every thread
        with devices.together():
            index = directory.register_program(self.points.select(subgrid)) if directory else 0
        x64 = jax.enable_x64.value

        def compute_chunk(chunk: Chunk) -> int:
            with jax.enable_x64(x64):
                arrays = plan.run(chunk)
            with devices.together():
                if directory is not None:
                    directory.save_chunk(index, chunk, arrays)
            source = np.ix_(*map(np.arange, chunk.shape))
            target = np.ix_(*(at[block] for at, block in zip(subgrid, chunk.block, strict=True)))
            self._add_chunk(Overlap(source, target), chunk, arrays)
            return chunk.runs

        with _open_thread_pool(plan.threads) as parallel_map:
            for run_count in parallel_map(compute_chunk, chunks):
                on_progress(run_count)

    def _refine_results(self) -> None:
        """Replace results by any more exact ones that `refine_results` gives on the host."""
        parts, axes = self.variant.parts, self.variant.axes
        if refine_results.dispatch(type(parts[0])) is refine_results.dispatch(object):
            return
        for point in np.ndindex(self.points.shape):
            values = [axis.values[i] for axis, i in zip(axes, point, strict=True)]
            study, _, problem = assign(parts, [axis.field for axis in axes], values)
            at_point = {name: array[point] for name, array in self.arrays.items()}
            for name, array in refine_results(study, problem, at_point).items():
                self.arrays[name][point] = array


def _append_seeds(points: Index, seeds: np.ndarray) -> Index:
    """Return the index that selects these seeds at each of these grid points."""
    return (*(indices[..., None] for indices in points), seeds)


def _find_missing(done: np.ndarray) -> Iterator[Subgrid]:
    """Yield subgrids that cover the runs not yet done. The last axis of `done` is the seeds'."""
    if done.all():
        return
    if done.ndim == 1:
        yield []
        return
    groups: dict[bytes, list[int]] = {}
    for index, section in enumerate(done):
        groups.setdefault(section.tobytes(), []).append(index)
    for indices in groups.values():
        yield from ([np.array(indices), *rest] for rest in _find_missing(done[indices[0]]))


@contextlib.contextmanager
def _open_thread_pool(thread_count: int) -> Iterator[Callable[..., Iterable[int]]]:
    """A `map` over threads. On an error or Ctrl-C the running chunks finish, and no more start."""
    if thread_count == 1:
        yield map
        return
    pool = concurrent.futures.ThreadPoolExecutor(thread_count)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
