"""The reader holds its episodes against the columns that it does not use, whatever their names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from logs_reference import get_refusal
from optional import import_or_skip

import jaxstab as js
from jaxstab.log_io.reading import read_log

CASES = Path(__file__).parent / "cases"


def walk(seed=0, episodes=60, limit=6):
    """A walk from state 0 that ends at random or at a time limit, with the whole truth."""
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state = 0
        for step in range(limit):
            after, over = int(random.integers(1, 6)), random.random() < 0.2
            cut = not over and step == limit - 1
            action, reward = random.integers(2), random.normal()
            rows.append((1000 + 7 * episode, step, state, action, reward, after, over, cut))
            state = after
            if over:
                break
    log = pd.DataFrame(rows, columns=["who", "n", "s", "a", "r", "sp", "over", "cut"])
    when = pd.Timestamp("2024-01-05") + pd.to_timedelta(9 * np.arange(len(log)), "h")
    return log.assign(end=log.over | log.cut, first=log.n == 0, when=when, go=0.99 * ~log.over)


LOG = walk()
TRUTH = sorted(LOG.groupby("who").r.apply(list))


def table(names, log=LOG):
    """The state, action and reward, and the columns `names`, of which old=new is renamed."""
    pairs = [name.split("=") for name in ["s", "a", "r", *names.split()]]
    return pd.DataFrame({pair[-1]: log[pair[0]].to_numpy() for pair in pairs})


def episodes(reading):
    """Each episode's rewards, by following the transitions from its start."""
    log, found = reading.log, []
    for i in log.starts:
        found.append([])
        while i >= 0:
            found[-1].append(log.reward[i])
            i = log.successor[i]
    return sorted(found)


@pytest.mark.parametrize(
    ("name", "options", "value"),
    [
        ("stay_id.csv", {"discount": 0.99}, 0.495),
        ("episode_terminals.h5", {}, 0.45),
        ("discount_column.csv", {}, 0.9),
        ("done_includes_limit.csv", {}, 10),
        ("padded.csv", {}, 0.9),
        ("newest_first.csv", {"discount": 0.5, "episode_end": "terminated"}, 0.5),
        ("two_text_states.csv", {}, 2.8),
        ("mixed_missing.csv", {"discount": 1, "columns": {"state": ["lactate", "unit"]}}, 0.75),
        ("bandit.csv", {"discount": 0, "policy": "uniform"}, 2 / 3),
        ("per_episode_arrays.h5", {}, 0.9),
        ("batches.json", {}, 0.9),
        ("parts", {}, 0.81),
        ("minari_text", {}, 0.9),
    ],
)
def test_cases(name, options, value):
    if not name.endswith((".csv", ".json")):
        import_or_skip("pyarrow" if name == "parts" else "h5py")
    options = {"discount": 0.9, "policy": "logged", "num_resamples": 40} | options
    assert js.evaluate(CASES / name, **options).value == pytest.approx(value)


@pytest.mark.parametrize(
    ("names", "evidence"),
    [
        ("n=step", "step"),
        ("who=hadm n=bloc", "hadm"),
        ("who sp", "who"),
        ("n sp", "n"),
        ("end=x sp", "x"),
        ("first=x sp", "x"),
        ("who=patient_id over=done", "patient_id"),
        ("n over=done", "n"),
        ("end=x over=done", "x"),
        ("cut=x over=done sp", "x"),
        ("first=episode_starts", "episode_starts"),
    ],
)
def test_plain_ends_are_used(names, evidence):
    options = {"episode_end": "terminated"} if "sp" in names and "done" not in names else {}
    reading = read_log(table(names), **options)
    assert episodes(reading) == TRUTH
    assert repr(evidence) in reading.notes[0]
    assert episodes(read_log(table(names), columns={"episode": None, "time": None})) != TRUTH


@pytest.mark.parametrize(
    ("names", "column", "role"),
    [
        ("who", "who", "episode"),
        ("who over=done", "who", "episode"),
        ("n", "n", "step"),
        ("end=x", "x", "terminated"),
        ("cut=x over=done", "x", "truncated"),
    ],
)
def test_likely_ends_name_their_column_and_option(names, column, role):
    message = get_refusal(table(names))
    assert repr(column) in message and f"--{role}" in message
    settled = read_log(table(names), columns={role: column})
    assert episodes(settled) == TRUTH
    assert read_log(table(names), columns={"episode": None})


