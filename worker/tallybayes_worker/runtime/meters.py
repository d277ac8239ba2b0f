"""What one worker has done for one model, as plain numbers. `metrics` shows them to Prometheus."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from prometheus_client import Histogram

from tallybayes.data.columns import Batch
from tallybayes.data.schema import CleanRow
from tallybayes.learning.prediction import Answers, Prediction
from tallybayes.values import tags_of

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0)
EVENT_OUTCOMES = ("learned", "duplicate", "corrected", "withdrawn", "forgotten", "rejected")
CLASS_SERIES = 50  # the most classes that get a series of their own
_timings = partial(Histogram, "seconds", "", registry=None, buckets=BUCKETS)


@dataclass
class Meters:
    loads: int = 0  # of the whole model
    correct: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)  # rows
    letters: Counter[str] = field(default_factory=Counter)  # by kind
    refusals: Counter[str] = field(default_factory=Counter)  # commits, by reason
    answers: Counter[str] = field(default_factory=Counter)  # by class; "" for the rest
    seconds: Histogram = field(default_factory=_timings)  # of a commit, or of a request

    rows: int = 0  # those that `missing` and `unseen` are counted among
    missing: Counter[str] = field(default_factory=Counter)  # by feature
    unseen: Counter[str] = field(default_factory=Counter)
    ignored: int = 0  # fields that the spec does not know

    def count_rows(self, batch: Batch) -> None:
        self.rows += len(batch)
        for name, column in batch.features.items():
            self.missing[name] += len(batch) - int(np.count_nonzero(column.present))
        self.ignored += batch.unknown_counts().total()

    def count_many(self, batch: Batch, answers: Answers) -> None:
        self.count_rows(batch.where(~answers.error.present))
        self.outcomes.update(dict(answers.status.frequencies()))
        for label, times in answers.label.frequencies():
            for name in tags_of(label) if answers.multilabel else [label]:
                self._count_answer(name, times)
        for names, times in answers.ignored.frequencies():
            self.unseen.update({name: times for name in names if name in batch.features})

    def count_one(self, row: CleanRow, answer: Prediction, features: Collection[str]) -> None:
        self.rows += 1
        self.outcomes[answer.status] += 1
        if answer.label is not None:
            for name in [answer.label] if answer.labels is None else answer.labels:
                self._count_answer(name, 1)
        if len(row.values) < len(features):
            self.missing.update(name for name in features if name not in row.values)
        if answer.ignored:
            self.ignored += len(row.unknown)
            self.unseen.update(name for name in answer.ignored if name in features)

    def _count_answer(self, label: str, times: int) -> None:
        has_series = label in self.answers or len(self.answers) < CLASS_SERIES
        self.answers[label if has_series else ""] += times
