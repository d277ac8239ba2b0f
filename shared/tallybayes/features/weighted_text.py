"""The weighted model: a token counts for as much as it tells the classes apart.

With `C` a token's count in a class, `T` that class's total, `K` classes and `V` tokens known:

    p(class | token) ∝ C / T + 0.3 / ΣT        the second term tames a token that is rare
    w(token)         = 1 − entropy(p) / ln K
    score(class)     = Σ w · ln((C + α) / (T + α·V)) / √max(Σ w, 1)

A text's tokens overlap, so they are far from independent. The square root allows for that.

Real text repeats itself: templates, signatures, floods of one notice. `damping` meets that in two
ways. A large count is scored by its logarithm, so that a flood cannot swell its class's total. And
beside that *broad* score, which hears every token, there is a *strict* one for a model that learns
weights. It hears only the tokens that are both common and telling, as those of boilerplate are not.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from tallybayes.counts.keys import Keys, keys_of
from tallybayes.counts.running import DenseRunningCounts, Items, Met, RunningCounts, Timeline
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cells
from tallybayes.data.columns import Floats, Ints
from tallybayes.features.base import Evidence, RowEvidence, as_row_scores, smoothed
from tallybayes.features.text_models import EXPLAINED_AT_ONCE, LEAST_ALPHA, Standing, TokenModel
from tallybayes.features.tokens import GRAM, Text, Texts, Tokenizer, grams
from tallybayes.spec import Spec

_TAMING = 0.3
_COMMON = 20  # the mean of `p`, in units of the taming term, at which a token is half common
_ALPHA = 0.5  # over √K, unless the feature sets its own
_BESIDE_VECTOR = 0.65  # a text and its embedding say much the same, so each counts for less
_KNEE = 30  # counts up to here are not damped
_UNIT = 2**-12  # damped counts are whole numbers of this, so that their sums are exact
_FEW_CLASSES = 4  # up to here, dense counts are quicker
_TABULATED = 4096

OfCounts = Callable[[Ints], Floats]


def _tabulated(function: OfCounts) -> OfCounts:
    """Most counts are small, and a look-up is several times quicker than a logarithm."""
    table = function(np.arange(_TABULATED))

    def look_up(counts: Ints) -> Floats:
        values = table.take(counts, mode="clip")
        if counts.max(initial=0) >= _TABULATED:
            large = np.flatnonzero(counts >= _TABULATED)
            values.reshape(-1)[large] = function(counts.take(large))
        return values

    return look_up


def _undamped(counts: Ints) -> Floats:
    return counts.astype(float)


@_tabulated
def _damped(counts: Ints) -> Floats:
    large = np.maximum(counts, _KNEE)
    damped: Floats = counts - np.rint((large - _KNEE * (1 + np.log(large / _KNEE))) / _UNIT) * _UNIT
    return damped


@lru_cache(32)
def _gains(as_scored: OfCounts, alpha: float) -> OfCounts:
    """What a count adds to a token's log likelihood."""
    return _tabulated(lambda counts: np.log1p(as_scored(counts) / alpha))


def _surplus_gained(owners: Ints, before: Ints, after: Ints, size: int) -> Floats:
    """By owner: how much more damping takes off its counts, now that they have changed."""
    gained = _damped(before) - _damped(after) + (after - before)
    return np.bincount(owners, gained, size).astype(float, copy=False)


class _WithSurplus(Counts):
    """Also knows what damping takes off each class's total."""

    def __init__(self) -> None:
        super().__init__()
        self._surplus: dict[str, float] = {}

    def scratch(self) -> Self:
        other = super().scratch()
        other._surplus = dict(self._surplus)
        return other

    def surplus(self, classes: Sequence[str]) -> Floats:
        return np.array([self._surplus.get(label, 0.0) for label in classes])

    def _changed(self, cells: Cells, before: Ints, after: Ints) -> None:
        large = (np.maximum(before, after) > _KNEE).nonzero()[0]
        gained = _surplus_gained(
            cells.classes[large], before[large], after[large], len(cells.labels)
        )
        for at in gained.nonzero()[0].tolist():
            if total := self._surplus.pop(cells.labels[at], 0.0) + float(gained[at]):
                self._surplus[cells.labels[at]] = total


