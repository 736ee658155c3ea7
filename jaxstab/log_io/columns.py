"""Which column plays which role."""

import re
from collections.abc import Mapping, Sequence

Roles = dict[str, list[str]]
Columns = Mapping[str, str | Sequence[str] | None]

# The column that lists the keys of a Dict state, as in "goal|arm/angle".
STATE_KEYS = "state_keys"
_STATE = ["state", "s", "obs", "observation"]
_NEXT = ["next{}", "{}next", "new{}", "{}prime"]
USUAL_NAMES = {
    "state": [*_STATE, "currentstate"],
    "action": ["action", "a", "act"],
    "reward": ["reward", "r", "rew"],
    "next_state": [*(form.format(name) for form in _NEXT for name in _STATE), "sp", "ns"],
    "terminated": ["terminated", "done", "terminal", "termination", "isterminal", "isdone"],
    "truncated": ["truncated", "timeout", "truncation", "timelimit", "timelimittruncated"],
    "ended": [],
    "episode": ["episode", "episodeid", "ep", "trajectory", "trajectoryid", "traj", "trajid"],
    "step": [],
    "time": [],
    "propensity": [],
    "valid": [],
    "row_discount": [],
}
# Fallbacks, used if no column has a usual name for the role and exactly one has a name from here.
_RARER_NAMES = {
    "state": ["observationstate"],
    "episode": ["epsid", "episodeindex"],
    "propensity": [
        *("propensity", "propensities", "pscore", "actionprob", "actionprobability"),
        *(a + b for a in ("behavior", "behaviour", "logging") for b in ("prob", "probability")),
    ],
}
_STEP_NAMES = ["step", "timestep", "t", "transitionnumber"]
_VECTOR_ROLES = ("state", "action", "next_state")
# The words of a name in snake_case, camelCase or plain text.
WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_COST = re.compile("(costs?|loss|losses|penalty|penalties|regrets?|expenses?)$", re.IGNORECASE)


def normalized(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(
        r"[\W_]+", "", re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "prime", name.lower())
    )


def is_usual(name: str, usual: Sequence[str]) -> bool:
    """Whether `name` is one of `usual`, or the plural of one."""
    key = normalized(name)
    return key in usual or (len(key) > 3 and key.removesuffix("s") in usual)


def names_a_cost(name: str) -> bool:
    """Whether one of the name's words says that less is better.

    >>> [*map(names_a_cost, ["Cost (EUR)", "lossPerStep", "totalcosts", "costume_sales"])]
    [True, True, True, False]
    """
    return any(map(_COST.search, WORD.findall(name)))


def option(role: str) -> str:
    """How to name the column of a role, in Python and on the command line."""
    return f"columns={{{role!r}: ...}} (--{role.replace('_', '-')})"


def none_option(role: str) -> str:
    """How to say that no column has a role."""
    return f"columns={{{role!r}: None}} (--{role.replace('_', '-')} '')"


def validate_columns(columns: Columns | None) -> Roles:
    """The user's mapping, with a list of names for each role; empty if no column has it."""
    given = {}
    for role, names in (columns or {}).items():
        if role not in USUAL_NAMES:
            raise ValueError(f"The keys of columns are {', '.join(USUAL_NAMES)}, got {role!r}.")
        several = names if isinstance(names, Sequence) and not isinstance(names, str) else [names]
        given[role] = [str(name) for name in several if name is not None and str(name)]
        if len(given[role]) > 1 and role not in _VECTOR_ROLES:
            raise ValueError(f"The {role} is one column, got {given[role]}.")
    return given


def find(requested: str, names: Sequence[str], source: str) -> str:
    """The one column that the user means by `requested`."""
    matches = [name for name in names if name == requested]
    matches = matches or [name for name in names if normalized(name) == normalized(requested)]
    if len(matches) != 1:
        count = "several columns" if matches else "no column"
        raise ValueError(f"{source} has {count} named {requested!r}; it has {listed(names)}.")
    return matches[0]


