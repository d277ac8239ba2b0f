"""The blend: a weighted sum of the members' log probabilities, learned by online Newton steps.

It minimises log loss, and its weights need not add up to one, so it also calibrates.
"""

from binascii import a2b_base64, b2a_base64
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tallybayes.adaptive.periods import places_of, runs
from tallybayes.columns import MISSING, Floats, Ints, Mask
from tallybayes.outcomes import MIN_PROBABILITY

BLEND = "blend"  # the memory cell that holds the state

# Each member's name, its weight in a new model, and whether it is a short memory.
_MEMBERS = (
    ("plain", 0.1, False),
    ("prior", 0.0, False),
    ("pairs", 0.1, False),
    ("half_life_200", 0.0, True),
    ("half_life_20", 0.0, True),
    ("last_labels", 0.0, True),
    ("linear", 0.4, False),
    ("recent_linear", 0.0, True),
    ("neighbours", 0.4, False),
    ("fading_neighbours", 0.0, True),
    ("recent_neighbours", 0.0, True),
)
NAMES = [name for name, _, _ in _MEMBERS]
_SHORT = np.array([short for _, _, short in _MEMBERS])
_UPPER = np.triu_indices(len(NAMES))

_FLOOR = -15.0  # of a member's log probability, so that none has a veto
_PERIOD = 16  # rows between steps
_HALF_LIFE = 300  # rows, of the curvature and of the losses
_DAMPING = 10.0 * np.eye(len(NAMES))
_RENT = 0.004  # log loss that a short memory must save, for each unit of weight that it holds
_SURPRISE = 0.2  # the gradients' share of the curvature: it keeps a step after a bad miss short


class Member(NamedTuple):
    name: str
    weight: float  # its share of the weights' magnitudes; the shares add up to one
    log_loss: float  # its own, of late
    short: bool


class Opinions(NamedTuple):
    """What the members said of some rows."""

    scores: Floats  # log probabilities by row, member and class
    barred: Floats  # by row and class: minus infinity for a class not yet met, else zero

    @classmethod
    def of(cls, scores: Floats, known: Mask) -> Self:
        """From raw scores by member, class and row."""
        barred = np.where(known, 0, -np.inf)
        scores = np.fmax(scores, -1e300) + barred
        scores -= scores.max(axis=1, keepdims=True, initial=-1e300)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return cls(np.fmax(scores, _FLOOR).transpose(2, 0, 1).copy(), barred.T.copy())


@dataclass
class Blend:
    clock: int
    weights: Floats
    gradient: Floats  # of the rows since the last step
    curvature: Floats
    losses: Floats  # decayed sums: each member's log loss, then the number of rows

    @classmethod
    def decode(cls, state: str) -> Self:
        size = len(NAMES)
        curvature = np.zeros((size, size))
        if not state:
            weights = np.array([weight for _, weight, _ in _MEMBERS])
            return cls(0, weights, np.zeros(size), curvature, np.zeros(size + 1))
        clock, data = state.split()
        numbers = np.frombuffer(a2b_base64(data), "<f8").astype(float)
        curvature[_UPPER] = curvature.T[_UPPER] = numbers[3 * size + 1 :]
        weights, gradient = numbers[: 2 * size].reshape(2, size)
        return cls(int(clock), weights, gradient, curvature, numbers[2 * size : 3 * size + 1])

    def encode(self) -> str:
        numbers = np.concatenate([self.weights, self.gradient, self.losses, self.curvature[_UPPER]])
        return f"{self.clock} {b2a_base64(numbers.astype('<f8').tobytes(), newline=False).decode()}"

    def score(self, opinions: Opinions) -> Floats:
        """By class and row."""
        return (self.weights @ opinions.scores + opinions.barred).T

    def test_then_train(self, opinions: Opinions, served: Opinions, labels: Ints) -> Floats:
        """Score `opinions`, while learning from what was `served` for the labelled rows."""
        learned = labels != MISSING
        places = places_of(self.clock, learned)
        useful = learned & (served.barred[np.arange(len(labels)), labels] == 0)
        truths = served.scores[np.arange(len(labels)), :, labels]
        # Measured from the true class, so that the members' mean under the blend is the gradient.
        gaps = (served.scores - truths[:, :, None]) * useful[:, None, None]
        barred = np.where(useful[:, None], served.barred, 0)
        losses = np.minimum(-truths, -np.log(MIN_PROBABILITY))
        losses = np.column_stack([losses, np.ones(len(labels))]) * useful[:, None]

        weights = np.empty((len(labels), 1, len(NAMES)))
        for run, period in runs(places, _PERIOD):
            weights[run] = self.weights
            self._observe(gaps[run], barred[run])
            self.losses += losses[run].sum(axis=0)
            if places[run.stop - 1] + learned[run.stop - 1] == period.stop:
                self._step(len(period))
        self.clock += int(learned.sum())
        scores: Floats = (weights @ opinions.scores)[:, 0] + opinions.barred
        return scores.T

    def _observe(self, gaps: Floats, barred: Floats) -> None:
        scores = self.weights @ gaps + barred
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        shares = (odds / odds.sum(axis=1, keepdims=True))[:, None, :]
        weighted = gaps * shares
        gradients = weighted.sum(axis=2)
        second = (weighted @ gaps.transpose(0, 2, 1)).sum(axis=0)
        # The Hessian is `second` less the gradients' outer product; part of that is put back.
        self.curvature += (1 - _SURPRISE) * second - (1 - 2 * _SURPRISE) * gradients.T @ gradients
        self.gradient += gradients.sum(axis=0)

    def _step(self, rows: int) -> None:
        """A Newton step. A short memory can only speak for a class, so its weight stops at zero."""
        matrix = self.curvature + _DAMPING
        self.gradient += _RENT * rows * _SHORT
        target = matrix @ self.weights - self.gradient
        # Those at zero that the gradient pushes down would be the first to go.
        held = _SHORT & (self.weights == 0) & (self.gradient >= 0)
        while True:
            free = ~held
            self.weights = np.linalg.solve(
                matrix * free * free[:, None] + np.diag(held), target * free
            )
            if not (negative := _SHORT & (self.weights < 0)).any():
                break
            held |= negative
        decay = 0.5 ** (rows / _HALF_LIFE)
        self.curvature *= decay
        self.losses *= decay
        self.gradient = np.zeros(len(NAMES))


def members(state: str) -> list[Member]:
    """How each member stands, from the cell `BLEND`."""
    if not state:
        return []
    blend = Blend.decode(state)
    shares = abs(blend.weights) / max(abs(blend.weights).sum(), 1e-300)
    losses = blend.losses[:-1] / max(blend.losses[-1], 1e-300)
    return list(map(Member, NAMES, shares.tolist(), losses.tolist(), _SHORT.tolist()))
