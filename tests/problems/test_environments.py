"""CartPole, MountainCar and `Environment`, against Gymnasium's own environments."""

import collections
import dataclasses
import types

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab.numerics import memory
from jaxstab.problems import acting
from jaxstab.problems.simulator import mean_return

KEY = jax.random.key(0)
CLASSIC = {"CartPole-v1": js.CartPole(0.9), "MountainCar-v0": js.MountainCar(0.9)}


@pytest.mark.parametrize("name", CLASSIC)
def test_each_step_equals_gymnasium_s(name, x64):
    problem, env, random = CLASSIC[name], gym.make(name), np.random.default_rng(0)
    high = np.array([2.45, 3, 0.22, 3] if name == "CartPole-v1" else [0.6, 0.07])
    states = random.uniform(-high if len(high) == 4 else [-1.2, -0.07], high, (3000, len(high)))
    actions, theirs = random.integers(env.action_space.n, size=3000), []
    for state, action in zip(states, actions, strict=True):
        env.reset()
        env.unwrapped.state = state
        theirs.append((*env.step(int(action))[1:3], *env.unwrapped.state))
    reward, discount, following = jax.jit(problem.step)(KEY, states, actions)
    theirs = np.array(theirs, float)
    assert 0.01 < theirs[:, 1].mean() < 0.5
    np.testing.assert_array_equal([reward, discount], [theirs[:, 0], 0.9 * (1 - theirs[:, 1])])
    np.testing.assert_allclose(following, theirs[:, 2:], atol=1e-12)
    assert (problem.action_count(), problem.time_limit) == (
        env.action_space.n,
        env.spec.max_episode_steps,
    )
    starts = np.array([env.reset(seed=k)[0] for k in range(500)])
    ours = np.asarray(problem.sample_starts(KEY, 500))
    np.testing.assert_allclose(*(np.quantile(x, [0, 1], 0) for x in (ours, starts)), atol=3e-3)


@pytest.mark.slow
def test_independent_rows_come_from_the_behavior_s_visits():
    log = js.collect("CartPole-v1", policy=lambda state: [0.3, 0.7], num_steps=20_000)
    rows = js.CartPole(behavior_policy=[0.3, 0.7]).sample_experience(KEY, 4000)
    theirs = log.filter(regex="^state_").to_numpy()
    errors = (rows.observation.mean(0) - theirs.mean(0)) / theirs.std(0)
    np.testing.assert_allclose(errors, 0, atol=0.08)
    np.testing.assert_allclose(rows.observation.std(0), theirs.std(0), rtol=0.1)
    np.testing.assert_allclose(np.mean(rows.discount == 0), log["terminated"].mean(), atol=0.015)


class Corridor:
    """Action 1 moves right for a reward of 2, and the place 3 ends it. This is Gymnasium's form."""

    action_space, observation_space = gym.spaces.Discrete(2, start=5), gym.spaces.Discrete(4)

    def initial(self, rng, params=None):
        return {"place": 0}

    def transition(self, state, action, rng, params=None):
        return {"place": state["place"] + action - 5}

    def observation(self, state, rng, params=None):
        return state["place"]

    def reward(self, state, action, next_state, rng, params=None):
        return (2 if params is None else params) * (action - 5)

    def terminal(self, state, rng, params=None):
        return state["place"] == 3


class Gymnax:
    """The corridor as older gymnax has it: `step` resets, and one flag marks either end."""

    default_params = types.SimpleNamespace(max_steps_in_episode=4)

    def action_space(self, params):
        return gym.spaces.Discrete(2)

    def observation_space(self, params):
        return gym.spaces.Discrete(4)

    def reset(self, key, params):
        return 0, (0, 0)

    def is_late(self, time, params):
        return time >= params.max_steps_in_episode

    def step_env(self, key, state, action, params):
        index, time = state[0] + action, state[1] + 1
        return index, (index, time), 2.0 * action, (index == 3) | self.is_late(time, params), {}

    def step(self, key, state, action, params):
        index, state, reward, done, info = self.step_env(key, state, action, params)
        return index * ~done, jax.tree.map(lambda x: x * ~done, state), reward, done, info


class NewerGymnax(Gymnax):
    def step(self, key, state, action, params):
        last, (_, time), *_ = self.step_env(key, state, action, params)
        first = super().step(key, state, action, params)[:3]
        return *first, last == 3, self.is_late(time, params), {"final_observation": last}


CORRIDORS = {
    "gymnasium": lambda: js.Environment(Corridor(), time_limit=4, discount=0.5),
    "gymnax": lambda: js.Environment(Gymnax(), discount=0.5),
    "newer gymnax": lambda: js.Environment((NewerGymnax(), None), discount=0.5),
}


