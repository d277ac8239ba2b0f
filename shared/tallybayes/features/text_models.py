"""What the text models share, and the three textbook ones.

Most tokens have a count in few classes. So a row gets a baseline in every class, as if all its
known tokens had a count of zero there, and a correction for each count that they do have.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from tallybayes.counts.keys import keys_of
from tallybayes.counts.running import Items, Met, RunningCounts, Timeline
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cells, Tally
from tallybayes.data.columns import MISSING, Floats, Ints
from tallybayes.features.base import (
    Counted,
    Evidence,
    RowEvidence,
    as_row_scores,
    side_table,
    smoothed,
    sum_cells,
)
from tallybayes.features.tokens import Texts, Tokenizer
from tallybayes.spec import Spec

LEAST_ALPHA = 1e-10  # where zero would make a term infinite
EXPLAINED_AT_ONCE = 2**18  # tokens times classes

_STRIDE = 128  # rows for which Bernoulli's histogram is laid out at once

Term = Callable[[Floats | Ints], Floats]


class Standing(NamedTuple):
    """The sums over a table, as each row meets them."""

    totals: Floats  # by class and row: the class's count of all tokens
    vocabulary: Floats  # by row: how many tokens the model knows
    length: Floats  # by row: how many of those it holds


class TokenModel(Counted[Texts]):
    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self.tokenizer: Tokenizer = self.column_of([]).tokenizer

    def tokens(self, value: Any) -> list[str]:
        return self.tokenizer.tokens(value)

    def working_set(self, column: Texts, classes: int) -> Floats:
        return column.sizes / (2 * classes) + 0.25

    def tally(self, column: Texts, timeline: Timeline, into: Tally) -> None:
        items, spellings = column.items, column.spellings(self.counts.spellings)
        learned, labels = timeline.labels_of(items.rows)
        times = None if self.tokenizer.once else items.times.take(learned)
        cells = sum_cells(items.keys, items.tokens.take(learned), labels, timeline.classes, times)
        cells.spellings = spellings
        into.count(self.name, cells if timeline.learned.all() else cells.take(slice(None)))

    def score(self, column: Texts, timeline: Timeline) -> Evidence:
        items, size = column.items, len(column)
        running = self._running(items, timeline)
        lengths = np.bincount(items.rows, items.times, size)
        totals = timeline.running(self.counts.totals(timeline.classes), lengths)
        vocabulary = timeline.vocabulary(self.counts.distinct, running.unseen_in)
        standing = Standing(
            np.ascontiguousarray(np.broadcast_to(totals, (len(totals), size))),
            np.maximum(np.broadcast_to(vocabulary, size), 1),
            np.bincount(items.rows, items.times * running.known, size).astype(float, copy=False),
        )
        return self._evidence(column, timeline, running, standing)

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        met, standing = self._meet(Counter(self.tokens(value)), classes)
        if not len(met.counts):
            return [], True
        with np.errstate(all="ignore"):
            return [as_row_scores(self._score([met], standing)[:, 0])], False

    def contributions(self, value: Any, classes: list[str]) -> Iterator[tuple[str, Floats]]:
        """What each known token adds to the score of a text that holds it."""
        bag = Counter(self.tokens(value))
        found = zip(bag.items(), self._meet(bag, classes)[0].known, strict=True)
        known = [item for item, is_known in found if is_known]
        step = max(EXPLAINED_AT_ONCE // max(len(classes), 1), 1)
        for start in range(0, len(known), step):
            times = dict(known[start : start + step])
            alone = self.column_of([(), *((token,) * n for token, n in times.items())])
            scores = self.score(alone, Timeline.fixed(classes, len(alone))).log_likelihood
            yield from zip(times, (scores[:, 1:] - scores[:, :1]).T, strict=True)

    def _running(self, items: Items, timeline: Timeline) -> RunningCounts:
        return RunningCounts(self.counts, items, timeline)

    def _score(self, mets: Iterable[Met], standing: Standing) -> Floats:
        """By class and row. What it gives a row with no known token is not used."""
        raise NotImplementedError

    def _evidence(
        self, column: Texts, timeline: Timeline, running: RunningCounts, standing: Standing
    ) -> Evidence:
        given = standing.length > 0
        scores = np.where(given, self._score(running, standing), 0)
        return Evidence(scores, given, column.present & ~given)

    def _meet(self, bag: Counter[str], classes: list[str]) -> tuple[Met, Standing]:
        """The stored counts, for one row."""
        counts, times = self.counts, np.fromiter(bag.values(), np.intp, len(bag))
        met = Met.of(counts.sparse(keys_of(list(bag)), classes), np.zeros_like(times), times)
        sums = np.array([[counts.distinct], [times @ met.known]], float)
        return met, Standing(counts.totals(classes)[:, None], *sums)


def add_up(mets: Iterable[Met], term: Callable[[Met], Floats], like: Floats) -> Floats:
    """By class and row: the sum of a term of each count, for each time that its token occurs."""
    sums = np.zeros(like.size)
    for met in mets:
        np.add.at(sums, met.places, term(met) * met.times.take(met.items))
    return sums.reshape(like.shape)


class Multinomial(TokenModel):
    def _score(self, mets: Iterable[Met], standing: Standing) -> Floats:
        alpha, (totals, vocabulary, length) = self.alpha, standing
        if alpha:
            gains = add_up(mets, lambda met: np.log1p(met.counts / alpha), totals)
            return gains + length * np.log(alpha / (totals + alpha * vocabulary))
        # A class that lacks one of the tokens is ruled out, unless it has none at all.
        scores = add_up(mets, lambda met: np.log(met.counts), totals) - length * np.log(totals)
        scores[add_up(mets, lambda met: np.ones(len(met.counts)), totals) < length] = -np.inf
        return np.where(totals == 0, -length * np.log(vocabulary), scores)


class Complement(TokenModel):
    """A token speaks for a class by being rare in all the others."""

    def _score(self, mets: Iterable[Met], standing: Standing) -> Floats:
        alpha, (totals, vocabulary, length) = max(self.alpha, LEAST_ALPHA), standing
        scores: Floats = length * np.log(totals.sum(axis=0) - totals + alpha * vocabulary)
        for met in mets:
            overall = met.by_item(met.counts)
            absent = np.log(overall + alpha) * met.known
            gains = absent.take(met.items) - np.log(overall.take(met.items) - met.counts + alpha)
            np.add.at(scores.reshape(-1), met.places, gains * met.times.take(met.items))
            scores -= np.bincount(met.rows, absent * met.times, len(length))
        return scores


class _WithHistograms(Counts):
    """Also knows, for each class, how many tokens have each count."""

    def __init__(self) -> None:
        super().__init__()
        self.histograms: dict[str, Counter[int]] = {}

    def scratch(self) -> Self:
        other = super().scratch()
        other.histograms = dict(self.histograms)
        return other

    def _changed(self, cells: Cells, before: Ints, after: Ints) -> None:
        changes: dict[str, Counter[int]] = {}
        for counts, sign in (before, -1), (after, 1):
            numbers = (counts * len(cells.labels) + cells.classes)[counts > 0]
            found = (part.tolist() for part in np.unique(numbers, return_counts=True))
            for number, tokens in zip(*found, strict=True):
                count, at = divmod(number, len(cells.labels))
                changes.setdefault(cells.labels[at], Counter())[count] += sign * tokens
        for label, change in changes.items():
            self.histograms[label] = self.histograms.get(label, Counter()) + change


class Bernoulli(TokenModel):
    """Text as a set of tokens, where those that are absent are evidence too.

    With N texts in a class, n of which hold a token, the token scores `(n + α) / (N + 2α)` where it
    is present and `(N - n + α) / (N + 2α)` where it is not. The absent ones are summed over a
    histogram of n, so the cost does not follow the size of the vocabulary.
    """

    table = _WithHistograms
    counts: _WithHistograms

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._texts = side_table(name, "texts")
        self.tables[self._texts] = Counts()

    def changed(self) -> None:
        self._empty: tuple[list[str], Floats] | None = None  # the scores of a text with no token

    def tally(self, column: Texts, timeline: Timeline, into: Tally) -> None:
        super().tally(column, timeline, into)
        texts = np.where(column.present, 0, MISSING)
        into.count(self._texts, sum_cells(keys_of([""]), texts, timeline.labels, timeline.classes))

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        if not (self.alpha and self.counts.distinct):
            return Counted.score_one(self, value, classes)
        if self._empty is None or self._empty[0] != classes:
            with np.errstate(all="ignore"):
                empty = self.score(self.column_of([()]), Timeline.fixed(classes, 1))
            self._empty = classes, empty.log_likelihood
        met, standing = self._meet(Counter(self.tokens(value)), classes)
        swaps = self._score([met], standing._replace(totals=self._text_counts(classes)[:, None]))
        return [as_row_scores((self._empty[1] + swaps)[:, 0])], not len(met.counts)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        counts, texts = self.counts.block(values, classes), self._text_counts(classes)
        return smoothed(counts[:, :-1], texts[:, None], self.alpha, 2, 2)

    def _evidence(
        self, column: Texts, timeline: Timeline, running: RunningCounts, standing: Standing
    ) -> Evidence:
        texts = timeline.running(self._text_counts(timeline.classes), column.present)
        standing = standing._replace(totals=(texts := texts + np.zeros(len(column))))
        size = timeline.vocabulary(self.counts.distinct, running.unseen_in)
        rows, before, _ = running.raised()

        def over_vocabulary(term: Term) -> Floats:
            """Sum a term of each token's numerator: all as if absent, then swap those present."""
            sums = self._score(running, standing, term)
            for at, label in enumerate(timeline.classes):
                mine = (timeline.labels == at) & column.present
                steps, moved = mine.cumsum() - mine, mine.take(rows) if mine.any() else []
                histogram = self.counts.histograms.get(label, Counter())
                moves = steps.take(rows[moved]), before[moved]
                absent, tokens = _absent(term, histogram, texts[at, :1].sum(), steps, *moves)
                sums[at] += absent + (size - tokens) * term(texts[at])
            return sums

        scores = over_vocabulary(self._log) - size * np.log(texts + 2 * self.alpha)
        if self.alpha == 0:
            scores[over_vocabulary(lambda n: (n == 0).astype(float)) > 0] = -np.inf
            scores = np.where(texts == 0, size * math.log(0.5), scores)
        given = column.present & (size > 0)
        return Evidence(np.where(given, scores, 0), given, column.present & (standing.length == 0))

    def _score(self, mets: Iterable[Met], standing: Standing, term: Term | None = None) -> Floats:
        """What swapping a row's known tokens from absent to present adds. Totals are of texts."""
        of, texts = term or self._log, standing.totals
        never = of(np.zeros(1)) - of(texts)  # the swap, for a token that the class lacks

        def gains(met: Met) -> Floats:
            absences = np.maximum(texts.take(met.places) - met.counts, 0)
            return of(met.counts) - of(absences) - never.take(met.places)

        return standing.length * never + add_up(mets, gains, texts)

    def _log(self, n: Floats | Ints) -> Floats:
        return np.log(np.where(n + self.alpha > 0, n + self.alpha, 1))

    def _text_counts(self, classes: list[str]) -> Floats:
        return self.tables[self._texts].totals(classes)


