"""The blend: a weighted sum of the experts' log probabilities, learned by online Newton steps.

It minimises log loss, and its weights need not add up to one, so it also calibrates.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from tallybayes.adaptive.recent_rows import period, sequences_of
from tallybayes.data.columns import MISSING, Floats, Ints, Mask
from tallybayes.learning.class_codes import ClassCodes
from tallybayes.learning.newton import Newton, weighted_sum
from tallybayes.learning.outcomes import MIN_PROBABILITY

BLEND = "blend"  # the parameter cell that holds the state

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
_BOUNDS = np.cumsum([len(NAMES), len(NAMES), 2, len(NAMES) + 1])  # of the state's parts

_FLOOR = -15.0  # of an expert's log probability, so that none has a veto
_PERIOD = 128  # rows between steps, at most
_STEP_LOSS_THRESHOLD = 12.0  # log loss since the last step that brings the next one forward
_HALF_LIFE = 300  # rows, of the curvature and of the losses
_DAMPING = 10.0
_L1_PENALTY = 0.004  # log loss that a short memory must save, for each unit of weight that it holds
_CAUTION = 0.2


class Expert(NamedTuple):
    name: str
    weight: float  # its share of the weights' magnitudes; the shares add up to one
    log_loss: float  # of late, were it alone
    short: bool


class ExpertScores(NamedTuple):
    """What the experts said of some rows."""

    scores: Floats  # log probabilities by expert, class and row
    barred: Floats  # by class and row: minus infinity for a class not yet met, else zero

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
        return cls(np.fmax(scores, _FLOOR), barred)


class Blend(Newton):
    """Read from the cell BLEND, which is empty in a new model."""

    def __init__(self, cell: str) -> None:
        super().__init__(np.array([weight for _, weight, _ in _EXPERTS]), _CAUTION)
        self.next_sequence = 0
        self._pending = np.zeros(2)  # the rows since the last step, and the blend's loss on them
        self.losses = np.zeros(len(NAMES) + 1)  # decayed sums: each expert's loss, then the rows
        if cell:
            next_sequence, data = cell.split()
            parts = np.split(np.frombuffer(a2b_base64(data), "<f8").astype(float), _BOUNDS)
            self.weights, self.gradient, self._pending, self.losses, self.packed = parts
            self.next_sequence = int(next_sequence)

    def encode(self) -> str:
        parts = [self.weights, self.gradient, self._pending, self.losses, self.packed]
        data = b2a_base64(np.concatenate(parts).astype("<f8").tobytes(), newline=False).decode()
        return f"{self.next_sequence} {data}"

    def score(self, by_expert: ExpertScores) -> Floats:
        """By class and row."""
        return weighted_sum(self.weights, by_expert.scores) + by_expert.barred

    def test_then_train(
        self, by_expert: ExpertScores, served: ExpertScores, labels: Ints
    ) -> Floats:
        """Score `by_expert`, while learning from what was `served` for the labelled rows."""
        learned, rows = labels != MISSING, np.arange(len(labels))
        sequences = sequences_of(self.next_sequence, learned)
        useful = learned & (served.barred[labels, rows] == 0)
        truths = served.scores[:, labels, rows]
        gaps = (served.scores - truths[:, None]) * useful
        barred = np.where(useful, served.barred, 0)
        losses = np.vstack([np.minimum(-truths, -np.log(MIN_PROBABILITY)) * useful, useful])

        total, start = by_expert.barred.copy(), 0
        while start < len(labels):
            due = period(int(sequences[start]), _PERIOD).stop
            ahead = slice(start, min(int(sequences.searchsorted(due)), start + 2 * _PERIOD))
            taken = self._take(gaps[:, :, ahead], barred[:, ahead], useful[ahead])
            run, start = slice(start, start + taken), start + taken
            total[:, run] += weighted_sum(self.weights, by_expert.scores[:, :, run])
            self.losses += losses[:, run].sum(axis=1)
            is_due = sequences[start - 1] + learned[start - 1] == due
            if is_due or self._pending[1] >= _STEP_LOSS_THRESHOLD:
                self._step()
        self.next_sequence += int(learned.sum())
        return total

    def _take(self, gaps: Floats, barred: Floats, useful: Mask) -> int:
        """Observe rows until their loss calls for a step, and say how many."""
        odds = self.odds(gaps, barred)
        suffered = self._pending[1] + (np.log(odds.sum(axis=0)) * useful).cumsum()
        rows = min(int(suffered.searchsorted(_STEP_LOSS_THRESHOLD)) + 1, len(useful))
        self._pending[:] = self._pending[0] + np.count_nonzero(useful[:rows]), suffered[rows - 1]
        self.observe(gaps[:, :, :rows], odds[:, :rows])
        return rows

    def _step(self) -> None:
        """A short memory can only speak for a class, so its weight stops at zero."""
        rows = self._pending[0]
        decay = 0.5 ** (rows / _HALF_LIFE)
        self.gradient += _L1_PENALTY * rows * _SHORT
        self.step(_DAMPING, _SHORT, decay)
        self.losses *= decay
        self._pending[:] = 0


def members(cell: str) -> list[Expert]:
    """How each expert stands, from the cell BLEND."""
    if not cell:
        return []
    blend = Blend(cell)
    shares = abs(blend.weights) / max(abs(blend.weights).sum(), 1e-300)
    losses = blend.losses[:-1] / max(blend.losses[-1], 1e-300)
    return list(map(Expert, NAMES, shares.tolist(), losses.tolist(), _SHORT.tolist()))


# Served scores: what the experts said of a row, kept with its id until its label comes. The bytes
# list the likeliest classes. Their first record stands for all the others: it holds their number,
# and the mean of their scores.

_LISTED = 12
_RECORD = np.dtype([("code", "<u4"), ("scores", "<f2", (len(NAMES),))])


def write_served(by_expert: ExpertScores, totals: Floats, classes: ClassCodes) -> list[bytes]:
    """The bytes for each row. `totals` are the blend's scores, by class and row."""
    scores, others = by_expert.scores.transpose(2, 0, 1), by_expert.barred.T == 0
    rows = np.arange(len(scores))[:, None]
    listed = np.argsort(-totals.T, axis=1, kind="stable")[:, :_LISTED]
    records = np.zeros((len(rows), 1 + listed.shape[1]), _RECORD)
    records["code"][:, 1:] = classes.by_position.take(listed) * others[rows, listed]
    records["scores"][:, 1:] = scores[rows, :, listed]
    if len(totals) > _LISTED:
        others[rows, listed] = False
        records["code"][:, 0] = count = others.sum(axis=1)
        sums = np.einsum("rec,rc->re", scores, others)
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
    scores[:, :, rows] = records["scores"][heads].T[:, None]
    barred[:, rows] += np.where(records["code"][heads] > 0, 0, -np.inf)

    positions = classes.find(records["code"].astype(np.intp))
    positions[heads] = MISSING
    listed = positions != MISSING
    owners, positions = np.repeat(rows, sizes)[listed], positions[listed]
    scores[:, positions, owners] = records["scores"][listed].T
    barred[positions, owners] = otherwise.barred[positions, owners]
    return ExpertScores(scores, barred)
