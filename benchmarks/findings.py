"""The tables of docs/findings.md.

python -m benchmarks.findings [soft_targets corrections networks control coverage]
"""

import dataclasses
import sys

import numpy as np
import optax
import xarray as xr

import jaxstab as js
from benchmarks import harness
from benchmarks.control import RULES

GAPS = "parameter_gap", "bellman_gap", "true_error_gap", "true_error"


def ratios(runs: xr.Dataset, name: str, baseline: str) -> list[str]:
    """Final means over the baseline's, in parentheses where the 99% interval holds 1."""
    means = js.summarize(runs)["mean"]
    table = js.compare(runs, "algorithm", baseline=baseline, confidence=0.99)
    cells = []
    for gap in GAPS:
        row, ratio = table.loc[gap, name], means[gap, name] / means[gap, baseline]
        cells.append(f"({ratio:.2f})" if row["low"] < 0 < row["high"] else f"{ratio:.2f}")
    return cells


def soft_targets() -> None:
    """A soft target against a hard one of the same mean age, and of the same time constant."""
    rows = []
    for period in (10, 100, 1000):
        rules = {
            "hard": js.TD(target_period=period),
            "2/(K+1)": js.TD(target_rate=2 / (period + 1)),
            "1/K": js.TD(target_rate=1 / period),
        }
        runs = js.sweep(js.Stability(), rules, js.BoyanChain())
        rows += [(period, name, *ratios(runs, name, "hard")) for name in list(rules)[1:]]
    harness.print_table(("K", "tau", *GAPS), rows)


def corrections() -> None:
    """TDRC and TDC against TD."""
    rules = {"TD": js.TD(), "TDRC": js.TDRC(), "TDC": js.TDRC(beta=0)}
    runs = js.sweep(js.Stability(), rules, js.BoyanChain(), over={"undersampling": [1, 0.03]})
    rows = [
        (name, weight, step, *ratios(runs.sel(undersampling=weight, step=step), name, "TD"))
        for name in ("TDRC", "TDC")
        for weight in (1, 0.03)
        for step in (500, 5000)
    ]
    harness.print_table(("rule", "undersampling", "update", *GAPS), rows)
    runs = js.sweep(js.Stability(), rules, js.Baird(), over={"step_size": [0.01]})
    print(js.summarize(runs).loc["true_error"])


def networks() -> None:
    """What the target period does to a 32-32 network's prediction gap, beside both controls."""
    rule = js.TD(1e-3, batch_size=32, optimizer=optax.adam, value=js.MLP((32, 32)))
    cart_pole = js.FixedData.from_log(js.collect("CartPole-v1"), discount=0.99, policy="uniform")
    over = {"changed": ["data", "order", "rounding"], "target_period": [1, 10, 100, 1000]}
    rows = []
    for name, problem, size in (("Boyan", js.BoyanChain(), 100), ("CartPole", cart_pole, 1000)):
        runs = js.sweep(js.Stability(size, record_every=5000), rule, problem, seeds=32, over=over)
        table = js.summarize(runs).loc["prediction_gap"]
        for period in over["target_period"]:
            own = table.xs(period, level="target_period")
            cells = (f"{x['mean']:.2g} ({x['standard_error']:.1g})" for _, x in own.iterrows())
            rows.append((name, period, *cells, own["failed"].sum()))
    harness.print_table(("problem", "K", *over["changed"], "failed"), rows)


def balancing(state: np.ndarray) -> list[float]:
    """Push the way that the pole falls, but act at random in three steps of five."""
    return [0.3, 0.7] if state[2] + state[3] > 0 else [0.7, 0.3]


def at_return(curves: np.ndarray, level: float) -> np.ndarray:
    """The step and both gaps where the return first reaches a level; NaN unless between records.

    `curves` has those three and then the return, each along the records.
    """
    if not (first := np.argmax(curves[-1] >= level)):
        return np.full(3, np.nan)
    around = slice(first - 1, first + 1)
    return np.array([np.interp(level, curves[-1, around], x[around]) for x in curves[:-1]])


def control() -> None:
    """Each control rule's gaps over DQN's, where their mean returns first reach the same level."""
    names, rows = ["policy_gap", "return_gap", "return"], []
    study = js.Stability(1000, record_every=250, metrics=names)
    # A rule that copies a good behavior passes a level within its first updates.
    early = {name: dataclasses.replace(rule, num_updates=240) for name, rule in RULES.items()}
    resamples = [np.arange(200), *np.random.default_rng(0).integers(200, size=(1000, 200))]
    for title, behavior in (("random", "uniform"), ("noisy balancing", balancing)):
        log = js.collect("CartPole-v1", policy=behavior)
        problem = js.FixedData.from_log(
            log, discount=0.99, policy="uniform", simulator=js.CartPole()
        )
        runs = js.sweep(study, RULES, problem, seeds=200)
        print(f"{title}: the log's episodes last {len(log) / log['episode'].nunique():.0f} steps")
        print(js.summarize(runs).loc[names])
        first = js.sweep(dataclasses.replace(study, record_every=10), early, problem, seeds=200)
        runs = xr.concat([first[names], runs[names]], "step")
        curves = np.stack([x.values for x in xr.broadcast(*map(runs.get, names))], 2)
        steps = np.broadcast_to(runs["step"].values, curves[:, :, :1].shape)
        means = [np.nanmean(np.concatenate([steps, curves], 2)[:, x], 1) for x in resamples]
        for level in (100, 150, 200):
            found = np.array([[at_return(rule, level) for rule in each] for each in means])
            for k, name in enumerate(RULES):
                cells = [f"{x:.4g}" for x in found[0, k]]
                for ratio in (found[:, k, 1:] / found[:, 0, 1:]).T:
                    low, high = np.nanquantile(ratio[1:], [0.025, 0.975])
                    cells.append(f"{ratio[0]:.2f} ({low:.2f} to {high:.2f})")
                rows.append((title, level, name, *cells, np.isnan(found[1:, k, 0]).mean()))
    titles = "policy gap over DQN's", "return gap over DQN's", "resamples that never reach it"
    harness.print_table(("log", "return", "rule", "update", *names[:2], *titles), rows)


def coverage() -> None:
    """How often 95% intervals from some of 10,000 seeds hold the mean of them all."""
    runs = js.sweep(js.Stability(), js.FittedSARSA(), js.BoyanChain(0.03), seeds=10_000)
    gaps, random, rows = runs["bellman_gap"].values[:, -1], np.random.default_rng(0), []
    for seeds in (30, 100, 500):
        trials = xr.Dataset({"gap": (("trial", "seed"), random.choice(gaps, (4000, seeds)))})
        table = js.summarize(trials, confidence=0.95)
        held = (table["low"] < gaps.mean()) & (gaps.mean() < table["high"])
        plain = abs(table["mean"] - gaps.mean()) < 1.96 * table["standard_error"]
        rows.append((seeds, held.mean(), plain.mean()))
    harness.print_table(("seeds", "jaxstab's interval", "1.96 standard errors"), rows)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (soft_targets, corrections, networks, control, coverage)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
