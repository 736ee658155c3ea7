"""DQN, Double DQN, CQL and IQL as plain float64 loops, with gradients worked by hand."""

import numpy as np
from scipy.special import softmax


def forward(layers, x):
    """A ReLU network's outputs, and each layer's inputs."""
    inputs = []
    for k, (matrix, bias) in enumerate(layers):
        inputs.append(np.maximum(x, 0) if k else x)
        x = inputs[-1] @ matrix + bias
    return x, inputs


def descended(layers, x, slopes, step):
    """The layers after a step on a mean loss, whose slopes by the outputs are given."""
    inputs, slopes, after = forward(layers, x)[1], slopes / len(x), []
    for (matrix, bias), given in zip(layers[::-1], inputs[::-1], strict=True):
        after.insert(0, (matrix - step * given.T @ slopes, bias - step * slopes.sum(0)))
        slopes = slopes @ matrix.T * (given > 0)
    return after


def batches(rows, order):
    for count, i in enumerate(order, 1):
        taken = np.eye(rows.legal.shape[1])[rows.action[i]]
        yield count, i, rows.observation[i], rows.next_observation[i], taken


def q_learning(layers, rows, order, step, period, backup, penalty=0.0):
    target = layers
    for count, i, now, following, taken in batches(rows, order):
        q, later = forward(layers, now)[0], forward(target, following)[0]
        judge = forward(layers, following)[0] if backup == "double" else later
        backed = np.zeros(len(i))
        for k, row in enumerate(i):
            if len(allowed := np.flatnonzero(rows.next_legal[row])) == 0:
                continue
            if backup == "expected":
                backed[k] = np.average(later[k, allowed], weights=rows.next_policy[row, allowed])
            else:
                backed[k] = later[k, allowed[judge[k, allowed].argmax()]]
        delta = (q * taken).sum(1) - rows.reward[i] - rows.discount[i] * backed
        soft = softmax(np.where(rows.legal[i], q, -np.inf), 1)
        layers = descended(layers, now, delta[:, None] * taken + penalty * (soft - taken), step)
        target = layers if count % period == 0 else target
    return layers


def iql(weights, rows, order, step, period, expectile, temperature):
    q, v, actor = weights["value"], weights["state_value"], weights["actor"]
    target, capped = q, 0
    for count, i, now, following, taken in batches(rows, order):
        u = (forward(target, now)[0] * taken).sum(1, keepdims=True) - forward(v, now)[0]
        goal = rows.reward[i] + rows.discount[i] * forward(v, following)[0][:, 0]
        chances = softmax(np.where(rows.legal[i], forward(actor, now)[0], -np.inf), 1)
        capped += np.sum(np.exp(temperature * u) > 100)
        q = descended(q, now, (forward(q, now)[0] - goal[:, None]) * taken, step)
        v = descended(v, now, -2 * np.abs(expectile - (u < 0)) * u, step)
        emphasis = np.minimum(np.exp(temperature * u), 100)
        actor = descended(actor, now, emphasis * (chances - taken), step)
        target = q if count % period == 0 else target
    return {"value": q, "state_value": v, "actor": actor}, capped
