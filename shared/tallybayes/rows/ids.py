"""What an event does to its id: a first label, a repeat, a correction, a withdrawal or a forget.

The caller reads the ids' records, a `Ledger` applies one batch to them in stream order, and one
commit stores the new records with the counts. docs/ids.md has the rules.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, repeat
from typing import NamedTuple, Self

import numpy as np

from tallybayes.data.columns import Batch, DictionaryColumn
from tallybayes.data.schema import Rejections
from tallybayes.errors import InputError
from tallybayes.learning import cutoff
from tallybayes.learning.classifier import Admission, ModelUpdate, OnlineClassifier
from tallybayes.learning.cutoff import CheckWindow, Label, served_check
from tallybayes.learning.outcomes import OUTCOME
from tallybayes.learning.state import NO_CLASS
from tallybayes.rows import history
from tallybayes.rows.history import Version
from tallybayes.rows.records import (
    DROPPED,
    Answer,
    Layout,
    Learned,
    Row,
    Served,
    pack_learned,
    unpack_learned,
)
from tallybayes.spec import seconds
from tallybayes.values import quote
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, position

_NOTHING = Learned()


class Event(NamedTuple):
    id: str  # empty if it has none, as is the label
    label: str
    row: Row
    has_features: bool
    op: str  # as in its `Message`
    sent_ms: int


class DeferredEvent(NamedTuple):
    """An event that waits in Redis for its request, or behind another with its id that does."""

    entry: bytes
    row: int
    id: str
    sent_ms: int
    op: str
    payload: bytes  # the row as it was sent, so that it outlives a change of spec

    @classmethod
    def unpack(cls, record: bytes) -> Self:
        event = cls(*codec.unpack_stored(record))
        # Formats 1 and 2 kept whether it is a forget.
        return event if type(event.op) is str else event._replace(op="forget" if event.op else "")

    @property
    def name(self) -> str:
        """Names sort in stream order."""
        return "{:020d}-{:020d}-{:06d}".format(*position(self.entry), self.row)

    def as_message(self) -> Message:
        rows = codec.unpack(self.payload)
        fields = [*([b"_op", self.op.encode()] if self.op else []), b"_msgpack", self.payload]
        return Message(self.entry, fields, rows, op=self.op, first_row=self.row)


@dataclass
class Records:
    """What the store holds for some ids, with classes under their present names."""

    learned: dict[str, Learned] = field(default_factory=dict)
    served: dict[str, Served] = field(default_factory=dict)
    versions: dict[str, list[Version]] = field(default_factory=dict)  # none if it was forgotten
    served_bytes: dict[str, bytes] = field(default_factory=dict)
    deferred: set[str] = field(default_factory=set)  # the ids that have deferred events
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes

    def add(self, layout: Layout, id: str, stored: Sequence[bytes | None], now_ms: float) -> None:
        """Takes its records in `learned`, `served` and `history`."""
        learned, served, versions = stored
        self.sizes[id] = sum(map(len, filter(None, stored)))
        record = unpack_learned(learned) if learned else None
        if versions:
            self.versions[id] = history.unpack(history.name_for(id), versions)
        if kept := self.versions.get(id):
            if not record:  # the history outlasts `remember`
                record = Learned(*kept[-1][:3])
            elif not record.row.is_as_sent:
                record = record._replace(row=kept[-1].row._replace(clean=record.row.clean))
        if record and record.label and layout.rules.are_set:
            record = record._replace(label=layout.rules.counted(record.label))
        if record:
            self.learned[id] = record
        if served:
            self.served[id], self.served_bytes[id] = layout.unpack_served(served, now_ms), served


@dataclass(kw_only=True)
class Effects:
    """What some events change in a model. Records are as Redis has them, by id or by name."""

    update: ModelUpdate = field(default_factory=ModelUpdate)
    stats: Counter[str] = field(default_factory=Counter)
    learned: dict[str, bytes] = field(default_factory=dict)
    history: dict[str, bytes] = field(default_factory=dict)  # without their times
    consumed: dict[str, bytes] = field(default_factory=dict)  # served records to delete, as read
    reopened: dict[str, bytes] = field(default_factory=dict)  # and to store, if no request has come
    served_outcomes: bytes = b""
    unscored: list[bytes] = field(default_factory=list)  # the keys of served outcomes to take out


class Ledger:
    """Applies one batch to the records of its ids, and fills in its effects.

    `is_unanswered` says whether a request with an id, sent no later than a time, may be waiting.
    With `by_default` the labels are the spec's default, and nobody's judgement.
    """

    def __init__(
        self,
        classifier: OnlineClassifier,
        layout: Layout,
        records: Records,
        effects: Effects,
        now_ms: float = 0,
        is_unanswered: Callable[[str, int], bool] = lambda id, until_ms: False,
        by_default: bool = False,
    ) -> None:
        self.deferred: list[int] = []  # positions in the batch
        self._classifier, self._spec, self._layout = classifier, classifier.spec, layout
        self._records, self._effects, self._stats = records, effects, effects.stats
        self._now_ms, self._is_unanswered, self._by_default = now_ms, is_unanswered, by_default
        self._admit, self._first_sequence = Admission(classifier).admit, classifier.next_sequence
        checked = self._spec.checks_answers
        self._window = CheckWindow(self._spec, classifier.parameters) if checked else None
        self._new: list[tuple[str, Row]] = []  # rows with their first labels, which are scored
        self._scores: list[bytes] = []  # that were served for those
        self._changes: list[history.Change] = []  # to rows that were counted
        self._scored: dict[str, tuple[str, Answer]] = {}  # by id: its label and its served answer
        self._written: dict[str, Learned] = {}
        self._versions: dict[str, list[Version]] = {}  # those that have changed
        self._without_ids: list[Version] = []

    def apply(
        self, batch: Batch, rows: list[Row], ops: Sequence[str], sent_ms: Sequence[int]
    ) -> Rejections:
        """`rows` are the batch's. Returns the reasons for those that were rejected."""
        ids = [id or "" for id in batch.ids.to_list()]
        labels = [label or "" for label in batch.labels.to_list()]
        if not any(ops) and self._are_all_new(batch, ids, labels):
            self._learn_all(batch, ids, labels, rows, sent_ms)
            return {}
        events = map(Event, ids, labels, rows, batch.has_features.tolist(), ops, sent_ms)
        rejected: Rejections = {}
        for at, event in enumerate(events):
            try:
                if self._must_wait(event):
                    self.deferred.append(at)
                else:
                    self._apply(event)
            except InputError as error:
                rejected[at] = error
        self._effects.update = update = self._classifier.test_then_tally(
            self._new_rows(batch, rows), served_scores=self._scores, window=self._window
        )
        if self._by_default:  # also those that were rejected, or they would be due for ever
            self._effects.consumed = self._records.served_bytes
            self._stats["defaulted"] = len(update.outcomes)
        self._finish()
        return rejected

    def forget(self, times_ms: Mapping[str, int]) -> None:
        """Apply, in place of a batch, forgets that take effect at those times."""
        for id, time_ms in times_ms.items():
            self._written[id] = self._erase(id, self._records.learned.get(id, _NOTHING), time_ms)
            self._consume(id)
        self._finish()

    # The usual batch under a backlog, which is quicker by the column.

    def _are_all_new(self, batch: Batch, ids: list[str], labels: list[str]) -> bool:
        """Whether each row is whole, is admitted, and has an id that is met for the first time."""
        is_whole = (batch.has_features & batch.ids.present).all()
        if self._records != Records() or not is_whole or len({*ids}) < len(ids):
            return False
        try:
            return all(map(self._admit, dict.fromkeys(labels)))
        except InputError:
            return False

    def _learn_all(
        self, batch: Batch, ids: list[str], labels: list[str], rows: list[Row], ms: Sequence[int]
    ) -> None:
        first = self._first_sequence
        records = map(Learned, labels, rows, count(first), repeat(None), repeat(0), ms)
        self._written = dict(zip(ids, records, strict=True))
        self._records.learned |= self._written
        if self._spec.history:
            self._versions = {id: [_version(record)] for id, record in self._written.items()}
            self._records.versions |= self._versions
        if self._window:
            self._window.labels = dict(enumerate(map(Label, ids, map(self._spec.fold, labels))))
        self._effects.update = self._classifier.test_then_tally(
            batch, served_scores=[b""] * len(batch), window=self._window
        )
        self._finish()

    # One event.

    def _must_wait(self, event: Event) -> bool:
        """An event with no row waits for its request, and any event for those before it."""
        if event.id in self._records.deferred:
            return True
        needs_request = event.id and (event.op or not event.has_features) and not self._by_default
        if not (needs_request and self._is_unanswered(event.id, event.sent_ms)):
            return False
        if event.sent_ms < self._now_ms - 1000 * seconds(self._spec.remember):
            raise InputError(
                f"{self._spec.id_field}: no predictor took the request with the id "
                f"{quote(event.id)} within {self._spec.remember} (remember)",
                "unknown_id",
            )
        self._records.deferred.add(event.id)
        return True

    def _apply(self, event: Event) -> None:
        id, records = event.id, self._records
        if not id:
            if event.op:
                raise InputError(f"{self._spec.id_field}: {event.op} needs an id")
            self._admit(event.label)
            self._without_ids.append(Version(event.label, event.row, self._learn(event, event.row)))
            return
        old, served = records.learned.get(id, _NOTHING), records.served.get(id)
        if served and 0 < served.answer.sent_ms < old.row_ms:
            served = served._replace(row=old.row)  # a predictor came to that request late
        if event.op == "withdraw":
            new = self._withdraw(event, old, served)
        else:
            # Only this trainer's lag lets it see a later request, whose record must stay. With
            # nothing else to go on, it stands in for the earlier one that it may have overwritten.
            is_later = served and served.answer.sent_ms > event.sent_ms
            if is_later and (event.has_features or old.label is not None):
                served = None
            new = (self._forget if event.op else self._label)(event, old, served)
            if not is_later:
                self._consume(id)
        if new is not old:
            records.learned[id] = self._written[id] = new

    def _label(self, event: Event, old: Learned, served: Served | None) -> Learned:
        if self._by_default and old.label is not None:  # only the history still knew of its label
            return old
        id, label, row = event.id, event.label, self._row_for(event, old, served)
        self._admit(label)
        if served and served.answer.status != DROPPED and not old.answer:
            old = old._replace(answer=self._score(event, served))
        if not old.label:
            if self._window:
                answer = served.answer if served else None
                self._window.labels[len(self._new)] = self._judge(id, label, answer)
            sequence = self._learn(event, row, served.scores if served else b"")
        else:
            is_same_label = self._spec.fold(label) == self._spec.fold(old.label)
            if is_same_label and self._layout.count_alike(row, old.row):
                return self._duplicate(old)
            self._stats["corrected"] += 1
            if self._window and not is_same_label:
                self._window.corrections[len(self._new)].append(self._judge(id, label, old.answer))
            sequence = old.sequence
        row_ms = event.sent_ms if event.has_features else old.row_ms
        new = Learned(label, row, sequence, old.answer, old.forgotten_ms, row_ms)
        return self._replace(id, old, new)

    def _withdraw(self, event: Event, old: Learned, served: Served | None) -> Learned:
        """Take out the label, its check and its score. The row awaits a label again."""
        if served and not old.label:
            return self._duplicate(old)
        if old.label is None:
            raise self._unknown(event.id)
        self._stats["withdrawn"] += 1
        id, new, answer = event.id, old._replace(label=""), None
        # Formats 1 and 2 kept only that there had been an answer, so its score must stay.
        if old.answer and old.answer.status:
            new, answer = new._replace(answer=None), old.answer
            self._unscore(id, answer)
        if self._window:
            self._window.corrections[len(self._new)].append(self._judge(id, "", answer))
        self._consume(id)
        answer = answer or Answer(None, DROPPED, event.sent_ms)
        request = self._records.served[id] = served or Served(old.row, answer, answer.claims)
        self._effects.reopened[id] = self._layout.pack_reopened(*request[:3])
        return self._replace(id, old, new)

    def _forget(self, event: Event, old: Learned, served: Served | None) -> Learned:
        if old.label is None and not served:
            if old.forgotten_ms:
                return self._duplicate(old)
            if event.id not in self._records.versions:
                raise self._unknown(event.id)
        return self._erase(event.id, old, max(event.sent_ms, old.forgotten_ms + 1))

    def _erase(self, id: str, old: Learned, time_ms: int) -> Learned:
        """Take out all that was learned under the id, and drop its versions."""
        self._stats["forgotten"] += 1
        versions = self._records.versions.get(id, [])
        earlier_rows = [versions[at] for at in history.ends_of_rows(versions)[:-1]]
        self._changes += [(version, Version()) for version in (*earlier_rows, _version(old))]
        if self._spec.history:
            self._versions[id] = self._records.versions[id] = []
        return Learned(forgotten_ms=time_ms)

    def _duplicate(self, old: Learned) -> Learned:
        self._stats["duplicate"] += 1
        return old

    def _row_for(self, event: Event, old: Learned, served: Served | None) -> Row:
        """The row that a label is for: the event's, else the request's, else the learned one."""
        if event.has_features:
            return event.row
        if not served and old.label is None:
            raise self._unknown(event.id)
        row, layout = served.row if served else old.row, self._layout
        if not layout.has_features(row):
            raise InputError("the request with this id had none of the spec's features")
        if brought := {name: v for name, v in (event.row.others or {}).items() if v is not None}:
            row = row._replace(others=(row.others or {}) | brought)
        if layout.lacks_vectors(row):  # as after a rebuild with another encoder
            (row,) = layout.with_vectors([row], layout.parse([row]).batch)
        return row

    def _learn(self, event: Event, row: Row, scores: bytes = b"") -> int:
        """Returns its place in the order of learning."""
        self._new.append((event.label, row))
        self._scores.append(scores)
        return self._first_sequence + len(self._new) - 1

    def _replace(self, id: str, old: Learned, new: Learned) -> Learned:
        """Note the change for the counts, unless `_learn` has, and for the history."""
        if old.label:
            self._changes.append((_version(old), _version(new)))
        if self._spec.history:
            versions, corrects = self._records.versions.get(id, []), old.label is not None
            if corrects and not versions:  # so that an undo can bring it back
                versions = [_version(old, time_us=0)]
            versions = [*versions, _version(new, corrects=corrects)]
            self._versions[id] = self._records.versions[id] = versions
        return new

    def _consume(self, id: str) -> None:
        """Drop the id's request, if it has one."""
        if self._records.served.pop(id, None) and not self._effects.reopened.pop(id, None):
            self._effects.consumed[id] = self._records.served_bytes[id]

    def _unknown(self, id: str) -> InputError:
        reason = "it was never sent, or it has expired or been forgotten"
        message = f"{self._spec.id_field}: the id {quote(id)} is unknown; {reason}"
        return InputError(message, "unknown_id")

    # What a label says of the answer that was served.

    def _score(self, event: Event, served: Served) -> Answer:
        answer = served.answer._replace(
            claims=served.scores if self._spec.multilabel else b"",
            right=self._spec.fold(event.label) == self._spec.fold(served.answer.label or ""),
            delay_ms=max(event.sent_ms - (served.answer.sent_ms or event.sent_ms), 0),
        )
        self._scored[event.id] = event.label, answer
        self._stats.update(self._totals(answer))
        return answer

    def _unscore(self, id: str, answer: Answer) -> None:
        """What is subtracted is also summed apart, since a metric's counter must never fall."""
        if not self._scored.pop(id, None):
            self._effects.unscored.append(_outcome_key(id).tobytes())
        self._stats.subtract(totals := self._totals(answer))
        self._stats.update({f"withdrawn_{name}": n for name, n in totals.items()})

    def _totals(self, scored: Answer) -> dict[str, int]:
        is_expected = bool(self._window) and scored.status == cutoff.expected(self._spec)
        return {
            "served_scored": 1,
            "served_correct": int(scored.right),
            "label_delay_ms": scored.delay_ms,
            "audits_returned": int(scored.status == cutoff.AUDITED),
            "recent_audits_returned": int(is_expected),
        }

    def _judge(self, id: str, label: str, answer: Answer | None) -> Label:
        """What the checks must know of a label or a correction."""
        name, check = self._spec.fold(label), None
        if answer and answer.status != DROPPED:
            given, letter, _, log_odds, weight = answer[:5]
            check = served_check(self._spec, given or "", letter, log_odds, weight, label)
        served_ns = answer.sent_ms * 10**6 + answer.place if answer and answer.sent_ms else 0
        return Label(id, name, check, served_ns, self._by_default)

    # Summing up.

    def _new_rows(self, batch: Batch, rows: list[Row]) -> Batch:
        """Those that came in the batch are taken from there, with all that a parent said."""
        places = dict(zip(map(id, rows), count()))  # a row may hold an array, and so has no hash
        if stored := [row for _, row in self._new if id(row) not in places]:
            places.update(zip(map(id, stored), count(len(batch))))
            batch = self._layout.extend(batch, stored)
        batch = batch.take(np.array([places[id(row)] for _, row in self._new], np.intp))
        return replace(batch, labels=DictionaryColumn.of([label for label, _ in self._new]))

    def _finish(self) -> None:
        effects = self._effects
        history.revise(self._classifier, self._layout, self._changes, effects.update)
        effects.learned = pack_learned(self._written)
        effects.served_outcomes = self._served_outcomes() if self._scored else b""
        if self._spec.history:
            expired_us = 1000 * self._now_ms - 1e6 * seconds(self._spec.history)
            kept = {id: history.without_stale(v, expired_us) for id, v in self._versions.items()}
            effects.history = history.pack_block(self._without_ids) | history.pack_ids(kept)

    def _served_outcomes(self) -> bytes:
        fold, outcomes = self._spec.fold, np.zeros(len(self._scored), OUTCOME)
        pairs = [(fold(label), fold(answer.label or "")) for label, answer in self._scored.values()]
        codes = self._classifier.codes_after(self._effects.update)
        codes = codes.including(filter(None, chain.from_iterable(pairs)))
        outcomes["truth"] = [codes[truth] for truth, _ in pairs]
        outcomes["answer"] = [codes.get(answer, NO_CLASS) for _, answer in pairs]
        outcomes["correct"] = [truth == answer for truth, answer in pairs]
        outcomes["inconclusive"] = [a.status not in cutoff.OK for _, a in self._scored.values()]
        outcomes["loss"] = list(map(_outcome_key, self._scored))
        return outcomes.tobytes()


def _version(record: Learned, time_us: int | None = None, corrects: bool = False) -> Version:
    return Version(record.label or "", record.row, record.sequence, time_us, corrects)


def _outcome_key(id: str) -> np.float64:
    """A served outcome has no loss. This stands there, so that a withdrawal can find it."""
    return np.float64(int.from_bytes(hashlib.blake2b(id.encode(), digest_size=6).digest()))
