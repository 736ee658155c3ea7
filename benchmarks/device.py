"""Check and time JAX's default device, such as a GPU: python -m benchmarks.device

All of it runs in one process, since a device's memory belongs to the first process that uses it.
A row that would not end within the time allowed is skipped, and says so.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxstab as js
from benchmarks import baselines, harness, networks
from jaxstab.numerics import keys

_CHECKED_SEEDS, _TOLERANCE = 4, 1e-2
# These back ends take the seeds in turn, so on any device their time grows with the seeds.
_IN_TURN = "sarsa", "lanes", "serial"
_CHAIN = js.ChainWalk(action_values=True, features=js.Fourier(19))
# A row's work, its version, its seeds, a call that runs it, and the error of what that returns.
Row = tuple[str, str, int, Callable[[], Any], Callable[[Any], float] | None]


def stability_rows(flags: argparse.Namespace) -> Iterator[Row]:
    """The default sweep, by size. The first seeds must be the same alone and among the others."""
    reference = baselines.float64_reference(min(_CHECKED_SEEDS, *flags.seeds))
    versions: dict[str, Any] = {name: {"backend": name} for name in ("kernel", "sarsa", "lanes")}
    versions |= {f"scan, unroll {n}": {"backend": "scan", "unroll": n} for n in flags.unroll}
    versions |= {f"blocks of {n}": {"block_size": n} for n in flags.block_size}

    def error(result: np.ndarray) -> float:
        return baselines.disagreement(result, reference[:, :, :, : result.shape[3]])

    for seeds in (1, *flags.seeds):
        for name, options in versions.items():
            options = options | {"chunk_size": flags.chunk_size, "mapping": flags.mapping}
            call = functools.partial(baselines.jaxstab_sweep, seeds, options)
            yield "default sweep", name, seeds, call, error
        plain = functools.partial(baselines.plain_sweep, seeds, flags.plain_batch)
        yield "default sweep", "plain vmap", seeds, plain, error


def network_rows(flags: argparse.Namespace) -> Iterator[Row]:
    """Twins of a 32-32 network, checked by the median error of several seeds' first records.

    Rounding can put a ReLU on the other side of its kink, and that seed then takes another path.
    """
    count = min(4 * _CHECKED_SEEDS, *flags.seeds)
    reference = networks.twins(count, dtype="float64", backend="scan")[:, 0]

    def error(gaps: np.ndarray) -> float:
        return float(np.median(np.abs(gaps[:count, 0] / reference - 1)))

    for seeds in 1, min(flags.seeds):
        for name in "kernel", "serial", "scan":
            call = functools.partial(networks.twins, seeds, backend=name, mapping=flags.mapping)
            yield "networks", name, seeds, call, error if seeds > 1 else None
        plain = functools.partial(networks.with_plain_jax, seeds)
        yield "networks", "plain vmap", seeds, plain, None


def closed_form_rows(flags: argparse.Namespace) -> Iterator[Row]:
    """Eight matrices a seed, with 40 features: too many for a GPU's batched `eigh`."""
    seeds, study = min(flags.seeds), js.Stability(num_samples=2000, keep_weights=True)
    ridges = [1e-4, 1e-3, 1e-2, 1e-1]

    def expected(algorithm: Any) -> np.ndarray:
        key = keys.stream(keys.seed_key(0, 0), "data")
        drawn = jax.device_get(_CHAIN.sample_pairs(key, 2001))
        phi, reward, discount, psi = (x[:2000].astype(float) for x in jax.tree.leaves(drawn))
        u, v = (phi - discount[:, j, None] * psi[:, j] for j in (0, 1))
        matrix, vector = phi.T @ u, reward[:, 0] @ phi
        if algorithm.double_sampling:
            matrix, vector = u.T @ v + v.T @ u, reward[:, 1] @ u + reward[:, 0] @ v
        return np.array([np.linalg.solve(matrix + 2000 * x * np.eye(40), vector) for x in ridges])

    def run(algorithm: Any) -> np.ndarray:
        options: Any = {"seeds": seeds, "mapping": flags.mapping, "progress": False}
        runs = js.sweep(study, algorithm, _CHAIN, over={"ridge": ridges}, **options)
        return runs["weights"].values[:, 0, 0]

    for algorithm in (js.LSTD(), js.BRM()):
        error = functools.partial(_relative, expected(algorithm))
        yield "twin fits", type(algorithm).__name__, seeds, functools.partial(run, algorithm), error


