"""scikit-learn is the outside reference."""

import numpy as np
import pytest
from sklearn import naive_bayes
from sklearn.feature_extraction.text import CountVectorizer

from support.data import mixed_rows
from support.rig import as_spec
from tallybayes import Model
from tallybayes.features.tokens import tokenise

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(4, size=400)


def assert_agrees(spec, rows, labels, questions, expected):
    spec = as_spec(spec).but(weights="equal")
    many, one = Model(spec), Model(spec)
    many.learn_many(rows, labels)
    for row, label in zip(rows, labels, strict=True):
        one.learn_one(row, label)
    for answers in (many.predict_proba_many(questions), map(one.predict_proba_one, questions)):
        ours = [[answer[label] for label in sorted(answer)] for answer in answers]
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("alpha", [1, 0.1])
def test_categorical(alpha):
    x = (RANDOM.integers(3, size=(400, 5)) + LABELS[:, None] * [0, 1, 1, 2, 3]) % [3, 4, 5, 6, 7]
    expected = naive_bayes.CategoricalNB(alpha=alpha).fit(x, LABELS).predict_proba(x)
    spec = {"alpha": alpha, "features": dict.fromkeys("abcde", "categorical")}
    assert_agrees(spec, x.tolist(), LABELS, x.tolist(), expected)


def test_gaussian():
    x = (RANDOM.normal(size=(400, 4)) + LABELS[:, None] / 2) * [1e-6, 1, 1e6, 1] + [0, 0, 0, 1e4]
    expected = naive_bayes.GaussianNB(var_smoothing=0).fit(x, LABELS).predict_proba(x)
    spec = {"variance": "population", "features": dict.fromkeys("abcd", "gaussian")}
    assert_agrees(spec, x.tolist(), LABELS, x.tolist(), expected)


@pytest.mark.parametrize("ngrams", [1, 2])
@pytest.mark.parametrize("alpha", [1, 0.1])
@pytest.mark.parametrize("model", ["Multinomial", "Bernoulli", "Complement"])
def test_text(model, alpha, ngrams):
    rows = mixed_rows(300, missing=0)
    texts, labels = [row["multinomial"] for row in rows], [row["y"] for row in rows]
    questions = [*texts[200:], "never seen", "v1 never v1"]
    words = CountVectorizer(analyzer=lambda text: tokenise(text, ngrams)).fit(texts[:200])
    peer = getattr(naive_bayes, f"{model}NB")(alpha=alpha).fit(
        words.transform(texts[:200]), labels[:200]
    )
    feature = {"kind": "text", "model": model.lower(), "ngrams": ngrams, "alpha": alpha}
    assert_agrees(
        {"features": {"text": feature}},
        [[text] for text in texts[:200]],
        labels[:200],
        [[text] for text in questions],
        peer.predict_proba(words.transform(questions)),
    )
