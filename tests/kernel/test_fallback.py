"""What the kernel leaves goes to another back end and is named. What it compiles is cached."""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref
from targets import cpu_only

import jaxstab as js
from jaxstab import cli
from jaxstab.codegen import cpu, cpu_compiler
from jaxstab.numerics import cache

pytestmark = [pytest.mark.usefixtures("cxx"), cpu_only]
ROWS, ORDER = ref.random_transitions(3), np.arange(6)


class Adding(js.Iterative):
    """Each test's lambda makes a rule of its own, which no earlier test has traced."""

    change: object = None
    num_updates = 6

    def step(self, w, row, count):
        return w + self.change(row.features)


def fit(change, rows=ROWS, **options):
    return js.fit(Adding(change), rows, order=ORDER, **options)


def falls_back(change, reason):
    found = fit(change)
    assert found.backend == "scan" and reason in found.fallback
    np.testing.assert_allclose(found.weights, change(ROWS.features[:6]).sum(0), 1e-2)
    with pytest.raises(ValueError, match=f"'kernel' cannot take this run of Adding: .*{reason}"):
        fit(change, backend="kernel")


def test_an_unknown_operation_or_type():
    falls_back(lambda x: jnp.sort(x), "its step has the operation sort")
    falls_back(lambda x: x.astype(jnp.float16), "it computes in float16")
    falls_back(lambda x: (jax.debug.callback(len, x), x)[1], "operation debug_callback")


def test_a_known_operation_with_a_parameter_that_changes_its_meaning():
    falls_back(lambda x: jnp.asarray(x).at[..., 1].apply(jnp.tanh), "with a function")
    falls_back(
        lambda x: jax.lax.mul(*[jnp.int32(9 * x)] * 2, out_dtype=jnp.float32),
        "mul with a change of type",
    )


@pytest.mark.optimized
def test_a_wrapped_compiler_whose_flags_would_drop_nan(monkeypatch):
    monkeypatch.setenv("CXX", "env c++ -ffast-math")
    found = fit(lambda x: jnp.isnan(jnp.sqrt(x)) * 1.0)
    assert found.backend == "kernel"
    np.testing.assert_array_equal(found.weights, (ROWS.features[:6] < 0).sum(0))


def test_a_traced_value_that_is_no_field():
    found = jax.vmap(lambda scale: fit(lambda x: scale * x))(np.float32([1, 2]))
    assert found.backend == "scan" and "no field of the rule" in found.fallback
    np.testing.assert_allclose(found.weights[1], 2 * ROWS.features[:6].sum(0), 1e-5)


def test_float64(x64):
    falls_back(lambda x: x, "it computes in float64")


def test_a_state_that_is_too_large(monkeypatch):
    monkeypatch.setattr(cpu, "MAX_BYTES", 64)
    falls_back(lambda x: x, "a run's arrays take more than")


def test_a_size_at_which_xla_is_faster():
    """XLA changes the rows of a table where they lie, and the kernel passes over all of it."""
    states = np.arange(20)
    rows = dataclasses.replace(
        ref.random_experience(0), observation=states, next_observation=states
    )
    table = js.Network(lambda key, x: jnp.zeros((5000, 2)), lambda w, x: w[x])
    found = js.fit(js.TD(num_updates=2, batch_size=32, value=table), rows, key=jax.random.key(0))
    assert (found.backend, found.fallback) == ("scan", "XLA is faster on arrays of these sizes")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "compiler was found"),
        ("echo 'fatal error: broken' >&2; exit 1", "fatal error: broken"),
        ("exit 0", "could not be loaded"),
    ],
)
def test_no_working_compiler(script, reason, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    if script:
        (tmp_path / "g++").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "g++").chmod(0o700)
    falls_back(lambda x: x, reason)


@pytest.mark.slow
def test_the_command_line_says_that_a_compiler_would_help(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    flags = "--problem garnet --network 2 --num-updates 2 --changed data --seeds 2 --out"
    assert cli.main(["sweep", *flags.split(), str(tmp_path)]) == 0
    assert "GCC or Clang: no C++ compiler was found" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_sweep_and_its_folder_name_the_cause(tmp_path):
    rules = {"plain": Adding(jnp.cumsum), "sorting": Adding(jnp.sort)}
    for _ in range(2):
        runs = js.sweep(js.Stability(5, 5), rules, js.Baird(), seeds=2, out=tmp_path)
        assert runs.attrs["backend"] == "plain: kernel; sorting: scan"
        assert runs.attrs["fallback"] == "plain: none; sorting: its step has the operation sort"


def test_no_text_of_a_user_s_enters_the_source(monkeypatch):
    sources, build = [], cpu_compiler.build
    monkeypatch.setattr(cpu_compiler, "build", lambda text: sources.append(text) or build(text))

    @jax.jit
    def telltale(x):
        with jax.named_scope("telltale"):
            return jax.ad_checkpoint.checkpoint_name(x, "*/ telltale")

    assert fit(telltale).backend == "kernel" and "telltale" not in sources[0]


def test_the_cache_is_private_and_outlives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [cache.cached("name", x) for x in (lambda: b"code", lambda: b"new")] == [b"code"] * 2
    (file,) = (tmp_path / "jaxstab/kernels").iterdir()
    assert file.parent.stat().st_mode & 0o077 == 0
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.cached("name", lambda: b"again") == b"again"
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert cache.cached("name", lambda: b"nowhere") == b"nowhere"


ONE_FIT = """
import jaxstab as js
rows = js.Transitions([[1.0]], [1.0], [0.5], [[1.0]])
print(js.fit(js.TD(1.0, num_updates=3), rows, order="sequential", backend="kernel").weights)
"""


@pytest.mark.slow
def test_processes_share_a_cache_that_is_by_processor(tmp_path):
    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>"{calls}"\nexec c++ "$@" $PROCESSOR\n')
    compiler.chmod(0o700)

    def run(processor):
        changes = {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(compiler), "PROCESSOR": processor}
        return subprocess.check_output([sys.executable, "-c", ONE_FIT], env=os.environ | changes)

    def counts():
        return calls.read_text().count("-shared"), len([*(tmp_path / "jaxstab/kernels").iterdir()])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert {x.strip() for x in pool.map(run, ["", ""])} == {b"[1.75]"}
    compiled, files = counts()
    assert files == 1 and run("").strip() == b"[1.75]" and counts() == (compiled, 1)
    assert run("-D__ANOTHER_EXTENSION__").strip() == b"[1.75]" and counts() == (compiled + 1, 2)


MASK = np.array([0, 0, -np.inf], "f")


@pytest.mark.parametrize(
    "mask",
    [
        lambda x: jnp.where(MASK == 0, x, -jnp.inf),
        lambda x: x + MASK[None],
        lambda x: x + jnp.log(jnp.arange(3) < 2)[None],
    ],
)
@pytest.mark.parametrize("subscripts", ["ba,ba->b", "ab,ab->b", "ba,a->b"])
def test_an_infinite_constant_times_a_flag_gives_the_scan_s_result(mask, subscripts):
    def change(features):
        values = mask(features[:2, None] * jnp.ones((2, 3)))
        chosen = jax.nn.one_hot((features[:2] > 0).astype(int), 3)
        if subscripts.startswith("ab"):
            values, chosen = values.T, chosen.T
        chosen = chosen[0] if subscripts == "ba,a->b" else chosen
        return jnp.einsum(subscripts, values, chosen).sum()

    np.testing.assert_allclose(fit(change).weights, fit(change, backend="scan").weights, 1e-5)
