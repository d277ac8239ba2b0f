"""Fitting the weights of a sum of terms to the log loss, online, by damped Newton steps.

A class's score is `Σ weights[j] · terms[j]`. Rows are observed as they come, and now and then a
step moves the weights. Feature weights and adaptive mode's blend are both fitted this way.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from tallybayes.data.columns import Floats, Ints, Mask

_FULL = 64  # weights, up to which the whole curvature is kept
_SKETCH_NUMBERS = 2048
_LEAST_DIRECTIONS = 8

_Solver = Callable[[Floats, Mask], Any]


class Newton:
    """The weights, the gradient of the rows since the last step, and the curvature so far.

    `caution` is the share of the curvature that is the gradients' outer product, in place of the
    Hessian. It keeps the step short after a bad miss, where the Hessian is near zero.
    """

    def __init__(self, weights: Floats, caution: float) -> None:
        self.weights, self._caution = weights, caution
        self.gradient = np.zeros(len(weights))
        self.curvature = np.zeros((len(weights), len(weights)))

    @property
    def packed(self) -> Floats:
        """The curvature, to be stored."""
        return self.curvature[_upper(len(self.weights))]

    @packed.setter
    def packed(self, numbers: Floats) -> None:
        upper = _upper(len(self.weights))
        self.curvature[upper] = self.curvature.T[upper] = numbers

    def copy(self) -> Self:
        other = copy.copy(self)
        other.gradient, other.curvature = self.gradient.copy(), self.curvature.copy()
        return other

    def odds(self, gaps: Floats, barred: Floats) -> Floats:
        """Each class's odds against the true one, by class and row.

        `gaps` are the terms less those of the row's true class, by term, class and row. `barred`
        is minus infinity for a class that the row could not have, and otherwise zero.
        """
        scores = weighted_sum(self.weights, gaps) + barred
        odds: Floats = np.exp(np.minimum(scores, 500))
        return odds

    def observe(
        self, gaps: Floats, odds: Floats, times: Ints | int = 1, slack: Floats | float = 1.0
    ) -> None:
        """Take in rows that each stand for `times` rows. `slack` divides a row's curvature."""
        weighted = gaps * (odds * (times / odds.sum(axis=0)))
        gradients = weighted.sum(axis=1)
        self.gradient += gradients.sum(axis=1)
        weighted /= slack
        # The Hessian is the gaps' second moment, less the outer product of their mean.
        flat = len(gaps), -1
        self._add_products(1 - self._caution, weighted.reshape(flat), gaps.reshape(flat))
        if excess := 2 * self._caution - 1:
            self._add_products(excess, gradients, gradients / (times * slack))

    def step(self, damping: float, bounded: Mask, decay: float) -> None:
        """Move the weights, of which the `bounded` stop at zero. Then the curvature decays."""
        pull, solve = self._system(damping)
        target = pull - self.gradient
        # Those at zero that the gradient pushes down would be the first to stop.
        stopped = bounded & (self.weights == 0) & (self.gradient >= 0)
        while True:
            self.weights = solve(target, ~stopped)
            if not (negative := bounded & (self.weights < 0)).any():
                break
            stopped |= negative
        self.curvature *= decay
        self.gradient[:] = 0

    def _add_products(self, share: float, left: Floats, right: Floats) -> None:
        self.curvature += share * (left @ right.T)

    def _system(self, damping: float) -> tuple[Floats, _Solver]:
        """The damped curvature times the weights, and what solves it for some of them."""
        matrix = self.curvature + damping * np.eye(len(self.weights))

        def solve(target: Floats, free: Mask) -> Any:
            return np.linalg.solve(matrix * free * free[:, None] + np.diag(~free), target * free)

        return matrix @ self.weights, solve


class SketchedNewton(Newton):
    """For many weights, in time and space that follow their number and not its square.

    Of the curvature it keeps the diagonal, and the product with a few fixed directions. Those give
    its largest part (Nyström's method), which is where many terms say the same.
    """

    def __init__(self, weights: Floats, caution: float) -> None:
        self.weights, self._caution = weights, caution
        self.gradient = np.zeros(len(weights))
        self._directions = _directions(len(weights))
        self.curvature = np.zeros((len(weights), 1 + self._directions.shape[1]))

    @property
    def packed(self) -> Floats:
        return self.curvature.ravel()

    @packed.setter
    def packed(self, numbers: Floats) -> None:
        self.curvature[:] = numbers.reshape(self.curvature.shape)

    def _add_products(self, share: float, left: Floats, right: Floats) -> None:
        self.curvature[:, 0] += share * np.einsum("ij,ij->i", left, right)
        self.curvature[:, 1:] += share * (left @ (right.T @ self._directions))

    def _system(self, damping: float) -> tuple[Floats, _Solver]:
        sketch, identity = self.curvature[:, 1:], np.eye(self._directions.shape[1])
        core = self._directions.T @ sketch
        core += 1e-6 * (1 + core.trace()) * identity
        factor = np.linalg.solve(np.linalg.cholesky(core), sketch.T).T
        diagonal = np.maximum(self.curvature[:, 0] - (factor**2).sum(axis=1), 0) + damping

        def solve(target: Floats, free: Mask) -> Any:
            """Woodbury's identity, for `diagonal + factor·factorᵀ`."""
            scaled = factor * (free / diagonal)[:, None]
            shared = np.linalg.solve(identity + factor.T @ scaled, scaled.T @ target)
            return target * free / diagonal - scaled @ shared

        return diagonal * self.weights + factor @ (factor.T @ self.weights), solve


def newton_for(weights: Floats, caution: float) -> Newton:
    return (Newton if len(weights) <= _FULL else SketchedNewton)(weights, caution)


def weighted_sum(weights: Floats, terms: Floats) -> Floats:
    """By class and row, of terms by term, class and row."""
    total: Floats = weights @ terms.reshape(len(terms), -1)
    return total.reshape(terms.shape[1:])


@cache
def _upper(size: int) -> tuple[Ints, ...]:
    return np.triu_indices(size)


def _directions(size: int) -> Floats:
    """Cosines, of which the first is constant. Stored sketches depend on them."""
    count = max(_SKETCH_NUMBERS // size, _LEAST_DIRECTIONS)
    directions: Floats = np.cos(np.outer(np.arange(size) + 0.5, np.arange(count)) * (np.pi / size))
    return directions
