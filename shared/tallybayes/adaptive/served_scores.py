"""What the experts said when an answer was served, kept until its label comes.

A row's bytes list the likeliest classes. Their first record stands for all the others: it holds
their number, and the mean of their scores.
"""

from collections.abc import Sequence

import numpy as np

from tallybayes.adaptive.blend import NAMES, ExpertScores
from tallybayes.data.columns import MISSING, Floats
from tallybayes.learning.class_codes import ClassCodes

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
