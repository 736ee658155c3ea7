"""The grid points that a program computes, and their overlap with those of a stored program.

A "stored" program is one that an output directory records, and a "requested" one belongs to the
current sweep. Messages call these sides "there" and "here".
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstab.numerics.description import CODE, SWEPT, Fields, code_in, describe
from jaxstab.numerics.protocols import ROLES
from jaxstab.sweeps import migrations
from jaxstab.sweeps.grid import Variant, are_numbers, checked_values, full_name

Index = tuple[np.ndarray, ...]
# The most characters of a value that a message shows.
_MAX_VALUE_LENGTH = 60


class Overlap(NamedTuple):
    """The points that two programs share, as indices into the grid of each."""

    stored: Index
    requested: Index

    def restrict(self, corner: Sequence[int], shape: Sequence[int]) -> "Overlap | None":
        """Keep the points in one block of the stored grid, or return None if it has none.

        The stored indices become relative to the block's `corner`.
        """
        zeros, *indices = (x.ravel() for x in np.broadcast_arrays(0, *self.stored, *self.requested))
        stored = [x - start for x, start in zip(indices, corner, strict=False)]
        inside = zeros == 0
        for x, size in zip(stored, shape, strict=True):
            inside &= (x >= 0) & (x < size)
        if not inside.any():
            return None
        return Overlap(
            *(tuple(x[inside] for x in side) for side in (stored, indices[len(stored) :]))
        )


class Difference(NamedTuple):
    """One setting that differs: a phrase about its stored value, and the requested value as text.

    `requested` is None if the phrase describes both sides.
    """

    stored: str
    requested: str | None = None


@dataclasses.dataclass(frozen=True)
class Points:
    """Every combination of the values of `axes`, with the other `settings` fixed.

    Both are JSON. An axis is named as in "algorithm.step_size", and its setting reads "swept". If
    the settings hold user-defined code, `digests` are the `TracedRun.digests` that identify what it
    computes.
    """

    settings: dict[str, Any]
    axes: dict[str, list[Any]]
    digests: dict[str, Any] | None = None

    @classmethod
    def from_variant(cls, variant: Variant, settings: Mapping[str, Any]) -> "Points":
        """Describe a variant's points. `settings` are sweep-wide ones, such as the root seed."""
        parts = [describe(part) for part in variant.parts]
        for position, name in (axis.field for axis in variant.axes):
            parts[position][name] = SWEPT
        axes = {
            full_name(axis.field): [describe(x) for x in checked_values(variant.parts, axis)]
            for axis in variant.axes
        }
        return cls(dict(zip(ROLES, parts, strict=True)) | dict(settings), axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values on each axis."""
        return tuple(map(len, self.axes.values()))

    @property
    def draws(self) -> dict[str, Any]:
        """The sweep-wide settings, such as the root seed and dtype: all but the three parts."""
        return {name: x for name, x in self.settings.items() if name not in ROLES}

    def find_code(self) -> list[str]:
        """Return the paths of the settings that hold user-defined code."""
        return code_in(self.settings)

    def count_differences(self, requested: "Points") -> int:
        """Count the leaf settings that differ, including names and closure numbers of code."""
        old, new = (set(_flatten_settings(x.settings)) for x in (self, requested))
        return len(old ^ new)

    def select(self, subgrid: Sequence[np.ndarray]) -> "Points":
        """Return the subgrid that takes the indices `subgrid[k]` along each axis k."""
        pairs = zip(self.axes.items(), subgrid, strict=True)
        return dataclasses.replace(self, axes={k: [x[i] for i in at] for (k, x), at in pairs})

    def find_overlap(self, requested: "Points") -> Overlap | None:
        """The points of this stored program that `requested` has too, or None."""
        if any(self._find_fixed_differences(requested)):
            return None
        pairs_by_axis = {}
        for name, old, new in self._list_swept_fields(requested):
            index = {value: j for j, value in enumerate(new) if not isinstance(value, list | dict)}
            hashable = ((i, x) for i, x in enumerate(old) if not isinstance(x, list | dict))
            pairs_by_axis[name] = np.array([(i, index[x]) for i, x in hashable if x in index], int)
            if not len(pairs_by_axis[name]):
                return None

        def get_index(names: Mapping[str, Any], column: int) -> Index:
            crossed = np.ix_(*(pairs[:, column] for pairs in pairs_by_axis.values()))
            return tuple(crossed[list(pairs_by_axis).index(name)] for name in names)

        return Overlap(get_index(self.axes, 0), get_index(requested.axes, 1))

    def list_differences(self, requested: Sequence["Points"]) -> list[str]:
        """Say how this stored program differs from the nearest in `requested`, a line per setting.

        An untraced axis has a requested program for each of its values, so its line lists them all.
        """
        differences = [list(self._find_all_differences(program)) for program in requested]
        lines = []
        for stored, value in min(differences, key=len):
            values = {x.requested: 0 for each in differences for x in each if x.stored == stored}
            listed = " or ".join(filter(None, values))
            lines.append(stored if value is None else f"{stored} and {listed} here")
        return lines

    def _find_all_differences(self, requested: "Points") -> Iterator[Difference]:
        yield from self._find_fixed_differences(requested)
        for name, old, new in self._list_swept_fields(requested):
            if any(value not in new for value in old):
                yield _describe_change(name, *(x if len(x) > 1 else x[0] for x in (old, new)))

    def _find_fixed_differences(self, requested: "Points") -> Iterator[Difference]:
        return _find_differences(
            self.settings, requested.settings, "", {*self.axes, *requested.axes}
        )

    def _list_swept_fields(self, requested: "Points") -> Iterator[tuple[str, list[Any], list[Any]]]:
        """Yield each field that either side sweeps, with its stored and its requested values."""
        for name in self.axes | requested.axes:
            role, field = name.split(".", 1)
            old, new = self.settings[role], requested.settings[role]
            if _is_same_kind(old, new):
                before, now = (x.get(field, _get_defaults(new).get(field)) for x in (old, new))
                yield name, self.axes.get(name, [before]), requested.axes.get(name, [now])


def _find_differences(old: Any, new: Any, path: str, skipped: set[str]) -> Iterator[Difference]:
    """Yield the differences between stored and requested settings, outside the paths in `skipped`.

    User-defined code is not compared here: `Audit` decides whether it computes the same.
    """
    if path in skipped or old == new or (isinstance(new, str) and code_in(new)):
        return
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if not _is_compared_by_entry(old, new):
            yield _describe_change(path, old, new)
            return
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _find_differences(*pair, f"{path}[{index}]", skipped)
    elif not _is_same_kind(old, new):
        there, here = old.get(_get_kind(old)), new.get(_get_kind(new))
        origin = Difference(f"{path} is code of your own there, and built in here")
        yield origin if there == here else _describe_change(f"{path}.{_get_kind(new)}", there, here)
    elif _get_kind(new) == "class":
        old, new = (dict(_get_defaults(new)) | x for x in (old, new))
        old = migrations.upgrade_description(old, new)
        for name in _list_compared_fields(old, new):
            inner = f"{path}.{name}".lstrip(".")
            yield from _find_differences(old.get(name), new.get(name), inner, skipped)


def _list_compared_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the fields to compare: for a user's class, only those that both versions have."""
    if CODE not in new:
        return list({**old, **new})
    return [name for name in old if name in new and name not in (CODE, "class")]


def _get_kind(described: Mapping[str, Any]) -> str:
    return "function" if isinstance(described.get("function"), str) else "class"


def _is_same_kind(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether a stored and a requested description can be of the same class or function.

    User-defined code may have been renamed, so it matches any other such code. Otherwise the names
    must be equal. That also covers user-defined code which an earlier release left unmarked.
    """
    return CODE in new if CODE in old else old.get(_get_kind(old)) == new.get(_get_kind(new))


def _flatten_settings(value: Any, path: str = "") -> Iterator[str]:
    if not isinstance(value, dict | list):
        yield f"{path}={value}"
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten_settings(item, f"{path}.{name}")


def _is_compared_by_entry(old: Any, new: Any) -> bool:
    """Whether to compare two values entry by entry, as for lists of equal length.

    Short lists of numbers, such as a network's widths, are shown whole instead.
    """
    if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
        return False
    return not all(are_numbers(x) and len(json.dumps(x)) <= _MAX_VALUE_LENGTH for x in (old, new))


def _get_defaults(described: Any) -> Mapping[str, Any]:
    return described.defaults if isinstance(described, Fields) else {}


def _describe_change(path: str, old: Any, new: Any) -> Difference:
    def abbreviate(value: Any) -> str:
        text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 3] + "..."

    return Difference(f"{path} is {abbreviate(old)} there", abbreviate(new))
