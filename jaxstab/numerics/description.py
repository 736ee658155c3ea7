"""Describing any setting as plain JSON.

User-defined code is only named, and marked with `CODE`. A `TracedRun` identifies what it computes.
"""

import contextlib
import copyreg
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxstab.numerics.record import DIGEST_ONLY, is_off

# The key that marks a user-defined class or function.
CODE = "@code"
# The key, in a log's description, for a digest of its ratios and of its rows' order within their
# episodes.
SEQUENCE = "@ratios and order"
# The key, in the description of a log with a simulator, for a digest of what a policy needs to act.
ACTING = "@observation transform and actions"
# The description of a field that an axis sets.
SWEPT = "swept"

# A larger array is stored as its shape and a digest.
_MAX_LISTED = 1000
_MAX_DEPTH = 60
# A function that one of these modules exports is identified by its name alone.
_BUILT_IN = ("jaxstab", "optax", "jax.nn", "jax.numpy")


class Fields(dict[str, Any]):
    """An object's class and fields, with the fields' `defaults`.

    A stored description that lacks a field is read as having that field's default.
    """

    defaults: Mapping[str, Any] = types.MappingProxyType({})


class _Items(list[Any]):
    """The items of a user-defined list or tuple subclass, whose methods count as code."""


class _Name(str):
    """The name of a class, a module, or an overly nested value's type. It counts as code."""


def describe(value: Any, ancestors: tuple[Any, ...] = ()) -> Any:
    """Return `value` as JSON. `ancestors` lists the values that enclose it, to detect cycles."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if any(value is outer for outer in ancestors):
        return getattr(value, "__name__", type(value).__name__)
    if len(ancestors) > _MAX_DEPTH:
        return _Name(type(value).__name__)
    ancestors = (*ancestors, value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _describe_array(value, ancestors)
    if isinstance(value, list | tuple):
        items = [describe(item, ancestors) for item in value]
        return items if _is_built_in(type(value)) else _Items(items)
    if isinstance(value, Mapping):
        entries = {str(name): describe(item, ancestors) for name, item in value.items()}
        return entries if _is_built_in(type(value)) else entries | {CODE: {}}
    if isinstance(value, type | types.ModuleType):
        return _Name(value.__name__)
    if isinstance(value, functools.partial):
        return describe(
            {"function": value.func, "arguments": [value.args, value.keywords]}, ancestors
        )
    if isinstance(value, types.MethodType):
        return describe({"function": value.__func__, "of": value.__self__}, ancestors)
    if inspect.isfunction(value) or (
        hasattr(value, "__wrapped__") and not dataclasses.is_dataclass(value)
    ):
        return _describe_function(value, ancestors)
    return _describe_object(value, ancestors)


def code_in(described: Any, path: str = "") -> list[str]:
    """Return the paths of the outermost settings that hold code, like "algorithm.value.apply"."""
    if isinstance(described, _Items | _Name) or (isinstance(described, dict) and CODE in described):
        return [path]
    if isinstance(described, dict) and "function" not in described:
        return [x for k, v in described.items() for x in code_in(v, f"{path}.{k}".lstrip("."))]
    items = list(described.values()) if isinstance(described, dict) else described
    return [path] if isinstance(items, list) and any(map(code_in, items)) else []


def digest(value: Any) -> str:
    """Return the SHA-256 of bytes or JSON, without empty `CODE` marks. Stored files hold these."""
    if not isinstance(value, bytes):
        text = json.dumps(value, sort_keys=True)
        value = text.replace(f'"{CODE}": {{}}, ', "").encode()
    return hashlib.sha256(value).hexdigest()


def _describe_array(value: Any, ancestors: tuple[Any, ...]) -> Any:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= _MAX_LISTED:
        return describe(array.tolist(), ancestors)
    content = describe(array.tolist(), ancestors) if array.dtype.hasobject else array.tobytes()
    return {"shape": list(array.shape), "sha256": digest(content)}


def _describe_object(value: Any, ancestors: tuple[Any, ...]) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else None
    state = _get_state(value) if fields is None else _get_field_values(value)
    if state is None:
        return {"class": type(value).__name__, CODE: {}}
    described = Fields({"class": type(value).__name__} | describe(state, ancestors))
    for name in (field.name for field in fields or () if field.metadata == DIGEST_ONLY):
        mark: dict[str, Any] = {CODE: {}} if code_in(described[name]) else {}
        described[name] = described[name] and {"sha256": digest(described[name])} | mark
    if not _is_built_in(type(value)):
        described[CODE] = {}
    described.defaults = {
        field.name: describe(field.default, ancestors)
        for field in fields or ()
        if field.default is not dataclasses.MISSING and not field.metadata.get("derived")
    }
    return described


def _get_field_values(record: Any) -> dict[str, Any]:
    fields = (x for x in dataclasses.fields(record) if not x.metadata.get("derived"))
    values = {x.name: v for x in fields if not is_off(x, v := getattr(record, x.name))}
    return values | getattr(record, "_described_apart", dict)()


def _get_state(value: Any) -> dict[str, Any] | None:
    """Return an object's contents, or None if they are unavailable.

    For most objects these are what `pickle` and `copy` would rebuild it from.
    """
    if isinstance(value, bytes | bytearray):
        return {"sha256": digest(bytes(value))}
    if isinstance(value, set | frozenset):
        return {"items": sorted(digest(describe(item)) for item in value)}
    if (pd := sys.modules.get("pandas")) and isinstance(value, pd.DataFrame | pd.Series):
        table = pd.DataFrame(value)
        columns = [(name, column.to_numpy()) for name, column in table.items()]
        return {"sha256": digest(describe([table.index.to_numpy(), columns]))}
    if isinstance(value, Path):
        files = sorted(value.rglob("*")) if value.is_dir() else [value]
        return {"path": str(value), "sha256": digest([_hash_file(f) for f in files if f.is_file()])}
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(recipe, str):
        return {"name": recipe}
    _, arguments, *rest = (list(x) if isinstance(x, Iterator) else x for x in recipe)
    plain = len(arguments) == 1 and arguments[0] is type(value) and not any(rest[1:])
    if plain and rest and (rest[0] is None or type(rest[0]) is dict):
        return rest[0] or {}
    return {"arguments": arguments, "state": rest}


def _hash_file(path: Path) -> tuple[str, str]:
    with path.open("rb") as stream:
        return str(path), hashlib.file_digest(stream, "sha256").hexdigest()


def _is_built_in(cls: type) -> bool:
    return cls in (list, tuple, dict) or cls.__module__.partition(".")[0] == "jaxstab"


def _describe_function(value: Any, ancestors: tuple[Any, ...]) -> Any:
    """Describe a function by its name.

    A user-defined one also lists the numbers that it closes over, such as a schedule's rate. They
    inform a reader, and help `Audit` to tell two such functions apart.
    """
    name = getattr(value, "__name__", "")
    exported = any(vars(sys.modules[x]).get(name) is value for x in _BUILT_IN if x in sys.modules)
    value = inspect.unwrap(value, stop=inspect.isfunction)
    if not inspect.isfunction(value):
        return describe(value, ancestors)
    if exported:
        return {"function": value.__qualname__}
    numbers = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that is not set yet.
            if isinstance(cell.cell_contents, int | float):
                numbers[name] = describe(cell.cell_contents)
    return {"function": value.__qualname__, CODE: numbers}
