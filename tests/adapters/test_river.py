"""The River adapter, under River's own checks and tools."""

import doctest

import pytest
from river import checks, compose, datasets, evaluate, metrics
from river.metrics import multioutput

import tallybayes.river
from support.data import MIXED, TAGS, mixed_rows, tagged_texts
from tallybayes import Model
from tallybayes.river import Classifier


@pytest.mark.faults
def test_rivers_checks():
    rows = [next(iter(data))[0] for data in (datasets.Phishing(), datasets.ImageSegments())]
    features = {name: "gaussian" for row in rows for name in list(row)[:3]}
    checks.check_estimator(Classifier({"label": "y", "features": features}))


def test_progressive_validation_in_a_pipeline_counts_as_model_does():
    rows, model, right = mixed_rows(200), Model(MIXED), 0
    for row in rows:
        right += model.predict_one(row) == row["y"]
        model.learn_one(row, row["y"])
    pipeline = compose.Discard("y") | Classifier(MIXED)
    stream = [(row, int(row["y"][1])) for row in rows]
    score = evaluate.progressive_val_score(stream, pipeline, metrics.Accuracy())
    assert score.get() == pytest.approx(right / 199)  # River leaves out the first, with no answer


def test_labels_keep_their_type_and_the_threshold_holds():
    spec = {"label": "y", "features": {"x": "categorical"}, "positive": True, "threshold": 0.2}
    model = Classifier(spec)
    for label in (False, False, False, True):
        model.learn_one({}, label)
    assert model.predict_proba_one({}) == pytest.approx({False: 0.75, True: 0.25})
    assert model.predict_one({}) is True


def test_the_docstring():
    assert doctest.testmod(tallybayes.river) == (0, 4)


def test_tags_are_a_dict_of_booleans():
    model = Classifier(TAGS)
    rows = tagged_texts(150, 4)
    pairs = [({"text": r["text"]}, {n: f"t{n}" in r["y"] for n in range(5)}) for r in rows]
    score = evaluate.progressive_val_score(pairs, model, multioutput.MicroAverage(metrics.F1()))
    assert score.get() > 0.7
    assert model.predict_one({"text": "w1"}) == {n: n == 1 for n in range(5)}
    assert model.predict_proba_one({"text": "w1"})[4] == {False: 1, True: 0}
    assert model.clone().predict_one({"text": "w1"}) == {}
