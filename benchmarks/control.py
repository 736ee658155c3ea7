"""The control rules, by jaxstab and by plain JAX.

Every version trains twins of 32-32 networks with Adam on minibatches of 32 from a CartPole log,
and at ten records scores both on the held-out rows, by their values and by their policies.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstab as js
from benchmarks import networks
from benchmarks.networks import BATCH, PERIOD, SIZE, STEP, UPDATES, draws

EVERY = UPDATES // 10
SETTINGS = {"batch_size": BATCH, "optimizer": optax.adam, "value": js.MLP()}
RULES = {
    "DQN": js.TD(STEP, PERIOD, backup="max", **SETTINGS),
    "Double DQN": js.TD(STEP, PERIOD, backup="double", **SETTINGS),
    "CQL": js.CQL(STEP, PERIOD, **SETTINGS),
    "IQL": js.IQL(STEP, PERIOD, **SETTINGS),
}


@functools.cache
def problem():
    log = js.collect("CartPole-v1")
    return js.FixedData.from_log(log, discount=0.99, policy="uniform", simulator=js.CartPole())


def with_jaxstab(seeds, name, metrics):
    study = js.Stability(SIZE, record_every=EVERY, metrics=metrics)
    runs = js.sweep(study, RULES[name], problem(), seeds=seeds, progress=False)
    return runs["policy_gap"].values[:, -1]


def network(weights, x):
    for matrix, bias in weights[:-1]:
        x = jax.nn.relu(x @ matrix + bias)
    return x @ weights[-1][0] + weights[-1][1]


def at(values, actions):
    return jnp.take_along_axis(values, actions[:, None], 1)[:, 0]


def loss(name, weights, target, rows):
    values = network(weights["value"], rows.observation)
    taken = at(values, rows.action)
    if name == "IQL":
        state_value = lambda x: network(weights["state_value"], x)[:, 0]  # noqa: E731
        u = at(network(target, rows.observation), rows.action) - state_value(rows.observation)
        goal = rows.reward + rows.discount * state_value(rows.next_observation)
        chance = at(jax.nn.log_softmax(network(weights["actor"], rows.observation)), rows.action)
        goal, emphasis = jax.lax.stop_gradient((goal, jnp.minimum(jnp.exp(3 * u), 100)))
        return jnp.mean(jnp.abs(0.7 - (u < 0)) * u**2 + (taken - goal) ** 2 / 2 - emphasis * chance)
    following = network(target, rows.next_observation)
    judge = following if name == "DQN" else network(weights["value"], rows.next_observation)
    squares = (taken - rows.reward - rows.discount * at(following, judge.argmax(1))) ** 2 / 2
    return jnp.mean(squares + (jax.nn.logsumexp(values, 1) - taken if name == "CQL" else 0))


def scores(weights, rows):
    """The value of each row's action, its squared TD error, and the chance of the action 0."""
    values = network(weights["value"], rows.observation)
    following = network(weights["value"], rows.next_observation).max(1)
    taken, chance = at(values, rows.action), 1.0 - values.argmax(1)
    if "actor" in weights:
        chance = jax.nn.softmax(network(weights["actor"], rows.observation))[:, 0]
    return taken, (taken - rows.reward - rows.discount * following) ** 2, chance


@functools.partial(jax.jit, static_argnums=1)
@functools.partial(jax.vmap, in_axes=(0, None))
def plain(seed, name):
    rows, held_out, orders, first = draws(seed, js.MLP(num_actions=2))
    start, adam = {"value": first}, optax.adam(STEP)
    for k, (part, outputs) in enumerate([("state_value", 1), ("actor", 2)] * (name == "IQL")):
        key = jax.random.fold_in(jax.random.key(seed), 100 + k)
        start[part] = js.MLP(num_actions=outputs).init(key, rows.observation[0])

    def update(state, draw):
        (weights, target, memory), (index, count) = state, draw
        batch = jax.tree.map(lambda x: x[index], rows)
        change, memory = adam.update(jax.grad(loss, 1)(name, weights, target, batch), memory)
        weights = optax.apply_updates(weights, change)
        target = optax.periodic_update(weights["value"], target, count + 1, PERIOD)
        return (weights, target, memory), None

    def stretch(state, some):
        state = jax.lax.scan(update, state, some)[0]
        return state, (scores(state[0], held_out), scores(state[0], rows)[1].mean())

    def train(order):
        pieces = order.reshape(-1, EVERY, BATCH), jnp.arange(UPDATES).reshape(-1, EVERY)
        return jax.lax.scan(stretch, (start, first, adam.init(start)), pieces)[1]

    held, training = jax.vmap(train)(orders)
    return *(jnp.abs(x[0] - x[1]).mean(1) for x in held), held[1][0].mean(1) - training[0]


def with_plain_jax(seeds, name):
    networks.problem()
    return np.asarray(plain(jnp.arange(seeds), name)[2][:, -1])