def log_rows() -> Iterator[Row]:
    """A rule on a log, against the same draws in NumPy."""
    random, rule = np.random.default_rng(0), js.FittedSARSA(projection="none")
    state, following = random.integers(20, size=(2, 2000))
    log = {"s": state, "a": 0 * state, "r": random.normal(1, size=2000), "sp": following}
    values = np.zeros(20)
    for i in np.asarray(keys.indices(jax.random.key(0), rule.num_updates, 2000)):
        values[state[i]] += 0.05 * (log["r"][i] + 0.9 * values[following[i]] - values[state[i]])

    def run() -> float:
        return js.evaluate(log, discount=0.9, policy="uniform", algorithm=rule).value

    yield "evaluate", "factored", 1, run, functools.partial(_relative, values[state].mean())


def _relative(expected: Any, found: Any) -> float:
    return float(np.max(np.abs(found - expected)) / np.max(np.abs(expected)))


def main() -> None:
    """Hold the device's answers against float64, and time them."""
    parser = argparse.ArgumentParser(description=__doc__)
    on_cpu = jax.default_backend() == "cpu"
    # One seed's time on a CPU is mostly overhead, by which 500 would seem too many to try.
    sizes = [32, 500] if on_cpu else [500, 50_000]
    parser.add_argument("--seeds", type=int, nargs="+", default=sizes)
    parser.add_argument("--unroll", type=int, nargs="+", default=[1, 8], help="updates in a pass")
    parser.add_argument(
        "--block-size", type=int, nargs="*", default=[100], help="updates in a solve"
    )
    parser.add_argument("--chunk-size", type=int, help="seeds in a call; by default what fits")
    parser.add_argument("--mapping", choices=["auto", "vmap", "map"], default="auto")
    parser.add_argument("--plain-batch", type=int, default=500, help="seeds in plain vmap's calls")
    parser.add_argument("--minutes", type=float, default=9, help="the time allowed")
    flags = parser.parse_args()
    deadline = time.perf_counter() + 60 * flags.minutes
    harness.print_machine()
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}")
    errors, failures = [], []

    def timed() -> Iterator[tuple[Any, ...]]:
        last: dict[tuple[str, str], tuple[int, harness.Timing]] = {}
        for work, version, seeds, call, error in rows:
            repeats, expected = 1 if seeds > 5000 else 3, 0.0
            if (work, version) in last:
                before, timing = last[work, version]
                # One seed does not fill an accelerator, and so says little of how long many take.
                growth = seeds / before if before > 1 or version in _IN_TURN or on_cpu else 1
                expected = timing.cold + (1 + repeats) * timing.warm * growth
            if time.perf_counter() + expected > deadline:
                yield work, version, f"{seeds:,}", "skipped for time", "", ""
                continue
            try:
                timing = harness.measure_here(call, repeats=repeats)
            except Exception as failure:  # One back end's failure must not hide the others' rows.
                reason = f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
                # A back end that refuses a run raises ValueError, and gives no wrong answer.
                if not isinstance(failure, ValueError):
                    failures.append(f"{work}, {version}")
                yield work, version, f"{seeds:,}", reason, "", ""
                continue
            last[work, version] = seeds, timing
            errors.extend([error(timing.result)] if error else [])
            yield work, version, f"{seeds:,}", timing.cold, timing.warm, errors[-1] if error else ""

    # The smaller sizes come first, so that it is the largest that are skipped.
    rows = [*log_rows(), *stability_rows(flags), *network_rows(flags), *closed_form_rows(flags)]
    rows.sort(key=lambda row: row[2])
    header = "work", "version", "seeds", "cold, s", "warm, s", "error against float64"
    harness.print_table(header, timed())
    if failures:
        raise SystemExit(f"These failed on this device: {'; '.join(dict.fromkeys(failures))}.")
    if not all(error < _TOLERANCE for error in errors):
        raise SystemExit("This device's answers disagree with float64.")


if __name__ == "__main__":
    main()
