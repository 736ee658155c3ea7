"""Rules beside d3rlpy's, update by update and by speed: python -m benchmarks.against_d3rlpy

It needs `pip install d3rlpy`. Both start from d3rlpy's weights, and take the same minibatches of a
CartPole or Pendulum log with Adam. For discrete actions d3rlpy's TD loss is Huber's, which is half
the square while errors are below 1, so rewards are scaled down and the largest error is checked.
"""

import contextlib
import dataclasses
import io
import sys
import time
from unittest import mock

import d3rlpy
import jax
import numpy as np
import optax
import torch

import jaxstab as js
from benchmarks import continuous, harness
from jaxstab.numerics import keys

UPDATES, BATCH, PERIOD, STEP, DISCOUNT, PENALTY, HIDDEN = 300, 32, 20, 1e-3, 0.9, 0.5, (32, 32)
TOLERANCE, KEY = 1e-4, jax.random.key(0)


def cart_pole() -> js.Experience:
    log = js.collect("CartPole-v1", num_steps=1000)
    now, following = (log.filter(regex=f"^{x}state_").to_numpy("f") for x in ("", "next_"))
    reward, discount = 0.02 * log["reward"], DISCOUNT * ~log["terminated"]
    columns = log["action"].to_numpy(), reward.to_numpy("f"), discount.to_numpy("f")
    return js.Experience(now, *columns, following, np.full((len(log), 2), 0.5, "f"))


def pendulum() -> js.Experience:
    rows = js.Pendulum(DISCOUNT).sample_trajectory(jax.random.key(0), 1000)
    fields = rows.observation, rows.action / 2, rows.reward, rows.discount, rows.next_observation
    return js.Experience(*map(np.array, fields), action_bounds=(-1, 1))


def copy_layers(module) -> list[tuple[np.ndarray, np.ndarray]]:
    linear = (x for x in module.modules() if isinstance(x, torch.nn.Linear))
    return [(x.weight.detach().numpy().T.copy(), x.bias.detach().numpy().copy()) for x in linear]


def copy_weights(learner):
    critics = [*map(copy_layers, learner.impl.q_function)]
    if len(critics) == 1:
        return critics[0]
    return dict(
        zip(continuous.CRITICS, critics, strict=True), actor=copy_layers(learner.impl.policy)
    )


def their_path(config, rows: js.Experience, order: np.ndarray) -> list:
    """The first weights, and those after each update. TD3+BC gets the noise that ours draws."""
    d3rlpy.seed(0)
    learner = config.create(device="cpu:0")
    learner.create_impl(rows.observation.shape[1:], 1 if rows.action_bounds else 2)
    # d3rlpy moves the target after the updates whose count is a multiple of the period.
    learner.set_grad_step(1)
    path = [copy_weights(learner)]
    for count, index in enumerate(order):
        batch = d3rlpy.dataset.TransitionMiniBatch.from_transitions(
            [transition(rows, i) for i in index]
        )
        noise = jax.random.normal(jax.random.fold_in(keys.stream(KEY, "steps"), count), (BATCH, 1))
        with mock.patch("torch.randn", return_value=torch.tensor(np.array(noise))):
            learner.update(batch)
        path.append(copy_weights(learner))
    return path


def transition(rows: js.Experience, i: int):
    action, reward = np.array(rows.action[i], "f", ndmin=1), rows.reward[i : i + 1]
    return d3rlpy.dataset.Transition(
        observation=rows.observation[i],
        action=action,
        reward=reward,
        next_observation=rows.next_observation[i],
        next_action=action,
        terminal=float(rows.discount[i] == 0),
        interval=1,
        rewards_to_go=reward[None],
    )


