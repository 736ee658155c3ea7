"""Logs that come as records: JSON lines, and lists of steps, batches or episodes."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxstab.log_io.columns import USUAL_NAMES, is_usual
from jaxstab.log_io.delimited import decoding
from jaxstab.log_io.layouts import ArrayTable, numbered
from jaxstab.log_io.source import check_size

_MUSHROOM = ("state", "action", "reward", "next_state", "absorbing", "last")
_GYM_LIMIT = "TimeLimit.truncated"
_ARRAY = list | tuple | np.ndarray


def read_json_lines(name: str, files: list[Path], encoding: str) -> Iterator[tuple[str, Any]]:
    """The location and the record of each line that is not blank."""

    def lines() -> Iterator[tuple[Path, int, str]]:
        for path in files:
            with decoding(path.name, encoding), path.open(encoding=encoding) as file:
                yield from ((path, i, x) for i, x in enumerate(file, 1) if not x.isspace())

    for count, _ in enumerate(lines(), 1):
        check_size(name, count)
    for path, number, line in lines():
        try:
            record = json.loads(line.lstrip("\N{BYTE ORDER MARK}"))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number} of {path.name} is not a whole JSON record ({error.msg}): write one "
                "record to a line, without indentation."
            ) from error
        yield f"line {number}" + (f" of {path.name}" if len(files) > 1 else ""), record


def flatten_records(name: str, records: Iterable[tuple[str, Any]]) -> ArrayTable:
    """Join (location, record) pairs into columns. A record is a step, a batch or an episode."""
    columns: dict[str, Any] = {}
    locations, offsets, sizes, total = [], [], [], 0
    for location, record in records:
        locations.append(location)
        offsets.append(total)
        for size, batch in _split_batches(f"The record at {location} of {name}", record):
            check_size(name, total + size)
            columns |= {key: [None] * total for key in batch if key not in columns}
            for key, cells in columns.items():
                cells.extend(batch[key] if key in batch else itertools.repeat(None, size))
            total += size
        sizes.append(total - offsets[-1])
    if not total:
        raise ValueError(f"{name} has no rows.")
    if any(is_usual(key, ["truncated"]) for key in columns) or not any(columns.get(_GYM_LIMIT, ())):
        columns.pop(_GYM_LIMIT, None)
    for key, cells in columns.items():
        # Some libraries wrap each id and each action in an array of one.
        if all(isinstance(cell, _ARRAY) and len(cell) == 1 for cell in cells):
            columns[key] = [cell[0] for cell in cells]
    if max(sizes) > 1 and not any(
        is_usual(key, [*USUAL_NAMES["episode"], "epsid"]) for key in columns
    ):
        # A record may or may not be an episode, so its number is only one more unused column.
        columns.setdefault("record_id", np.repeat(np.arange(len(locations)), sizes))

    def locate_row(row: int) -> str:
        i = int(np.searchsorted(offsets, row, "right")) - 1
        return locations[i] + (f", step {row - offsets[i]}" if sizes[i] > 1 else "")

    return ArrayTable(columns, locate_row)


def _split_batches(where: str, record: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """A record as tables: the number of rows of each, and its columns."""
    if isinstance(record, list | tuple) and all(isinstance(x, Mapping) for x in record):
        record = {"steps": record}
    elif isinstance(record, list | tuple) and len(record) == len(_MUSHROOM):
        record = dict(zip(_MUSHROOM, record, strict=True))
        yield 1, _columns(where, record, None)
        return
    if not isinstance(record, Mapping):
        raise ValueError(f"{where} must be a dict, or MushroomRL's ({', '.join(_MUSHROOM)}).")
    if isinstance(agents := record.get("policy_batches"), Mapping):
        if len(agents) != 1:
            raise ValueError(f"{where} holds the batches of {len(agents)} policies: keep one.")
        yield from _split_batches(where, *agents.values())
    elif isinstance(steps := record.get("steps"), Iterable) and not isinstance(steps, str):
        shared = {
            key: x for key, x in record.items() if isinstance(x, str | bytes | int | np.generic)
        }
        for step in [steps] if isinstance(steps, Mapping) else steps:
            yield from _split_batches(
                where, shared | dict(step) if isinstance(step, Mapping) else step
            )
    else:
        # A batch has a list of rewards, where a step has one.
        rewards = [x for key, x in record.items() if is_usual(str(key), USUAL_NAMES["reward"])]
        decisive = rewards or [x for x in record.values() if not isinstance(x, str)]
        listed = decisive and all(isinstance(x, _ARRAY) and getattr(x, "ndim", 1) for x in decisive)
        size = len(decisive[0]) if listed else None
        yield 1 if size is None else size, _columns(where, record, size)


def _columns(where: str, record: Mapping[Any, Any], size: int | None) -> dict[str, Any]:
    """The columns of one step, or of a batch of `size` steps, over which scalars are repeated."""
    columns: dict[str, Any] = {}
    for key, value in record.items():
        if key in ("info", "infos"):
            infos = value if size and isinstance(value, _ARRAY) else [value] * (size or 1)
            if any(limits := [isinstance(x, Mapping) and x.get(_GYM_LIMIT) for x in infos]):
                columns[_GYM_LIMIT] = limits[-(size or 1) :]
        elif isinstance(value, Mapping):
            columns |= _columns(where, numbered(key, value), size)
        elif size is None or not isinstance(value, _ARRAY):
            columns[str(key)] = [value] * (1 if size is None else size)
        elif len(value) == size:
            columns[str(key)] = value
        elif len(value) == size + 1 and is_usual(str(key), USUAL_NAMES["state"]):
            columns |= {key: value[:-1], f"next_{key}": value[1:]}
        elif len(value):
            raise ValueError(f"{where} has {size:,} steps, but {len(value):,} entries in {key!r}.")
    return columns
