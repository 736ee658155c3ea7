"""The CUDA target without a GPU: NVRTC compiles it, and the emulator shows a missing barrier."""

import dataclasses
import functools
import re
import types

import jax
import numpy as np
import optax
import pytest
import random_steps
import reference as ref
from emulator import emulated
from optional import import_or_skip
from targets import HAS_GPU, cpu_only

import jaxstab as js
from jaxstab.codegen import cuda_compiler, trial
from jaxstab.codegen.call import Loop
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.numerics.random_bits import fold_in, random_bits

SARSA = js.FittedSARSA(), ref.random_transitions(0, d=140)
NETWORK = js.TD(batch_size=32, optimizer=optax.adam, value=js.MLP()), ref.random_experience(0)


class Card(types.SimpleNamespace):
    platform, device_kind, shared_memory_per_block_optin = "gpu", "card", 65_536
    __hash__, __eq__ = object.__hash__, object.__eq__


def lowered(rule, rows, card, backend="kernel"):
    def fit(key):
        with tuned(Tuning(device=card)):
            return js.fit(rule, rows, key=key, backend=backend).weights

    traced = jax.jit(jax.vmap(fit)).trace(jax.random.split(jax.random.key(0), 9))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def trials(monkeypatch):
    """The cards on which the kernel would have been tried."""
    import_or_skip("cuda.bindings.nvrtc")
    cards = []
    monkeypatch.setattr(trial, "check", lambda card, compiled: cards.append(card))
    return cards


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["7.5", "8.0", "9.0"])
def test_a_fit_is_one_launch_that_nvrtc_compiles(trials, capability, monkeypatch):
    card, compile_ptx = Card(compute_capability=capability), cuda_compiler.compile_ptx
    # The driver assembles a user's PTX. Here NVRTC does.
    monkeypatch.setattr(
        cuda_compiler, "compile_ptx", lambda text, x: compile_ptx(text, x.replace("compute", "sm"))
    )
    for rule, rows in SARSA, NETWORK:
        assert lowered(rule, rows, card).count("__gpu$xla.gpu.ptx") == 1
    assert trials == [card] * 2

    update, fixed, state = random_steps.case(int(capability[0]))
    programs = (
        jax.make_jaxpr(update)(*fixed, state, 0),
        jax.make_jaxpr(lambda *x: x[-1])(*fixed, state),
    )
    card.shared_memory_per_block_optin = 10**6
    assert cuda_compiler.build(Loop(*programs, 3, 2).fit, card)


def test_a_gpu_runs_the_kernel_only_on_request_and_within_its_limits(trials):
    card = Card(compute_capability="9.0", shared_memory_per_block_optin=1000)
    assert "xla.gpu.ptx" not in lowered(*SARSA, card, "auto")
    with pytest.raises(ValueError, match="bytes of shared memory, and the card has 1,000"):
        lowered(*NETWORK, card)
    with pytest.raises(ValueError, match="there is no kernel for a card"):
        lowered(*SARSA, Card(compute_capability="gfx90a"))
    assert not trials


def test_the_oldest_driver_that_jax_accepts_can_load_the_installed_nvrtc_s_ptx(trials):
    """Driver 580 is for CUDA 13.0, whose PTX has version 9.0."""
    ptx = cuda_compiler.compile_ptx('extern "C" __global__ void fit() {}', "compute_90")
    assert re.search(rb"^\.version (\S+)", ptx, re.MULTILINE)[1] == b"9.0"


def test_a_mismatch_of_nvrtc_with_the_driver_or_the_card_says_what_to_install(trials, monkeypatch):
    with pytest.raises(ValueError, match=r"cannot compile for sm_70: pip install .*==12\.\*"):
        lowered(*SARSA, Card(compute_capability="7.0"))
    assert "xla.gpu.ptx" in lowered(*SARSA, Card(compute_capability="99.0"))
    monkeypatch.setattr(cuda_compiler, "_get_driver_version", lambda: (12, 8))
    with pytest.raises(ValueError, match=r"for CUDA 12\.8 .* 'cuda-toolkit\[nvrtc\]==12\.8\.\*'"):
        lowered(*SARSA, Card(compute_capability="9.0"))


@pytest.mark.skipif(not HAS_GPU, reason="It needs a GPU.")
@pytest.mark.optimized
@pytest.mark.parametrize("widths", [None, (32, 32), (19, 33), (70,)], ids=str)
def test_a_short_fit_runs_on_the_gpu(widths):
    """benchmarks/check_gpu.sh runs this under compute-sanitizer. Nine runs leave spare threads."""
    rule, rows = NETWORK if widths else SARSA
    rule = dataclasses.replace(rule, num_updates=5, **({"value": js.MLP(widths)} if widths else {}))

    def fit(backend):
        fit_one = lambda key: js.fit(rule, rows, key=key, backend=backend, record_every=2).path  # noqa: E731
        return jax.jit(jax.vmap(fit_one))(jax.random.split(jax.random.key(0), 9))

    actual, expected = fit("kernel"), fit("scan")
    # Adam turns the rounding error of a gradient near 0 into a whole step, in a few weights.
    assert np.isclose(actual, expected, rtol=1e-4, atol=1e-5).mean() > 0.999


@pytest.mark.skipif(not HAS_GPU, reason="It needs a GPU.")
def test_a_sweep_on_a_gpu_makes_jax_s_draws():
    def draw(key):
        return random_bits(fold_in(key, 7), (3, 5)), random_bits(key, (20_000,))

    keys = jax.random.split(jax.random.key(0), 4)
    with tuned(Tuning(device=jax.devices()[0])):
        assert "cu_threefry2x32" in jax.jit(jax.vmap(draw)).lower(keys).as_text()
        small, large = jax.jit(jax.vmap(draw))(keys)
    for index, key in enumerate(keys):
        assert (small[index] == jax.random.bits(jax.random.fold_in(key, 7), (3, 5))).all()
        assert (large[index] == jax.random.bits(key, (20_000,))).all()


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("barrier", ["__syncwarp()", "__syncthreads()"])
def test_the_first_use_raises_for_a_kernel_that_lacks_a_barrier(cxx, barrier):
    """The check is made while a sweep is being traced."""
    broken = functools.partial(emulated, edit=lambda text: text.replace(barrier, ""))
    jax.eval_shape(lambda: trial.check(jax.devices("cpu")[0], emulated))
    with pytest.raises(RuntimeError, match="differs from the scan"):
        trial.check(jax.devices("cpu")[0], broken)
