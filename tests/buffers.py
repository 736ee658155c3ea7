"""One simulator with a known value, and its log under any of the conventions."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

DISCOUNT, POLICY, LIMIT, ENVIRONMENTS = 0.9, np.array([0.2, 0.8]), 8, 3
# A corridor, in which action 1 mostly leads on and action 0 back. State 4 is terminal.
MOVES = np.zeros((4, 2, 5))
for _state, _action in itertools.product(range(4), range(2)):
    MOVES[_state, _action, _state + 1] = (0.2, 0.85)[_action]
    MOVES[_state, _action, max(_state - 1, 0)] = (0.8, 0.15)[_action]
REWARDS = {
    "dense": 1 + np.arange(4)[:, None, None] + np.array([0, 2])[:, None] + np.zeros(5),
    "sparse": np.zeros((4, 2, 1)) + (np.arange(5) == 4),
    "constant": np.ones((4, 2, 5)),
}


class Form(NamedTuple):
    """How a log is written. `time_axis` None is a table with one environment after another."""

    autoreset: str = "disabled"
    reward_row: str = "same"
    action_row: str = "same"
    time_axis: int | None = None
    empty_slots: str = "none"
    next_states: bool = True
    numeric: bool = False
    rewards: str = "dense"

    @property
    def conventions(self):
        return dict(zip(self._fields[:5], self, strict=False))


FORMS = [
    Form(*x)
    for x in itertools.product(
        ("disabled", "next_step", "same_step"),
        ("same", "next"),
        ("same", "next"),
        (None, 0, 1),
        ("none", "zeros"),
        (True, False),
        (False, True),
        REWARDS,
    )
]


def true_value(rewards):
    chain = np.einsum("a,sat->st", POLICY, MOVES)[:, :4]
    earned = np.einsum("a,sat,sat->s", POLICY, MOVES, REWARDS[rewards])
    return np.linalg.solve(np.eye(4) - DISCOUNT * chain, earned)[0]


@functools.cache
def episodes(seed, count):
    """Those of the uniform policy: states with the final one, and actions.

    A state's fraction is noise, which only a numeric log keeps.
    """
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        states, actions = [0], []
        while states[-1] < 4 and len(actions) < LIMIT:
            actions.append(random.integers(2))
            states.append(random.choice(5, p=MOVES[states[-1], actions[-1]]))
        found.append((states + random.uniform(0, 0.02, len(states)), np.array(actions)))
    return found


def _environment(form, own, random):
    """Rows of state, action, reward, next state, terminated and truncated."""
    rows, late = [], "next" in (form.reward_row, form.action_row)
    for (states, actions), (following, _) in zip(own, own[1:] + own[:1], strict=True):
        ids = states.astype(int)
        block = np.zeros((len(states), 6))
        block[:, 0], block[:, 3] = states, [*states[1:], following[0]]
        block[:-1, 1], block[:-1, 2] = actions, REWARDS[form.rewards][ids[:-1], actions, ids[1:]]
        block[-2, 4:] = ids[-1] == 4, ids[-1] < 4
        if form.autoreset == "next_step":
            block[-1, 1] = random.integers(2)
        elif form.autoreset == "same_step":
            block[-2, 3], block = following[0], block[:-1]
        elif not late:
            block = block[:-1]
        elif form.reward_row == "same":
            block[-2:, 4:] = block[[-1, -2], 4:]
        rows.append(block)
    rows = np.concatenate(rows)
    for column in [2, 4, 5] * (form.reward_row == "next") + [1] * (form.action_row == "next"):
        rows[:, column] = np.r_[0, rows[:-1, column]]
    return rows


def written(form, seed=0, count=240):
    """The log, as a dict of arrays."""
    random, whole = np.random.default_rng(seed), episodes(seed, count)
    runs = ENVIRONMENTS if form.time_axis is not None or form.empty_slots == "zeros" else 1
    parts = [_environment(form, whole[i::runs], random) for i in range(runs)]
    if form.empty_slots == "zeros":
        size = max(map(len, parts)) + 25
        rows = np.stack([np.pad(x, [(0, size - len(x)), (0, 0)]) for x in parts])
    else:
        rows = np.stack([x[: min(map(len, parts))] for x in parts])
    rows = {None: rows.reshape(-1, 6), 0: rows.swapaxes(0, 1), 1: rows}[form.time_axis]
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    log = dict(zip(names, np.moveaxis(rows, -1, 0), strict=True))
    for name in ("action", *["obs", "next_obs"] * (not form.numeric)):
        log[name] = log[name].astype(int)
    return {name: x for name, x in log.items() if form.next_states or name != "next_obs"}


def is_right(log, form, seed=0, count=240):
    """Whether a `Log` has nothing but the simulator's own episodes, and nearly all their steps."""
    true = set()
    for states, actions in episodes(seed, count):
        ids = states.astype(int)
        seen = states if form.numeric else ids
        rewards = REWARDS[form.rewards][ids[:-1], actions, ids[1:]]
        for after in (np.where(ids[1:] == 4, -2, seen[1:]), np.where(ids[1:] == 4, -2, -1)):
            true |= set(zip(seen, actions, rewards, after, strict=False))
    value = log.states.astype(float).ravel()
    after = np.where(log.terminated, -2, np.where(log.next_state < 0, -1, value[log.next_state]))
    read = zip(
        value[log.state], log.actions.astype(int)[log.action], log.reward, after, strict=True
    )
    total = sum(len(actions) for _, actions in episodes(seed, count))
    return (
        set(read) <= true
        and 0.85 * total < len(log.reward) <= total
        and (value[log.state[log.starts]] < 1).all()
        and 0.85 * count < len(log.starts) <= count
        and np.sum(after == -1) <= len(log.starts)
    )