def with_innocents(log, seed):
    random, i = np.random.default_rng(seed), np.arange(len(log))
    return log.assign(
        row=i,
        hour=i % 24,
        weekday=i // 24 % 7,
        midnight=i % 24 == 23,
        epsilon=0.999**i,
        age=random.integers(20, 90, len(i)),
        coin=random.random(len(i)) < 0.5,
        rare=random.random(len(i)) < 0.03,
        dose=random.poisson(0.3, len(i)),
        ward=random.choice(["icu", "east", "west"], len(i)),
        remark=np.where(random.random(len(i)) < 0.1, "seen", None),
        gained=log.r > 0,
        logged_at=pd.Timestamp("2024-01-01") + pd.to_timedelta(i, "h"),
        site="A",
        last=random.integers(2, size=len(i)),
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "names",
    [
        "who=episode",
        "who=episode over=done sp n first",
        "end=done",
        "end=done sp",
        "end=done who n",
        "over=terminated cut=truncated end=x",
        "",
    ],
)
def test_innocent_columns_change_nothing(names, seed):
    log = walk(seed)
    if not names:
        log = log.assign(s=np.random.default_rng(seed).integers(2, size=len(log)).cumsum() % 5)
    plain, cluttered = (
        read_log(x) for x in (table(names, log), with_innocents(table(names, log), seed))
    )
    assert len(cluttered.notes) == len(plain.notes)
    np.testing.assert_equal(vars(cluttered.log), vars(plain.log))


