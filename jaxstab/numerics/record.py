"""Frozen dataclasses that pass through `jit` and `vmap`."""

import copy
import dataclasses
import functools
import typing
from typing import Any

import jax

from jaxstab.numerics.annotations import get_annotations
from jaxstab.numerics.trees import wrap_functions


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that sets a shape or picks code, so that a new value compiles anew.

    Other fields hold numbers or arrays, which are traced: one compilation serves all their values.
    """
    return dataclasses.field(default=default, metadata=STATIC)


def optional(*, default: Any, static: bool = False, kw_only: bool = True) -> Any:
    """Declare a keyword-only field whose default turns a feature off.

    At that default the field is left out of the pytree, and of the description of the record that
    an output directory stores. So traced code can tell that the feature is off, and adding such a
    field does not invalidate existing output directories.
    """
    metadata = {"static": static, "off": default}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def is_off(field: dataclasses.Field[Any], value: Any) -> bool:
    """Whether this is an `optional` field at its default."""
    off = field.metadata.get("off", dataclasses.MISSING)
    return type(value) is type(off) and value == off == field.default


# Metadata for a field that holds a user's rows. Saved results keep only a hash of it.
DIGEST_ONLY = {"digest only": True}
# Metadata for a field that is computed from the others. Saved results leave it out.
DERIVED = {"derived": True}
STATIC = {"static": True}


@typing.dataclass_transform(
    frozen_default=True, field_specifiers=(static, optional, dataclasses.field)
)
class Record:
    """Base of every data and settings class: a frozen dataclass and a pytree.

    Numbers and arrays are leaves; `static` fields, strings and functions are structure. A callable
    that holds arrays, such as an Equinox model, is a subtree whose arrays are leaves. JAX rebuilds
    a record without calling `__post_init__`, so checks there see only what a caller wrote.
    """

    # Fields that are static without being declared so.
    _always_static: typing.ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        _redeclare_overridden_fields(cls)
        dataclasses.dataclass(frozen=True, kw_only=kw_only, repr="__repr__" not in vars(cls))(cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten, cls._unflatten)

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> typing.Self:
        names, fixed = structure
        record = object.__new__(cls)
        vars(record).update(zip(names, children, strict=True))
        vars(record).update(fixed)
        return record


def _redeclare_overridden_fields(cls: type) -> None:
    """Make a new value for an inherited field its default, and leave a static field static.

    A dataclass would ignore `step_size = 0.001` in a subclass or a mixin, as it has no annotation.
    """
    annotations, inherited = get_annotations(cls), dict[str, Any]()
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__[1:])):
        inherited |= {field.name: field for field in dataclasses.fields(base)}
    for name, field in inherited.items():
        owner = next(x for x in cls.__mro__ if name in vars(x) or _declares(x, name))
        value, annotated = vars(owner).get(name, dataclasses.MISSING), name in annotations
        if value is dataclasses.MISSING or isinstance(value, dataclasses.Field):
            continue
        if _declares(owner, name) and not annotated:
            # With two bases, a dataclass takes the field from the first, even if that merely
            # inherits it and the second overrides it.
            fields = dataclasses.fields(owner)
            if (declared := next((x for x in fields if x.name == name), field)) is field:
                continue
            field = declared
        if isinstance(value, property) or getattr(value, "__qualname__", "").endswith(
            f"{owner.__name__}.{name}"
        ):
            raise TypeError(
                f"{name} is a field of {cls.__name__}, so a method or a property cannot replace "
                f"it: give it a value, as in `{name} = ...`."
            )
        if annotated:
            if field.metadata.get("static"):
                setattr(cls, name, static(default=value))
            continue
        field, value = copy.copy(field), getattr(owner, name)
        field.default, field.default_factory = value, dataclasses.MISSING
        if type(value).__hash__ is None:
            field.default, field.default_factory = dataclasses.MISSING, lambda x=value: x
        annotations[name] = field.type
        setattr(cls, name, field)
    cls.__annotations__ = annotations


def _declares(cls: type, name: str) -> bool:
    return "__dataclass_fields__" in vars(cls) and name in get_annotations(cls)


def _is_text(value: Any) -> bool:
    names = isinstance(value, tuple) and len(value) > 0 and all(isinstance(x, str) for x in value)
    return names or isinstance(value, str)


def _has_no_arrays(value: Any) -> bool:
    return all(callable(x) or isinstance(x, int | float | str) for x in jax.tree.leaves(value))


@functools.cache
def _get_layout(cls: Any) -> list[tuple[Any, bool, Any]]:
    """Each field, whether it is declared static, and its key in the pytree."""
    return [
        (
            field,
            bool(field.metadata.get("static")) or field.name in cls._always_static,
            jax.tree_util.GetAttrKey(field.name),
        )
        for field in dataclasses.fields(cls)
    ]


def _flatten(record: Any) -> tuple[list[tuple[Any, Any]], Any]:
    names, children, fixed = [], [], []
    for field, declared, key in _get_layout(record.__class__):
        name, value = field.name, getattr(record, field.name)
        if field.metadata and is_off(field, value):
            continue
        if declared or _is_text(value) or (callable(value) and _has_no_arrays(value)):
            fixed.append((name, value))
        else:
            names.append(name)
            children.append((key, wrap_functions(value) if callable(value) else value))
    return children, (tuple(names), tuple(fixed))
