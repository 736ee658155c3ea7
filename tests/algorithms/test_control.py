"""Double DQN, CQL and IQL, and masks of legal actions."""

import dataclasses

import control_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import fsolve
from scipy.special import softmax

import jaxstab as js

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
ORDER = RANDOM.integers(20, size=(30, 4))
NET = js.MLP((5,))
SHARED = {"step_size": 0.02, "target_period": 7, "num_updates": 30, "batch_size": 4, "value": NET}


def masked_rows():
    action, ends = RANDOM.integers(3, size=20), np.arange(20) % 5 == 0
    legal, next_legal = RANDOM.random((2, 20, 3)) < 0.6
    legal[np.arange(20), action] = next_legal[np.arange(20), action] = True
    next_legal[ends] = False
    now, following = RANDOM.normal(size=(2, 20, 2))
    outcome = RANDOM.normal(size=20), 0.9 * ~ends, following, RANDOM.dirichlet(np.ones(3), 20)
    return js.Experience(now, action, *outcome, legal=legal, next_legal=next_legal)


def layers(outputs):
    return [(RANDOM.normal(size=x), RANDOM.normal(size=x[1])) for x in ((2, 5), (5, outputs))]


ROWS, START = masked_rows(), layers(3)
THREE = {"value": START, "state_value": layers(1), "actor": layers(3)}
RULES = {
    "expected": (js.TD(**SHARED), "expected", 0),
    "max": (js.TD(**SHARED, backup="max"), "max", 0),
    "double": (js.TD(**SHARED, backup="double"), "double", 0),
    "cql": (js.CQL(**SHARED, penalty=0.7), "double", 0.7),
}
IQL = js.IQL(**SHARED, state_value=NET, actor=NET, expectile=0.8, temperature=8.0)
BACKENDS = ["scan", pytest.param("kernel", marks=pytest.mark.slow)]


def assert_close(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-3, 1e-4), found, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", RULES)
def test_each_backup_equals_a_plain_loop(name, backend, request):
    if backend == "kernel":
        request.getfixturevalue("cxx")
    rule, backup, penalty = RULES[name]
    result = js.fit(rule, ROWS, order=ORDER, initial_weights=START, backend=backend)
    assert result.status == js.Status.OK
    assert_close(result.weights, reference.q_learning(START, ROWS, ORDER, 0.02, 7, backup, penalty))


def test_the_reference_tells_double_from_max():
    each = [reference.q_learning(START, ROWS, ORDER, 0.02, 7, x) for x in ("max", "double")]
    assert np.abs(each[0][0][0] - each[1][0][0]).max() > 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_iql_equals_a_plain_loop(backend, request):
    if backend == "kernel":
        request.getfixturevalue("cxx")
    result = js.fit(IQL, ROWS, order=ORDER, initial_weights=THREE, backend=backend)
    expected, capped = reference.iql(THREE, ROWS, ORDER, 0.02, 7, 0.8, 8.0)
    assert capped > 0
    assert_close(result.weights, expected)


def whole_batches(rule, rows, **settings):
    size = len(rows.reward)
    return js.fit(rule(num_updates=600, batch_size=size, **settings), rows, order="sequential")


@pytest.mark.parametrize("size", [1.0, 1e-3])
def test_cql_on_one_state_solves_its_equation(size):
    """However small the rewards are beside the penalty, that is no divergence."""
    action, fractions = np.array([0, 0, 0, 1, 1, 2]), np.array([3, 2, 1]) / 6
    reward = size * np.array([0.0, 1.0, 3.0])
    same = np.ones((6, 1))
    rows = js.Experience(same, action, reward[action], np.zeros(6), same, np.full((6, 3), 1 / 3))
    result = whole_batches(js.CQL, rows, step_size=0.5, penalty=2.0)
    exact = fsolve(lambda q: fractions * (q - reward) + 2 * (softmax(q) - fractions), reward)
    assert result.status == js.Status.OK
    np.testing.assert_allclose(result.weights, exact, atol=1e-4)


def test_iql_on_two_states_gives_the_expectile():
    seen = np.eye(2)
    rows = js.Experience(
        seen[[0, 1, 1]], [0, 0, 1], [0, 0, 1], [0.9, 0, 0], seen[[1, 1, 1]], np.full((3, 2), 0.5)
    )
    tables = dict.fromkeys(js.IQL.networks, js.MLP(()))
    weights = whole_batches(js.IQL, rows, step_size=0.5, expectile=0.7, **tables).weights
    q, v, logits = (matrix + bias[None] for [(matrix, bias)] in map(weights.get, tables))
    np.testing.assert_allclose([v[1, 0], q[0, 0]], [0.7, 0.9 * 0.7], atol=1e-4)
    np.testing.assert_allclose(softmax(logits[1]), softmax([0, 3]), atol=1e-3)


