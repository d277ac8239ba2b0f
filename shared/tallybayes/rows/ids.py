"""What is kept for an id, and what an event does to it: a first label, a repeat, a correction, a
withdrawal or a forget.

The caller reads the ids' records, applies one batch here in stream order, and stores the new
records in the same commit as the counts.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from tallybayes.data.columns import Batch, Column, DictionaryColumn
from tallybayes.data.schema import Rejections
from tallybayes.errors import InputError
from tallybayes.features.tokens import Texts
from tallybayes.features.vector import Embeddings
from tallybayes.learning import cutoff
from tallybayes.learning.classifier import Admission, ModelUpdate, OnlineClassifier
from tallybayes.learning.cutoff import CheckWindow, Label, served_check
from tallybayes.learning.naive_bayes import Revisions
from tallybayes.learning.outcomes import OUTCOME, Outcomes
from tallybayes.learning.state import NO_CLASS
from tallybayes.rows import history
from tallybayes.rows.history import Version
from tallybayes.rows.records import DROPPED, Answer, Layout, Learned, Row, Served, unpack_learned
from tallybayes.spec import Spec, seconds
from tallybayes.values import quote
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, position


class Event(NamedTuple):
    id: str | None
    label: str | None
    row: Row
    has_features: bool
    op: str  # as in its `Message`
    sent_ms: int


@dataclass
class Records:
    """What the store holds for some ids, with classes under their present names."""

    learned: dict[str, Learned] = field(default_factory=dict)
    served: dict[str, Served] = field(default_factory=dict)
    versions: dict[str, list[Version]] = field(default_factory=dict)  # none if it was forgotten
    served_bytes: dict[str, bytes] = field(default_factory=dict)
    deferred: set[str] = field(default_factory=set)  # the ids that have deferred events
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes

    def add(
        self,
        layout: Layout,
        id: str,
        learned: bytes | None,
        served: bytes | None,
        versions: bytes | None,
        now_ms: float,
    ) -> None:
        self.sizes[id] = len(learned or b"") + len(served or b"") + len(versions or b"")
        record = unpack_learned(learned) if learned else None
        if versions:
            self.versions[id] = history.unpack(history.name_for(id), versions)
        if kept := self.versions.get(id):
            last = kept[-1]
            if not record:  # the history outlasts `remember`
                record = Learned(last.label, last.row, last.sequence)
            elif not record.row.is_as_sent:
                record = record._replace(row=last.row._replace(clean=record.row.clean))
        if record:
            if record.label and layout.rules.are_set:
                record = record._replace(label=layout.rules.counted(record.label))
            self.learned[id] = record
        if served:
            self.served[id], self.served_bytes[id] = layout.unpack_served(served, now_ms), served


class Ledger:
    """Applies one batch to the records of its ids, and keeps account of what must be stored.

    `must_wait` is asked of each event with an id, in order, and may raise to reject it. With
    `by_default` the labels are the spec's default, and nobody's judgement.
    """

    def __init__(
        self,
        classifier: OnlineClassifier,
        layout: Layout,
        records: Records,
        must_wait: Callable[[Event], bool] | None = None,
        by_default: bool = False,
    ) -> None:
        self.update = ModelUpdate()
        self.written: dict[str, Learned] = {}
        self.consumed: dict[str, bytes] = {}  # served records to delete, as they were read
        self.reopened: dict[str, Served] = {}  # and those to store
        self.unscored: list[bytes] = []  # the keys of served outcomes to take out of their window
        self.deferred: list[int] = []  # positions in the batch
        self.stats = Counter[str]()

        self._classifier, self._spec, self._layout = classifier, classifier.spec, layout
        self._records, self._must_wait, self._by_default = records, must_wait, by_default
        self._admit = Admission(classifier).admit
        self._first_sequence = classifier.next_sequence
        self._new: list[Learned] = []
        self._scores: list[bytes] = []  # of those in `_new`
        checked = self._spec.checks_answers
        self._window = CheckWindow(self._spec, classifier.parameters) if checked else None
        self._removed: list[Learned] = []
        self._corrected: list[Learned] = []
        self._sequences: dict[int, int | None] = {}  # as `Revisions` has them
        self._scored: dict[str, tuple[str, Answer]] = {}  # by id: its label and its served answer
        self._versions: dict[str, list[Version]] = {}  # those that have changed
        self._without_ids: list[Version] = []

    def apply(
        self, batch: Batch, rows: list[Row], ops: Sequence[str], sent_ms: Sequence[int]
    ) -> Rejections:
        """`rows` are the batch's. Returns the reasons for those that were rejected."""
        if not any(ops) and self._are_new(batch):
            self._learn_new(batch, rows, sent_ms)
            return {}
        self._pool = _Pool(self._layout, batch, rows, self._stored_rows())
        ids, labels, has_features = batch.ids.to_list(), batch.labels.to_list(), batch.has_features
        events = map(Event, ids, labels, rows, has_features.tolist(), ops, sent_ms)
        rejected: Rejections = {}
        for at, event in enumerate(events):
            try:
                if event.id is not None and self._must_wait and self._must_wait(event):
                    self.deferred.append(at)
                else:
                    self._apply(event)
            except InputError as error:
                rejected[at] = error
        self._teach()
        return rejected

    def forget(self, times_ms: dict[str, int]) -> None:
        """Apply, in place of a batch, forgets that took effect elsewhere at those times."""
        self._pool = _Pool(self._layout, self._layout.parse([]).batch, [], self._stored_rows())
        for id, time_ms in times_ms.items():
            self._erase(id)
            self.written[id] = Learned(forgotten_ms=time_ms)
        self._teach()

    def history_records(self, now_ms: float) -> dict[str, bytes]:
        """The history's new records."""
        expired_us = 1000 * now_ms - 1e6 * seconds(self._spec.history or 0)
        return history.pack_block(self._without_ids) | history.pack_ids(
            {
                id: versions if len(versions) < 3 else history.without_stale(versions, expired_us)
                for id, versions in self._versions.items()
            }
        )

    def served_outcomes(self) -> Outcomes:
        fold, outcomes = self._spec.fold, np.zeros(len(self._scored), OUTCOME)
        pairs = [(fold(label), fold(answer.label or "")) for label, answer in self._scored.values()]
        codes = self._classifier.codes_after(self.update)
        codes = codes.including(filter(None, chain.from_iterable(pairs)))
        outcomes["truth"] = [codes[truth] for truth, _ in pairs]
        outcomes["answer"] = [codes.get(answer, NO_CLASS) for _, answer in pairs]
        outcomes["correct"] = [truth == answer for truth, answer in pairs]
        outcomes["inconclusive"] = [a.status not in cutoff.OK for _, a in self._scored.values()]
        outcomes["loss"] = list(map(_outcome_key, self._scored))
        return outcomes

    def _are_new(self, batch: Batch) -> bool:
        """Whether each row is whole, is admitted, and has an id that is met for the first time."""
        if self._records != Records() or len(batch.ids.values) < len(batch):
            return False
        if not (batch.has_features & batch.ids.present).all():
            return False
        try:
            for label in dict.fromkeys(batch.labels.to_list()):
                self._admit(label or "")
        except InputError:
            return False
        return True

    def _learn_new(self, batch: Batch, rows: list[Row], sent_ms: Sequence[int]) -> None:
        """What `_apply` and `_teach` would do with such rows, by the column."""
        ids: list[Any] = batch.ids.to_list()
        labels: list[Any] = batch.labels.to_list()
        sequences = count(self._first_sequence)
        records = map(Learned, labels, rows, sequences, repeat(None), repeat(0), sent_ms)
        self.written = dict(zip(ids, records, strict=True))
        if self._spec.history:
            versions = map(Version, labels, rows, count(self._first_sequence))
            self._versions = {id: [first] for id, first in zip(ids, versions, strict=True)}
        if self._window:
            self._window.labels = dict(enumerate(map(Label, ids)))
        self.update = self._classifier.test_then_tally(
            batch, served_scores=[b""] * len(batch), window=self._window
        )

    def _apply(self, event: Event) -> None:
        id, records = event.id, self._records
        if id is None:
            if event.op:
                raise InputError(f"{self._spec.id_field}: {event.op} needs an id")
            self._admit(event.label or "")
            new = self._learn(Learned(event.label, event.row))
            self._without_ids.append(Version(event.label or "", event.row, new.sequence))
            return
        old, served = records.learned.get(id), records.served.get(id)
        if served and old and served.answer.sent_ms and served.answer.sent_ms < old.row_ms:
            served = served._replace(row=old.row)  # a predictor came to that request late
        if event.op == "withdraw":
            self._withdraw(id, event, old or Learned(), served)
            return
        # Only this trainer's lag lets it see a later request, whose record must stay. With nothing
        # else to go on, it stands in for the earlier one that it may have overwritten.
        is_later = bool(served and served.answer.sent_ms > event.sent_ms)
        if is_later and (event.has_features or (old and old.label is not None)):
            served = None
        if event.op == "forget":
            new = self._forget(id, event, old, served)
        else:
            new = self._label(id, event, old or Learned(), served)
        if served and not is_later:
            self._consume(id)
        if new is not old:
            records.learned[id] = self.written[id] = new

    def _consume(self, id: str) -> None:
        del self._records.served[id]
        if not self.reopened.pop(id, None):
            self.consumed[id] = self._records.served_bytes[id]

    def _withdraw(self, id: str, event: Event, old: Learned, served: Served | None) -> None:
        """Take out the label, its check and its score. The row awaits a label again."""
        if served and not old.label:
            self.stats["duplicate"] += 1
            return
        if old.label is None:
            raise self._unknown(id)
        self.stats["withdrawn"] += 1
        # Formats 1 and 2 kept only that there had been an answer, so its score must stay.
        new, answer = (
            old._replace(label=""),
            old.answer if old.answer and old.answer.status else None,
        )
        if old.label:
            self._removed.append(old)
            self._sequences[old.sequence] = None
        if self._window:
            self._window.corrections[len(self._new)].append(self._judge(id, "", answer))
        if answer:
            self._unscore(id, answer)
            new = new._replace(answer=None)
        if self._spec.history:
            self._add_version(id, old, new)
        if served:
            self._consume(id)
        answer = answer or Answer(None, DROPPED, event.sent_ms)
        request = served or Served(old.row, answer, answer.claims)
        self._records.served[id] = self.reopened[id] = request
        self._records.learned[id] = self.written[id] = new

    def _forget(self, id: str, event: Event, old: Learned | None, served: Served | None) -> Learned:
        if not old and not served and id not in self._records.versions:
            raise self._unknown(id)
        if old and old.label is None and not served:
            self.stats["duplicate"] += 1
            return old
        self.stats["forgotten"] += 1
        self._erase(id)
        return Learned(forgotten_ms=max(event.sent_ms, old.forgotten_ms + 1 if old else 1))

    def _erase(self, id: str) -> None:
        """Take out all that was learned under the id, and drop its versions."""
        old, versions = self._records.learned.get(id), self._records.versions.get(id, [])
        earlier = [versions[at] for at in history.ends_of_rows(versions)[:-1]]
        rows = [Learned(self._layout.rules.counted(v.label), v.row, v.sequence) for v in earlier]
        for record in (*rows, old):
            if record and record.label:
                self._removed.append(record)
                self._sequences[record.sequence] = None
        if self._spec.history:
            self._versions[id] = self._records.versions[id] = []

    def _label(self, id: str, event: Event, old: Learned, served: Served | None) -> Learned:
        if self._by_default and old.label is not None:  # only the history still knew of its label
            return old
        label, row = event.label or "", self._row(id, event, old, served)
        self._admit(label)
        first = served if served and served.answer.status != DROPPED else None
        if first and not old.answer:
            old = old._replace(answer=self._score(id, first, label, event.sent_ms))
        row_ms = event.sent_ms if event.has_features else old.row_ms
        new = old._replace(label=label, row=row, row_ms=row_ms)
        if not old.label:
            if self._window:
                answer = served.answer if served else None
                self._window.labels[len(self._new)] = self._judge(id, label, answer)
            new = self._learn(new, served.scores if served else b"")
        elif self._spec.fold(label) == self._spec.fold(old.label) and self._pool.same(row, old.row):
            self.stats["duplicate"] += 1
            return old
        else:
            self.stats["corrected"] += 1
            if self._window and self._spec.fold(label) != self._spec.fold(old.label):
                self._window.corrections[len(self._new)].append(self._judge(id, label, old.answer))
            self._sequences[old.sequence] = len(self._corrected)
            self._removed.append(old)
            self._corrected.append(new)
        if self._spec.history:
            self._add_version(id, old, new)
        return new

    def _row(self, id: str, event: Event, old: Learned, served: Served | None) -> Row:
        """The row that the label is for: the event's, else the request's, else the learned one."""
        if event.has_features:
            return event.row
        if not served and old.label is None:
            raise self._unknown(id)
        row = served.row if served else old.row
        if not self._pool.has_features(row):
            raise InputError("the request with this id had none of the spec's features")
        extra = {name: v for name, v in (event.row.others or {}).items() if v is not None}
        return self._pool.completed(row, extra)

    def _learn(self, record: Learned, scores: bytes = b"") -> Learned:
        self._new.append(record._replace(sequence=self._first_sequence + len(self._new)))
        self._scores.append(scores)
        return self._new[-1]

    def _add_version(self, id: str, old: Learned, new: Learned) -> None:
        versions, corrects = self._records.versions.get(id, []), old.label is not None
        if corrects and not versions:  # so that an undo can bring it back
            versions = [Version(old.label or "", old.row, old.sequence, time_us=0)]
        versions = [*versions, Version(new.label or "", new.row, new.sequence, None, corrects)]
        self._versions[id] = self._records.versions[id] = versions

    def _score(self, id: str, served: Served, label: str, sent_ms: int) -> Answer:
        answer = served.answer._replace(claims=served.scores if self._spec.multilabel else b"")
        right = self._spec.fold(label) == self._spec.fold(answer.label or "")
        answer = answer._replace(
            right=right, delay_ms=max(sent_ms - (answer.sent_ms or sent_ms), 0)
        )
        self._scored[id] = label, answer
        self.stats.update(self._totals(answer))
        return answer

    def _unscore(self, id: str, answer: Answer) -> None:
        """What is subtracted is also summed apart, since a metric's counter must never fall."""
        if not self._scored.pop(id, None):
            self.unscored.append(_outcome_key(id).tobytes())
        self.stats.subtract(totals := self._totals(answer))
        self.stats.update({f"withdrawn_{name}": n for name, n in totals.items()})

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

    def _teach(self) -> None:
        batch_of = self._pool.batch_of
        self.update = self._classifier.test_then_tally(
            batch_of(self._new), served_scores=self._scores, window=self._window
        )
        if self._removed:
            old, new = batch_of(self._removed), batch_of(self._corrected)
            self._classifier.revise(self.update, Revisions(old, new, self._sequences))

    def _stored_rows(self) -> list[Row]:
        records = self._records
        earlier = (
            versions[at]
            for versions in records.versions.values()
            for at in history.ends_of_rows(versions)[:-1]
        )
        stored: Iterable[Learned | Served | Version]
        stored = chain(records.learned.values(), records.served.values(), earlier)
        return [record.row for record in stored]

    def _unknown(self, id: str) -> InputError:
        return InputError(
            f"{self._spec.id_field}: the id {quote(id)} is unknown; "
            "it was never sent, or it has expired or been forgotten",
            "unknown_id",
        )


