"""The blend: a weighted sum of the experts' log probabilities, learned by online Newton steps.

It minimises log loss, and its weights need not add up to one, so it also calibrates.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tallybayes.adaptive.recent_rows import period, sequences_of
from tallybayes.data.columns import MISSING, Floats, Ints, Mask
from tallybayes.learning.class_codes import ClassCodes
from tallybayes.learning.outcomes import MIN_PROBABILITY

BLEND = "blend"  # the memory cell that holds the state

# Each expert's name, its weight in a new model, and whether it is a short memory.
# The stored blend and the served scores follow this order.
_EXPERTS = (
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
NAMES = [name for name, _, _ in _EXPERTS]
_SHORT = np.array([short for _, _, short in _EXPERTS])
_UPPER = np.triu_indices(len(NAMES))
_BOUNDS = np.cumsum([len(NAMES), len(NAMES), 2, len(NAMES) + 1])  # of the state's parts

_FLOOR = -15.0  # of a expert's log probability, so that none has a veto
_PERIOD = 128  # rows between steps, at most
_STEP_LOSS_THRESHOLD = 12.0  # log loss since the last step that brings the next one forward
_HALF_LIFE = 300  # rows, of the curvature and of the losses
_DAMPING = 10.0 * np.eye(len(NAMES))
_L1_PENALTY = 0.004  # log loss that a short memory must save, for each unit of weight that it holds
_GRADIENT_SHARE = 0.2  # of the curvature: it keeps a step after a bad miss short


class Expert(NamedTuple):
    name: str
    weight: float  # its share of the weights' magnitudes; the shares add up to one
    log_loss: float  # its own, of late
    short: bool


class ExpertScores(NamedTuple):
    """What the experts said of some rows."""

    scores: Floats  # log probabilities by row, expert and class
    barred: Floats  # by row and class: minus infinity for a class not yet met, else zero

    @classmethod
    def of(cls, by_name: Mapping[str, Floats], known: Mask) -> Self:
        """From each expert's raw scores, by class and row."""
        scores = np.empty((len(NAMES), *known.shape))
        for into, name in zip(scores, NAMES, strict=True):
            into[:] = by_name[name]
        barred = np.where(known, 0, -np.inf)
        scores = np.fmax(scores, -1e300) + barred
        scores -= scores.max(axis=1, keepdims=True, initial=-1e300)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return cls(np.fmax(scores, _FLOOR).transpose(2, 0, 1).copy(), barred.T.copy())


@dataclass
class Blend:
    next_sequence: int
    weights: Floats
    gradient: Floats  # of the rows since the last step
    pending: Floats  # their number, and the blend's log loss on them
    curvature: Floats
    losses: Floats  # decayed sums: each expert's log loss, then the number of rows

    @classmethod
    def decode(cls, state: str) -> Self:
        size = len(NAMES)
        curvature = np.zeros((size, size))
        if not state:
            weights = np.array([weight for _, weight, _ in _EXPERTS])
            return cls(0, weights, np.zeros(size), np.zeros(2), curvature, np.zeros(size + 1))
        next_sequence, data = state.split()
        numbers = np.frombuffer(a2b_base64(data), "<f8").astype(float)
        weights, gradient, pending, losses, upper = np.split(numbers, _BOUNDS)
        curvature[_UPPER] = curvature.T[_UPPER] = upper
        return cls(int(next_sequence), weights, gradient, pending, curvature, losses)

    def encode(self) -> str:
        parts = [self.weights, self.gradient, self.pending, self.losses, self.curvature[_UPPER]]
        numbers = np.concatenate(parts)
        data = b2a_base64(numbers.astype("<f8").tobytes(), newline=False).decode()
        return f"{self.next_sequence} {data}"

    def score(self, by_expert: ExpertScores) -> Floats:
        """By class and row."""
        return (self.weights @ by_expert.scores + by_expert.barred).T

    def test_then_train(
        self, by_expert: ExpertScores, served: ExpertScores, labels: Ints
    ) -> Floats:
        """Score `by_expert`, while learning from what was `served` for the labelled rows."""
        learned = labels != MISSING
        sequences = sequences_of(self.next_sequence, learned)
        useful = learned & (served.barred[np.arange(len(labels)), labels] == 0)
        truths = served.scores[np.arange(len(labels)), :, labels]
        # Measured from the true class, so that the experts' mean under the blend is the gradient.
        gaps = (served.scores - truths[:, :, None]) * useful[:, None, None]
        barred = np.where(useful[:, None], served.barred, 0)
        losses = np.minimum(-truths, -np.log(MIN_PROBABILITY))
        losses = np.column_stack([losses, np.ones(len(labels))]) * useful[:, None]

        weights = np.empty((len(labels), 1, len(NAMES)))
        start = 0
        while start < len(labels):
            due = period(int(sequences[start]), _PERIOD).stop
            ahead = slice(start, min(int(sequences.searchsorted(due)), start + 2 * _PERIOD))
            run = slice(start, start + self._observe(gaps[ahead], barred[ahead], useful[ahead]))
            weights[run], start = self.weights, run.stop
            self.losses += losses[run].sum(axis=0)
            if (
                self.pending[1] >= _STEP_LOSS_THRESHOLD
                or sequences[start - 1] + learned[start - 1] == due
            ):
                self._step()
        self.next_sequence += int(learned.sum())
        scores: Floats = (weights @ by_expert.scores)[:, 0] + by_expert.barred
        return scores.T

    def _observe(self, gaps: Floats, barred: Floats, useful: Mask) -> int:
        """Take in rows until their loss calls for a step, and say how many."""
        odds = np.exp(np.minimum(self.weights @ gaps + barred, 500))  # the true class has one
        totals = odds.sum(axis=1)
        suffered = self.pending[1] + (np.log(totals) * useful).cumsum()
        rows = min(int(suffered.searchsorted(_STEP_LOSS_THRESHOLD)) + 1, len(gaps))
        self.pending[:] = self.pending[0] + np.count_nonzero(useful[:rows]), suffered[rows - 1]
        gaps, shares = gaps[:rows], (odds / totals[:, None])[:rows, None, :]
        weighted = gaps * shares
        gradients = weighted.sum(axis=2)
        second = (weighted @ gaps.transpose(0, 2, 1)).sum(axis=0)
        # The Hessian is `second` less the gradients' outer product; part of that is put back.
        self.curvature += (1 - _GRADIENT_SHARE) * second - (
            1 - 2 * _GRADIENT_SHARE
        ) * gradients.T @ gradients
        self.gradient += gradients.sum(axis=0)
        return rows

    def _step(self) -> None:
        """A Newton step. A short memory can only speak for a class, so its weight stops at zero."""
        rows, matrix = self.pending[0], self.curvature + _DAMPING
        self.gradient += _L1_PENALTY * rows * _SHORT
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
        self.gradient[:] = self.pending[:] = 0


