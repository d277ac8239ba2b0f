"""Ids: what a duplicate, a late label, a correction or a forget does to what was learned.

Pure logic. The caller reads the ids' records, applies one batch here in stream order, and stores
the new records in the same commit as the counts.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import Batch
from tallybayes.data.parsers import Rejections
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.learning.admission import Admission
from tallybayes.learning.class_codes import NO_CLASS
from tallybayes.learning.classifier import Classifier, ModelUpdate, Revisions
from tallybayes.learning.cutoff import Check
from tallybayes.learning.outcomes import OUTCOME, Outcomes
from tallybayes.values import quote

UNANSWERED = ""  # in place of the answer, for a request that was too old to get one

FeatureValues = tuple[Any, ...]  # clean values in spec order; None for what was not counted


class Learned(NamedTuple):
    """What the model holds under an id. With no label it is the mark that a forget leaves.

    With an empty label nothing is counted, as after an undo, and the features await a new one.
    """

    label: str | None = None
    features: FeatureValues = ()
    sequence: int = 0  # in the order of learning
    scored: bool = False  # an answer served for this id has met its label


class Served(NamedTuple):
    """A request that awaits its label."""

    sent_ms: int  # zero if its entry id tells no time
    features: FeatureValues
    answer: str | None
    scores: bytes = b""
    status: str = "o"  # ok, audited, inconclusive or untrained, by its first letter
    log_odds: float = 0.0  # these two make its check, where the spec has answers checked
    weight: float = 0.0
    sent: bytes = b""  # its values before they were cleaned, where there is a history


class Operation(NamedTuple):
    id: str | None
    label: str | None
    features: FeatureValues | None  # None if the row brought none
    forget: bool
    sent_ms: int

    @property
    def needs_request(self) -> bool:
        """Whether its effect depends on what an earlier request stored."""
        return self.forget or self.features is None


class Step(NamedTuple):
    """An operation that changed what is counted, or a forget: what a history must know of it."""

    row: int
    id: str | None
    old: Learned | None
    new: Learned
    request: Served | None = None
    has_features: bool = True


@dataclass
class IdLedger:
    """The records that a batch reads, and what the batch does to them."""

    classifier: Classifier
    learned: dict[str, Learned]
    served: dict[str, Served]
    # Asked of each operation with an id, in order. It may also raise, to reject the row.
    must_wait: Callable[[Operation], bool] | None = None
    by_default: bool = False  # the labels are the spec's default, not anyone's judgement
    in_history: Container[str] = ()  # ids that can be forgotten even if they have no record

    deferred: list[int] = field(default_factory=list)  # rows
    written: dict[str, Learned] = field(default_factory=dict)
    consumed: list[str] = field(default_factory=list)  # served records to delete
    effects: Counter[str] = field(default_factory=Counter)
    delays_ms: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # only where there is a history

    def __post_init__(self) -> None:
        self._fold = self.classifier.spec.fold
        self._admit = Admission(self.classifier).admit
        self._next_sequence = self.classifier.next_sequence
        self._new: list[tuple[int, Learned, bytes]] = []
        self._old: list[Learned] = []
        self._corrected: list[Learned] = []
        self._sequences: dict[int, int | None] = {}
        self._served_pairs: list[tuple[str, str]] = []
        self._served_unsure: list[bool] = []
        self._checks: dict[int, Check] = {}  # by position in `_new`
        self._restored = False
        self._keeps_steps = bool(self.classifier.spec.history)
        self._codes = self.classifier.codes

    def settle(
        self, schema: Schema, batch: Batch, forget: Sequence[bool], sent_ms: Sequence[int]
    ) -> tuple[ModelUpdate, Rejections]:
        """Apply every row in order. Returns what to count, and the rows that were rejected."""
        if not any(forget) and self._are_new(batch):
            return self._learn_new(schema, batch), {}
        rows = zip(schema.flatten(batch), batch.has_features.tolist(), strict=True)
        features = [row if given else None for row, given in rows]
        operations = map(
            Operation, batch.ids.to_list(), batch.labels.to_list(), features, forget, sent_ms
        )
        rejected: Rejections = {}
        for row, operation in enumerate(operations):
            try:
                self._apply(row, operation)
            except InputError as error:
                rejected[row] = error
        return self._teach(schema, batch), rejected

    @property
    def served_outcomes(self) -> Outcomes:
        outcomes = np.zeros(len(self._served_pairs), OUTCOME)
        codes = self._codes.including(filter(None, chain.from_iterable(self._served_pairs)))
        outcomes["truth"] = [codes[truth] for truth, _ in self._served_pairs]
        outcomes["answer"] = [codes.get(answer, NO_CLASS) for _, answer in self._served_pairs]
        outcomes["correct"] = [truth == answer for truth, answer in self._served_pairs]
        outcomes["inconclusive"] = self._served_unsure
        return outcomes

    def _are_new(self, batch: Batch) -> bool:
        """Whether each row is whole, is admitted, and has an id that is met for the first time."""
        if self.learned or self.served or self.must_wait or len(batch.ids.values) < len(batch):
            return False
        if not (batch.has_features & batch.ids.present).all():
            return False
        try:
            for label in dict.fromkeys(batch.labels.to_list()):
                self._admit(label or "")
        except InputError:
            return False
        return True

    def _learn_new(self, schema: Schema, batch: Batch) -> ModelUpdate:
        """What `_apply` and `_teach` would do with such rows, by the column."""
        ids: list[Any] = batch.ids.to_list()
        sequences = count(self._next_sequence)
        records = list(map(Learned, batch.labels.to_list(), schema.flatten(batch), sequences))
        self.written = dict(zip(ids, records, strict=True))
        self.learned |= self.written
        if self._keeps_steps:
            self.steps = list(map(Step, count(), ids, repeat(None), records))
        return self.classifier.test_then_tally(batch, served_scores=[b""] * len(batch))

    def _apply(self, row: int, operation: Operation) -> None:
        key, label, features, forget, sent_ms = operation
        if key is None:
            if forget:
                raise InputError(f"{self.classifier.spec.id_field}: forget needs an id")
            self._admit(label or "")
            new = Learned(label, features or (), self._next_sequence + len(self._new))
            self._new.append((row, new, b""))
            if self._keeps_steps:
                self.steps.append(Step(row, None, None, new))
            return
        if self.must_wait and self.must_wait(operation):
            self.deferred.append(row)
            return
        old, served = self.learned.get(key), self.served.get(key)
        held = old if old and old.label is not None else None
        # Only this trainer's lag lets it see a later request, whose record must stay. With nothing
        # else to go on, it stands in for the earlier one that it may have overwritten.
        is_later = bool(served and served.sent_ms > sent_ms)
        if is_later and (held or features):
            served = None
        if forget:
            new = self._forget(key, old, served)
        else:
            new = self._label(row, operation, held, served)
        if self._keeps_steps and (forget or not old or new[:3] != old[:3]):
            self.steps.append(Step(row, key, old, new, served, features is not None))
        if served and not is_later:
            self.consumed.append(key)
            del self.served[key]
        if new != old:
            self.learned[key] = self.written[key] = new

    def _forget(self, key: str, old: Learned | None, served: Served | None) -> Learned:
        if not old and not served and key not in self.in_history:
            raise self._unknown(key)
        if old and old.label:
            self._old.append(old)
            self._sequences[old.sequence] = None
        self.effects["forgotten" if served or old != Learned() else "duplicate"] += 1
        return Learned()

    def _label(
        self, row: int, operation: Operation, held: Learned | None, served: Served | None
    ) -> Learned:
        key, label, features = operation.id or "", operation.label or "", operation.features
        if features is None:
            source = served or held
            if not source:
                raise self._unknown(key)
            features = source.features if source is held else self._enabled_only(source.features)
            if all(value is None for value in features):
                raise InputError("the request with this id had none of the spec's features")
        self._admit(label)
        scored = bool(held and held.scored)
        if served and not scored and served.answer != UNANSWERED:
            self._score(served, label, operation.sent_ms)
            scored = True
        if not (held and held.label):
            new = Learned(label, features, self._next_sequence + len(self._new), scored)
            if served and served.answer != UNANSWERED and self.classifier.spec.checks_answers:
                self._checks[len(self._new)] = self._check(served, label)
            self._new.append((row, new, served.scores if served else b""))
            self._restored |= operation.features is None
            return new
        if self._fold(label) == self._fold(held.label or "") and _same(features, held.features):
            self.effects["duplicate"] += 1
            return held._replace(scored=scored)
        new = Learned(label, features, held.sequence, scored)
        self._old.append(held)
        self._sequences[held.sequence] = len(self._corrected)
        self._corrected.append(new)
        self.effects["corrected"] += 1
        return new

    def _score(self, served: Served, label: str, sent_ms: int) -> None:
        self._served_pairs.append((self._fold(label), self._fold(served.answer or "")))
        self._served_unsure.append(served.status not in "oa")
        self.delays_ms.append(max(sent_ms - (served.sent_ms or sent_ms), 0))
        if served.status == "a" and not self.by_default:
            self.effects.update(["audits_returned", "recent_audits_returned"])

    def _check(self, served: Served, label: str) -> Check:
        spec, answer = self.classifier.spec, self._fold(served.answer or "")
        claim = self._fold(spec.positive or answer)
        weight = 0.0 if self.by_default and served.status == "a" else served.weight
        return (
            served.log_odds,
            weight,
            claim == self._fold(label),
            served.status in "oa" and answer == claim,
        )

    def _teach(self, schema: Schema, batch: Batch) -> ModelUpdate:
        def restore(records: Sequence[Learned]) -> Batch:
            return schema.restore([r.features for r in records], [r.label for r in records])

        rows, records, served_scores = zip(*self._new, strict=True) if self._new else ((), (), ())
        new = restore(records) if self._restored else batch.take(np.array(rows, np.intp))
        update = self.classifier.test_then_tally(
            new, served_scores=served_scores, served_checks=self._checks
        )
        if self._old:
            revisions = Revisions(restore(self._old), restore(self._corrected), self._sequences)
            self.classifier.revise(update, revisions)
        self._codes = self.classifier.codes_after(update)
        return update

    def _enabled_only(self, features: FeatureValues) -> FeatureValues:
        """A feature may have been disabled since the request came."""
        specs = self.classifier.spec.features.values()
        return tuple(v if spec.enabled else None for v, spec in zip(features, specs, strict=False))

    def _unknown(self, key: str) -> InputError:
        return InputError(
            f"{self.classifier.spec.id_field}: the id {quote(key)} is unknown; "
            "it was never sent, or it has expired or been forgotten",
            "unknown_id",
        )


def _same(one: FeatureValues, other: FeatureValues) -> bool:
    """Equal, where features appended to the spec since count as missing."""
    shared = min(len(one), len(other))
    rest = one[shared:] + other[shared:]
    return one[:shared] == other[:shared] and all(value is None for value in rest)
