"""An environment whose table does not describe it is not read in silence."""

import numpy as np
import pytest
from optional import import_or_skip

import jaxstab as js

gym = import_or_skip("gymnasium")


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


@pytest.mark.parametrize(
    "wrap",
    [
        Doubled,
        gym.wrappers.NormalizeReward,
        gym.wrappers.FlattenObservation,
        lambda env: gym.wrappers.TransformAction(env, lambda a: 3 - a, env.action_space),
        lambda env: gym.wrappers.TimeLimit(Doubled(env), 5),
    ],
)
def test_a_wrapper_that_changes_the_problem_is_refused(wrap):
    with pytest.raises(ValueError, match=r"The wrapper \w+ changes rewards.*env\.unwrapped"):
        js.FiniteMDP.from_gymnasium(wrap(gym.make("FrozenLake-v1")), 0.9)


@pytest.mark.filterwarnings("error")
def test_what_cannot_be_told_from_the_table_is_refused():
    class Logged(gym.Wrapper):
        def step(self, action):
            return self.env.step(action)

    env = gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1"))
    assert js.FiniteMDP.from_gymnasium(env, 0.9).start[0] == 1
    with pytest.raises(ValueError, match="Logged has its own step"):
        js.FiniteMDP.from_gymnasium(Logged(env), 0.9)
    del env.unwrapped.initial_state_distrib
    with pytest.raises(ValueError, match="pass start="):
        js.FiniteMDP.from_gymnasium(env, 0.9)
    assert js.FiniteMDP.from_gymnasium(env, 0.9, start=[0, 1] + [0] * 14).start[1] == 1


def test_a_fickle_passenger_is_refused():
    with pytest.raises(ValueError, match="fickle_passenger=False"):
        js.FiniteMDP.from_gymnasium(
            import_or_skip("gymnasium.envs.toy_text").TaxiEnv(fickle_passenger=True), 0.9
        )


@pytest.mark.parametrize("limit", [None, 20])
def test_a_policy_s_value_ends_at_gymnasium_s_time_limit(limit):
    env = gym.make("FrozenLake-v1", max_episode_steps=limit)
    mdp = js.FiniteMDP.from_gymnasium(env, 1)
    policy, values = np.asarray(mdp.optimal_policy()), np.zeros(16)
    for _ in range(limit or 100):
        outcomes = [env.unwrapped.P[state][policy[state].argmax()] for state in range(16)]
        values = [sum(p * (r + values[y] * (not end)) for p, y, r, end in x) for x in outcomes]
    assert mdp.policy_value(policy) == pytest.approx(values[0], rel=1e-6)
    assert mdp.optimal_value() == pytest.approx(14 / 17, rel=1e-5)
