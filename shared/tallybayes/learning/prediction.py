"""Answers: one, or many held as columns."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from operator import itemgetter
from typing import Any, Literal, Self, overload

import numpy as np

from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Numbers
from tallybayes.errors import InputError
from tallybayes.values import quote, tags_of

Status = Literal["ok", "inconclusive", "untrained", "error"]
STATUSES: list[Status] = ["ok", "inconclusive", "untrained", "error"]


@dataclass(slots=True)
class Prediction:
    """The answer for one row. The fields are those of a reply; see docs/wire.md."""

    status: Status
    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    events: int = 0
    ignored: list[str] = field(default_factory=list)
    id: str | None = None
    error: str | None = None
    explanation: dict[str, Any] | None = None
    audit: bool = False
    novelty: float | None = None
    context: str | None = None
    # Of a multilabel model, likeliest first. `label` is then the same set as a JSON array.
    labels: list[str] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The reply's form, which leaves out whatever does not exist."""
        reply: dict[str, Any] = {"status": self.status}
        if self.label is not None:
            reply |= {"label": self.label} if self.labels is None else {"labels": self.labels}
            reply["probabilities"] = self.probabilities
        reply["events"] = self.events
        reply["ignored"] = self.ignored
        for name in ("id", "error", "explanation", "novelty", "context"):
            if (value := getattr(self, name)) is not None:
                reply[name] = value
        if self.audit:
            reply["audit"] = True
        return reply


@dataclass(eq=False)
class Answers:
    """Many answers from one state of the model."""

    classes: list[str]
    probabilities: Floats  # by row and class
    events: int
    status: DictionaryColumn[Status]
    label: DictionaryColumn[str]
    ignored: DictionaryColumn[tuple[str, ...]]
    id: DictionaryColumn[str]
    error: DictionaryColumn[str]
    explanation: DictionaryColumn[dict[str, Any]]
    audit: DictionaryColumn[bool]
    novelty: Numbers | DictionaryColumn[float]
    context: str | None = None  # of the request, in a reply that a client has read
    multilabel: bool = False  # each label is a set of tags

    COLUMNS = ("status", "label", "ignored", "id", "error", "explanation", "audit", "novelty")

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, row: int) -> Prediction:
        label = self.label[row]
        probabilities = dict(zip(self.classes, self.probabilities[row].tolist(), strict=True))
        tags = tags_of(label) if self.multilabel and label else None
        return Prediction(
            self.status[row] or "error",
            label,
            {} if label is None else probabilities,
            self.events,
            list(self.ignored[row] or ()),
            self.id[row],
            self.error[row],
            self.explanation[row],
            bool(self.audit[row]),
            None if label is None else self.novelty[row],
            self.context,
            labels=tags and sorted(tags, key=lambda tag: -probabilities[tag]),
        )

    def between(self, start: int, stop: int) -> Self:
        if stop - start == len(self):
            return self
        rows = np.arange(start, stop)
        columns = {name: getattr(self, name).take(rows) for name in self.COLUMNS}
        return replace(self, probabilities=self.probabilities[start:stop], **columns)

    def fail(self, reasons: dict[int, str]) -> None:
        """Turn those rows' answers into errors."""
        if reasons:
            self.error = DictionaryColumn.of([reasons.get(row) for row in range(len(self))])
            self.status.codes[self.error.present] = STATUSES.index("error")
            self.label.codes[self.error.present] = MISSING
            self.ignored = DictionaryColumn(
                self.ignored.values, np.where(self.error.present, MISSING, self.ignored.codes)
            )
            self.probabilities[self.error.present] = np.nan


class Predictions(Sequence[Prediction]):
    """What `predict_many` returns: a sequence that builds each `Prediction` when it is read."""

    def __init__(self, parts: Sequence[Answers | list[Prediction]]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])

    @cached_property
    def labels(self) -> list[Any]:
        """Every row's label, or its set of tags. Far quicker than reading the rows one by one."""
        labels: list[Any] = []
        for part in self._parts:
            if not isinstance(part, Answers):
                labels += [p.label if p.labels is None else {*p.labels} for p in part]
            elif part.multilabel:
                labels += [label and {*tags_of(label)} for label in part.label.to_list()]
            else:
                labels += part.label.to_list()
        return labels

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, index: int) -> Prediction: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prediction]: ...
    def __getitem__(self, index: int | slice) -> Prediction | list[Prediction]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._parts[part][row - int(self._starts[part])]

    def __iter__(self) -> Iterator[Prediction]:
        return (part[row] for part in self._parts for row in range(len(part)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Predictions({self[:3]}{f' and {len(self) - 3:,} more' if len(self) > 3 else ''})"


def check_top(top: int | None) -> int | None:
    if top is not None and not (isinstance(top, Integral) and 0 < top < 10**9):
        raise InputError(f"top must be a whole number above zero, and is {quote(top)}")
    return top and int(top)


def likeliest(probabilities: dict[str, float], top: int) -> dict[str, float]:
    return dict(heapq.nlargest(top, probabilities.items(), itemgetter(1)))
