"""Learned feature weights, in process."""

import math
import random

import numpy as np
import pytest

from support.adaptive import answers, copies, parse, rebuilt, train
from support.data import ALL_KINDS, mixed_rows, overlapping
from support.rig import as_spec, assert_same_counters, clean_run
from tallybayes import Model
from tallybayes.factory import new_classifier
from tallybayes.features.base import Feature
from tallybayes.features.categorical import Categorical
from tallybayes.learning.classifier import ModelUpdate
from tallybayes.learning.naive_bayes import Revisions
from tallybayes.learning.weights import WEIGHTS

COPIES = as_spec({"features": dict.fromkeys("abcdefghij", "categorical")})
FEW = as_spec({"features": {k: ALL_KINDS[k] for k in ("categorical", "gaussian", "binned")}})


def trained(spec, rows, size=1000):
    classifier = new_classifier(spec)
    return classifier, train(classifier, rows, size)


def weights(classifier):
    found = classifier.describe(1)
    return {"prior": found["prior_weight"], **found["weights"]}


def outvoted(count, weak, seed=0, rare=0.5):
    """Many copies of a weak column, and one strong column."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        y = chance.random() < rare
        hint, strong = (str(y == (chance.random() < right)) for right in (0.62, 0.95))
        rows.append({f"w{n}": hint for n in range(weak)} | {"strong": strong, "y": str(y)})
    return as_spec({"features": dict.fromkeys([*rows[0]][:-1], "categorical")}), rows


def test_copies_share_one_vote():
    classifier, _ = trained(COPIES, rows := copies(3000))
    assert answers(classifier, rows).max(axis=1) == pytest.approx(0.8, abs=0.03)
    assert weights(classifier)["a"] == pytest.approx(0.1, abs=0.02)
    assert answers(trained(COPIES.but(weights="equal"), rows)[0], rows).max(axis=1).min() > 0.999


@pytest.mark.parametrize("weak", [12, 200])
def test_copies_of_a_weak_column_do_not_outvote_a_strong_one(weak):
    spec, rows = outvoted(1000, weak)
    classifier, outcomes = trained(spec, rows)
    assert outcomes["correct"][200:].mean() > 0.92
    assert outcomes["loss"][700:].mean() < 0.3
    assert len(classifier.parameters[WEIGHTS]) < 40_000
    assert weights(trained(spec, rows, 150)[0]) == pytest.approx(weights(classifier), abs=1e-6)


def test_the_first_hundred_events_are_the_textbooks():
    rows = copies(101)
    learned, equal = (trained(COPIES.but(weights=w), rows)[1]["loss"] for w in ("learned", "equal"))
    assert learned[:100].tolist() == equal[:100].tolist()
    assert learned[100] != pytest.approx(equal[100])


@pytest.mark.parametrize("kind", ["categorical", "gaussian", "binned"])
def test_a_lone_category_or_number_has_nothing_to_weigh(kind):
    spec = as_spec({"features": {kind: ALL_KINDS[kind]}})
    classifier, _ = trained(spec, mixed_rows(150, missing=0, kinds=[kind]))
    assert not classifier.parameters
    assert "weights" not in classifier.describe(1)


@pytest.mark.parametrize("size", [1, 37])
def test_the_batch_size_changes_nothing(size):
    rows = mixed_rows(260, classes=12, kinds=FEW.features)  # classes turn up after the first step
    (whole, expected), (cut, found) = trained(FEW, rows), trained(FEW, rows, size)
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-8)
    assert weights(cut) == pytest.approx(weights(whole), abs=1e-8)
    assert weights(whole)["gaussian"] != 1


@pytest.mark.parametrize(
    ("kinds", "classes", "count", "settings"),
    [
        (ALL_KINDS, 3, 140, {}),
        (FEW.features, 60, 1000, {"prior": "uniform", "alpha": 0}),
        (["categorical", "binned"], 2, 4400, {}),
    ],
    ids=["every kind", "many classes", "sampled rows"],
)
def test_one_row_at_a_time_is_the_same_as_many(kinds, classes, count, settings):
    spec = as_spec({"features": {kind: ALL_KINDS[kind] for kind in kinds}, **settings})
    rows = mixed_rows(count, classes=classes, kinds=kinds)
    one, many = Model(spec), Model(spec)
    many.learn_many(rows)
    for row in rows:
        one.learn_one(row, row["y"])
    for row, expected in zip(rows[:20], many.predict_proba_many(rows[:20]), strict=True):
        assert one.predict_proba_one(row) == pytest.approx(expected, abs=1e-8)


def test_sampling_keeps_a_rare_class_calibrated():
    spec, rows = outvoted(40_000, 3, rare=0.02)
    classifier, _ = trained(spec, rows, 5000)
    assert weights(classifier)["strong"] == pytest.approx(1, abs=0.15)
    assert answers(classifier, rows)[:, 1].mean() == pytest.approx(0.02, rel=0.15)


def test_rows_that_are_only_scored_teach_nothing():
    rows, learn = copies(400), np.arange(400) % 3 > 0
    classifier = new_classifier(COPIES)
    classifier.add(classifier.test_then_tally(parse(COPIES, rows), learn).added)
    alone = trained(COPIES, [row for row, kept in zip(rows, learn, strict=True) if kept])[0]
    assert weights(classifier) == pytest.approx(weights(alone))


def test_of_batches_worked_out_side_by_side_the_last_gives_the_weights():
    classifier, rows = new_classifier(COPIES), copies(6000)
    for start in range(0, 6000, 300):
        batches = (parse(COPIES, rows[at : at + 100]) for at in range(start, start + 300, 100))
        for update in list(map(classifier.test_then_tally, batches)):
            classifier.add(update.added)
    assert_same_counters(classifier, clean_run(COPIES, rows))
    assert answers(classifier, rows).max(axis=1) == pytest.approx(0.8, abs=0.04)


def test_a_sorted_file_keeps_equal_weights_until_mixed_rows_come():
    rows = sorted(copies(3000), key=lambda row: row["y"])
    classifier, _ = trained(COPIES, rows, 700)
    equal = trained(COPIES.but(weights="equal"), rows)[0]
    assert answers(classifier, rows[::99]) == pytest.approx(answers(equal, rows[::99]))
    train(classifier, copies(400))
    assert answers(classifier, rows[::99]).max(axis=1) == pytest.approx(0.8, abs=0.07)


def test_labels_that_come_in_lots_of_one_class_stay_calibrated():
    spec, rows = outvoted(15_000, 3, rare=0.02)
    days = (sorted(rows[at : at + 500], key=lambda row: row["y"]) for at in range(0, 15_000, 500))
    classifier, _ = trained(spec, [row for day in days for row in day], 5000)
    assert answers(classifier, rows)[:, 1].mean() == pytest.approx(0.02, rel=0.2)


def test_a_wild_number_has_no_veto_and_does_not_stop_the_fit():
    spec, rows = outvoted(900, 4)
    spec = spec.but(features=spec.features | {"x": "gaussian"})
    for at, row in enumerate(rows):
        row["x"] = 1e90 if at == 150 else at % 7 * (1 + (row["y"] == "True"))
    classifier, outcomes = trained(spec, rows)
    assert outcomes["correct"][400:].mean() > 0.92
    assert answers(classifier, [row | {"x": -1e99} for row in rows[:9]]).min() > 0


@pytest.mark.parametrize("prior", [None, "uniform", {"C0": 1, "C1": 2, "C2": 30}])
def test_an_explanation_adds_up_to_the_answer(prior):
    kinds = {kind: ALL_KINDS[kind] for kind in ("categorical", "gaussian", "multinomial")}
    model, rows = Model(as_spec({"features": kinds, "prior": prior})), mixed_rows(300, kinds=kinds)
    model.learn_many(rows)
    for row in [*rows[:8], {"gaussian": 500}, {"categorical": "unseen"}]:
        answer = model.predict(row, explain=True)
        found = answer.explanation
        terms = [found["prior"], *found["features"].values()]
        assert found["score"] == pytest.approx({c: sum(t[c] for t in terms) for c in terms[0]})
        odds = {label: math.exp(score) for label, score in found["score"].items()}
        shares = {label: share / sum(odds.values()) for label, share in odds.items()}
        assert shares == pytest.approx(answer.probabilities)
        assert shares == pytest.approx(model.predict_proba_one(row))


def test_a_token_is_explained_with_its_features_weight():
    model = Model(as_spec({"features": dict.fromkeys("ab", ALL_KINDS["multinomial"])}))
    model.learn_many([{key: row[key] for key in "aby"} for row in copies(400)])
    found = model.predict({"a": "true"}, explain=True).explanation
    term, token = found["features"]["a"], found["tokens"]["a"]["true"]
    assert token["True"] - token["False"] == pytest.approx(term["True"] - term["False"])


def test_a_specs_prior_replaces_the_classes_shares_after_weighing():
    rows = copies(600, share=0.2)
    learned, uniform = (trained(COPIES.but(prior=p), rows)[0] for p in ("learned", "uniform"))
    assert weights(uniform) == pytest.approx(weights(learned))
    expected = answers(learned, rows[:9]) / [learned.class_counts[c] for c in learned.classes]
    assert answers(uniform, rows[:9]) == pytest.approx(expected / expected.sum(axis=1)[:, None])


def test_the_weights_are_stored_with_the_counters(tmp_path):
    model, rows = Model(COPIES), copies(500)
    model.learn_many(rows[:250])
    model.save(tmp_path / "model.json")
    loaded = Model.load(tmp_path / "model.json")
    loaded.learn_many(rows[250:])
    whole = trained(COPIES, rows)[0]
    assert [*loaded.predict_proba_one(rows[0]).values()] == pytest.approx(answers(whole, rows)[0])
    assert answers(rebuilt(whole), rows).tolist() == answers(whole, rows).tolist()


def test_the_fit_is_young_again_when_the_features_change():
    rows = copies(6600)
    classifier, _ = trained(COPIES, rows[:6000])
    before = weights(classifier)
    off = {name: {"kind": "categorical", "enabled": False} for name in "bcdefghij"}
    classifier.configure(COPIES.but(features=COPIES.features | off | {"new": "categorical"}))
    assert weights(classifier) == {"prior": before["prior"], "a": before["a"], "new": 1}
    train(classifier, rows[6000:])
    assert weights(classifier)["a"] == pytest.approx(1, abs=0.25)


def forget(classifier, rows):
    update, spec = ModelUpdate(), classifier.spec
    classifier.revise(update, Revisions(parse(spec, rows), parse(spec, []), {}))
    classifier.add(update.added)
    classifier.add(-update.removed)


def test_the_weights_recover_quickly_once_many_wrong_labels_are_taken_back():
    spec, rows = outvoted(5500, 2)
    wrong = [row | {"y": str(row["y"] == "False")} for row in rows[3000:5000]]
    classifier, _ = trained(spec, rows[:3000] + wrong)
    assert weights(classifier)["strong"] < 0.5
    forget(classifier, wrong)
    train(classifier, rows[5000:])
    assert_same_counters(classifier, clean_run(spec, rows[:3000] + rows[5000:]))
    assert weights(classifier)["strong"] == pytest.approx(1, abs=0.2)


def test_steady_corrections_do_not_hold_the_fit_back():
    classifier, rows = new_classifier(COPIES), copies(1500)
    for start in range(0, 1500, 100):
        train(classifier, rows[start : start + 100])
        forget(classifier, rows[start : start + 30])
    assert weights(classifier)["a"] == pytest.approx(0.1, abs=0.03)


def test_under_a_hundred_events_the_weights_are_equal_again():
    classifier, _ = trained(COPIES, rows := copies(300))
    forget(classifier, rows[:3])
    assert weights(classifier)["a"] < 0.5
    forget(classifier, rows[3:250])
    assert WEIGHTS not in classifier.parameters


def test_each_of_a_features_terms_gets_a_weight(monkeypatch):
    whole = Categorical.score

    def score(self, column, timeline):
        found = whole(self, column, timeline)
        terms = np.stack([2 * found.log_likelihood, -found.log_likelihood])
        # The first term overstates the case, and the second is wrong.
        return found._replace(log_likelihood=terms[0], terms=terms)

    monkeypatch.setattr(Categorical, "score", score)
    monkeypatch.setattr(Categorical, "score_one", Feature.score_one)
    monkeypatch.setattr(Categorical, "term_names", ("twice", "against"))
    spec, rows = outvoted(300, 3)
    one, (many, _) = Model(spec), trained(spec, rows)
    for row in rows:
        one.learn_one(row, row["y"])
    assert [*one.predict_proba_one(rows[0]).values()] == pytest.approx(answers(many, rows)[0])
    twice, against = many.describe(1)["term_weights"]["strong"].values()
    assert 2 * twice - against == pytest.approx(1, abs=0.3)
    assert twice + against == pytest.approx(weights(many)["strong"])
    assert twice != pytest.approx(against)


def test_a_cutoff_is_not_kept_from_scores_of_another_scale():
    spec = as_spec({"features": {"x": "gaussian", "copy": "gaussian"}, "precision": 0.9})
    classifier, young = trained(spec, overlapping(700, seed=1))
    assert (~young["inconclusive"][300:]).mean() > 0.3
    classifier.configure(spec.but(weights="equal"))
    after = train(classifier, overlapping(600, seed=2))
    assert after["inconclusive"][:20].all()
    assert after["correct"][~after["inconclusive"]].mean() > 0.88
