"""Simulators whose values are known, for the calibration study.

`TUNING` is where the verdict's rules were settled, and `REPORTING` is only ever reported on. A new
rule is tried on the first, and a simulator that has shaped a rule moves there.
"""

import dataclasses
import functools
from collections.abc import Callable
from importlib.metadata import distribution

import numpy as np

_ROLLOUTS = 400_000


@dataclasses.dataclass(frozen=True)
class Simulator:
    """A problem, the policy that logs it and the one to evaluate. Functions take batches.

    Attributes:
        start: (count, random) -> states.
        step: (states, actions, random) -> next states, rewards, and which terminate.
        logging, target: states -> probabilities.
        limit: The time limit of logged episodes.
        large: From how many episodes a log counts as large with good overlap; None if never.
        exact: policy -> its value, where that can be solved for; otherwise rollouts give it.
    """

    kind: str
    start: Callable
    step: Callable
    logging: Callable
    target: Callable
    discount: float
    limit: int = 10_000
    large: int | None = None
    sizes: tuple[int, ...] = (30, 100, 300, 1000, 3000)
    exact: Callable | None = None

    def steps(self, policy, episodes, limit, random):
        episode, state = np.arange(episodes), self.start(episodes, random)
        for time in range(limit):
            chances = policy(state)
            action = _draw(chances, random)
            after, reward, done = self.step(state, action, random)
            yield {
                "episode": episode,
                "state": state,
                "action": action,
                "reward": reward,
                "next_state": after,
                "terminated": done,
                "truncated": ~done & (time == limit - 1),
                "propensity": chances[np.arange(len(action)), action],
            }
            episode, state = episode[~done], after[~done]
            if not len(episode):
                return

    def log(self, episodes, random, propensities=False):
        steps = list(self.steps(self.logging, episodes, self.limit, random))
        keys = [key for key in steps[0] if propensities or key != "propensity"]
        return {key: np.concatenate([step[key] for step in steps]) for key in keys}

    @functools.cached_property
    def truth(self):
        return self.value(self.target)

    def value(self, policy):
        if self.exact is not None:
            return self.exact(policy)
        limit = 10_000 if self.discount == 1 else int(np.log(1e-6) / np.log(self.discount))
        steps = self.steps(policy, _ROLLOUTS, limit, np.random.default_rng(0))
        return sum(self.discount**t * x["reward"].sum() for t, x in enumerate(steps)) / _ROLLOUTS


def _draw(chances, random):
    sums = chances.cumsum(1)
    return np.sum(random.random((len(sums), 1)) * sums[:, -1:] >= sums, 1)


def _finite(kind, moves, rewards, ends, start, logging, target, discount, noise=0.0, **more):
    """From moves and rewards [S, A, S], and the states that end an episode."""
    rewards, going = np.broadcast_to(rewards, moves.shape), ~ends
    mean_rewards = np.einsum("sat,sat->sa", moves, rewards)

    def exact(policy):
        chances = policy(np.arange(len(start)))
        chain = np.einsum("sa,sat->st", chances, moves) * going * going[:, None]
        earned = np.sum(chances * mean_rewards, 1)
        return float(start @ np.linalg.solve(np.eye(len(chain)) - discount * chain, earned))

    def step(state, action, random):
        after = _draw(moves[state, action], random)
        reward = rewards[state, action, after] + noise * random.normal(size=len(state))
        return after, reward, ends[after]

    def first(count, random):
        return random.choice(len(start), count, p=start)

    policies = logging.__getitem__, target.__getitem__
    return Simulator(kind, first, step, *policies, discount, exact=exact, **more)


def _binary(chance):
    """A policy of two actions, from the chance of the second."""
    return lambda x: np.column_stack([1 - chance(x), chance(x)])


def _even(x):
    return np.full((len(x), 2), 0.5)


def _box(size):
    return lambda count, random: random.uniform(-1, 1, (count, size))


def _garnet(kind, states, actions, evenness, on_policy, **more):
    random, ends = np.random.default_rng(states), np.arange(states + 1) == states
    moves = 0.85 * random.dirichlet(np.full(states, 3 / states), (states + 1, actions))
    moves = np.concatenate([moves, np.full((states + 1, actions, 1), 0.15)], -1)
    logging = random.dirichlet(np.full(actions, evenness), states + 1)
    target = logging if on_policy else random.dirichlet(np.full(actions, 0.3), states + 1)
    rewards = random.normal(size=(states + 1, actions, 1)) / 2
    return _finite(kind, moves, rewards, ends, ~ends / states, logging, target, 0.95, 1.0, **more)


