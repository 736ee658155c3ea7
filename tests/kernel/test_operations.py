"""Both targets compute what the scan does, operation by operation."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_steps
from emulator import emulated
from jax import lax
from scipy import special
from targets import HAS_GPU, compile_for_cpu, compile_for_gpu

from jaxstab.codegen.call import Loop

pytestmark = pytest.mark.usefixtures("cxx")
TARGETS = [compile_for_gpu] if HAS_GPU else [compile_for_cpu, emulated]


def loop_of(update, fixed, state, updates=3, every=2):
    step = jax.make_jaxpr(update)(*fixed, state, jnp.int32(0))
    return Loop(step, jax.make_jaxpr(lambda *given: given[-1])(*fixed, state), updates, every)


def hold_to_the_scan(seed):
    update, (rows, key), state = random_steps.case(seed)
    loop, twins = loop_of(update, (rows, key), state), np.stack([rows, rows[::-1], rows])

    def records(run):
        return jax.jit(jax.vmap(lambda rows: run(rows, key, *map(jnp.asarray, state))))(twins)

    expected = records(loop.scan)
    assert np.isfinite(expected).any()
    for target in TARGETS:
        options = {"width": [None, 8, None, 4][seed % 4]} if target is compile_for_cpu else {}
        np.testing.assert_array_equal(records(target(loop, **options)), expected)
    return expected


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 12))]
)
def test_a_random_step_gives_the_scan_s_numbers_on_both_targets(seed):
    records = hold_to_the_scan(seed)
    assert not np.array_equal(records[:, 0], records[:, 1])


@pytest.mark.study
@pytest.mark.parametrize("seed", range(12, int(os.environ.get("SEEDS", 200))))
def test_many_more_random_steps(seed):
    """A few of these steps come to rest, so their two records need not differ."""
    hold_to_the_scan(seed)


FUNCTIONS = {
    lax.exp: np.exp, lax.exp2: np.exp2, lax.expm1: np.expm1, lax.log: np.log, lax.log1p: np.log1p,
    lax.tanh: np.tanh, lax.logistic: special.expit, lax.erf: special.erf, lax.erfc: special.erfc,
    lax.erf_inv: special.erfinv, lax.sqrt: np.sqrt, lax.rsqrt: lambda x: 1 / np.sqrt(x),
    lax.sin: np.sin, lax.cos: np.cos, lax.tan: np.tan,
    jnp.log2: np.log2, lax.floor: np.floor, lax.ceil: np.ceil, jnp.round: np.round,
    (lambda x: jnp.nextafter(x, 2)): lambda x: np.nextafter(np.float32(x), np.float32(2)),
    (lambda x: (x * x + 1) ** -3): lambda x: (x * x + 1) ** -3,
    (lambda x: x**0.75): lambda x: x**0.75,
    (lambda x: jnp.arctan2(x, 2)): lambda x: np.arctan2(x, 2),
    (lambda x: jnp.stack([x, -x]).max(0) + jnp.minimum(x, 1)): lambda x: abs(x) + np.minimum(x, 1),
}  # fmt: skip


@pytest.mark.optimized
@pytest.mark.parametrize("target", TARGETS)
def test_functions_are_right_to_a_few_last_bits(target):
    sizes = np.r_[np.logspace(-30, 30, 240), np.linspace(0, 1, 500), np.linspace(1, 100, 400)]
    sizes = np.r_[sizes, 1 - np.logspace(-7, -1, 50), np.inf, np.nan]
    x = np.float32([*sizes, *-sizes])
    record = jax.make_jaxpr(lambda x, state: [f(x) for f in FUNCTIONS])(x, x[0])
    update = jax.make_jaxpr(lambda x, state, count: state + 1)(x, x[0], jnp.int32(0))
    found = jax.jit(target(Loop(update, record, 1, 1)))(x, x[0]).reshape(-1, len(x))
    with np.errstate(all="ignore"):
        expected = np.float32([f(x.astype(float)) for f in FUNCTIONS.values()])
    for function, values, right in zip(FUNCTIONS, found, expected, strict=True):
        # This one rounds an exponent, whose error grows with it.
        slack = 1e-5 if function is lax.erfc else 6e-7
        np.testing.assert_allclose(values, right, slack, 2e-38, err_msg=function.__name__)


def test_a_product_with_a_flag_that_is_not_set_is_zero_as_in_xla():
    def update(values, state, count):
        masks = jax.nn.one_hot(count + 1, 3), 1.0 * (values > 0), (values > 1) * 1.0
        return [*(jnp.sum(values * mask) for mask in masks), values.max()]

    values, state = np.float32([-np.inf, 2, np.nan]), [np.float32(0)] * 4
    loop = loop_of(update, [values], state, 1)
    for run in TARGETS[0](loop), loop.scan:
        np.testing.assert_array_equal(jax.jit(run)(values, *state), [[2, 2, 2, np.nan]])