def largest_error(path: list, rows: js.Experience, order: np.ndarray) -> float:
    """Of the TD errors that the updates saw, for any action at the next state."""
    values, largest = jax.jit(jax.vmap(js.MLP(HIDDEN).apply, (None, 0))), 0.0
    for count, i in enumerate(order):
        taken = np.asarray(values(path[count], rows.observation[i]))[range(BATCH), rows.action[i]]
        following = values(path[count // PERIOD * PERIOD], rows.next_observation[i])
        errors = (taken - rows.reward[i])[:, None] - rows.discount[i, None] * following
        largest = max(largest, float(np.abs(errors).max()))
    return largest


def compared(name: str, config, rule, rows: js.Experience, order: np.ndarray) -> tuple:
    theirs = their_path(config, rows, order)
    # TD3+BC amplifies a rounding error that switches a ReLU, so ours adds none of its own.
    with jax.enable_x64(is_wide := isinstance(rule, js.TD3BC)):
        data = jax.tree.map(np.float64, rows) if is_wide else rows
        ours = js.fit(rule, data, key=KEY, order=order, initial_weights=theirs[0], record_every=1)
    flat = np.array([np.concatenate([x.ravel() for x in jax.tree.leaves(w)]) for w in theirs])
    moved, apart = np.abs(flat[-1] - flat[0]).max(), np.abs(np.array(ours.path) - flat[1:]).max()
    error = "-" if rows.action_bounds else largest_error(theirs, rows, order)
    return name, ours.backend, error, float(moved), float(apart)


def measure_speed(name: str, width: str) -> tuple:
    """Updates per second: of one fit of d3rlpy's, of one of ours, and of ours in a sweep."""
    shape, log = continuous.SHAPES[width], js.collect("Pendulum-v1")
    columns = (log.filter(regex=x).to_numpy("f") for x in ("^state_", "action", "reward"))
    flags = log["terminated"].to_numpy("f"), log["truncated"].to_numpy("f")
    encoder = d3rlpy.models.VectorEncoderFactory([shape.width] * 2)
    both = dict.fromkeys(["actor_encoder_factory", "critic_encoder_factory"], encoder)
    kind, encoders = {
        "TD3+BC": (d3rlpy.algos.TD3PlusBCConfig, both),
        "IQL": (d3rlpy.algos.IQLConfig, both | {"value_encoder_factory": encoder}),
        "BC": (d3rlpy.algos.BCConfig, {"encoder_factory": encoder}),
    }[name]
    learner, rule = (
        kind(shape.batch_size, **encoders).create("cpu:0"),
        continuous.create_rule(name, shape),
    )
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    rows = continuous.load_problem().sample(KEY, continuous.SIZE)
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = d3rlpy.dataset.MDPDataset(*columns, *flags)
        versions = [
            (300, lambda: learner.fit(dataset, 300, 300, **quiet)),
            (shape.update_count, lambda: js.fit(rule, rows, key=KEY).status.item()),
            (4 * shape.update_count, lambda: continuous.run_jaxstab(2, name, shape)),
        ]
        rates = np.array([[count / time_call(run) for count, run in versions] for _ in range(4)])[
            1:
        ]
    ratios = np.median(rates[:, 1:] / rates[:, :1], 0)
    return name, width, *(f"{x:,.0f}" for x in np.median(rates, 0)), *ratios.tolist()


def time_call(function) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main() -> int:
    rows, order = cart_pole(), np.random.default_rng(0).integers(1000, size=(UPDATES, BATCH))
    theirs = {"batch_size": BATCH, "gamma": DISCOUNT, "learning_rate": STEP}
    theirs["target_update_interval"] = PERIOD
    theirs["encoder_factory"] = d3rlpy.models.VectorEncoderFactory(list(HIDDEN))
    ours = {"step_size": STEP, "target_period": PERIOD, "num_updates": UPDATES}
    ours |= {"batch_size": BATCH, "optimizer": optax.adam, "value": js.MLP(HIDDEN)}
    double = d3rlpy.algos.DoubleDQNConfig(**theirs)
    pairs = {
        "DQN": (d3rlpy.algos.DQNConfig(**theirs), js.TD(backup="max", **ours)),
        "Double DQN": (double, js.TD(backup="double", **ours)),
        "CQL": (
            d3rlpy.algos.DiscreteCQLConfig(alpha=PENALTY, **theirs),
            js.CQL(penalty=PENALTY, **ours),
        ),
    }
    encoder = theirs["encoder_factory"]
    td3bc = d3rlpy.algos.TD3PlusBCConfig(
        BATCH,
        DISCOUNT,
        actor_learning_rate=STEP,
        critic_learning_rate=STEP,
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
    )
    sizes = {"num_updates": UPDATES, "batch_size": BATCH, "value": js.MLP(HIDDEN)}
    rule = js.TD3BC(STEP, actor=js.MLP(HIDDEN), **sizes)
    discrete = [compared(name, *pair, rows, order) for name, pair in pairs.items()]
    table = [*discrete, compared("TD3+BC", td3bc, rule, pendulum(), order)]
    noiseless = dataclasses.replace(rule, policy_noise=0)
    controls = [
        compared("control: our DQN, their Double DQN", double, pairs["DQN"][1], rows, order),
        compared("control: ours without its noise", td3bc, noiseless, pendulum(), order),
    ]
    print(f"d3rlpy {d3rlpy.__version__}, torch {torch.__version__}, jax {jax.__version__}")
    header = "rule", "back end", "largest TD error", "a weight moves by", "largest difference"
    harness.print_table(header, [*table, *controls])
    header = "rule", "networks", "d3rlpy", "one fit", "a sweep", "fit's ratio", "sweep's ratio"
    cases = ((name, width) for width in continuous.SHAPES for name in continuous.RULES)
    harness.print_table(header, (measure_speed(*case) for case in cases))
    agree = max(x[-1] for x in table) < TOLERANCE < min(x[-1] for x in controls)
    return int(not (agree and all(x[2] < 1 for x in discrete)))


if __name__ == "__main__":
    sys.exit(main())
