"""Since Python 3.14 an annotation may name what is undefined at run time, without quotes."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jaxtyping import Float

import jaxstab as js

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are eager.")


def test_a_field_may_name_an_undefined_type_or_its_own_class():
    class Distilled(js.TD):
        prior: Undefined | None = None
        teacher: Distilled | None = None
        scale: Float[Undefined, ""] = 1.0
        batch_size: Undefined = 2
        step_size = 0.25

    class Derived(Distilled):
        scale = 2.0

    names = [field.name for field in dataclasses.fields(Derived)]
    assert names[-3:] == ["prior", "teacher", "scale"]
    assert (Derived().step_size, Derived().scale, Derived().batch_size) == (0.25, 2.0, 2)
    assert len(jax.tree.leaves(Derived())) == len(jax.tree.leaves(js.TD())) + 1


def test_a_step_with_undefined_annotations_gets_its_key():
    class Noisy(js.Iterative):
        num_updates = 1

        def step(self, w: Undefined, row, count, key: Undefined = None) -> Undefined:
            return w + (key is not None)

    rows = js.Transitions([[1.0]], [1.0], [0.5], [[1.0]])
    assert js.fit(Noisy(), rows, key=jax.random.key(0), backend="scan").weights.tolist() == [1.0]


def test_a_network_with_undefined_annotations_gets_its_dropout_key():
    def init(key: Undefined, x: Undefined) -> Undefined:
        return jnp.zeros(1)

    def apply(w: Undefined, x: Undefined, key: Undefined = None) -> Undefined:
        return w * x * (1 if key is None else 2 * jax.random.bernoulli(key, 1.0))

    rows = js.Experience([[1.0]], [0], [1.0], [0.0], [[1.0]], next_policy=[[1.0]])
    rule = js.TD(0.5, num_updates=1, value=js.Network(init, apply))
    assert js.fit(rule, rows, key=jax.random.key(0), backend="scan").weights.tolist() == [1.0]


def test_a_sweep_takes_any_function_with_undefined_annotations(tmp_path):
    def schedule(count: Undefined) -> Undefined:
        return 0.1 / (1 + count)

    def optimizer(step_size: Undefined) -> Undefined:
        return optax.sgd(step_size)

    def features(state: Undefined) -> Undefined:
        return state[:2]

    def behavior(state: Undefined) -> Undefined:
        return jnp.full(2, 0.5)

    def total(snapshot: Undefined) -> Undefined:
        return snapshot.weights.sum()

    study = js.Stability(num_samples=4, num_held_out=4, metrics=[total])
    rule = js.TD(schedule, num_updates=2, optimizer=optimizer)
    problem = js.CartPole(features=features, behavior_policy=behavior, time_limit=3)
    runs = js.sweep(study, rule, problem, seeds=1, backend="scan", out=tmp_path / "runs")
    assert (runs.status == js.Status.OK).all()


def test_subclasses_of_built_in_classes_may_have_undefined_annotations():
    class Doubled(js.MLP):
        def apply(self, weights: Undefined, observation: Undefined) -> Undefined:
            return 2 * super().apply(weights, observation)

    class Pole(js.CartPole):
        def step(self, key: Undefined, states: Undefined, actions: Undefined) -> Undefined:
            return super().step(key, states, actions)

    log = js.collect("CartPole-v1", num_steps=100)
    problem = js.FixedData.from_log(log, discount=0.9, policy="uniform", simulator=Pole())
    rule, key = js.TD(num_updates=1, value=Doubled((2,))), jax.random.key(0)
    assert js.fit(rule, problem.sample(key, 4), key=key, backend="scan").status == js.Status.OK
