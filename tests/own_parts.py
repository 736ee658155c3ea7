"""A user's script, whose output folder release 0.2 wrote. Editing it makes that folder stale."""

import optax

import jaxstab as js
from jaxstab import MLP, fit, sarsa_update


class Decaying(js.Iterative):
    decay: float = 0.001
    num_updates = 40

    def step(self, w, row, count):
        return sarsa_update((1 - self.decay) * w, w, row, step_size=0.05)


class Ridged:
    double_sampling = False

    def solve(self, data, key, initial_weights):
        return fit(js.LSTD(0.1), data)


def size(run):
    return abs(run.training.reward).max()


def sweep(**options):
    network = js.TD(0.01, num_updates=40, batch_size=2, optimizer=optax.adam, value=MLP((3,)))
    rules = {"own": Decaying(), "solver": Ridged(), "network": network}
    study = js.Stability(10, 10, 20, metrics=[size])
    return js.sweep(study, rules, js.ChainWalk(4, action_values=True), **options)
