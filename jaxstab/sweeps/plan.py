"""Cutting one program's share of a sweep into chunks that fit in memory."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab.algorithms.least_squares import is_closed_form
from jaxstab.engine.backends.choice import IN_LANES, backends_in, fallbacks_in
from jaxstab.numerics import compiler
from jaxstab.numerics.context import Tuning
from jaxstab.numerics.memory import readable
from jaxstab.numerics.programs import LAPACK, calls_host, operations
from jaxstab.sweeps import executables, memory
from jaxstab.sweeps.devices import Devices
from jaxstab.sweeps.grid import Variant, checked_values
from jaxstab.sweeps.program import NO_SEED, as_argument, run_chunk

# Seeds per device in a chunk, when seeds run sequentially. A small number balances the threads and
# loses little to a crash. A fixed one means that a new number of seeds needs no compilation.
_SEEDS_IN_TURN = 16
# For a built-in study of a closed form within `_SMALL_BYTES`, where a call's overhead matters.
_SMALL_SEEDS_IN_TURN, _SMALL_BYTES = 64, 2**25
# On a CPU a larger chunk is no faster.
_CPU_CHUNK_BYTES = 2**29
# The share of a device's memory that one run may take. Python and JAX need the rest.
_USABLE = 0.9

# The shape and type of each result of one run.
Layout = dict[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some seeds on a block of the grid that starts at index `corner` and has this `shape`."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    seeds: np.ndarray
    # The back ends that compute the chunk. Files of release 0.2 and earlier do not record them.
    backends: tuple[str, ...] = ("unrecorded",)
    # The kernel's reasons for refusing the chunk's runs, if it did.
    fallbacks: tuple[str, ...] = ()

    @property
    def block(self) -> tuple[slice, ...]:
        """The chunk's part of the grid."""
        return tuple(slice(a, a + n) for a, n in zip(self.corner, self.shape, strict=True))

    @property
    def runs(self) -> int:
        """The number of runs: grid points times seeds."""
        return math.prod(self.shape) * len(self.seeds)


class _Analysis(NamedTuple):
    """What a plan reads from a traced program."""

    peak_bytes: int
    batches_lapack: bool
    calls_host: bool
    backends: tuple[str, ...]
    fallbacks: tuple[str, ...]


# Walking a program takes longer than a GPU takes to run it, so each is walked only once.
_analyses: weakref.WeakKeyDictionary[Any, _Analysis] = weakref.WeakKeyDictionary()


def _analyze(jaxpr: Any) -> _Analysis:
    if jaxpr not in _analyses:
        _analyses[jaxpr] = _Analysis(
            memory.peak_bytes(jaxpr),
            _batches_lapack(jaxpr),
            calls_host(jaxpr),
            backends_in(jaxpr),
            fallbacks_in(jaxpr),
        )
    return _analyses[jaxpr]


def _batches_lapack(jaxpr: Any) -> bool:
    """Whether a program factors batches of matrices, which can deadlock if several run at once."""
    return any(
        eqn.primitive.name in LAPACK and math.prod(eqn.invars[0].aval.shape[:-2]) > 1
        for eqn in operations(jaxpr)
    )


class _Design(NamedTuple):
    """What a plan decides from a traced program."""

    shape: tuple[int, ...]
    batch: int
    # The most seeds of a chunk. The rest of the compiled `batch` is padding.
    seed_count: int
    threads: int
    backends: tuple[str, ...]
    fallbacks: tuple[str, ...]
    layout: Layout


