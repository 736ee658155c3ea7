"""How often an answer from a log is called reliable, and how often its interval then misses.

    python -m benchmarks.calibration [--logs 30] [--tuning] [--propensities] [SIMULATOR ...]

Every setting is the default. A cell is one simulator at one size. The answers are the target
policy's value and its difference from the logged policy; with --propensities, also the two
estimates that use them, where they exist. They share the verdict of the value. The targets
are that in no cell more than 10% of the logs are reliable and missed, and that 80% of the large
logs with good overlap are reliable. The logs are clean, so the reader must also neither doubt nor
mend any. The exit code is 1 if one of these is not met.
"""

import argparse
import collections
import re
import sys

import numpy as np

import jaxstab as js
from benchmarks import harness
from benchmarks.simulators import REPORTING, TUNING
from jaxstab.log_io.options import LogOptions
from jaxstab.log_io.reading import read_log


def answers(simulator, log, seed, truths):
    """For each answer, whether it is reliable and whether it missed; and the doubts."""
    policies = {"logged": "logged", "target": lambda state: simulator.target(np.array([state]))[0]}
    table = js.compare_policies(log, policies, discount=simulator.discount, seed=seed)
    row, details = table.loc["target"], table.attrs["policies"]["target"]
    own, (logged, truth) = details["evaluation"], truths

    def missed(interval, value):
        return None in interval or not interval[0] <= value <= interval[1]

    found = {
        "value": (own["reliable"], missed(own["interval"], truth)),
        "difference": (row["reliable"], missed([row["low"], row["high"]], truth - logged)),
    }
    for name, estimate in list(own["estimates"].items())[1:]:
        # Past a time limit importance sampling answers another question, and says so.
        same = name != "importance" or not own["observed"]["cut"]
        if same and estimate["value"] is not None:
            found[name] = own["reliable"], missed(estimate["interval"], truth)
    return found, details["doubts"]


def is_misread(log):
    """Whether the reader assumes a convention for a clean log, or drops a row. A refusal raises."""
    reading = read_log(log)
    whole = len(reading.log.row) == len(log["reward"])
    return reading.options != LogOptions() or reading.log.ended_by_clock is not None or not whole


def cell(simulator, episodes, logs, propensities, truths):
    """For each answer the shares that are reliable, missed, and both; and each doubt's count.

    Under "misread" is the number of logs that the reader corrected.
    """
    shares, doubts = collections.defaultdict(lambda: np.zeros(3)), collections.Counter()
    for seed in range(logs):
        log = simulator.log(episodes, np.random.default_rng([episodes, seed]), propensities)
        shares["misread"] += is_misread(log)
        try:
            found, reasons = answers(simulator, log, seed, truths)
        except ValueError as error:
            found = dict.fromkeys(["value", "difference"], (False, True))
            reasons = [f"Refused: {error}"]
        for name, (reliable, missed) in found.items():
            shares[name] += np.array([reliable, missed, reliable and missed]) / logs
        doubts.update({" ".join(re.sub(r"\S*\d\S*", "N", x).split()[:8]) for x in reasons})
    return shares, doubts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(TUNING | REPORTING))
    parser.add_argument("--logs", type=int, default=30, help="for each cell")
    parser.add_argument("--tuning", action="store_true", help="run the tuning simulators")
    parser.add_argument("--propensities", action="store_true", help="give the logs that column")
    parser.add_argument("--doubts", action="store_true", help="count each cell's doubts")
    flags = parser.parse_args()
    names = ["value", "difference", *["importance", "doubly_robust"] * flags.propensities]
    worst, large = dict.fromkeys(names, 0.0), {name: [] for name in names}
    misread = []

    def rows():
        for name in flags.names or (TUNING if flags.tuning else REPORTING):
            simulator = (TUNING | REPORTING)[name]()
            truths = simulator.value(simulator.logging), simulator.truth
            for episodes in simulator.sizes:
                shares, doubts = cell(simulator, episodes, flags.logs, flags.propensities, truths)
                misread.append(int(shares["misread"][0]))
                good = episodes >= (simulator.large or np.inf)
                for answer in names:
                    worst[answer] = max(worst[answer], shares[answer][2])
                    large[answer] += [shares[answer][0]] * good
                cells = (" / ".join(map("{:.0%}".format, shares[x])) for x in names)
                yield name, simulator.kind, f"{episodes:,}{'*' * good}", *cells
                for doubt, count in doubts.most_common() if flags.doubts else ():
                    print(f"    {count:4} {doubt}")

    print(
        "The shares of the logs that are reliable / missed / both. * is large, with good overlap."
    )
    harness.print_table(("simulator", "kind", "episodes", *names), rows())
    reliable = {name: np.mean(large[name]) if large[name] else np.nan for name in names}
    harness.print_table(
        ("answer", "reliable and missed, worst cell (at most 10%)", "large logs reliable (80%)"),
        [(name, f"{worst[name]:.0%}", f"{reliable[name]:.0%}") for name in names],
    )
    print(f"The reader corrected {sum(misread)} of {len(misread) * flags.logs:,} logs.")
    missed = max(worst.values()) > 0.1001 or bool(min(map(reliable.get, names[:2])) < 0.8)
    sys.exit(missed or any(misread))


if __name__ == "__main__":
    main()
