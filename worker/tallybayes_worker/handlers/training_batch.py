"""From some events to the commit that stores them. It reads from Redis, and writes nothing."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import DictionaryColumn, Floats, Ints, Numbers
from tallybayes.data.schema import RawColumn, RawColumns, Schema
from tallybayes.errors import InputError
from tallybayes.learning.classifier import Admission
from tallybayes.rows import history
from tallybayes.rows.ids import DeferredEvent, Ledger, Records
from tallybayes.spec import Spec
from tallybayes.store.commit import CELL_BYTES, DEAD_LETTERS, RECORD_CELLS, Commit, Slice
from tallybayes.store.database import Store
from tallybayes.store.rows import read_records
from tallybayes.store.streams import Backlog, bounded_read
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import DeadLetter, TracedRejection, pack_row
from tallybayes.wire.entries import Decoder, Entry, Message, position, raw_columns, sent_ms
from tallybayes_worker.runtime.handler import Handler

# What a row is taken to cost before it is parsed, in cells.
_VALUE_CELLS = 0.2
_TEXT_CELLS = 0.5  # for each character
_VECTOR_CELLS = 0.1  # for each byte
_EMBEDDING_CELLS = 500
_STORED_CELLS = 0.25  # for each byte of an id's records, which may have to be parsed
_SLACK = 1.5  # a batch is worked out again only if it is this far over its size

_REQUESTS_PAGE = 2000
_MOST_IDS = 200_000  # of waiting requests; past this, every later id is taken to be waiting


class TooHeavy(Exception):
    """The batch must be cut to that many rows."""

    def __init__(self, rows: float) -> None:
        self.rows = max(int(rows), 1)


class Due(NamedTuple):
    """Why some messages are events, though they are not the stream's next entries."""

    retried: Sequence[DeferredEvent] = ()  # one for each message
    by_default: bool = False


