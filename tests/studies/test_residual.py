import numpy as np
import pytest

import jaxstab as js


@pytest.mark.slow
def test_share_of_indefinite_systems_on_the_50_state_chain():
    parts = js.BellmanResidual(), js.BRM(), js.ChainWalk(50, action_values=True)
    with pytest.warns(RuntimeWarning, match="INDEFINITE"):
        runs = js.sweep(*parts, seeds=500, over={"num_samples": [100, 1000]}, dtype="float64")
    indefinite = runs["status"] == js.Status.INDEFINITE
    assert indefinite.mean("seed").values == pytest.approx([0.47, 0], abs=0.09)
    assert (runs["min_eigenvalue"].values[indefinite] < 0).all()
    assert np.isnan(runs["residual"].values[indefinite]).all()
    assert js.summarize(runs).loc[("residual", 100), "failed"] == indefinite.sum()


@pytest.mark.slow
def test_rates_and_the_price_of_single_samples():
    over = {"num_samples": [1000, 4000, 16_000]}
    problem = js.Garnet(num_states=12, features=js.Polynomial(3), action_values=False)
    double, single = (
        js.sweep(js.BellmanResidual(), algorithm, problem, seeds=300, over=over)
        for algorithm in (js.BRM(), js.BiasedBRM())
    )
    slopes = js.findings(double)["slope"]
    assert slopes["residual_gap"] == pytest.approx(-0.5, abs=0.08)
    assert slopes["excess_residual"] == pytest.approx(-1.0, abs=0.1)
    assert js.findings(single)["slope"]["excess_residual"] > -0.8
    least = (double["residual"] - double["excess_residual"]).values
    np.testing.assert_allclose(least, least[0, 0], rtol=1e-3)