def tied():
    """No action matters, so the logged policy is optimal and every seeming gain is noise."""
    random, ends = np.random.default_rng(0), np.arange(11) == 10
    moves = np.column_stack([0.85 * random.dirichlet(np.ones(10), 11), np.full(11, 0.15)])
    moves, even = np.repeat(moves[:, None], 4, 1), np.full((11, 4), 0.25)
    return _finite("table", moves, random.normal(size=11), ends, ~ends / 10, even, even, 0.95, 1.0)


def _ladder():
    """Only the top pays. A climb may slip, and the other action may fall off."""
    size = 8
    moves, rungs = np.zeros((size, 2, size)), np.arange(1, size - 1)
    moves[rungs, 1, rungs + 1], moves[rungs, 1, rungs - 1] = 0.8, 0.2
    moves[rungs, 0, rungs - 1], moves[rungs, 0, 0] = 0.7, 0.3
    moves[1, 0, 0] = 1
    ends, unit = ~np.isin(np.arange(size), rungs), np.eye(size)
    policies = np.full((size, 2), 0.5), np.tile([0.0, 1.0], (size, 1))
    return _finite("table, rare reward", moves, unit[-1], ends, unit[2], *policies, 1.0)


def _drift(kind, reward, logging, **more):
    def step(x, action, random):
        after = 0.7 * x + 0.5 * (action[:, None] - 0.5) + 0.25 * random.normal(size=x.shape)
        return after.clip(-1, 1), reward(x[:, 0], action, random), random.random(len(x)) < 0.2

    target = _binary(lambda x: np.where(np.abs(x[:, 0]) > 0.4, 0.9, 0.2))
    return Simulator(kind, _box(1), step, logging, target, 0.95, **more)


def _wave(x, action, random):
    return np.sin(3 * x) * action + x**2 + 0.5 * random.normal(size=len(x))


def _jackpot(x, action, random):
    return 10.0 * (random.random(len(x)) < 0.01 * action * (1 + x))


def _swirl():
    def step(x, action, random):
        after = x @ np.array([[0.7, 0.3], [-0.3, 0.7]]) + 0.3 * random.normal(size=x.shape)
        after[:, 0] += 0.6 * (action - 0.5)
        return after, np.cos(2 * x[:, 0]) + x[:, 0] * x[:, 1], np.abs(after[:, 1]) > 1

    target = _binary(lambda x: np.where(x[:, 0] < 0, 0.8, 0.2))
    return Simulator("2 numbers, time limit", _box(2), step, _even, target, 0.9, 8, large=1000)


def _frozen_lake():
    import gymnasium

    table, moves = gymnasium.make("FrozenLake-v1").unwrapped.P, np.zeros((16, 4, 16))
    for state, action in np.ndindex(16, 4):
        for chance, after, *_ in table[state][action]:
            moves[state, action, after] += chance
    ends, unit = np.isin(np.arange(16), [5, 7, 11, 12, 15]), np.eye(16)
    policies = np.full((16, 4), 0.25), _optimal(moves, unit[15], ends, 0.99)
    return _finite("table, rare reward", moves, unit[15], ends, unit[0], *policies, 0.99, limit=100)


def _optimal(moves, rewards, ends, discount):
    values = np.zeros(len(ends))
    for _ in range(500):
        q = moves @ (rewards + discount * values * ~ends)
        values = q.max(1)
    return np.eye(q.shape[1])[q.argmax(1)]


def _sepsis(best):
    model = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    moves, expert, states = model["tx_mat"], model["expert_policy"], np.arange(716)
    ends, rewards = states >= 713, 1.0 * (states == 714)
    target = _optimal(moves, rewards, ends, 1) if best else expert
    kind, large = ("table, poor overlap", None) if best else ("table, 17,825 pairs", 10_000)
    more = {"large": large, "sizes": (100, 1000, 10_000)}
    return _finite(kind, moves, rewards, ends, model["d_0"], expert, target, 1.0, **more)


