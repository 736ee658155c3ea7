"""The fitted Q and V of each state, as a table."""

import numpy as np
import pandas as pd

from jaxstab.ope.estimators.estimator import Design
from jaxstab.ope.estimators.tabular import TabularDesign


def tabulate(
    design: Design, theta: np.ndarray, states: np.ndarray, actions: np.ndarray
) -> pd.DataFrame:
    """A row for each state and action, with the policy's probability, `q`, and the state's `v`.

    A table has its logged pairs, and the count of `rows` behind each. Numeric states have every
    action, at the starts and the next states.
    """
    if isinstance(design, TabularDesign):
        counts, state = np.bincount(design.pair), design.pair_state
        policy = design.policy(counts)
        ids = {"state": states[state], "action": actions[design.pair_action]}
        v = design.by_state(policy * theta)[state]
        return pd.DataFrame(ids | {"probability": policy, "q": theta, "v": v, "rows": counts})
    going, count = design.next_policy.any(1), len(actions)
    state = np.r_[design.start, design.next_state[going]]
    policy = np.r_[design.start_policy, design.next_policy[going]]
    states = design.states
    _, first, which = np.unique(states[state], axis=0, return_index=True, return_inverse=True)
    # The rows of one state may differ in their policy, as logged actions do, and are averaged.
    policy = pd.DataFrame(policy).groupby(which.ravel()).mean().to_numpy()
    q = design.features[state[first]] @ theta.reshape(count, -1).T
    frame = pd.DataFrame(states[state[first]].repeat(count, 0)).add_prefix("state_")
    return frame.assign(
        action=np.tile(actions, len(q)),
        probability=policy.ravel(),
        q=q.ravel(),
        v=np.sum(policy * q, 1).repeat(count),
    )
