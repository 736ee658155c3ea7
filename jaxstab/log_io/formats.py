"""Open a log in any supported format as a table. Pickles are never loaded."""

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstab.log_io import axes, layouts, records
from jaxstab.log_io.columns import STATE_KEYS, Roles, assign_roles, count_known, validate_columns
from jaxstab.log_io.delimited import read_delimited
from jaxstab.log_io.labels import MAX_LABELS, is_fractional
from jaxstab.log_io.layouts import ArrayTable
from jaxstab.log_io.options import LogOptions
from jaxstab.log_io.parser_state import ParserState
from jaxstab.log_io.source import Source, check_size, label
from jaxstab.numerics import checks
from jaxstab.numerics.text import counted

type _Opened = tuple[ParserState, axes.Grid | None]

_NUMBERS = ("reward", "propensity", "step", "time", "row_discount")
_PARQUET, _JSON = (".parquet", ".pq"), (".json", ".jsonl", ".ndjson")
_REFUSED = dict.fromkeys(
    [".pkl", ".pickle", ".pt", ".pth", ".msh"], "is a pickle, which can run code"
)
_REFUSED |= dict.fromkeys([".xls", ".xlsx", ".ods"], "is a spreadsheet")
_REFUSED |= dict.fromkeys([".npy", ".zip", ".tfrecord"], "is in a format that is not read")
# RLlib packs a cell as the base64 of an LZ4 frame around a pickle.
_PACKED = "BCJNG"


def open_log(log: Any, options: LogOptions, extra: Sequence[str], bandit: bool) -> _Opened:
    """The log's table and columns, and its `Grid` if any. `extra` is as for `assign_roles`."""
    given, decimal, encoding = validate_columns(options.columns), options.decimal, options.encoding

    def read_text(path: Path) -> Source:
        def id_columns(names: list[str], head: list[list[str]]) -> list[str]:
            # Allow a missing state here: that is checked later, once empty columns are dropped.
            roles = assign_roles(names, given, extra, path.name, bandit=True)
            index = names.index(roles["action"][0])
            cells = list({cell for row in head for cell in row[index : index + 1]})
            if (
                options.action_type != "discrete"
                and len(cells) > MAX_LABELS
                and is_fractional(cells)
            ):
                del roles["action"]  # Continuous actions are not ids.
            return [c[0] for role, c in roles.items() if len(c) == 1 and role not in _NUMBERS]

        return read_delimited(path, lambda x: count_known(x, given), id_columns, decimal, encoding)

    def create_parser(name: str, table: ArrayTable | pd.DataFrame | Source) -> _Opened:
        names = [x for x in map(str, table.columns) if x != STATE_KEYS]
        state_keys = _read_state_keys(table) if len(given.get("state", [])) < 2 else None
        if isinstance(table, pd.DataFrame):
            table = frame_source(name, table, decimal)
            names = [x for x in table.columns if x not in (*names, STATE_KEYS)] + names
        roles = assign_roles(names, given, extra, name, bandit)
        used = [column for chosen in roles.values() for column in chosen]
        unused = [column for column in names if column not in used]
        grid = axes.merge_axes(name, table, roles)
        if grid is None and options.time_axis is not None:
            axes.check_one_axis(name, table, roles, options.time_axis)
        if isinstance(table, Source):
            parser = ParserState(table, roles, unused, given, options)
        else:
            flat = table if grid is None else grid.flat
            source = _array_source(name, flat, roles["reward"][0], used, decimal)
            parser = ParserState(
                source, roles, unused, given, options, table.notes, table.ambiguities
            )
        _check_not_packed(parser.source, roles)
        parser.state_keys = state_keys
        return parser, grid

    if isinstance(log, pd.DataFrame):
        return create_parser("the DataFrame", log)
    if isinstance(log, Mapping):
        return create_parser("the log", layouts.read_arrays("the log", log))
    if isinstance(log, str | os.PathLike):
        return _open_path(Path(log).expanduser(), options, create_parser, read_text)
    if not isinstance(log, Iterable) or isinstance(log, bytes | np.ndarray) or hasattr(log, "read"):
        raise TypeError(
            "log must be a path, a DataFrame, a dict of arrays or a list of records, got "
            f"{type(log).__name__}."
        )
    listed = ((f"index {i}", record) for i, record in enumerate(log))
    return create_parser("the log", records.flatten_records("the log", listed))


