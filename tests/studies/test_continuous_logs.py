"""Logs with continuous actions as problems: their bounds, `collect`, and the command line."""

import jax
import numpy as np
import pytest
from optional import import_or_skip

import jaxstab as js
from jaxstab import cli

gym = import_or_skip("gymnasium")
LOG = js.collect("Pendulum-v1", num_steps=1000)
pytestmark = pytest.mark.filterwarnings("ignore:Each seed fits")


def read_problem(log=LOG, **options):
    return js.FixedData.from_log(log, discount=0.9, **options)


def test_bounds_are_stated_or_the_simulators_or_the_logs_range():
    assert read_problem(action_bounds=(-3, 4)).data.action_bounds == ((-3,), (4,))
    simulated, ranged = read_problem(simulator=js.Pendulum()), read_problem()
    assert simulated.data.action_bounds == ((-2,), (2,)) and "their range" not in str(simulated)
    assert np.ravel(ranged.data.action_bounds).tolist() == [LOG.action.min(), LOG.action.max()]
    assert "bounded by their range" in str(ranged)
    np.testing.assert_array_equal(ranged.data.action[:, 0], LOG["action"])


def test_rows_without_bounds_get_their_range():
    ones, action = np.ones((4, 1)), [[0, 5], [1, 5], [3, 5], [2, 5]]
    problem = js.FixedData(js.Experience(ones, action, np.ones(4), np.zeros(4), ones))
    assert problem.data.action_bounds == ((0, 5), (3, 5)) and "their range" in str(problem)


def test_an_action_outside_the_bounds_names_its_line(tmp_path):
    LOG.assign(action=LOG["action"].mask(LOG.index == 40, 2.5)).to_csv(tmp_path / "log.csv")
    for options in {"action_bounds": (-2, 2)}, {"simulator": js.Pendulum()}:
        with pytest.raises(ValueError, match=r"line 42 of log.csv has the action \[2.5\]"):
            read_problem(tmp_path / "log.csv", **options)


def test_bounds_make_a_few_whole_numbers_continuous():
    log = LOG.assign(action=LOG["action"].round())
    assert read_problem(log).data.next_policy.shape[1] == 5
    assert read_problem(log, action_bounds=(-2, 2)).data.next_policy is None


def test_a_log_needs_a_policy_only_to_evaluate_one():
    problem = read_problem(js.collect("CartPole-v1", num_steps=300))
    for call in lambda x: js.sweep(js.Stability(), x, problem), lambda x: js.certify(x, problem):
        with pytest.raises(ValueError, match="LSTD evaluates a policy"):
            call(js.LSTD())


@pytest.mark.parametrize("function", [js.evaluate, js.certify_log])
def test_a_job_for_discrete_actions_refuses_continuous_ones(function):
    with pytest.raises(ValueError, match=r"are continuous.*action_type='discrete'"):
        function(LOG, discount=0.9, policy="logged")


class Sum(gym.Env):
    """The state adds up the actions."""

    action_space = gym.spaces.Box(np.float32([0, -1]), np.float32([1, 5]))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, seed=None, options=None):
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state = self.state + action
        return self.state, 0.0, False, False, {}


def test_collect_logs_the_clipped_action_that_it_took():
    log = js.collect(Sum(), policy=lambda state: [7, state[0] / 4], num_steps=5)
    actions = log[["action_0", "action_1"]].to_numpy()
    np.testing.assert_array_equal(actions.T, [[1] * 5, np.arange(5) / 4])
    np.testing.assert_array_equal(log.filter(like="next_state"), actions.cumsum(0))
    uniform = js.collect(Sum(), num_steps=2000).filter(like="action")
    np.testing.assert_allclose(
        uniform.quantile([0, 0.5, 1]), [[0, -1], [0.5, 2], [1, 5]], atol=0.15
    )
    for policy in lambda _: [0.5], lambda _: [0.5, np.nan], "greedy":
        with pytest.raises(ValueError, match="policy must"):
            js.collect(Sum(), policy=policy)


@pytest.mark.slow
def test_a_cloned_policy_acts_in_the_logs_units_on_raw_observations():
    log = js.collect("Pendulum-v1", policy=lambda state: state[2:] / 8 + 0.5, num_steps=2000)
    problem, rule = read_problem(log, simulator=js.Pendulum()), js.BC(3e-3, num_updates=1500)
    study = js.Stability(1500, record_every=1500, keep_weights=True)
    runs = js.sweep(study, rule, problem, seeds=1)
    assert "bellman_gap" not in runs and "parameter_gap" in runs
    with pytest.raises(ValueError, match="its action_bounds were -2 to 2"):
        js.FittedPolicy(rule, runs.sel(seed=0), read_problem(log))
    again = js.collect(
        "Pendulum-v1", policy=js.FittedPolicy(rule, runs.sel(seed=0), problem), num_steps=400
    )
    assert np.abs(again["action"] - again["state_2"] / 8 - 0.5).mean() < 0.03


@pytest.mark.slow
def test_one_command_trains_the_three_rules(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    LOG.to_csv(tmp_path / "log.csv", index=False)
    flags = "--discount 0.9 --simulator pendulum --algorithm td3bc iql bc --changed data --seeds 2"
    sizes = "--num-updates 20 --network 4 --time-limit 5 --alpha 5 --action-bounds -3 3"
    paths = ["--log", str(tmp_path / "log.csv"), "--out", str(tmp_path / "out")]
    assert cli.main(["sweep", *f"{flags} {sizes}".split(), *paths]) == 0
    runs = js.load(tmp_path / "out")
    assert "Each seed draws 799 rows" in capsys.readouterr().out
    assert (runs["return"] > -5 * 16.3).all() and (runs["return"] < 0).all()
    assert runs["bellman_gap"].notnull().any(
        ["seed", "step", *{"changed"} & set(runs.dims)]
    ).values.tolist() == [True, True, False]
    assert (tmp_path / "out/figure.png").stat().st_size


@pytest.mark.slow
def test_a_policy_gives_a_multi_discrete_action_as_its_vector():
    state = np.arange(200) % 2
    log = {
        "obs": state,
        "actions": np.c_[2 * state, 1 - state],
        "rewards": state,
        "done": state >= 0,
    }
    problem, rule = read_problem(log), js.BC(0.1, js.MLP(()), num_updates=500, batch_size=4)
    fitted = js.fit(rule, problem.sample(jax.random.key(0), 100), key=jax.random.key(0))
    policy = js.FittedPolicy(rule, fitted, problem)
    assert [policy(x).tolist() for x in (0, 1)] == [[0, 1], [2, 0]]
