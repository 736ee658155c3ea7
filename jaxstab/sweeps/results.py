"""Results as an xarray Dataset, and as a netCDF file."""

import functools
import importlib.metadata
import json
import os
import platform
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxstab.numerics.solution import Status
from jaxstab.numerics.version import __version__
from jaxstab.sweeps.grid import ALGORITHM, Axis, Variant

FORMAT_VERSION = 1
# What SciPy's netCDF writer can hold in one variable.
MAX_VARIABLE_BYTES = 2**31 - 4
_UNESCAPED = "unescaped_name"
_LIBRARIES = ("jax", "jaxlib", "numpy", "optax", "xarray")


def labeled(
    variant: Variant, arrays: Mapping[str, np.ndarray], axes: Sequence[Axis], seeds: int
) -> xr.Dataset:
    """Label one program's arrays with its traced axes, the seeds and the study's axes.

    The results are repeated along any traced axis that the variant ignores.
    """
    study, algorithm, problem = variant.parts
    study_axes = study.coordinates(algorithm, problem)
    shared = {axis.name: axis.labels() for axis in variant.axes} | {"seed": np.arange(seeds)}
    labels = {}
    for name, array in arrays.items():
        if name in {axis.name for axis in axes}:
            raise ValueError(
                f"{name!r} is both a result and a key of over: write the key as 'problem.{name}', "
                f"'algorithm.{name}' or 'study.{name}'."
            )
        coordinates = shared | dict(study_axes.get(name, {}))
        if len(coordinates) != array.ndim:
            raise ValueError(
                f"{type(study).__name__}.coordinates must name the "
                f"{array.ndim - len(shared)} axes of {name!r}."
            )
        labels[name] = {
            dim: np.arange(size) if values is None else values
            for (dim, values), size in zip(coordinates.items(), array.shape, strict=True)
        }
    ignored = {a.name: a.labels() for a in axes if a.traced and a.name not in shared}
    dataset = _build_dataset(arrays, labels)
    return dataset.expand_dims(ignored) if ignored else dataset


def _build_dataset(
    arrays: Mapping[str, np.ndarray], labels: Mapping[str, Mapping[str, np.ndarray]]
) -> xr.Dataset:
    """Label each array's axes. Alignment is slow, so it is done only if an axis's labels vary."""
    pairs = [pair for array_labels in labels.values() for pair in array_labels.items()]
    coordinates = dict(pairs)
    if all(np.array_equal(values, coordinates[dim]) for dim, values in pairs):
        return xr.Dataset({k: (list(labels[k]), x) for k, x in arrays.items()}, coordinates)
    return xr.Dataset({k: xr.DataArray(x, list(labels[k].items())) for k, x in arrays.items()})


def blank(dtype: np.dtype) -> Any:
    """Return the fill value for a missing result: NaN, False or -1, by dtype."""
    return {"f": np.nan, "b": False}.get(dtype.kind, -1)


def combined(pieces: Sequence[xr.Dataset], axes: Sequence[Axis]) -> xr.Dataset:
    """Concatenate the programs' results along the untraced axes, padding shapes with `blank`."""
    fill = {name: blank(x.dtype) for piece in pieces for name, x in piece.items()}
    for axis in reversed([axis for axis in axes if not axis.traced]):
        size, labels = len(axis.values), xr.DataArray(axis.labels(), dims=axis.name, name=axis.name)
        pieces = [
            xr.concat(pieces[start : start + size], labels, join="outer", fill_value=fill)
            for start in range(0, len(pieces), size)
        ]
    return pieces[0].transpose(*(axis.name for axis in axes), "seed", ...)


def by_program(texts: Sequence[str], axes: Sequence[Axis]) -> str:
    """Join the programs' texts, as in "TD: lanes; LSTD: solve", or return the one that all share.

    `texts` is in row-major order over the axes that are not traced. Empty ones are left out.
    """
    fixed = [axis for axis in axes if not axis.traced]
    grid = np.reshape(texts, [len(axis.values) for axis in fixed])
    varying = [k for k in range(grid.ndim) if (grid != grid.take([0], k)).any()]

    def label(k: int, index: int) -> str:
        name = "" if fixed[k].field == ALGORITHM else f"{fixed[k].name}="
        return f"{name}{fixed[k].labels()[index]}"

    entries = {", ".join(label(k, at[k]) for k in varying): x for at, x in np.ndenumerate(grid)}
    return "; ".join(f"{where}: {x}" if where else str(x) for where, x in entries.items() if x)


def attributes(config: Mapping[str, Any], device: str) -> dict[str, Any]:
    """Return the attributes that record how a result was made."""
    return {
        "format_version": FORMAT_VERSION,
        "study": config["study"]["class"],
        "configuration": json.dumps(config),
        "versions": _describe_versions(),
        "device": device,
        "statuses": " ".join(f"{status.value}={status.name}" for status in Status),
    }


@functools.cache
def _describe_versions() -> str:
    versions = {"jaxstab": __version__, "python": platform.python_version()}
    return json.dumps(versions | {name: importlib.metadata.version(name) for name in _LIBRARIES})


def save(runs: xr.Dataset, path: Path) -> None:
    """Write a netCDF 3 file. A name that is not ASCII is escaped, and kept in an attribute."""
    names = [str(name) for name in runs.variables if not str(name).isascii()]
    runs = runs.copy()
    for name in names:
        runs[name].attrs[_UNESCAPED] = name
    escaped = {name: "_" + urllib.parse.quote(name, safe="") for name in names}
    runs.rename(escaped).to_netcdf(path, engine="scipy")


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a `results.nc`, or the one in a directory, into memory."""
    file = Path(path)
    file = file / "results.nc" if file.is_dir() else file
    with file.open("rb") as stream:
        try:
            runs = xr.load_dataset(stream, engine="scipy")
        except (TypeError, ValueError, IndexError, KeyError) as error:
            raise ValueError(f"{file} is not a jaxstab results file, or is cut short.") from error
    if "format_version" not in runs.attrs:
        raise ValueError(f"{file} is a netCDF file, but jaxstab did not write it.")
    version = runs.attrs["format_version"] = int(runs.attrs["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{file} has format {version}, and this jaxstab reads {FORMAT_VERSION}: upgrade it."
        )
    escaped = [(name, x) for name, x in runs.variables.items() if _UNESCAPED in x.attrs]
    runs = runs.rename({name: x.attrs.pop(_UNESCAPED) for name, x in escaped})
    return runs[sorted(map(str, runs.data_vars))]
