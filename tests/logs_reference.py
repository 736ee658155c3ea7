"""Simulated logs, and plain dense fits of them that share no code with jaxstab.ope."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxstab.log_io.reading import read_log

CASES = Path(__file__).parent / "logs" / "cases"


def get_refusal(log, **options):
    """The message with which the reader refuses a log that it could read in several ways."""
    with pytest.raises(ValueError, match="more than one way to read") as caught:
        read_log(log, **options)
    return str(caught.value)


def random_mdp(seed, states=6, actions=2, stop=0.15):
    """Transition probabilities [S, A, S + 1], whose last state is the end, and mean rewards."""
    random = np.random.default_rng(seed)
    moves = random.dirichlet(np.full(states, 0.5), (states, actions)) * (1 - stop)
    ends = np.full((states, actions, 1), stop)
    return np.concatenate([moves, ends], -1), random.normal(size=(states, actions))


def true_value(mdp, policy, discount):
    """From the starts of `simulate`: states 0 and 1, evenly."""
    moves, rewards = mdp
    chain = np.einsum("sa,sat->st", policy, moves[..., :-1])
    values = np.linalg.solve(np.eye(len(chain)) - discount * chain, (policy * rewards).sum(1))
    return values[:2].mean()


def finite_value(mdp, policy, discount, horizon):
    """The same for a fixed number of steps."""
    moves, rewards = mdp
    values = np.zeros(len(rewards))
    for _ in range(horizon):
        values = np.sum(policy * (rewards + discount * moves[..., :-1] @ values), 1)
    return values[:2].mean()


def limited(log, steps):
    """The log under a time limit."""
    step = log.groupby("episode").cumcount()
    return log.assign(truncated=(step == steps - 1) & ~log.done)[step < steps]


def doubted(result, words):
    return any(words in sentence for sentence in result.doubts)


def simulate(mdp, episodes, seed):
    """Complete episodes of the uniform policy."""
    moves, rewards = mdp
    random, rows, end = np.random.default_rng(seed), [], len(rewards)
    cumulative = moves.cumsum(-1)
    for episode in range(episodes):
        state = int(random.integers(2))
        while state != end:
            action = int(random.integers(rewards.shape[1]))
            following = min(end, int(np.searchsorted(cumulative[state, action], random.random())))
            reward = round(rewards[state, action] + random.normal(), 4)
            rows.append((episode, state, action, reward, following, following == end))
            state = following
    return pd.DataFrame(
        rows, columns=["episode", "state", "action", "reward", "next_state", "done"]
    )


def first_states(log):
    return log.groupby("episode").state.first().to_numpy()


def one_hot(log, policy, discount, starts):
    """Dense phi, r, g and psi over the logged pairs, and the mean features of the starts."""
    pairs = sorted(set(zip(log.state, log.action, strict=True)))
    phi = np.array([[row == pair for pair in pairs] for row in zip(log.state, log.action)], float)  # noqa: B905
    owner = np.array([s for s, _ in pairs])
    if isinstance(policy, str):
        mass = phi.sum(0) if policy == "logged" else np.ones(len(pairs))
    else:
        mass = np.array([policy[pair] for pair in pairs])

    def expected(states):
        own = (np.asarray(states)[:, None] == owner[None]) * mass[None]
        total = own.sum(1, keepdims=True)
        return own / np.where(total > 0, total, 1)

    gammas = discount * ~log.done.to_numpy()
    return phi, log.reward.to_numpy(), gammas, expected(log.next_state), expected(starts).mean(0)


def second_samples(phi):
    """The next row with the same features, wrapping around."""
    second = np.empty(len(phi), int)
    for i in range(len(phi)):
        same = np.flatnonzero((phi == phi[i][None]).all(1))
        second[i] = same[(list(same).index(i) + 1) % len(same)]
    return second


def dense_value(data, method="lstd", ridge=0.0):
    """NaN where the system has no answer."""
    phi, reward, gammas, psi, start = data
    u = phi - gammas[:, None] * psi
    matrix, vector = phi.T @ u, phi.T @ reward
    if method == "brm":
        second = second_samples(phi)
        matrix = u.T @ u[second] + u[second].T @ u
        vector = u.T @ reward[second] + u[second].T @ reward
    matrix = matrix / len(phi) + ridge * np.eye(len(start))
    least = np.linalg.eigvalsh(matrix)[0] if method == "brm" else np.linalg.svd(matrix)[1][-1]
    return start @ np.linalg.solve(matrix, vector / len(phi)) if least > 1e-12 else np.nan
