"""What a rule declares, and that nothing else is guessed: its networks, its aim and its types."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref

import jaxstab as js

SEEN, DATA, KEY = ref.random_experience(0), ref.random_transitions(0), jax.random.key(0)
TABLE = js.Network(lambda key, x: jnp.zeros((2, x.size)), lambda w, x: w @ x)


class ActorCritic(js.Iterative):
    """Q-learning, beside an actor that counts its updates."""

    actor: js.MLP = js.MLP((3,), num_actions=1)
    value: js.Network = TABLE
    networks = "value", "actor"
    backup = "max"
    num_updates = 40

    def step(self, weights, row, count):
        q = weights["value"]
        goal = row.reward + row.discount * jnp.max(q @ row.next_observation)
        q = q.at[row.action].add(0.1 * (goal - q[row.action] @ row.observation) * row.observation)
        return {"value": q, "actor": jax.tree.map(lambda x: x + 1, weights["actor"])}


@pytest.mark.slow
def test_several_networks_are_trained_and_value_is_scored_against_what_the_rule_aims_at(x64):
    rules = {"own": ActorCritic(), "td": js.TD(0.1, num_updates=40, backup="max")}
    study, problem = (
        js.Stability(12, 8, 40, keep_weights=True),
        js.Garnet(5, 2, features=js.OneHot()),
    )
    runs = js.sweep(study, rules, problem, seeds=2)
    for name in "true_error", "prediction_gap", "bellman_gap", "parameter_gap":
        np.testing.assert_allclose(*runs[name], rtol=1e-9, atol=1e-12)
    fitted = runs["weights"].values[1, :, -1, :10].reshape(2, 2, 5).mT
    optimal = problem.q_values(problem.optimal_policy())
    errors = np.linalg.norm(fitted - optimal, axis=(1, 2))
    np.testing.assert_allclose(runs["true_error"][0, :, -1], errors)
    assert runs.attrs["scored_against"] == "the optimal values"
    assert runs.attrs["backend"] == "serial"


def test_each_network_has_weights_of_its_own():
    class Two(ActorCritic):
        value = js.MLP((3,), num_actions=2)
        actor = js.MLP((3,))

        def step(self, weights, row, count):
            return weights

    weights = js.fit(Two(), SEEN, key=KEY).weights
    alone = js.fit(js.TD(0.0, num_updates=1, value=Two.value), SEEN, key=KEY).weights
    assert list(weights) == ["actor", "value"] and (weights["value"][0][0] == alone[0][0]).all()
    assert (weights["actor"][0][0] != alone[0][0]).all()
    swapped = {"value": weights["actor"], "actor": weights["value"]}
    assert (
        js.fit(Two(), SEEN, key=KEY, initial_weights=swapped).weights["actor"][0][0] == alone[0][0]
    ).all()
    with pytest.raises(ValueError, match=r"a dict with the keys \['value', 'actor'\]"):
        js.fit(Two(), SEEN, key=KEY, initial_weights=alone)


def rule(**members):
    fields = {name: js.MLP for name, x in members.items() if isinstance(x, js.MLP)}
    members |= {"__annotations__": fields, "num_updates": 1, "step": lambda self, w, row, count: w}
    return type("Mine", (js.Iterative,), members)()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "has the networks actor and critic, and does not say which one is scored"),
        ({"networks": ("actor", "critic")}, "networks must include 'value'"),
        ({"networks": ("value", "actor")}, "names 'value', which must be a field that holds"),
    ],
)
def test_networks_that_are_not_declared_are_an_error(members, message):
    with pytest.raises(ValueError, match=message):
        js.fit(rule(actor=js.MLP(), critic=js.MLP(), **members), SEEN, key=KEY)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"actor": js.MLP(), "value": js.MLP()}, "no weights for its network actor"),
        ({"actor": TABLE, "critic": TABLE}, "no weights for its network actor or critic"),
    ],
)
def test_what_is_left_out_is_not_left_out_in_silence(members, message):
    with pytest.warns(RuntimeWarning, match=message):
        jax.eval_shape(lambda: js.fit(rule(**members), SEEN, key=KEY))


def test_an_unknown_backup_is_refused():
    with pytest.raises(ValueError, match=r"backup must be 'expected'.* got 'maximum'"):
        js.fit(rule(backup="maximum"), SEEN, key=KEY)


def test_networks_may_be_a_field_or_a_setting_of_the_rule_s_own():
    class Listed(ActorCritic):
        networks: tuple = ("value", "actor")

    assert set(jax.eval_shape(lambda: js.fit(Listed(), SEEN, key=KEY)).weights) == {
        "value",
        "actor",
    }
    assert jax.eval_shape(lambda: js.fit(rule(networks="shared"), DATA, key=KEY)).weights.size == 5


@pytest.mark.slow
def test_the_exact_metrics_with_a_maximum(x64):
    chain = js.ChainWalk(4, features=js.Polynomial(1), action_values=True)
    study = js.Stability(12, 8, 40, metrics=["msve", "msbe", "mspbe"], keep_weights=True)
    run = js.sweep(study, js.TD(0.1, num_updates=40, backup="max"), chain, seeds=1).squeeze()
    (p, r), phi = ref.chain_walk(4, [2, 3]), np.column_stack([np.ones(4), np.linspace(-1, 1, 4)])
    q, optimal = phi @ run["weights"].values.reshape(2, 2).T, np.zeros((4, 2))
    for _ in range(400):
        optimal = r[:, None] + 0.9 * p @ optimal.max(1)
    residual = r[:, None] + 0.9 * p @ q.max(1) - q
    errors = q - optimal, residual, phi @ np.linalg.lstsq(phi, residual)[0]
    for name, error in zip(("msve", "msbe", "mspbe"), errors, strict=True):
        assert run[name].item() == pytest.approx(np.mean(error**2))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [(js.BoyanChain(degree=1), "observed with noise"), (js.ChainWalk(4), "action_values=True")],
)
def test_an_exact_metric_that_has_no_form_with_a_maximum_says_why(problem, reason):
    with pytest.raises(ValueError, match=reason):
        js.sweep(js.Stability(metrics=["msbe"]), js.TD(backup="max"), problem)


class Delayed(js.Iterative):
    """Its TD errors pass through `depth` entries, which start as the integer 0."""

    depth: int = js.static(default=2)
    num_updates = 30

    def init(self, weights):
        return weights, *[0] * self.depth

    def step(self, state, row, count):
        w, *errors = state
        direction = row.features / jnp.sum(row.features**2)
        return w - 0.1 * errors[-1] * direction, row.features @ w - row.reward, *errors[:-1]

    def weights(self, state):
        return state[0]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_state_that_starts_as_integers_is_not_cut(depth):
    order, w, errors = np.arange(30) % 12, np.zeros(5), [0] * depth
    for phi, reward in zip(DATA.features[order], DATA.reward[order], strict=True):
        w, errors = w - 0.1 * errors[-1] * phi / (phi @ phi), [phi @ w - reward, *errors[:-1]]
    np.testing.assert_allclose(js.fit(Delayed(depth), DATA, order=order).weights, w, atol=1e-6)
    np.testing.assert_allclose(js.certify(Delayed(depth), DATA, order=order).weights, w)


def test_a_narrow_integer_in_a_state_is_widened():
    class Counting(js.Iterative):
        num_updates = 300

        def init(self, weights):
            return weights, jnp.uint8(0)

        def step(self, state, row, count):
            return jnp.full_like(state[0], state[1]), count + 1

        def weights(self, state):
            return state[0]

    assert js.fit(Counting(), DATA, order="sequential").weights[0] == 299


def test_a_subclass_s_value_for_a_field_is_its_default():
    class Slow(js.TD):
        step_size = 0.001

    class Brief:
        num_updates = 7

    class Ridged(js.TD):
        ridge = 0.5

    class Both(Brief, Slow, Ridged):
        pass

    class Wide(js.MLP):
        hidden = [64, 64]  # noqa: RUF012

    class Small(js.Stability):
        num_samples: int = 5

    assert (
        vars(Both()) == vars(js.TD(0.001, num_updates=7, ridge=0.5)) and Slow(0.2).step_size == 0.2
    )
    assert Wide().hidden == (64, 64) and jax.tree.leaves([Wide(), Small()]) == []
    assert js.TD().step_size == 0.05 and dataclasses.replace(Small()).num_samples == 5
    with pytest.raises(TypeError, match="step_size is a field of Odd, so a method"):

        class Odd(js.TD):
            def step_size(self, count):
                return 0.1
