"""The rules for continuous actions, by jaxstab and by plain JAX.

Every version trains twins with Adam on a Pendulum log, and at two records scores both on the
held-out rows, by their policies and by any values.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstab as js
from benchmarks.control import network

SIZE, HELD_OUT, STEP, RATE = 4000, 500, 3e-4, 0.005
CRITICS = "value", "second_value"
RULES = {"TD3+BC": js.TD3BC, "IQL": js.IQL, "BC": js.BC}


class Shape(NamedTuple):
    width: int
    batch_size: int
    update_count: int


SHAPES = {
    "32-32": Shape(32, 32, 5000),
    "64-64": Shape(64, 32, 2000),
    "256-256": Shape(256, 256, 400),
}


@functools.cache
def load_problem():
    log = js.collect("Pendulum-v1")
    return js.FixedData.from_log(log, discount=0.99, action_bounds=(-2, 2))


def create_rule(name, shape):
    fields = {"TD3+BC": ["value", "actor"], "IQL": js.IQL.networks, "BC": ["actor"]}[name]
    networks = dict.fromkeys(fields, js.MLP((shape.width,) * 2))
    return RULES[name](num_updates=shape.update_count, batch_size=shape.batch_size, **networks)


def run_jaxstab(seeds, name, shape):
    study = js.Stability(SIZE, record_every=shape.update_count // 2, metrics=["policy_gap"])
    runs = js.sweep(study, create_rule(name, shape), load_problem(), seeds=seeds, progress=False)
    return runs["policy_gap"].values[:, -1]


def act(weights, observations):
    return jnp.tanh(network(weights["actor"], observations))


def evaluate(weights, observations, actions):
    inputs = jnp.concatenate([observations, actions], 1)
    return [network(weights[name], inputs)[:, 0] for name in CRITICS]


def descend(loss, weights, adam_state):
    change, adam_state = optax.adam(STEP).update(jax.grad(loss)(weights), adam_state)
    return optax.apply_updates(weights, change), adam_state


def split_weights(weights):
    return {name: weights[name] for name in CRITICS}, {"actor": weights["actor"]}


def update_td3bc(state, rows, action, count, key):
    weights, target, (critic_state, actor_state) = state
    critics, actor = split_weights(weights)
    noise = jnp.clip(
        0.2 * jax.random.normal(jax.random.fold_in(key, count), action.shape), -0.5, 0.5
    )
    later = jnp.clip(act(target, rows.next_observation) + noise, -1, 1)
    goal = rows.reward + rows.discount * jnp.minimum(
        *evaluate(target, rows.next_observation, later)
    )
    critics, critic_state = descend(
        lambda w: sum(jnp.mean((x - goal) ** 2) for x in evaluate(w, rows.observation, action)),
        critics,
        critic_state,
    )

    def measure_actor_loss(actor):
        chosen = act(actor, rows.observation)
        values = evaluate(critics, rows.observation, chosen)[0]
        scale = 2.5 / jax.lax.stop_gradient(jnp.abs(values).mean())
        return jnp.mean((chosen - action) ** 2) - scale * values.mean()

    def move_actor():
        moved, adam_state = descend(measure_actor_loss, actor, actor_state)
        return moved, adam_state, optax.incremental_update(critics | moved, target, RATE)

    actor, actor_state, target = jax.lax.cond(
        count % 2, move_actor, lambda: (actor, actor_state, target)
    )
    return critics | actor, target, (critic_state, actor_state)


def update_iql(state, rows, action, count, key):
    weights, target, adam_state = state
    lower = jnp.minimum(*evaluate(target, rows.observation, action))
    goal = (
        rows.reward + rows.discount * network(weights["state_value"], rows.next_observation)[:, 0]
    )

    def measure_loss(w):
        u = lower - network(w["state_value"], rows.observation)[:, 0]
        log_std = jnp.clip(w["log_std"], -5, 2)
        surprise = ((act(w, rows.observation) - action) / jnp.exp(log_std)) ** 2 / 2 + log_std
        emphasis = jax.lax.stop_gradient(jnp.minimum(jnp.exp(3 * u), 100))
        squares = sum((x - goal) ** 2 / 2 for x in evaluate(w, rows.observation, action))
        return jnp.mean(jnp.abs(0.7 - (u < 0)) * u**2 + squares + emphasis * surprise.sum(1))

    weights, adam_state = descend(measure_loss, weights, adam_state)
    return weights, optax.incremental_update(split_weights(weights)[0], target, RATE), adam_state


def update_bc(state, rows, action, count, key):
    def measure_loss(w):
        return jnp.mean((act(w, rows.observation) - action) ** 2)

    weights, adam_state = descend(measure_loss, state[0], state[2])
    return weights, None, adam_state


def initialize_state(name, width, key):
    sizes = {"actor": 3} | dict.fromkeys(CRITICS * (name != "BC"), 4)
    sizes |= {"state_value": 3} if name == "IQL" else {}
    layers, adam = js.MLP((width, width), num_actions=1), optax.adam(STEP)
    weights = {
        part: layers.init(jax.random.fold_in(key, index), jnp.zeros(size))
        for index, (part, size) in enumerate(sizes.items())
    }
    if name == "TD3+BC":
        return weights, weights, tuple(map(adam.init, split_weights(weights)))
    weights |= {"log_std": jnp.zeros(1)} if name == "IQL" else {}
    return weights, split_weights(weights)[0] if name == "IQL" else None, adam.init(weights)


def score_rows(weights, rows):
    """Half of the policy's action, and for any critic its value and its squared TD error."""
    if "value" not in weights:
        return (act(weights, rows.observation) / 2,)
    later = evaluate(weights, rows.next_observation, act(weights, rows.next_observation))
    value = evaluate(weights, rows.observation, rows.action / 2)[0]
    error = value - rows.reward - rows.discount * jnp.minimum(*later)
    return act(weights, rows.observation) / 2, value, error**2