# The second state's only legal action ends with the reward -1, so the first state is worth -0.9.
LEGAL = np.array([[True, True], [True, False]])
CHAIN = np.eye(2), [0, 0], [0.0, -1.0], [0.9, 0.0], np.eye(2)[[1, 1]], np.full((2, 2), 0.5)
MASKING = js.Network(
    lambda key, x: jnp.zeros((2, 2)), lambda w, x: x @ w + jnp.where(x @ LEGAL > 0, 0, -jnp.inf)
)


@pytest.mark.parametrize("backup", ["expected", "max", "double"])
@pytest.mark.parametrize("masked_by", ["rows", "network"])
def test_an_illegal_action_is_not_backed_up(backup, masked_by):
    rows = js.Experience(*CHAIN, next_legal=LEGAL[[1, 1]] if masked_by == "rows" else None)
    value = MASKING if masked_by == "network" else None
    result = whole_batches(js.TD, rows, step_size=0.5, backup=backup, value=value)
    assert result.status == js.Status.OK
    np.testing.assert_allclose(result.weights.ravel()[0], -0.9, atol=1e-5)


def test_a_closed_form_leaves_out_illegal_actions_too():
    result = js.fit(js.LSTD(ridge=1e-7), js.Experience(*CHAIN, next_legal=LEGAL[[1, 1]]))
    np.testing.assert_allclose(result.weights[0], -0.9, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [js.CQL, js.IQL])
def test_a_network_of_minus_infinity_equals_masks_in_the_rows(rule):
    plain = js.Network(MASKING.init, lambda w, x: x @ w)
    masked = js.Experience(*CHAIN, legal=LEGAL, next_legal=LEGAL[[1, 1]])
    actor = {"actor": plain} if rule is js.IQL else {}
    first = whole_batches(rule, masked, value=plain, **actor)
    second = whole_batches(rule, js.Experience(*CHAIN), value=MASKING, **actor)
    policy = js.FittedPolicy(rule(value=MASKING, **actor), second, js.Experience(*CHAIN))
    assert policy.probabilities([0, 1]).tolist() == [1, 0]
    assert first.status == second.status == js.Status.OK
    assert_close(first.weights, second.weights)


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"next_legal": np.where(LEGAL, 0, -np.inf)}, "pass mask == 0"),
        ({"next_legal": LEGAL[0]}, r"next_policy's shape \(2, 2\)"),
        ({"legal": ~LEGAL}, "Row 0 .* its action is not legal"),
        ({"next_legal": ~LEGAL}, "Row 0 .* allows no action"),
        ({"next_legal": LEGAL[[1, 1]], "next_policy": np.eye(2)[[1, 1]]}, "takes none of"),
    ],
)
def test_a_mask_that_cannot_be_right_is_refused(masks, cause):
    with pytest.raises(ValueError, match=cause):
        js.fit(js.CQL(), dataclasses.replace(js.Experience(*CHAIN), **masks), key=KEY)


@pytest.mark.slow
def test_rows_that_a_network_s_mask_rules_out_are_bad_data():
    rows = dataclasses.replace(js.Experience(*CHAIN), action=[0, 1])
    result = js.fit(js.CQL(num_updates=1, value=MASKING), rows, order=[0], backend="scan")
    assert result.status == js.Status.DIVERGED and "mask" in result.message


def test_under_jit_a_contradicted_mask_fails_the_fit():
    rule = js.TD(num_updates=2, backup="max")
    result = jax.jit(lambda mask: js.fit(rule, js.Experience(*CHAIN, next_legal=mask), key=KEY))
    assert result(~LEGAL).status == js.Status.DIVERGED
    assert result(LEGAL).status == js.Status.OK


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: js.CQL(penalty=-1), "penalty must be"),
        (lambda: js.IQL(expectile=1), "expectile must be above 0 and below 1"),
        (lambda: js.IQL(actor=None), "actor must be an MLP"),
        (lambda: js.TD(backup="double", trace=0.5), "backup='expected'"),
        (
            lambda: js.fit(js.IQL(state_value=js.MLP(num_actions=3)), ROWS, key=KEY),
            r"state_value must give an array of shape \(1,\)",
        ),
    ],
)
def test_bad_settings_name_their_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
