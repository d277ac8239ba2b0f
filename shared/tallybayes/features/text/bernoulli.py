"""Text as a set of tokens, where those that are absent are evidence too.

With N texts in a class, n of which hold a token, the token scores `(n + α) / (N + 2α)` where it
is present and `(N - n + α) / (N + 2α)` where it is not. The absent ones are summed over a
histogram of n, so the cost does not follow the size of the vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeVar

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Bags, DictionaryColumn, Floats
from tallybayes.features.base import Evidence, Feature, as_row_scores, smoothed
from tallybayes.features.text.bags import Text, sum_by_row
from tallybayes.spec import Spec

TEXTS = ""  # the value under which a class's texts are counted; no token is empty
_STRIDE = 128  # rows for which the histogram is laid out at once

K = TypeVar("K")
Term = Callable[[Floats], Floats]


class Bernoulli(Text):
    def __init__(self, name: str, spec: Spec) -> None:
        self._texts: Counter[str] = Counter()
        self._histograms: dict[str, Counter[int]] = {}  # class -> n -> tokens with that count
        super().__init__(name, spec)

    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        self._empty: tuple[list[str], Floats, Floats] | None = None  # until a cell changes

    def get(self, value: str, label: str) -> int:
        return self._texts[label] if value == TEXTS else super().get(value, label)

    def set(self, label: str, amounts: dict[str, int]) -> None:
        tokens, self._empty = dict(amounts), None
        if TEXTS in tokens:
            _add(self._texts, label, tokens.pop(TEXTS) - self._texts[label])
        histogram = self._histograms.setdefault(label, Counter())
        for token, amount in tokens.items():
            if old := self.counts.get(token, label):
                _add(histogram, old, -1)
            if amount:
                histogram[amount] += 1
        if not histogram:
            del self._histograms[label]
        super().set(label, tokens)

    def add(self, label: str, amounts: dict[str, int]) -> None:
        Feature.add(self, label, amounts)  # through `set`, which keeps the histograms

    def scratch(self) -> Self:
        other = super().scratch()
        other._texts = self._texts.copy()
        other._histograms = {label: own.copy() for label, own in self._histograms.items()}
        return other

    def dump(self, into: Tally) -> None:
        super().dump(into)
        into.counts.update({(self.name, TEXTS, label): n for label, n in self._texts.items()})

    def tally(self, column: Bags, timeline: Timeline, into: Tally) -> None:
        self._count(column.tokens, timeline.labels[column.rows], None, timeline.classes, into)
        texts = DictionaryColumn([TEXTS], column.present.astype(np.intp) - 1)
        self._count(texts, timeline.labels, None, timeline.classes, into)

    def tally_one(self, value: list[str], label: str, into: Tally) -> None:
        into.counts.update({(self.name, token, label): 1 for token in [TEXTS, *value]})

    def score(self, column: Bags, timeline: Timeline) -> Evidence:
        stored = self.counts.block(column.tokens.values, timeline.classes)
        counts = timeline.running_by_value(stored, column.tokens, column.rows)
        known = counts.any(axis=0)
        texts = timeline.running(self._text_counts(timeline.classes), column.present)
        texts = np.broadcast_to(texts, (len(counts), len(column)))
        size = timeline.vocabulary(self.counts.distinct, column.rows[~known])

        def over_vocabulary(term: Term) -> Floats:
            """Sum a term of each token's numerator: all as if absent, then swap those present."""
            swaps = term(counts) - term(texts.take(column.rows, axis=1) - counts)
            swaps[:, ~known] = 0
            absent = partial(self._absent, term, column, timeline, size)
            return sum_by_row(swaps, column) + np.array(
                [absent(c, counts[c], texts[c]) for c in range(len(counts))]
            ).reshape(texts.shape)

        scores = over_vocabulary(lambda n: np.log(np.where(n + self.alpha > 0, n + self.alpha, 1)))
        scores -= size * np.log(texts + 2 * self.alpha)
        if self.alpha == 0:
            scores[over_vocabulary(lambda n: (n == 0).astype(float)) > 0] = -np.inf
            scores = np.where(texts == 0, size * np.log(0.5), scores)
        given = column.present & (size > 0)
        scores[:, ~given] = 0
        any_known = np.bincount(column.rows[known], minlength=len(column)) > 0
        return Evidence(scores, given, column.present & ~any_known)

    def score_one(
        self, value: list[str], classes: list[str]
    ) -> tuple[Sequence[float] | None, bool]:
        """The scores of an empty text, with each known token swapped from absent to present."""
        if not (self.alpha and self.counts.distinct):
            return super().score_one(value, classes)
        if self._empty is None or self._empty[0] != classes:
            with np.errstate(all="ignore"):
                empty = self.score(Bags.of([[]]), Timeline.still(classes, 1)).log_likelihood[:, 0]
            self._empty = classes, empty, self._text_counts(classes)
        (_, empty, texts), alpha = self._empty, self.alpha
        sizes, owners, counts = self.counts.sparse(dict.fromkeys(value), classes)
        never = np.log(alpha / (texts + alpha))  # the swap, for a token that the class lacks
        swaps = np.log((counts + alpha) / (np.maximum(texts.take(owners) - counts, 0) + alpha))
        gains = np.bincount(owners, swaps - never.take(owners), len(classes))
        return as_row_scores(empty + np.count_nonzero(sizes) * never + gains), not len(counts)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        counts, texts = self.counts.block(values, classes), self._text_counts(classes)
        return smoothed(counts[:, :-1], texts[:, None], self.alpha, 2, 2)

    def _text_counts(self, classes: list[str]) -> Floats:
        return np.array([self._texts[label] for label in classes], float)

    def _absent(
        self,
        term: Term,
        column: Bags,
        timeline: Timeline,
        size: Floats | float,
        position: int,
        counts: Floats,
        texts: Floats,
    ) -> Floats:
        """For each row, the sum of `term(N - n)` over the whole vocabulary, in one class."""
        histogram = self._histograms.get(timeline.classes[position], Counter())
        mine = (timeline.labels == position) & column.present
        step = np.cumsum(mine) - mine  # how many of the class's texts precede each row
        items = mine[column.rows]
        moved, when = counts[items], step[column.rows[items]]

        # Each item moves one token from level n to level n + 1. Level zero is left out of the
        # histogram: it is the rest of the vocabulary, which other classes' texts enlarge.
        levels = np.unique(np.concatenate([[0], list(histogram), moved, moved + 1]))
        held = np.zeros(len(levels))
        held[np.searchsorted(levels, list(histogram))] = list(histogram.values())
        source = np.searchsorted(levels, moved)
        sums, tokens = [], []
        stop = step.max(initial=0) + 1
        for start in range(0, stop, _STRIDE):
            steps = np.arange(start, min(start + _STRIDE, stop))
            now = slice(*np.searchsorted(when, [start, start + len(steps)]))
            moves = np.zeros((len(steps) + 1, len(levels)))
            moves[0] = held
            np.add.at(moves, (when[now] - start + 1, source[now]), -1)
            np.add.at(moves, (when[now] - start + 1, source[now] + 1), 1)
            states = moves.cumsum(axis=0)
            held, states = states[-1], states[:-1, 1:]
            sums.append((states * term(texts[:1].sum() + steps[:, None] - levels[1:])).sum(axis=1))
            tokens.append(states.sum(axis=1))
        never_in_class = size - np.concatenate(tokens)[step]
        absent: Floats = np.concatenate(sums)[step] + never_in_class * term(texts)
        return absent


def _add(counter: Counter[K], key: K, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
