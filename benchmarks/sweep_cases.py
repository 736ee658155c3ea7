"""The cases of `benchmarks.speed` on arrays and problems: sweeps, fits and certificates."""

import dataclasses
import functools
import io
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstab as js
from benchmarks import baselines as b
from benchmarks import brm, continuous, control, networks
from benchmarks.harness import Case

warnings.filterwarnings("ignore", r".* fits ended|Each seed fits")
_GRID = {"target_period": b.PERIODS, "undersampling": b.UNDERSAMPLING}
_CHAIN = js.ChainWalk(50, action_values=True)
_NETWORK = js.TD(1e-3, 100, num_updates=2000, batch_size=32, optimizer=optax.adam, value=js.MLP())


class Polyak(js.Iterative):
    """The manual's rule."""

    rate: float = 0.01

    def init(self, weights):
        return weights, weights

    def step(self, state, row, count):
        w, target = state
        w = js.sarsa_update(w, target, row, step_size=0.05)
        return w, target + self.rate * (w - target)

    def weights(self, state):
        return state[0]


class Delayed(js.TD):
    """TD at every fourth update, as an actor is delayed. Without `branches` it uses `where`."""

    branches = True

    def step(self, state, row, count):
        update = partial(super().step, state, row, count)
        if self.branches:
            return jax.lax.cond(count % 4 == 3, update, lambda: state)
        return jax.tree.map(partial(jnp.where, count % 4 == 3), update(), state)


class Selected(Delayed):
    branches = False


def run_sweep(study, algorithm, problem, seeds, over=None, variable="status"):
    runs = js.sweep(study, algorithm, problem, seeds=seeds, over=over, progress=False)
    return runs[variable].values


def count_multiply_adds(updates=b.UPDATES, samples=b.SAMPLES, width=b.WIDTH, points=16):
    """In one seed of a linear sweep on plain weights: three passes an update, and the scores."""
    return points * width * (2 * updates * 3 + b.RECORDS * (2 * (b.HELD_OUT + 24) + samples))


def create_linear_case(rule, over=_GRID, seeds=20, problem=None, **sizes):
    study = js.Stability(sizes.get("samples", b.SAMPLES), record_every=rule.num_updates // 50)
    run = partial(run_sweep, study, rule, problem or js.BoyanChain(), over=over)
    return Case(seeds, "seeds", run, multiply_adds=count_multiply_adds(**sizes))


def create_network_case(name, seeds):
    def run(seeds):
        return networks.twins(seeds, name)[:, -1]

    plain = {"plain `vmap`": partial(networks.with_plain_jax, name=name)}
    work = networks.multiply_adds(networks.NETWORKS[name])
    return Case(seeds, "seeds", run, plain, work, compared=True)


def create_control_case(name):
    run = partial(control.with_jaxstab, name=name, metrics=["policy_gap"])
    plain = {"plain `vmap`": partial(control.with_plain_jax, name=name)}
    return Case(3, "seeds", run, plain, compared=True)


def create_continuous_case(name, width, seeds):
    shape = continuous.SHAPES[width]
    run, plain = (
        partial(x, name=name, shape=shape) for x in (continuous.run_jaxstab, continuous.run_plain)
    )
    work = continuous.count_multiply_adds(name, shape)
    return Case(seeds, "seeds", run, {"plain `vmap`": plain}, work, compared=True)


def create_residual_case(problem, loops):
    study = js.BellmanResidual(brm.SAMPLES)
    run = partial(run_sweep, study, js.BRM(), problem, variable="residual")
    return Case(500, "seeds", run, loops, compared=True)


def take_last_record(version):
    return lambda seeds: version(seeds)[..., -1]


def run_trajectories(seeds, trace):
    """One pass over 3,000 rows at six step sizes."""
    order = {"sampling": "trajectory", "order": "sequential"} if trace else {}
    over = {"step_size": 2.0 ** -np.arange(10, 16)}
    rule = js.TD(num_updates=3000, trace=trace)
    run_sweep(js.Stability(3000, **order), rule, js.RandomWalk(19), seeds, over)


def run_delayed(rule_type, seeds):
    settings = {"batch_size": 32, "optimizer": optax.adam, "value": js.MLP()}
    study = js.Stability(1000, record_every=5000)
    run_sweep(study, rule_type(1e-3, **settings), networks.problem(), seeds)


@functools.cache
def create_flax_network():
    import flax.linen as nn

    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(32), nn.relu, nn.Dense(2)])
    return js.Network(model.init, model.apply)


def run_short_sweep(create_network, seeds):
    rule = dataclasses.replace(_NETWORK, num_updates=200, value=create_network())
    run_sweep(js.Stability(), rule, js.BoyanChain(degree=1), seeds)


@functools.cache
def draw_rows(size, network=False):
    problem = networks.problem() if network else js.BoyanChain()
    return jax.block_until_ready(problem.sample(jax.random.key(0), size))


def run_fits(count):
    for seed in range(count):
        js.fit(js.TD(), draw_rows(100), key=jax.random.key(seed)).weights.block_until_ready()


@jax.jit
def fit_by_scan(key, rows):
    def update(w, i):
        target = rows.reward[i] + rows.discount[i] * rows.next_features[i] @ w
        return w + 0.05 * (target - rows.features[i] @ w) * rows.features[i], None

    order = jax.random.randint(key, (b.UPDATES,), 0, len(rows.reward))
    return jax.lax.scan(update, jnp.zeros(b.WIDTH), order)[0]


def run_scans(count):
    for seed in range(count):
        fit_by_scan(jax.random.key(seed), draw_rows(100)).block_until_ready()