class _Pool:
    """A batch's rows and the stored ones, which are parsed together if any of them is needed."""

    def __init__(self, layout: Layout, batch: Batch, rows: list[Row], stored: list[Row]) -> None:
        self._layout, self._batch, self._stored = layout, batch, stored
        # A row may hold an array, and then has no hash. The list keeps each `id` in use.
        self._rows = [*rows, *stored]
        self._places = dict(zip(map(id, self._rows), count()))

    def has_features(self, row: Row) -> bool:
        place = self._places[id(row)]
        return place < len(self._batch) or self._has_features[place]

    def same(self, one: Row, other: Row) -> bool:
        """Whether they count alike, however they were written."""
        # To Python, True is 1; to a model they differ.
        if one.values == other.values != () and [*map(type, one.values)] == [
            *map(type, other.values)
        ]:
            return True
        pairs = zip(*(self._clean[self._places[id(row)]] for row in (one, other)), strict=True)
        return all(
            a == b or _as_counted(column, a) == _as_counted(column, b)
            for column, (a, b) in zip(self._all.features.values(), pairs, strict=True)
        )

    def completed(self, row: Row, others: dict[str, Any]) -> Row:
        """With the fields that its label brought, and with vectors if a rebuild dropped them."""
        place, new = self._places[id(row)], row
        if others:
            new = new._replace(others=(row.others or {}) | others)
        if self._layout.lacks_vectors(row):
            (new,) = self._layout.with_vectors([new], self._all.take(np.array([place])))
        self._rows.append(new)
        self._places[id(new)] = place
        return new

    def batch_of(self, records: Sequence[Learned]) -> Batch:
        places = np.array([self._places[id(record.row)] for record in records], np.intp)
        source = self._batch if places.max(initial=-1) < len(self._batch) else self._all
        labels: DictionaryColumn[str] = DictionaryColumn.of([record.label for record in records])
        return replace(source.take(places), labels=labels)

    @cached_property
    def _all(self) -> Batch:
        stored = self._layout.parse(self._stored).batch
        return Batch.concat([self._layout.widen(self._batch), stored])

    @cached_property
    def _has_features(self) -> list[bool]:
        found: list[bool] = self._all.has_features.tolist()
        return found

    @cached_property
    def _clean(self) -> list[tuple[Any, ...]]:
        return list(zip(*(column.to_list() for column in self._all.features.values()), strict=True))


