"""The other libraries, each predicting and then learning as its own docs show.

Each function makes its input ready, untimed, and returns the work to time.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pandas as pd
import redis
import vowpalwabbit
from river import (
    compose,
    feature_extraction,
    forest,
    linear_model,
    naive_bayes,
    preprocessing,
    tree,
)
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.preprocessing import OrdinalEncoder

from bench.data import Data

Work = Callable[[], Any]


def river_bayes(data: Data, normalised: bool) -> Work:
    """River is slow to normalise scores, which a user who wants only the label can skip."""
    rows = list(zip(data.pairs(data.categorical), data.pairs(data.numeric), strict=True))

    def work() -> int:
        words, numbers, right = naive_bayes.CategoricalNB(), naive_bayes.GaussianNB(), 0
        for (categories, y), (amounts, _) in rows:
            if normalised:
                one, other = words.predict_proba_one(categories), numbers.predict_proba_one(amounts)
                scores = {c: one[c] * other[c] / words.p_class(c) for c in one}
            else:
                one = words.joint_log_likelihood(categories)
                other = numbers.joint_log_likelihood(amounts)
                scores = {c: one[c] + other[c] - math.log(words.p_class(c)) for c in one}
            right += max(scores, key=scores.__getitem__, default=None) == y
            words.learn_one(categories, y)
            numbers.learn_one(amounts, y)
        return right

    return work


def river_text(data: Data) -> Work:
    def make() -> Any:
        words = feature_extraction.BagOfWords(on=data.features.columns[0])
        return words | naive_bayes.MultinomialNB(alpha=0.1)

    return _predict_then_learn(make, data.pairs())


def river_tree(data: Data) -> Work:
    return _predict_then_learn(tree.HoeffdingTreeClassifier, data.pairs(data.numeric))


def river_forest(data: Data) -> Any:
    return forest.ARFClassifier(seed=0, nominal_attributes=data.categorical or None)


def river_softmax(data: Data) -> Any:
    numbers = compose.Select(*data.numeric) | preprocessing.StandardScaler()
    words = compose.Select(*data.categorical) | preprocessing.OneHotEncoder(drop_zeros=True)
    return (numbers + words) | linear_model.SoftmaxRegression()


class Scikit:
    """CategoricalNB and GaussianNB side by side. It is told the categories in advance."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._classes = np.unique(data.frame[data.label].to_numpy())
        self._encoder = OrdinalEncoder().fit(data.frame[data.categorical])

    def learn(self) -> int:
        self._words = CategoricalNB(min_categories=[*map(len, self._encoder.categories_)])
        self._numbers, right = GaussianNB(), 0
        for start in range(0, len(self._data.frame), 1000):
            part = self._data.frame.iloc[start : start + 1000]
            (codes, amounts), y = self._encode(part), part[self._data.label].to_numpy()
            if start:
                right += (self._predict(codes, amounts) == y).sum()
            self._words.partial_fit(codes, y, self._classes)
            self._numbers.partial_fit(amounts, y, self._classes)
        return right

    def predict(self) -> np.ndarray:
        return self._predict(*self._encode(self._data.features))

    def _encode(self, part: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        return self._encoder.transform(part[self._data.categorical]), part[
            self._data.numeric
        ].to_numpy()

    def _predict(self, codes: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        scores = self._words.predict_joint_log_proba(codes) - self._words.class_log_prior_
        scores += self._numbers.predict_joint_log_proba(amounts)
        return self._classes[scores.argmax(axis=1)]


def vowpal_wabbit(data: Data, folder: Path) -> Work:
    positive, path = data.rows[0][data.label], folder / "rows.vw"
    with path.open("w") as file:
        for row in data.rows:
            words = [f"{name}={row[name]}".replace(" ", "_") for name in data.categorical]
            amounts = [f"{name}:{row[name]}" for name in data.numeric]
            print(1 if row[data.label] == positive else -1, "|", *words, *amounts, file=file)

    def work() -> None:
        flags = ["--data", str(path), "--loss_function", "logistic", "--binary", "--quiet"]
        workspace = vowpalwabbit.Workspace(arg_list=flags)
        assert workspace.get_weighted_examples() == len(data.rows)
        workspace.finish()

    return work


def hincrby_worker(data: Data, connection: redis.Redis, events: int = 5000) -> Work:
    """The usual way, and it only counts: read a batch, then one MULTI of HINCRBYs per event."""
    connection.delete("usual:events", "usual:counts")
    connection.xgroup_create("usual:events", "g", mkstream=True)
    with connection.pipeline(transaction=False) as pipe:
        for row in data.rows[:events]:
            pipe.xadd("usual:events", {"row": msgpack.packb(row)})
        pipe.execute()

    def work() -> None:
        while found := connection.xreadgroup("g", "c", {"usual:events": ">"}, count=1000):
            for entry, fields in found[0][1]:
                row, pipe = msgpack.unpackb(fields[b"row"]), connection.pipeline()
                y = row.pop(data.label)
                for name, value in row.items():
                    pipe.hincrby("usual:counts", f"{name}:{value}:{y}")
                pipe.hincrby("usual:counts", y).xack("usual:events", "g", entry).execute()

    return work


def _predict_then_learn(make: Callable[[], Any], pairs: list[tuple[dict[str, Any], str]]) -> Work:
    def work() -> int:
        model, right = make(), 0
        for x, y in pairs:
            right += model.predict_one(x) == y
            model.learn_one(x, y)
        return right

    return work
