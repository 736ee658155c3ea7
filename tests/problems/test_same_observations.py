"""Training and acting see the same observations, or the call is refused."""

import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from optional import import_or_skip

import jaxstab as js

gym = import_or_skip("gymnasium")
KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)


def from_log(log, **options):
    return js.FixedData.from_log(log, **{"discount": 0.5, "policy": "uniform"} | options)


def fit_policy(problem):
    rule = js.LSTD(1e-6)
    return js.FittedPolicy(rule, js.fit(rule, problem.sample(KEY, problem.num_training)), problem)


@pytest.mark.slow
def test_a_log_with_corrected_ids_does_not_get_the_old_log_s_return(tmp_path):
    rewards = np.tile(np.eye(2), (2, 1))
    mdp = js.FiniteMDP(np.full((4, 2, 4), 0.25), rewards, discount=0.5)
    state, action = RANDOM.integers(4, size=501), RANDOM.integers(2, size=500)
    log = pd.DataFrame({"s": state[:-1], "a": action, "r": rewards[state[:-1], action]})
    log["sp"] = state[1:]
    shifted = log.assign(s=log.s + 1, sp=log.sp + 1)
    with pytest.raises(ValueError, match="have the state 4, and FiniteMDP does not"):
        from_log(shifted, simulator=mdp)

    def measure(log, **options):
        problem = from_log(log, simulator=mdp, check_simulator=False)
        study = js.Stability(300, metrics=["return"])
        return js.sweep(study, js.LSTD(), problem, seeds=1, out=tmp_path, **options)[
            "return"
        ].item()

    assert measure(shifted) < 1
    with pytest.raises(ValueError, match="holds another sweep"):
        measure(log)
    assert measure(log, overwrite=True) == pytest.approx(2)


@pytest.mark.slow
def test_a_run_s_policy_refuses_a_problem_with_another_scaling():
    log = js.collect("CartPole-v1", num_steps=300)
    rule, problem = js.LSTD(0.1), from_log(log)
    run = js.sweep(js.Stability(100, keep_weights=True), rule, problem, seeds=1).sel(seed=0)
    assert js.FittedPolicy(rule, run, from_log(log.round(8)))(np.zeros(4)) in (0, 1)
    for other in from_log(log, scale=False), from_log(log, seed=1), problem.data:
        with pytest.raises(ValueError, match="problem must be the sweep's own"):
            js.FittedPolicy(rule, run, other)


@pytest.mark.parametrize(
    "pair",
    [
        (0.3, 0.1 + 0.2),
        (np.float32(0.3), np.nextafter(np.float32(0.3), 1)),
        (0, 1e-17),
        (0, 2.0**-24),
    ],
)
def test_a_coordinate_that_varies_only_by_rounding_is_not_scaled_up(pair):
    x, action = RANDOM.uniform(-1, 1, 400), RANDOM.integers(2, size=400)
    states = np.c_[x, RANDOM.choice(pair, 400)]
    reward = x * (2 * action - 1) + RANDOM.normal(0, 0.01, 400)
    policy = fit_policy(from_log({"s": states, "a": action, "r": reward, "done": np.ones(400)}))
    assert [policy(np.array([x, pair[0] + 0.001])) for x in (-0.5, 0.5)] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["built in", "functional"])
@pytest.mark.parametrize("as_rows", [False, True])
def test_a_log_from_behind_a_normalizing_wrapper_is_refused(kind, as_rows):
    simulator = js.CartPole()
    if kind == "functional":
        env = import_or_skip("gymnasium.envs.phys2d.cartpole").CartPoleFunctional()
        simulator = js.Environment(env, time_limit=100)
    rows = jax.device_get(
        simulator.sample_trajectory(KEY, 1000, **{"experience": True} if kind == "built in" else {})
    )

    def create_problem(scale, **options):
        scaled = dataclasses.replace(
            rows,
            observation=rows.observation / scale,
            next_observation=rows.next_observation / scale,
        )
        if as_rows:
            return js.FixedData(scaled, simulator=simulator, **options)
        log = {"s": scaled.observation, "a": rows.action, "r": rows.reward}
        log |= {"sp": scaled.next_observation, "terminated": rows.discount == 0}
        return from_log(log | {"episode": np.cumsum(rows.first)}, simulator=simulator, **options)

    assert create_problem(1).simulator is simulator
    with pytest.raises(ValueError, match=r"none is scaled.*check_simulator=False"):
        create_problem(rows.observation.std(0)[None])
    assert create_problem(rows.observation.std(0)[None], check_simulator=False).simulator


def test_a_log_of_ids_is_refused_if_its_outcomes_have_other_probabilities():
    simulator = js.FiniteMDP.from_gymnasium(gym.make("FrozenLake-v1"), 0.5)
    log = js.collect("FrozenLake-v1", num_steps=1500)
    assert from_log(log, simulator=simulator).simulator is simulator
    steady = js.collect(gym.make("FrozenLake-v1", is_slippery=False), num_steps=1500)
    for other in steady, log.assign(action=(log.action + 2) % 4):
        with pytest.raises(ValueError, match="does not step as these data do"):
            from_log(other, simulator=simulator)


class Pick(gym.Env):
    """One step, whose right action is z > 0. The key `a` is noise, and is declared last."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict([(key, gym.spaces.Box(-1, 1, (1,))) for key in "za"])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = {key: self.np_random.uniform(-1, 1, 1).astype("f") for key in "za"}
        return self.state, {}

    def step(self, action):
        return self.state, float(self.state["z"][0] * (2 * action - 1)), True, False, {}


def test_the_keys_of_a_dict_observation_are_matched_by_name(tmp_path):
    js.collect(Pick(), num_steps=200).to_csv(tmp_path / "log.csv", index=False)
    policy = fit_policy(from_log(tmp_path / "log.csv"))
    for keys in "za", "az":
        assert [policy({k: [z if k == "z" else -z] for k in keys}) for z in (-0.5, 0.5)] == [0, 1]
    with pytest.raises(ValueError, match=r"has the keys \['z', 'b'\], and the log's has"):
        policy({"z": [0.0], "b": [0.0]})
    flat = js.collect(gym.wrappers.FlattenObservation(Pick()), num_steps=200)
    with pytest.raises(ValueError, match="does not say which of its columns"):
        fit_policy(from_log(flat))({"z": [0.5], "a": [-0.5]})


def test_frames_stay_bytes_in_four_times_their_memory():
    frames = RANDOM.integers(256, size=(1000, 42, 42, 4), dtype=np.uint8)
    log = {"obs": frames, "action": np.arange(1000) % 2, "reward": np.arange(1000.0)}
    log["truncated"] = np.arange(1000) % 50 == 49
    from_log({name: x[:100] for name, x in log.items()}, scale=False)
    tracemalloc.start()
    problem, peak = from_log(log, scale=False), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * frames.nbytes
    rows, seen = problem.sample(KEY, 10), set()
    np.testing.assert_array_equal(
        rows.observation, frames[np.asarray(rows.reward, int)], strict=True
    )
    network = js.Network(lambda k, x: jnp.zeros(2), lambda w, x: seen.add(x.dtype) or w * x.mean())
    assert js.FittedPolicy(js.TD(value=network), jnp.array([0.0, 1.0]), problem)(frames[0]) == 1
    assert seen == {np.dtype("uint8")}