def count_known(names: Sequence[str], given: Roles) -> int:
    """How many of these cells are the name of a role."""
    requested = [normalized(name) for chosen in given.values() for name in chosen]
    usual = [*requested, *(name for role in USUAL_NAMES.values() for name in role)]
    return len({name for name in names if is_usual(name, usual) or _find_numbered([name], usual)})


def assign_roles(
    names: Sequence[str], given: Roles, extra: Sequence[str], source: str, bandit: bool
) -> Roles:
    """The columns of each role that the table has. A `bandit` log needs no state.

    `extra` names the policy's columns, which get the role "policy".
    """
    policy = [find(name, names, source) for name in extra]
    # The logged actions may be the policy too, if no other column could hold them.
    usual = [normalized(name) for name in given.get("action", [])] or USUAL_NAMES["action"]
    actions = [name for name in names if policy and is_usual(name, usual)]
    names = [name for name in names if name not in policy or actions == [name]]
    roles = {role: [find(name, names, source) for name in given[role]] for role in given}
    free = [name for name in names if not any(name in taken for taken in roles.values())]
    # TorchRL keeps a step's reward and flags under "next", and those of the step before beside it.
    rewards = roles.get("reward") or [x for x in free if is_usual(x, USUAL_NAMES["reward"])] or free
    nested = any(is_usual(name, ["nextreward"]) for name in rewards)
    for role, usual in USUAL_NAMES.items():
        if role in roles:
            continue
        matches = [name for name in free if is_usual(name, usual)]
        if nested and role in ("reward", "terminated", "truncated"):
            matches = [x for x in free if is_usual(x, [f"next{y}" for y in usual])] or matches
        if role == "terminated" and all(
            any(is_usual(name, [flag, f"next{flag}"]) for name in names)
            for flag in ("terminated", "truncated")
        ):
            matches = [name for name in matches if not is_usual(name, ["done", "nextdone"])]
        if len(matches) > 1:
            advice = f"choose with {option(role)}"
            if role == "terminated":
                advice += (
                    "; if one marks every end and the other a time limit, as in SCOPE-RL, name "
                    "them as ended (--ended) and truncated (--truncated)"
                )
            raise ValueError(f"In {source}, {listed(matches)} could each be {role}: {advice}.")
        rarer = [name for name in free if is_usual(name, _RARER_NAMES.get(role, []))]
        matches = matches or (rarer if len(rarer) == 1 else [])
        roles[role] = matches or (_find_numbered(free, usual) if role in _VECTOR_ROLES else [])
    if "step" not in given:
        roles["step"] = [name for name in free if is_usual(name, _STEP_NAMES)][:1]
    taken = {name for role in ("action", "reward", "propensity") for name in roles[role]}
    stateless = not roles["next_state"] and ("state" in given or bandit or set(names) == taken)
    for role in ("reward", "action", "state"):
        if not roles[role] and not (role == "state" and stateless):
            bandits = f" For a bandit log, set {none_option(role)}." if role == "state" else ""
            raise ValueError(
                f"{source} has no {role} column among {listed(names)}: name it with "
                f"{option(role)}.{bandits}"
            )
    if not roles["next_state"] and "next_state" not in given:
        roles["next_state"] = _find_next_state_columns(roles["state"], free)
    roles["policy"] = policy
    return {role: chosen for role, chosen in roles.items() if chosen}


def _find_numbered(names: Sequence[str], usual: Sequence[str]) -> list[str]:
    """Columns such as obs_0, obs_1 or state_feature_0, in the order of their numbers."""
    pattern = re.compile(rf"(?:{'|'.join(usual)})s?(?:feature|dim)?(\d+)")
    matches = [(pattern.fullmatch(normalized(name)), name) for name in names]
    return [name for _, name in sorted((int(match[1]), name) for match, name in matches if match)]


def _find_next_state_columns(state: Sequence[str], names: Sequence[str]) -> list[str]:
    """next_x and next_y, for the state columns x and y."""
    by_key = {normalized(name): name for name in names}
    for form in _NEXT:
        keys = [form.format(normalized(name)) for name in state]
        if all(key in by_key for key in keys):
            return [by_key[key] for key in keys]
    return []


def listed(names: Sequence[str]) -> str:
    """The first dozen names, for a message."""
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
