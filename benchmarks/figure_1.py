"""Figure 1 of Ghiassian et al. (2020) on the random walk: python -m benchmarks.figure_1

Each rule takes 3,000 consecutive rows once. Its score is the root of the projected Bellman error,
averaged over the records. The authors' best step sizes are those in their published code.
"""

import numpy as np

import jaxstab as js
from benchmarks import harness

ONE_PASS = {"num_updates": 3000}
RULES = {
    "TD": js.TD(**ONE_PASS),
    "TDRC": js.TDRC(**ONE_PASS),
    "TDC": js.TDRC(beta=0, **ONE_PASS),
    "GTD2": js.GTD2(**ONE_PASS),
    "V-trace": js.TD(max_ratio=1, **ONE_PASS),
}
# k of each rule's step size 2^-k.
AUTHORS = {"tabular": (5, 5, 4, 5, 5), "inverted": (3, 3, 3, 3, 3), "dependent": (5, 5, 4, 4, 5)}


def rows(features, seeds=200):
    """For each rule: the authors' k, the score there and its standard error, and our best k."""
    study = js.Stability(
        3000, 1, changed="none", metrics="mspbe", sampling="trajectory", order="sequential"
    )
    over = {"step_size": 2.0 ** -np.arange(1, 9)}
    runs = js.sweep(study, RULES, js.RandomWalk(features=features), over=over, seeds=seeds)
    runs["score"] = np.sqrt(runs["mspbe"])
    best = js.best(runs, "step_size", variable="score")["step_size"]
    for name, k in zip(RULES, AUTHORS[features], strict=True):
        scores = runs["score"].sel(algorithm=name, step_size=2.0**-k).mean("step").values
        error = float(scores.std(ddof=1) / np.sqrt(seeds))
        yield features, name, k, float(scores.mean()), error, round(-np.log2(best[name]))


if __name__ == "__main__":
    header = "features", "rule", "authors' k", "mean root MSPBE", "standard error", "our best k"
    harness.print_table(header, (row for features in AUTHORS for row in rows(features)))