class _Formula:
    """All that follows from each row's totals."""

    def __init__(self, standing: Standing, alpha: float | None, terms: int, damping: bool) -> None:
        totals, self._terms = standing.totals, terms
        self._as_scored = _damped if damping else _undamped
        self._classes = np.maximum((totals > 0).sum(axis=0), 1.0)  # only those that have a token
        self.alpha = _ALPHA / np.sqrt(self._classes) if alpha is None else np.array([alpha])
        if (self._classes == self._classes[:1]).all():  # as they soon are
            self._classes, self.alpha = self._classes[:1], self.alpha[:1]
        self._most_entropy = np.log(np.maximum(self._classes, 2))
        # What a count adds to `p`, in units of the taming term.
        self._rates = totals.sum(axis=0) / _TAMING / np.maximum(totals, 1)
        self._baseline = np.log(self.alpha / (totals + self.alpha * standing.vocabulary))

    def weights(self, met: Met) -> Floats:
        """`w`, by term and item."""
        p, classes = self._rates.take(met.places), _by_item(self._classes, met)
        p *= self._as_scored(met.counts)
        total = met.by_item(p) + classes
        p += 1  # which is all that a count of zero has, and that adds nothing to Σ p·ln p
        p *= np.log(p)
        entropy = np.log(total) - met.by_item(p) / total
        weights = np.empty((self._terms, len(total)))
        np.maximum(1 - entropy / _by_item(self._most_entropy, met), 0, out=weights[0])
        weights[0] *= met.known
        if self._terms > 1:
            strict = weights[0] * total / (total + classes * _COMMON)
            np.multiply(strict * strict, strict, out=weights[1])
        return weights

    def sums(self, weighted: Iterable[tuple[Met, Floats]]) -> tuple[Floats, Floats]:
        """The scores before the square root, by term, class and row; and Σ w, by term and row."""
        classes, rows = self._baseline.shape
        sums, total = np.zeros((self._terms, classes * rows)), np.zeros((self._terms, 1, rows))
        for met, weights in weighted:
            if len(self.alpha) == 1:
                gains = _gains(self._as_scored, float(self.alpha[0]))(met.counts)
            else:
                alpha = met.by_count(self.alpha.take(met.rows))
                gains = np.log1p(self._as_scored(met.counts) / alpha)
            for term, weight in enumerate(weights):
                np.add.at(sums[term], met.places.ravel(), (met.by_count(weight) * gains).ravel())
                np.add.at(total[term, 0], met.rows, weight)
        return sums.reshape(len(sums), classes, rows) + total * self._baseline, total


def _by_item(by_row: Floats, met: Met) -> Floats:
    return by_row if len(by_row) == 1 else by_row.take(met.rows)


