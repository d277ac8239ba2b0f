"""The scikit-learn adapter, under scikit-learn's own checks and tools."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from support.data import ALL_KINDS, MIXED, PLAY, QUESTION, WEATHER, mixed_rows, tagged_texts
from tallybayes import Model
from tallybayes.sklearn import TallyBayesClassifier

FRAME = pd.DataFrame(mixed_rows(300))
X, Y = FRAME.drop(columns="y"), FRAME["y"]


def test_check_estimator():
    results = check_estimator(TallyBayesClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_gives_what_model_gives_whether_fitted_at_once_or_in_parts(tmp_path):
    model, parts = Model(MIXED), TallyBayesClassifier(MIXED)
    model.learn_many(FRAME)
    for start in range(0, 300, 10):
        parts.partial_fit(X[start : start + 10], Y[start : start + 10])
    expected = pd.DataFrame(model.predict_proba_many(X))
    for fitted in (parts, TallyBayesClassifier(MIXED).fit(X[:50], Y[:50]).fit(X, Y)):
        np.testing.assert_allclose(fitted.predict_proba(X), expected[fitted.classes_], atol=1e-9)
        assert fitted.predict(X).tolist() == model.predict_many(X)
    parts.model_.save(tmp_path / "m.json")
    assert Model.load(tmp_path / "m.json").predict_many(X) == model.predict_many(X)


def test_an_array_is_in_the_order_of_the_spec():
    table = np.array(WEATHER, object)
    fitted = TallyBayesClassifier(PLAY).fit(table[:, :-1], table[:, -1])
    assert fitted.predict_proba(np.array([QUESTION], object))[0, 0] == pytest.approx(
        0.7088, abs=1e-4
    )


@pytest.mark.parametrize("labels", [[False, True], [9, 10], [1.0, 2.0], ["B", "a"]])
def test_labels_keep_their_type_and_order(labels):
    fitted = TallyBayesClassifier().fit(pd.DataFrame({"x": ["u", "v"] * 3}), labels * 3)
    asked = pd.DataFrame({"x": ["u", "v"]})
    assert list(map(repr, fitted.predict(asked).tolist())) == list(map(repr, labels))
    assert fitted.predict_proba(asked).argmax(axis=1).tolist() == [0, 1]


def test_a_declared_class_and_a_row_with_no_values():
    fitted = TallyBayesClassifier().partial_fit([[1.5], [np.nan], [np.nan]], [0, 2, 2], [0, 1, 2])
    assert fitted.predict_proba([[np.nan]])[0] == pytest.approx([1 / 3, 0, 2 / 3])


def test_labels_that_the_model_would_merge_are_refused():
    with pytest.raises(ValueError, match="'A' and 'a' would be one class"):
        TallyBayesClassifier().fit([[1.5], [2.5]], ["A", "a"])


def test_in_scikit_learns_tools():
    assert cross_val_score(TallyBayesClassifier(), X, Y, cv=3, error_score="raise").mean() > 0.55
    scaled = make_pipeline(StandardScaler(), TallyBayesClassifier())
    assert scaled.fit(X[["gaussian", "binned"]], Y).score(X[["gaussian", "binned"]], Y) > 0.45
    specs = [MIXED.but(alpha=1e6, features={"categorical": "categorical"}), MIXED]
    search = GridSearchCV(TallyBayesClassifier(), {"spec": specs}, cv=2, error_score="raise")
    assert search.fit(X, Y).best_params_ == {"spec": MIXED}


def test_neither_library_is_needed():
    code = "import sys, tallybayes; assert not {'sklearn', 'river', 'pandas'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_kind_can_be_pickled():
    rows = pd.DataFrame(mixed_rows(60, kinds=ALL_KINDS))
    spec, features = {"label": "y", "features": ALL_KINDS}, rows.drop(columns="y")
    fitted = TallyBayesClassifier(spec).fit(features, rows["y"])
    expected = fitted.predict_proba(features)
    assert pickle.loads(pickle.dumps(fitted)).predict_proba(features) == pytest.approx(expected)


def test_too_many_columns_are_named():
    with pytest.raises(ValueError, match="1,001 columns could be features"):
        TallyBayesClassifier().fit(np.random.default_rng(0).random((30, 1001)), [0, 1] * 15)


def test_a_feature_with_no_column_is_refused():
    with pytest.raises(ValueError, match="no column for the spec's 'gaussian'"):
        TallyBayesClassifier(MIXED).fit(X.rename(columns={"gaussian": "gausian"}), Y)
    with pytest.raises(ValueError, match="gaussian"):
        TallyBayesClassifier(MIXED).fit(X, Y).predict(X.drop(columns="gaussian"))
    nested = pd.DataFrame({"User": [{"plan": "free"}, {"plan": "team"}]})
    spec = {"label": "y", "features": {"user.plan": "categorical"}}
    assert TallyBayesClassifier(spec).fit(nested, [0, 1]).predict(nested).tolist() == [0, 1]


def test_tags_are_an_indicator_matrix():
    rows = tagged_texts(400, 11)
    features = pd.DataFrame({"text": [row["text"] for row in rows]})
    y = np.array([[f"t{n}" in row["y"] for n in range(12)] for row in rows], int)
    fitted = TallyBayesClassifier().fit(features[:300], y[:300])
    answers, shares = fitted.predict(features[300:]), fitted.predict_proba(features[300:])
    assert (answers == (shares >= 0.5)).all()
    assert f1_score(y[300:], answers, average="micro") > 0.75
    with pytest.raises(ValueError, match="indicator matrix"):
        fitted.partial_fit(features, y[:, 0])
