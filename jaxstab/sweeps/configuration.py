"""A sweep's configuration as plain JSON, and the name of its default output directory."""

import functools
import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from jaxstab.numerics.description import SWEPT, Fields, describe, digest
from jaxstab.numerics.protocols import ROLES
from jaxstab.sweeps import migrations
from jaxstab.sweeps.grid import Axis, Parts, field_names

DType = Literal["float32", "float64"]


def draws(root_seed: int, dtype: str) -> dict[str, Any]:
    """Return the settings that decide a seed's results, besides the three parts."""
    usual = jax.threefry_partitionable.value
    settings = {"root_seed": root_seed, "dtype": dtype}
    return settings if usual else settings | {"jax_threefry_partitionable": False}


def configuration(
    parts: Parts, axes: Sequence[Axis], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Describe, as JSON, everything that decides a seed's results: parts, axes and `settings`."""

    def described(position: int, part: Any) -> Any:
        fields = describe(part)
        swept = [axis.field[1] for axis in axes if axis.field[0] == position]
        fields.update({name: SWEPT for name in swept if name in field_names(part)})
        return fields

    config = {
        role: SWEPT if isinstance(part, Mapping) else described(position, part)
        for position, (role, part) in enumerate(zip(ROLES, parts, strict=True))
    }
    grid = {
        axis.name: axis.map_values(functools.partial(described, axis.field[0]))
        if axis.replaces_part
        else describe(axis.values)
        for axis in axes
    }
    return config | {"over": grid, "axes": list(grid), **settings}


def find_default_directory(parent: Path, name: str, config: Mapping[str, Any]) -> Path:
    """Return the directory in `parent` for this configuration: `name`, then its fingerprint.

    If only a directory with an earlier release's fingerprint exists, it is returned instead.
    """
    current = parent / f"{name}-{fingerprint(config)}"
    for path in () if current.exists() else sorted(parent.glob(f"{glob.escape(name)}-*")):
        functions = migrations.read_bytecode_descriptions(path)
        if functions and path.name == f"{name}-{fingerprint(config, functions)}":
            return path
    return current


def fingerprint(config: Mapping[str, Any], functions: Mapping[str, Any] | None = None) -> str:
    """Return a short hash of a configuration.

    Fields at their defaults are left out, so that adding a field to a class renames no directory.
    `functions` maps function names to the descriptions to hash in place of those in `config`.
    """

    def select_hashed(value: Any) -> Any:
        if isinstance(value, list):
            return [select_hashed(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"function"}:
            return (functions or {}).get(value["function"], value)
        omitted = migrations.get_unhashed_keys(config)
        if isinstance(value, Fields):
            at_default = {name for name, x in value.defaults.items() if value.get(name) == x}
            omitted |= at_default - set(migrations.ALWAYS_HASHED.get(value["class"], "").split())
        return {name: select_hashed(x) for name, x in value.items() if name not in omitted}

    return digest(select_hashed(config))[:10]
