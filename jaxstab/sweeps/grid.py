"""The grid of a sweep: which field each axis sets, and which axes share a compilation."""

import copy
import dataclasses
import difflib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstab.data.features import Basis
from jaxstab.models.networks import MLP
from jaxstab.numerics import checks
from jaxstab.numerics.protocols import ROLES, check_part
from jaxstab.studies.study import match_problem

# The study, the algorithm and the problem.
Parts = tuple[Any, ...]
# The position of a part, and the name of one of its fields.
Field = tuple[int, str]
# The axis of a dict of algorithms or of problems replaces a whole part, so its field name is empty.
ALGORITHM: Field = (1, "")
PROBLEM: Field = (2, "")
# The suffix that names the hidden widths of the MLP in a field, as in "value.hidden".
_WIDTHS = ".hidden"


@dataclasses.dataclass(frozen=True)
class Axis:
    """One key of `over`, or a dict of algorithms or of problems.

    The values of a `traced` axis are an array argument of one compiled program. Any other axis
    needs a separate program for each value.
    """

    name: str
    field: Field
    values: Any
    traced: bool
    # Labels for the values: the keys of a dict of parts, or widths or policies as text.
    names: Sequence[Any] | None = None

    @property
    def replaces_part(self) -> bool:
        """Whether the values are whole algorithms or problems."""
        return self.field in (ALGORITHM, PROBLEM)

    def map_values(self, function: Callable[[Any], Any]) -> dict[str, Any]:
        """Return `function` of each value, keyed by the value's label as text."""
        pairs = zip(self.labels().tolist(), self.values, strict=True)
        return {str(label): function(value) for label, value in pairs}

    def labels(self) -> np.ndarray:
        """Return the axis's coordinate: the numbers or strings given, or a name for each value."""
        values = self.values if self.names is None else self.names
        if any(all(isinstance(v, kind) for v in values) for kind in (numbers.Real, str)):
            labels = np.array(values)
            # netCDF 3 has no 64-bit integers.
            wide = labels.dtype.kind == "i" and np.abs(labels).max() > checks.MAX_INT
            return labels.astype(float) if wide else labels
        labels = np.array([_make_label(value, index) for index, value in enumerate(values)])
        # Two MLPs that differ only in an unnamed function get the same label, so number them.
        duplicated = [
            isinstance(x, MLP) and np.sum(labels == y) > 1
            for x, y in zip(values, labels, strict=True)
        ]
        return np.array([f"{k}: {x}" if duplicated[k] else x for k, x in enumerate(labels)])


@dataclasses.dataclass(frozen=True)
class Variant:
    """The input of one compiled program.

    `parts` have every untraced axis set to one value. `axes` are the traced axes whose fields those
    parts have.
    """

    parts: Parts
    axes: tuple[Axis, ...]


def _make_label(value: Any, index: int) -> str:
    if value is None or isinstance(value, numbers.Real | str | Basis):
        return str(value)
    if isinstance(value, MLP):
        named = [getattr(value.activation, "__name__", "function")] if value.activation else []
        return f"{type(value).__name__}({', '.join([*map(str, value.hidden), *named])})"
    return f"{index}: {getattr(value, '__name__', type(value).__name__)}"


def make_axes(parts: Parts, over: Mapping[str, Iterable[Any]] | None) -> list[Axis]:
    """Check the parts and the grid, and find each axis's field."""
    choices, axes = [[part] for part in parts], []
    for role, field in ("algorithm", ALGORITHM), ("problem", PROBLEM):
        if not isinstance(named := parts[field[0]], Mapping):
            continue
        if not named:
            raise ValueError(f"The dict of {role}s is empty, so the grid has no points.")
        choices[field[0]] = list(named.values())
        names = [name if isinstance(name, numbers.Real) else str(name) for name in named]
        if len(set(map(str, names))) < len(names):
            raise ValueError(f"Each {role} needs a name of its own, got {list(named)}.")
        axes.append(Axis(role, field, choices[field[0]], False, names))
    for role, options in zip(ROLES, choices, strict=True):
        for part in options:
            check_part(role, part)
    if over is not None and not isinstance(over, Mapping):
        raise TypeError(f"over must map field names to lists of values, got {over!r}.")
    axes += [_make_axis(choices, name, values) for name, values in (over or {}).items()]
    for first, second in itertools.combinations(axes, 2):
        if first.field == second.field or first.name == second.name:
            raise ValueError(f"over names one field twice, as {first.name!r} and {second.name!r}.")
    return axes