class Weighted(TokenModel):
    table = _WithSurplus
    counts_several_labels = True
    counts: _WithSurplus

    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        options = spec.features[self.name]
        alpha: float | None = getattr(options, "alpha", None)
        self._alpha = None if alpha is None else max(alpha, LEAST_ALPHA)
        self._damping: bool = getattr(options, "damping", False)
        is_weighed = self._damping and spec.learns_weights and not options.has_vector
        self.term_names = ("broad", "strict") if is_weighed else ()
        kinds = {getattr(other, "model", other.kind) for other in spec.enabled.values()}
        self.scale = _BESIDE_VECTOR if kinds >= {"weighted", "vector"} else 1.0

    def changed(self) -> None:
        self._cached: tuple[list[str], Standing, _Formula] | None = None

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        if not len((met := self._stored(_keys(self.tokenizer, value), classes)).counts):
            return [], True
        terms = self._score_terms([met], self._at_rest(classes)[1])
        return [*map(as_row_scores, terms[:, :, 0])], False

    def contributions(self, value: Any, classes: list[str]) -> Iterator[tuple[str, Floats]]:
        """By word and word pair. A word also gets its grams, so a misspelt one can appear."""
        bag = self.tokens(value)
        met, (standing, formula) = self._stored(keys_of(bag), classes), self._at_rest(classes)
        weights = formula.weights(met)
        weights *= self._share(weights.sum(axis=1, keepdims=True))
        known = {token: at for at, token in enumerate(bag) if met.known[at]}
        parts = {
            word: sorted(found)
            for word in bag
            if not word.startswith(GRAM)
            if (found := known.keys() & [word, *([] if " " in word else grams(word))])
        }
        sharing = Counter(token for tokens in parts.values() for token in tokens)
        words, step = list(parts), max(EXPLAINED_AT_ONCE // max(len(classes), 1), 1)
        for some in (words[start : start + step] for start in range(0, len(words), step)):
            tokens = [token for word in some for token in parts[word]]
            rows = np.arange(len(some)).repeat([len(parts[word]) for word in some])
            each = Met.of(self.counts.sparse(keys_of(tokens), classes), rows, rows, len(some))
            shares = weights[:, [known[t] for t in tokens]] / [sharing[t] for t in tokens]
            formula = self._formula(Standing(*(sums.repeat(len(some), -1) for sums in standing)))
            sums, _ = formula.sums([(each, shares)])
            yield from zip(some, sums[0].T, strict=True)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        counts, size = self.counts.block(values, classes), self.counts.distinct
        alpha = float(self._at_rest(classes)[1].alpha[0])
        return smoothed(counts[:, :-1], self.counts.totals(classes)[:, None], alpha, size, size)

    def _running(self, items: Items, timeline: Timeline) -> RunningCounts:
        is_dense = 0 < len(timeline.classes) <= _FEW_CLASSES
        return (DenseRunningCounts if is_dense else RunningCounts)(self.counts, items, timeline)

    def _evidence(
        self, column: Texts, timeline: Timeline, running: RunningCounts, standing: Standing
    ) -> Evidence:
        given = standing.length > 0
        if self._damping:
            gained = _surplus_gained(*running.raised(_KNEE), len(column))
            surplus = timeline.running(self.counts.surplus(timeline.classes), gained)
            standing = standing._replace(totals=standing.totals - surplus)
        terms = np.where(given, self._score_terms(running, self._formula(standing)), 0)
        several = terms if self.term_names else None
        return Evidence(terms[0], given, column.present & ~given, terms=several)

    def _score_terms(self, mets: Iterable[Met], formula: _Formula) -> Floats:
        sums, weight = formula.sums((met, formula.weights(met)) for met in mets)
        return sums * self._share(weight)

    def _share(self, weight: Floats) -> Floats:
        share: Floats = self.scale / np.sqrt(np.maximum(weight, 1))
        return share

    def _stored(self, keys: Keys, classes: list[str]) -> Met:
        row = np.zeros(len(keys), np.intp)
        return Met.of(self.counts.sparse(keys, classes), row, row)

    def _at_rest(self, classes: list[str]) -> tuple[Standing, _Formula]:
        """For one row that meets the stored counts."""
        if self._cached is None or self._cached[0] != classes:
            totals = self.counts.totals(classes) - self._damping * self.counts.surplus(classes)
            size = np.array([max(self.counts.distinct, 1.0)])
            standing = Standing(totals[:, None], size, size)
            self._cached = classes, standing, self._formula(standing)
        return self._cached[1:]

    def _formula(self, standing: Standing) -> _Formula:
        return _Formula(standing, self._alpha, len(self.term_names) or 1, self._damping)


@lru_cache(4)
def _keys(tokenizer: Tokenizer, text: Text) -> Keys:
    """A child scores the texts that its parent has just scored."""
    return keys_of(tokenizer.tokens(text))
