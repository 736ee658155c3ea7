"""Rules with ratios and traces as plain float64 loops, from the papers' equations."""

import dataclasses

import numpy as np
from reference import random_transitions


def trajectory(seed, action_values=False):
    """Twelve rows, with episodes that a time limit cuts and episodes that terminate."""
    rows, random = random_transitions(seed), np.random.default_rng([seed, 1])
    first = np.r_[True, rows.discount[:-1] == 0] | (np.arange(12) % 5 == 0)
    ratio = random.choice([0, 0.5, 1.5, 2], 12, p=[0.1, 0.3, 0.3, 0.3])
    return dataclasses.replace(rows, first=first, ratio=ratio, action_values=action_values)


def fitted(kind, rows, order, step=0.0, decay=0.0, cap=np.inf, beta=0.0, eta=1.0, ridge=0.0):
    """The weights of "td", "tdrc", "gtd2", "emphatic" or "lstd" after the rows in `order`."""
    rows = {name: np.asarray(x, float) for name, x in vars(rows).items() if x is not None}
    w = h = z = np.zeros(rows["features"].shape[1])
    matrix, vector, follow, before, ratio_before = 0, 0, 0, 0, 0
    for i in order:
        phi, psi, r, g = (rows[x][i] for x in ("features", "next_features", "reward", "discount"))
        ratio, before = min(rows["ratio"][i], cap), 0 if rows["first"][i] else before
        own, e = 1 if rows.get("action_values") else ratio, r + g * psi @ w - phi @ w
        follow = ratio_before * before * follow + 1
        emphasis = decay + (1 - decay) * follow if kind == "emphatic" else 1
        z = ratio * before * decay * z + own * emphasis * phi
        change = e * z - ridge * w
        if kind == "tdrc":
            change -= g * (1 - decay) * (z @ h) * psi
        if kind == "gtd2":
            change = own * (h @ phi) * (phi - g * psi)
        w, h = w + step * change, h + eta * step * (e * z - (h @ phi) * phi - beta * h)
        matrix, vector = matrix + np.outer(z, phi - g * psi), vector + z * r
        before, ratio_before = g, ratio
    if kind == "lstd":
        return np.linalg.solve(matrix + len(order) * ridge * np.eye(len(w)), vector)
    return w
