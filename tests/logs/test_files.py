"""No output replaces an input, and a saved policy is read back as it was learned."""

import os

import numpy as np
import pandas as pd
import pytest

import jaxstab as js
from jaxstab import cli

LOG = pd.DataFrame({"s": "é", "a": ["café", "thé"] * 100, "r": [1.1, 0.25] * 100, "done": 1})


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "_use_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    LOG.to_csv("mine.csv", index=False)
    (tmp_path / "parts").mkdir()
    for i in range(2):
        LOG.to_json(f"parts/{i}.jsonl", orient="records", lines=True)
    for name in ("policy.csv", "policy.png"):
        (tmp_path / name).write_text("state,action\né,café\n", "utf-8")
    os.link("mine.csv", "hard.csv")
    os.link("parts/1.jsonl", "part.csv")
    os.symlink("mine.csv", "soft.csv")
    os.symlink("new.png", "ahead.csv")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("improve parts --out parts/0.jsonl", "a part of the log"),
        ("improve parts --out part.csv", "a part of the log"),
        ("improve parts --out parts/2.jsonl", "would become a part of the log"),
        ("improve mine.csv --out hard.csv", "the log itself"),
        ("improve mine.csv --out soft.csv", "the log itself"),
        ("improve ~/mine.csv --out mine.csv", "the log itself"),
        ("improve mine.csv --out ~/mine.csv", "the log itself"),
        ("improve mine.csv --out new.png --figure new", "the file of --figure"),
        ("improve mine.csv --out ahead.csv --figure new.png", "the file of --figure"),
        ("evaluate mine.csv --policy policy.png --figure policy", "the policy itself"),
        ("evaluate mine.csv --policy ~/policy.csv --values policy.csv", "the policy itself"),
        ("evaluate mine.csv --policy logged --values a.csv --transitions a.csv", "of --values"),
        ("certify mine.csv --policy ~/policy.png --figure policy.png", "the policy itself"),
        ("compare mine.csv --policy logged policy.png --figure policy.", "the policy itself"),
    ],
)
def test_no_output_is_an_input_or_another_output(home, capsys, command, message):
    def files():
        return {x: x.read_bytes() for x in home.rglob("*") if x.is_file()}

    before = files()
    assert cli.main([*command.split(), "--discount", "1"]) == 2
    assert message in capsys.readouterr().err
    assert files() == before


def test_a_policy_may_be_saved_beside_the_parts_but_not_over_them(home):
    learned = js.improve("~/parts", discount=1, num_resamples=40)
    for _ in range(2):
        learned.save("parts/policy.csv")
    with pytest.raises(ValueError, match="a part of the log"):
        learned.save("parts/0.jsonl")
    assert js.evaluate("parts", discount=1, policy="parts/policy.csv").value == pytest.approx(1.1)


@pytest.mark.parametrize("states", ["é", np.linspace(1, 2, 200)], ids=["ids", "numbers"])
@pytest.mark.parametrize(
    "options",
    [{"encoding": "cp1252"}, {"encoding": "utf-16"}, {"decimal": ","}],
    ids=lambda x: next(iter(x.values())),
)
def test_a_saved_policy_is_read_back_with_the_log_s_options(home, options, states):
    # The third action is too rare to judge, so it keeps a share with a decimal mark in it.
    log = LOG.assign(s=states, a=LOG.a.mask(LOG.index % 17 == 0, "eau"))
    log.to_csv("log.csv", index=False, sep=";", **options)
    learned = js.improve("log.csv", discount=1, num_resamples=40, **options)
    learned.save("saved.csv")
    held, read = (
        js.evaluate("log.csv", discount=1, policy=x, num_resamples=40, **options).value
        for x in (learned.policy, "saved.csv")
    )
    assert read == pytest.approx(held) and held > 0.9


def test_a_policy_may_be_in_the_log_s_encoding_or_in_utf_8(home):
    LOG.assign(s=0).to_csv("log.csv", index=False, encoding="cp1252")
    text = "state,action,probability\n0,café,0.5\n0,eau,0.5\n"
    options = {"discount": 1, "policy": "p.csv", "encoding": "cp1252"}
    for encoding in ("cp1252", "utf-8"):
        (home / "p.csv").write_text(text, encoding)
        assert js.evaluate("log.csv", **options).value == pytest.approx(1.1)
