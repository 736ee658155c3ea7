"""The small tables that go with a log: a policy, or a distribution of first states."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import USUAL_NAMES, is_usual
from jaxstab.log_io.delimited import read_delimited
from jaxstab.log_io.formats import frame_source
from jaxstab.log_io.source import Source
from jaxstab.numerics.files import write_atomically

# Text that a spreadsheet would run as a formula, after any leading apostrophes. Numbers are exempt.
_FORMULA = re.compile(r"(?![+-]?[\d.]+$)'*[=+@-]")
_NAMES = {
    "state": USUAL_NAMES["state"],
    "action": USUAL_NAMES["action"],
    "probability": ["probability", "prob", "p"],
}


def open_table(
    argument: str,
    table: str | os.PathLike[str] | pd.DataFrame,
    words: str,
    decimal: str | None,
    encoding: str,
) -> Source:
    """Open a DataFrame or a text file. For errors, `words` lists the `argument`'s other forms."""
    if isinstance(table, pd.DataFrame):
        source = frame_source(f"the {argument}", table, decimal)
    elif (path := Path(table).expanduser()).is_file():
        usual = [name for names in _NAMES.values() for name in names]
        source = read_delimited(
            path,
            lambda cells: len({cell for cell in cells if is_usual(cell, usual)}),
            lambda names, _: [x for x in names if is_usual(x, _NAMES["state"] + _NAMES["action"])],
            decimal,
            encoding,
        )
    else:
        raise ValueError(
            f"{argument} must be {words} or a CSV file, but there is no file named {str(table)!r}."
        )
    if not any(map(len, source.columns.values())):
        raise ValueError(f"{source.name} has no rows.")
    return source


def has_column(names: Iterable[str], role: str) -> bool:
    """Whether some column has one of this role's usual names."""
    return any(is_usual(name, _NAMES[role]) for name in names)


def columns_of(source: Source, *roles: str) -> list[str]:
    """The one column of each role."""
    found = [[name for name in source.columns if is_usual(name, _NAMES[role])] for role in roles]
    if any(len(matches) != 1 for matches in found):
        raise ValueError(
            f"{source.name} must have the columns {', '.join(roles[:-1])} and {roles[-1]}, once "
            f"each; it has {', '.join(map(repr, source.columns))}."
        )
    return [matches[0] for matches in found]


def ids(source: Source, name: str, known: np.ndarray | None = None) -> np.ndarray:
    """A column of ids, as text.

    The apostrophes that `write` adds are removed if that makes more ids match the `known` ones.
    """
    codes, labels = source.ids(name)
    source.refuse(name, (labels == "")[codes], "where an id is needed")
    bare = np.array(
        [x[1:] if x[:1] == "'" and _FORMULA.match(x[1:]) else x for x in labels], object
    )
    if known is not None and pd.Index(bare).isin(known).sum() > pd.Index(labels).isin(known).sum():
        labels = bare
    return labels[codes]


def numbers(source: Source, name: str) -> np.ndarray:
    """A column of numbers. With no comma in it, its decimal mark is "." whatever the log's."""
    if source.decimal == "," and not any("," in str(x) for x in source.columns[name]):
        source = dataclasses.replace(source, decimal=".")
    return source.numbers(name)


def encoding_of_policy(policy: object, stated: str) -> str:
    """UTF-8 if the policy's file decodes as that, as `improve`'s do; else the log's encoding."""
    with contextlib.suppress(TypeError, OSError, UnicodeDecodeError):
        Path(policy).expanduser().read_text("utf-8")  # type: ignore[arg-type]
        return "utf-8"
    return stated


def probabilities(source: Source, name: str) -> np.ndarray:
    """A column of numbers from 0 to 1."""
    values = numbers(source, name)
    if (bad := (values < 0) | (values > 1 + 1e-6)).any():
        source.refuse(name, bad, "where a probability from 0 to 1 is needed")
    return values


def write(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a CSV file, with an apostrophe before each label that a spreadsheet would run."""
    labels = table.select_dtypes(exclude=["number", "bool"])
    labels = labels.map(lambda x: f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x)
    save = functools.partial(table.assign(**labels).to_csv, index=False)
    write_atomically(Path(path).expanduser(), save, keep_suffix=True)