class Plan:
    """The largest chunk shape that fits in memory, and a variant's program traced for that shape.

    Every chunk is padded to that shape, so all share one compilation.
    """

    def __init__(
        self,
        variant: Variant,
        devices: Devices,
        tuning: Tuning,
        *,
        seeds: int,
        root_seed: int,
        chunk_size: int | None,
        max_memory: float | None,
    ) -> None:
        parts, axes, self._devices = variant.parts, variant.axes, devices
        self._static = tuple(axis.field for axis in axes), tuning, devices.mesh
        self._values = [checked_values(parts, axis) for axis in axes]
        self._arguments = devices.put((tuple(map(as_argument, parts)), np.uint32(root_seed)))
        self.grid = tuple(len(values) for values in self._values)

        available = devices.least(int(max_memory or memory.device_bytes(devices.local) / 2))
        threads = devices.threads() if tuning.sequential else 1
        budget = available // threads
        if devices.local.platform == "cpu" and max_memory is None:
            budget = min(budget, _CPU_CHUNK_BYTES)
        batch = -(-(chunk_size or seeds) // devices.count)
        if in_turn := tuning.sequential and chunk_size is None:
            is_quick = is_closed_form(parts[1]) and type(parts[0]).__module__.startswith("jaxstab.")
            batch = _SMALL_SEEDS_IN_TURN if is_quick else _SEEDS_IN_TURN
        arguments = (self._arguments[0], self._values, self._arguments[1], np.int32(0))
        options = self._static, batch, available, threads
        self._name: str | None = None  # Set last, so that a refused program is not stored.
        name = executables.get_name(parts, arguments, options, list(devices.mesh.devices))
        if stored := name and executables.load(name, arguments, devices.local):
            self._design, self.compiled = stored
            return
        shape, batch, needed = self._shrink_to_budget(batch, budget, tuning.sequential)
        _, batches_lapack, on_host, backends, fallbacks = _analyze(self._traced.jaxpr)
        threads = 1 if batches_lapack else max(1, min(threads, available // max(needed, 1)))
        results = self._traced.out_info.items()
        layout = {k: jax.ShapeDtypeStruct(x.shape[len(shape) + 1 :], x.dtype) for k, x in results}
        filled = min(batch, _SEEDS_IN_TURN) if in_turn and needed > _SMALL_BYTES else batch
        # A rollout on the host is so slow that each seed is worth saving, and showing on the bar.
        filled = 1 if in_turn and on_host else filled
        sizes = batch * devices.count, filled * devices.count
        self._design = _Design(shape, *sizes, threads, backends, fallbacks, layout)
        self._check_room(needed, memory.device_bytes(devices.local))
        self._name = name

    @property
    def threads(self) -> int:
        """How many chunks to run at once."""
        return self._design.threads

    def _check_room(self, needed: int, limit: int) -> None:
        """Raise if a chunk cannot fit in the device's `limit` bytes.

        The estimate `needed` ignores fusion, so near the limit the compiler's figure replaces it.
        """
        if limit / 2 < needed <= 4 * limit and (usage := self.compiled.memory_analysis()):
            needed = usage.temp_size_in_bytes + usage.output_size_in_bytes
        if needed > _USABLE * limit:
            raise ValueError(
                f"A single run needs about {readable(needed)}, and the limit is "
                f"{readable(_USABLE * limit)} of the device's {readable(limit)}: lower the number "
                "of samples, features or updates."
            )

    def _shrink_to_budget(
        self, batch: int, budget: int, sequential: bool
    ) -> tuple[tuple[int, ...], int, int]:
        """Shrink the chunk until it fits or is one run. Return its shape, seeds and bytes."""
        shape = list(self.grid)
        while True:
            self._trace(tuple(shape), batch * self._devices.count)
            needed = _analyze(self._traced.jaxpr).peak_bytes
            excess = math.ceil(needed / budget)
            # Seeds that run sequentially share working memory, so fewer only shrinks the results.
            results = sum(map(memory.nbytes, self._traced.out_info.values())) / self._devices.count
            if excess > 1 and batch > 1 and (not sequential or results > budget / 8):
                batch = -(-batch // excess)
            elif excess > 1 and max(shape, default=1) > 1:
                longest = int(np.argmax(shape))
                shape[longest] = -(-shape[longest] // excess)
            else:
                return tuple(shape), batch, needed

    def _trace(self, shape: tuple[int, ...], batch: int) -> None:
        seeds = jax.ShapeDtypeStruct(
            (batch,), np.int32, sharding=self._devices.sharding(split=True)
        )
        parts, root = self._arguments
        values = self._block((0,) * len(shape), shape)
        self._traced = run_chunk.trace(*self._static, parts, values, root, seeds)

    def _block(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        """Return each axis's values for the chunk at `corner`, padded by repeating the last."""
        blocks = zip(self._values, corner, shape, strict=True)
        return self._devices.put([v.take(range(a, a + n), mode="clip") for v, a, n in blocks])

    def layout(self) -> Layout:
        """Return the shape and dtype of each result of one run."""
        return self._design.layout

    def chunks(self, done: np.ndarray) -> Iterator[Chunk]:
        """Yield chunks that cover every run not yet `done`, evenly sized to balance the threads."""
        sizes = list(zip(self.grid, self._design.shape, strict=True))
        for corner in itertools.product(*(range(0, whole, step) for whole, step in sizes)):
            shape = tuple(min(n, whole - a) for a, (whole, n) in zip(corner, sizes, strict=True))
            block = done[Chunk(corner, shape, np.arange(0)).block]
            seeds = np.flatnonzero(~block.reshape(-1, done.shape[-1]).all(0))
            rounds = -(-len(seeds) // (self._design.seed_count * self.threads))
            if rounds:
                pieces = np.array_split(seeds, min(rounds * self.threads, len(seeds)))
                for piece in pieces:
                    yield Chunk(corner, shape, piece, self._design.backends, self._design.fallbacks)

    @functools.cached_property
    def compiled(self) -> Any:
        """The compiled program, which JAX caches for later sweeps of the same shape."""
        light = bool(self._design.backends) and set(self._design.backends) <= IN_LANES
        options = compiler.options(self._devices.local.platform, light=light)
        if self._name is None:
            return self._traced.lower().compile(options)
        device = self._devices.local
        return executables.compile_and_save(self._name, self._design, self._traced, options, device)

    def run(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Compute a chunk, and return its results on the host, without their padding."""
        # Seeds go to the devices round-robin, so that the padding is spread evenly over them.
        dealt = (
            np.arange(self._design.batch)
            .reshape(self._devices.count, -1)
            .T.ravel()[: len(chunk.seeds)]
        )
        seeds = np.full(self._design.batch, NO_SEED, np.int32)
        seeds[dealt] = chunk.seeds
        parts, root = self._arguments
        padded = self._devices.put(seeds, split=True)
        results = self._devices.get(
            self.compiled(parts, self._block(chunk.corner, self._design.shape), root, padded)
        )
        # A slice makes no copy.
        seed_index = dealt if self._devices.count > 1 else slice(len(dealt))
        kept = (*map(slice, chunk.shape), seed_index)
        return {name: array[kept] for name, array in results.items()}
