"""Answers: one, or many held as columns."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Self, overload

import numpy as np

from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask, Numbers
from tallybayes.errors import InputError
from tallybayes.features.base import FEW_CLASSES
from tallybayes.learning.cutoff import SUMMARY, CheckWindow, Claims, log_odds
from tallybayes.learning.naive_bayes import Prior, RowScores, Scores
from tallybayes.learning.state import State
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


# From scores to an answer and its status: ties, thresholds, `min_events` and the cutoff.


TIE = 1e-9  # log scores this close are equal, and the class that sorts first wins

_OK, _INCONCLUSIVE, _UNTRAINED = map(STATUSES.index, STATUSES[:3])


class Verdicts(NamedTuple):
    probabilities: Floats  # by class and row
    answers: Ints  # positions among the classes; MISSING where the model was empty
    statuses: Ints  # positions in STATUSES
    log_scores: Floats  # by class and row; the top one is zero, and they do not saturate


class Decision:
    """The policy of one spec. Classes always come folded and sorted."""

    def __init__(self, state: State) -> None:
        spec = self._spec = state.spec
        self.weights = Prior(spec).weights  # where the spec has a table, the only classes allowed
        self._parameters = state.parameters
        self._positive = spec.fold(spec.positive or "")
        self._threshold = (spec.threshold or 0.0) * (1 - TIE)
        self._min_confidence = spec.min_confidence * (1 - TIE)
        self._max_novelty = math.inf if spec.max_novelty is None else spec.max_novelty
        self._cutoff: tuple[str | None, float] = None, math.inf  # with the summary that gave it

    @property
    def cutoff(self) -> float:
        """In log-odds; infinite until there is one."""
        if (summary := self._parameters.get(SUMMARY)) != self._cutoff[0]:
            self._cutoff = summary, CheckWindow(self._spec, self._parameters).cutoff
        return self._cutoff[1]

    def claims(self, answers: Ints, classes: list[str]) -> Ints:
        """The class that each row's check is about."""
        if not self._positive:
            return answers
        at = classes.index(self._positive) if self._positive in classes else MISSING
        return np.full(len(answers), at)

    def decide(
        self, scored: Scores, classes: list[str], follow: Callable[[Claims], Floats] | None = None
    ) -> Verdicts:
        """`follow` checks rows as they are learned, and says which cutoff each of them met."""
        scores, prior, rows = scored.total, scored.prior, scored.total.shape[1]
        known = np.broadcast_to((prior > -np.inf).sum(axis=0), rows)
        top = scores.max(axis=0, initial=-np.inf)
        informed = scored.given & (top > -np.inf)
        if not informed.all():
            scores = np.where(informed, scores, prior)
            top = np.where(known > 0, scores.max(axis=0, initial=-np.inf), 0)
        scores = scores - top
        probabilities = np.exp(scores)
        total = np.maximum(probabilities.sum(axis=0), 1)
        probabilities /= total

        sure = informed & (known > 1) & (1 / total >= self._min_confidence)
        if scored.novelty is not None:
            sure &= ~(scored.novelty > self._max_novelty)

        # Each row's answer is its claim if that is made, and otherwise the best of the others.
        others = _first(scores >= -TIE)
        claims, made = self.claims(others, classes), np.full(rows, not self._positive)
        if self._positive in classes:
            at = classes.index(self._positive)
            made = (prior[at] > -np.inf) & (probabilities[at] >= self._threshold)
            rest = np.where(np.arange(len(scores))[:, None] == at, -np.inf, scores)
            others = _first(rest >= rest.max(axis=0) - TIE)
            others[rest.max(axis=0) == -np.inf] = at

        if classes and (follow or self._spec.precision):
            odds = log_odds(probabilities, claims)
            eligible = sure & made & self._have_enough_events(claims, scored.events)
            cutoffs = follow(Claims(claims, odds, known > 1, eligible)) if follow else self.cutoff
            if self._spec.precision:
                made = made & (odds >= cutoffs)
                sure &= cutoffs < math.inf if self._positive else made

        answers = np.where(made, claims, others)
        answers[known == 0] = MISSING
        if classes and self._spec.min_events:
            sure &= self._have_enough_events(answers, scored.events)
        statuses = np.where(sure, _OK, _INCONCLUSIVE)
        statuses[known < 2] = _UNTRAINED
        return Verdicts(probabilities, answers, statuses, scores)

    def decide_one(
        self, row: RowScores, classes: list[str], follow: Callable[[Claims], Floats] | None = None
    ) -> tuple[list[float], int, Status]:
        """`decide` for one row of a model that has a class: its probabilities, answer and status.

        A plain answer is worked out here, since NumPy's overhead would outweigh the work.
        """
        is_plain = not (follow or self._spec.precision or self._spec.min_events)
        if is_plain and row.given and len(classes) > 1 and (found := _normalise(row.total)):
            shares, answer, top_share = found
            at = (
                classes.index(self._positive)
                if self._positive and self._positive in classes
                else None
            )
            if at is not None and shares[at] >= self._threshold:
                answer = at
            if at != answer or shares[answer] >= self._threshold:
                is_novel = row.novelty is not None and row.novelty > self._max_novelty
                sure = top_share >= self._min_confidence and not is_novel
                return shares, answer, "ok" if sure else "inconclusive"
        total, prior, events = (np.array(part, float)[:, None] for part in row[:3])
        novelty = None if row.novelty is None else np.array([row.novelty])
        scores = Scores(total, prior, events, np.array([row.given]), {}, novelty=novelty)
        with np.errstate(all="ignore"):
            probabilities, answers, statuses, _ = self.decide(scores, classes, follow)
        return probabilities[:, 0].tolist(), int(answers[0]), STATUSES[statuses[0]]

    def _have_enough_events(self, answers: Ints, events: Floats) -> Mask:
        rows = np.arange(len(answers)) if events.shape[1] > 1 else 0
        enough: Mask = events[answers, rows] >= self._spec.min_events
        return enough


def _normalise(scores: Any) -> tuple[list[float], int, float] | None:
    """One row's probabilities, best class and top probability; None if all are ruled out."""
    is_array = len(scores) > FEW_CLASSES
    if (top := scores.max() if is_array else max(scores)) == -math.inf:
        return None
    if is_array:
        odds = np.exp(scores - top)
        total = odds.sum()
        return (odds / total).tolist(), int((scores >= top - TIE).argmax()), float(1 / total)
    odds = [math.exp(score - top) for score in scores]
    total = sum(odds)
    best = next(at for at, score in enumerate(scores) if score >= top - TIE)
    return [share / total for share in odds], best, 1 / total


def _first(mask: Mask) -> Ints:
    """The first true class of each row."""
    if len(mask) > 8:  # argmax is slow along a short axis
        first: Ints = mask.argmax(axis=0)
        return first
    first = np.zeros(mask.shape[1], np.intp)
    for position in reversed(range(len(mask))):
        first[mask[position]] = position
    return first
