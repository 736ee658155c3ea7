"""TD3+BC, IQL and behavior cloning as plain float64 loops, with gradients worked by hand.

`actions` are the rows' actions, already scaled to [-1, 1].
"""

import numpy as np
from control_reference import descended, forward
from scipy.special import softmax


def evaluate_critic(layers, observations, actions):
    return forward(layers, np.c_[observations, actions])[0]


def evaluate_actor(layers, observations):
    return np.tanh(forward(layers, observations)[0])


def differentiate_inputs(layers, x):
    """The gradient of a network's one output, with respect to each row of `x`."""
    slopes, inputs = np.ones((len(x), 1)), forward(layers, x)[1]
    for k in reversed(range(len(layers))):
        slopes = slopes @ layers[k][0].T * ((inputs[k] > 0) if k else 1)
    return slopes


def blend(target, layers, rate):
    pairs = zip(target, layers, strict=True)
    return [(a + rate * (c - a), b + rate * (d - b)) for (a, b), (c, d) in pairs]


def fit_td3bc(weights, rows, actions, order, noise, step, rate, alpha):
    weights, target, size = dict(weights), dict(weights), actions.shape[1]
    critics = "value", "second_value"
    for count, i in enumerate(order):
        now, following = rows.observation[i], rows.next_observation[i]
        later = np.clip(evaluate_actor(target["actor"], following) + noise[count], -1, 1)
        lower = np.minimum(*(evaluate_critic(target[x], following, later) for x in critics))
        goal = rows.reward[i, None] + rows.discount[i, None] * lower
        for name in critics:
            errors = evaluate_critic(weights[name], now, actions[i]) - goal
            weights[name] = descended(weights[name], np.c_[now, actions[i]], 2 * errors, step)
        if count % 2:
            chosen = evaluate_actor(weights["actor"], now)
            scale = alpha / np.abs(evaluate_critic(weights["value"], now, chosen)).mean()
            ascent = differentiate_inputs(weights["value"], np.c_[now, chosen])[:, -size:]
            slopes = (2 * (chosen - actions[i]) / size - scale * ascent) * (1 - chosen**2)
            weights["actor"] = descended(weights["actor"], now, slopes, step)
            target = {name: blend(target[name], weights[name], rate) for name in weights}
    return weights


def fit_iql(weights, rows, actions, order, step, rate, expectile, temperature):
    weights, critics = dict(weights), ("value", "second_value")
    target = {name: weights[name] for name in critics}
    for i in order:
        now, v, log_std = rows.observation[i], weights["state_value"], weights["log_std"]
        lower = np.minimum(*(evaluate_critic(x, now, actions[i]) for x in target.values()))
        u = lower - forward(v, now)[0]
        goal = (
            rows.reward[i, None] + rows.discount[i, None] * forward(v, rows.next_observation[i])[0]
        )
        for name in critics:
            errors = evaluate_critic(weights[name], now, actions[i]) - goal
            weights[name] = descended(weights[name], np.c_[now, actions[i]], errors, step)
            target[name] = blend(target[name], weights[name], rate)
        weights["state_value"] = descended(v, now, -2 * np.abs(expectile - (u < 0)) * u, step)
        mean, emphasis = (
            evaluate_actor(weights["actor"], now),
            np.minimum(np.exp(temperature * u), 100),
        )
        variance, is_free = np.exp(2 * np.clip(log_std, -5, 2)), (log_std > -5) & (log_std < 2)
        slopes = emphasis * (mean - actions[i]) / variance * (1 - mean**2)
        weights["actor"] = descended(weights["actor"], now, slopes, step)
        slopes = emphasis * (1 - (mean - actions[i]) ** 2 / variance)
        weights["log_std"] = log_std - step * is_free * slopes.mean(0)
    return weights


def clone_continuous(layers, rows, actions, order, step):
    for i in order:
        chosen = evaluate_actor(layers, rows.observation[i])
        slopes = 2 * (chosen - actions[i]) * (1 - chosen**2) / actions.shape[1]
        layers = descended(layers, rows.observation[i], slopes, step)
    return {"actor": layers}


def clone_discrete(layers, rows, order, step):
    for i in order:
        logits = np.where(rows.legal[i], forward(layers, rows.observation[i])[0], -np.inf)
        slopes = softmax(logits, 1) - np.eye(logits.shape[1])[rows.action[i]]
        layers = descended(layers, rows.observation[i], slopes, step)
    return {"actor": layers}
