"""The weighted model: a token counts for as much as it tells the classes apart.

With `C` a token's count in a class, `T` that class's total, `K` classes and `V` tokens known:

    p(class | token) ∝ C / T + 0.3 / ΣT        the second term tames a token that was seen once
    w(token)         = 1 − entropy(p) / ln K
    score(class)     = Σ w · ln((C + α) / (T + α·V)) / √max(Σ w, 1)

A text's tokens overlap, so they are far from independent. The square root allows for that, and
is what calibrates the answers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tallybayes.counts.keys import keys_of
from tallybayes.counts.running import Met
from tallybayes.data.columns import Floats
from tallybayes.features.base import smoothed
from tallybayes.features.text_models import EXPLAINED_AT_ONCE, LEAST_ALPHA, Standing, TokenModel
from tallybayes.features.tokens import GRAM, grams
from tallybayes.spec import Spec

_TAMING = 0.3
_ALPHA = 0.5  # over √K, unless the feature sets its own
_BESIDE_VECTOR = 0.65  # a text and its embedding say much the same, so each counts for less


class _Formula:
    """The terms that depend on a row's totals alone, and the sums over its tokens so far."""

    def __init__(self, standing: Standing, alpha: float | None) -> None:
        totals = standing.totals
        self._classes = np.maximum((totals > 0).sum(axis=0), 1)  # only those that have a token
        self._most_entropy = np.log(np.maximum(self._classes, 2))
        self.alpha = _ALPHA / np.sqrt(self._classes) if alpha is None else np.array([alpha])
        if (self.alpha == self.alpha[:1]).all():
            self.alpha = self.alpha[:1]
        # What one count adds to `p`, in units of the taming term.
        self._rates = totals.sum(axis=0) / _TAMING / np.maximum(totals, 1)
        self._baseline = np.log(self.alpha / (totals + self.alpha * standing.vocabulary))
        self._gains, self.weight = np.zeros(totals.size), np.zeros(totals.shape[1])

    def weights(self, met: Met) -> Floats:
        """By item: `w`. In those units `p` is 1 for a count of zero, which adds nothing below."""
        shares = self._rates.take(met.places)
        shares *= met.counts
        total = met.by_item(shares) + self._classes.take(met.rows)
        shares += 1
        shares *= np.log(shares)
        entropy = np.log(total) - met.by_item(shares) / total
        weights: Floats = np.maximum(1 - entropy / self._most_entropy.take(met.rows), 0)
        return weights * met.known

    def add(self, met: Met, weights: Floats) -> None:
        alpha = self.alpha if len(self.alpha) == 1 else self.alpha[met.rows].take(met.items)
        gains = met.counts * (1 / alpha)
        gains += 1
        np.log(gains, out=gains)
        gains *= weights.take(met.items)
        np.add.at(self._gains, met.places, gains)
        np.add.at(self.weight, met.rows, weights)

    def total(self) -> Floats:
        total: Floats = self._gains.reshape(self._baseline.shape) + self.weight * self._baseline
        return total


class Weighted(TokenModel):
    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        alpha: float | None = getattr(spec.features[self.name], "alpha", None)
        self._alpha = None if alpha is None else max(alpha, LEAST_ALPHA)
        kinds = {getattr(other, "model", other.kind) for other in spec.enabled.values()}
        self.scale = _BESIDE_VECTOR if kinds >= {"weighted", "vector"} else 1.0

    def contributions(self, value: Any, classes: list[str]) -> Iterator[tuple[str, Floats]]:
        """By word and word pair. A word also gets its grams, so a misspelt one can appear."""
        bag = Counter(self.tokens(value))
        met, standing = self._meet(bag, classes)
        weights = _Formula(standing, self._alpha).weights(met)
        weights *= self.scale / np.sqrt(max(weights.sum(), 1))
        found = zip(bag, weights.tolist(), met.known, strict=True)
        known = {token: weight for token, weight, is_known in found if is_known}
        parts = {
            word: parts
            for word in bag
            if not word.startswith(GRAM)
            if (parts := known.keys() & [word, *([] if " " in word else grams(word))])
        }
        sharing = Counter(token for tokens in parts.values() for token in tokens)
        words, step = list(parts), max(EXPLAINED_AT_ONCE // max(len(classes), 1), 1)
        for some in (words[start : start + step] for start in range(0, len(words), step)):
            tokens = [token for word in some for token in sorted(parts[word])]
            rows = np.arange(len(some)).repeat([len(parts[word]) for word in some])
            cells = self.counts.sparse(keys_of(tokens), classes)
            each = Standing(*(figures.repeat(len(some), axis=-1) for figures in standing))
            formula = _Formula(each, self._alpha)
            shares = np.array([known[token] / sharing[token] for token in tokens])
            formula.add(Met.of(cells, rows, np.ones_like(rows), len(some)), shares)
            yield from zip(some, formula.total().T, strict=True)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        counts, standing = self.counts.block(values, classes), self._meet(Counter(), classes)[1]
        alpha, size = float(_Formula(standing, self._alpha).alpha[0]), self.counts.distinct
        return smoothed(counts[:, :-1], standing.totals, alpha, size, size)

    def _score(self, mets: Iterable[Met], standing: Standing) -> Floats:
        formula = _Formula(standing, self._alpha)
        for met in mets:
            formula.add(met, formula.weights(met))
        scores: Floats = formula.total() * (self.scale / np.sqrt(np.maximum(formula.weight, 1)))
        return scores
