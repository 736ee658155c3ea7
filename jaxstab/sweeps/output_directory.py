"""The output directory of a sweep. Using one loses no finished work and no file of the user's.

A lock, which the system frees when its process dies, keeps a second sweep out. A sweep that
overwrites another is written to a subdirectory, and is moved up once its results are complete.
"""

import contextlib
import dataclasses
import functools
import json
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import jax
import numpy as np
import xarray as xr

from jaxstab.numerics.files import PARTIAL, write_atomically
from jaxstab.numerics.version import __version__
from jaxstab.studies.study import Arrays
from jaxstab.sweeps import files, migrations, results
from jaxstab.sweeps.grid import Variant
from jaxstab.sweeps.plan import Chunk, Layout
from jaxstab.sweeps.points import Overlap, Points

FORMAT_VERSION = 2
_STAGING = ".replacement"
REMEDY = "choose another directory, or replace it with --overwrite (in Python, overwrite=True)."


class OutputDirectory:
    """A directory that this process has locked, whose stored grid points all belong to this sweep.

    Attributes:
        programs: The points of each stored program, by the index in its chunks' names.
        warnings: Messages about the directory, to show to the user.
        backup_reason: If set, `save_results` keeps a copy of the `results.nc` that it replaces.
    """

    def __init__(self, path: Path, config: Mapping[str, Any], *, staged: bool = False) -> None:
        self.path, self._config, self._root = path, config, path / _STAGING if staged else path
        self._chunks_path = self._root / "chunks"
        self._manifest_path = self._root / "configuration.json"
        self._results_path = self._root / "results.nc"
        self.programs: list[Points] = []
        self.warnings: list[str] = []
        self.backup_reason: str | None = None

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        path: Path,
        config: Mapping[str, Any],
        requested: Sequence[tuple[Variant, Points]],
        overwrite: bool,
    ) -> Iterator[Self]:
        """Lock the directory for a sweep of the `requested` programs."""
        if path.exists() and not path.is_dir():
            raise ValueError(f"The output must be a directory, but {path} is a file.")
        path.mkdir(parents=True, exist_ok=True)
        with (path / ".lock").open("a") as lock_file:
            try:
                _acquire_lock(lock_file)
            except (BlockingIOError, PermissionError):
                raise ValueError(
                    f"Another sweep is running in {path}: wait for it, or choose another directory."
                ) from None
            _commit_replacement(path)
            has_results = any(path.glob("results.nc")) or any(path.glob("chunks/chunk-*.npz"))
            if overwrite and not has_results:
                (path / "configuration.json").unlink(missing_ok=True)
                overwrite = False
            directory, staged = cls(path, config), cls(path, config, staged=True)
            try:
                if not overwrite:
                    directory._prepare(requested)
            except ValueError:
                # This may be the sweep whose overwrite was interrupted.
                with contextlib.suppress(ValueError):
                    if staged._manifest_path.exists():
                        directory = staged._prepare(requested)
                if directory is not staged:
                    raise
            if directory is not staged:
                shutil.rmtree(path / _STAGING, ignore_errors=True)
            yield staged._prepare(requested) if overwrite else directory

    def _prepare(self, requested: Sequence[tuple[Variant, Points]]) -> Self:
        result_files = [*self._chunks_path.glob("chunk-*.npz"), *self._root.glob("results.nc")]
        if result_files or self._manifest_path.exists():
            stored = self._read_programs([variant for variant, _ in requested])
            self.programs = stored if result_files else []
            self._check_included([points for _, points in requested])
        self._chunks_path.mkdir(parents=True, exist_ok=True)
        for parent in (self._root, self._chunks_path):
            for file in parent.glob(f".*{PARTIAL}"):
                file.unlink()
        return self

    def _read_programs(self, variants: Sequence[Variant]) -> list[Points]:
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
            if (version := manifest["format_version"]) <= FORMAT_VERSION:
                manifest = migrations.upgrade_manifest(manifest, variants)
                return [
                    Points(**program, digests=manifest.get("stamps", {}).get(str(index)))
                    for index, program in enumerate(manifest["programs"])
                ]
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            raise self.make_error("its configuration.json is missing, damaged or foreign") from None
        raise self.make_error(f"a newer jaxstab wrote it, in format {version}")

    def _check_included(self, requested: Sequence[Points]) -> None:
        """Raise if a stored program has a point that is not requested, and say how it differs."""
        for program in self.programs:
            included = np.zeros(program.shape, bool)
            for overlap in filter(None, map(program.find_overlap, requested)):
                included[overlap.stored] = True
            if not included.all():
                similar = requested
                for role in "algorithm", "problem":
                    kind = program.settings[role].get("class")
                    similar = [
                        x for x in similar if x.settings[role].get("class") == kind
                    ] or similar
                raise self.make_error("; ".join(program.list_differences(similar)[:5]))

    def make_error(self, reason: str) -> ValueError:
        """Return the error for a directory that this sweep may not use."""
        return ValueError(f"{self.path} holds another sweep ({reason}): {REMEDY}")

    def register_program(self, points: Points) -> int:
        """Return the index of the program for these points, and record it if it is new."""
        entry = json.dumps(dataclasses.astuple(points))
        for index, program in enumerate(self.programs):
            if json.dumps(dataclasses.astuple(program)) == entry:
                return index
        self.programs.append(points)
        self._write_manifest()
        return len(self.programs) - 1

    def _write_manifest(self, **entries: Any) -> None:
        programs = [{"settings": x.settings, "axes": x.axes} for x in self.programs]
        if digests := {index: x.digests for index, x in enumerate(self.programs) if x.digests}:
            entries["stamps"] = digests
        manifest = {"format_version": FORMAT_VERSION, "configuration": self._config}
        text = json.dumps(manifest | {"programs": programs, **entries}, indent=1)
        write_atomically(self._manifest_path, lambda partial: partial.write_text(text))

    def save_chunk(self, program_index: int, chunk: Chunk, arrays: Arrays) -> None:
        """Write a finished chunk of a program."""
        name = f"chunk-{program_index}-{uuid.uuid4().hex}.npz"
        files.write_chunk(self._chunks_path / name, chunk, arrays)

    def read_chunks(
        self, program_index: int, requested: Points
    ) -> Iterator[tuple[Overlap, Chunk, Arrays]]:
        """Yield each chunk of a program that has `requested` points: those, it, and its results.

        Damaged files are deleted.
        """
        overlap = self.programs[program_index].find_overlap(requested)
        assert overlap is not None
        for file in self._chunks_path.glob(f"chunk-{program_index}-*.npz"):
            if (loaded := files.read_chunk(file)) is None:
                file.unlink()
                continue
            chunk, arrays = loaded
            if (shared := overlap.restrict(chunk.corner, chunk.shape)) is not None:
                yield shared, chunk, arrays

    @functools.cached_property
    def seed_counts(self) -> dict[str, int]:
        """The counts `seeds` and `search_seeds` that `results.nc` records, by name.

        A file that cannot be read is renamed and counts as absent.
        """
        if not self._results_path.exists():
            return {}
        try:
            attributes = results.load(self._results_path).attrs
        except ValueError as error:
            backup = self._results_path.rename(self.path / f"unreadable-{uuid.uuid4().hex[:8]}.nc")
            self.warnings.append(f"{error} It is kept as {backup}.")
            return {}
        settings = json.loads(attributes["configuration"]) | attributes
        return {name: int(settings[name]) for name in ("seeds", "search_seeds") if name in settings}

    def check_seed_count(self, name: str, count: int) -> None:
        """Refuse to replace `results.nc` by a result with fewer seeds."""
        if (stored_count := self.seed_counts.get(name, 0)) > count:
            raise ValueError(
                f"{self.path} holds {stored_count} {name.replace('_', ' ')}, which {count} would "
                f"replace: {REMEDY}"
            )

    def save_results(
        self,
        runs: xr.Dataset,
        layouts: Sequence[Layout] = (),
        cache_keys: Sequence[str | None] = (),
    ) -> None:
        """Write `results.nc`, and record the layouts and trace cache keys for `read_layouts`."""
        if self.backup_reason and self._results_path.exists():
            backup = self.path / f"earlier-{uuid.uuid4().hex[:8]}.nc"
            write_atomically(backup, functools.partial(shutil.copyfile, self._results_path))
            self.warnings.append(
                f"{self.path} {self.backup_reason}, so its earlier results are kept as {backup}."
            )
        self._write_manifest(
            version=__version__,
            seeds=runs.sizes.get("seed"),
            layouts=[{k: [x.shape, x.dtype.name] for k, x in each.items()} for each in layouts],
            **({"editions": cache_keys} if any(cache_keys) else {}),
        )
        write_atomically(self._results_path, functools.partial(results.save, runs))
        _commit_replacement(self.path)


