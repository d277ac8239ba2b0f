"""The arithmetic of tags, and the forms of a label, in process."""

import math

import numpy as np
import pytest

from support.data import ALL_KINDS, TAGS, tagged_rows, tagged_texts
from support.rig import assert_same_counters, clean_run
from tallybayes import InputError, Model, Spec, SpecError
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.learning.outcomes import Quality, f1_scores

EVERY_KIND = TAGS.but(features=ALL_KINDS)


def batch_of(spec, rows):
    return Schema(spec, labelled=True).parse(rows).batch


def logit(p):
    return math.log(p / (1 - p))


def learned(spec, rows):
    model = Model(spec)
    model.learn_many(rows)
    return model


@pytest.mark.parametrize(
    "label",
    [
        ["b", "a"],
        ("A", "b", "a ", ""),
        {"a", "b"},
        np.array(["a", "b"]),
        '["b", "A"]',
        "['a', 'b']",
        "b, a,a,",
    ],
)
def test_order_case_repeats_and_form_do_not_matter(label):
    ours, theirs = (clean_run(TAGS, [{"text": "x", "y": y}]) for y in (label, ["a", "b"]))
    assert_same_counters(ours, theirs)
    assert (ours.classes, ours.events) == (["a", "b"], 1)


def test_the_separator_parts_only_strings():
    rows = [{"text": "x", "y": "a,b;c"}, {"text": "x", "y": ["d;e"]}]
    assert clean_run(TAGS.but(label_separator=";"), rows).classes == ["a,b", "c", "d;e"]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (None, r"write \[\]"),
        (" ", r"write \[\]"),
        ('["a", "b', "starts as an array"),
        ([["a"]], "an array stands"),
        ({"a": True}, "an object stands"),
        (["a\nb"], "control character"),
        (list(range(201)), "limit of 200"),
        (["a", "b", "c"], "max_classes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_label_teaches_nothing(label, cause):
    model = Model(TAGS.but(max_classes=2))
    with pytest.raises(InputError, match=cause):
        model.learn_one({"text": "x"}, label)
    assert model.predict({"text": "x"}).to_dict() == {
        "status": "untrained",
        "events": 0,
        "ignored": ["text"],
    }
    model.learn_one({"text": "x"}, ["d", "e"])
    assert model.predict_one({"text": "x"}) == {"d", "e"}


@pytest.mark.parametrize(
    "settings",
    [
        {"positive": "a", "threshold": 0.5},
        {"adaptive": True},
        {"prior": "uniform"},
        {"default_label": "a", "default_after": "1h", "id_field": "id"},
    ],
    ids=str,
)
def test_what_has_no_meaning_is_refused(settings):
    with pytest.raises(SpecError, match=f"{next(iter(settings))} has no meaning with multilabel"):
        TAGS.but(**settings)


def test_a_category_by_hand():
    rows = [("red", ["a"]), ("red", ["a", "b"]), ("red", []), ("blue", ["b"]), ("blue", [])]
    model = learned(TAGS.but(features={"color": "categorical"}), rows)
    share = 2.5 / 6
    assert model.predict_proba_one(["red"]) == pytest.approx(
        {"a": (2 + 3 * share) / 6, "b": (1 + 3 * share) / 6}
    )
    assert model.predict_many([["red"], ["blue"]]) == [{"a"}, set()]
    assert model.predict(["green"]).status == "inconclusive"


def test_a_number_by_hand():
    ours, others = np.array([1.0, 2, 4]), np.array([5.0, 6, 9, 10])
    rows = [(x, ["a"]) for x in ours] + [(x, []) for x in others]
    model = learned(TAGS.but(features={"x": "gaussian"}, variance="population"), rows)
    with_tag, without = (
        -((3 - xs.mean()) ** 2 / xs.var() + math.log(xs.var())) / 2 for xs in (ours, others)
    )
    odds = logit(model.predict_proba_one([3])["a"])
    assert odds == pytest.approx(logit(3.5 / 8) + with_tag - without)


def test_a_text_by_hand():
    rows = [(["p", "q"], ["a"]), (["p", "r"], []), (["r"], []), (["p"], ["a"])]
    share, lifts, weights = 2.5 / 5, [], []
    for count, seen in (2, 3), (1, 1):
        p = (count + 3 * share) / (seen + 3)
        lifts.append(logit(p) - logit(share))
        weights.append((p * math.log(p / share) + (1 - p) * math.log((1 - p) / (1 - share))) ** 0.5)
    r, rest = 3 / 5, math.log(1 - share)  # of the token that the tag never met
    lifts.append(math.log(r) + (1 - r) * rest)
    weights.append((-rest * (r * math.log(r) + 1 - r)) ** 0.5)
    odds = logit(learned(TAGS, rows).predict_proba_one([["p", "q", "r", "new"]])["a"])
    assert odds == pytest.approx(np.dot(weights, lifts) / max(sum(weights), 1) ** 0.5)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_kind_tells_a_tag(kind):
    rows = [row for row in tagged_rows(500, kinds=[kind]) if kind in row]
    model = learned(TAGS.but(features={kind: ALL_KINDS[kind]}), rows[:300])
    shares = np.array([each["C2"] for each in model.predict_proba_many(rows[300:])])
    has = np.array(["C2" in row["y"] for row in rows[300:]])
    assert shares[has].mean() > shares[~has].mean() + 0.03


def in_batches(spec, rows, size, **options):
    classifier, found = new_classifier(spec, **options), []
    for start in range(0, len(rows), size):
        update = classifier.test_then_tally(batch_of(spec, rows[start : start + size]))
        classifier.add(update.added)
        found.append(update.window)
    return classifier, np.concatenate(found)


def test_the_batch_size_changes_nothing():
    spec, rows = EVERY_KIND.but(precision=0.6), tagged_rows(140)
    whole, expected = in_batches(spec, rows, 140)
    assert whole.decision.cutoff < math.inf
    for classifier, found in (
        in_batches(spec, rows, 9),
        in_batches(spec, rows, 140, working_set=900),
    ):
        assert_same_counters(classifier, whole)
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-7)
        assert (found[["answer", "inconclusive"]] == expected[["answer", "inconclusive"]]).all()


