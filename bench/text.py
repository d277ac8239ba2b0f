"""The text models: accuracy beside scikit-learn's LinearSVC, and speed beside River."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from bench import peers
from bench.data import Data
from bench.latency import asker, percentiles
from bench.report import medians, print_table, timed
from bench.service import Live, Service
from bench.throughput import draining
from tallybayes.data.columns import Batch
from tallybayes.data.parsers import NO_LIMITS
from tallybayes.data.schema import Schema, as_frame
from tallybayes.encoders import ENCODERS
from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import Classifier

PLAIN = {"kind": "text", "model": "multinomial", "alpha": 0.1}
WEIGHTED = {"kind": "text", "model": "weighted"}
_FEW = 10  # rows of each class


def run(service: Service, sets: list[tuple[Data, Data]], encoder: str | None) -> None:
    """Each set is a training part and a test part. The first is also timed."""
    models = {"multinomial": PLAIN, "weighted": WEIGHTED}
    if encoder:
        models["weighted with embed"] = WEIGHTED | {"embed": encoder}
    header = ["model", "accuracy", "log loss", f"{_FEW} rows a class", "test-then-train"]
    header += ["novelty AUROC", "ms to read a text", "counters", "MB"]
    for train, test in sets:
        print_table(f"Text: {train.name}", header, _accuracy_rows(train, test, models))
    _speed(service, _shuffled(sets[0][0]))


def last_fifth(data: Data) -> tuple[Data, Data]:
    cut = len(data.frame) * 4 // 5
    return replace(data, frame=data.frame[:cut]), replace(data, frame=data.frame[cut:])


def _shuffled(data: Data) -> Data:
    return replace(data, frame=data.frame.sample(frac=1, random_state=0, ignore_index=True))


def _accuracy_rows(train: Data, test: Data, models: dict[str, Any]) -> Iterator[list[str]]:
    train = _shuffled(train)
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
            f"{len(update.added.counts):,}",
            f"{model.nbytes / 1e6:.0f}",
        ]

    def _learned(self, rows: np.ndarray) -> Classifier:
        model = new_classifier(self._spec)
        model.learn(self._train.take(rows))
        return model

    def _outcomes(self, model: Classifier) -> np.ndarray:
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


def _speed(service: Service, data: Data) -> None:
    rows = len(data.frame)
    with ExitStack() as stack:
        lives: dict[str, Live] = {
            name: stack.enter_context(service.model(data.spec(feature), "trainer"))
            for name, feature in {"multinomial": PLAIN, "weighted": WEIGHTED}.items()
        }
        trials = {
            name: draining(live, data, partial(live.send_each, data.rows))
            for name, live in lives.items()
        }
        peer = peers.river_text(data)
        rates = medians(trials | {"River": lambda: rows / timed(peer)}, 3)
        river = rates["River"]
        for live in lives.values():
            live.start("predictor")
        askers = {name: asker(live, data) for name, live in lives.items()}
        waits = medians(
            {n: lambda ask=ask: percentiles(ask, 300)[0] for n, ask in askers.items()}, 5
        )
        sizes = {name: live.status["bytes"] for name, live in lives.items()}
    print_table(
        f"Through Redis: {data.name}, shuffled (River in process: {river:,.0f} rows a second)",
        ["model", "rows a second", "against River", "one answer, ms", "ratio", "MB in Redis"],
        [
            (
                name,
                f"{rates[name]:,.0f}",
                f"{rates[name] / river:.1f}",
                f"{1000 * waits[name]:.2f}",
                f"{waits[name] / waits['multinomial']:.2f}",
                f"{sizes[name] / 1e6:.0f}",
            )
            for name in lives
        ],
    )