def certify_linear(size, backend="auto"):
    rule = js.FittedSARSA(target_period=10, num_updates=5 * size)
    js.certify(rule, draw_rows(size), key=jax.random.key(1), backend=backend, progress=False)


def certify_network(size):
    js.certify(_NETWORK, draw_rows(size, network=True), key=jax.random.key(1), progress=False)


def sweep_refits(size):
    """As many fits as `certify_network` makes."""
    study = js.Stability(size, record_every=_NETWORK.num_updates)
    run_sweep(study, _NETWORK, networks.problem(), size // 2)


def compare_bounds(seeds):
    js.compare_bounds(js.BellmanResidual(2000), js.BRM(), _CHAIN, seeds=seeds, progress=False)


def save_default_sweep(seeds, directory):
    js.sweep(
        js.Stability(), js.FittedSARSA(), js.BoyanChain(), seeds=seeds, over=_GRID, out=directory
    )
    return directory


def report_results(directory):
    runs = js.load(directory)
    js.summarize(runs)
    js.plot(runs).savefig(io.BytesIO())


def plot_means(directory):
    from matplotlib.figure import Figure

    runs, figure = js.load(directory), Figure()
    for axes, name in zip(figure.subplots(3), b.VARIABLES, strict=False):
        axes.plot(runs[name].mean("seed").values.reshape(16, -1).T)
    figure.savefig(io.BytesIO())


def iterate_policies(seeds):
    study = js.PolicyIteration(brm.SAMPLES, brm.ITERATIONS)
    return run_sweep(study, js.BRM(), _CHAIN, seeds, variable="suboptimality")[:, -1]


_DEFAULT = Case(
    50,
    "seeds",
    take_last_record(b.jaxstab_sweep),
    {
        "Numba": take_last_record(b.numba_sweep),
        "NumPy": take_last_record(b.numpy_sweep),
        "plain `vmap`": take_last_record(b.plain_sweep),
    },
    count_multiply_adds(),
    compared=True,
)
_OTHER_AXIS = {"undersampling": b.UNDERSAMPLING}
_WITH_RETURNS = ["policy_gap", "return", "return_gap"]
CASES = {
    "the default sweep": _DEFAULT,
    "10 x the updates": create_linear_case(js.FittedSARSA(num_updates=50_000), updates=50_000),
    "10 x the rows": create_linear_case(js.FittedSARSA(), samples=1000),
    "10 x the features": create_linear_case(
        js.FittedSARSA(), seeds=10, problem=js.BoyanChain(degree=9), width=1430
    ),
    "TDRC": create_linear_case(js.TDRC(), {"beta": [0, 0.5, 1, 2], **_OTHER_AXIS}),
    "SARSA with Adam": create_linear_case(js.FittedSARSA(0.01, optimizer=optax.adam), seeds=10),
    "a user's rule": create_linear_case(Polyak(), {"rate": [1, 0.1, 0.01, 1e-3], **_OTHER_AXIS}),
    "trajectories": Case(
        100,
        "seeds",
        partial(run_trajectories, trace=0.8),
        {"independent rows": partial(run_trajectories, trace=0)},
    ),
    "32-32 network": create_network_case("32-32", 10),
    "32-32 with LayerNorm": create_network_case("32-32 with LayerNorm", 2),
    "64-64 network": create_network_case("64-64", 2),
    "256-256 network": dataclasses.replace(create_network_case("256-256", 1), compared=False),
    "short Flax sweep": Case(
        4,
        "seeds",
        partial(run_short_sweep, create_flax_network),
        {"`MLP`": partial(run_short_sweep, js.MLP)},
    ),
    "delayed updates": Case(
        10, "seeds", partial(run_delayed, Delayed), {"`where`": partial(run_delayed, Selected)}
    ),
    **{name: create_control_case(name) for name in ("Double DQN", "CQL", "IQL")},
    "DQN with returns": Case(
        3,
        "seeds",
        partial(control.with_jaxstab, name="DQN", metrics=_WITH_RETURNS),
        {"no rollouts": create_control_case("DQN").run},
    ),
    **{
        f"continuous {name}, {width}": create_continuous_case(name, width, seeds)
        for width, seeds in {"32-32": 10, "64-64": 4, "256-256": 2}.items()
        for name in continuous.RULES
    },
    "BRM on a chain": create_residual_case(
        _CHAIN, {"NumPy on counts": partial(brm.numpy_residual, counted=True)}
    ),
    **{
        f"BRM on `{name}`": create_residual_case(
            js.Replacement(features=basis), {"NumPy": partial(brm.numpy_replacement, basis=name)}
        )
        for name, basis in brm.BASES.items()
    },
    "BRM policy iteration": Case(
        50,
        "seeds",
        iterate_policies,
        {"NumPy on counts": partial(brm.numpy_iteration, counted=True)},
        compared=True,
    ),
    "`compare_bounds`": Case(
        200,
        "seeds",
        compare_bounds,
        {"its sweep": partial(run_sweep, js.BellmanResidual(2000), js.BRM(), _CHAIN)},
    ),
    "`WorstCase`": Case(
        2,
        "seeds",
        partial(run_sweep, js.WorstCase(), js.FittedSARSA(), js.BoyanChain()),
        multiply_adds=count_multiply_adds(points=12 * 8 + 32),
    ),
    "`fit`": Case(20, "fits", run_fits, {"plain `scan`": run_scans}),
    "`certify` SARSA": Case(
        300, "rows", certify_linear, {"direct twins": partial(certify_linear, backend="sarsa")}
    ),
    "`certify` a network": Case(100, "rows", certify_network, {"a sweep's fits": sweep_refits}),
    "`summarize` and `plot`": Case(
        50, "seeds", report_results, {"plain means": plot_means}, prepare=save_default_sweep
    ),
}
