"""How answers compared with the truth: the records of the rolling window, and their summary."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import MISSING, Ints
from tallybayes.learning.decision import Verdicts
from tallybayes.learning.prediction import STATUSES
from tallybayes.learning.state import ClassCodes

MIN_PROBABILITY = 1e-6  # log loss clips here
_CONFUSED = 10

# Fixed-width, so that Redis can keep a window as one string. Classes go by their `ClassCodes`.
OUTCOME = np.dtype(
    [
        ("truth", "<u4"),
        ("answer", "<u4"),
        ("loss", "<f8"),
        ("confidence", "<f4"),
        ("correct", "?"),
        ("inconclusive", "?"),
    ]
)
Outcomes = NDArray[np.void]


def record(codes: ClassCodes, truths: Ints, verdicts: Verdicts) -> Outcomes:
    """One outcome for each row. An answer of MISSING is a miss."""
    probabilities, answers = verdicts.probabilities, verdicts.answers
    rows = np.arange(len(truths))
    outcomes = np.empty(len(truths), OUTCOME)
    outcomes["truth"] = codes.by_position.take(truths)
    outcomes["answer"] = codes.by_position.take(answers)
    outcomes["loss"] = -np.log(np.maximum(probabilities[truths, rows], MIN_PROBABILITY))
    outcomes["confidence"] = probabilities[answers, rows]
    outcomes["correct"] = truths == answers
    outcomes["inconclusive"] = verdicts.statuses == STATUSES.index("inconclusive")
    return outcomes


@dataclass(frozen=True)
class ClassQuality:
    labelled: int
    answered: int
    correct: int

    @property
    def precision(self) -> float | None:
        return ratio(self.correct, self.answered)

    @property
    def recall(self) -> float | None:
        return ratio(self.correct, self.labelled)


@dataclass(frozen=True)
class Quality:
    """A summary of some outcomes. The ratios are None when there are none."""

    rows: int
    accuracy: float | None
    majority_accuracy: float | None  # of always answering the commonest label among them
    repeat_accuracy: float | None  # of answering each with the label before it
    log_loss: float | None
    inconclusive: float | None
    classes: dict[str, ClassQuality]
    ok_accuracy: float | None
    inconclusive_accuracy: float | None
    confused: list[tuple[str, str, int]]  # the commonest errors: label, answer and rows

    @classmethod
    def of(cls, outcomes: Outcomes, classes: Iterable[str]) -> "Quality":
        codes = classes if isinstance(classes, ClassCodes) else ClassCodes(classes)
        truths, answers = (codes.find(outcomes[name]) for name in ("truth", "answer"))
        # A miss between two classes that have been merged since is no miss.
        rows, right = len(outcomes), outcomes["correct"] | (truths == answers) & (truths != MISSING)
        labelled, answered, correct = (
            np.bincount(positions + 1, minlength=len(codes) + 1)[1:].tolist()
            for positions in (truths, answers, truths[right])
        )
        # The baselines also tell apart the classes that are gone.
        identities = np.where(truths == MISSING, -1 - outcomes["truth"].astype(np.intp), truths)
        unsure = outcomes["inconclusive"]
        return cls(
            rows,
            ratio(right.sum(), rows),
            ratio(np.unique(identities, return_counts=True)[1].max(initial=0), rows),
            ratio((identities[1:] == identities[:-1]).sum(), rows),
            ratio(outcomes["loss"].sum(), rows),
            ratio(outcomes["inconclusive"].sum(), rows),
            dict(zip(codes, map(ClassQuality, labelled, answered, correct), strict=True)),
            ratio(right[~unsure].sum(), (~unsure).sum()),
            ratio(right[unsure].sum(), unsure.sum()),
            _commonest_errors(truths, answers, codes.names),
        )


def _commonest_errors(truths: Ints, answers: Ints, names: list[str]) -> list[tuple[str, str, int]]:
    wrong = (truths != answers) & (truths != MISSING) & (answers != MISSING)
    pairs = Counter(zip(truths[wrong].tolist(), answers[wrong].tolist(), strict=True))
    return [(names[truth], names[answer], n) for (truth, answer), n in pairs.most_common(_CONFUSED)]


def ratio(part: Any, whole: float) -> float | None:
    return float(part / whole) if whole else None
