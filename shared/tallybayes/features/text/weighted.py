"""The weighted model: a token counts for as much as it tells the classes apart.

With `C` a token's count in a class, `T` that class's total, `K` classes and `V` tokens known:

    p(class | token) ∝ C / T + 0.3 / ΣT        the second term tames a token that was seen once
    w(token)         = 1 − entropy(p) / ln K
    score(class)     = Σ w · ln((C + α) / (T + α·V)) / √max(Σ w, 1)

A text's tokens overlap, so they are far from independent. The square root allows for that, and
is what calibrates the answers.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tallybayes.data.columns import Bags, Floats
from tallybayes.features.base import smoothed
from tallybayes.features.text.bags import Dense, Sparse, TokenSum, by_item, sum_by_row
from tallybayes.features.text.multinomial import LEAST_ALPHA, log_likelihood
from tallybayes.features.tokens import GRAM, grams
from tallybayes.spec import Spec

_TAMING = 0.3
_ALPHA = 0.5  # over √K, unless the feature sets its own
_BESIDE_VECTOR = 0.65  # a text and its embedding say much the same, so each counts for less


class Weighted(TokenSum):
    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        self._own_alpha: float | None = getattr(spec.features[self.name], "alpha", None)
        kinds = {getattr(own, "model", own.kind) for own in spec.enabled.values()}
        self.scale = _BESIDE_VECTOR if kinds >= {"weighted", "vector"} else 1.0

    def contributions(self, value: Any, classes: list[str]) -> Iterator[tuple[str, Floats]]:
        """By word and word pair. A word also gets its grams, so a misspelt one can appear."""
        tokens = dict.fromkeys(self.tokens(value), 1)
        if (row := self._sparse(tokens, classes)) is None:
            return
        known = [
            token
            for token, n in zip(tokens, self.counts.sparse(tokens, classes).sizes, strict=True)
            if n
        ]
        weights = dict(zip(known, self._weights(row).tolist(), strict=True))
        own_grams = {t: [] if " " in t else grams(t) for t in self._readable(tokens)}
        owners = Counter(gram for own in own_grams.values() for gram in set(own))
        for token, own in own_grams.items():
            shares = {t: weights[t] / (owners[t] or 1) for t in [token, *own] if t in weights}
            if part := self._sparse(dict.fromkeys(shares, 1), classes):
                alpha = self._alpha(_classes(row.totals))
                yield token, log_likelihood(part, np.array([*shares.values()]), alpha)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        counts, totals = self.counts.block(values, classes), self.counts.totals(classes)
        alpha, size = self._alpha(_classes(totals)), self.counts.distinct
        return smoothed(counts[:, :-1], totals[:, None], alpha, size, size)

    def _readable(self, totals: dict[str, int]) -> dict[str, int]:
        return {token: n for token, n in totals.items() if not token.startswith(GRAM)}

    def _score_sparse(self, row: Sparse) -> Floats:
        return log_likelihood(row, self._weights(row), self._alpha(_classes(row.totals)))

    def _weights(self, row: Sparse) -> Floats:
        """By token, with the square root taken into account."""
        sizes, classes, counts = row.cells
        excess = counts * _rates(row.totals).take(classes)
        terms = excess + 1
        terms *= np.log(terms)
        starts = sizes.cumsum() - sizes
        sums = np.add.reduceat(excess, starts), np.add.reduceat(terms, starts)
        weights = _telling(*sums, _classes(row.totals))
        return weights * (self.scale / math.sqrt(max(weights.sum(), 1)))

    def _score_dense(self, column: Bags, rows: Dense) -> Floats:
        classes = np.maximum(np.count_nonzero(rows.totals, axis=0), 1)
        excess = rows.counts * by_item(_rates(rows.totals), column)
        terms = excess + 1
        terms *= np.log(terms)
        weights = _telling(excess.sum(axis=0), terms.sum(axis=0), by_item(classes, column))
        weights *= rows.known
        alpha, total = self._alpha(classes), np.bincount(column.rows, weights, len(column))
        terms = np.log(rows.counts + by_item(alpha, column))
        terms *= weights
        below = np.log(rows.totals + alpha * np.maximum(rows.vocabulary, 1))
        scores: Floats = sum_by_row(terms, column) - total * below
        return scores * (self.scale / np.sqrt(np.maximum(total, 1)))

    def _alpha(self, classes: Any) -> Any:
        return (
            _ALPHA / classes**0.5 if self._own_alpha is None else max(self._own_alpha, LEAST_ALPHA)
        )


def _classes(totals: Floats) -> int:
    """K counts only the classes that have a token."""
    return max(int(np.count_nonzero(totals)), 1)


def _rates(totals: Floats) -> Floats:
    """By class, what one count adds to `p`, in units of the taming term."""
    rates: Floats = totals.sum(axis=0) / _TAMING / np.maximum(totals, 1)
    return rates


def _telling(excess: Floats, terms: Floats, classes: Any) -> Floats:
    """`w`, from Σ(q − 1) and Σ q·ln q, where `q` is `p` in those units: 1 for a count of zero."""
    total = excess + classes
    entropy = np.log(total) - terms / total
    weights: Floats = np.maximum(1 - entropy / np.log(np.maximum(classes, 2)), 0)
    return weights
