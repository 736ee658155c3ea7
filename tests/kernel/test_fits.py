"""Rules as people write them run as one kernel, wherever JAX can put a fit."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
import xarray as xr
from emulator import emulated
from optional import import_or_skip
from targets import HAS_GPU, cpu_only

import jaxstab as js
from jaxstab.engine.backends import kernel as backend

pytestmark = pytest.mark.usefixtures("cxx")
KEY, ROWS, SEEN = jax.random.key(0), ref.random_transitions(3, d=19), ref.random_experience(0, 12)
ORDER = np.random.default_rng(0).integers(12, size=20)
TD = js.TD(0.1, 3, 0.5, 20, 0.01)


def network(value, optimizer=optax.adam, **changes):
    return js.TD(0.02, 3, 1.0, 20, 0.0, 5, optimizer, value, **changes), SEEN


def flax_network():
    nn = import_or_skip("flax.linen")
    layers = nn.Dense(19), nn.LayerNorm(), functools.partial(nn.gelu, approximate=False)
    model = nn.Sequential([*layers, nn.Dense(7), nn.elu, nn.Dense(2)])
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.02, 5, 20)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(schedule, 0.9))
    return js.TD(
        num_updates=20, batch_size=5, optimizer=optimizer, value=js.Network(model.init, model.apply)
    ), SEEN


def equinox_network():
    nn = import_or_skip("equinox").nn

    def init(key, x):
        first = nn.MLP(x.size, 17, 33, 1, jax.nn.silu, key=key)
        return nn.Sequential(
            [first, nn.LayerNorm(17), nn.Lambda(jax.nn.softplus), nn.Linear(17, 2, key=key)]
        )

    return network(js.Network(init, lambda model, x: model(x)), optax.rmsprop, backup="max")


class Noisy(js.Iterative):
    """It has flags and a key in its state, and draws from several distributions."""

    num_updates = 20

    def init(self, weights):
        return weights, weights > 0, jax.random.key(3)

    def step(self, state, row, count, key):
        (w, seen, own), (first, second) = state, jax.random.split(key)
        noise = jax.random.normal(first, w.shape) + jax.random.truncated_normal(own, -1, 1)
        chosen = jax.random.categorical(second, row.features)
        w = w.at[chosen].add(row.reward) + jnp.where(seen, 0.1 * noise, np.linspace(0, 1, len(w)))
        return w, row.features > 0, jax.random.fold_in(own, chosen)

    def weights(self, state):
        return state[0]


def table():
    states = dataclasses.replace(SEEN, observation=ORDER[:12] % 7, next_observation=ORDER[8:] % 7)
    return network(js.Network(lambda key, x: jnp.zeros((7, 2)), lambda w, x: w[x]), None)[0], states


QUICK = {"draws": lambda: (Noisy(), ROWS)}
SLOW = {
    "flax": flax_network,
    "equinox": equinox_network,
    "table": table,
    "wide": lambda: network(js.MLP((70, 50), jnp.tanh), optax.lamb),
    "single rows": lambda: (dataclasses.replace(network(js.MLP())[0], batch_size=1), SEEN),
    "linear maximum": lambda: network(None, optax.adagrad, backup="max"),
    "TDRC": lambda: (js.TDRC(num_updates=20), ROWS),
    "residual gradient": lambda: (js.ResidualGradient(num_updates=20), ref.random_pairs(0, 12)),
    "SARSA with Adam": lambda: (js.FittedSARSA(0.1, 3, 20, 0.5, optimizer=optax.adamw), ROWS),
}


@pytest.mark.parametrize(
    "name",
    [*QUICK, *(pytest.param(x, marks=[pytest.mark.slow, pytest.mark.optimized]) for x in SLOW)],
)
def test_a_rule_gives_the_scan_s_fit_on_both_targets(name, monkeypatch):
    rule, rows = (QUICK | SLOW)[name]()
    fit = functools.partial(js.fit, rule, rows, key=KEY, record_every=7)
    found, expected = fit(), fit(backend="scan")
    if not HAS_GPU:
        assert (found.backend, found.fallback) == ("kernel", None)
        monkeypatch.setattr(backend, "_kernel", lambda job: emulated(backend._loop(job)))
    assert np.abs(expected.path[1] - expected.path[0]).max() > 1e-2
    for path in found.path, fit(backend="kernel").path:
        np.testing.assert_allclose(path, expected.path, rtol=1e-4, atol=2e-5)


def test_a_fit_equals_a_float64_loop_under_any_nest_of_vmaps():
    def fit(rate, reward, order):
        rule = dataclasses.replace(TD, target_rate=rate)
        return js.fit(rule, dataclasses.replace(ROWS, reward=reward), order=order, backend="kernel")

    nest = jax.vmap(jax.vmap(jax.vmap(fit, (None, None, 1)), (0, None, None)), (None, 0, None))
    rates, rewards = np.array([0.5, 0.1, 0.5]), np.stack([ROWS.reward, -ROWS.reward])
    orders = np.stack([ORDER, ORDER[::-1]], 1)
    found = jax.jit(nest)(rates, rewards, orders).weights
    for i, j, k in np.ndindex(2, 3, 2):
        rows = dataclasses.replace(ROWS, reward=rewards[i])
        expected = ref.td(rows, orders[:, k], 0.1, 3, rates[j], 0.01)
        np.testing.assert_allclose(
            found[i, j, k], np.atleast_2d(expected)[-1], rtol=1e-4, atol=1e-6
        )
    np.testing.assert_array_equal(found[:, 0], found[:, 2])


@pytest.mark.slow
def test_equal_twins_stay_exactly_equal_and_a_sweep_is_the_scan_s():
    rule, problem = network(js.MLP((18,)))[0], js.FixedData(ref.random_experience(0, 40))
    over = {"changed": ["none", "data"], "step_size": [0.01, 0.02]}
    run = functools.partial(js.sweep, js.Stability(12, 8, 10), rule, problem, seeds=3, over=over)
    found = run(backend="kernel" if HAS_GPU else "auto")
    assert found.attrs["backend"] == "kernel" and "fallback" not in found.attrs
    assert not found["parameter_gap"].sel(changed="none").any()
    assert found["parameter_gap"].sel(changed="data").all()
    xr.testing.assert_allclose(found, run(backend="scan"), rtol=2e-3, atol=1e-5)


def test_derivatives_come_from_the_scan():
    def size(step_size, backend):
        rule = dataclasses.replace(TD, step_size=step_size)
        return jnp.sum(js.fit(rule, ROWS, order=ORDER, backend=backend).weights ** 2)

    def exact(step_size):
        return np.sum(np.atleast_2d(ref.td(ROWS, ORDER, step_size, 3, 0.5, 0.01))[-1] ** 2)

    steps = np.array([0.05, 0.1])
    found = jax.grad(lambda x: jax.vmap(lambda x: size(x, "kernel"))(x).sum())(steps)
    np.testing.assert_allclose(
        found, [(exact(x + 1e-6) - exact(x - 1e-6)) / 2e-6 for x in steps], 1e-3
    )


@pytest.mark.slow
@cpu_only
def test_a_fit_can_still_be_exported_and_run_without_jit():
    def fit(order, backend="auto"):
        return js.fit(TD, ROWS, order=order, backend=backend).weights

    expected = fit(ORDER, "scan")
    exported = jax.export.export(jax.jit(fit), platforms=["cpu", "tpu"])(ORDER)
    with jax.checking_leaks():
        found = [exported.call(ORDER), jax.jit(fit)(ORDER)]
    with jax.disable_jit():
        found.append(fit(ORDER, "kernel"))
    np.testing.assert_allclose(found, [expected] * 3, rtol=1e-4, atol=1e-6)
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), 20), jnp.int32)
    any_size = jax.export.export(jax.jit(jax.vmap(fit)))(batch)
    np.testing.assert_allclose(any_size.call(ORDER[None])[0], expected, rtol=1e-4, atol=1e-6)
    assert jax.vmap(fit)(np.zeros((0, 20), int)).shape == (0, 19)
    with pytest.raises(ValueError, match="cannot be exported"):
        jax.export.export(jax.jit(lambda order: fit(order, "kernel")))(ORDER)


SEVERAL_DEVICES = """
import jax, numpy as np, xarray as xr, jaxstab as js
from jax.sharding import NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
rule, problem = js.TD(num_updates=20), js.ChainWalk()
runs = [js.sweep(js.Stability(), rule, problem, seeds=5, backend=x) for x in ("kernel", "scan")]
assert runs[0].attrs["device"].startswith("2 x")
xr.testing.assert_allclose(*runs, rtol=1e-3, atol=1e-5)

