"""The twin experiment on fixed rows, and its controls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from optional import import_or_skip
from reference import random_experience

import jaxstab as js
from jaxstab.data.experience import as_transitions

KEY = jax.random.key(0)
EPISODES = np.arange(40) // 4


def numbered(reward):
    """Each row moves a weight of its own."""
    return js.Transitions(np.eye(40), reward, np.zeros(40), np.zeros((40, 40)))


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["data", "target"])
def test_no_held_out_row_is_trained_on_or_replaces_a_row(changed):
    problem = js.FixedData(numbered(np.arange(40) + 1.0), 0.3, episodes=EPISODES)
    held = np.asarray(problem.sample_held_out(KEY, 12).reward).astype(int) - 1
    assert len(set(held)) == 12 and len(set(EPISODES[held])) == 3
    scored = {"scored": lambda at: jnp.isin(at.held_out.reward - 1, held).mean(dtype=float)}
    study = js.Stability(20, changed=changed, record_every=400, keep_weights=True, metrics=scored)
    runs = js.sweep(study, js.TD(num_updates=400), problem, seeds=40)
    for name in ("weights", "twin_weights"):
        moved = runs[name].values[:, -1] != 0
        assert np.flatnonzero(~moved.any(0)).tolist() == sorted(held)
        assert (moved.sum(1) == 20).all(), "a row was drawn twice"
    np.testing.assert_allclose(runs["scored"], 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (js.Stability(32), "num_samples can be at most 31"),
        (js.Stability(5, 9), "9 held-out rows were asked for, and the data have 8"),
    ],
)
def test_more_rows_than_there_are(study, message):
    with pytest.raises(ValueError, match=message):
        js.sweep(study, js.TD(), js.FixedData(numbered(np.ones(40))))


def test_a_folder_knows_the_data_s_content(tmp_path, chunks):
    def run(reward):
        problem = js.FixedData(numbered(reward))
        return js.sweep(js.Stability(5), js.TD(num_updates=5), problem, seeds=2, out=tmp_path)

    run(np.ones(40))
    chunks.clear()
    run(np.ones(40))
    assert chunks == []
    with pytest.raises(ValueError, match="problem"):
        run(np.r_[np.ones(20), 1 + 1e-9, np.ones(19)])


def test_results_hold_no_row_of_the_data(tmp_path):
    problem = js.FixedData(numbered(np.full(40, 0.123456789)))
    runs = js.sweep(js.Stability(5), js.TD(num_updates=5), problem, seeds=2, out=tmp_path)
    for stored in (runs.attrs["configuration"], (tmp_path / "configuration.json").read_text()):
        assert "0.123456789" not in stored


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["map", "vmap"])
def test_the_controls_of_a_network(mapping):
    rule = js.TD(1e-2, 10, 1, 40, batch_size=4, optimizer=optax.adam, value=js.MLP((8,)))
    over = {"changed": ["none", "rounding", "order"]}
    parts = js.Stability(20), rule, js.FixedData(random_experience(0, 50))
    runs = js.sweep(*parts, seeds=6, over=over, mapping=mapping)
    for name in ("parameter_gap", "prediction_gap", "bellman_gap"):
        none, rounding, order = runs[name].mean(["seed", "step"]).values
        assert none == 0 < rounding < 1e-5 < 1e-2 < order


@pytest.mark.slow
def test_another_order_keeps_the_data_and_the_first_twin():
    study, over = js.Stability(10, keep_weights=True), {"changed": ["data", "order"]}
    problem = js.FixedData(numbered(np.arange(40) + 1.0))
    runs = js.sweep(study, js.TD(num_updates=100), problem, seeds=2, over=over)
    own, other = runs["weights"].values, runs["twin_weights"].values
    np.testing.assert_allclose(own[0], own[1], rtol=1e-6)
    assert ((other[1] != 0) == (own[1] != 0)).all() and (other[1] != own[1]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        js.BoyanChain(0.1, degree=2),
        js.Baird(),
        js.ChainWalk(4),
        js.ChainWalk(4, action_values=True),
        js.Garnet(),
        js.Replacement(),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_experience_comes_from_the_draws_of_the_transitions(problem):
    linear = as_transitions(problem.sample_experience(KEY, 30))
    for own, other in zip(*map(jax.tree.leaves, (linear, problem.sample(KEY, 30))), strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-5, atol=1e-6)


def masked_log(states):
    """The second state allows only its first action, which costs 1, so the first is worth -0.9."""
    first, second = states
    rows = [(first, a, 0, second, False, True, True, 0.5) for a in "ab"]
    last = second, "a", -1, first, True, True, False, 1.0
    names = [
        "state",
        "action",
        "reward",
        "next_state",
        "terminated",
        "can_a",
        "can_b",
        "propensity",
    ]
    log = pd.DataFrame([rows[0], last, rows[1], last] * 5, columns=names)
    return log.assign(episode=np.arange(20) // 2, mask=log[["can_a", "can_b"]].values.tolist())


@pytest.mark.parametrize(
    ("states", "legal"),
    [((0, 1), "logged"), ((0, 1), "mask"), ((0.5, 1.5), ["can_b", "can_a"])],
)
def test_a_log_s_masks_keep_an_illegal_action_out_of_the_backup(states, legal):
    features = None if states[0] == 0 else lambda x: jax.nn.one_hot(x[0].astype(int), 2)
    problem = js.FixedData.from_log(
        masked_log(states), discount=0.9, policy="uniform", legal=legal, features=features
    )
    rows = problem.sample(jax.random.key(0), 16)
    np.testing.assert_allclose(rows.ratio, 1)
    result = js.fit(js.TD(0.5, num_updates=400, backup="max"), rows, order="sequential")
    np.testing.assert_allclose(result.weights, [-0.9, -1, -0.9, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "legal", "cause"),
    [
        ({"can_b": False}, ["can_a", "can_b"], "At .* 2 of .* does not allow the logged action"),
        ({"mask": [[1, 2]] * 20}, "mask", "not made of 0 and 1"),
        ({}, "can_a", "gives 1 flags .* 2 actions"),
        ({}, "logged", "needs states that are ids"),
    ],
)
def test_a_log_s_bad_masks_are_refused(change, legal, cause):
    with pytest.raises(ValueError, match=cause):
        log = masked_log((0.5, 1.5)).assign(**change)
        js.FixedData.from_log(log, discount=0.9, policy="uniform", legal=legal)


@pytest.mark.slow
def test_a_log_s_images_reach_a_convolution_and_a_network_for_flat_ones():
    nn = import_or_skip("flax.linen")
    random = np.random.default_rng(0)
    images = random.integers(256, size=(21, 3, 2, 1), dtype=np.uint8)
    log = {"observations": images[:-1], "next_observations": images[1:], "rewards": np.ones(20)}
    log |= {"actions": np.arange(20) % 2, "terminals": np.arange(20) % 2}
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform", scale=False)
    drawn = np.asarray(problem.sample(jax.random.key(0), 5).observation)
    assert all((x == images).all((1, 2, 3)).any() for x in drawn)
    for model, shape in (
        (nn.Sequential([nn.Conv(2, (2, 2)), lambda x: x.mean((0, 1))]), (3, 2, 1)),
        (nn.Dense(2), (6,)),
    ):
        rule = js.CQL(1e-6, num_updates=3, value=js.Network(model.init, model.apply))
        study = js.Stability(5, metrics=["policy_gap"], keep_weights=True)
        runs = js.sweep(study, rule, problem, seeds=1, backend="scan")
        policy = js.FittedPolicy(rule, runs.sel(seed=0), problem)
        for image in images[:5]:
            assert policy(image) == model.apply(policy.weights, 1.0 * image.reshape(shape)).argmax()
    assert js.certify(rule, problem, key=jax.random.key(0)).policy_gap.expected >= 0
