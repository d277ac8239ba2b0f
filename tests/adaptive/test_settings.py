"""Adaptive mode beside the rest of the spec: priors, changes of features, and ids."""

import numpy as np
import pytest

from support.adaptive import MIXED, answers, copies, create, mixed, parse, rebuilt, train
from support.rig import spelt
from tallybayes.adaptive import BLEND, recent_rows
from tallybayes.counts.tally import Tally
from tallybayes.data.schema import Schema
from tallybayes.rows.ids import Effects, Ledger, Records
from tallybayes.rows.records import Layout


@pytest.mark.parametrize("settings", [{}, {"prior": "uniform"}, {"alpha": 0}])
def test_explanations_add_up(trained, settings):
    classifier, rows = rebuilt(trained), [*mixed(20, seed=1), {"colour": "unseen"}]
    classifier.configure(trained.spec.but(**settings))
    explanations = list(classifier.explain(parse(classifier.spec, rows)))
    for explanation, expected in zip(explanations, answers(classifier, rows), strict=True):
        score = np.array(list(explanation["score"].values()))
        assert np.exp(score) / np.exp(score).sum() == pytest.approx(expected)
        by_feature = [explanation["prior"], *explanation["features"].values()]
        for terms in (by_feature, explanation["members"].values() or by_feature):
            assert [sum(term[c] or 0 for term in terms) for c in "ABC"] == pytest.approx(score)


def test_prior_threshold_and_confidence_apply_to_the_blend():
    rows = copies(2000, share=0.1)
    classifier = create(dict.fromkeys("abcdefghij", "categorical"), rows)
    train(classifier, rows)
    spec, batch = classifier.spec, parse(classifier.spec, [("True",) * 11])

    def answer(**settings):
        classifier.configure(spec.but(**settings))
        return classifier.predict(batch)[0][0]

    assert answer().probabilities["True"] == pytest.approx(0.08 / 0.26, abs=0.07)
    assert answer(prior="uniform").probabilities["True"] == pytest.approx(0.8, abs=0.07)
    assert answer(prior={"True": 4, "False": 1}).probabilities["True"] > 0.9
    assert (answer().label, answer(positive="True", threshold=0.2).label) == ("False", "True")
    assert (answer().status, answer(min_confidence=0.9).status) == ("ok", "inconclusive")


def test_a_feature_can_be_appended_and_another_disabled(trained):
    classifier = rebuilt(trained)
    features = {**trained.spec.features, "colour": {"kind": "categorical", "enabled": False}}
    classifier.configure(trained.spec.but(features=features | {"hint": "gaussian"}))
    rows = [
        row | {"hint": "ABC".index(row["y"]) + at % 5 / 20} for at, row in enumerate(mixed(600, 2))
    ]
    assert train(classifier, rows)["correct"][-200:].mean() > 0.95
    assert answers(rebuilt(classifier), rows[:20]) == pytest.approx(answers(classifier, rows[:20]))


def settle(classifier, rows, forget=False, learned=None):
    """Apply rows with ids as a trainer does."""
    layout, records = Layout(classifier.spec), Records(learned or {})
    schema = Schema(classifier.spec, labelled=True)
    batch = schema.clean(raw := [schema.columns(rows)]).batch
    ledger = Ledger(classifier, layout, records, effects := Effects())
    assert not ledger.apply(
        batch, layout.rows(raw, batch), ["forget" * forget] * len(rows), [0] * len(rows)
    )
    effects.update.apply_to(classifier)
    return records.learned


@pytest.mark.parametrize("same_batch", [True, False])
def test_a_correction_leaves_all_but_the_blend_as_if_the_row_had_been_right(same_batch):
    rows = [row | {"id": at} for at, row in enumerate(mixed(300))]
    wrong = [row | {"y": "A", "colour": "odd"} if row["id"] % 9 == 2 else row for row in rows]
    right, corrected = (create(MIXED, rows, id_field="id") for _ in range(2))
    settle(right, rows)
    if same_batch:
        settle(corrected, wrong + rows[2::9])
    else:
        learned = settle(corrected, wrong)
        answers(corrected, rows[:5])  # so that it has caches to outgrow
        settle(corrected, rows[2::9], learned=learned)
    corrected.add(Tally(parameters={BLEND: right.parameters[BLEND]}))
    assert corrected.parameters == right.parameters
    assert spelt(corrected.dump()) == spelt(right.dump())
    assert answers(corrected, rows[:30]) == pytest.approx(answers(right, rows[:30]), abs=1e-6)


def test_a_forget_erases_the_row_everywhere():
    rows = [row | {"id": at} for at, row in enumerate(mixed(200))]
    rows[150] |= {"colour": "secret", "y": "Z"}
    classifier = create(MIXED, rows, id_field="id")
    learned = settle(classifier, rows)
    assert recent_rows.key(150) in classifier.parameters
    settle(classifier, [{"id": 150}], forget=True, learned=learned)
    assert recent_rows.key(150) not in classifier.parameters
    assert "secret" not in repr(spelt(classifier.dump()))
    assert (classifier.next_sequence, classifier.classes) == (200, ["a", "b", "c"])
    assert answers(rebuilt(classifier), rows[:20]) == pytest.approx(answers(classifier, rows[:20]))


def test_a_forget_spares_the_row_that_has_taken_over_its_slot():
    rows = [{"x": at % 3, "y": at % 2, "id": at} for at in range(recent_rows.SLOTS + 1)]
    classifier = create({"x": "categorical"}, rows, id_field="id")
    learned = settle(classifier, rows)
    settle(classifier, [{"id": 0}, {"id": 1}], forget=True, learned=learned)
    assert (
        recent_rows.key(0) in classifier.parameters,
        recent_rows.key(1) in classifier.parameters,
    ) == (
        True,
        False,
    )
