"""What every feature kind must do, alone and mixed with the others."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import ALL_KINDS, COUNTING_MISSING, mixed_rows
from support.rig import as_spec, assert_same_counters, clean_run
from tallybayes import Model
from tallybayes.counts.tally import Moments
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.learning.state import State

KINDS = ALL_KINDS | COUNTING_MISSING
VARIANTS = {
    "default": {},
    "unsmoothed": {"alpha": 0, "variance": "sample"},
    "other": {"smoothing": "feature_count", "variance": "population", "prior": "uniform"},
}


@pytest.fixture(params=[*KINDS, "mixed"])
def features(request):
    return KINDS if request.param == "mixed" else {request.param: KINDS[request.param]}


@pytest.fixture(params=VARIANTS)
def spec(request, features):
    return as_spec({**VARIANTS[request.param], "features": features})


@pytest.fixture
def rows(features):
    return with_evidence(mixed_rows(80, kinds=features), features)


def with_evidence(rows, features):
    counts_missing = features.keys() & COUNTING_MISSING.keys()
    return [row for row in rows if counts_missing or features.keys() & row.keys()]


def batch_of(spec, rows, labelled=True):
    return Schema(spec, labelled=labelled).parse(rows).batch


def one_at_a_time(spec, rows):
    model, losses, correct = Model(spec), [], []
    for row in rows:
        losses.append(-math.log(max(model.predict_proba_one(row).get(row["y"], 0), 1e-6)))
        correct.append(model.predict_one(row) == row["y"])
        model.learn_one(row, row["y"])
    return losses, correct


def in_batches(spec, rows, size, **tuning):
    model, outcomes = new_classifier(spec, **tuning), []
    for start in range(0, len(rows), size):
        update = model.test_then_tally(batch_of(spec, rows[start : start + size]))
        model.add(update.added)
        outcomes.append(update.outcomes)
    return model, np.concatenate(outcomes)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_batch_scores_as_one_row_at_a_time_does(spec, rows, size):
    model, outcomes = in_batches(spec, rows, size)
    losses, correct = one_at_a_time(spec, rows)
    np.testing.assert_allclose(outcomes["loss"], losses, rtol=1e-7, atol=1e-9)
    assert outcomes["correct"].tolist() == correct
    assert_same_counters(model, clean_run(spec, rows))


def test_an_empty_batch(spec, rows):
    model, nothing = clean_run(spec, rows), batch_of(spec, [])
    assert len(model.test_then_tally(nothing).added) == len(model.predict(nothing)[0]) == 0


@pytest.mark.faults
def test_a_batch_too_large_to_score_at_once(spec, rows):
    _, whole = in_batches(spec, rows, 1000)
    model, parts = in_batches(spec, rows, 1000, working_set=20)
    np.testing.assert_allclose(parts["loss"], whole["loss"], rtol=1e-7, atol=1e-9)
    assert_same_counters(model, clean_run(spec, rows))


@pytest.mark.faults
@pytest.mark.parametrize("features", [KINDS], ids=["mixed"])
def test_a_large_batch_is_learned_in_small_tallies(spec, rows, monkeypatch):
    """Neither a tally of all the rows nor a copy of the model is made, so the cost is linear."""
    model, added = new_classifier(spec, working_set=20), []
    add = model.add
    monkeypatch.setattr(model, "add", lambda tally: (added.append(tally), add(tally)))
    monkeypatch.delattr(State, "scratch")
    model.learn(batch_of(spec, rows))
    assert max(sum(tally.classes.values()) for tally in added) <= 10
    whole = clean_run(spec, rows)
    assert_same_counters(model, whole)
    answers = (each.predict(batch_of(spec, rows))[0].probabilities for each in (model, whole))
    np.testing.assert_allclose(*answers, atol=1e-9)


@pytest.mark.faults
def test_many_classes_score_as_few_do(spec, features):
    """Past some dozens of classes, long texts and single rows take other paths."""
    rows = with_evidence(mixed_rows(90, missing=0.02, kinds=features), features)
    for at, row in enumerate(rows):
        row["y"] = f"C{at % 60}"
        for name in {"multinomial", "complement", "weighted"} & row.keys():
            row[name] += "".join(f" w{(at % 60 + n * n) % 197}" for n in range(90))
    model, outcomes = in_batches(spec, rows, 70)
    singly, schema = new_classifier(spec), Schema(spec, labelled=False)
    for row, outcome in zip(rows, outcomes, strict=True):
        answer, _ = singly.predict_one(schema.parse_one(row))
        loss = -math.log(max(answer.probabilities.get(row["y"], 0), 1e-6))
        assert outcome["loss"] == pytest.approx(loss, rel=1e-7, abs=1e-9)
        singly.learn(batch_of(spec, [row]))
    assert_same_counters(model, singly)


def test_one_answer_and_many_agree_and_change_nothing(spec, rows):
    model, schema = clean_run(spec, rows[:30]), Schema(spec, labelled=False)
    before, questions = model.dump(), mixed_rows(40, seed=1, missing=0.3, kinds=spec.features)
    many, _ = model.predict(schema.parse(questions).batch)
    for at, question in enumerate(questions):
        one, _ = model.predict_one(schema.parse_one(question))
        assert (one.status, one.label, one.ignored) == (
            many[at].status,
            many[at].label,
            many[at].ignored,
        )
        assert one.novelty == pytest.approx(many[at].novelty)
        assert one.probabilities == pytest.approx(many[at].probabilities, abs=1e-12)
    assert model.dump() == before


@pytest.mark.parametrize("cut", [0, 1, 50])
def test_tallies_add_up(spec, rows, cut):
    model = new_classifier(spec)
    merged = model.tally(batch_of(spec, rows[:cut]))
    merged += model.tally(batch_of(spec, rows[cut:]))
    model.add(merged)
    assert_same_counters(model, clean_run(spec, rows))


def test_rows_can_be_taken_out_again(spec, rows):
    model = clean_run(spec, rows)
    model.add(-model.tally(batch_of(spec, rows[40:])))
    assert_same_counters(model, clean_run(spec, rows[:40]))


def test_an_explanation_adds_up_to_the_score(spec, rows):
    model, batch = clean_run(spec, rows), batch_of(spec, rows[:20], labelled=False)
    for explanation, answer in zip(model.explain(batch), model.predict(batch)[0], strict=False):
        terms = [explanation["prior"], *explanation["features"].values()]
        for label, score in explanation["score"].items():
            own = [term[label] for term in terms]
            assert score == (None if None in own else pytest.approx(sum(own)))
        finite = {c: s for c, s in explanation["score"].items() if s is not None}
        odds = {c: math.exp(s - max(finite.values())) for c, s in finite.items()}
        for label, share in odds.items():
            assert answer.probabilities[label] == pytest.approx(share / sum(odds.values()))


def test_a_saved_model_answers_the_same(spec, rows, tmp_path):
    model = Model(spec)
    model.learn_many(rows)
    model.save(tmp_path / "model.json.gz")
    assert Model.load(tmp_path / "model.json.gz").predict_proba_many(
        rows
    ) == model.predict_proba_many(rows)


def test_large_offsets_do_not_wreck_running_variances():
    spec = as_spec({"features": {"gaussian": "gaussian"}})
    rows = mixed_rows(300, missing=0)
    shifted = [{**row, "gaussian": 1e9 + row["gaussian"]} for row in rows]
    near, far = (in_batches(spec, each, 100)[1] for each in (rows, shifted))
    np.testing.assert_allclose(far["loss"], near["loss"], atol=1e-4)


@given(*[st.lists(st.floats(-1e6, 1e6), max_size=20)] * 2)
def test_moments_merge(one, other):
    def moments(values):
        return (
            Moments(len(values), np.mean(values), np.var(values) * len(values))
            if values
            else Moments()
        )

    assert moments(one).merge(moments(other)) == pytest.approx(
        moments(one + other), rel=1e-6, abs=1e-6
    )
