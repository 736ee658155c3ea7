"""One log in many layouts: a reading that the file contradicts is not called reliable."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal

import jaxstab as js
from jaxstab.log_io.reading import read_log

DISCOUNT, POLICY = 0.95, np.array([0.2, 0.8])
_RANDOM = np.random.default_rng(3)
MOVES = _RANDOM.dirichlet(np.full(5, 0.7), (5, 2))
REWARDS = _RANDOM.random((5, 2)) + np.arange(5)[:, None] / 2
CHANCES = np.array([[0.02, 0.05], [0.05, 0.1], [0.1, 0.05], [0.2, 0.1], [0.1, 0.3]])
# The chance of a termination, and the time limit.
WORLDS = {"ends": (CHANCES, 1000), "limit": (0 * CHANCES, 11), "both": (CHANCES, 11)}
ORDERS = {
    "as run": lambda log: log,
    "reversed": lambda log: log[::-1],
    "by step": lambda log: log.sort_values("step", kind="stable"),
    "shuffled": lambda log: log.sample(frac=1, random_state=0),
}


def true_value(world):
    moves = np.einsum("a,sa,sat->st", POLICY, 1 - WORLDS[world][0], MOVES)
    return np.linalg.solve(np.eye(5) - DISCOUNT * moves, REWARDS @ POLICY)[0]


@functools.cache
def simulated(world):
    (chances, limit), random, rows = WORLDS[world], np.random.default_rng(0), []
    for episode in range(400):
        s = 0
        for step in range(limit):
            a = random.integers(2)
            sp, over = random.choice(5, p=MOVES[s, a]), random.random() < chances[s, a]
            rows.append((episode, step, s, a, REWARDS[s, a], sp, over, step == limit - 1))
            s = sp
            if over:
                break
    log = pd.DataFrame(
        rows, columns=["episode", "step", "s", "a", "r", "sp", "terminated", "truncated"]
    )
    return log.assign(truncated=log.truncated & ~log.terminated)


def layout(world, names, order="as run"):
    return ORDERS[order](simulated(world))[["s", "a", "r", *names.split()]].reset_index(drop=True)


@pytest.mark.parametrize(
    ("world", "names", "order", "words", "dismissal"),
    [
        ("ends", "step", "by step", "Column 'step'", {"step": None}),
        ("limit", "step terminated truncated", "by step", "Column 'step'", {"step": None}),
        ("limit", "truncated", "by step", "400 runs side by side", {"episode": None}),
        ("ends", "step sp", "by step", "Column 'step'", {"step": None}),
        ("ends", "step sp", "reversed", "Column 'step'", {"step": None}),
        ("limit", "step sp", "shuffled", "Column 'step'", {"step": None}),
        ("limit", "episode truncated", "shuffled", "before the last row", {"time": None}),
        ("ends", "episode terminated", "shuffled", "before the last row", {"time": None}),
        ("ends", "sp", "as run", "a first state", {"terminated": None}),
        ("both", "sp truncated", "as run", "a first state", {"terminated": None}),
    ],
)
def test_evidence_against_the_reading_is_a_refusal_that_can_be_dismissed(
    world, names, order, words, dismissal
):
    log = layout(world, names, order)
    message = get_refusal(log)
    assert words in message and str(dismissal) in message
    assert read_log(log, columns=dismissal)


def test_many_episodes_of_one_step_are_no_runs_side_by_side():
    log = layout("ends", "episode terminated")
    log = log[(log.episode % 4 == 0) | log.terminated]
    assert read_log(log.drop(columns="episode"))


def test_restarts_at_one_length_are_time_limits():
    assert read_log(layout("limit", "sp"))


def test_lost_rows_are_no_restarts():
    log = layout("limit", "sp truncated")
    lost = (np.random.default_rng(0).random(len(log)) < 0.05) & ~log.truncated
    assert read_log(log[~lost])


def test_an_id_may_hold_several_episodes():
    log = layout("ends", "episode terminated")
    assert read_log(log.assign(episode=log.episode // 3))


def test_a_column_t_that_counts_no_steps_is_no_evidence():
    log = layout("ends", "sp", "shuffled")
    assert read_log(log.assign(t=np.random.default_rng(0).integers(9, size=len(log))))


def get_expected_refusal(world, names, order):
    """What `evaluate` must say to refuse a layout with a step column; None if it must be right."""
    if "episode" in names and order in ("reversed", "shuffled"):
        return "sort by episode and step"
    # Without ids, nothing says which rows of a reordered log belong to one episode.
    if "episode" not in names and order != "as run":
        return "more than one way"
    # With no flag, last rows that have next states are time limits, which must be of one length.
    is_ambiguous = "sp" in names and "terminated" not in names and world != "limit"
    return "episode_end" if is_ambiguous else None


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_a_log_with_a_step_column_is_right_wherever_its_episodes_can_be_told(world):
    options = ["", "episode"], ["", "sp"], ["", "terminated", "terminated truncated"], ORDERS
    for *columns, order in itertools.product(*options):
        names = " ".join(["step", *columns])
        log, refusal = layout(world, names, order), get_expected_refusal(world, names, order)
        evaluate = functools.partial(
            js.evaluate, log, discount=DISCOUNT, policy=lambda _: POLICY, num_resamples=40
        )
        if refusal:
            with pytest.raises(ValueError, match=refusal):
                evaluate()
            continue
        found = evaluate()
        assert found.reliable, (names, order)
        assert found.interval[0] < true_value(world) < found.interval[1], (names, order)


@pytest.mark.filterwarnings("error")
def test_a_log_of_one_row_has_no_breaks():
    assert read_log(layout("ends", "sp").head(1))


def sticky_walk(numeric, row_count=2000):
    """One run without next states, whose state seldom changes."""
    random = np.random.default_rng(0)
    state = random.integers(4, size=row_count)[np.cumsum(random.random(row_count) < 0.05)]
    noise = random.random(row_count) if numeric else 0
    return pd.DataFrame({"s": state + noise, "a": random.integers(2, size=row_count), "r": state})


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("end_rate", [0, 0.05])
def test_the_order_of_rows_without_next_states_must_show(numeric, end_rate):
    log = sticky_walk(numeric).assign(done=np.random.default_rng(1).random(2000) < end_rate)
    shuffled = log.sample(frac=1, random_state=0).reset_index()
    assert "shuffled" in get_refusal(shuffled.drop(columns="index"))
    assert read_log(shuffled, columns={"time": None}).log.reward.tolist() == shuffled.r.tolist()
    restored = read_log(shuffled, columns={"time": "index"}).log
    assert episode_rewards(restored) == episode_rewards(read_log(log).log)


def episode_rewards(log):
    """Each reward beside that of the next step."""
    return sorted(zip(log.reward, log.reward[log.successor] * (log.successor >= 0), strict=True))


@pytest.mark.parametrize("names", ["sp", "episode sp terminated"])
def test_next_states_that_repeat_the_states_are_not_blamed_on_shuffling(names):
    log = layout("ends", names)
    with pytest.raises(ValueError, match="each next state equals the state of its row") as caught:
        read_log(log.assign(sp=log.s))
    assert "shuffled" not in str(caught.value)