@functools.partial(jax.jit, static_argnums=(1, 2))
@functools.partial(jax.vmap, in_axes=(0, None, None))
def fit_plain(seed, name, shape):
    keys, problem = jax.random.split(jax.random.key(seed), 6), load_problem()
    rows, held_out = problem.sample(keys[0], SIZE + 1), problem.sample_held_out(keys[1], HELD_OUT)
    order = jax.random.randint(keys[2], (2, shape.update_count // 2, shape.batch_size), 0, SIZE)
    other = jnp.where(order == jax.random.randint(keys[3], (), 0, SIZE), SIZE, order)
    update = {"TD3+BC": update_td3bc, "IQL": update_iql, "BC": update_bc}[name]

    def step(state, draw):
        batch = jax.tree.map(lambda x: x[draw[0]], rows)
        return update(state, batch, batch.action / 2, draw[1], keys[4]), None

    def record(state, draws):
        state = jax.lax.scan(step, state, draws)[0]
        return state, (score_rows(state[0], held_out), state[0])

    def train(order):
        counts = jnp.arange(shape.update_count).reshape(2, -1)
        return jax.lax.scan(record, initialize_state(name, shape.width, keys[5]), (order, counts))[
            1
        ]

    scores, weights = jax.vmap(train)(jnp.stack([order, other]))
    gaps = [jnp.abs(x[0] - x[1]).reshape(2, -1).mean(1) for x in scores]
    if name != "BC":
        first = jax.tree.map(lambda x: x[0], weights)
        gaps.append(jax.vmap(lambda w: score_rows(w, rows)[2].mean())(first))
    return gaps


def run_plain(seeds, name, shape):
    load_problem()
    return np.asarray(fit_plain(jnp.arange(seeds), name, shape)[0][:, -1])


def count_multiply_adds(name, shape):
    """In one seed's updates. A network's pass costs 1 forward, 1 back, and 1 for its gradient."""
    passes = {"TD3+BC": 3 + 6 + (3 + 2) / 2, "IQL": 3 + 12, "BC": 3}[name]
    size = sum(a * b for a, b in itertools.pairwise([3, shape.width, shape.width, 1]))
    return 2 * shape.update_count * shape.batch_size * passes * size
