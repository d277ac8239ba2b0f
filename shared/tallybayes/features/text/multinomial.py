"""The multinomial and complement models: a text scores the sum of its known tokens' terms."""

import math

import numpy as np

from tallybayes.data.columns import Bags, Floats
from tallybayes.features.base import smoothed
from tallybayes.features.text.bags import Dense, Sparse, TokenSum, by_item, sum_by_row

LEAST_ALPHA = 1e-10  # where zero would make a term infinite


class Multinomial(TokenSum):
    def _score_dense(self, column: Bags, rows: Dense) -> Floats:
        size, totals = by_item(rows.vocabulary, column), by_item(rows.totals, column)
        terms = np.log(smoothed(rows.counts, totals, self.alpha, size, size))
        return _sum_known(terms, column, rows)

    def _score_sparse(self, row: Sparse) -> Floats:
        if self.alpha == 0:
            return _unsmoothed(row)
        return log_likelihood(row, row.times.astype(float), self.alpha)


class Complement(TokenSum):
    """A token speaks for a class by being rare in all the others."""

    def _score_dense(self, column: Bags, rows: Dense) -> Floats:
        alpha, size = max(self.alpha, LEAST_ALPHA), by_item(rows.vocabulary, column)
        elsewhere = rows.counts.sum(axis=0) - rows.counts
        totals = by_item(rows.totals.sum(axis=0) - rows.totals, column)
        return _sum_known(-np.log(smoothed(elsewhere, totals, alpha, size, size)), column, rows)

    def _score_sparse(self, row: Sparse) -> Floats:
        alpha, (sizes, classes, counts) = max(self.alpha, LEAST_ALPHA), row.cells
        overall = np.add.reduceat(counts, sizes.cumsum() - sizes)
        absent = np.log(overall + alpha)
        gains = absent.repeat(sizes) - np.log(overall.repeat(sizes) - counts + alpha)
        scores = np.bincount(classes, gains * row.times.repeat(sizes), len(row.totals))
        totals = row.totals.sum() - row.totals + alpha * row.vocabulary
        total: Floats = scores + row.times.sum() * np.log(totals) - row.times @ absent
        return total


def log_likelihood(row: Sparse, weights: Floats, alpha: float) -> Floats:
    """By class, the sum over the tokens of `weight · ln((count + α) / (total + α·V))`."""
    sizes, classes, counts = row.cells
    gains = np.log(counts + alpha)
    gains -= math.log(alpha)
    gains *= weights.repeat(sizes)
    absent = math.log(alpha) - np.log(row.totals + alpha * row.vocabulary)
    scores: Floats = np.bincount(classes, gains, len(row.totals)) + weights.sum() * absent
    return scores


def _unsmoothed(row: Sparse) -> Floats:
    """A class that lacks one of the tokens is ruled out, unless it has none at all."""
    (sizes, classes, counts), length = row.cells, row.times.sum()
    terms = np.log(np.maximum(counts, 1)) * row.times.repeat(sizes)
    scores = np.bincount(classes, terms, len(row.totals))
    has_all = np.bincount(classes, counts > 0, len(row.totals)) == len(sizes)
    scores = np.where(has_all, scores - length * np.log(row.totals), -np.inf)
    return np.where(row.totals == 0, -length * math.log(row.vocabulary), scores)


def _sum_known(terms: Floats, column: Bags, rows: Dense) -> Floats:
    terms[:, ~rows.known] = 0
    terms *= column.times
    return sum_by_row(terms, column)
