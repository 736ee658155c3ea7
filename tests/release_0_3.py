"""A user's programs, whose output is in format_2/release-0.3. An edit makes that output stale."""

import jax
import optax

import jaxstab as js

# The command runs in a directory that contains log.csv.
CONTROL_COMMAND = (
    "sweep --log log.csv --discount 0.99 --simulator cart-pole --time-limit 50 --algorithm cql iql "
    "--network 4 --keep-weights True --num-samples 20 --num-held-out 20 --num-updates 20 "
    "--record-every 10 --batch-size 8 --target-period 5 --step-size 0.01 --changed data"
)
OBSERVATIONS = [[0.0, 0.0, 0.0, 0.0], [0.1, -0.5, 0.1, 1.0], [-0.1, 0.5, -0.1, -1.0]]


def compute_probabilities(runs, log_path):
    """Return the action probabilities at `OBSERVATIONS` of each policy that seed 0 stored."""
    problem = js.FixedData.from_log(
        log_path, discount=0.99, policy="uniform", simulator=js.CartPole(time_limit=50)
    )
    network = js.MLP((4,))
    rules = {
        "cql": js.CQL(optimizer=optax.adam, value=network),
        "iql": js.IQL(optimizer=optax.adam, value=network, state_value=network, actor=network),
    }
    probabilities = {}
    for name, rule in rules.items():
        policy = js.FittedPolicy(rule, runs.sel(algorithm=name, changed="data", seed=0), problem)
        probabilities[name] = [policy.probabilities(x).tolist() for x in OBSERVATIONS]
    return probabilities


class NoisyPolyak(js.Iterative):
    rate: float = 0.1
    num_updates: int = js.static(default=40)

    def init(self, weights):
        return weights, weights

    def step(self, state, row, count, key):
        w, target = state
        w = js.sarsa_update(w, target, row, step_size=0.05)
        w = w + 0.01 * jax.random.normal(key, w.shape)
        return w, target + self.rate * (w - target)

    def weights(self, state):
        return state[0]


def sweep_user_rule(**options):
    study, problem = js.Stability(10, 10, 20), js.ChainWalk(4, action_values=True)
    return js.sweep(study, NoisyPolyak(), problem, over={"rate": [0.1, 0.5]}, **options)
