"""A user's rule, as the manual has it."""

import jaxstab as js


class Polyak(js.Iterative):
    step_size: float = 0.05
    rate: float = 0.01
    num_updates: int = js.static(default=5000)

    def init(self, weights):
        return weights, weights

    def step(self, state, row, count):
        w, target = state
        w = js.sarsa_update(w, target, row, step_size=self.step_size)
        return w, target + self.rate * (w - target)

    def weights(self, state):
        return state[0]
