"""How answers compared with the truth: the records of the rolling window, and their summary."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import MISSING, Ints, Mask
from tallybayes.learning.prediction import INCONCLUSIVE, Verdicts
from tallybayes.learning.state import ClassCodes
from tallybayes.spec import Spec

MIN_PROBABILITY = 1e-6  # log loss clips here
_CONFUSED = 10
_OF_TAG = -1  # the confidence of a record that is about one tag of the row before it
_RECORDS_PER_ROW = 8  # that the window of a multilabel model has room for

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
    outcomes["inconclusive"] = verdicts.statuses == INCONCLUSIVE
    return outcomes


def record_tags(codes: ClassCodes, has: Mask, verdicts: Verdicts) -> Outcomes:
    """Each row's outcome as a whole, and after it one for each tag that it has or was given."""
    probabilities, applies, statuses, *_ = verdicts
    rows, tags = np.vstack([np.ones(len(statuses), bool), has | applies]).T.nonzero()
    outcomes, is_row = np.zeros(len(rows), OUTCOME), tags == 0
    for name, chosen in ("truth", has), ("answer", applies):
        by_tag = chosen * codes.by_position[:-1, None]
        as_set = (by_tag.sum(axis=0) + 1) % 2**32  # the code of no tag, but by chance
        outcomes[name] = np.vstack([as_set, by_tag])[tags, rows]
    right = np.where(has, probabilities, 1 - probabilities)
    outcomes["loss"][is_row] = -np.log(np.maximum(right, MIN_PROBABILITY)).sum(axis=0)
    outcomes["confidence"] = np.where(is_row, 0, _OF_TAG)
    outcomes["correct"] = outcomes["truth"] == outcomes["answer"]
    outcomes["inconclusive"] = (statuses == INCONCLUSIVE).take(rows)
    return outcomes


def window_size(spec: Spec) -> int:
    """In records."""
    return spec.window * (_RECORDS_PER_ROW if spec.multilabel else 1)


def is_of_row(outcomes: Outcomes) -> Mask:
    found: Mask = outcomes["confidence"] != _OF_TAG
    return found


def of_rows(outcomes: Outcomes) -> Outcomes:
    return outcomes if (is_row := is_of_row(outcomes)).all() else outcomes[is_row]


def last_rows(outcomes: Outcomes, rows: int) -> Outcomes:
    """The outcomes of so many rows, with those of their tags."""
    starts = np.flatnonzero(is_of_row(outcomes))[-rows:]
    return outcomes[starts[0] if len(starts) else len(outcomes) :]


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

    @property
    def f1(self) -> float | None:
        return ratio(2 * self.correct, self.labelled + self.answered)


def f1_scores(tags: Collection[ClassQuality]) -> dict[str, float | None]:
    """The macro mean leaves out the tags that no row had or was given."""
    each = [tag.f1 for tag in tags if tag.f1 is not None]
    pooled = ratio(2 * sum(t.correct for t in tags), sum(t.labelled + t.answered for t in tags))
    return {"micro_f1": pooled, "macro_f1": ratio(sum(each), len(each))}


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
    def of(cls, outcomes: Outcomes, codes: ClassCodes) -> "Quality":
        if not (is_row := is_of_row(outcomes)).all():
            tags = outcomes[~is_row]
            tags["confidence"] = 0
            return replace(
                cls.of(outcomes[is_row], ClassCodes(())), classes=cls.of(tags, codes).classes
            )
        truths, answers = (codes.find(outcomes[name]) for name in ("truth", "answer"))
        # A miss between two classes that have been merged since is no miss.
        rows, right = len(outcomes), outcomes["correct"] | (truths == answers) & (truths != MISSING)
        labelled, answered, correct = (
            np.bincount(positions + 1, minlength=len(codes) + 1)[1:].tolist()
            for positions in (truths, answers, truths[right])
        )
        # The baselines also tell apart the classes that are gone.
        identities = np.where(truths == MISSING, -1 - outcomes["truth"].astype(np.intp), truths)
        unsure, wrong = (
            outcomes["inconclusive"],
            ~right & (truths != MISSING) & (answers != MISSING),
        )
        errors = Counter(zip(truths[wrong].tolist(), answers[wrong].tolist(), strict=True))
        return cls(
            rows,
            ratio(right.sum(), rows),
            ratio(np.unique(identities, return_counts=True)[1].max(initial=0), rows),
            ratio((identities[1:] == identities[:-1]).sum(), rows),
            ratio(outcomes["loss"].sum(), rows),
            ratio(unsure.sum(), rows),
            dict(zip(codes, map(ClassQuality, labelled, answered, correct), strict=True)),
            ratio(right[~unsure].sum(), (~unsure).sum()),
            ratio(right[unsure].sum(), unsure.sum()),
            [(codes.names[t], codes.names[a], n) for (t, a), n in errors.most_common(_CONFUSED)],
        )


def ratio(part: Any, whole: float) -> float | None:
    return float(part / whole) if whole else None