def _outcome_key(id: str) -> np.float64:
    """A served outcome has no loss. This stands there, so that a withdrawal can find it."""
    return np.float64(int.from_bytes(hashlib.blake2b(id.encode(), digest_size=6).digest()))


def _as_counted(column: Column, value: Any) -> Any:
    """A text counts as its tokens, which is also how formats 1 and 2 kept it."""
    if value is None or not isinstance(column, Texts):
        return value
    text, vector = value if isinstance(column, Embeddings) else (value, b"")
    return sorted(column.tokenizer.tokens(text)), vector


# Deferred events: those with no row, such as a label, that wait in Redis for their request.
#
# Later events with the same id wait behind them. docs/ids.md has the rules.
#


class DeferredEvent(NamedTuple):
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


class Queue:
    """An event waits for its request, and for any earlier event on its id that waits.

    `is_unanswered` says whether a request with an id, sent no later than a time, may be waiting.
    """

    def __init__(
        self, spec: Spec, ids: set[str], is_unanswered: Callable[[str, int], bool], now_ms: float
    ) -> None:
        self._spec, self._ids, self._is_unanswered = spec, ids, is_unanswered
        self._expired_ms = now_ms - 1000 * seconds(spec.remember)

    def must_wait(self, event: Event) -> bool:
        id = event.id or ""
        if id in self._ids:
            return True
        if (event.has_features and not event.op) or not self._is_unanswered(id, event.sent_ms):
            return False
        if event.sent_ms < self._expired_ms:
            raise InputError(
                f"{self._spec.id_field}: no predictor took the request with the id {quote(id)} "
                f"within {self._spec.remember} (remember)",
                "unknown_id",
            )
        self._ids.add(id)
        return True
