"""A later sweep traces as little as it can, and never gets the program of other code."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxstab as js
from jaxstab.sweeps import executables, probes

DEFAULTS = {"initial": 1.0, "output": 1.0, "gradient": 1.0, "dropout": 0.5}
CODE_PATHS = ["algorithm.value.init", "algorithm.value.apply"]


def create_parts(constants):
    """A study of a network whose functions read `constants` when they are traced."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, tangent: (x[0], constants["gradient"] * tangent[0]))
    scale = jax.jit(lambda x: constants["output"] * x)

    def init(key, observation):
        return jnp.full((len(observation), 2), constants["initial"])

    def apply(weights, observation, key):
        if key is not None:
            observation *= jax.random.bernoulli(key, constants["dropout"], observation.shape)
        return scale(identity(observation @ weights))

    rule = js.TD(num_updates=5, value=js.Network(init, apply))
    return js.Stability(8, 8), rule, js.BoyanChain(degree=1)


@pytest.mark.parametrize("name", DEFAULTS)
def test_each_edit_of_a_network_changes_its_digest(name):
    parts = create_parts(constants := dict(DEFAULTS))
    digest = probes.digest_networks(parts, CODE_PATHS)
    assert digest is not None and digest == probes.digest_networks(parts, CODE_PATHS)
    constants[name] = 0.75
    assert probes.digest_networks(parts, CODE_PATHS) not in (digest, None)


def test_networks_do_not_identify_a_sweep_that_has_other_code():
    paths = [*CODE_PATHS, "algorithm.step_size"]
    assert probes.digest_networks(create_parts(DEFAULTS), paths) is None


@pytest.mark.slow
def test_a_study_is_traced_again_only_after_its_network_is_edited(monkeypatch, tmp_path):
    traces, experiment = [], js.Stability.experiment
    monkeypatch.setattr(js.Stability, "experiment", lambda *x: traces.append(x) or experiment(*x))
    parts = create_parts(constants := dict(DEFAULTS))
    first = js.sweep(*parts, seeds=2, out=tmp_path)
    traces.clear()
    xr.testing.assert_equal(js.sweep(*parts, seeds=2), first)
    assert not traces
    constants["gradient"] = 0.0
    assert first["parameter_gap"].any() and not js.sweep(*parts, seeds=2)["parameter_gap"].any()
    with pytest.raises(ValueError, match="code of algorithm"):
        js.sweep(*parts, seeds=2, out=tmp_path)


@pytest.fixture
def run_command(tmp_path):
    """Runs a command in a new process, with the test's caches, and loads its results."""

    def run(flags, out, *, may_trace=True):
        patch = "" if may_trace else "del plan.Plan._trace"
        script = f"from jaxstab import cli; from jaxstab.sweeps import plan\n{patch}\ncli.main()"
        command = [sys.executable, "-c", script, *flags.split(), "--seeds", "2", "--out", out]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "xla")
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
        return js.load(tmp_path / out)

    return run


@pytest.mark.slow
@pytest.mark.usefixtures("cxx")
def test_a_later_command_loads_its_kernel_without_tracing(run_command):
    flags = "sweep --algorithm td --network 4 --num-updates 9 --degree 1 --target-period 2"
    first, later = run_command(flags, "first"), run_command(flags, "later", may_trace=False)
    xr.testing.assert_equal(first, later)
    assert first.attrs["backend"] == later.attrs["backend"] == "kernel"


@pytest.mark.slow
def test_commands_that_share_a_program_keep_their_own_values(run_command, tmp_path):
    flags = "residual --num-samples 500 --ridge "
    first, other = run_command(flags + "0.1", "first"), run_command(flags + "0.2", "other")
    assert (first["residual"] != other["residual"]).all()
    xr.testing.assert_equal(run_command(flags + "0.2", "later", may_trace=False), other)
    (program,) = tmp_path.glob("jaxstab/kernels/program_*")
    program.unlink()
    # Now JAX's cache supplies the program, which cannot be stored again.
    xr.testing.assert_equal(run_command(flags + "0.1", "again"), first)
    assert not program.exists()


def test_a_program_s_name_changes_with_all_that_decides_the_program(monkeypatch):
    def get_name(rule=None, shape=(3,), options=16):
        parts = js.Stability(), rule or js.TD(), js.BoyanChain()
        return executables.get_name(parts, np.zeros(shape, "f"), options, jax.devices("cpu")[:1])

    assert get_name() is None
    with monkeypatch.context() as patch:
        patch.setattr(executables, "enabled", True)
        names = [get_name(), get_name(js.TD(num_updates=7)), get_name(shape=(4,))]
        names.append(get_name(options=8))
        with jax.enable_x64(True):
            names.append(get_name())
        assert get_name() == names[0] and get_name(js.TD(lambda count: 0.1)) is None
        patch.setattr(executables, "hash_libraries", lambda: "newer")
        names.append(get_name())
        patch.setenv("CXX", "no-such-compiler")
        names.append(get_name())
    assert None not in names and len(set(names)) == len(names)
