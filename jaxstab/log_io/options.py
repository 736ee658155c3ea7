"""The reader's options: one definition for every function and command that reads a log."""

import dataclasses
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Callable
from typing import Any, Literal

from jaxstab.log_io.columns import Columns
from jaxstab.numerics import checks


def _option(meaning: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a log was written. Each field is a keyword and a flag; None leaves it to the reader."""

    episode_end: Literal["terminated", "truncated"] | None = _option(
        "What the end of an episode is where no flag marks it, or where the longest episodes all "
        "end at one step."
    )
    decimal: Literal[".", ","] | None = _option(
        "The decimal mark of numbers held as text, where they leave it in doubt."
    )
    encoding: str = _option("The encoding of text files.", "utf-8")
    autoreset: Literal["next_step", "same_step", "disabled"] | None = _option(
        "How a reset is logged. With next_step, the row after an end is the reset, and no "
        "transition. With same_step, an end leads straight to the next episode's first state. With "
        "disabled, resets are not in the log."
    )
    reward_row: Literal["same", "next"] | None = _option(
        "Whether a step's reward and end flags are in the same row as the state that it leaves, or "
        "in the next row."
    )
    action_row: Literal["same", "next"] | None = _option(
        "Whether a step's action and propensity are in the same row as the state that it leaves, "
        "or in the next row."
    )
    time_axis: Literal[0, 1] | None = _option(
        "For arrays of several environments: 0 if they are [time, environment], and 1 if they are "
        "[environment, time]."
    )
    empty_slots: Literal["zeros", "none"] | None = _option(
        "Whether stretches of rows that are all zeros are a buffer's unfilled slots, or there are "
        "none."
    )
    similar_ids: Literal["distinct"] | None = _option(
        "That states or actions which differ only in case, spacing or punctuation are distinct."
    )
    action_type: Literal["discrete", "continuous"] | None = _option(
        "Whether actions that are numbers are discrete labels, or continuous values."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogOptions(Conventions):
    """The conventions and `columns`, for which the command line has a flag for each role."""

    columns: Columns | None = _option(  # noqa: RUF009
        'Maps "state", "action", "reward", "next_state", "terminated", "truncated", "ended", '
        '"episode", "step", "time", "propensity", "valid" or "row_discount" to columns with '
        "unusual names. States and actions may take a list, and None says that no column has the "
        "role."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind = next(iter(typing.get_args(field.type)), None)
            if typing.get_origin(kind) is Literal:
                checks.choice(field.name, getattr(self, field.name), (*typing.get_args(kind), None))

    @property
    def late(self) -> bool:
        """Whether a step's reward or action is logged in the next row."""
        return "next" in (self.reward_row, self.action_row)


def setting(name: str, value: object) -> str:
    """How to set an option, in Python and on the command line."""
    return f"{name}={value!r} (--{name.replace('_', '-')} {value})"


def reads_log[F: Callable[..., Any]](function: F) -> F:
    """Expand `**options` to the `LogOptions` in a function's signature and docstring.

    The decorated function refuses any other keyword.
    """
    signature, fields = inspect.signature(function), dataclasses.fields(LogOptions)
    named = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
    named += [
        inspect.Parameter(
            x.name, inspect.Parameter.KEYWORD_ONLY, default=x.default, annotation=x.type
        )
        for x in fields
    ]
    signature = signature.replace(parameters=named)

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in sorted(keywords.keys() - signature.parameters.keys()):
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        return function(*arguments, **keywords)

    def entries(line: re.Match[str]) -> str:
        lines = (f"{x.name}: {x.metadata['help']}" for x in fields)
        text = "\n".join(textwrap.fill(x, 92, subsequent_indent="    ") for x in lines)
        return textwrap.indent(text, line[1])

    vars(checked)["__signature__"] = signature
    checked.__doc__ = re.sub(r"( +)\*\*options: .*", entries, function.__doc__ or "")
    return typing.cast(F, checked)
