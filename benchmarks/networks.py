"""Twin runs of networks, by jaxstab and by plain JAX.

Both train with Adam on minibatches of 32 from a CartPole log, and score both twins on the held-out
rows at every record.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstab as js
from jaxstab import sweep

SIZE, HELD_OUT, UPDATES, BATCH, PERIOD, EVERY, STEP = 1000, 500, 5000, 32, 100, 100, 1e-3


def normalized(x):
    return jax.nn.relu(jax.nn.standardize(x))


NETWORKS = {
    "32-32": js.MLP((32, 32), jax.nn.relu, 2),
    "32-32 with LayerNorm": js.MLP((32, 32), normalized, 2),
    "64-64": js.MLP((64, 64), jax.nn.relu, 2),
    "256-256": js.MLP((256, 256), jax.nn.relu, 2),
}


@functools.cache
def problem():
    return js.FixedData.from_log(js.collect("CartPole-v1"), discount=0.99, policy="uniform")


def twins(seeds, name="32-32", **options):
    rule = js.TD(STEP, PERIOD, batch_size=BATCH, optimizer=optax.adam, value=NETWORKS[name])
    runs = sweep(js.Stability(SIZE), rule, problem(), seeds=seeds, progress=False, **options)
    return runs["prediction_gap"].values


def draws(seed, network):
    """One seed's rows, with the twin's last; its held-out rows; both orders; and its weights."""
    keys = jax.random.split(jax.random.key(seed), 5)
    order = jax.random.randint(keys[2], (UPDATES, BATCH), 0, SIZE)
    other = jnp.where(order == jax.random.randint(keys[3], (), 0, SIZE), SIZE, order)
    rows, held_out = (
        problem().sample(keys[0], SIZE + 1),
        problem().sample_held_out(keys[1], HELD_OUT),
    )
    return rows, held_out, jnp.stack([order, other]), network.init(keys[4], rows.observation[0])


def errors(network, weights, target, rows):
    def values(weights, x):
        for matrix, bias in weights[:-1]:
            x = network.activation(x @ matrix + bias)
        return x @ weights[-1][0] + weights[-1][1]

    taken = jnp.take_along_axis(values(weights, rows.observation), rows.action[:, None], 1)[:, 0]
    following = jnp.sum(rows.next_policy * values(target, rows.next_observation), 1)
    return taken - rows.reward - rows.discount * following, taken


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def plain(seed, network):
    rows, held_out, orders, start = draws(seed, network)
    adam = optax.adam(STEP)

    def update(state, draw):
        (weights, target, memory), (index, count) = state, draw
        batch = jax.tree.map(lambda x: x[index], rows)
        gradient = jax.grad(lambda w: jnp.mean(errors(network, w, target, batch)[0] ** 2) / 2)(
            weights
        )
        change, memory = adam.update(gradient, memory)
        weights = optax.apply_updates(weights, change)
        return (weights, optax.periodic_update(weights, target, count + 1, PERIOD), memory), None

    def stretch(state, some):
        state = jax.lax.scan(update, state, some)[0]
        training = jnp.mean(errors(network, state[0], state[0], rows)[0] ** 2)
        return state, (*errors(network, state[0], state[0], held_out), training)

    def train(order):
        pieces = order.reshape(-1, EVERY, BATCH), jnp.arange(UPDATES).reshape(-1, EVERY)
        return jax.lax.scan(stretch, (start, start, adam.init(start)), pieces)[1]

    error, taken, training = jax.vmap(train)(orders)
    bellman = jnp.abs(error[0] ** 2 - error[1] ** 2).mean(1)
    return jnp.abs(taken[0] - taken[1]).mean(1), bellman, (error[0] ** 2).mean(1) - training[0]


def with_plain_jax(seeds, name="32-32"):
    problem()
    return np.asarray(plain(jnp.arange(seeds), NETWORKS[name])[0][:, -1])


def multiply_adds(network):
    """In one seed's products: each update's four passes, and the scores at each record."""
    layers = [a * b for a, b in itertools.pairwise([4, *network.hidden, 2])]
    updates = 2 * UPDATES * BATCH * (4 * sum(layers) - layers[0])
    return updates + UPDATES // EVERY * 2 * (2 * HELD_OUT + SIZE) * sum(layers)