def test_coarser_and_finer_columns_are_no_episodes():
    streak = LOG.groupby(((LOG.a == 1) | LOG["first"]).cumsum()).cumcount()
    more = {"user_id": LOG.who // 21, "epoch": LOG.index // 50, "left": 6 - LOG.n}
    for log in (table("end=done").assign(**more), table("who=episode").assign(**more, x=streak)):
        reading = read_log(log)
        assert episodes(reading) == TRUTH


def test_a_zero_that_marks_terminations():
    reading = read_log(table("who=episode sp go=discount"))
    assert reading.log.terminated.tolist() == LOG.over.tolist()
    message = get_refusal(table("who=episode sp go=g"))
    assert "'g'" in message and "--terminated" in message
    # A wrapper that resets at once hides the ends from the next states.
    wrapped = pd.read_csv(CASES / "discount_column.csv").rename(columns={"discount": "g"})
    assert "'g'" in get_refusal(wrapped)


@pytest.mark.parametrize("names", ["who=episode", "who=episode sp", "end=done", "end=done sp"])
@pytest.mark.parametrize("rate", [0.1, 1])
def test_a_discount_on_the_price_ends_nothing(names, rate):
    log, options = table(names), {"episode_end": "terminated"}
    priced = read_log(log.assign(discount=rate * (LOG.r > -1)), **options)
    np.testing.assert_equal(vars(priced.log), vars(read_log(log, **options).log))
    assert "Column 'discount' was not used" in priced.notes[-1]


def test_a_column_that_tells_one_kind_of_end_from_another():
    for flag in ("over=x", "cut=x"):
        assert "'x'" in get_refusal(table("who=episode " + flag))
        assert read_log(table("who=episode " + flag), episode_end="terminated")
    outcome = read_log(table("who=episode").assign(died=LOG.end & (LOG.r > 0)))
    assert "'died'" in outcome.notes[0]


def test_skipped_steps_are_refused():
    log = table("who=episode n=step end=done", LOG[(LOG.n != 3) | LOG.end])
    assert "skips steps in 22 places" in get_refusal(log)
    assert len(read_log(log, columns={"step": None}).log.row) == len(log)


def test_a_done_that_fires_at_the_time_limit():
    reading = read_log(table("end=dones cut=timeouts"))
    assert reading.log.terminated.tolist() == LOG.over.tolist()
    assert reading.log.truncated.tolist() == LOG.cut.tolist()
    for names, column in [
        ("end=done cut=x", "x"),
        ("end=done go=x", "x"),
        ("end=terminated cut=truncated", "truncated"),
    ]:
        message = get_refusal(table(names))
        assert repr(column) in message and "--ended" in message
        assert read_log(table(names), columns={"truncated": None})
    settled = read_log(table("end=done cut=x"), columns={"ended": "done", "truncated": "x"})
    assert settled.log.terminated.tolist() == LOG.over.tolist()
    won = table("end=done").assign(won=LOG.end & (LOG.r > 0))
    assert read_log(won)


def padded(**fill):
    full = pd.MultiIndex.from_product([LOG.who.unique(), range(8)], names=["who", "n"])
    return (
        LOG.set_index(["who", "n"])[["s", "a", "r", "end"]]
        .astype(float)
        .reindex(full)
        .fillna(fill)
        .reset_index()
    )


@pytest.mark.parametrize("names", ["who=episode end=done", "who end=done", "n end=done"])
def test_padding_is_dropped(names):
    fills = [{"s": 0, "a": -1, "r": 0, "end": 1}, {"end": 1}]
    for fill in fills + [{"s": 0, "a": 0, "r": 0, "end": 0}] * ("episode" in names):
        reading = read_log(table(names, padded(**fill)))
        assert episodes(reading) == TRUTH
        assert reading.log.actions.tolist() == ["0", "1"]
        assert reading.source.locate_row(reading.log.row[reading.log.starts[1]]) == "index 8"
    message = get_refusal(table(names, padded(s=0, a=0, r=1, end=1)))
    assert "still on" in message


def test_a_flag_that_stays_on_with_no_episode_column():
    message = get_refusal(table("end=done", padded(s=0, a=0, r=0, end=1)))
    assert "'done' stays on" in message


@pytest.mark.parametrize("written", [None, "%Y-%m-%dT%H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
@pytest.mark.parametrize(
    "names", ["who=episode when=x", "end=done when=x", "who=episode over=done when=x"]
)
def test_newest_first(names, written):
    log = LOG.assign(when=LOG.when.dt.strftime(written)) if written else LOG
    reading = read_log(table(names, log[::-1]))
    assert episodes(reading) == TRUTH
    assert "'x' runs backward" in reading.notes[0]
    assert episodes(read_log(table(names, log))) == TRUTH


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("when=x", "shuffled"),
        ("n=x", "shuffled"),
        ("n=x", "reversed"),
        ("n=x end=done", "reversed"),
    ],
)
def test_rows_out_of_order(names, rows):
    log = table(
        "who=episode " + names,
        LOG[::-1] if rows == "reversed" else LOG.sample(frac=1, random_state=0),
    )
    assert "--time" in get_refusal(log)
    settled = read_log(log, columns={"time": "x"})
    assert episodes(settled) == TRUTH


def test_dates_whose_order_is_in_doubt_are_refused():
    log = table("who=episode", LOG[:2]).assign(episode=0, x=["01/02/2024", "02/01/2024"])
    with pytest.raises(ValueError, match="day or the month first"):
        read_log(log, columns={"time": "x"})


def test_shuffled_transitions_are_refused():
    message = get_refusal(table("end=done sp", LOG.sample(frac=1, random_state=0)))
    assert "shuffled" in message


def test_interleaved_runs():
    log = LOG.assign(lane=LOG.who % 3)
    log = log.iloc[np.lexsort((log.lane, log.groupby("lane").cumcount()))]
    for names in ("lane end=done sp", "lane end=done n=step", "who end=done n=t"):
        reading = read_log(table(names, log))
        assert episodes(reading) == TRUTH
    for names, column in (("lane end=done n", "lane"), ("who end=done", "who")):
        assert repr(column) in get_refusal(table(names, log))


def test_episode_numbers_that_come_up_again():
    log = LOG.assign(run=LOG.who // 1200, who=LOG.groupby(LOG.who // 1200).who.rank("dense"))
    assert "'run'" in get_refusal(table("who=episode run", log))
    assert episodes(read_log(table("who=episode n=step", log))) == TRUTH
