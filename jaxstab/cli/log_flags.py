"""The flags that say how to read a log."""

import dataclasses
from typing import Any

from jaxstab.log_io.columns import USUAL_NAMES
from jaxstab.log_io.options import Conventions


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogFlags(Conventions):
    """Base of the commands that read a log."""

    state: tuple[str, ...] = ()
    """The state's column or columns, where their names are not the usual ones. For this and the
    other column flags, '' says that the log has no such column."""
    action: tuple[str, ...] = ()
    """The action's column or columns."""
    reward: str | None = None
    """The reward's column."""
    next_state: tuple[str, ...] = ()
    """The next state's column or columns."""
    terminated: str | None = None
    """The column that marks termination."""
    truncated: str | None = None
    """The column that marks a time limit."""
    ended: str | None = None
    """The column that marks every end; those that are not time limits are terminations."""
    episode: str | None = None
    """The column that names the episode."""
    step: str | None = None
    """A counter that starts again with each episode."""
    time: str | None = None
    """The dates or numbers that put each episode's rows in order."""
    propensity: str | None = None
    """The column with the logging policy's probability of the logged action."""
    valid: str | None = None
    """The column that is false in a buffer's unfilled slots and in padding."""
    row_discount: str | None = None
    """The column with each row's own discount, or a mask that is 0 where the backup stops."""

    def reading_options(self) -> dict[str, Any]:
        """The flags that were given, as the arguments of `evaluate`."""
        named = {role: getattr(self, role) for role in USUAL_NAMES}
        columns = {role: names for role, names in named.items() if names not in (None, ())}
        given = (x.name for x in dataclasses.fields(Conventions) if vars(self)[x.name] != x.default)
        return {"columns": columns} | {name: getattr(self, name) for name in given}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyFlags(LogFlags):
    """Base of the commands that read a log and one policy."""

    policy: str | None = None
    """uniform, logged, or a CSV file with the columns state, action and, unless the policy is
    deterministic, probability."""
    policy_columns: tuple[str, ...] = ()
    """In place of --policy, the log's columns that hold each row's action probabilities, or the
    one that holds its action."""

    def chosen_policy(self) -> str | list[str]:
        """Return the `policy` argument of `evaluate`, from --policy or --policy-columns."""
        if (self.policy is None) == (not self.policy_columns):
            raise ValueError(
                "Give either --policy (uniform, logged or a CSV file) or --policy-columns."
            )
        return self.policy or list(self.policy_columns)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DirectionFlags:
    """Base of the commands that need to know whether a log's rewards are costs."""

    minimize: bool = False
    """Lower values are better, as for a cost."""
    maximize: bool = False
    """Higher values are better. This is the default, but a reward column that is named like a cost
    or a loss needs one of the two flags."""

    def get_minimize(self) -> bool | None:
        """Return the `minimize` argument, which is None without either flag."""
        if self.minimize and self.maximize:
            raise ValueError("Give --minimize or --maximize, not both.")
        return self.minimize if self.minimize or self.maximize else None
