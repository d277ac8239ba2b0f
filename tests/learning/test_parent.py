import math
import random

import numpy as np
import pytest

from support.family import CHILD, OURS, PARENT, customer_rows, parent_rows, unlabelled
from support.rig import assert_same_counters
from tallybayes import Model, Spec, SpecError

ASKED = unlabelled(TESTED := customer_rows(300, seed=2))


@pytest.fixture
def parent():
    model = Model(PARENT)
    model.learn_many(parent_rows())
    return model


def taught(rows, parent=None, spec=CHILD):
    model = Model(spec, parent=parent)
    model.learn_many(rows)
    return model


def accuracy(model):
    return np.mean([a == r["y"] for a, r in zip(model.predict_many(ASKED), TESTED, strict=True)])


def test_with_no_label_it_gives_the_parents_answer(parent):
    child = Model(CHILD, parent=parent)
    for row in ASKED[:20]:
        ours, theirs = child.predict(row), parent.predict(row)
        assert (ours.status, ours.label, ours.events, ours.ignored) == ("ok", theirs.label, 0, [])
        assert ours.probabilities == pytest.approx(theirs.probabilities)


def test_a_worked_example():
    spec = Spec.of({"label": "y", "features": {"x": "categorical"}})
    parent = taught([("u", "a")] * 3 + [("v", "b")], spec=spec)  # P(a | u) = 36 / 41
    child = taught([("u", "k"), ("u", "k"), ("v", "b")], parent, spec)  # P(k | u) = 9 / 11
    novel = 2 / 4
    a, b = 36 / 41 * (0.5 * 2 / (6 * 0.75) + novel), 5 / 41 * (0.5 * 2 / (6 * 0.25) + novel)
    via = np.array([a * 0.5 / 2.5, b * 1.5 / 1.5, a * 2 / 2.5]) / (a + b)
    say = 1 / (1 + 3 / 200)
    odds = via ** (0.6 * say) * (0.5 * np.array([0, 2, 9]) / 11 + 0.5 * via) ** (1 - 0.4 * say)
    assert child.predict_proba_one(["u"]) == pytest.approx(
        dict(zip("abk", odds / odds.sum(), strict=True))
    )


def test_it_learns_what_the_answers_mean_and_is_never_worse(parent):
    few, many = customer_rows(25), customer_rows(1000)
    assert accuracy(taught(few, parent)) > accuracy(taught(few)) + 0.15
    assert accuracy(taught(many, parent)) >= accuracy(taught(many)) - 0.005


def test_it_outgrows_a_parent_that_knows_nothing():
    chance, rows = random.Random(0), customer_rows(3000)
    noise = taught([r | {"topic": chance.choice("ab")} for r in parent_rows()], spec=PARENT)
    both = (taught(rows, each).predict_proba_many(ASKED) for each in (noise, None))
    gaps = [abs(one[k] - other[k]) for one, other in zip(*both, strict=True) for k in other]
    assert np.mean(gaps) < 0.01


def test_rows_learned_without_the_parent_are_not_overruled_by_it(parent, tmp_path):
    (alone := taught(customer_rows(200))).save(tmp_path / "m.json")
    assert accuracy(Model.load(tmp_path / "m.json", parent=parent)) >= accuracy(alone) - 0.005


def test_the_child_follows_the_parent_and_never_teaches_it(parent):
    before, child = taught(parent_rows(), spec=PARENT), taught(customer_rows(10), parent)
    assert_same_counters(parent._classifier, before._classifier)
    parent.learn_many([{"text": "zzzz yyyy", "topic": "New"}] * 30)
    assert child.predict_one({"text": "zzzz yyyy"}) == "New"


@pytest.mark.parametrize(
    "limit", [{"classes": ["Spam", "login"]}, {"prior": {"spam": 1, "login": 1}}]
)
def test_the_listed_classes_limit_the_answers(parent, limit):
    child = Model(CHILD.but(**limit), parent=parent)
    answers = [*child.predict_proba_many(ASKED), child.predict_proba_one(ASKED[0])]
    assert {name.lower() for each in answers for name in each} == {"spam", "login"}
    assert [sum(each.values()) for each in answers] == pytest.approx([1] * len(answers))


