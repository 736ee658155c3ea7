"""Where the backup stops, and how far it reaches, is the same for every caller and is right."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal

import jaxstab as js
from jaxstab.log_io.reading import read_log

DISCOUNT = 0.9
EXPERT = Path(__file__).parents[3] / "shared/data/stable_baselines/expert_cartpole.npz"


def evaluate(log, **options):
    defaults = {"discount": DISCOUNT, "policy": "uniform", "num_resamples": 40}
    return js.evaluate(log, **defaults | options)


def from_log(log, **options):
    return js.FixedData.from_log(log, discount=DISCOUNT, policy="uniform", **options)


def create_ring(episode_count=100, length=10):
    """A ring of three states that pays 1 a step, and is never left."""
    random = np.random.default_rng(0)
    episode, step = np.divmod(np.arange(episode_count * length), length)
    state = (step + random.integers(3, size=episode_count)[episode]) % 3
    columns = {"episode": episode, "s": state, "a": random.integers(2, size=len(step)), "r": 1.0}
    return pd.DataFrame(columns | {"sp": (state + 1) % 3, "done": step == length - 1})


RING = create_ring()
_NOISE = np.random.default_rng(1).random(len(RING) + 1)
TIME_LIMITS = {
    "next states": RING,
    "no next states": RING.drop(columns="sp"),
    "no flag": RING.drop(columns=["sp", "done"]),
    "a placeholder after the end": RING.assign(sp=RING.sp.mask(RING.done, -1)),
    "nothing after the end": RING.assign(sp=RING.sp.mask(RING.done)),
    "numeric": RING.assign(s=RING.s + _NOISE[:-1], sp=RING.sp + _NOISE[1:]),
    "no flag in the last row": RING.assign(done=RING.done & (RING.index < 999)),
    "few long episodes": create_ring(6, 300),
}


@pytest.mark.parametrize("name", TIME_LIMITS)
def test_a_time_limit_that_is_flagged_as_done_does_not_stop_the_backup(name):
    assert evaluate(TIME_LIMITS[name]).value == pytest.approx(1 / (1 - DISCOUNT))
    np.testing.assert_allclose(from_log(TIME_LIMITS[name]).data.discount, DISCOUNT)


def test_q_learning_bootstraps_through_a_time_limit():
    key, rule = jax.random.key(0), js.TD(0.1, backup="max", num_updates=10_000)
    weights = js.fit(rule, from_log(RING).sample(key, 500), key=key).weights
    np.testing.assert_allclose(weights, 1 / (1 - DISCOUNT), rtol=1e-3)


@pytest.mark.skipif(not EXPERT.exists(), reason="The file is not distributed with jaxstab.")
def test_stable_baselines_expert_never_terminates_at_its_time_limit():
    log = read_log(EXPERT, discount=DISCOUNT).log
    is_longest = np.bincount(log.episode)[log.episode] == 500
    assert log.truncated.sum() == is_longest.sum() / 500 > 90
    assert not log.terminated[is_longest].any()


FIXED_LENGTHS = {
    "Gymnasium's flag": (RING.rename(columns={"done": "terminated"}), {}),
    "both flags": (RING.assign(truncated=False), {}),
    "stated": (RING, {"episode_end": "terminated"}),
    "a last reward": (RING.assign(r=1.0 + 5 * RING.done), {}),
    "a noisy last reward": (RING.assign(r=_NOISE[1:] + 5 * RING.done), {}),
}


@pytest.mark.parametrize("name", FIXED_LENGTHS)
def test_a_task_of_a_fixed_length_is_valued_over_that_length(name):
    log, options = FIXED_LENGTHS[name]
    found = evaluate(log, **options)
    earned = (log.r * DISCOUNT ** (log.index % 10)).sum() / 100
    assert found.setup["horizon"] == 10 and found.value == pytest.approx(earned, rel=0.01)


def test_a_fit_that_takes_no_horizon_refuses_a_task_of_a_fixed_length():
    log = RING.assign(truncated=False)
    with pytest.raises(ValueError, match="episode_end='truncated'"):
        evaluate(log, algorithm=js.TD())
    with pytest.raises(ValueError, match="episode_end='truncated'"):
        js.certify_log(log, discount=DISCOUNT, policy="uniform")
    assert evaluate(log, episode_end="truncated").value == pytest.approx(1 / (1 - DISCOUNT))


@pytest.mark.parametrize("noise", [0, 0.01])
def test_episodes_that_all_reach_a_goal_at_one_step_do_terminate(noise):
    """The path spirals inward, so the goal lies within the range of the other states."""
    angle = np.tile(np.arange(20.0), 6)
    states = (20 - angle)[:, None] * np.c_[np.cos(angle), np.sin(angle)]
    states += noise * np.random.default_rng(0).normal(size=states.shape)
    log = read_log({"s": states, "a": 0 * angle, "r": 0 * angle - 1, "done": angle == 19}).log
    assert log.terminated.sum() == 6 and log.ended_by_clock is None


def create_goal_log(name, stays):
    """Each step costs 1 until state 3, whose mask is 0. The recording goes on for ten steps."""
    step = np.tile(np.arange(10), 100)
    state, after = (np.minimum(x, 3) if stays else x % 4 for x in (step, step + 1))
    action = np.random.default_rng(0).integers(2, size=len(step))
    log = {"observations": state, "actions": action, "rewards": -1.0 * (state != 3)}
    log |= {"next_observations": after, "terminals": step == 9}
    return log | {name: (state != 3) * (DISCOUNT if name == "discount" else 1)}


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("name", ["masks", "not_done", "discount"])
@pytest.mark.parametrize("columns", [{}, {"truncated": "terminals", "terminated": None}])
def test_a_mask_decides_where_the_backup_stops(name, stays, columns):
    log = create_goal_log(name, stays)
    found = evaluate(log, columns=columns)
    assert found.reliable and found.value == pytest.approx(-2.71)
    rows = from_log(log, columns=columns).data
    np.testing.assert_allclose(rows.discount, DISCOUNT * (np.asarray(rows.observation) != 3))


def test_rewards_after_a_mask_s_zero_are_not_part_of_the_return():
    log = create_goal_log("masks", stays=True)
    found = evaluate(log | {"rewards": -np.ones(1000)}, policy="logged")
    assert found.reliable and found.value == pytest.approx(-3.439)
    assert found.observed["return"] == pytest.approx(-3.439)


def test_a_mask_that_may_mark_padding_is_refused_until_it_has_a_role():
    log = create_goal_log("mask", stays=True)
    assert "'valid'" in get_refusal(log, discount=DISCOUNT)
    assert evaluate(log, columns={"row_discount": "mask"}).value == pytest.approx(-2.71)


def create_multi_step_log(stride):
    """A line of nine steps that pays 1 at the last, in rows of up to three steps."""
    start = np.tile(np.arange(0, 9, stride), 60)
    end = np.minimum(start + 3, 9)
    return pd.DataFrame(
        {
            "episode": np.cumsum(start == 0),
            "s": start,
            "a": 0,
            "r": DISCOUNT ** (8 - start) * (end == 9),
            "sp": end,
            "done": end == 9,
            "discount": np.float32(DISCOUNT**3) * (end < 9),
        }
    )


@pytest.mark.parametrize("algorithm", [js.LSTD(), js.BRM(), js.TD(0.1, num_updates=2000)], ids=repr)
def test_a_row_s_own_discount_is_used(algorithm):
    found = evaluate(create_multi_step_log(3), policy="logged", algorithm=algorithm)
    assert found.value == pytest.approx(DISCOUNT**8, rel=1e-4)
    assert found.observed["return"] == pytest.approx(DISCOUNT**8)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("unused", [[], ["episode"]])
def test_discounts_that_are_never_zero_leave_termination_to_the_flag(stride, unused):
    log = create_multi_step_log(stride).drop(columns=unused)
    assert evaluate(log.assign(discount=DISCOUNT ** (log.sp - log.s))).value == pytest.approx(
        DISCOUNT**8
    )


def test_rows_of_several_steps_may_overlap():
    log = create_multi_step_log(1)
    found = evaluate(log)
    assert found.value == pytest.approx(DISCOUNT**8) and np.isnan(found.observed["return"])
    assert "nan" not in str(found)
    np.testing.assert_allclose(np.unique(from_log(log).data.discount), [0, DISCOUNT**3], 1e-6)


def test_discounts_that_do_not_fit_the_call_are_refused_until_they_have_a_role():
    log = create_multi_step_log(3)
    assert "row_discount" in get_refusal(log, discount=0.95)
    found = evaluate(log, discount=0.95, columns={"row_discount": "discount"})
    assert found.value == pytest.approx(DISCOUNT**8)
    with pytest.raises(ValueError, match="rows span several"):
        evaluate(log, horizon=3)
    with pytest.raises(ValueError, match=r"index 0 .* where a discount from 0 to 1 is needed"):
        evaluate(log.assign(factor=1.5), columns={"row_discount": "factor"})


def test_episodes_that_stop_short_of_an_evident_time_limit_terminate():
    lengths, random = [20] * 6 + [3, 5, 8, 13], np.random.default_rng(0)
    paths = [random.normal(size=(length + 1, 2)).cumsum(0) for length in lengths]
    log = {"s": np.vstack([x[:-1] for x in paths]), "sp": np.vstack([x[1:] for x in paths])}
    log |= {"episode": np.repeat(range(10), lengths), "a": np.zeros(149, int), "r": np.ones(149)}
    transitions = read_log(log).log
    assert transitions.terminated[np.cumsum(lengths) - 1].tolist() == [False] * 6 + [True] * 4
    assert "stop short of the longest" in get_refusal({name: x[100:] for name, x in log.items()})


@pytest.mark.parametrize("sign", [1, -1])
def test_an_interval_stays_within_what_a_policy_could_earn(sign):
    log = create_ring(2, 5).drop(columns="done")
    result = evaluate(log.assign(r=sign * (log.index % 7 != 0), truncated=log.index % 5 == 4))
    low, high = sorted(sign * np.array(result.interval))
    assert 0 <= low < sign * result.value < high <= 1 / (1 - DISCOUNT)


def test_from_log_refuses_a_task_of_a_fixed_length_as_evaluate_s_rules_do():
    log = RING.assign(truncated=False)
    with pytest.raises(ValueError, match="episode_end='truncated'"):
        from_log(log)
    assert (from_log(log, episode_end="terminated").data.discount == 0).sum() == 100


STEP = RING.index % 10
UNPROVED = {
    "skips steps": RING.assign(step=STEP).drop(columns="sp").drop(index=[3, 25]),
    "missing action": RING.assign(a=RING.a.astype(str).mask(RING.index == 4, "NaN")),
    "To leave it out": RING.assign(action_prob=0.5 * (RING.index != 4)),
    "'discount' disagrees": RING.assign(discount=np.where(STEP == 5, 0.2, DISCOUNT)),
    "'continue' disagrees": RING.assign(
        done=False, truncated=RING.done, **{"continue": STEP % 3 > 0}
    ),
    "end after 6 steps": RING.assign(done=RING.done | (RING.index % 20 == 5))[
        ~np.isin(RING.index % 20, range(6, 10))
    ],
    "its critic's value": RING.assign(r=1 + 45 * RING.done, advantages=_NOISE[1:]),
}


@pytest.mark.parametrize("cause", UNPROVED)
@pytest.mark.parametrize("call", [evaluate, from_log])
def test_a_flaw_that_would_change_the_value_is_refused(cause, call):
    with pytest.raises(ValueError, match=cause):
        call(UNPROVED[cause])


def test_a_value_far_outside_the_feasible_range_has_that_status():
    log = {"s": [0] * 50, "a": [0] * 50, "r": [1] * 50, "sp": [0] * 50}
    result = evaluate(log, algorithm=js.TD(21.0, num_updates=20))
    assert result.status is js.Status.OUT_OF_RANGE and "-57.2" in str(result)
    assert result.value == pytest.approx(10 * (1 - 1.1**20))


def test_complete_rows_in_any_order_can_be_trained_on():
    log = RING.drop(columns="episode").assign(done=_NOISE[1:] < 0.1).sample(frac=1, random_state=0)
    assert "first states are wrong" in get_refusal(log)
    with pytest.raises(ValueError, match="a time limit is unmarked"):
        from_log(log)
    rows = from_log(log.assign(truncated=False)).data
    np.testing.assert_allclose(rows.discount, DISCOUNT * ~log.done)
