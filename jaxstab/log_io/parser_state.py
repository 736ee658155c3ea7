"""A table while it is being read, and what its unused columns hold."""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxstab.log_io.columns import WORD, Roles, is_usual
from jaxstab.log_io.options import LogOptions
from jaxstab.log_io.source import Source, label
from jaxstab.numerics.text import counted

# The periods of calendar counters, such as the hour of the day, which restart within an episode.
CALENDAR = (7, 12, 24, 28, 29, 30, 31, 48, 52, 53, 60, 96, 365, 366)
_FEW_VALUES = 4
_HEAD = 1000
OFF = ("", "0", "false", "f", "no", "n")
# Columns that are 0 where the backup stops. Elsewhere a discount is gamma or 1, and a mask is 1.
MASK_NAMES = [
    "masks",
    "notdone",
    "nonterminal",
    "notterminal",
    "continue",
    "continuation",
    "bootstrap",
]
BACKUP_NAMES = ["discount", "discountfactor", "nstepdiscount", "gamma", "gamman", *MASK_NAMES]
_DATE = r"\d+[-/.]\d+[-/.]\d+|\d+[ -][A-Za-z]{3,9}[ -]\d+|[A-Za-z]{3,9} \d+, \d{4}"


@dataclasses.dataclass(frozen=True)
class UnmappedColumn:
    """An unused column, which may say where episodes end or in what order rows come.

    Attributes:
        kind: "whole", "real", "text" or "date".
        values: The numbers, or a code for each text; NaN for an empty cell. Empty for dates.
        levels: Maps the text of each distinct value to its entry in `values`, commonest first.
            Empty unless the column has few distinct values.
        is_step: Whether the column is named as the step counter.
    """

    name: str
    kind: str
    values: np.ndarray
    levels: dict[str, float]
    is_step: bool

    def name_matches(self, words: str) -> bool:
        """Whether a word of the name matches this regular expression."""
        return any(re.fullmatch(words, word.lower()) for word in WORD.findall(self.name))

    @property
    def is_named_id(self) -> bool:
        """Whether the name is that of an id, as in stayid but not in valid, paid or grid."""
        return self.name_matches(r"id|uu?id|\w{4,}(?<!al|te|gr)id|episode|trajectory|run")

    def get_terminations(self) -> np.ndarray | None:
        """A mask of terminations, if the column is a discount or an `absorbing` flag; else None."""
        if len(self.levels) != 2 or np.isnan(self.values).any():
            return None
        off = np.isin(self.values, [x for text, x in self.levels.items() if text.lower() in OFF])
        if off.any() and is_usual(self.name, ["absorbing"]):
            return ~off
        near_one = self.kind == "text" or 0.5 < max(self.levels.values()) <= 1
        named = is_usual(self.name, BACKUP_NAMES)
        return off if off.any() and near_one and named else None

    def get_flag_masks(self) -> Iterator[tuple[bool, np.ndarray]]:
        """Yield each way to read the column as a flag: whether 0 or false sets it, and its mask."""
        blank = np.isnan(self.values)
        for text, value in self.levels.items():
            yield text.lower() in OFF, self.values == value
        if blank.any():
            yield False, ~blank
        elif len(self.levels) > 2:
            yield False, self.values != next(iter(self.levels.values()))


