"""The cases of `benchmarks.speed` that start from a file."""

import itertools
from functools import partial

import numpy as np
import pandas as pd

import jaxstab as js
from benchmarks.harness import Case

_DISCOUNT = 0.99


def write_cart_pole(rows, directory):
    js.collect("CartPole-v1", num_steps=rows).to_csv(path := directory / "log.csv", index=False)
    return path


def write_table(rows, directory, rows_per_pair=100):
    """States that follow each other at random, which is the worst case for a sparse solver."""
    random = np.random.default_rng(0)
    pair = random.permutation(np.arange(rows) % (rows // rows_per_pair))
    log = {"state": pair // 5, "action": pair % 5, "next_state": np.roll(pair // 5, -1)}
    log |= {"reward": random.normal(size=rows).round(5), "done": random.random(rows) < 0.05}
    log["done"][-1] = True
    pd.DataFrame(log).to_csv(path := directory / "log.csv", index=False)
    return path


def write_vectors(rows, directory):
    """A linear system in D4RL's layout, with HalfCheetah's 17 observations and 6 actions."""
    random, count = np.random.default_rng(0), rows // 1000
    actions = random.uniform(-1, 1, (count, 1000, 6)).astype("f")
    states, gain = np.zeros((count, 1001, 17), "f"), random.normal(size=(6, 17))
    states[:, 0] = random.normal(size=(count, 17))
    for step in range(1000):
        states[:, step + 1] = 0.95 * states[:, step] + 0.2 * actions[:, step] @ gain
    log = {"observations": states[:, :-1], "next_observations": states[:, 1:], "actions": actions}
    log = {name: x.reshape(rows, -1) for name, x in log.items()}
    log |= {"rewards": log["next_observations"][:, 0], "terminals": np.zeros(rows, bool)}
    np.savez(path := directory / "log.npz", timeouts=np.arange(rows) % 1000 == 999, **log)
    return path


def load_arrays(path):
    with np.load(path) as archive:
        return len(dict(archive))


def solve_table(path):
    """The uniform policy's action values, with no interval and no checks."""
    import scipy.sparse.linalg

    log = pd.read_csv(path)
    pair = (5 * log["state"] + log["action"]).to_numpy()
    counts, share = np.bincount(pair), _DISCOUNT * ~log["done"].to_numpy()
    moves = scipy.sparse.csr_array((share / counts[pair], (pair, log["next_state"])))
    system = scipy.sparse.linalg.LinearOperator(
        (len(counts),) * 2, lambda q: q - moves @ q.reshape(-1, 5).mean(1), dtype=float
    )
    return scipy.sparse.linalg.gmres(system, np.bincount(pair, log["reward"]) / counts)[0]


def solve_polynomial(path):
    """The uniform policy's LSTD weights at degree 4, with no interval and no checks."""
    log = pd.read_csv(path)
    powers = list(itertools.combinations_with_replacement(range(5), 4))
    sides = (np.insert(log.filter(regex=x).to_numpy(), 0, 1, 1) for x in (r"^state_\d", "^next_"))
    now, following = (np.column_stack([x[:, p].prod(1) for p in powers]) for x in sides)
    phi = np.hstack([now * (log["action"].to_numpy() == a)[:, None] for a in (0, 1)])
    psi = np.tile(following * (_DISCOUNT / 2 * ~log["terminated"].to_numpy())[:, None], 2)
    return np.linalg.lstsq(phi.T @ (phi - psi), phi.T @ log["reward"].to_numpy())[0]


def lean(state):
    """A policy that mostly pushes the cart the way that the pole falls."""
    return [0.35, 0.65] if state[2] + 0.5 * state[3] > 0 else [0.65, 0.35]


def evaluate(path, policy="uniform", **options):
    js.evaluate(path, discount=_DISCOUNT, policy=policy, **options)


def compare_policies(path):
    policies = {"logged": "logged", "uniform": "uniform", "leaning": lean}
    js.compare_policies(path, policies, discount=_DISCOUNT, progress=False)


def improve(path):
    js.improve(path, discount=_DISCOUNT, progress=False)


def certify_log(path):
    js.certify_log(path, discount=_DISCOUNT, policy="uniform", progress=False)


def load_problem(path):
    js.FixedData.from_log(path, discount=_DISCOUNT)


def count_rows(path):
    return len(pd.read_csv(path))


def collect(steps):
    js.collect("CartPole-v1", num_steps=steps)


def step_environment(steps):
    import gymnasium

    environment, rows = gymnasium.make("CartPole-v1"), []
    environment.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=steps).tolist():
        rows.append(row := environment.step(action))
        if row[2] or row[3]:
            environment.reset()


_numeric = partial(Case, 10_000, "rows", prepare=write_cart_pole)
_SOLVE, _EVALUATE = {"one solve": solve_table}, {"`evaluate`": evaluate}
CASES = {
    "`collect`": Case(10_000, "steps", collect, {"Gymnasium alone": step_environment}),
    "`from_log`": Case(
        100_000, "rows", load_problem, {"`read_csv`": count_rows}, 0, write_cart_pole
    ),
    "`from_log`, 17 observations and 6 actions": Case(
        100_000, "rows", load_problem, {"`np.load`": load_arrays}, 0, write_vectors
    ),
    "`evaluate` a table": Case(100_000, "rows", evaluate, _SOLVE, prepare=write_table),
    "`evaluate` a wide table": Case(
        10_000, "rows", evaluate, _SOLVE, prepare=partial(write_table, rows_per_pair=2)
    ),
    "`evaluate` numeric states": _numeric(evaluate, {"one solve": solve_polynomial}),
    "`evaluate` a rule": Case(
        10_000, "rows", partial(evaluate, algorithm=js.TD()), _SOLVE, prepare=write_table
    ),
    "`compare_policies`, of three": _numeric(compare_policies, _EVALUATE),
    "`improve`": _numeric(improve, _EVALUATE),
    "`certify_log`": _numeric(certify_log, _EVALUATE),
}
