"""Learning a policy for states that mix numbers with text and missing cells."""

import numpy as np
import pandas as pd
import pytest

import jaxstab as js

WARDS = ["A+", "A-", "=1+1, east"]


def effect(ward, level):
    """Treating helps on one ward and where the level was not measured, and otherwise harms."""
    return np.where((ward == "A-") | pd.isna(level), 1.0, -1.0)


def clinic(seed, size=4000, wards=WARDS, missing=0.2):
    random = np.random.default_rng(seed)
    ward, action = random.choice(wards, size), random.integers(2, size=size)
    level = np.where(random.random(size) < missing, np.nan, random.normal(120, 15, size))
    reward = action * effect(ward, level) + random.normal(0, 0.3, size)
    return pd.DataFrame({"ward": ward, "level": level, "a": action, "r": reward, "done": 1})


OPTIONS = {"discount": 1, "columns": {"state": ["ward", "level"]}, "num_resamples": 40}


@pytest.fixture(scope="module")
def learned():
    return js.improve(clinic(0), **OPTIONS)


def chances(policy, log):
    cells = log[["ward", "level"]].astype(object).where(log.notna(), None)
    return np.array([policy(state) for state in cells.itertuples(index=False)])


def test_the_policy_uses_the_text_and_the_gaps(learned):
    fresh = clinic(1, 400)
    gains = effect(fresh.ward, fresh.level)
    true_value = np.mean(chances(learned.policy, fresh)[:, 1] * gains)
    assert learned.verdict == "better"
    assert true_value == pytest.approx(np.maximum(gains, 0).mean(), abs=0.02)
    low, high = learned.evaluation.interval
    assert low < 1 - 0.8 * 2 / 3 < high


@pytest.mark.slow
@pytest.mark.parametrize("header", [str, str.upper])
@pytest.mark.parametrize(
    "other", [{}, {"missing": 0}, {"wards": ["A-", "new"]}, {"wards": ["A-"], "missing": 0.5}]
)
def test_the_saved_policy_is_the_same_on_a_log_with_other_texts_and_gaps(
    learned, tmp_path, other, header
):
    learned.save(path := tmp_path / "policy.csv")
    pd.read_csv(path).rename(columns=header).to_csv(path, index=False)
    log = clinic(2, 300, **other)
    log[["p0", "p1"]] = chances(learned.policy, log)
    options = OPTIONS | {"columns": {"state": ["level", "ward"]}, "algorithm": js.LSTD(1e-6)}
    saved, by_row = (js.evaluate(log, policy=x, **options) for x in (path, ["p0", "p1"]))
    assert saved.value == pytest.approx(by_row.value)


def test_other_state_columns_are_refused(learned):
    log = clinic(2, 300).rename(columns={"ward": "unit"})
    with pytest.raises(ValueError, match=r"policy is for .*ward.* state has unit, level"):
        js.evaluate(log, discount=1, policy=learned.policy, columns={"state": ["unit", "level"]})
    for state in [("A+",), ("A+", "high")]:
        with pytest.raises(ValueError, match="ward"):
            learned.policy(state)
