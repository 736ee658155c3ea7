"""The worst-case search, and bounds beside measurements, in Python and from the command line."""

import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js
from jaxstab.cli import main

CHAIN = js.ChainWalk(4, discount=0.5, features=js.OneHot(), action_values=False)


class Coin:
    """One feature of 1 and no next state. The data pay 0, and the wider pool also pays -1 or 3."""

    def sample(self, key, count):
        reward = jnp.zeros(count) if count < 6 else jnp.resize(jnp.array([0.0, -1, 3]), count)
        return js.Transitions(jnp.ones((count, 1)), reward, jnp.zeros(count), jnp.ones((count, 1)))


@pytest.mark.slow
def test_the_search_finds_the_worst_case_and_scores_it_without_bias():
    n, steps, rewards = 3, 0.6 / np.arange(1, 5), (0, -1, 3)
    # The final weight is the changed reward times this, for each order of draws.
    shares = np.zeros((n**4, 5))
    for t, draws in enumerate(np.array(list(itertools.product(range(n), repeat=4))).T):
        shares[:, t + 1] = shares[:, t] + steps[t] * ((draws == 0) - shares[:, t])
    exact = {
        (a, b, z): np.abs((a * shares - z) ** 2 - (b * shares - z) ** 2).mean(0)[[2, 4]]
        for a, b in itertools.combinations(sorted(rewards), 2)
        for z in rewards
    }
    worst = max(exact, key=lambda triple: exact[triple][-1])

    study = js.WorstCase(n, num_points=6, num_candidates=3, num_orders=200, record_every=2)
    algorithm = js.FittedSARSA(0.6, num_updates=4, decay="inverse")
    runs = js.sweep(study, algorithm, Coin(), seeds=100)
    found = [(*sorted(triple[:2]), triple[2]) for triple in runs["worst_reward"].values.tolist()]
    assert found.count(worst) >= 90
    errors = runs["worst_bellman_gap"].values - [exact[triple] for triple in found]
    assert np.all(np.abs(errors.mean(0)) < 4 * errors.std(0) / 10)
    gaps = runs["worst_parameter_gap"].values[:, -1] / [b - a for a, b, _ in found]
    assert gaps.mean() == pytest.approx(shares[:, -1].mean(), abs=4 * gaps.std() / 10)


@pytest.fixture(scope="module")
def stability():
    algorithm = js.FittedSARSA(0.01, num_updates=200, radius=3)
    parts = js.Stability(num_samples=1000, num_held_out=50), algorithm, CHAIN
    options = {"over": {"target_period": [1, 50], "discount": [0.5, 0.2]}, "seeds": 60}
    return js.compare_bounds(*parts, **options, search_seeds=2), parts, options


@pytest.mark.slow
def test_uniform_stability_is_bracketed(stability):
    table = stability[0].sel(form="derived")
    assert (table["ratio"] > 1).all()
    assert (table["verdict"] == "informative").all()
    measured = table["measured"]
    assert (measured.sel(quantity="worst_bellman_gap") > measured.sel(quantity="bellman_gap")).all()


@pytest.mark.slow
def test_each_cell_is_that_of_its_own_setting(stability):
    table, parts, options = stability
    runs = js.sweep(*parts, **options, dtype="float64")
    measured = table["measured"].sel(quantity="parameter_gap")
    np.testing.assert_allclose(measured, runs["parameter_gap"].mean("seed"))
    cell = table.sel(quantity="bellman_gap", target_period=50, discount=0.2, step=100)
    given = {"discount": 0.2, "max_feature_norm": 1, "max_reward": 1, "radius": 3}
    given |= {"step_sizes": [0.01] * 100, "target_period": 50, "num_samples": 1000}
    expected = [
        js.bounds.uniform_stability(**given),
        js.bounds.printed_sarsa.theorem_1(**given, num_features=4, rho_max=1),
    ]
    np.testing.assert_allclose(cell["bound"], expected)


@pytest.mark.slow
def test_the_figure_has_a_log_panel_for_each_quantity_and_axis(stability):
    figure = js.plot(stability[0].sel(quantity=["parameter_gap"]))
    assert [panel.get_yscale() for panel in figure.axes] == ["log"] * 3
    assert all("times the measured" in panel.get_title() for panel in figure.axes)
    single = js.plot(stability[0].isel(target_period=[0], discount=[0], step=[0], quantity=[0]))
    single.savefig(io.BytesIO(), dpi=30)
    assert len(single.axes) == 1


