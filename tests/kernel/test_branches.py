"""A `lax.cond` on a scalar is a real branch, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator import emulated
from jax import lax
from targets import HAS_GPU, compile_for_cpu, compile_for_gpu

import jaxstab as js
from jaxstab.codegen import stages
from jaxstab.codegen.call import Loop
from jaxstab.engine.backends import kernel

pytestmark = pytest.mark.usefixtures("cxx")
TARGETS = [compile_for_gpu] if HAS_GPU else [compile_for_cpu, emulated]


def create_update(seed):
    """Nested branches on whole numbers, which move three matrices among each other."""

    def update(period, state, count):
        random = np.random.default_rng(seed)

        def compute(state, depth):
            x, y = (state[k] for k in random.integers(3, size=2))
            if depth == 0:
                changed = [x, x + y, (x @ y) % 5, x.T - y, (x + y.sum()) % 7][random.integers(5)]
                return [changed if k == random.integers(3) else old for k, old in enumerate(state)]
            which = [count % period, x[0, 1].astype(int) % 2, period - 2][random.integers(3)]
            sides = [lambda s: compute(s, depth - 1)] * int(random.integers(1, 3)) + [lambda s: s]
            return compute(lax.switch(which, list(random.permutation(sides)), state), 0)

        return [x % 11 for x in compute(compute(state, 2), 1)] if seed % 2 else compute(state, 2)

    return update


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 8))]
)
def test_runs_that_take_different_branches_give_the_scan_s_numbers(seed):
    size = [3, 20][seed // 2 % 2]
    state = list(np.random.default_rng(seed).integers(5, size=(3, size, size)).astype("f"))
    update = jax.make_jaxpr(create_update(seed))(jnp.int32(2), state, jnp.int32(0))
    loop = Loop(update, jax.make_jaxpr(lambda _, state: state)(jnp.int32(2), state), 6, 2)

    def record(run):
        return jax.jit(jax.vmap(lambda period: run(period, *state)))(jnp.arange(1, 5))

    expected = record(loop.scan)
    for target in TARGETS:
        np.testing.assert_array_equal(record(target(loop)), expected)


class Delayed(js.Iterative):
    def step(self, w, row, count):
        return lax.cond(count % 9 == 0, lambda: w + row.features / (1 + w @ w), lambda: w)


@pytest.mark.parametrize(("rule", "unguarded"), [(Delayed(), 0), (js.FittedSARSA(), 2)])
def test_reductions_that_one_side_needs_are_skipped_on_the_other(rule, unguarded, monkeypatch):
    loops, build = [], kernel._loop
    monkeypatch.setattr(kernel, "_loop", lambda job: loops.append(build(job)) or loops[-1])
    rows = js.Transitions(np.eye(7), np.ones(7), np.zeros(7), np.eye(7))
    jax.eval_shape(lambda: js.fit(rule, rows, order="sequential", backend="kernel"))
    plan = stages.schedule(loops[0].fit.stores, lambda _: True)
    guards = [bool(x.guard) for x in plan.update for node in x.nodes if node.op == "reduce"]
    assert guards.count(False) == unguarded and any(guards)
