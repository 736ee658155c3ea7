import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
import xarray as xr

import jaxstab as js
from jaxstab.sweeps import memory, plan
from jaxstab.sweeps.grid import make_axes

SMALL = js.Stability(20, 30, 50), js.FittedSARSA(num_updates=100), js.BoyanChain(degree=1)


@pytest.mark.parametrize("mapping", ["map", "vmap"])
@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 4}, {"max_memory": 200}, {"max_memory": 4000}]
)
def test_results_do_not_depend_on_chunking_and_chunks_share_a_program(
    mapping, options, chunks, compilations
):
    runs = toy.sweep(seeds=37, root_seed=9, mapping=mapping, **options)
    assert compilations.count("jit(run_chunk)") <= 1
    assert runs["value"].dims == ("scale", "ridge", "discount", "seed", "step")
    np.testing.assert_allclose(runs["value"], toy.expected(37, 9), rtol=1e-6)
    assert sum(chunk.runs for chunk in chunks) == 12 * 37
    assert (len(chunks) == 1) == (mapping == "vmap" and not options)


@pytest.mark.slow
def test_new_values_and_seeds_compile_nothing(compilations):
    def run(seeds, root_seed, x):
        over = {"target_period": [x, x + 1], "step_size": [x / 99], "undersampling": [x / 9, 1]}
        algorithm = js.FittedSARSA(num_updates=70, radius=x)
        chain = js.BoyanChain(discount=x / 10, state_noise=x / 50, reward_noise=x, degree=1)
        return js.sweep(SMALL[0], algorithm, chain, seeds=seeds, root_seed=root_seed, over=over)

    few = run(3, 0, 2)
    assert compilations.count("jit(run_chunk)") == 1
    compilations.clear()
    many, other = run(40, 0, 2), run(3, 2**32 - 1, 5)
    assert not compilations
    xr.testing.assert_equal(many.isel(seed=slice(3)), few)
    assert (other["parameter_gap"].values != few["parameter_gap"].values).all()


def test_fields_that_set_shapes_mix_with_the_others():
    runs = toy.sweep(seeds=5, over={"scale": [2, 1], "length": [3, 2], "action_values": [True]})
    assert runs["value"].dims == ("scale", "length", "action_values", "seed", "step")
    np.testing.assert_allclose(runs["value"][1, 0, 0], toy.expected(5)[0, 0, 0] + 89, rtol=1e-6)
    assert runs["value"].sel(length=2, step=3).isnull().all()
    summary = js.summarize(runs).loc["value", 1, 2, True]
    assert summary["mean"] == pytest.approx(runs["value"].sel(scale=1, length=2, step=2).mean())
    assert (summary["runs"], summary["failed"]) == (5, 0)


@pytest.mark.slow
def test_schedules_and_optimizers_can_be_swept():
    over = {"step_size": [0.05, optax.constant_schedule(0.05)], "optimizer": [optax.sgd]}
    runs = js.sweep(*SMALL, seeds=2, over=over)
    assert runs["optimizer"].values.tolist() == ["0: sgd"]
    np.testing.assert_allclose(*runs["parameter_gap"].values, rtol=1e-5)


def test_float64_leaves_jax_s_setting_alone():
    runs = toy.sweep(seeds=40, dtype="float64")
    np.testing.assert_allclose(runs["value"], toy.expected(40), rtol=1e-14)
    assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.slow
def test_the_pure_function_equals_the_sweep_and_has_a_gradient(x64):
    def gaps(step_sizes):
        return js.sweep_arrays(*SMALL, seeds=3, over={"step_size": step_sizes})["bellman_gap"]

    steps = np.array([0.1, 0.1 - 1e-6, 0.1 + 1e-6])
    runs = js.sweep(*SMALL, seeds=3, over={"step_size": steps})
    values, pullback = jax.vjp(jax.jit(gaps), steps)
    np.testing.assert_allclose(values, runs["bellman_gap"], rtol=1e-9)
    totals = runs["bellman_gap"].sum(["seed", "step"]).values
    slope = pullback(jnp.ones_like(values))[0][0]
    assert slope == pytest.approx((totals[2] - totals[1]) / 2e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "parts",
    [
        (js.Stability(), js.FittedSARSA(), js.BoyanChain()),
        (js.BellmanResidual(), js.LSTD(), js.ChainWalk()),
        (js.PolicyIteration(), js.BRM(), js.ChainWalk()),
    ],
    ids=["stability", "residual", "policy_iteration"],
)
def test_export_has_every_product_at_highest_precision(platform, parts):
    whole = jax.jit(lambda gammas: js.sweep_arrays(*parts, seeds=500, over={"discount": gammas}))
    text = jax.export.export(whole, platforms=[platform])(jnp.array([0.5, 0.9])).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "xla_cpu_small_call" not in text and "tensor<2x500x" in text


def test_impossible_requests_are_refused_at_once(compilations):
    with pytest.raises(ValueError, match=r"results would take 9,624\.0 GB.*lower seeds"):
        toy.sweep(toy.Toy(length=100), seeds=2_000_000_000)
    with pytest.raises(ValueError, match="A single run needs about"):
        js.sweep(js.BellmanResidual(10**9), js.BRM(), js.BoyanChain(), seeds=1)
    assert "jit(run_chunk)" not in compilations


