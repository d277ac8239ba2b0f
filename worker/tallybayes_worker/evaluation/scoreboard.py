"""The figures of an evaluation, summed up as rows come, in memory that does not grow with them."""

from collections import Counter, defaultdict
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import Floats, Ints, Mask
from tallybayes.errors import InputError
from tallybayes.learning.outcomes import (
    ClassQuality,
    Outcomes,
    Quality,
    f1_scores,
    is_of_row,
    ratio,
)
from tallybayes.learning.state import NO_CLASS, ClassCodes
from tallybayes.spec import Spec
from tallybayes.values import to_name

_CURVE_POINTS = 128  # at most; the stretch that each covers doubles as needed
_CONFIDENCE_BINS = 10
_CONFIDENCES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_POSITIVE_THRESHOLDS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_TOP = 3
_DISTINCT_SCORES = 2**18  # beyond so many, close ones are merged, so that memory stays flat


class Curve(NamedTuple):
    """One point for each threshold, from the highest to the lowest."""

    log_odds: Floats
    rows: Floats  # at or above it
    hits: Floats  # among those

    @property
    def average_precision(self) -> float | None:
        return ratio(np.diff(self.hits, prepend=0) @ (self.hits / self.rows), self.hits[-1])

    @property
    def roc_auc(self) -> float | None:
        hits, misses = np.append(0, self.hits), np.append(0, self.rows - self.hits)
        return ratio(np.trapezoid(hits, misses), hits[-1] * misses[-1])

    def at(self, threshold: float) -> tuple[float, float]:
        """The rows and the hits whose probability reaches a threshold."""
        reached = int((self.log_odds >= np.log(threshold / (1 - threshold)) - 1e-9).sum())
        return (self.rows[reached - 1], self.hits[reached - 1]) if reached else (0, 0)


class Ranking:
    """Rows counted by their log odds, which unlike probabilities do not saturate."""

    def __init__(self, distinct: int = _DISTINCT_SCORES) -> None:
        self._distinct = distinct
        self._scores = np.empty(0)
        self._counts = np.empty((2, 0))  # rows, hits
        self._bits = 40  # kept of each score, so that rounding noise breaks no tie

    def add(self, log_odds: Floats, hits: Mask) -> None:
        self._scores = np.append(self._scores, log_odds)
        self._counts = np.hstack([self._counts, [np.ones(len(hits)), hits]])
        if len(self._scores) > 2 * self._distinct:
            self._merge()

    def curve(self, reverse: bool = False) -> Curve:
        """With `reverse`, of the other class of two."""
        self._merge()
        rows, hits = self._counts
        if reverse:
            return Curve(-self._scores, rows.cumsum(), (rows - hits).cumsum())
        return Curve(self._scores[::-1], rows[::-1].cumsum(), hits[::-1].cumsum())

    def _merge(self) -> None:
        while True:
            fractions, exponents = np.frexp(self._scores)
            rounded = np.ldexp(np.round(np.ldexp(fractions, self._bits)), exponents - self._bits)
            self._scores, places = np.unique(rounded, return_inverse=True)
            self._counts = np.array([np.bincount(places, sums) for sums in self._counts])
            if len(self._scores) <= self._distinct:
                return
            self._bits = min(self._bits - 1, self._distinct.bit_length())


def log_odds(log_scores: Floats, chosen: Mask) -> Floats:
    """Of each row's chosen class against the rest. Both arguments are by class and row."""
    best = np.where(chosen, log_scores, -np.inf).max(axis=0)
    rest = np.logaddexp.reduce(np.where(chosen, -np.inf, log_scores), axis=0)
    with np.errstate(invalid="ignore"):
        odds: Floats = np.where(best == rest, 0.0, best - rest)
    return odds


