"""How well `improve` learns: python -m benchmarks.decisions [--logs 10]

It holds learned policies against their true values, on ICU-Sepsis and where no policy is better.
"""

import argparse

import numpy as np

import jaxstab as js
from benchmarks import harness
from benchmarks.simulators import REPORTING, tied

EPISODES = 20_000


def learned(simulator, episodes, seed):
    """The true and the reported gain, the interval's width, whether each held, and the verdict."""
    log = simulator.log(episodes, np.random.default_rng([episodes, seed]))
    result = js.improve(log, discount=simulator.discount, seed=seed)

    def policy(states):
        if callable(result.policy):
            return result.policy(states)
        chances, rows = simulator.logging(states).copy(), result.policy
        chances[rows["state"].astype(int)] = 0
        chances[rows["state"].astype(int), rows["action"].astype(int)] = rows["probability"]
        return chances

    value = simulator.value(policy)
    gain, (low, high) = value - simulator.value(simulator.logging), result.evaluation.interval
    held = low <= value <= high, result.interval[0] <= gain <= result.interval[1]
    return gain, result.difference, high - low, *held, result.verdict == "better"


def quality(logs):
    sepsis = REPORTING["sepsis-expert"]()
    cases = {
        "ICU-Sepsis, the clinicians": (sepsis, EPISODES, logs),
        "machine, a numeric state": (REPORTING["machine"](), 3000, logs),
        "already optimal, with four tied actions": (tied(), 1000, 10 * logs),
    }
    for name, (simulator, episodes, count) in cases.items():
        gain, reported, width, *shares = np.array(
            [learned(simulator, episodes, k) for k in range(count)]
        ).T
        sizes = (
            f"{x:.4f}"
            for x in (gain.mean(), gain.min(), reported.mean(), width.mean(), width.max())
        )
        yield name, f"{episodes:,}", count, *sizes, *(int(x.sum()) for x in shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=int, default=10)
    logs = parser.parse_args().logs
    harness.print_machine()
    gains = "true gain", "least", "reported", "mean width", "widest"
    counts = "value held", "gain held", "better"
    harness.print_table(("logged policy", "episodes", "logs", *gains, *counts), quality(logs))


if __name__ == "__main__":
    main()