@pytest.mark.parametrize("interface", CORRIDORS)
def test_an_environment_s_rows_end_and_restart_as_it_says(interface):
    rows = jax.device_get(CORRIDORS[interface]().sample_trajectory(KEY, 200))
    index, age, seen = 0, 0, set()
    for k, action in enumerate(rows.action):
        assert (rows.first[k], rows.observation[k].argmax()) == (age == 0, index)
        index, age = index + action, age + 1
        assert (rows.next_observation[k].argmax(), rows.reward[k]) == (index, 2 * action)
        assert rows.discount[k] == 0.5 * (index != 3)
        if index == 3 or age == 4:
            index, age, seen = 0, 0, seen | {index == 3}
    assert seen == {True, False}


@pytest.mark.parametrize("kind", [Gymnax, NewerGymnax])
@pytest.mark.parametrize("limit", [2, 7])
def test_a_requested_time_limit_replaces_the_environment_s(kind, limit):
    params = collections.namedtuple("Params", "max_steps_in_episode")(limit)
    default = js.Environment(kind(), behavior_policy=[1, 0])
    for changes in {"time_limit": limit}, {"params": params}:
        rows = dataclasses.replace(default, **changes).sample_trajectory(KEY, 15)
        assert np.flatnonzero(rows.first).tolist() == list(range(0, 15, limit))
        assert rows.discount.all()


@pytest.mark.slow
def test_gymnax_s_placeholder_for_a_time_limit_is_not_taken_for_one():
    env, _ = import_or_skip("gymnax").make("MountainCar-v0")
    rows = js.Environment(env, time_limit=300).sample_trajectory(KEY, 400)
    assert np.flatnonzero(rows.first).tolist() == [0, 300]
    base = import_or_skip("gymnax.environments.environment").EnvParams
    with pytest.raises(ValueError, match="no time limit of its own"):
        js.Environment(env, type("Params", (base,), {})())


def test_a_box_of_one_integer_is_the_id_of_a_state():
    class Boxed(Corridor):
        observation_space = gym.spaces.Box(0, 3, (1,), np.int32)

        def observation(self, state, rng, params=None):
            return jnp.array([state["place"]])

    rows = js.Environment(Boxed(), time_limit=4, discount=0.5).sample_trajectory(KEY, 20)
    expected = CORRIDORS["gymnasium"]().sample_trajectory(KEY, 20)
    np.testing.assert_array_equal(rows.observation, expected.observation)


@pytest.mark.parametrize("problem", [js.CartPole(), js.RandomWalk(), CORRIDORS["gymnasium"]()])
def test_a_sample_too_large_for_memory_is_refused(problem, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 2**33)
    for draw in problem.sample, problem.sample_trajectory:
        with pytest.raises(ValueError, match=r"2,000,000,000 rows would take .* lower num_samples"):
            draw(KEY, 2 * 10**9)


def test_a_return_is_undiscounted_and_stops_at_either_end():
    def returned(problem, act):
        return jax.jit(lambda: mean_return(acting.create_simulator(problem), act, KEY, 2000))()

    problem = dataclasses.replace(CORRIDORS["gymnasium"](), params=10.0)
    coin = lambda key, seen: jax.random.bernoulli(key, 0.5, seen.shape).astype(int)  # noqa: E731
    assert returned(problem, lambda key, seen: jnp.ones_like(seen)) == pytest.approx(30)
    # Heads in four tosses, of which the fourth head does not count.
    assert returned(problem, coin) == pytest.approx(10 * (2 - 1 / 16), abs=0.6)


@pytest.mark.slow
def test_gymnasium_s_functional_environments_run():
    import_or_skip("gymnasium.envs.phys2d.cartpole")
    from gymnasium.envs.phys2d.cartpole import CartPoleFunctional

    env = CartPoleFunctional()
    rows = js.Environment(env, time_limit=50).sample(KEY, 20)
    following = jax.vmap(lambda x, a: env.transition(x, a, KEY))(rows.observation, rows.action)
    np.testing.assert_allclose(rows.next_observation, following, atol=1e-6)


@pytest.mark.slow
def test_gymnax_s_cart_pole_gives_the_rows_of_ours():
    rows = js.Environment(import_or_skip("gymnax").make("CartPole-v1")).sample(KEY, 200)
    _, discount, following = js.CartPole().step(KEY, rows.observation, rows.action)
    np.testing.assert_allclose(rows.next_observation, following, atol=1e-5)
    np.testing.assert_array_equal(rows.discount, discount)


class Continuous(Corridor):
    action_space = gym.spaces.Box(-np.inf, 1, (1,))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: js.Environment(gym.make("CartPole-v1")), "js.collect"),
        (lambda: js.Environment(Corridor()), "no time limit of its own"),
        (lambda: js.Environment(Continuous(), time_limit=4), "a Box of floats with finite bounds"),
        (lambda: js.CartPole(behavior_policy=[0.5, 0.6]), "sum of behavior_policy"),
        (lambda: js.CartPole(behavior_policy=lambda x: 1).sample(KEY, 2), "a probability for each"),
        (lambda: js.MountainCar(features=js.OneHot()), "continuous"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
