"""Timing in a fresh process, and Markdown tables."""

import concurrent.futures
import contextlib
import dataclasses
import io
import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_PROCESSES = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
# A function and its arguments.
Job = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for the first call, the median later call, and each call."""

    cold: float
    warm: float
    gigabytes: float
    result: Any
    calls: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class Case:
    """A feature to time, at `size` and at ten times that.

    Attributes:
        unit: What `size` counts.
        run: Takes what `prepare` gives, and returns its results on the host.
        baselines: Other ways to do the job, or a part of it that is a floor, called like `run`.
        multiply_adds: The job's arithmetic for each unit of size, which is a floor too.
        prepare: Makes the input from the size and a temporary directory. It is not timed.
        compared: Whether all versions return a sample of one quantity, with the seeds last.
    """

    size: int
    unit: str
    run: Callable[[Any], Any]
    baselines: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    multiply_adds: float = 0
    prepare: Callable[[int, Path], Any] | None = None
    compared: bool = False


def race(
    jobs: Mapping[str, Job], repeats: int = 3, against: str | None = None
) -> dict[str, Timing]:
    """Time each job in a process of its own, so that caches and peak memory are its own too.

    The jobs take turns, so that a machine whose speed drifts treats them alike. `against` is a git
    revision, whose jaxstab runs the first job too.
    """
    with contextlib.ExitStack() as stack:
        jobs, pools = dict(jobs), {name: stack.enter_context(_process()) for name in jobs}
        if against:
            jobs[f"jaxstab {against}"] = next(iter(jobs.values()))
            pools[f"jaxstab {against}"] = stack.enter_context(_process(against))
        rounds = [
            {name: pools[name].submit(_call, *job).result() for name, job in jobs.items()}
            for _ in range(1 + repeats)
        ]
    return {name: _summary([calls[name] for calls in rounds]) for name in jobs}


def call_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, so that it leaves this one's peak memory as it is."""
    with _process() as pool:
        return pool.submit(function, *arguments).result()


def measure_here(function: Callable[..., Any], *arguments: Any, repeats: int = 3) -> Timing:
    """Time one job in this process."""
    return _summary([_call(function, *arguments) for _ in range(1 + repeats)])


@contextlib.contextmanager
def _process(revision: str | None = None) -> Iterator[concurrent.futures.Executor]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        concurrent.futures.ProcessPoolExecutor(1, context, _use_cache, (directory,)) as pool,
    ):
        if revision:
            archive = subprocess.check_output(
                ["git", "archive", "--format=zip", revision, "jaxstab"]
            )
            zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
        sys.path.insert(0, directory)  # A new process starts with this one's path.
        pool.submit(int).result()
        sys.path.remove(directory)
        yield pool


def _use_cache(directory: str) -> None:
    """A first call is timed with an empty cache of kernels."""
    os.environ["XDG_CACHE_HOME"] = directory


def _call(function: Callable[..., Any], *arguments: Any) -> Timing:
    """One call of `function`, which must return its results on the host."""
    begin = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - begin
    peak = max(resource.getrusage(x).ru_maxrss for x in _PROCESSES)
    gigabytes = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    return Timing(seconds, seconds, gigabytes, result)


def _summary(calls: Sequence[Timing]) -> Timing:
    seconds = tuple(call.warm for call in calls)
    warm = statistics.median(seconds[1:])
    return dataclasses.replace(calls[0], warm=warm, gigabytes=calls[-1].gigabytes, calls=seconds)


def multiply_add_seconds() -> float:
    """The time of one multiply-add, at the best rate of NumPy's float32 matrix product."""
    square = np.ones((3000, 3000), "f")
    return min(timeit.repeat(lambda: square @ square, number=1)) / 3000**3


def print_machine() -> None:
    """Say what the figures were measured on."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor()
    print(f"{processor}, {CORES} cores, Python {platform.python_version()}, jax {jax.__version__}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print each row as soon as it is ready."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