def _absent(
    term: Term, histogram: Counter[int], texts: float, steps: Ints, when: Ints, moved: Ints
) -> tuple[Floats, Floats]:
    """By row, in one class: the sum of `term(N - n)` over the tokens that it has, and their number.

    `steps` says how many of the class's texts precede each row. At each of the steps `when`, one
    token goes from the count `moved` to the next.
    """
    order = when.argsort()
    when, moved = when.take(order), moved.take(order)
    levels = np.unique(np.concatenate([[0], list(histogram), moved, moved + 1]))
    state = np.zeros(len(levels))
    state[levels.searchsorted(list(histogram))] = list(histogram.values())
    source, sums, tokens = levels.searchsorted(moved), [], []
    for start in range(0, stop := steps.max(initial=0) + 1, _STRIDE):
        some = np.arange(start, min(start + _STRIDE, stop))
        now = slice(*when.searchsorted([start, start + len(some)]))
        moves = np.zeros((len(some) + 1, len(levels)))
        moves[0] = state
        np.add.at(moves, (when[now] - start + 1, source[now]), -1)
        np.add.at(moves, (when[now] - start + 1, source[now] + 1), 1)
        states = moves.cumsum(axis=0)
        state, states = states[-1], states[:-1, 1:]  # level zero is the rest of the vocabulary
        sums.append((states * term(texts + some[:, None] - levels[1:])).sum(axis=1))
        tokens.append(states.sum(axis=1))
    return np.concatenate(sums)[steps], np.concatenate(tokens)[steps]
