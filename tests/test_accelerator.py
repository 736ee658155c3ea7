"""The accelerator's programs give the plain answers, and hold no long chain or host loop."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine_runs import submitted
from reference import algorithm_1, random_pairs, random_transitions

import jaxstab as js
from jaxstab.engine.edits import Edit
from jaxstab.numerics import keys, records
from jaxstab.numerics.context import Tuning, tuned
from jaxstab.ope.estimators import runs
from jaxstab.sweeps.program import run_grid

ORDER = keys.indices(jax.random.key(7), 47, 12)


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["l2", "box", "none"])
def test_blocks_follow_the_paper_wherever_the_projection_acts(x64, projection):
    data, new = (jax.tree.map(jnp.asarray, random_transitions(seed)) for seed in (3, 4))
    swap, start = (ORDER[2], jax.tree.map(lambda x: x[0], new)), jnp.linspace(-0.1, 0.2, 5)
    twin = jax.tree.map(lambda x, row: x.at[swap[0]].set(row), data, swap[1])

    def run(period, radius):
        rule = js.FittedSARSA(0.9, period, 47, radius, projection, decay="inverse")
        return submitted(rule, data, ORDER, start, 20, Edit(*swap))

    with tuned(Tuning(block_size=8)):
        blocked = jax.jit(run)
        found = {(k, r): blocked(k, r) for k in (1, 3, 8, 25) for r in (0.1, 0.5, 0.6, 9.0)}
    for (period, radius), result in found.items():
        steps = 0.9 / np.arange(1, 48)
        expected = [
            algorithm_1(twin, ORDER[:t], period, steps[:t], radius, projection, start)
            for t in (20, 40, 47)
        ]
        np.testing.assert_allclose(result.path, expected, rtol=1e-10)
        assert result.solution.projected == jax.jit(run)(period, radius).solution.projected


@pytest.mark.slow
def test_a_sweep_in_blocks_is_the_same_sweep():
    parts = js.Stability(), js.FittedSARSA(num_updates=300), js.BoyanChain(degree=2)
    options = {"seeds": 3, "over": {"target_period": [1, 130], "radius": [10, 100]}}
    plain = js.sweep(*parts, **options)
    blocked = js.sweep(*parts, **options, mapping="vmap", block_size=100)
    assert plain["projected"].max() > 0 == plain["projected"].min()
    for name in plain:
        np.testing.assert_allclose(blocked[name], plain[name], rtol=2e-3, atol=1e-4, err_msg=name)
    with pytest.raises(ValueError, match=r"block_size must be a whole number from 1 to 1,?024"):
        js.sweep(*parts, block_size=0)


def exported(platform, parts, **tuning):
    """The operations that 4,000 seeds run if no branch is taken, each with how often it runs."""

    def sweep(seeds):
        return run_grid((), Tuning(together=True, **tuning), parts, [], jnp.uint32(0), seeds)

    lowered = jax.jit(sweep).trace(jnp.arange(4000)).lower(lowering_platforms=(platform,))
    module = lowered.compiler_ir()
    functions = {f.name.value: f.regions[0] for f in module.body.operations}

    def walk(region, times):
        for op in (each.operation for each in region.blocks[0].operations):
            if op.name == "func.call":
                yield from walk(functions[op.attributes["callee"].value], times)
            elif op.name == "stablehlo.while":
                limit = re.search(r"dense<(\d+)>", str(op.regions[0].blocks[0].operations[0]))
                yield from walk(op.regions[1], times * int(limit[1]) if limit else times)
            elif op.name == "stablehlo.case" and len(op.regions) == 1:
                yield from walk(op.regions[0], times)
            elif op.name != "stablehlo.case":
                target = op.name == "stablehlo.custom_call" and op.attributes["call_target_name"]
                yield f"{op.name} {target} {[str(x.type) for x in op.operands]}", times

    return list(walk(functions["main"], 1))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_default_sweep_in_blocks_is_a_chain_of_50_steps(platform):
    parts = js.Stability(), js.FittedSARSA(), js.BoyanChain()
    assert max(times for _, times in exported(platform, parts)) == 5000
    assert max(times for _, times in exported(platform, parts, block_size=100)) == 50


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM()], ids=["lstd", "brm"])
def test_a_usual_closed_form_fit_needs_only_batched_factorizations(platform, algorithm):
    path = exported(platform, (js.BellmanResidual(), algorithm, js.BoyanChain(degree=3)))
    batched = "\n".join(line for line, _ in path if "tensor<4000x70x70x" in line)
    assert "triangular_solve" in batched
    assert not re.search("gesvd|syevd|geqrf|orgqr|Eigh|Qr|Householder", batched)


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM()], ids=["lstd", "brm"])
def test_factoring_gives_what_the_spectrum_does(algorithm, wide):
    """A column comes ever nearer to another, and few rows make BRM indefinite."""

    def fit(seed_data, distance):
        def mixed(x):
            return x.at[..., 1].set(x[..., 0] + distance * x[..., 1]).at[..., 2].multiply(30)

        phi, reward, discount, psi = jax.tree.leaves(seed_data)
        return js.fit(algorithm, type(seed_data)(mixed(phi), reward, discount, mixed(psi)))

    draw = random_pairs if algorithm.double_sampling else random_transitions
    with jax.enable_x64(wide):
        data = jax.tree.map(lambda *x: jnp.stack(x), *(draw(s, n=6, d=4) for s in range(12)))
        distances = jnp.append(jnp.geomspace(1, 1e-9, 19), 0)
        over = jax.vmap(jax.vmap(fit, (0, None)), (None, 0))
        expected = jax.device_get(jax.jit(over)(data, distances))
        with tuned(Tuning(together=True)):
            found = jax.device_get(jax.jit(over)(data, distances))
    # Two programs round a matrix differently, which decides where it is singular to rounding.
    clear = expected.condition_number < 0.01 / np.finfo(found.weights.dtype).eps
    assert (found.status == expected.status)[clear].all()
    assert (found.status == expected.status).mean() > 0.98
    assert len(np.unique(found.status)) == 2 + algorithm.double_sampling
    sound = (expected.status == js.Status.OK) & (expected.condition_number < 300)
    assert sound.sum() > 5 and (found.weights != expected.weights)[sound].any()
    for name in ("weights", "max_eigenvalue", "condition_number", "min_eigenvalue")[: 3 + wide]:
        ours, theirs = (getattr(x, name)[sound] for x in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-8 if wide else 2e-3, err_msg=name)


@pytest.mark.slow
def test_a_log_s_runs_are_batched_and_do_not_depend_on_their_batch(monkeypatch):
    random, sizes, run = np.random.default_rng(0), [], runs._runs
    log = {name: random.integers(3, size=90) for name in ("s", "a", "r", "sp")}
    monkeypatch.setattr(runs, "_runs", lambda *x: sizes.append(len(x[-1].order)) or run(*x))

    def evaluate():
        rule = js.FittedSARSA(num_updates=200)
        return js.evaluate(log, discount=0.5, policy="uniform", algorithm=rule)

    together = evaluate()
    assert sorted(sizes) == [1, 1, 32, 200]
    monkeypatch.setattr(runs, "_BATCH_BYTES", 100_000)
    apart = evaluate()
    assert len(sizes) > 20
    np.testing.assert_allclose(apart.resamples, together.resamples, rtol=1e-12)
    np.testing.assert_allclose(apart.influence, together.influence, atol=1e-12)


@pytest.mark.parametrize(("record_count", "batch_size"), [(3, 3), (7, 4), (9, 3)])
def test_records_are_scored_in_batches_of_one_size(monkeypatch, record_count, batch_size):
    monkeypatch.setattr(records, "_MAX_ELEMENTS", 4 * 5)
    path = np.random.default_rng(0).normal(size=(record_count, 5)).astype(np.float32)
    with tuned(Tuning(together=True)):
        traced = jax.jit(lambda path: records.each_record(jnp.cumsum, path)).trace(path)
    assert set(re.findall(r"f32\[(\d+),5\] = cumsum", str(traced.jaxpr))) == {str(batch_size)}
    np.testing.assert_allclose(traced.lower().compile()(path), path.cumsum(1), atol=1e-6)
