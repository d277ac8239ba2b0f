"""The text models: accuracy beside scikit-learn's LinearSVC."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from bench.data import Data
from bench.report import print_table, timed
from tallybayes.data.columns import Batch
from tallybayes.data.schema import NO_LIMITS, Schema, as_frame
from tallybayes.encoders import ENCODERS
from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import OnlineClassifier

PLAIN = {"kind": "text", "model": "multinomial", "alpha": 0.1}
WEIGHTED = {"kind": "text", "model": "weighted"}
_FEW = 10  # rows of each class


def run(sets: list[tuple[Data, Data]], encoder: str | None) -> None:
    """Each set is a training part and a test part."""
    models = {"multinomial": PLAIN, "weighted": WEIGHTED}
    if encoder:
        models["weighted with embed"] = WEIGHTED | {"embed": encoder}
    header = ["model", "accuracy", "log loss", f"{_FEW} rows a class", "test-then-train"]
    header += ["novelty AUROC", "ms to read a text", "counters", "MB"]
    for train, test in sets:
        print_table(f"Text: {train.name}", header, _accuracy_rows(train, test, models))


def _accuracy_rows(train: Data, test: Data, models: dict[str, Any]) -> Iterator[list[str]]:
    train = train.shuffled()
    few = train.frame.groupby(train.label).head(_FEW).index.to_numpy()
    for name, feature in models.items():
        yield [name, *_Trial(train, test, feature).figures(few)]
    whole, part = (_linear(rows, test) for rows in (train.frame, train.frame.loc[few]))
    yield ["LinearSVC on TF-IDF, in batch", f"{whole:.4f}", "", f"{part:.4f}", *[""] * 5]


class _Trial:
    """Each text is read once, since that is most of the cost of `embed`."""

    def __init__(self, train: Data, test: Data, feature: Any) -> None:
        self._spec = ENCODERS.trust(train.spec(feature))
        schema, batches = (
            Schema(self._spec, labelled=True, limits=NO_LIMITS, embed=ENCODERS.embed),
            list[Batch](),
        )
        tables = [as_frame(data.frame) for data in (train, test)]
        seconds = timed(lambda: batches.extend(schema.parse(table).batch for table in tables))
        self._train, self._test = batches
        self._read_ms = 1000 * seconds / sum(map(len, batches))

    def figures(self, few: np.ndarray) -> list[str]:
        model = new_classifier(self._spec)
        update = model.test_then_tally(self._train)
        model.add(update.added)
        whole, part = self._outcomes(model), self._outcomes(self._learned(few))
        return [
            f"{whole['correct'].mean():.4f}",
            f"{whole['loss'].mean():.3f}",
            f"{part['correct'].mean():.4f}",
            f"{update.outcomes['correct'].mean():.4f}",
            self._novelty(),
            f"{self._read_ms:.2f}",
            f"{update.added.counters:,}",
            f"{model.nbytes / 1e6:.0f}",
        ]

    def _learned(self, rows: np.ndarray) -> OnlineClassifier:
        model = new_classifier(self._spec)
        model.learn(self._train.take(rows))
        return model

    def _outcomes(self, model: OnlineClassifier) -> np.ndarray:
        return model.test_then_tally(self._test, np.zeros(len(self._test), bool)).outcomes

    def _novelty(self) -> str:
        """How well it tells the test rows of every fifth class, held out, from the others."""
        held_out = sorted(self._train.labels.values)[4::5]
        if not held_out or not any(own.has_vector for own in self._spec.features.values()):
            return ""
        model = self._learned(np.flatnonzero(~np.isin(self._train.labels.to_list(), held_out)))
        novelty = model.predict(self._test)[0].novelty.values
        return f"{roc_auc_score(np.isin(self._test.labels.to_list(), held_out), novelty):.3f}"


def _linear(rows: Any, test: Data) -> float:
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, grams), LinearSVC(random_state=0))
    model.fit(rows.iloc[:, 0], rows[test.label])
    return model.score(test.frame.iloc[:, 0], test.frame[test.label])