def _commit_replacement(path: Path) -> None:
    """Move a finished sweep up from the staging directory. It is safe to kill and to repeat."""
    staging, chunks = path / _STAGING, path / "chunks"
    if not (staging / "results.nc").exists():
        return
    if (manifest := staging / "configuration.json").exists():
        for file in [*chunks.glob("chunk-*.npz"), files.find_figure_path(path)]:
            file.unlink(missing_ok=True)
        manifest.replace(path / manifest.name)
    chunks.mkdir(exist_ok=True)
    for file in list(staging.glob("chunks/chunk-*.npz")):
        file.replace(chunks / file.name)
    (staging / "results.nc").replace(path / "results.nc")
    shutil.rmtree(staging)


def read_layouts(
    path: Path, config: Mapping[str, Any], seeds: int, cache_keys: Sequence[str | None]
) -> list[Layout]:
    """Return each program's stored layout, so that repeating a sweep needs no `Plan`.

    The list is empty unless this release has finished exactly this sweep in the directory.
    """
    try:
        manifest = json.loads((path / "configuration.json").read_bytes())
        if manifest.get("editions", [None] * len(cache_keys)) != cache_keys:
            return []
        stored = manifest["version"], manifest["seeds"], json.dumps(manifest["configuration"])
        return [
            {name: jax.ShapeDtypeStruct(*x) for name, x in layout.items()}
            for layout in manifest["layouts"]
            if stored == (__version__, seeds, json.dumps(config))
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def _acquire_lock(file: IO[str]) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
