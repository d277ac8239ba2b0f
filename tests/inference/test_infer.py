"""Misspelt labels, rare classes, and columns that give the answer away."""

import random

import pandas as pd
import pytest

from tallybayes.inference.infer import lookalikes


@pytest.fixture
def notes(cli, tmp_path, request):
    def run(command, columns):
        pd.DataFrame(columns).to_csv(path := tmp_path / "t.csv", index=False)
        if command == "evaluate":
            return cli("evaluate", path, "--label", "y").err
        rig = request.getfixturevalue("real_rig")()
        return cli("create", rig.model, "--from", path, "--label", "y", "--redis", rig.url).err

    return run


def test_lookalikes():
    strays = {"refund.": "refund", "ｒｅｆｕｎｄ": "refund", "refnud": "refund"}
    strays |= {"acount": "account", "log-in": "login", "ok,": "ok"}
    counts = dict.fromkeys(strays, 2) | dict.fromkeys(strays.values(), 50)
    assert lookalikes(counts) == strays


@pytest.mark.parametrize(
    "counts",
    [
        {"A+": 90, "A-": 2, "A": 2},
        {"1": 90, "-1": 2},
        {"level 1": 90, "level 2": 2},
        {"<=50K": 90, ">50K": 2},
        {"spam": 90, "ham": 2},
        {"lower": 50, "tower": 40},
    ],
)
def test_classes_that_differ_on_purpose(counts):
    assert lookalikes(counts) == {}


@pytest.mark.parametrize("command", ["evaluate", "create"])
def test_a_misspelt_label_and_a_rare_class(notes, command):
    said = notes(command, {"x": ["a", "b"] * 50, "y": ["honest"] * 95 + ["fraud"] * 4 + ["honst"]})
    assert "'honst' (1) looks like 'honest' (95)" in said
    assert "'fraud' is rare (4.00%), so accuracy misleads" in said
    assert "`positive`" in said


@pytest.mark.parametrize("command", ["evaluate", "create"])
def test_columns_that_leak(notes, command):
    chance = random.Random(0)
    y = [chance.random() < 0.2 for _ in range(500)]
    honest = {"y": y, "calls": [chance.gauss(2 * left, 1) for left in y]}
    scores = [abs(left - chance.random() / 100) for left in y]
    leaking = {"p": scores, "q": [1 - score for score in scores]}
    assert "'p' and 'q' may leak the answer" in notes(command, honest | leaking)
    reasons = {"reason": [chance.choice("ab") if left else None for left in y]}
    assert "'reason' may leak" in notes(command, honest | reasons)
    assert "leak" not in notes(command, honest | {"noise": [n % 3 for n in range(500)]})


def test_no_leak_where_the_other_columns_do_as_well(notes):
    y = ["ab"[n % 2] for n in range(100)]
    columns = {"y": y, "x": [2 * c for c in y], "text": [f"it is {c} or {c}{c}" for c in y]}
    assert "may leak" not in notes("evaluate", columns)


def test_a_column_that_is_merely_good_is_no_leak(notes):
    y = ["abc"[n % 3] for n in range(600)]
    queues = [f"queue {'a' if n % 19 == 0 else label}" for n, label in enumerate(y)]
    columns = {"y": y, "queue": queues, "shift": [n % 2 for n in range(600)]}
    assert "may leak" not in notes("evaluate", columns)
    codes = {"code": ["abc".index(label) for label in y]}
    assert "'code' may leak" in notes("evaluate", columns | codes)


def test_a_category_in_two_spellings(notes):
    plans = ["free", "tree"] * 20 + ["free.", "ｆｒｅｅ"]
    said = notes("evaluate", {"plan": plans, "y": ["a", "b", "b"] * 14})
    assert "in 'plan', 'free.' looks like 'free', and counts apart (1 more" in said