def members(state: str) -> list[Expert]:
    """How each expert stands, from the cell `BLEND`."""
    if not state:
        return []
    blend = Blend.decode(state)
    shares = abs(blend.weights) / max(abs(blend.weights).sum(), 1e-300)
    losses = blend.losses[:-1] / max(blend.losses[-1], 1e-300)
    return list(map(Expert, NAMES, shares.tolist(), losses.tolist(), _SHORT.tolist()))


# What the experts said when an answer was served, kept until its label comes.
#
# A row's bytes list the likeliest classes. Their first record stands for all the others: it holds
# their number, and the mean of their scores.
#


_LISTED = 12
_RECORD = np.dtype([("code", "<u4"), ("scores", "<f2", (len(NAMES),))])


def write_served(by_expert: ExpertScores, totals: Floats, classes: ClassCodes) -> list[bytes]:
    """The bytes for each row. `totals` are the blend's scores, by class and row."""
    rows = np.arange(len(by_expert.scores))[:, None]
    order = np.argsort(-totals.T, axis=1, kind="stable")
    listed, others = order[:, :_LISTED], by_expert.barred == 0
    records = np.zeros((len(rows), 1 + listed.shape[1]), _RECORD)
    records["code"][:, 1:] = classes.by_position.take(listed) * others[rows, listed]
    records["scores"][:, 1:] = by_expert.scores[rows, :, listed]
    if order.shape[1] > _LISTED:
        others[rows, listed] = False
        records["code"][:, 0] = count = others.sum(axis=1)
        sums = (by_expert.scores @ others[:, :, None])[:, :, 0]
        records["scores"][:, 0] = sums / np.maximum(count, 1)[:, None]
    data, size = records.tobytes(), records.shape[1] * _RECORD.itemsize
    return [data[start : start + size] for start in range(0, len(data), size)]


def read_served(
    served: Sequence[bytes], otherwise: ExpertScores, classes: ClassCodes
) -> ExpertScores:
    """The scores that were served; for a row that has none, those given."""
    rows = [row for row, data in enumerate(served) if data and not len(data) % _RECORD.itemsize]
    if not rows:
        return otherwise
    records = np.frombuffer(b"".join(served[row] for row in rows), _RECORD)
    sizes = np.array([len(served[row]) // _RECORD.itemsize for row in rows])
    heads = np.cumsum(sizes) - sizes
    scores, barred = otherwise.scores.copy(), otherwise.barred.copy()
    scores[rows] = records["scores"][heads, :, None]
    barred[rows] += np.where(records["code"][heads, None] > 0, 0, -np.inf)

    positions = classes.find(records["code"].astype(np.intp))
    positions[heads] = MISSING
    listed = positions != MISSING
    owners, positions = np.repeat(rows, sizes)[listed], positions[listed]
    scores[owners, :, positions] = records["scores"][listed]
    barred[owners, positions] = otherwise.barred[owners, positions]
    return ExpertScores(scores, barred)