@dataclass
class TrainingBatch:
    """Some events, read against one state of the model.

    It raises `TooHeavy` as soon as it is clear that they come to far more than `cells`.
    """

    model: Handler
    messages: list[Message]
    cells: int
    requests: "WaitingRequests"
    due: Due | None

    def __post_init__(self) -> None:
        model, spec, first = self.model, self.model.schema.spec, self.messages[0]
        self.commit = change = Commit()
        self._sizes = [len(message.rows) for message in self.messages]
        self._starts = [0, *accumulate(self._sizes)]
        self._raw = raw_columns(self.messages, model.schema)
        self._weights = np.concatenate([_weigh(part, spec) for part in self._raw])
        self._check_weights()

        parsed, admission = model.schema.clean(self._raw), Admission(model.classifier)
        if spec.id_field:  # whether a row may add a class is known only once its id is
            ops = np.repeat([message.op for message in self.messages], self._sizes)
            usable = admission.complete(parsed, exempt=ops != "")
        else:
            usable = admission.screen(parsed)
        self.rows, self._rejected = parsed.batch.where(usable), parsed.rejected
        self._positions = np.flatnonzero(usable)  # of those rows among all
        if spec.id_field:
            self._learn_with_ids(ops[usable].tolist())
        else:
            self._learn()
        self._conclude()

        if not self.due:
            change.entries = [message.id for message in self.messages]
            change.unknown_fields = parsed.batch.unknown_counts()  # a deferred event comes twice
            if first.first_row or first.has_more:
                stop = first.first_row + len(first.rows) if first.has_more else None
                change.slice = Slice(first.first_row, stop, model.consumer.name)

    def __len__(self) -> int:
        return len(self._weights)

    def _learn(self) -> None:
        classifier, layout = self.model.classifier, self.model.layout
        self.commit.update = classifier.test_then_tally(self.rows)
        if layout.spec.history:
            self.commit.history = history.pack_raw_blocks(
                layout, self._raw, self._positions, self.rows.labels, classifier.next_sequence
            )

    def _learn_with_ids(self, ops: list[str]) -> None:
        model, change, (retried, by_default) = self.model, self.commit, self.due or Due()
        if not self.due and (any(ops) or not self.rows.has_features.all()):
            self.requests.refresh(model.schema.spec)  # some event depends on an earlier request
        now_ms, retried = model.now_ms, retried[: len(self.messages)]
        records = self._read_records(now_ms)
        if self.due:  # deferred events are retried from the oldest on, so none stands before them
            records.deferred.clear()
        times = [event.sent_ms for event in retried] or [
            sent_ms(message.id, now_ms) or int(now_ms) for message in self.messages
        ]
        sent = np.repeat(np.array(times, np.int64), self._sizes).take(self._positions).tolist()
        layout, is_waiting = model.layout, self.requests.includes
        ledger = Ledger(model.classifier, layout, records, change, now_ms, is_waiting, by_default)
        rows = layout.rows(self._raw, self.rows, self._positions)
        rejected = ledger.apply(self.rows, rows, ops, sent)
        self._rejected.update({int(self._positions[at]): error for at, error in rejected.items()})
        if retried:
            waiting = (self._locate(row) for row in self._positions[ledger.deferred])
            staying = {(message.id, message.first_row) for message, _ in waiting}
            change.released = [e for e in retried if (e.entry, e.row) not in staying]
            return
        room = _SLACK * self.cells * CELL_BYTES
        for row in ledger.deferred:
            (message, offset), id = self._locate(self._positions[row]), self.rows.ids[row] or ""
            place, payload = message.first_row + offset, pack_row(message, offset)
            if (room := room - len(payload)) < 0 and change.deferred:
                raise TooHeavy(self._positions[row])
            event = DeferredEvent(message.id, place, id, sent[row], message.op, payload)
            change.deferred.append(event)

    def _read_records(self, now_ms: float) -> Records:
        """Any event with an id may count its heaviest row again, stored or in this batch."""
        ids: DictionaryColumn[str] = DictionaryColumn.of(self.rows.ids.to_list())  # in row order
        model, most_bytes = self.model, int(_SLACK * self.cells / _STORED_CELLS)
        records, count = read_records(model.store, model.layout, ids.values, now_ms, most_bytes)
        if records.sizes or len(ids.values) < len(ids):
            by_id = np.full(len(ids.values), np.inf)
            by_id[:count] = [_STORED_CELLS * records.sizes.get(id, 0) for id in ids.values[:count]]
            rows, codes = self._positions[ids.present], ids.codes[ids.present]
            np.maximum.at(by_id, codes, self._weights[rows])
            self._weights[rows] = by_id[codes]
            self._check_weights()
        return records

    def _check_weights(self) -> None:
        if len(self) > 1 and self._weights.sum() > _SLACK * self.cells:
            raise TooHeavy(int(np.searchsorted(self._weights.cumsum(), self.cells)))

    def _conclude(self) -> None:
        change, outcomes = self.commit, self.commit.update.outcomes
        faults: list[tuple[Message, InputError, int | None]]
        faults = [(message, message.error, None) for message in self.messages if message.error]
        for row, error in sorted(self._rejected.items()):
            message, offset = self._locate(row)
            faults.append((message, error, offset))
        faults.sort(key=lambda fault: position(fault[0].id))
        kept = faults[-DEAD_LETTERS:]
        room = 2 * limits.ENTRY_BYTES // max(len(kept), 1)  # a packed column can repeat a value
        change.letters = [DeadLetter.of(*fault, room) for fault in kept]
        change.rejections = [TracedRejection.of(*fault) for fault in faults]
        correct = int(outcomes["correct"].sum())
        change.stats.update(scored=len(outcomes), correct=correct, rejected=len(faults))
        if not self.model.schema.spec.audit:
            change.stats["recent_audits_returned"] += change.update.accepted_rows
        self.load = max(change.cells, float(self._weights.sum()), 1) / self.cells
        if self.load > _SLACK and len(self) > 1:
            raise TooHeavy(len(self) / self.load)

    def _locate(self, row: int) -> tuple[Message, int]:
        """Its message, and its position there."""
        at = bisect_right(self._starts, row) - 1
        return self.messages[at], int(row) - self._starts[at]