def _make_axis(choices: Sequence[Sequence[Any]], name: str, values: Any) -> Axis:
    position, attribute = field = _find_field(choices, name)
    owners = (part for part in choices[position] if attribute in field_names(part))
    leaf = not attribute.endswith(_WIDTHS) and all(is_leaf(part, attribute) for part in owners)
    if checks.is_traced(values):
        return Axis(name, field, values, leaf)
    if isinstance(values, np.ndarray | jax.Array):
        values = list(np.asarray(values))
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"over[{name!r}] must be a list of values, got {values!r}.")
    values = [_to_python_scalar(value) for value in values]
    if not values:
        raise ValueError(f"over[{name!r}] is empty, so the grid has no points.")
    names = None
    if attribute.endswith(_WIDTHS) and not are_numbers(values):
        names = ["-".join(map(str, MLP(widths).hidden)) for widths in values]
    if attribute == "behavior_policy" and not are_numbers(values):
        names = [
            ", ".join(f"{p:g}" for p in x) if np.ndim(x) == 1 else _make_label(x, index)
            for index, x in enumerate(values)
        ]
    axis = Axis(name, field, values, leaf and are_numbers(values), names)
    labels, counts = np.unique(axis.labels(), return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"over[{name!r}] lists {labels[counts.argmax()]} more than once.")
    return axis


def _to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to Python, so that float32's 0.01 is 0.01, not 0.00999999978."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _find_field(choices: Sequence[Sequence[Any]], name: str) -> Field:
    """Return the field that a key of `over` names, given the candidates for each part."""
    known = {
        full_name((position, field)): (position, field)
        for position, options in enumerate(choices)
        for part in options
        for field in _list_settable_fields(part)
    }
    matches = [full for full, (_, short) in known.items() if name in (full, short)]
    matches = matches or [full for full in known if full.endswith(_WIDTHS) and name == _WIDTHS[1:]]
    if len(matches) > 1:
        raise ValueError(f"over names {name!r}, which is ambiguous: write {' or '.join(matches)}.")
    if not matches:
        short_names = [short for _, short in known.values()]
        close = difflib.get_close_matches(str(name), short_names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"they have {', '.join(short_names)}."
        raise ValueError(
            f"{name!r} is not a field of the study, the algorithm or the problem: {hint}"
        )
    return known[matches[0]]


def full_name(field: Field) -> str:
    """Return a field's qualified name, such as "algorithm.step_size"."""
    return f"{list(ROLES)[field[0]]}.{field[1]}"


def field_names(part: Any) -> list[str]:
    """The fields that an axis can set."""
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    return [field.name for field in fields if field.init]


def _list_settable_fields(part: Any) -> list[str]:
    """Return a part's field names, plus "NAME.hidden" for each field that holds an MLP."""
    names = field_names(part)
    return names + [name + _WIDTHS for name in names if isinstance(getattr(part, name), MLP)]


def are_numbers(values: Iterable[Any]) -> bool:
    """Whether all values are real numbers, not bools, as those of a traced axis must be."""
    return all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values)


def is_leaf(part: Any, name: str) -> bool:
    """Whether a number in this field would be a pytree leaf."""
    probe, marker = copy.copy(part), np.float64(0)
    object.__setattr__(probe, name, marker)
    return any(leaf is marker for leaf in jax.tree.leaves(probe))


def assign(parts: Parts, fields: Sequence[Field], values: Sequence[Any]) -> Parts:
    """The parts with these fields set. Each part checks its new values."""
    changed = list(parts)
    for position, part in enumerate(parts):
        changes = {name: v for (at, name), v in zip(fields, values, strict=True) if at == position}
        for name in [name for name in changes if name.endswith(_WIDTHS)]:
            network = changes.get(holder := name.removesuffix(_WIDTHS), getattr(part, holder))
            changes[holder] = dataclasses.replace(network, hidden=changes.pop(name))
        if changes:
            changed[position] = dataclasses.replace(part, **changes)
    return tuple(changed)


def checked_values(parts: Parts, axis: Axis) -> Any:
    """A traced axis's values as an array, each checked and converted by the part that it sets."""
    if checks.is_traced(axis.values):
        return jax.numpy.asarray(axis.values)
    position, name = axis.field
    return np.array(
        [getattr(assign(parts, [axis.field], [v])[position], name) for v in axis.values]
    )


def variants(parts: Parts, axes: Sequence[Axis]) -> list[Variant]:
    """Return the variant at each combination of the untraced axes, in row-major order.

    An algorithm or a problem ignores an axis whose field it lacks. The same `Variant` object then
    appears at every value of that axis, so callers can find the duplicates by `id`.
    """
    if axes and axes[0].replaces_part:
        position = axes[0].field[0]
        each = ((*parts[:position], part, *parts[position + 1 :]) for part in axes[0].values)
        return [variant for single in each for variant in variants(single, axes[1:])]
    parts = parts[0], match_problem(parts[1], parts[2]), parts[2]
    applicable = [
        axis for axis in axes if axis.field[1] in _list_settable_fields(parts[axis.field[0]])
    ]
    fixed, traced = [a for a in axes if not a.traced], tuple(a for a in applicable if a.traced)
    used = [k for k, axis in enumerate(fixed) if any(axis is other for other in applicable)]

    @functools.cache
    def variant(*indices: int) -> Variant:
        values = [fixed[k].values[index] for k, index in zip(used, indices, strict=True)]
        return Variant(assign(parts, [fixed[k].field for k in used], values), traced)

    points = np.ndindex(*(len(axis.values) for axis in fixed))
    return [variant(*(point[k] for k in used)) for point in points]