@pytest.mark.parametrize("row", [2, 17, 125])
def test_a_row_is_scored_by_those_before_it(row):
    rows = tagged_rows(130)
    update = new_classifier(EVERY_KIND).test_then_tally(batch_of(EVERY_KIND, rows))
    shares, tags = learned(EVERY_KIND, rows[:row]).predict_proba_one(rows[row]), rows[row]["y"]
    right = [1 - p for tag, p in shares.items() if tag not in tags] + [
        shares.get(t, 0) for t in tags
    ]
    assert update.outcomes["loss"][row] == pytest.approx(-np.log(np.maximum(right, 1e-6)).sum())


def test_learned_weights_beat_equal_ones():
    def micro_f1(spec):
        classifier, found = in_batches(spec, tagged_texts(1200), 600)
        tags = Quality.of(found[len(found) // 2 :], classifier.codes).classes
        return f1_scores(tags.values())["micro_f1"]

    assert micro_f1(TAGS) > max(micro_f1(TAGS.but(weights="equal")), 0.8)


@pytest.mark.faults
def test_a_commit_follows_the_tags_of_its_rows():
    rows = tagged_texts(3000, tags=300)
    classifier, sizes = clean_run(TAGS, rows[:-10]), []
    for row in rows[-10:]:
        added = classifier.test_then_tally(batch_of(TAGS, [row])).added
        assert len(added.classes) == len(row["y"]) + 1
        sizes.append(len(added.parameters))
    assert np.median(sizes) < 30


def test_a_reply_its_threshold_and_its_explanation():
    rows, row = tagged_texts(400), {"text": "w1 w2"}
    answer = learned(TAGS, rows).predict(row, explain=True)
    shares, why = answer.probabilities, answer.explanation
    assert answer.labels == sorted(["t1", "t2"], key=shares.get, reverse=True)
    assert "label" not in answer.to_dict()
    for tag, share in shares.items():
        assert why["score"][tag] == pytest.approx(logit(share))
        assert why["score"][tag] == pytest.approx(why["prior"][tag] + why["features"]["text"][tag])
    assert max(why["tokens"]["text"]["w1"], key=why["tokens"]["text"]["w1"].get) == "t1"
    strict = learned(TAGS.but(threshold=(shares["t1"] + shares["t2"]) / 2), rows)
    assert strict.predict(row, top=1).labels == answer.labels[:1]


@pytest.mark.faults
def test_the_target_precision_is_met():
    rows = tagged_texts(4000)
    rates = []
    for spec in TAGS, TAGS.but(precision=0.96):
        answers = clean_run(spec, rows[:3400]).predict(batch_of(spec, rows[3400:]))[0]
        answers = [answers[row] for row in range(600)]
        pairs = zip(answers, rows[3400:], strict=True)
        rates.append(np.mean([tag in row["y"] for answer, row in pairs for tag in answer.labels]))
    assert rates[0] < 0.94 < rates[1]
    for answer in answers:
        likely = {tag for tag, share in answer.probabilities.items() if share >= 0.5}
        assert (answer.status == "ok") == (likely == {*answer.labels})


def test_a_saved_model_answers_alike(tmp_path):
    rows = tagged_rows(150)
    (model := learned(EVERY_KIND, rows)).save(tmp_path / "tags.json")
    loaded = Model.load(tmp_path / "tags.json")
    assert loaded.predict_proba_one(rows[0]) == pytest.approx(model.predict_proba_one(rows[0]))


def test_arrays_are_inferred_and_intervals_are_not():
    rows = tagged_texts(200)
    assert Spec.infer(rows, "y").multilabel
    assert not Spec.infer([row | {"y": f"[{len(row['y'])}, 5]"} for row in rows], "y").multilabel


def test_inspect_shows_the_weights_that_were_learned():
    spec = TAGS.but(features={"color": "categorical", "copy": "categorical"})
    rows = [{"color": c, "copy": c, "y": [c]} for c in ["red", "blue"] * 300]
    for row in rows[::5]:
        row["y"] = []

    def described(spec, rows):
        return learned(spec, rows)._classifier.describe(1)

    young, old = described(spec, rows[:20]), described(spec, rows)
    assert (young["prior_weight"], young["weights"]) == (1, {"color": 1, "copy": 1})
    assert old["weights"]["color"] == pytest.approx(old["weights"]["copy"])
    assert old["weights"]["color"] < 0.9  # the two say the same
    assert "weights" not in described(spec.but(weights="equal"), rows)