@dataclasses.dataclass
class ParserState:
    """A `Reading` in progress: the table, and the roles, notes and ambiguities so far.

    `given` has the roles that the user named. `run` numbers the environments or the parts of a
    buffer, if there are several: no row leads to a row of another run.
    """

    source: Source
    roles: Roles
    unused: list[str]
    given: Roles
    options: LogOptions
    notes: list[str] = dataclasses.field(default_factory=list)
    ambiguities: list[str] = dataclasses.field(default_factory=list)
    run: np.ndarray | None = None
    state_keys: tuple[str, ...] | None = None
    uses_starts: bool = True
    has_one_hot_actions: bool = False
    combines_actions: bool = False

    @property
    def has_continuous_actions(self) -> bool:
        """Whether the actions were stated to be continuous, or have been inferred to be."""
        return self.options.action_type == "continuous"

    @functools.cached_property
    def _parsed(self) -> list[UnmappedColumn]:
        steps = self.roles.get("step", [])
        held = [name for name in steps + self.unused if name in self.source.columns]
        return [x for name in held if (x := _parse_column(self.source, name, name in steps))]

    @property
    def unmapped(self) -> list[UnmappedColumn]:
        """The step counter, and the unused columns that hold one value a row and vary."""
        return [column for column in self._parsed if column.name in self.unused or column.is_step]

    @property
    def step(self) -> UnmappedColumn | None:
        """The step column, if there is one."""
        return next((column for column in self.unmapped if column.is_step), None)

    def is_specified(self, *roles: str) -> bool:
        """Whether one of these roles has a column, or the user said that it has none."""
        return any(role in self.roles or role in self.given for role in roles)

    def is_disabled(self, *roles: str) -> bool:
        """Whether the user said that no column has one of these roles."""
        return any(self.given.get(role) == [] for role in roles)

    def assign_role(self, name: str, role: str) -> None:
        """Give a column a role, if it has none."""
        if name in self.unused:
            self.unused.remove(name)
            self.roles.setdefault(role, []).append(name)

    def keep_rows(self, rows: np.ndarray) -> None:
        """Keep only the rows at these indices, in this order."""
        self.source = self.source.take(rows)
        self.run = None if self.run is None else self.run[rows]
        vars(self).pop("_parsed", None)

    def replace_column(self, name: str, cells: np.ndarray | pd.Series) -> None:
        """Replace a column's cells. Rows are still shown as they were written."""
        columns = self.source.columns | {name: cells}
        self.source = dataclasses.replace(self.source, columns=columns, verbatim=self.source.rows)

    def clone(self) -> "ParserState":
        """A copy, whose roles, notes and ambiguities can change independently."""
        other = copy.copy(self)
        for name in ("roles", "unused", "notes", "ambiguities"):
            setattr(other, name, copy.deepcopy(getattr(self, name)))
        return other

    def locate_first(self, rows: np.ndarray) -> str:
        """The location of the first of these rows, given as indices."""
        return self.source.locate_row(int(rows.min()))

    def describe_rows(self, rows: np.ndarray) -> str:
        """A message's subject, such as "12 rows, the first at line 7,", for these row indices."""
        return f"{counted(len(rows), 'row')}, the first at {self.locate_first(rows)},"


def holds_dates(cells: pd.Series) -> bool:
    """Whether a column holds dates, as such or as text."""
    head = cells.iloc[:_HEAD].dropna().head(5)
    return len(head) > 0 and all(re.match(_DATE, str(cell)) for cell in head)


def _parse_column(source: Source, name: str, is_step: bool) -> UnmappedColumn | None:
    """Parse the column, or return None if it holds vectors, is constant or cannot be parsed."""
    if not source.is_scalar(name):
        return None
    cells = pd.Series(source.columns[name])
    if holds_dates(cells):
        return UnmappedColumn(name, "date", np.empty(0), {}, is_step)
    try:
        head = cells.iloc[:_HEAD].dropna().astype(str)
        numeric = cells.dtype.kind in "biuf" or head.str.fullmatch(r"[-+\d.,eE ]+").all()
        if numeric:
            values = source.matrix(name)[:, 0]
            if np.isinf(values).any():
                values = np.where(np.isinf(values), np.nan, values)
        else:
            codes, texts = pd.factorize(cells)
            values = np.where(codes < 0, np.nan, codes)
    except (TypeError, ValueError):  # Cells that are objects, or an ambiguous decimal mark.
        return None
    if (values == values[0]).all() or np.isnan(values).all():
        return None
    levels = {}
    if len(pd.unique(values[:_HEAD])) <= _FEW_VALUES + 1:
        found = pd.Series(values).value_counts().index
        if len(found) <= _FEW_VALUES:
            levels = {label(x if numeric else texts[int(x)]): x for x in found}
    real = (np.nan_to_num(values[:_HEAD]) % 1).any()
    kind = "text" if not numeric else "real" if real else "whole"
    return UnmappedColumn(name, kind, values, levels, is_step)
