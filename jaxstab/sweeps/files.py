"""The files of an output directory, which are written atomically and checked when they are read."""

import io
import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxstab.numerics.files import write_atomically
from jaxstab.studies.study import Arrays
from jaxstab.sweeps import migrations
from jaxstab.sweeps.plan import Chunk


def write_chunk(path: Path, chunk: Chunk, results: Mapping[str, np.ndarray]) -> None:
    """Save a chunk and its results as an npz file."""
    arrays: dict[str, Any] = {f"result.{name}": array for name, array in results.items()}
    arrays["backends"] = np.array(chunk.backends, str)
    arrays["fallbacks"] = np.array(chunk.fallbacks, str)

    def write(partial: Path) -> None:
        with partial.open("wb") as stream:
            np.savez(stream, corner=np.array(chunk.corner, int), seeds=chunk.seeds, **arrays)

    write_atomically(path, write)


def read_chunk(path: Path) -> tuple[Chunk, Arrays] | None:
    """A chunk and its results, or None if the file is damaged in any way."""
    data = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Reading a member verifies its checksum. No checksum covers the list of members, so
            # its length is compared with the count in the zip's end-of-central-directory record.
            members = {name: archive.read(name) for name in archive.namelist()}
        if len(members) != int.from_bytes(data[-12:-10], "little"):
            return None
        arrays = {name[:-4]: np.load(io.BytesIO(member)) for name, member in members.items()}
        arrays = {**migrations.CHUNK_DEFAULTS, **arrays}
        corner, seeds = tuple(arrays.pop("corner").tolist()), arrays.pop("seeds")
        backends = tuple(map(str, arrays.pop("backends")))
        fallbacks = tuple(map(str, arrays.pop("fallbacks")))
        results = {name.removeprefix("result."): array for name, array in arrays.items()}
        shape = next(iter(results.values())).shape[: len(corner)]
        return Chunk(corner, shape, seeds, backends, fallbacks), results
    except Exception:
        return None


def find_figure_path(directory: Path) -> Path:
    """Return `figure.png`, or if that is a file of the user's, `figure-2.png` and so on."""
    names = itertools.chain(["figure.png"], (f"figure-{k}.png" for k in itertools.count(2)))
    paths = (directory / name for name in names)
    return next(path for path in paths if not path.exists() or _is_own_figure(path))


def write_figure(path: Path, figure: Any) -> None:
    """Save a matplotlib figure as a PNG whose metadata identify it as jaxstab's."""
    metadata = {"Software": "jaxstab"}
    write_atomically(path, lambda partial: figure.savefig(partial, format="png", metadata=metadata))


def _is_own_figure(path: Path) -> bool:
    try:
        png = path.read_bytes()
    except OSError:
        return False
    return b"tEXtSoftware\0jaxstab" in png or migrations.is_format_1_figure(png, path.parent)