@pytest.mark.parametrize("rows", [0, 1, 2, 150])
@pytest.mark.parametrize("settings", [{}, {"adaptive": True}, {"precision": 0.8}], ids=str)
def test_one_row_and_many_agree(parent, rows, settings):
    spec, rows = CHILD.but(**settings), customer_rows(rows)
    child, by_row = taught(rows, parent, spec), Model(spec, parent=parent)
    for row in rows:
        by_row.learn_one(row, row["y"])
    assert_same_counters(child._classifier, by_row._classifier)
    for row in [*ASKED[:10], {}, {"text": "qqqq"}, {"plan": "b"}, ASKED[0] | {"plan": [1]}]:
        many, one = child.predict(row), by_row._answer(row)
        assert (one.status, one.label, one.ignored) == (many.status, many.label, many.ignored)
        assert one.probabilities == pytest.approx(many.probabilities, abs=1e-6)


def test_a_batch_scores_each_row_as_if_the_earlier_ones_were_learned(parent):
    rows, child, losses = customer_rows(300), Model(CHILD, parent=parent), []
    outcomes = child._classifier.test_then_tally(child._events.parse(rows).batch).outcomes
    for row in rows:
        losses.append(-math.log(max(child.predict_proba_one(row).get(row["y"], 0), 1e-6)))
        child.learn_one(row, row["y"])
    assert outcomes["loss"] == pytest.approx(losses, abs=1e-6)


@pytest.mark.parametrize("rows", [0, 30])
def test_an_explanation_has_one_term_for_the_parent_and_none_of_its_tokens(parent, rows):
    child, alone = taught(customer_rows(rows), parent), taught(customer_rows(rows))
    answer = child.predict(ASKED[0], explain=True)
    found, plain = answer.explanation, alone.predict(ASKED[0], explain=True).explanation
    assert [*found["features"]] == [*(plain["features"] if rows else ()), "_parent"]
    assert {n: [*t] for n, t in found["tokens"].items()} == {
        n: [*t] for n, t in (plain["tokens"] if rows else {}).items()
    }
    for label, p in answer.probabilities.items():
        total = found["prior"][label] + sum(term[label] for term in found["features"].values())
        assert total == pytest.approx(found["score"][label]) == pytest.approx(math.log(p))


def test_the_childs_terms_do_not_speak_for_a_class_that_it_has_never_seen():
    spec = Spec.of({"label": "y", "features": {"x": "text"}})
    parent = taught([("red", "a"), ("blue", "b"), ("green", "c")], spec=spec)
    child = taught([("red", "a"), ("red", "a"), ("blue", "b")], parent, spec)
    found = child.predict(["red"], explain=True).explanation
    for term in found["prior"], found["features"]["x"], found["tokens"]["x"]["red"]:
        assert term["a"] > term["c"] == pytest.approx((term["a"] + term["b"]) / 2)


def test_the_parent_is_not_shown_the_childs_label():
    spec = Spec.of({"label": "topic", "features": {"y": "categorical"}})
    parent = taught([{"y": y, "topic": y} for y in OURS.values()], spec=spec)
    assert not len(taught(customer_rows(20), parent)._classifier.state.parent_counts)


def test_what_makes_no_sense_is_refused(parent):
    with pytest.raises(SpecError, match="one level deep"):
        Model(CHILD, parent=Model(CHILD, parent=parent))
    with pytest.raises(SpecError, match="case_sensitive"):
        Model(CHILD, parent=Model(PARENT.but(case_sensitive=True)))
    with pytest.raises(SpecError, match="it is multilabel"):
        Model(CHILD, parent=Model(PARENT.but(multilabel=True)))
    with pytest.raises(SpecError, match="multilabel model cannot have a parent"):
        Model(CHILD.but(multilabel=True), parent=parent)
    with pytest.raises(SpecError, match="must be a Model"):
        Model(CHILD, parent="all")
    with pytest.raises(SpecError, match="no model name"):
        CHILD.but(parent="tenant-*")
