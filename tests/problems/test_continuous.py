"""Pendulum, continuous actions in an `Environment`, and Gymnasium environments as simulators."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab.numerics import keys

gym = import_or_skip("gymnasium")
KEY = jax.random.key(0)
CLONE = js.BC(0.01, js.MLP((8,)), num_updates=200, batch_size=16)
pytestmark = pytest.mark.filterwarnings("ignore:Each seed fits")


@functools.cache
def collect_log(name, step_count=1000):
    return js.collect(name, num_steps=step_count)


def test_pendulum_steps_as_gymnasiums_does():
    env, random, rows = gym.make("Pendulum-v1"), np.random.default_rng(0), []
    for seed in range(5):
        state = env.reset(seed=seed)[0]
        for _ in range(200):
            # Pushing along the motion reaches the speed limit, and the noise the torque's.
            action = np.float32([seed / 2 * np.sign(state[2]) + random.normal()])
            following, reward, *_ = env.step(action)
            rows.append((state, action, reward, state := following))
    states, actions, rewards, following = map(np.array, zip(*rows, strict=True))
    reward, discount, reached = js.Pendulum().step(KEY, states, actions)
    assert abs(following[:, 2]).max() == 8 and abs(actions).max() > 2
    np.testing.assert_allclose(reward, rewards, atol=1e-5)
    np.testing.assert_allclose(reached, following, atol=1e-5)
    assert (discount == np.float32(0.99)).all()


def test_a_uniform_policy_earns_the_known_return_on_pendulum():
    rows = js.Pendulum().sample_trajectory(KEY, 200 * 400)
    assert np.flatnonzero(rows.first).tolist() == [*range(0, 200 * 400, 200)]
    # Gymnasium's own episodes give -1,230, with a standard deviation of 290.
    assert rows.reward.sum() / 400 == pytest.approx(-1230, abs=45)
    assert rows.action_bounds == ((-2,), (2,)) and abs(rows.action).max() > 1.99


class Point:
    """x moves by the sum of its two actions, which pay their first."""

    action_space = gym.spaces.Box(np.float32([[0, -3]]), np.float32([[1, 3]]))

    def initial(self, key):
        return jnp.zeros(1)

    def transition(self, state, action, key):
        return state + action[0, 0] + action[0, 1]

    def observation(self, state, key):
        return state

    def reward(self, state, action, following, key):
        return action[0, 0]

    def terminal(self, state, key):
        return False


@pytest.mark.slow
def test_an_environment_takes_a_box_and_returns_are_in_its_units():
    def behave(observation, key):
        return jnp.array([0.8, 0.0]) + 0.01 * jax.random.normal(key, (2,))

    problem = js.Environment(Point(), time_limit=10, behavior_policy=behave)
    rows = problem.sample(KEY, 50)
    moves = rows.next_observation - rows.observation
    np.testing.assert_allclose(moves[:, 0], rows.action.sum(1), atol=1e-5)
    assert rows.action_bounds == ((0, -3), (1, 3)) and 0.005 < rows.action[:, 1].std() < 0.02
    runs = js.sweep(js.Stability(metrics="return", record_every=200), CLONE, problem, seeds=2)
    np.testing.assert_allclose(runs["return"], 8, atol=0.2)


def roll_out(env, policy, seed):
    observation, total, ended = env.reset(seed=int(seed))[0], 0, False
    while not ended:
        observation, reward, *ends, _ = env.step(policy(observation))
        total, ended = total + reward, any(ends)
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("Pendulum-v1", CLONE),
        ("CartPole-v1", js.CQL(0.01, value=js.MLP((8,)), num_updates=200)),
        ("FrozenLake-v1", js.CQL(0.1, num_updates=200)),
        ("Hopper-v5", js.TD3BC(num_updates=200, batch_size=16)),
    ],
)
def test_a_return_on_the_host_is_that_of_a_plain_rollout(name, rule, capsys):
    if name == "Hopper-v5":
        import_or_skip("mujoco")
    env = gym.make(name)
    problem = js.FixedData.from_log(collect_log(name), discount=0.99, simulator=env)
    study = js.Stability(500, metrics=["return", "return_gap"], keep_weights=True, num_rollouts=3)
    over = {"step_size": [rule.step_size, rule.step_size / 2]}
    study = dataclasses.replace(study, changed="none")
    runs = js.sweep(study, rule, problem, seeds=2, over=over, progress=True)
    assert "episodes" in capsys.readouterr().err
    assert (runs["status"] == 0).all() and (runs["return_gap"] == 0).all()
    for seed, point, step in (0, 0, 0), (1, 1, 1):
        run = runs.isel(seed=seed, step_size=point, step=step)
        key = keys.stream(keys.stream(keys.seed_key(0, seed), "rollouts"), "starts")
        policy = js.FittedPolicy(rule, run, problem)
        returns = [roll_out(env, policy, x) for x in jax.random.bits(key, (3,))]
        assert run["return"] == pytest.approx(np.mean(returns), rel=1e-3)


@pytest.mark.slow
def test_an_output_directory_knows_its_host_environment(tmp_path, chunks):
    def run_sweep(**settings):
        env = gym.make("Pendulum-v1", max_episode_steps=5, **settings)
        options = {"discount": 0.9, "simulator": env, "check_simulator": False}
        problem = js.FixedData.from_log(collect_log("Pendulum-v1"), **options)
        study = js.Stability(500, metrics="return")
        return js.sweep(study, CLONE, problem, seeds=2, out=tmp_path, dtype="float64")

    first, chunk_count = run_sweep(), len(chunks)
    assert run_sweep().equals(first) and len(chunks) == chunk_count
    with pytest.raises(ValueError, match="simulator"):
        run_sweep(g=1.6)


@pytest.mark.slow
def test_a_diverged_policy_never_reaches_the_host_environment():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.action_space.contains(action)
            return super().step(action)

    env = Strict(gym.make("Pendulum-v1"))
    problem = js.FixedData.from_log(collect_log("Pendulum-v1"), discount=0.9, simulator=env)
    rule = js.TD3BC(1e3, optimizer=None, num_updates=50, batch_size=4)
    with pytest.warns(RuntimeWarning, match="DIVERGED"):
        runs = js.sweep(js.Stability(500, metrics="return"), rule, problem, seeds=1)
    assert runs["return"].isnull().all()


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: gym.make("Pendulum-v1").unwrapped, "no time limit"),
        (
            lambda: gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")),
            "more than their seed",
        ),
        (lambda: "Pendulum-v99", "cannot make"),
        (
            lambda: "CartPole-v1",
            "continuous, with 1 dimension, and those of CartPole-v1 are discrete",
        ),
        (js.CartPole, "those of CartPole are discrete"),
        (lambda: "MountainCarContinuous-v0", "the bounds of MountainCarContinuous-v0 are -1 to 1"),
    ],
)
def test_a_simulator_that_cannot_serve_is_refused(create, message):
    with pytest.raises(ValueError, match=message):
        js.FixedData.from_log(collect_log("Pendulum-v1"), discount=0.9, simulator=create())


@pytest.mark.parametrize("simulator", [js.Pendulum(), "Pendulum-v1"], ids=["jax", "host"])
def test_a_simulator_must_step_as_the_log_does(simulator):
    log = collect_log("Pendulum-v1")
    negated, halved = (log.assign(action=factor * log["action"]) for factor in (-1, 0.5))
    for wrong in negated, halved, js.collect(gym.make("Pendulum-v1", g=3)):
        with pytest.raises(ValueError, match="does not step as these data do"):
            js.FixedData.from_log(wrong, discount=0.9, simulator=simulator)


@pytest.mark.slow
def test_a_change_that_a_copy_would_lose_is_refused():
    import_or_skip("mujoco")
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1.6
    with pytest.raises(ValueError, match="differ in a copy"):
        js.FixedData.from_log(collect_log("Hopper-v5"), discount=0.9, simulator=env)