def _read_state_keys(table: ArrayTable | pd.DataFrame | Source) -> tuple[str, ...] | None:
    """The paths of the parts of a Dict state, if the table lists them."""
    if STATE_KEYS not in table.columns:
        return None
    column = (table if isinstance(table, pd.DataFrame) else table.columns)[STATE_KEYS]
    return tuple(label(column if isinstance(column, str) else next(iter(column), "")).split("|"))


def _check_not_packed(source: Source, roles: Roles) -> None:
    """Raise if RLlib packed the states or actions as pickles."""
    for role in ("state", "action", "next_state") if len(source) else ():
        for column in roles.get(role, []):
            if source.is_scalar(column) and str(source.cell(column, 0)).startswith(_PACKED):
                raise ValueError(
                    f"Column {column!r} of {source.name} was packed by RLlib as pickles, which can "
                    "run code: write the log again with output_compress_columns=[]."
                )


def _open_path(
    path: Path,
    options: LogOptions,
    create_parser: Callable[[str, Any], _Opened],
    read_text: Callable[[Path], Source],
) -> _Opened:
    """Read a file or directory by its suffix. `create_parser` runs while the file is still open."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory named {str(path)!r}.")
    name = path.resolve().name if path.is_dir() else path.name
    files = _list_files(path) if path.is_dir() else [path]
    suffix = files[0].suffix.lower()
    if suffix in _REFUSED:
        raise ValueError(f"{name} {_REFUSED[suffix]}: save it as CSV, Parquet, npz or HDF5.")
    if suffix in _JSON:
        lines = records.read_json_lines(name, files, options.encoding)
        return create_parser(name, records.flatten_records(name, lines))
    if suffix in (*_PARQUET, ".arrow"):
        return create_parser(name, _read_arrow(name, path, files, options))
    if suffix == ".npz":
        try:
            with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as archive:
                return create_parser(name, layouts.read_arrays(name, archive))
        except zipfile.BadZipFile as error:
            raise ValueError(f"{name} is not a sound npz archive: {error}.") from error
    if suffix in (".h5", ".hdf5", ".hdf"):
        h5py = checks.optional_module("h5py", "hdf5", "Reading HDF5")
        if not h5py.is_hdf5(files[0]):
            raise ValueError(f"{files[0].name} is not an HDF5 file.")
        with h5py.File(files[0], "r") as file:
            return create_parser(name, layouts.read_hdf5(name, file, options))
    return create_parser(name, read_text(path))


def frame_source(name: str, frame: pd.DataFrame, decimal: str | None) -> Source:
    """Wrap a DataFrame. Messages cite rows by its index, and a named index is also a column."""
    check_size(name, len(frame))
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    table = frame.reset_index(levels) if levels else frame
    columns = {str(column): _convert_dtype(values) for column, values in table.items()}
    return Source(name, columns, lambda row: f"index {frame.index[row]}", decimal=decimal)


def _convert_dtype(column: Any) -> Any:
    """Convert what pandas cannot factorize: Arrow's lists, and numbers in a foreign byte order."""
    if isinstance(column.dtype, np.dtype):
        return column if column.dtype.isnative else column.astype(column.dtype.newbyteorder("="))
    return column.astype(object) if column.dtype.type is list else column


def _list_files(directory: Path) -> list[Path]:
    """The file of a Minari dataset, or the parts of one log, with part-2 before part-10."""
    patterns = [inner + "main_data.hdf5" for inner in ("", "data/", "*/data/")]
    if len(minari := [file for pattern in patterns for file in directory.glob(pattern)]) == 1:
        return minari
    # LeRobot keeps its steps in data/, and other tables in meta/.
    root = directory / "data" if (directory / "meta/info.json").exists() else directory
    files = [x for x in root.rglob("[!._]*") if x.is_file() and "metadata" not in x.name]
    for suffixes in () if minari else (_PARQUET, (".arrow",), _JSON):
        if parts := [file for file in files if file.suffix.lower() in suffixes]:
            return sorted(parts, key=lambda x: re.sub(r"\d+", lambda m: m[0].zfill(20), str(x)))
    raise ValueError(
        f"The directory {str(directory)!r} holds {len(minari)} Minari datasets "
        "(data/main_data.hdf5), and no log in Parquet or JSON parts: give the directory of one, or "
        "a file."
    )


