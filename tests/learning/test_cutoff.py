"""A target precision, and `min_events`, in process."""

import base64
import math
import random
import struct

import numpy as np
import pytest

from support.data import COLOR, T, overlapping
from support.rig import as_spec
from tallybayes import Model, SpecError
from tallybayes.counts.tally import Tally
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.learning.cutoff import (
    CHECK,
    Check,
    CheckWindow,
    Claims,
    Estimate,
    Label,
    find_cutoff,
    is_drawn,
    served_check,
)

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
    assert len(classifier.parameters) <= 12
    before = classifier.decision.cutoff
    classifier.configure(classifier.spec.but(precision=0.95))
    assert before < classifier.decision.cutoff < math.inf
    window = CheckWindow(classifier.spec.but(positive="A"), classifier.parameters)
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
    assert sum(is_drawn(f"T{n}", 0.1, b"audit") for n in range(10_000)) == pytest.approx(
        1000, abs=90
    )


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


def test_without_a_positive_class_an_answer_under_one_half_is_never_ok():
    model = Model(as_spec({**COLOR, "precision": 0.9}))
    sure = [{"color": color, "y": color} for color in "abc"] * 10
    model.learn_many((sure + [{"color": "grey", "y": y} for y in "abc"]) * 20)
    answers = [model.predict([color]) for color in ("a", "grey")]
    assert [answer.status for answer in answers] == ["ok", "inconclusive"]
    assert max(answers[1].probabilities.values()) < 0.5


def test_the_interval_is_wilsons():
    assert Estimate.of(0.9, 100) == pytest.approx((0.9, 0.8256, 0.9448), abs=1e-4)


def test_checks_that_format_2_stored_give_their_cutoff_and_take_more():
    stored = [(3.0, 1.0, True, True)] * 30 + [(1.0, 1.0, False, False)] * 10
    cells = (b"".join(struct.pack("<ff??", *c) for c in stored[at : at + 32]) for at in (0, 32))
    parameters = {f"checks:{n}": base64.b64encode(cell).decode() for n, cell in enumerate(cells)}
    parameters["checks"] = (
        '{"positive": "", "first_block": 0, "count": 40, "right": 9, "accepted": 9}'
    )
    classifier = new_classifier(spec := as_spec(NUMBERS | {"precision": 0.95}))
    classifier.add(Tally(parameters=parameters))
    assert (classifier.decision.cutoff, CheckWindow(spec, parameters).estimate.precision) == (3, 1)
    classifier.learn(Schema(spec, labelled=True).parse(overlapping(20)).batch)
    checks = CheckWindow(spec, classifier.parameters).checks
    assert [check[:4] for check in checks[:40].tolist()] == stored
    assert len(checks) > 50


def follow(spec, labels, size):
    """From (whether it is a correction, label). Returns the parameter cells."""
    parameters = {}
    for start in range(0, len(labels), size):
        window, rows = CheckWindow(spec, parameters), 0
        for corrects, label in labels[start : start + size]:
            if corrects:
                window.corrections[rows].append(label)
            else:
                window.labels[rows], rows = label, rows + 1
        zeros, yes = np.zeros(rows, int), np.ones(rows, bool)
        window.follow(["a"], zeros, yes, Claims(zeros, zeros, yes, yes))
        parameters = {name: cell for name, cell in (parameters | window.cells()).items() if cell}
    return parameters


@pytest.mark.parametrize("settings", [{}, {"default_label": "b", "default_after": "1s"}])
def test_corrections_and_early_labels_do_not_depend_on_the_batches(settings):
    spec = as_spec(NUMBERS | {"precision": 0.8, "id_field": "id", "window": 100} | settings)
    chance, turns, final = random.Random(0), [], {}
    for n in range(1, 400):
        odds, time = chance.uniform(0, 5), 0
        for at, name in enumerate(chance.choices("ab", [2 * odds, 1], k=chance.randint(1, 3))):
            by_default, time = n == 399 or (not at and name == "b"), time + chance.randrange(30)
            check = served_check(spec, "a", "o", odds, 1, name)
            label = Label(str(n), name, check, n * 10**7, by_default)
            turns.append((n + 100 if by_default else n + 100 * (at > 0) + time, bool(at), label))
            final[np.float32(odds)] = name == "a"
    labels = [turn[1:] for turn in sorted(turns, key=lambda turn: turn[0])]
    parameters = follow(spec, labels, len(labels))
    assert follow(spec, labels, 1) == follow(spec, labels, 37) == parameters
    checks = CheckWindow(spec, parameters).checks
    assert len(checks) > 100
    assert checks["right"].tolist() == [final[odds] for odds in checks["log_odds"]]


def test_a_correction_counts_though_its_check_has_left_the_window():
    spec = as_spec(NUMBERS | {"precision": 0.8, "id_field": "id", "window": 32})
    right, wrong = (served_check(spec, "a", "o", 3, 1, name) for name in "ab")
    labels = [(False, Label(str(n), "a", right)) for n in range(9000)]
    late = [(True, Label(id, "b", wrong)) for id in ("0", "5000")]
    checks = CheckWindow(spec, follow(spec, labels + late, 10_000)).checks
    assert checks["right"][-3:].tolist() == [True, False, False]
    assert (checks["weight"] == 0).sum() == 1


@pytest.mark.parametrize(("wrong", "estimate"), [(0, 1100 / 1120), (4, 0.6)])
def test_earlier_rows_do_not_outvote_probes_that_contradict_them(wrong, estimate):
    spec = as_spec(NUMBERS | {"precision": 0.95, "id_field": "id", "weights": "equal"})
    earlier = [served_check(spec, "a", "o", 3, 1, name) for name in "a" * 900 + "b" * 20]
    probes = [served_check(spec, "a", "p", 3, 20, "ab"[n < wrong]) for n in range(10)]
    labels = [(False, Label(str(n), "", check)) for n, check in enumerate(earlier + probes)]
    window = CheckWindow(spec, follow(spec, labels, 1000))
    assert window.estimate.precision == pytest.approx(estimate)