def _weigh(part: RawColumns, spec: Spec) -> Floats:
    """Roughly the cells of each row, from its raw values."""
    is_kept = bool(spec.id_field or spec.history)
    weights = np.full(
        part.rows, _VALUE_CELLS * len(spec.features) + RECORD_CELLS * bool(spec.id_field)
    )
    for name, column in part.columns.items():
        feature = spec.features.get(name)
        if feature and feature.enabled and feature.takes_arrays:
            sizes, is_text = _sizes(column), feature.kind == "text"
            weights += sizes * (_TEXT_CELLS if is_text else _VECTOR_CELLS)
            weights += (sizes > 0) * (_EMBEDDING_CELLS if is_text and feature.has_vector else 0)
        elif is_kept and isinstance(column, DictionaryColumn):  # it may repeat one long value
            weights += _sizes(column) / CELL_BYTES
    return weights


def _sizes(column: RawColumn) -> Ints:
    """In characters or bytes."""
    if isinstance(column, Numbers):
        return np.zeros(len(column), np.intp)
    if isinstance(column, DictionaryColumn):
        return column.spread(_sizes(column.values), 0)
    return np.array([len(v) if isinstance(v, str | bytes) else _size(v) for v in column], np.intp)


def _size(value: object) -> int:
    try:
        return 0 if value is None else len(codec.pack(value))
    except InputError:  # it is nested too deeply, which its parser will say
        return 0


class WaitingRequests:
    """The ids of the requests that no predictor has dealt with, read a page at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_order: deque[tuple[bytes, str]] = deque()  # each with its entry
        self._sent_ms: dict[str, deque[int]] = {}  # by id, oldest first
        self._unread_from_ms = math.inf  # where the index stops short of the stream's end
        self.progress = b"", b""  # the oldest and the last read, on which `includes` depends

    def refresh(self, spec: Spec) -> None:
        """Call it before the ids' records are read, or a request could slip between the two."""
        backlog, (was_oldest, last) = Backlog.read(self._store, "requests"), self.progress
        oldest = backlog.oldest
        if not (oldest and last and position(was_oldest) <= position(oldest) <= position(last)):
            self._in_order, self._sent_ms, last = deque(), {}, b""
        while self._in_order and position(self._in_order[0][0]) < position(oldest):
            _, id = self._in_order.popleft()
            self._sent_ms[id].popleft()
            if not self._sent_ms[id]:
                del self._sent_ms[id]
        self.progress, more = (oldest, last), bool(oldest)
        if more and len(self._in_order) < _MOST_IDS:
            start = b"(" + last if last else oldest
            read = bounded_read(self._store, "requests", _REQUESTS_PAGE, start.decode())
            entries, more = self._store.link.run(read)
            for entry, id in _ids_in(entries, spec):
                self._in_order.append((entry, id))
                self._sent_ms.setdefault(id, deque()).append(sent_ms(entry, backlog.now_ms) or 0)
            self.progress = oldest, (last := entries[-1][0] if entries else last)
        self._unread_from_ms = (sent_ms(last, backlog.now_ms) or 0) if more else math.inf

    def includes(self, id: str, until_ms: int) -> bool:
        """Whether a request with that id, sent no later than then, may be waiting."""
        is_listed = id in self._sent_ms and self._sent_ms[id][0] <= until_ms
        return is_listed or self._unread_from_ms <= until_ms


def _ids_in(entries: list[Entry], spec: Spec) -> list[tuple[bytes, str]]:
    """Each row's entry and id. A spec without the features spares cleaning their values."""
    names = {"label": spec.label, "id_field": spec.id_field, "case_sensitive": spec.case_sensitive}
    ids_only = Spec.of({**names, "features": {next(iter(spec.features)): "categorical"}})
    messages = [m for m in map(Decoder(spec, requests=True).decode, entries) if m.keep]
    schema = Schema(ids_only, labelled=False)
    ids = schema.clean(raw_columns(messages, schema)).batch.ids.to_list()
    owners = (message.id for message in messages for _ in range(len(message.rows)))
    return [(entry, id) for entry, id in zip(owners, ids, strict=True) if id]
