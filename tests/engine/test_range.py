"""Values far outside the feasible range have a status of their own, and keep their numbers."""

import jax
import numpy as np
import pytest

import jaxstab as js
from jaxstab.studies.study import get_worst_status
from jaxstab.sweeps.tolerance import find_mismatch

KEY = jax.random.key(0)


def create_loop(growth):
    """Rewards of 1 at a discount of 0.5 allow values up to 2. The fixed point is 1/(1 - growth)."""
    return js.Transitions([[1.0]] * 9, [1.0] * 9, [0.5] * 9, [[2 * growth]] * 9)


@pytest.mark.parametrize("algorithm", [js.TD(1.0, num_updates=500), js.LSTD()])
@pytest.mark.parametrize(("growth", "status"), [(0.5, "OK"), (0.8, "OK"), (0.95, "OUT_OF_RANGE")])
def test_the_status_says_whether_the_values_are_feasible(algorithm, growth, status):
    solution = js.fit(algorithm, create_loop(growth), key=KEY)
    assert solution.status == js.Status[status]
    assert ("succeeded" in solution.message) == (status == "OK")
    np.testing.assert_allclose(solution.weights, [1 / (1 - growth)], 1e-4)


def test_a_value_of_a_sign_that_no_reward_has_is_out_of_range_sooner():
    solution = js.fit(js.LSTD(), create_loop(1.2))
    assert solution.status == js.Status.OUT_OF_RANGE and solution.weights == pytest.approx(-5)


def test_baird_s_growing_values_are_not_a_success():
    problem = js.Baird()
    rows, start = problem.sample(KEY, 1000), problem.initial_weights()
    solution = js.fit(js.TD(0.01, num_updates=1000), rows, key=KEY, initial_weights=start)
    assert solution.status == js.Status.OUT_OF_RANGE and 1e5 < problem.msve(solution.weights) < 1e6


@pytest.mark.slow
def test_a_sweep_keeps_and_flags_runs_that_are_out_of_range():
    rule, problem = js.TD(1.0, num_updates=500), js.FixedData(create_loop(0.95))
    with pytest.warns(RuntimeWarning, match="4 of 4 fits ended OUT_OF_RANGE"):
        runs = js.sweep(js.Stability(4), rule, problem, seeds=2, over={"num_updates": [300, 500]})
    table = js.summarize(runs).loc["parameter_gap"]
    assert table[["runs", "flagged", "failed"]].values.tolist() == [[2, 2, 0]] * 2
    assert js.best(runs, "num_updates", variable="parameter_gap")["failed"].item() == 0


@pytest.mark.parametrize(("codes", "worst"), [([0, 0], 0), ([0, 4], 4), ([4, 1], 1), ([2, 4], 2)])
def test_a_failed_twin_outranks_one_that_is_out_of_range(codes, worst):
    assert get_worst_status(np.array(codes)) == worst


def test_a_run_that_an_earlier_release_stored_as_ok_still_matches():
    stored, out_of_range, diverged = ({"status": np.int8(code)[None]} for code in (0, 4, 1))
    assert find_mismatch(stored, out_of_range, exact=True) is None
    assert find_mismatch(stored, diverged, exact=True) == "status is 0 there and 1 here"