def _read_arrow(
    name: str, path: Path, files: list[Path], options: LogOptions
) -> pd.DataFrame | ArrayTable:
    """Parquet or Arrow files as one table, or as Minari's episodes, one to a directory."""
    arrow = checks.optional_module("pyarrow", "parquet", "Reading Parquet")
    from pyarrow import dataset

    def episodes() -> Iterator[tuple[int, dict[str, Any]]]:
        for file in files:
            table = dataset.dataset(file, format=kind).to_table()
            # Every field but the observations has one row of padding.
            fields = {
                key: _to_numpy(table[key].combine_chunks()[: len(table) - (key != "observations")])
                for key in table.column_names
                if key != "infos"
            }
            yield int(file.parent.name), fields

    kind = "arrow" if files[0].suffix.lower() == ".arrow" else "parquet"
    try:
        if all(x.parent.name.isdigit() and (x.parent / "metadata.json").exists() for x in files):
            if len(count := {x.parent.parent for x in files}) > 1:
                raise ValueError(
                    f"{name} holds {len(count)} Minari datasets: give the directory of one."
                )
            return layouts.read_minari(name, episodes(), options)
        hive = {"partitioning": "hive", "partition_base_dir": str(path)} if path.is_dir() else {}
        parts = dataset.dataset(list(map(str, files)), format=kind, **hive)
        check_size(name, parts.count_rows())
        if len({frozenset(x.physical_schema.names) for x in parts.get_fragments()}) > 1:
            raise ValueError(
                f"The files in {name} have different columns: give one log's directory."
            )
        frame = parts.to_table().to_pandas()
    except arrow.ArrowException as error:
        raise ValueError(f"{name} is not sound {kind.title()}: {error}") from error
    unnamed = len(files) > 1 and not any(frame.index.names)
    return frame.reset_index(drop=True) if unnamed else frame


def _to_numpy(column: Any) -> Any:
    """An Arrow column as an array, or as a dict of them."""
    if hasattr(column, "field"):
        return {x.name: _to_numpy(y) for x, y in zip(column.type, column.flatten(), strict=True)}
    array = column.to_numpy(zero_copy_only=False)
    return np.stack(array) if len(array) and isinstance(array[0], np.ndarray) else array


def _array_source(
    name: str, flat: ArrayTable, reward: str, used: Sequence[str], decimal: str | None
) -> Source:
    """The used arrays, which must be equally long, and the others that have one value a row."""
    keys = {str(key): key for key in flat.columns}
    columns: dict[str, np.ndarray] = {}
    for column in dict.fromkeys([reward, *used, *keys]):
        try:
            stored = flat.columns[keys[column]]
        except ValueError as error:
            if column not in used:
                continue
            raise ValueError(f"{column!r} in {name} is not a plain array: {error}.") from error
        listed = isinstance(stored, Sequence) and not isinstance(stored, str | bytes)
        shape = (len(stored),) if listed else getattr(stored, "shape", ())
        if column not in used and (shape[:1] != (len(columns[reward]),) or np.prod(shape[1:]) != 1):
            continue
        if not shape:
            raise ValueError(f"{column!r} in {name} must be an array with one entry a row.")
        check_size(name, shape[0])
        if columns and shape[0] != len(columns[reward]):
            raise ValueError(
                f"{column!r} in {name} has {counted(shape[0], 'row')}, but {reward!r} has "
                f"{len(columns[reward]):,}."
            )
        array = pd.Series(stored).to_numpy() if listed else np.asarray(stored)
        array = _convert_dtype(array)
        columns[column] = array.reshape(len(array)) if array.size == len(array) else array

    def verbatim(rows: Sequence[int]) -> list[dict[str, Any]]:
        return Source(name, {key: columns[key] for key in keys if key in used}).rows(rows)

    return Source(name, columns, flat.locate_row, verbatim, decimal)