@pytest.mark.slow
def test_brm_is_held_to_a_quantile_and_only_without_a_ridge():
    parts = js.BellmanResidual(20_000), js.BRM(), js.ChainWalk(4, 0.3, features=js.Polynomial(0))
    options = {"over": {"ridge": [0.0, 0.1]}, "seeds": 10}
    table = js.compare_bounds(*parts, **options, delta=0.25).sel(quantity="excess_residual")
    runs = js.sweep(*parts, **options, dtype="float64")
    np.testing.assert_allclose(table["measured"], np.sort(runs["excess_residual"])[:, 7])
    plain, ridged = (table.sel(form="derived", ridge=ridge) for ridge in (0.0, 0.1))
    assert plain["bound"] == js.bounds.excess_residual(parts[2], num_samples=20_000, delta=0.25)
    assert 1 < plain["ratio"] < np.inf
    assert (ridged["bound"], ridged["note"]) == (np.inf, "The proof is for BRM without a ridge.")


@pytest.mark.slow
def test_policy_iteration_stays_under_the_corrected_theorem():
    study, problem = js.PolicyIteration(500, 4), js.ChainWalk(4, 0.3, features=js.OneHot())
    table = js.compare_bounds(study, js.LSTD(), problem, seeds=8).squeeze("quantity")
    derived = table["bound"].sel(form="derived")
    assert derived[0] == pytest.approx(2 / 0.7)
    assert table["measured"][0] > 0
    assert (table["measured"] <= derived).all()
    assert derived[-1] < derived[0] / 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((js.WorstCase(), js.FittedSARSA(), CHAIN), "study must be Stability"),
        ((js.Stability(), js.LSTD(), CHAIN), "for FittedSARSA and other rules.*got LSTD"),
        ((js.Stability(), js.FittedSARSA(), Coin()), "needs discount: give it as a keyword"),
    ],
)
def test_bad_input_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        js.compare_bounds(*parts)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxstab.cli._use_compilation_cache", lambda: None)
    return lambda flags: main(["bounds", "--out", str(tmp_path), *flags.split()])


@pytest.mark.slow
def test_the_command_saves_draws_and_reports(command, tmp_path, capsys):
    assert command("--setting brm-informative --num-samples 200000 --seeds 2") == 0
    assert "informative" in capsys.readouterr().out
    saved = js.load(tmp_path).sel(quantity="excess_residual", form="derived")
    assert saved["verdict"] == "informative"
    assert 0 < saved["measured"] < saved["bound"] < saved["trivial"] / 10
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert command("--setting stable-region") == 2
    assert "holds another sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--setting stable-region --radius 3", "--radius does not apply"),
        ("--setting stable-region --discount 0.5 0.9", "--discount takes one value"),
        ("--setting brm --step-size 0.1", "--step-size does not apply"),
        ("--delta 2", "delta must be"),
    ],
)
def test_the_command_names_a_bad_flag(command, flags, message, capsys):
    assert command(flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_runs_of_different_lengths_keep_their_own_steps():
    parts = js.Stability(record_every=20), js.FittedSARSA(), CHAIN
    table = js.compare_bounds(*parts, over={"num_updates": [60, 30]}, seeds=4, search_seeds=2)
    recorded = table["bound"].sel(quantity="parameter_gap", form="derived").notnull()
    assert table["step"].values.tolist() == [20, 30, 40, 60]
    assert recorded.values.tolist() == [[True, False, True, True], [True, True, False, False]]
    assert not table["failed"].any()
    assert len(js.plot(table).axes) == 10


@pytest.mark.slow
def test_the_command_draws_the_stable_region(command, tmp_path, capsys):
    assert command("--setting stable-region --step-size 0.01 --seeds 8") == 0
    assert "77" in capsys.readouterr().out
    region = js.load(tmp_path)
    assert (region["divergence_rate"] == (region["spectral_radius"] > 1)).all()


@pytest.mark.study
@pytest.mark.parametrize(
    ("setting", "verdict"), [("sarsa", "trivial"), ("sarsa-informative", "informative")]
)
def test_the_shipped_sarsa_settings(command, tmp_path, setting, verdict):
    assert command(f"--setting {setting} --seeds 100 --search-seeds 2") == 0
    table = js.load(tmp_path).sel(form="derived")
    assert (table["measured"] < table["bound"]).all()
    assert (table["verdict"].isel(num_samples=-1, step=-1) == verdict).all()


@pytest.mark.slow
def test_the_certificate_stands_between_the_measured_gap_and_the_bound():
    chain, rule = js.ChainWalk(4, discount=0.5), js.FittedSARSA(num_updates=100)
    parts = js.Stability(10, 20), rule, chain
    table = js.compare_bounds(*parts, seeds=400, search_seeds=1)
    own = table.sel(quantity="parameter_gap", form="derived", step=100)
    keys = [jax.random.split(jax.random.key(seed)) for seed in range(100)]
    each = [js.certify(rule, chain.sample(a, 10), key=b).parameter_gap.expected for a, b in keys]
    assert own["certificate"].item() == pytest.approx(np.mean(each), rel=0.2)
    assert own["measured"] < own["certificate"] < own["bound"]
    for chosen in ({"quantity": "parameter_gap"}, {"form": "printed"}, {"step": 100}):
        assert js.plot(table.sel(chosen)).axes[0].get_yscale() == "log"
    assert js.plot(own).axes[0].has_data()
