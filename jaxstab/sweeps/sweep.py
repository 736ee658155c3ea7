"""`sweep`: plan the chunks, resume, run, and label the results."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

from jaxstab.algorithms.protocol import Algorithm
from jaxstab.engine.backends.choice import backend_name
from jaxstab.models import get_model
from jaxstab.models.declarations import AIMS
from jaxstab.numerics import checks
from jaxstab.numerics.context import Tuning, trace_cache_key
from jaxstab.numerics.memory import host_bytes, nbytes, readable
from jaxstab.numerics.progress import progress_bar
from jaxstab.problems.fixed import FixedRows, get_fitted_transform
from jaxstab.problems.protocols import Problem
from jaxstab.studies.study import Study
from jaxstab.sweeps import messages, results
from jaxstab.sweeps.accumulator import ResultAccumulator
from jaxstab.sweeps.audit import Audit
from jaxstab.sweeps.configuration import DType, configuration, draws
from jaxstab.sweeps.devices import Devices
from jaxstab.sweeps.grid import PROBLEM, Axis, make_axes, variants
from jaxstab.sweeps.output_directory import OutputDirectory, read_layouts
from jaxstab.sweeps.plan import Layout, Plan
from jaxstab.sweeps.points import Points
from jaxstab.sweeps.program import SeedMapping, check_root_seed
from jaxstab.sweeps.trace import TracedRun

_MAX_BLOCK_SIZE = 1024


def sweep(
    study: Study,
    algorithm: Algorithm | Mapping[Any, Algorithm],
    problem: Problem | Mapping[Any, Problem],
    *,
    seeds: int = 500,
    root_seed: int = 0,
    over: Mapping[str, Iterable[Any]] | None = None,
    dtype: DType | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    mesh: jax.sharding.Mesh | None = None,
    mapping: SeedMapping = "auto",
    chunk_size: int | None = None,
    max_memory: float | None = None,
    unroll: int = 1,
    block_size: int | None = None,
    backend: str = "auto",
) -> xr.Dataset:
    """Run a study for every seed at every point of a grid.

    Args:
        study: What to measure: `Stability`, `BellmanResidual` or `PolicyIteration`.
        algorithm: What to fit with. A dict of algorithms gives a first axis, `algorithm`, on which
            all have the same data, changed row and order. Each ignores an axis whose field it
            lacks.
        problem: Where the data come from. A dict of problems gives an axis, `problem`, after any
            `algorithm`. Each ignores an axis whose field it lacks.
        seeds: How many seeds. Seed i has the same draws at every grid point and for any `seeds`.
        root_seed: Picks another family of seeds.
        over: Lists of values, by the name of a field of the study, the algorithm or the problem.
        dtype: The precision; by default JAX's current one. JAX's setting is left as it is.
        out: A directory for finished chunks and `results.nc`. The same call resumes from it, and
            one with more seeds, values, algorithms or problems computes only those. If your own
            code now computes other numbers than the directory holds, it is refused.
        overwrite: Start again, and replace what `out` holds once the new results are complete.
        progress: Whether to show a bar; by default only in a terminal or a notebook.
        mesh: The devices over which seeds are sharded; by default all of them.
        mapping: Run seeds together ("vmap") or in turn ("map"); by default "map" on CPUs only.
        chunk_size: The most seeds in one compiled call.
        max_memory: Bytes that chunks may take on each device; by default half of its memory.
        unroll: How many updates make one pass of the compiled loop.
        block_size: Take up to this many updates of plain `FittedSARSA` as one triangular solve,
            which is meant for accelerators. Other algorithms ignore it.
        backend: The loop that makes a rule's updates; by default the fastest that supports the
            rule. "scan" is the reference, which the others match up to rounding. Naming a back end
            that cannot take a run raises an error that says why.

    Returns:
        The study's variables, with the dimensions of `over`, then `seed`, then any that the study
        adds. Runs whose status is not OK are counted in a warning. The attribute `backend` says
        which back end ran, `fallback` why the kernel did not, and `scored_against` which values the
        errors are measured from. For a log, `observation_transform` holds the fitted scaling or
        coding of its states, as JSON, by label for a dict of problems. A `UserWarning` says if
        `num_samples` is under a fifth of the training rows of fixed data.

    >>> import jaxstab as js
    >>> parts = js.Stability(), js.FittedSARSA(num_updates=300), js.BoyanChain(degree=1)
    >>> runs = js.sweep(*parts, seeds=4, over={"target_period": [1, 100]})
    >>> dict(runs["parameter_gap"].sizes)
    {'target_period': 2, 'seed': 4, 'step': 3}
    """
    parts = study, algorithm, problem
    axes = make_axes(parts, over)
    seeds, root_seed = checks.integer("seeds", seeds), check_root_seed(root_seed)
    precision = _resolve_dtype(dtype)
    devices = Devices(mesh)
    if checks.choice("mapping", mapping, ("auto", "vmap", "map")) == "auto":
        mapping = "map" if devices.local.platform == "cpu" else "vmap"
    if block_size is not None:
        block_size = checks.integer("block_size", block_size, 1, _MAX_BLOCK_SIZE)
    unroll, backend = checks.integer("unroll", unroll), backend_name(backend)
    make_plan = functools.partial(
        Plan,
        devices=devices,
        tuning=Tuning(
            mapping == "map", mapping == "vmap", unroll, block_size, backend, devices.local
        ),
        seeds=seeds,
        root_seed=root_seed,
        chunk_size=None if chunk_size is None else checks.integer("chunk_size", chunk_size),
        max_memory=None if max_memory is None else checks.positive("max_memory", max_memory),
    )
    settings = draws(root_seed, precision)
    config = configuration(parts, axes, settings)
    grid_variants = variants(parts, axes)
    distinct = {id(variant): variant for variant in grid_variants}
    programs = [(variant, Points.from_variant(variant, settings)) for variant in distinct.values()]

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(precision == "float64"))
        stack.enter_context(jax.set_mesh(None))  # Seeds are sharded over `devices.mesh` instead.
        code = [points.find_code() for _, points in programs]
        traces = [
            TracedRun(v, root_seed, x) if x else None
            for (v, _), x in zip(programs, code, strict=True)
        ]
        cache_keys = [traced.cache_key if traced else None for traced in traces]
        layouts = []
        if out is not None and not overwrite and not devices.distributed:
            layouts = read_layouts(Path(out), config, seeds, cache_keys)
        plans: list[Plan | None] = [None] * len(programs)
        if len(layouts) != len(programs):
            layouts = []
            for index, (variant, _) in enumerate(programs):
                with trace_cache_key(cache_keys[index]):
                    plans[index] = full_plan = make_plan(variant)
                layouts.append(full_plan.layout())
        _check_size(layouts, seeds * math.prod(len(a.values) for a in axes), saved=out is not None)
        accumulators = []
        for (variant, points), traced, layout in zip(programs, traces, layouts, strict=True):
            if traced and out is not None:
                points = dataclasses.replace(points, digests=traced.digests)
            accumulators.append(ResultAccumulator(variant, points, traced, layout, seeds))
        directory = None
        with devices.together():
            if out is not None and devices.leader:
                opened = OutputDirectory.open(Path(out), config, programs, overwrite)
                directory = stack.enter_context(opened)
                make_local_plan = functools.partial(make_plan, devices=devices.alone())
                matches = Audit(directory, make_local_plan, progress).match_programs(accumulators)
                for accumulator, program_indices in zip(accumulators, matches, strict=True):
                    accumulator.load_stored(directory, program_indices)
        for accumulator in accumulators:
            accumulator.broadcast(devices)
        if message := messages.describe_unused_rows(grid_variants, axes):
            warnings.warn(message, UserWarning, stacklevel=2)
        total = sum(x.done.size for x in accumulators)
        done = sum(int(x.done.sum()) for x in accumulators)
        with progress_bar(total, "run", progress if devices.leader else False, done) as bar:
            for accumulator, plan, cache_key in zip(accumulators, plans, cache_keys, strict=True):
                with trace_cache_key(cache_key):
                    accumulator.compute_missing(plan, make_plan, devices, directory, bar.update)

        by_id = dict(zip(distinct, accumulators, strict=True))
        pieces = {k: results.labeled(x.variant, x.arrays, axes, seeds) for k, x in by_id.items()}
        runs = results.combined([pieces[id(variant)] for variant in grid_variants], axes)
        device = f"{devices.count} x {devices.local.device_kind}"
        runs.attrs = results.attributes(config | {"seeds": seeds}, device)
        runs.attrs |= _describe_backends([by_id[id(variant)] for variant in grid_variants], axes)
        aims = [AIMS[get_model(variant.parts[1]).backup] for variant in grid_variants]
        runs.attrs["scored_against"] = results.by_program(aims, axes)
        if transform := _describe_transform(problem, axes):
            runs.attrs["observation_transform"] = json.dumps(transform)
        with devices.together():
            if directory is not None:
                directory.save_results(runs, layouts, cache_keys)
    storage_warnings = messages.list_storage_warnings(directory, accumulators)
    for message in [*storage_warnings, *messages.list_failures(runs)]:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return runs


def _describe_backends(
    accumulators: Sequence[ResultAccumulator], axes: Sequence[Axis]
) -> dict[str, str]:
    """Return the attribute `backend`, and `fallback` too if the kernel refused a run.

    `accumulators` has an entry for each variant that `variants` returns.
    """

    def join_texts(texts: Sequence[set[str]]) -> str:
        return results.by_program([", ".join(sorted(x)) or "none" for x in texts], axes)

    attributes = {"backend": join_texts([x.backends for x in accumulators])}
    if any(fallbacks := [x.fallbacks for x in accumulators]):
        attributes["fallback"] = join_texts(fallbacks)
    return attributes


def _describe_transform(problem: object, axes: Sequence[Axis] = ()) -> dict[str, Any]:
    """Describe a log's fitted transform, or for a dict of problems each log's, by its label."""
    for axis in axes:
        if axis.field == PROBLEM:
            return {label: x for label, x in axis.map_values(_describe_transform).items() if x}
    transform = get_fitted_transform(problem) if isinstance(problem, FixedRows) else None
    return transform.to_dict() if transform else {}


def _resolve_dtype(dtype: Any) -> str:
    if dtype is None:
        return jax.dtypes.canonicalize_dtype(float).name
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return checks.choice("dtype", name, ("float32", "float64"))


def _check_size(layouts: Sequence[Layout], runs: int, *, saved: bool) -> None:
    names = {name for layout in layouts for name in layout}
    sizes = [runs * max(nbytes(layout.get(name)) for layout in layouts) for name in names]
    advice = "lower seeds, the size of the grid or the number of records (see record_every)."
    if sum(sizes) > host_bytes() / 2:
        raise ValueError(
            f"The results would take {readable(sum(sizes))}, over half of this machine's "
            f"{readable(host_bytes())}: {advice}"
        )
    if saved and max(sizes) > results.MAX_VARIABLE_BYTES:
        raise ValueError(
            f"One variable would take {readable(max(sizes))}, and results.nc holds "
            f"{readable(results.MAX_VARIABLE_BYTES)} of each: {advice}"
        )
