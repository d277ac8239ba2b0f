"""Answers, one or many, and the policy that makes them from scores."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Self, overload

import numpy as np

from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask, Numbers
from tallybayes.errors import InputError
from tallybayes.learning.cutoff import SUMMARY, CheckWindow, Claims, log_odds
from tallybayes.learning.naive_bayes import TIE, RowScores, Scores
from tallybayes.learning.state import ClassCodes, State
from tallybayes.values import quote, tags_of

Status = Literal["ok", "inconclusive", "untrained", "error"]
STATUSES: list[Status] = ["ok", "inconclusive", "untrained", "error"]
_OK, INCONCLUSIVE, _UNTRAINED, _ERROR = range(4)  # their positions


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
        reply["events"], reply["ignored"] = self.events, self.ignored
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
            failed, ignored = self.error.present, self.ignored
            self.status.codes[failed], self.label.codes[failed] = _ERROR, MISSING
            self.ignored = replace(ignored, codes=np.where(failed, MISSING, ignored.codes))
            self.probabilities[failed] = np.nan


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


def status_codes(trained: Mask, sure: Mask) -> Ints:
    return np.where(trained, np.where(sure, _OK, INCONCLUSIVE), _UNTRAINED)


class Verdicts(NamedTuple):
    probabilities: Floats  # by class and row
    # Positions among the classes, or MISSING where there were none. Of tags: which ones apply.
    answers: Any
    statuses: Ints  # positions in STATUSES
    log_scores: Floats  # by class and row; the top one is zero, and they do not saturate
    served_scores: Sequence[bytes]


class Checking(NamedTuple):
    """What it takes to check some rows' answers against their labels, as they are learned."""

    window: CheckWindow
    codes: ClassCodes
    truths: Any  # in the form of `Verdicts.answers`
    learned: Mask
    served_scores: Sequence[bytes] = ()


class Decision:
    """Ties, thresholds, `min_events` and the cutoff of one spec. Classes come folded and sorted."""

    def __init__(self, state: State) -> None:
        spec = self._spec = state.spec
        self._state, self._positive = state, spec.fold(spec.positive or "")
        self._threshold = (spec.threshold or 0.0) * (1 - TIE)
        self._min_confidence = spec.min_confidence * (1 - TIE)
        self._max_novelty = math.inf if spec.max_novelty is None else spec.max_novelty
        self._cutoff: tuple[str | None, float] = None, math.inf  # with the summary that gave it

    @property
    def cutoff(self) -> float:
        """In log-odds; infinite until there is one."""
        if (summary := self._state.parameters.get(SUMMARY)) != self._cutoff[0]:
            self._cutoff = summary, CheckWindow(self._spec, self._state.parameters).cutoff
        return self._cutoff[1]

    def claims(self, answers: Ints, classes: list[str]) -> Ints:
        """The class that each row's check is about."""
        return np.full(len(answers), self._find_positive(classes)) if self._positive else answers

    def labels(self, shown: list[str], answers: Any) -> DictionaryColumn[str]:
        return DictionaryColumn(shown, answers)

    def decide(
        self, scores: Scores, classes: list[str], checking: Checking | None = None
    ) -> Verdicts:
        spec, (probabilities, log_scores, informed) = self._spec, scores.normalised()
        rows, served = len(informed), scores.served_scores
        if not classes:
            answers, statuses = np.full(rows, MISSING), np.full(rows, _UNTRAINED)
            return Verdicts(probabilities, answers, statuses, log_scores, served)
        known = np.broadcast_to((scores.prior > -np.inf).sum(axis=0), rows)
        sure = informed & (known > 1) & ~(scores.novelty > self._max_novelty)
        if self._min_confidence:
            sure &= probabilities.max(axis=0) >= self._min_confidence

        # Each row's answer is its claim if that is made, and otherwise the best of the others.
        if (at := self._find_positive(classes)) == MISSING:
            others, made = (log_scores >= -TIE).argmax(axis=0), np.full(rows, not self._positive)
        else:
            made = (scores.prior[at] > -np.inf) & (probabilities[at] >= self._threshold)
            rest = np.where(np.arange(len(classes))[:, None] == at, -np.inf, log_scores)
            top = rest.max(axis=0)
            others = np.where(top > -np.inf, (rest >= top - TIE).argmax(axis=0), at)
        claims = self.claims(others, classes)

        if checking or spec.precision:
            odds = log_odds(probabilities, claims)
            if checking:
                eligible = sure & made & self._have_enough_events(claims, scores.events)
                window, _, truths, learned, _ = checking
                claimed = Claims(claims, odds, known > 1, eligible)
                cutoffs = window.follow(classes, truths, learned, claimed)
            else:
                cutoffs = np.array(self.cutoff)
            made &= odds >= cutoffs
            sure &= cutoffs < math.inf if self._positive else made

        answers = np.where(known > 0, np.where(made, claims, others), MISSING)
        if spec.min_events:
            sure &= self._have_enough_events(answers, scores.events)
        return Verdicts(probabilities, answers, status_codes(known > 1, sure), log_scores, served)

    def decide_one(self, row: RowScores, classes: list[str]) -> tuple[list[float], int, Status]:
        """`decide` for one row: its probabilities, answer and status.

        A plain answer is worked out here, since NumPy's overhead would outweigh the work.
        """
        if not classes:
            return [], MISSING, "untrained"
        is_plain = len(classes) > 1 and not (self._spec.precision or self._spec.min_events)
        if is_plain and (found := row.normalised()):
            (shares, best), at = found, self._find_positive(classes)
            is_made = at != MISSING and shares[at] >= self._threshold
            if is_made or at != best:
                is_novel = row.novelty is not None and row.novelty > self._max_novelty
                sure = shares[best] >= self._min_confidence and not is_novel
                return shares, at if is_made else best, "ok" if sure else "inconclusive"
        with np.errstate(all="ignore"):
            probabilities, answers, statuses, *_ = self.decide(row.as_batch(), classes)
        return probabilities[:, 0].tolist(), int(answers[0]), STATUSES[statuses[0]]

    def _find_positive(self, classes: list[str]) -> int:
        positive = self._positive
        return classes.index(positive) if positive and positive in classes else MISSING

    def _have_enough_events(self, answers: Ints, events: Floats) -> Mask:
        rows = np.arange(len(answers)) if events.shape[1] > 1 else 0
        enough: Mask = events[answers, rows] >= self._spec.min_events
        return enough
