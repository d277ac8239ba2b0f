"""A target precision, and `min_events`, in process."""

import math

import numpy as np
import pytest

from support.data import COLOR, T, overlapping
from support.rig import as_spec
from tallybayes import Model, SpecError
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.learning.cutoff import CHECK, Check, CheckWindow, find_cutoff, is_audited

NUMBERS = {"weights": "equal", "features": {"x": "gaussian", "copy": "gaussian"}}


def train(settings, rows, size=1000):
    classifier = new_classifier(spec := as_spec(NUMBERS | settings))
    schema, found = Schema(spec, labelled=True), []
    for start in range(0, len(rows), size):
        update = classifier.test_then_tally(schema.parse(rows[start : start + size]).batch)
        classifier.add(update.added)
        found.append(update.outcomes)
    return classifier, np.concatenate(found)


def checks(*groups):
    """From (how many, log-odds, right, weight)."""
    rows = [
        Check(odds, weight, right, False) for n, odds, right, weight in groups for _ in range(n)
    ]
    return np.array(rows, CHECK)


@pytest.mark.parametrize(
    ("groups", "cutoff"),
    [
        ([], math.inf),
        ([(19, 3, True, 1)], math.inf),
        ([(20, 3, True, 1), (20, 1, False, 1)], 3),
        ([(100, 3, True, 1), (5, 2, False, 1), (1, 1, True, 1), (20, 0, False, 1)], 1),
        ([(100, 3, True, 1), (5, 2, False, 10)], 3),
        ([(50, 3, True, 1), (50, 3, False, 1)], math.inf),
    ],
    ids=["none", "too few", "just enough", "the largest set", "weights", "ties stay together"],
)
def test_the_cutoff_of_some_checks(groups, cutoff):
    assert find_cutoff(checks(*groups), 0.9) == cutoff


@pytest.mark.parametrize("adaptive", [False, True])
def test_accepted_answers_reach_the_target_though_the_model_is_overconfident(adaptive):
    rows = overlapping(8000)
    outcomes = train({"precision": 0.93, "adaptive": adaptive, "pairs": []}, rows)[1][100:]
    accepted = outcomes[~outcomes["inconclusive"]]
    assert accepted["correct"].mean() == pytest.approx(0.94, abs=0.012)
    assert len(accepted) > 0.25 * len(outcomes)
    fixed = train({"min_confidence": 0.93}, rows)[1]
    assert fixed["correct"][~fixed["inconclusive"]].mean() < 0.925


def test_a_rare_positive_class_is_answered_at_the_target():
    rows = overlapping(60_000, share=0.02, gap=3)
    classifier, outcomes = train({"precision": 0.8, "positive": "B"}, rows)
    flagged = outcomes[outcomes["answer"] == classifier.codes["b"]][10:]
    assert flagged["correct"].mean() == pytest.approx(0.82, abs=0.03)
    assert len(flagged) > 600
    assert not outcomes["inconclusive"][-20_000:].any()


@pytest.mark.parametrize("settings", [{}, {"positive": "B"}, {"window": 70}, {"window": 3000}])
def test_it_does_not_depend_on_the_batches(settings):
    rows, settings = overlapping(400), {"precision": 0.85, **settings}
    (whole, expected), (cut, found) = (train(settings, rows, size) for size in (1000, 7))
    model = Model(whole.spec)
    for row in rows:
        model.learn_one(row, row["y"])
    assert found["inconclusive"].tolist() == expected["inconclusive"].tolist()
    assert 0 < found["inconclusive"].sum() < len(rows)
    assert cut.decision.cutoff == pytest.approx(whole.decision.cutoff)
    many = whole.predict(Schema(whole.spec, labelled=False).parse(rows).batch)[0]
    each = [model.predict(row) for row in rows]
    assert [(a.status, a.label) for a in each] == [
        (many[n].status, many[n].label) for n in range(400)
    ]


def test_the_checks_take_bounded_room_and_a_new_target_holds_at_once():
    classifier, _ = train({"precision": 0.85, "window": 320}, overlapping(5000), 100)
    assert len(classifier.memory) <= 12
    before = classifier.decision.cutoff
    classifier.configure(classifier.spec.but(precision=0.95))
    assert before < classifier.decision.cutoff < math.inf
    window = CheckWindow(classifier.spec.but(positive="A"), classifier.memory)
    assert (window.cutoff, window.summary.count) == (math.inf, 0)


def test_until_there_is_a_cutoff_every_answer_is_inconclusive():
    model = Model(as_spec({**COLOR, "precision": 0.9}))
    model.learn_many(T)
    assert (model.predict(["red"]).status, model.predict_one(["red"])) == ("inconclusive", "A")


def test_a_class_with_too_few_events_is_never_ok():
    model = Model(as_spec({**COLOR, "min_events": 3, "alpha": 0.01}))
    model.learn_many(T)
    assert [model.predict([color]).status for color in ("red", "blue")] == ["ok", "inconclusive"]
    outcomes = train({"min_events": 20}, overlapping(100))[1]
    assert outcomes["inconclusive"][5:20].all()
    assert not outcomes["inconclusive"][70:].any()


def test_the_audited_share():
    assert sum(is_audited(f"T{n}", 0.1) for n in range(10_000)) == pytest.approx(1000, abs=90)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"precision": 1}, "precision"),
        ({"positive": "A", "threshold": 0.5, "precision": 0.9}, "not both"),
        ({"positive": "A"}, "go together"),
        ({"audit": 0.1}, "needs id_field"),
        ({"default_label": "A"}, "go together"),
        ({"default_label": "A", "default_after": "1h"}, "needs id_field"),
        ({"default_label": "A", "default_after": "30d", "id_field": "id"}, r"remember \(30d\)"),
    ],
)
def test_settings_that_do_not_go_together(settings, cause):
    with pytest.raises(SpecError, match=cause):
        as_spec(COLOR | settings)
