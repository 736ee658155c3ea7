"""Rules with traces: python -m benchmarks.traces [lengths rates]"""

import sys

import numpy as np

import jaxstab as js
from benchmarks import harness

IN_ORDER = {"sampling": "trajectory", "order": "sequential"}


def lengths():
    """The gap of each trace at the least step size at which its mean error falls to a level."""
    study = js.Stability(3000, record_every=3000, changed="episode", metrics="msve", **IN_ORDER)
    over = {"trace": [0, 0.4, 0.8, 0.9], "step_size": 2.0 ** -np.arange(12, 0.9, -0.25)}
    walks = {
        "19 states, on-policy": (js.RandomWalk(19, rightward=0.5), (0.3, 0.2)),
        "5 states, off-policy": (js.RandomWalk(), (0.2, 0.1)),
    }

    def at_level(runs, level, seeds):
        curves = np.sqrt(runs["msve"].values), runs["prediction_gap"].values
        for error, gap in zip(*(np.log(x[..., seeds].mean(2)) for x in curves), strict=True):
            reached = error <= np.log(level)
            pair = [reached.argmax(), reached.argmax() - 1]
            yield (
                np.exp(np.interp(np.log(level), error[pair], gap[pair]))
                if reached.any()
                else np.nan
            )

    def rows():
        for name, (problem, levels) in walks.items():
            runs = js.sweep(study, js.TD(num_updates=3000), problem, over=over, seeds=2000)
            runs = runs.isel(step=-1)
            draws = np.random.default_rng(0).integers(2000, size=(200, 2000))
            for level in levels:
                gaps = np.array([[*at_level(runs, level, x)] for x in (np.arange(2000), *draws)])
                low, high = np.quantile(gaps[1:] / gaps[1:, :1], [0.025, 0.975], axis=0)
                ratios = zip(gaps[0] / gaps[0, 0], low, high, strict=True)
                cells = ["{:.2f} ({:.2f} to {:.2f})".format(*x) for x in ratios]
                yield name, level, float(gaps[0, 0]), *cells[1:]

    header = (
        "data",
        "root MSVE",
        "gap without a trace",
        *(f"at {x}, over that" for x in over["trace"][1:]),
    )
    harness.print_table(header, rows())


def rates():
    """The log-log slope of the gap against the number of rows, for a changed row and episode."""
    sizes, problem = [300, 1000, 3000, 10_000], js.RandomWalk()
    episodes = {"changed": "episode", **IN_ORDER}
    passes = {"num_updates": 30_000, "step_size": 0.003}
    cases = {
        "LSTD, a changed row of independent ones": (js.LSTD(), {}),
        "LSTD, a changed episode": (js.LSTD(), episodes),
        "LSTD(0.8), a changed episode": (js.LSTD(trace=0.8), episodes),
        "TD(0.8), 30,000 updates, a changed episode": (js.TD(trace=0.8, **passes), episodes),
    }

    def rows():
        for name, (rule, options) in cases.items():
            study = js.Stability(record_every=30_000, **options)
            runs = js.sweep(study, rule, problem, over={"num_samples": sizes}, seeds=2000)
            row = js.slope(runs, "num_samples").loc["parameter_gap"]
            gaps = js.summarize(runs)["mean"]["parameter_gap"]
            yield name, *gaps, "{slope:.3f} ({low:.3f} to {high:.3f})".format(**row)

    harness.print_table(("fit", *(f"n = {n:,}" for n in sizes), "slope"), rows())


if __name__ == "__main__":
    for name in sys.argv[1:] or ("lengths", "rates"):
        {"lengths": lengths, "rates": rates}[name]()
