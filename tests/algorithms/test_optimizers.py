"""optax's optimizers, against plain optax loops."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from reference import random_transitions

import jaxstab as js

DATA = jax.tree.map(jnp.asarray, random_transitions(0))
ORDER = np.random.default_rng(1).integers(len(DATA.reward), size=9)
START = jnp.linspace(0.5, 1, DATA.features.shape[1])


def loop(optimizer, extras=lambda loss, w: {}, order=ORDER):
    """The weights and the optimizer's state, with a target that is copied after each third step."""

    @jax.jit
    def step(w, target, state, row):
        goal = row.reward + row.discount * row.next_features @ target

        def loss(w):
            return (row.features @ w - goal) ** 2 / 2

        change, state = optimizer.update(jax.grad(loss)(w), state, w, **extras(loss, w))
        return optax.apply_updates(w, change), state

    w, target, state = START, START, optimizer.init(START)
    for t, i in enumerate(order, 1):
        w, state = step(w, target, state, jax.tree.map(lambda x, i=i: x[i], DATA))
        target = w if t % 3 == 0 else target
    return w, state


def fitted(kind, optimizer):
    rule = kind(target_period=3, num_updates=9, optimizer=optimizer)
    return js.fit(rule, DATA, order=ORDER, initial_weights=START, backend="scan").weights


def sam(**options):
    return contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.2)), **options)


def opaque_sam():
    optimizer = optax.chain(optax.clip(1.0), sam(opaque_mode=True))
    slope = lambda loss, _: {"grad_fn": lambda w, _: jax.grad(loss)(w)}  # noqa: E731
    return optimizer, loop(optimizer, slope)[0]


def transparent_sam():
    """The ninth update only climbs, so the answer is that of the eighth."""
    return sam(), loop(sam(), order=ORDER[:8])[0]


def schedule_free():
    optimizer = optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(0.1))
    w, state = loop(optimizer)
    return optimizer, contrib.schedule_free_eval_params(state[1], w)


@pytest.mark.slow
@pytest.mark.parametrize("make", [opaque_sam, transparent_sam, schedule_free])
def test_a_fit_returns_the_weights_to_evaluate(make):
    optimizer, expected = make()
    for kind in (js.TD, js.FittedSARSA):
        np.testing.assert_allclose(fitted(kind, optimizer), expected, atol=1e-5)


def test_an_optimizer_that_needs_other_gradients_is_refused():
    with pytest.raises(ValueError, match="dpsgd needs a gradient for each row"):
        fitted(js.TD, contrib.dpsgd(0.1, 1.0, 0.1, 0))
    rule = js.TD(num_updates=2, trace=0.5, optimizer=sam(opaque_mode=True))
    rows = js.Transitions([[1.0]], [1.0], [0.5], [[1.0]], first=[True])
    with pytest.raises(ValueError, match="use opaque_mode=False"):
        js.fit(rule, rows, order="sequential")


def every_optimizer():
    """Each function of optax whose first parameter is a step size, and the wrappers."""
    for module in (optax, contrib):
        for name, make in inspect.getmembers(module, inspect.isfunction):
            first = next(iter(inspect.signature(make).parameters), "")
            if "learning_rate" in first and not name.startswith(("_", "scale_by", "dpsgd")):
                options = {"key": 0} if name == "noisy_sgd" else {}
                yield pytest.param(functools.partial(make, **options), id=name)
    yield pytest.param(lambda x: contrib.mechanize(optax.sgd(x)), id="mechanize")
    yield pytest.param(lambda x: optax.apply_if_finite(optax.sgd(x), 2), id="apply_if_finite")
    yield pytest.param(lambda x: contrib.split_real_and_imaginary(optax.sgd(x)), id="split")


@pytest.mark.study
@pytest.mark.parametrize("make", list(every_optimizer()))
def test_every_optimizer_equals_its_plain_loop(make):
    def extras(loss, w):
        if "sophia" in str(make):
            return {"obj_fn": loss}
        return {"value": loss(w), "grad": jax.grad(loss)(w), "value_fn": loss}

    expected, state = loop(optax.with_extra_args_support(make(0.05)), extras)
    if "schedule_free" in str(make):
        expected = contrib.schedule_free_eval_params(state, expected)
    np.testing.assert_allclose(fitted(js.TD, make), expected, atol=1e-4)