rows, orders = problem.sample(jax.random.key(0), 9), np.arange(80).reshape(4, 20) % 9
fits = lambda name: jax.vmap(lambda x: js.fit(rule, rows, order=x, backend=name).weights)
expected = fits("scan")(orders)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    split = jax.device_put(orders, NamedSharding(mesh, P("x")))
    total = lambda x: jax.lax.psum(fits("kernel")(x), "x")
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(fits("kernel"))(split), expected, atol=1e-5)
        found = jax.jit(jax.shard_map(total, in_specs=P("x"), out_specs=P()))(split)
    np.testing.assert_allclose(found, expected[:2] + expected[2:], atol=1e-5)

def twice(start, name):
    fit = lambda w: js.fit(rule, rows, order=orders[0], initial_weights=w, backend=name).weights
    return jax.lax.scan(lambda w, _: (fit(w), None), start, length=2)[0]

starts, each = expected[:2], lambda name: jax.vmap(lambda start: twice(start, name))
with jax.set_mesh(mesh):
    split = jax.device_put(starts, NamedSharding(mesh, P("x")))
    mapped = jax.jit(jax.shard_map(each("auto"), in_specs=P("x"), out_specs=P("x")))(split)
    found = [mapped, jax.jit(each("auto"))(split)]
np.testing.assert_allclose(found, [each("scan")(starts)] * 2, atol=1e-5)
"""


@pytest.mark.slow
@cpu_only
def test_several_devices():
    done = subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