class Scoreboard:
    """With no `positive` class here or in the spec, the rarer of two classes is ranked."""

    def __init__(self, spec: Spec, positive: str | None = None) -> None:
        self._target, self._flagged = spec.precision, spec.fold(spec.positive or "")
        self.positive = spec.fold(to_name(positive)) or self._flagged or None
        self.majority: str | None = None  # the baseline's answer, if not the commonest label here
        self.rows, self._last_truth = 0, ""
        self._sums = defaultdict[str, float](float)  # over the rows
        self._confusion: Counter[tuple[str, str]] = Counter()
        self._reliability = np.zeros((3, _CONFIDENCE_BINS))  # rows, confidence, correct
        self._curve, self._stretch = np.zeros(_CURVE_POINTS), 1
        self._followed = self.positive  # the class whose log odds are ranked
        self._by_confidence, self._by_class = Ranking(), Ranking()
        self._watched: list[Floats] = []

    @property
    def accuracy(self) -> float | None:
        return self._mean("correct")

    def watch(self, classes: list[str], truths: Ints, log_scores: Floats) -> None:
        """Keep what the outcomes will not tell of some rows' scores, until `add`."""
        self._followed = self._followed or classes[0]
        places = np.arange(len(classes))[:, None]
        true_scores = log_scores[truths, np.arange(len(truths))]
        ahead = (log_scores > true_scores) | ((log_scores == true_scores) & (places < truths))
        in_top = (ahead.sum(axis=0) < _TOP) & (true_scores > -np.inf)
        confidence = log_odds(log_scores, places == log_scores.argmax(axis=0))
        followed = np.array([label == self._followed for label in classes])
        odds = log_odds(log_scores, followed[:, None])
        self._watched.append(np.array([in_top, confidence, odds, followed[truths]]))

    def add(self, outcomes: Outcomes, codes: ClassCodes, trained: Mask, counted: Mask) -> None:
        """The outcomes of the watched rows. `trained` says which met a model of two classes."""
        in_top, confidence, odds, is_followed = np.hstack(self._watched)[:, counted]
        outcomes, trained, self._watched = outcomes[counted], trained[counted], []
        if not len(outcomes):
            return
        self._by_confidence.add(np.where(trained, confidence, -np.inf), outcomes["correct"])
        self._by_class.add(odds, is_followed > 0)
        labels = np.array([*codes.names, ""], object)  # an empty model's answer is the last
        truths, answers = (labels[codes.find(outcomes[name])] for name in ("truth", "answer"))
        self._confusion.update(zip(truths, answers, strict=True))
        repeats, self._last_truth = truths == [self._last_truth, *truths[:-1]], truths[-1]
        ok = trained & ~outcomes["inconclusive"]
        acted_on = ok & (answers == self._flagged) if self._flagged else ok
        self._count(outcomes, ok, outcomes["correct"][acted_on], in_top=in_top, repeats=repeats)

    def threshold_curve(self) -> Curve:
        """Over the positive class's probability if one was named, and else over the answer's."""
        return (self._by_class if self.positive else self._by_confidence).curve()

    def report(self, names: dict[str, str], parents: dict[str, str]) -> dict[str, Any]:
        """`names` shows each folded class. `parents` shows those that only a parent may answer."""
        answers = {answer: parents.get(answer, answer) for _, answer in self._confusion if answer}
        names = dict(sorted((answers | names).items()))
        labelled, answered = Counter[str](), Counter[str]()
        confusion: dict[str, dict[str, int]] = {name: {} for name in names.values()}
        for (truth, answer), n in sorted(self._confusion.items()):
            labelled[truth] += n
            answered[answer] += n
            if answer:
                confusion[names[truth]][names[answer]] = n
        baseline = max(labelled.values()) if self.majority is None else labelled[self.majority]
        classes = {
            name: ClassQuality(labelled[label], answered[label], self._confusion[label, label])
            for label, name in names.items()
        }
        rows, confidence, correct = self._reliability[:, self._reliability[0] > 0]
        return self._totals(classes) | {
            "top3_accuracy": self._mean("in_top"),
            "baseline_accuracy": ratio(baseline, self.rows),
            "repeat_accuracy": self._mean("repeats"),
            "calibration_error": ratio(abs(confidence - correct).sum(), self.rows),
            **self._ranking_of_positive(names, labelled),
            "thresholds": self._thresholds(),
            "confusion": confusion,
            "reliability": [
                {"rows": int(n), "confidence": said / n, "accuracy": right / n}
                for n, said, right in zip(rows, confidence, correct, strict=True)
            ],
        }

    def _count(self, outcomes: Outcomes, ok: Mask, claims: Mask, **more: Floats | Mask) -> None:
        """`claims` has one item for each answer that is acted on: whether it is right."""
        columns = {name: outcomes[name] for name in ("correct", "loss", "inconclusive")}
        for name, column in (columns | more | {"ok": ok, "acted_rightly": claims}).items():
            self._sums[name] += float(column.sum())
        self._sums["acted_on"] += len(claims)
        confidence, correct = outcomes["confidence"], outcomes["correct"]
        bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)
        for sums, amounts in zip(self._reliability, (None, confidence, correct), strict=True):
            sums += np.bincount(bins, amounts, _CONFIDENCE_BINS)
        first, self.rows = self.rows, self.rows + len(outcomes)
        while self.rows > self._stretch * _CURVE_POINTS:
            halved = self._curve.reshape(-1, 2).sum(axis=1)
            self._curve, self._stretch = np.append(halved, 0 * halved), 2 * self._stretch
        points = np.arange(first, self.rows) // self._stretch
        self._curve += np.bincount(points, correct, _CURVE_POINTS)

    def _mean(self, name: str) -> float | None:
        return ratio(self._sums[name], self.rows)

    def _totals(self, classes: dict[str, ClassQuality]) -> dict[str, Any]:
        """The figures that a model with tags has too."""
        precision = ratio(self._sums["acted_rightly"], self._sums["acted_on"])
        routing = {"target_precision": self._target, "precision": precision}
        return {
            "rows": self.rows,
            "correct": int(self._sums["correct"]),
            "accuracy": self.accuracy,
            "log_loss": self._mean("loss"),
            "inconclusive": self._mean("inconclusive"),
            **(routing | {"coverage": self._mean("ok")} if self._target else {}),
            "classes": {
                name: {"rows": c.labelled, "precision": c.precision, "recall": c.recall}
                for name, c in classes.items()
            },
            "curve": self._points(),
        }

    def _ranking_of_positive(self, names: dict[str, str], labelled: Counter[str]) -> dict[str, Any]:
        if not self.positive and len(names) != 2:
            return {}
        positive = self.positive or min(reversed(names), key=labelled.__getitem__)
        curve = self._by_class.curve(reverse=positive != self._followed)
        return {
            "positive": names.get(positive, positive),
            "average_precision": curve.average_precision,
            "roc_auc": curve.roc_auc,
        }

    def _thresholds(self) -> list[dict[str, float | None]]:
        curve, table = self.threshold_curve(), []
        for threshold in _POSITIVE_THRESHOLDS if self.positive else _CONFIDENCES:
            rows, hits = curve.at(threshold)
            shares = {"coverage": ratio(rows, self.rows), "precision": ratio(hits, rows)}
            recall = {"recall": ratio(hits, curve.hits[-1])} if self.positive else {}
            table.append({"threshold": threshold, **shares, **recall})
        return table

    def _points(self) -> list[dict[str, float]]:
        """The accuracy over each of some thirty stretches, with the row at which it ends."""
        stretch = 4 * self._stretch
        sums = self._curve.reshape(-1, 4).sum(axis=1).tolist()
        # A short last stretch would be mostly noise, so it joins the one before.
        starts = range(0, max(self.rows - stretch // 2, min(self.rows, 1)), stretch)
        sums[len(starts) - 1] += sum(sums[len(starts) :])
        ends = [*starts[1:], self.rows]
        return [
            {"row": end, "accuracy": right / (end - start)}
            for start, end, right in zip(starts, ends, sums, strict=False)
        ]


class TagScoreboard(Scoreboard):
    """For a multilabel model. A row is right if its whole set is."""

    def __init__(self, spec: Spec, positive: str | None = None) -> None:
        if positive:
            raise InputError("a positive class has no meaning with tags: each is listed")
        super().__init__(spec)
        self._tags: defaultdict[str, Ints] = defaultdict(lambda: np.zeros(3, np.intp))

    def add(self, outcomes: Outcomes, codes: ClassCodes, trained: Mask, counted: Mask) -> None:
        rows = (is_row := is_of_row(outcomes)).cumsum() - 1
        ok = (counted & trained)[rows] & ~outcomes["inconclusive"]
        acted_on = ok & ~is_row & (outcomes["answer"] != NO_CLASS)
        for tag, quality in Quality.of(outcomes[counted[rows]], codes).classes.items():
            self._tags[tag] += astuple(quality)
        self._count(outcomes[is_row][counted], ok[is_row], outcomes["correct"][acted_on])

    def threshold_curve(self) -> Curve:
        raise InputError("there is no plot for a model with tags")

    def report(self, names: dict[str, str], parents: dict[str, str]) -> dict[str, Any]:
        met = sorted(self._tags.keys() & names)
        tags = {names[tag]: ClassQuality(*self._tags[tag].tolist()) for tag in met}
        return self._totals(tags) | f1_scores(tags.values())


def new_scoreboard(spec: Spec, positive: str | None = None) -> Scoreboard:
    return (TagScoreboard if spec.multilabel else Scoreboard)(spec, positive)