def _inventory():
    """Order 0 to 2 items for a shelf of 6, and sell up to 3. The target tops the shelf up to 4."""
    moves, rewards = np.zeros((2, 7, 3, 7))
    for stock, order, demand in np.ndindex(7, 3, 4):
        held = min(stock + order, 6)
        left = max(held - demand, 0)
        moves[stock, order, left] += 0.25
        rewards[stock, order, left] = 3 * (held - left) - order - 0.2 * left
    policies = np.full((7, 3), 1 / 3), np.eye(3)[np.clip(4 - np.arange(7), 0, 2)]
    ends, start = np.zeros(7, bool), np.full(7, 1 / 7)
    return _finite(
        "table, time limit", moves, rewards, ends, start, *policies, 0.9, limit=8, large=1000
    )


def _machine():
    """Wear costs more and more, and may end in a breakdown. The second action repairs."""

    def step(x, action, random):
        wear = np.where(action == 1, 0, x[:, 0])
        after = np.minimum(wear + random.exponential(0.2, len(x)), 1)
        broken = random.random(len(x)) < 0.1 + 0.3 * wear**2
        return after[:, None], 1 - 2 * wear**2 - 0.8 * action - 2 * broken, broken

    logging, target = _binary(lambda x: 0.3 + 0 * x[:, 0]), _binary(lambda x: 1.0 * (x[:, 0] > 0.5))
    return Simulator(
        "1 number", lambda n, r: r.random((n, 1)), step, logging, target, 0.95, large=1000
    )


def _puck():
    """Push a puck with friction toward the middle."""

    def step(x, action, random):
        speed = 0.6 * x[:, 1] + 0.5 * (action - 0.5) + 0.2 * random.normal(size=len(x))
        after = np.column_stack([0.9 * x[:, 0] + 0.4 * speed, speed])
        return after, np.exp(-2 * x[:, 0] ** 2) - 0.2 * speed**2, np.zeros(len(x), bool)

    target = _binary(lambda x: 1 / (1 + np.exp(2 * x[:, 0] + x[:, 1])))
    return Simulator("2 numbers, time limit", _box(2), step, _even, target, 0.85, 6, large=1000)


def _dosing():
    """Only the sick are treated in the log. The target treats all, which harms the healthy."""

    def step(x, action, random):
        after = (0.8 * x - 0.2 * action[:, None] + 0.3 * random.normal(size=x.shape)).clip(-1, 1)
        harm = 3 * action * np.maximum(-x[:, 0] - 0.2, 0)
        reward = -x[:, 0] - harm + 0.5 * random.normal(size=len(x))
        return after, reward, random.random(len(x)) < 0.25

    logging = _binary(lambda x: 1 / (1 + np.exp(-10 * x[:, 0])))
    return Simulator(
        "1 number, poor overlap", _box(1), step, logging, _binary(lambda x: 1 + 0 * x[:, 0]), 0.9
    )


def _cart_pole():
    from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

    def step(x, action, random):
        env = CartPoleVectorEnv(len(x))
        env.reset(seed=0)
        env.state = x.T.copy()
        return env.step(action)[:3]

    def start(count, random):
        return random.uniform(-0.05, 0.05, (count, 4))

    target = _binary(lambda x: np.where(x[:, 2] + 0.5 * x[:, 3] > 0, 0.65, 0.35))
    return Simulator(
        "4 numbers", start, step, _even, target, 0.95, sizes=(30, 100, 300, 1000), large=1000
    )


TUNING = {
    "garnet": lambda: _garnet("table", 10, 3, 20, False, large=1000),
    "garnet-skewed": lambda: _garnet("table, poor overlap", 30, 5, 0.7, False),
    "garnet-wide": lambda: _garnet("table, 1,000 pairs", 100, 10, 0.5, True, large=3000),
    "ladder": _ladder,
    "drift": lambda: _drift("1 number", _wave, _even, large=1000),
    "drift-skewed": lambda: _drift(
        "1 number, poor overlap", _wave, _binary(lambda x: np.clip(0.5 + x[:, 0], 0, 1))
    ),
    "jackpot": lambda: _drift("1 number, rare reward", _jackpot, _even, large=1000),
    "swirl": _swirl,
}
REPORTING = {
    "frozen-lake": _frozen_lake,
    "inventory": _inventory,
    "sepsis-expert": lambda: _sepsis(False),
    "sepsis-optimal": lambda: _sepsis(True),
    "machine": _machine,
    "puck": _puck,
    "dosing": _dosing,
    "cart-pole": _cart_pole,
}