@pytest.mark.slow
def test_the_memory_estimate_covers_what_xla_needs():
    over = {"target_period": [1, 10]}
    traced = jax.jit(lambda: js.sweep_arrays(*SMALL, seeds=200, over=over, mapping="vmap")).trace()
    needed = traced.lower().compile().memory_analysis().temp_size_in_bytes
    assert needed / 2 < memory.peak_bytes(traced.jaxpr) < needed * 10


@pytest.mark.slow
def test_results_survive_their_file(tmp_path):
    over = {"features": [js.OneHot(), js.Polynomial(1)], "reuse_samples": [True], "discount": [0.3]}
    parts = js.PolicyIteration(200, 2), js.LSTD(0.01), js.ChainWalk(4)
    runs = js.sweep(*parts, seeds=2, over=over, out=tmp_path)
    loaded = js.load(tmp_path / "results.nc")
    xr.testing.assert_identical(loaded, runs)
    assert loaded["converged"].dtype == bool
    assert loaded.sel(discount=0.3, features="OneHot()").sizes["feature"] == 4
    assert json.loads(loaded.attrs["configuration"])["algorithm"] == {
        "class": "LSTD",
        "ridge": 0.01,
    }
    assert json.loads(loaded.attrs["versions"])["jax"] == jax.__version__

    whole = (tmp_path / "results.nc").read_bytes()
    for damaged in (b"", b"step,value", whole[:200], whole[:-40]):
        (tmp_path / "results.nc").write_bytes(damaged)
        with pytest.raises(ValueError, match="not a jaxstab results file"):
            js.load(tmp_path)
    runs.assign_attrs(format_version=2).to_netcdf(tmp_path / "new.nc", engine="scipy")
    with pytest.raises(ValueError, match="has format 2"):
        js.load(tmp_path / "new.nc")


def test_progress_shows_only_when_requested(capsys):
    toy.sweep(seeds=3)
    assert capsys.readouterr().err == ""
    toy.sweep(seeds=3, progress=True)
    assert "0/36" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("study", "threads"), [(js.PolicyIteration(), 4), (js.BellmanResidual(), 1)]
)
def test_threads_never_share_a_program_that_factors_batches(study, threads, monkeypatch):
    class Planned(Exception):
        pass

    def stop(self, done):
        raise Planned(self.threads)

    monkeypatch.setattr(plan.Devices, "threads", lambda self: 4)
    monkeypatch.setattr(plan.Plan, "chunks", stop)
    with pytest.raises(Planned, match=str(threads)):
        js.sweep(study, js.LSTD(), js.Garnet(), seeds=8, over={"discount": [0.5, 0.9]})


def test_labels_are_the_numbers_that_were_meant(tmp_path):
    toy.sweep(seeds=1, over={"scale": jnp.array([0.01, 0.1]), "ridge": [1, 10**10]}, out=tmp_path)
    assert js.load(tmp_path)["value"].sel(scale=0.01, ridge=10**10).shape == (1, 3)


def test_a_field_that_two_parts_have_needs_its_qualified_name():
    class Power(js.Iterative):
        order: float = 1.0

        def step(self, w, row, count):
            return w + self.order

    parts = js.Stability(), Power(), js.Baird()
    with pytest.raises(ValueError, match=r"ambiguous: write study\.order or algorithm\.order"):
        make_axes(parts, {"order": [1, 2]})
    assert make_axes(parts, {"algorithm.order": [1, 2]})[0].field == (1, "order")


class TwoAxes:
    """A user's study whose results give one axis different labels."""

    def coordinates(self, algorithm, problem):
        return {"early": {"time": np.array([1, 2])}, "late": {"time": np.array([2, 3])}}

    def experiment(self, algorithm, problem):
        return lambda key: {"early": jnp.array([10.0, 20.0]), "late": jnp.array([200.0, 300.0])}


def test_results_with_different_labels_on_one_axis_are_aligned():
    runs = js.sweep(TwoAxes(), *SMALL[1:], seeds=1).isel(seed=0)
    assert runs["time"].values.tolist() == [1, 2, 3]
    np.testing.assert_array_equal(runs.to_dataarray(), [[10, 20, np.nan], [np.nan, 200, 300]])


def test_a_log_s_observation_transform_is_stored_with_the_results(tmp_path):
    states = np.random.default_rng(0).normal(3, 2, size=201)
    log = {"s": states[:-1], "a": np.zeros(200), "r": np.ones(200), "sp": states[1:]}
    problem = js.FixedData.from_log(log, discount=0.5, policy="uniform")
    js.sweep(TwoAxes(), js.LSTD(), problem, seeds=1, out=tmp_path)
    encoder = json.loads(js.load(tmp_path).attrs["observation_transform"])["encoder"]
    scaled = (states[:-1] - np.ravel(encoder["mean"])) / np.ravel(encoder["spread"])
    np.testing.assert_allclose(np.ravel(problem.data.observation), scaled, atol=1e-6)


@pytest.mark.parametrize("changed", ["data", "episode"])
def test_a_sweep_too_large_for_memory_is_refused_before_it_allocates(changed):
    study = js.Stability(2 * 10**9, sampling="trajectory", changed=changed)
    with pytest.raises(ValueError, match=r"A single run needs about|num_samples must be"):
        js.sweep(study, js.TD(), js.RandomWalk(), seeds=1)
