"""The certificate's bounds against the truth: python -m benchmarks.coverage [words of a setting]

Each setting certifies many datasets. For each, fresh rows or episodes are put in random places,
and the public `fit` or `evaluate` is run again. A refit that fails counts as an infinite gap for
the quantile, and is left out of the mean, as the promises say.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxstab as js
from benchmarks import harness
from jaxstab.ope.certificate.second_fit import Split

SPARE, DISCOUNT = 59, 0.9


class Trial(NamedTuple):
    """One gap on one dataset: its bounds, and the fresh gaps that each is held against."""

    expected: float
    quantile: float
    for_mean: np.ndarray
    for_quantile: np.ndarray


# A source gives a list of `count` independent units. Those of arrays are `Transitions`.


def rows_of(problem):
    def source(random, count, target=False):
        sample = problem.sample_target if target else problem.sample
        rows = jax.device_get(sample(jax.random.key(random.integers(2**31)), count))
        return [jax.tree.map(lambda x, i=i: x[i : i + 1], rows) for i in range(count)]

    return source


def each(unit):
    return lambda random, count: [unit(random) for _ in range(count)]


def one_feature(feature, reward):
    ones = np.ones(len(reward))
    return js.Transitions((feature * ones)[:, None], reward, 0 * ones, ones[:, None])


def short_and_paid(random):
    return one_feature(1, np.array([10.0]) if random.random() < 0.5 else np.zeros(50))


def rare_large_feature(random):
    return one_feature(15 if random.random() < 0.02 else 1, random.normal(size=1))


def heavy_reward(random):
    return one_feature(1, random.pareto(1.5, 1))


def walk(random, lengths, chances, trace=False):
    """An episode among five states, whose rewards are higher if it is long."""
    length = random.choice(lengths, p=chances)
    table, state = np.eye(5), random.integers(5, size=length + 1)
    reward = state[:-1] + np.log(length) + random.normal(size=length)
    step = np.arange(length)
    declared = {"first": step == 0, "ratio": random.choice([0.2, 1.8], length)} if trace else {}
    discount = DISCOUNT * (step < length - 1)
    return js.Transitions(table[state[:-1]], reward, discount, table[state[1:]], **declared)


def walks(lengths, chances, trace=False):
    return each(functools.partial(walk, lengths=lengths, chances=chances, trace=trace))


def of_arrays(source, algorithm, size, options, seed, fresh):
    """The parameter gap and the Bellman gap; nothing if the fit itself fails."""
    random, key, options = np.random.default_rng(seed), jax.random.key(seed), dict(options)
    on_target = {"target": True} if options.pop("on_target", False) else {}
    data, spare, new = (source(random, count) for count in (size, SPARE, fresh))
    test = joined(source(random, 500 if on_target else size, **on_target))
    given = {"spare": joined(spare), "test": test}
    if any(len(x.reward) > 1 for x in data):
        given |= {"episodes": labels(data), "spare_episodes": labels(spare)}
    found = js.certify(algorithm, joined(data), key=key, progress=False, **given, **options)
    if np.isnan(found.parameter_gap.expected):
        return []

    def fitted(units):
        solution = js.fit(algorithm, joined(units), key=key, **options)
        weights = np.asarray(solution.weights)
        weights = weights * np.nan if solution.status == js.Status.DIVERGED else weights
        differences = test.features - test.discount[:, None] * test.next_features
        squares = (differences @ weights - test.reward) ** 2
        return weights, squares if test.ratio is None else squares * test.ratio

    weights, squares = fitted(data)
    twins = [fitted(replaced(data, unit, random)) for unit in new]
    gaps = [(np.linalg.norm(w - weights), np.abs(x - squares).mean()) for w, x in twins]
    pairs = zip((found.parameter_gap, found.bellman_gap), np.transpose(gaps), strict=True)
    return [Trial(bound.expected, bound.quantile, truth, truth) for bound, truth in pairs]


def joined(units):
    return jax.tree.map(lambda *x: np.concatenate(x), *units)


def labels(units):
    return np.repeat(np.arange(len(units)), [len(x.reward) for x in units])


def replaced(units, new, random):
    place = random.integers(len(units))
    return [*units[:place], new, *units[place + 1 :]]


# The episodes of a log are arrays with a row for each step: its state, action, reward and next
# state. Each ends by terminating.


def rare_start(random):
    state = random.choice(3, p=[0.49, 0.49, 0.02])
    return np.array([[state, 0, [0, 100, 2000][state] + random.normal(), 0]])


def long_and_costly(random):
    length = 40 if random.random() < 0.1 else 2
    state, action = random.integers(3, size=length + 1), random.integers(2, size=length)
    reward = state[:-1] * action - np.log(length) + random.normal(size=length)
    return np.column_stack([state[:-1], action, reward, state[1:]])


def heavy_states(random):
    length = random.choice([2, 8])
    state, action = random.standard_t(4, length + 1), random.integers(2, size=length)
    reward = np.sin(state[:-1]) + action + random.normal(size=length)
    return np.column_stack([state[:-1], action, reward, state[1:]])


def as_log(episodes):
    log = pd.DataFrame(
        np.concatenate(episodes), columns=["state", "action", "reward", "next_state"]
    )
    episode = np.repeat(np.arange(len(episodes)), [*map(len, episodes)])
    return log.assign(episode=episode, terminated=np.diff(episode, append=-1) != 0)


def of_log(source, algorithm, size, options, seed, fresh):
    """The value gap. Its quantile is of the second fit, which lacks the held-out episodes."""
    random = np.random.default_rng(seed)
    options = {"discount": DISCOUNT, "policy": "logged", "algorithm": algorithm} | options
    data = source(random, size)
    bound = js.certify_log(as_log(data), progress=False, **options).value_gap

    def value(episodes):
        return js.evaluate(as_log(episodes), num_resamples=40, **options).value

    def gaps(episodes, count):
        twins = [value(replaced(episodes, new, random)) for new in source(random, count)]
        return np.abs(np.subtract(twins, value(episodes)))

    part = [data[i] for i in np.sort(Split.drawn(size, SPARE, 0).fitted)]
    return [Trial(bound.expected, bound.quantile, gaps(data, fresh // 5), gaps(part, fresh))]


def settings():
    """For each: how it is measured, the source, the algorithm, the units in a dataset, options."""
    sarsa, target = js.FittedSARSA, {"on_target": True}
    near, far = rows_of(js.BoyanChain()), rows_of(js.BoyanChain(0.03))
    baird, start = rows_of(js.Baird()), {"initial_weights": js.Baird().initial_weights()}
    traced, in_turn = walks([2, 30], [0.8, 0.2], trace=True), {"order": "sequential"}
    arrays = {
        "Boyan, on-policy, K = 1": (near, sarsa(), 100, target),
        "Boyan, on-policy, K = 1000": (near, sarsa(target_period=1000), 100, target),
        "Boyan, off-policy, K = 1": (far, sarsa(), 100, target),
        "Boyan, off-policy, K = 1000": (far, sarsa(target_period=1000), 100, target),
        "Garnet, K = 10": (rows_of(js.Garnet()), sarsa(target_period=10), 100, {}),
        "Baird, K = 1": (baird, sarsa(0.01), 100, start),
        "Baird, K = 100": (baird, sarsa(0.01, 100), 100, start),
        "rows: Pareto rewards, LSTD with a ridge": (each(heavy_reward), js.LSTD(0.1), 40, {}),
        "rows: a rare feature that makes TD diverge": (each(rare_large_feature), js.TD(), 20, {}),
        "episodes: 1 row with a reward or 50 with none, SARSA": (
            each(short_and_paid),
            sarsa(),
            40,
            {},
        ),
        "episodes: a tenth of 200 rows and the rest of 1, LSTD with a ridge": (
            walks([1, 200], [0.9, 0.1]),
            js.LSTD(0.01),
            40,
            {},
        ),
        "episodes: 5 rows each, TD in a given order": (
            walks([5], [1]),
            js.TD(num_updates=1000),
            40,
            {"order": np.arange(1000) % 200},
        ),
        "episodes: 2 or 30 rows, TD(0.8) with ratios": (
            traced,
            js.TD(0.02, num_updates=1000, trace=0.8),
            40,
            in_turn,
        ),
        "episodes: 2 or 30 rows, LSTD(0.8) with a ridge": (
            traced,
            js.LSTD(0.01, trace=0.8),
            40,
            {},
        ),
    }
    logs = {
        "log: a rare start of great value": (each(rare_start), js.LSTD(), 200, {}),
        "log: 2 or 40 rows, LSTD with a ridge": (each(long_and_costly), js.LSTD(0.01), 150, {}),
        "log: 2 or 40 rows, TD": (each(long_and_costly), js.TD(0.1, num_updates=100), 150, {}),
        "log: heavy-tailed states, a quadratic with a ridge": (
            each(heavy_states),
            js.LSTD(0.01),
            150,
            {"features": js.Polynomial(2)},
        ),
        "log: heavy-tailed states, the default features": (each(heavy_states), js.LSTD(), 150, {}),
    }
    return {name: (of_arrays, *x) for name, x in arrays.items()} | {
        name: (of_log, *x) for name, x in logs.items()
    }


def summary(trials):
    """Both bounds over their truths, and the share of datasets whose quantile falls short."""
    bounded = [x for x in trials if np.isfinite(x.expected)]
    mean = np.mean([np.nan_to_num(x.for_mean, nan=0, posinf=0).mean() for x in bounded])
    gaps = np.nan_to_num([x.for_quantile for x in trials], nan=np.inf, posinf=np.inf)
    bounds, truths = (
        np.array([x.quantile for x in trials]),
        np.quantile(gaps, 0.95, 1, method="inverted_cdf"),
    )
    finite = np.isfinite(bounds) & np.isfinite(truths)
    return (
        f"{np.mean([x.expected for x in bounded]) / mean:.2f}",
        f"{np.median(bounds[finite] / truths[finite]):.2f}",
        f"{np.mean(truths > bounds * (1 + 1e-9)):.0%}",
    )


def measured(name, datasets, fresh):
    with jax.enable_x64(True):
        measure, *setting = settings()[name]
        trials = [x for seed in range(datasets) if (x := measure(*setting, seed, fresh))]
    cells = zip(*map(summary, zip(*trials, strict=True)), strict=True)
    return name, len(trials), *map(" / ".join, cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--datasets", type=int, default=100)
    parser.add_argument("--fresh", type=int, default=200)
    flags = parser.parse_args()
    harness.print_machine()
    print("A cell is for the parameter gap / the Bellman gap, or for a log's value gap.")
    names = [name for name in settings() if any(word in name for word in flags.words)]
    header = "expected over the true mean", "quantile over the true one", "quantile falls short"
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(
        harness.CORES, context, max_tasks_per_child=1
    ) as pool:
        job = functools.partial(measured, datasets=flags.datasets, fresh=flags.fresh)
        harness.print_table(("setting", "datasets", *header), pool.map(job, names))


if __name__ == "__main__":
    main()
