"""Twins that differ in an episode."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import reference as ref
from trace_reference import fitted

import jaxstab as js
from jaxstab.models import LinearModel
from jaxstab.numerics import keys
from jaxstab.studies.episodes import draw_episode_twins

WALK = js.RandomWalk(features="dependent")
STUDY = js.Stability(
    40, 20, 50, "episode", keep_weights=True, sampling="trajectory", order="sequential"
)


def twins(problem, seeds, size=40):
    one = lambda seed: draw_episode_twins(problem, keys.seed_key(0, seed), size, LinearModel())  # noqa: E731
    return jax.device_get(jax.jit(jax.vmap(one))(np.arange(seeds)))


def numbered(lengths):
    """Each row's reward is its own number."""
    episode, ones = np.repeat(np.arange(len(lengths)), lengths), np.ones((sum(lengths), 1))
    return js.FixedData(
        js.Transitions(ones, np.arange(len(ones)), ones[:, 0], ones), episodes=episode
    ), episode


@pytest.mark.parametrize("size", [40, 88])
def test_one_whole_episode_differs_and_all_other_rows_stay_aligned(size):
    problem, episode = numbered([2, 9, 4, 7] * 5)
    size = min(size, problem.num_training - 9)
    rows, present = twins(problem, 200, size)
    for number, first, here in zip(rows.reward.astype(int), rows.first, present, strict=True):
        slot = np.flatnonzero(number[0] != number[1])
        assert len(slot) and (np.diff(slot) == 1).all()
        assert np.delete(here, slot, 1).all() and here[:, slot].any(0).all()
        for k in 0, 1:
            kept = number[k][here[k]]
            pieces = np.split(kept, np.flatnonzero(first[k][here[k]])[1:])
            assert len(set(kept)) == len(kept) and len(set(episode[number[k][slot]])) == 1
            assert all(
                np.array_equal(x, np.flatnonzero(episode == episode[x[0]])) for x in pieces[:-1]
            )


@pytest.mark.slow
def test_the_twins_are_exchangeable():
    """Choosing the episode that holds a random row would make the first twin's the longer."""
    absent = (~twins(WALK, 4000, 100)[1]).sum(2)
    difference = absent[:, 0] - absent[:, 1]
    assert absent.mean() > 2 and abs(difference.mean()) < 3 * difference.std() / np.sqrt(4000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        (js.TD(0.1, ridge=0.1, trace=0.8, num_updates=100), "td"),
        (js.LSTD(0.1, trace=0.8), "lstd"),
    ],
)
def test_each_twin_is_the_fit_of_its_own_rows(x64, rule, kind):
    runs = js.sweep(STUDY, rule, WALK, seeds=3).isel(step=-1)
    rows, present = twins(WALK, 3)
    assert not present.all()
    for seed, k in np.ndindex(3, 2):
        own = jax.tree.map(lambda x, at=(seed, k): x[at], rows)
        order = [i for i in np.arange(100 if kind == "td" else 40) % 40 if present[seed, k, i]]
        expected = fitted(kind, own, order, 0.1, 0.8, ridge=0.1)
        np.testing.assert_allclose(runs[["weights", "twin_weights"][k]][seed], expected, 1e-8)
        if k == 0:
            errors = (
                own.ratio * ref.td_errors(js.Transitions(*jax.tree.leaves(own)[:4]), expected) ** 2
            )
            held_out = WALK.sample_target(keys.stream(keys.seed_key(0, seed), "held out"), 20)
            gap = np.mean(ref.td_errors(held_out, expected) ** 2) - errors[present[seed, 0]].mean()
            assert runs["generalization_gap"][seed] == pytest.approx(gap, 1e-7)


@pytest.mark.slow
def test_the_controls_and_a_network():
    rule = js.TD(0.05, num_updates=80, value=js.MLP((4,)), trace=0.5)
    over = {"changed": ["episode", "data", "order", "rounding", "none"]}
    runs = js.sweep(STUDY, rule, WALK, over=over, seeds=8)
    episode, row, order, rounding, none = runs["prediction_gap"].isel(step=-1).mean("seed").values
    assert (runs["status"] == js.Status.OK).all()
    assert min(episode, row, order) > 1e-3 and rounding < 1e-6 and none == 0


@pytest.mark.slow
def test_another_order_keeps_each_episode_whole(x64):
    """With a small step and a full trace, a pass is a sum over the episodes in any order."""
    study = dataclasses.replace(STUDY, changed="order")
    runs = js.sweep(study, js.TD(1e-6, num_updates=40, trace=1), WALK, seeds=4)
    assert runs["parameter_gap"].any()
    np.testing.assert_allclose(runs["weights"], runs["twin_weights"], atol=1e-9)
    assert np.abs(runs["weights"]).max() > 1e-6


class Solving:
    double_sampling = False

    def solve(self, data, key, initial_weights):
        return js.Solution(initial_weights, 0)


@pytest.mark.parametrize(
    ("changes", "rule", "problem", "message"),
    [
        ({"sampling": "independent"}, js.TD(), WALK, "use sampling='trajectory'"),
        (
            {"sampling": "independent", "changed": "data"},
            js.TD(trace=0.5),
            WALK,
            "sampling='trajectory'",
        ),
        ({"order": "shuffled"}, js.TD(trace=0.5), WALK, "use order='sequential'"),
        ({"changed": "target"}, js.TD(), WALK, "no place in a trajectory"),
        ({}, js.BRM(), WALK, "needs two outcomes"),
        ({}, js.TD(), js.ChainWalk(), "give it a time_limit"),
        ({}, js.TD(), numbered([10] * 5)[0], "may supply only 30 once one is set aside"),
        ({"order": "uniform"}, Solving(), WALK, "cannot skip"),
    ],
)
def test_misuse_is_an_error_that_says_what_to_do(changes, rule, problem, message):
    sweep = functools.partial(js.sweep, dataclasses.replace(STUDY, **changes), rule, problem)
    with pytest.raises(ValueError, match=message):
        sweep(seeds=1)


@pytest.mark.study
@pytest.mark.parametrize(
    ("features", "expected"),
    [("tabular", (565, 594, 718, 923, 687)), ("dependent", (310, 325, 383, 415, 428))],
)
def test_figure_1_of_ghiassian_et_al(features, expected):
    """The expected scores are from an independent loop, with standard errors up to 0.0005."""
    from benchmarks import figure_1

    rows = figure_1.rows(features)
    np.testing.assert_allclose([row[3] for row in rows], np.divide(expected, 1e4), atol=0.002)
