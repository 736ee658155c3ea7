"""Plain float64 NumPy, written from the papers, for the tests to hold jaxstab against."""

import jax
import numpy as np

import jaxstab as js

# In an order of draws, a row that has been removed.
ABSENT = -1


def without(order, removed):
    return np.where(removed, ABSENT, order)


def random_transitions(seed, n=12, d=5):
    random = np.random.default_rng(seed)
    return js.Transitions(
        features=random.normal(size=(n, d)) / np.sqrt(d),
        reward=random.normal(size=n),
        discount=0.9 * (random.random(n) < 0.8),
        next_features=random.normal(size=(n, d)) / np.sqrt(d),
    )


def random_pairs(seed, n=200, d=4):
    random = np.random.default_rng(seed)
    return js.DoubleSample(
        features=random.normal(size=(n, d)),
        reward=random.normal(size=(n, 2)) + 1,
        discount=0.9 * (random.random((n, 2)) < 0.8),
        next_features=random.normal(size=(n, 2, d)) / 2,
    )


def random_experience(seed, n=20):
    random = np.random.default_rng(seed)
    return js.Experience(
        observation=random.normal(size=(n, 3)),
        action=random.integers(2, size=n),
        reward=random.normal(size=n),
        discount=0.9 * (random.random(n) < 0.8),
        next_observation=random.normal(size=(n, 3)),
        next_policy=random.dirichlet(np.ones(2), n),
    )


def project(w, radius, projection):
    if projection == "box":
        return np.clip(w, -radius, radius)
    if projection == "l2" and np.linalg.norm(w) > radius:
        return w * radius / np.linalg.norm(w)
    return w


def algorithm_1(data, order, period, steps, radius=100.0, projection="l2", w0=None):
    phi, r, g, psi = (np.asarray(x, np.float64) for x in jax.tree.leaves(data))
    w = np.zeros(phi.shape[1]) if w0 is None else np.array(w0, np.float64)
    order = np.asarray(order).ravel()
    steps = np.broadcast_to(steps, order.shape)
    for start in range(0, len(order), period):
        target = w.copy()
        for t in range(start, min(start + period, len(order))):
            if (i := order[t]) != ABSENT:
                w = w - steps[t] * phi[i] * (phi[i] @ w - r[i] - g[i] * psi[i] @ target)
        w = project(w, radius, projection)
    return w


def td(data, order, step, period=1, rate=1.0, ridge=0.0, w0=None, descend=None):
    phi, r, g, psi = (np.asarray(x, np.float64) for x in jax.tree.leaves(data))
    w = target = np.zeros(phi.shape[1]) if w0 is None else np.array(w0, np.float64)
    batches, made = np.reshape(order, (len(order), -1)), 0
    for start in range(0, len(order), period):
        epoch = [rows for rows in batches[start : start + period] if (rows != ABSENT).any()]
        for rows in epoch:
            present = rows[rows != ABSENT]
            rows = np.r_[present, np.resize(present, len(rows) - len(present))]
            each = [phi[i] * (phi[i] @ w - r[i] - g[i] * psi[i] @ target) for i in rows]
            gradient, made = np.mean(each, 0) + ridge * w, made + 1
            w = w - step * (gradient if descend is None else descend(gradient, made))
        if (epoch or period > 1) and start + period <= len(order):
            target = target + rate * (w - target)
    return w


def adam():
    """Kingma and Ba's direction, as a function of the gradient and the update's number."""
    moments = [0.0, 0.0]

    def descend(gradient, t):
        moments[:] = 0.9 * moments[0] + 0.1 * gradient, 0.999 * moments[1] + 0.001 * gradient**2
        return moments[0] / (1 - 0.9**t) / (np.sqrt(moments[1] / (1 - 0.999**t)) + 1e-8)

    return descend


def tdrc(data, order, step, beta, eta):
    phi, r, g, psi = (np.asarray(x, np.float64) for x in jax.tree.leaves(data))
    w = h = np.zeros(phi.shape[1])
    for i in (i for i in order if i != ABSENT):
        error = r[i] + g[i] * psi[i] @ w - phi[i] @ w
        w, h = (
            w + step * (error * phi[i] - g[i] * (h @ phi[i]) * psi[i]),
            h + eta * step * ((error - h @ phi[i]) * phi[i] - beta * h),
        )
    return w


def residual_gradient(pairs, order, step):
    phi, r, g, psi = (np.asarray(x, np.float64) for x in vars(pairs).values())
    w = np.zeros(phi.shape[1])
    for i in order:
        u, v = phi[i] - g[i, 0] * psi[i, 0], phi[i] - g[i, 1] * psi[i, 1]
        w = w - step * ((u @ w - r[i, 0]) * v + (v @ w - r[i, 1]) * u) / 2
    return w


def td_errors(data, w):
    phi, r, g, psi = (np.asarray(x, np.float64) for x in jax.tree.leaves(data))
    return phi @ w - r - g * (psi @ w)


def chain_walk(size, marked):
    """P[s, a, s'] and r[s], with the marked states counted from 1."""
    p = np.zeros((size, 2, size))
    for s in range(size):
        left, right = max(s - 1, 0), min(s + 1, size - 1)
        for a, (wanted, other) in enumerate([(left, right), (right, left)]):
            p[s, a, wanted] += 0.9
            p[s, a, other] += 0.1
    return p, np.isin(np.arange(1, size + 1), marked).astype(float)
