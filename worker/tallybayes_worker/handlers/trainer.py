"""The trainer: score and sum events, and commit. `store/commit.py` says why that is safe."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import Batch, DictionaryColumn, Floats, Ints, Numbers
from tallybayes.data.schema import NO_LIMITS, InvalidRow, RawColumn, RawColumns, Schema
from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.learning.classifier import Admission, ModelUpdate, OnlineClassifier
from tallybayes.learning.parent import ChildSchema, Parent
from tallybayes.rows import history
from tallybayes.rows.ids import DeferredEvent, Ledger, Records
from tallybayes.rows.records import Layout
from tallybayes.spec import Spec
from tallybayes.store.commit import (
    CELL_BYTES,
    DEAD_LETTERS,
    RECORD_CELLS,
    Commit,
    Pending,
    Slice,
    in_stream_order,
    read_slices,
)
from tallybayes.store.database import Store
from tallybayes.store.rows import read_records
from tallybayes.store.streams import Backlog, MaintenanceReport
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import DeadLetter, TracedRejection, pack_row
from tallybayes.wire.entries import Entry, Message, position, raw_columns, sent_ms
from tallybayes_worker.handlers.due import Due, DueEvents, WaitingRequests
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.handle import CURRENT, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.reader import reading_ahead

# What a row is taken to cost before it is parsed, in cells.
_VALUE_CELLS = 0.2
_TEXT_CELLS = 0.5  # for each character
_VECTOR_CELLS = 0.1  # for each byte
_EMBEDDING_CELLS = 500
_STORED_CELLS = 0.25  # for each byte of an id's records, which may have to be parsed
_SLACK = 1.5  # a batch is worked out again only if it is this far over its size
_LONGEST_BATCH_S = 1.0
_SHARED_BATCH_S = 0.1  # the same in a worker of several models
_FEWEST_ROWS = 100  # when it is the clock that cuts, since some of a batch's time is fixed
_REQUESTS_ARE_RECENT_MS = 10_000
_LOOK_AT_REQUESTS_S = 0.1
_REPORT_EVERY_S = 10.0


class TooHeavy(Exception):
    """The batch must be cut to that many rows."""

    def __init__(self, rows: float) -> None:
        self.rows = max(int(rows), 1)


class TrainingBatch:
    """Some events, read against one state of the model, and the commit that stores them.

    It raises `TooHeavy` as soon as it is clear that they come to far more than `cells`.
    """

    def __init__(
        self, messages: list[Message], schema: Schema, classifier: OnlineClassifier, cells: int
    ) -> None:
        self.messages = messages
        self.commit = Commit([message.id for message in messages])
        self.load = 0.0  # its size, over `cells`
        self.kinds = Counter[str]()  # of the reasons for rejecting
        self._classifier, self._cells = classifier, cells
        self._sizes = [len(message.rows) for message in messages]
        self._raw = raw_columns(messages, schema)
        self._weights = np.concatenate([_weigh(part, schema.spec) for part in self._raw])
        self._check(self._weights)

        parsed, admission = schema.clean(self._raw), Admission(classifier)
        if schema.spec.id_field:  # whether a row may add a class is known only once its id is
            ops = np.repeat([m.op for m in messages], self._sizes)
            usable = admission.complete(parsed, exempt=ops != "")
            self._ops: list[str] = ops[usable].tolist()
        else:
            usable = admission.screen(parsed)
        self.rows: Batch = parsed.batch.where(usable)
        self._positions = np.flatnonzero(usable)  # of those rows among all
        self._rejected = parsed.rejected
        self.unknown_fields = parsed.batch.unknown_counts()

    def __len__(self) -> int:
        return len(self._weights)

    @property
    def needs_requests(self) -> bool:
        """Whether an event's effect depends on what an earlier request stored."""
        return any(self._ops) or not self.rows.has_features.all()

    def learn(self, layout: Layout) -> None:
        """Fill in the commit, for a model without ids."""
        self.commit.update = self._classifier.test_then_tally(self.rows)
        if layout.spec.history:
            first = self._classifier.next_sequence
            self.commit.history = history.pack_raw_blocks(
                layout, self._raw, self._positions, self.rows.labels, first
            )
        self._conclude()

    def settle(
        self,
        layout: Layout,
        store: Store,
        requests: WaitingRequests,
        now_ms: float,
        due: Due | None,
    ) -> None:
        """Fill in the commit, for a model with ids."""
        change, by_default = self.commit, bool(due and due.by_default)
        records = self._read_records(store, layout, now_ms)
        retried = due.retried[: len(self.messages)] if due else ()
        times = [event.sent_ms for event in retried] or [
            sent_ms(message.id, now_ms) or int(now_ms) for message in self.messages
        ]
        sent = np.repeat(np.array(times, np.int64), self._sizes).take(self._positions).tolist()
        if due:  # deferred events are retried from the oldest on, so none stands before them
            records.deferred.clear()
        ledger = Ledger(
            self._classifier, layout, records, change, now_ms, requests.includes, by_default
        )
        rows = layout.rows(self._raw, self.rows, self._positions)
        rejected = ledger.apply(self.rows, rows, self._ops, sent)
        self._rejected.update({int(self._positions[at]): error for at, error in rejected.items()})

        waiting = self._locate(self._positions[ledger.deferred].tolist())
        staying = {at for at, _ in waiting}
        change.released = [event for at, event in enumerate(retried) if at not in staying]
        room = _SLACK * self._cells * CELL_BYTES
        for row, (at, offset) in zip([] if retried else ledger.deferred, waiting, strict=False):
            message, id = self.messages[at], self.rows.ids[row] or ""
            place, payload = message.first_row + offset, pack_row(message, offset)
            if (room := room - len(payload)) < 0 and change.deferred:
                raise TooHeavy(self._positions[row])
            change.deferred.append(
                DeferredEvent(message.id, place, id, sent[row], message.op, payload)
            )
        self._conclude()

    def _read_records(self, store: Store, layout: Layout, now_ms: float) -> Records:
        """Any event with an id may count its heaviest row again, stored or in this batch."""
        ids: DictionaryColumn[str] = DictionaryColumn.of(self.rows.ids.to_list())  # in row order
        most_bytes = int(_SLACK * self._cells / _STORED_CELLS)
        records, count = read_records(store, layout, ids.values, now_ms, most_bytes)
        if records.sizes or len(ids.values) < len(ids):
            by_id = np.full(len(ids.values), np.inf)
            by_id[:count] = [_STORED_CELLS * records.sizes.get(id, 0) for id in ids.values[:count]]
            rows, codes = self._positions[ids.present], ids.codes[ids.present]
            np.maximum.at(by_id, codes, self._weights[rows])
            self._weights[rows] = by_id[codes]
            self._check(self._weights)
        return records

    def _check(self, weights: Floats) -> None:
        if len(weights) > 1 and weights.sum() > _SLACK * self._cells:
            raise TooHeavy(int(np.searchsorted(weights.cumsum(), self._cells)))

    def _conclude(self) -> None:
        self._write_letters()
        outcomes = self.commit.update.outcomes
        self.commit.stats.update(scored=len(outcomes), correct=int(outcomes["correct"].sum()))
        if (sure := self.commit.update.accepted_rows) and not self._classifier.spec.audit:
            self.commit.stats["recent_audits_returned"] += sure
        self.load = max(self.commit.cells, float(self._weights.sum()), 1) / self._cells
        if self.load > _SLACK and len(self) > 1:
            raise TooHeavy(len(self) / self.load)

    def _write_letters(self) -> None:
        rows = sorted(self._rejected)
        faults = [(at, -1, m.error) for at, m in enumerate(self.messages) if m.error]
        faults += [
            (*owner, self._rejected[row])
            for owner, row in zip(self._locate(rows), rows, strict=True)
        ]
        self.kinds.update(error.kind for _, _, error in faults)
        self.commit.stats["rejected"] = len(faults)
        self.commit.rejections = [
            TracedRejection.of(self.messages[at], error, None if row < 0 else row)
            for at, row, error in faults
        ]
        kept = sorted(faults, key=lambda fault: fault[:2])[-DEAD_LETTERS:]
        # A packed column can repeat one long value in every row.
        room = 2 * limits.ENTRY_BYTES // max(len(kept), 1)
        self.commit.letters = [
            DeadLetter.of(self.messages[at], error, None if row < 0 else row, room)
            for at, row, error in kept
        ]

    def _locate(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        """For each of those rows, its message and its position there."""
        if not rows:
            return []
        starts = [0, *accumulate(self._sizes)]
        owners = (np.searchsorted(starts, rows, side="right") - 1).tolist()
        return [(at, row - starts[at]) for at, row in zip(owners, rows, strict=True)]


class Trainer(Handler):
    role = "trainer"
    stream = "events"
    most_rows: int = limits.ENTRY_ROWS  # going by the last batches

    def __post_init__(self) -> None:
        super().__post_init__()
        self._target_cells = self.tuning.commit_cells
        self._target_at = self._report_at = 0.0
        self._slices: dict[bytes, int] = {}  # as `read_slices` gives them, as far as is known
        self._blocker = b"", "", 0.0  # another trainer's entry that must go first, and since when
        self._fold_until = 0  # the log's position
        self._is_held = False
        self._due = DueEvents(self, self._learn_due, self._commit)

    def new_schema(self, spec: Spec, parent: Parent | None) -> ChildSchema:
        embed = ENCODERS.embed_if_loaded
        return ChildSchema(spec, parent, labelled=True, limits=NO_LIMITS, embed=embed)

    def handle(self) -> int:
        """Do what is due, then a batch. While a repair holds the model, neither could be stored."""
        if self._is_held and self.store.link.call("EXISTS", self.store.key("hold")):
            self.rest(self.tuning.held_poll_s)
            return 0
        self._is_held, buffer = False, self.buffer
        done = self._run_due()
        if not buffer.entries or self.state not in CURRENT:
            return done
        self._choose_commit_size()
        entries = buffer.entries[: buffer.batch_size]
        if in_stream_order(self.classifier.spec):
            if not (entries := self._next_in_order(entries)):
                self.rest(self.tuning.poll_s)
                return done
            self.adopt_spec()
        return self.next_batch(len(entries))

    # A batch.

    def carry_out(self, messages: list[Message]) -> int:
        started, messages = self.now(), self._cut(messages)
        with reading_ahead(self, len(messages)):
            batch = self.isolate(self.prepare, messages)
        done = self.finish(batch)
        self._choose_rows(batch, self.now() - started)
        return done

    def prepare(self, messages: list[Message]) -> TrainingBatch:
        if messages[0].error and (messages[0].first_row or messages[0].has_more):
            messages = [self._fail_rows(messages[0])]
        batch = self._fit(messages)
        batch.commit.unknown_fields = batch.unknown_fields  # here, as a deferred event comes twice
        first = batch.messages[0]
        if first.first_row or first.has_more:
            stop = first.first_row + len(first.rows) if first.has_more else None
            batch.commit.slice = Slice(first.first_row, stop, self.consumer.name)
        return batch

    def finish(self, batch: TrainingBatch) -> int:
        change, entries = batch.commit, self.buffer.entries
        if self.buffer.state is not ReadState.RECOVERING:
            change.pending = Pending(self.consumer.name, len(entries), entries[-1][0].decode())
        match self._commit(change):
            case "ok" if change.slice and change.slice.stop:
                self._measure(batch)
                self._slices[change.entries[0]] = change.slice.stop
            case "ok":
                self._measure(batch)
                self._slices.pop(change.entries[0], None)
                self.buffer.drop(len(change.entries))
                return len(change.entries)
            case "slice":
                self._slices = read_slices(self.store)
            case "pending":
                self.recover()
            case "order":
                self._claim_oldest()
        return 0

    def _cut(self, messages: list[Message]) -> list[Message]:
        """An entry that is committed in part goes alone, from where it was left."""
        first = messages[0]
        if first.id in self.buffer.suspects:  # its tries must be of the right slice
            self._slices = read_slices(self.store)
        if start := self._slices.get(first.id):
            return [first.between(start, start + self.most_rows)]
        if self._slices:
            messages = list(takewhile(lambda message: message.id not in self._slices, messages))
        return _first_rows(messages, self.most_rows)

    def _fit(self, messages: list[Message], due: Due | None = None) -> TrainingBatch:
        """The batch of as many of the first rows as make one commit."""
        layout, requests = self.layout, self._due.requests
        while True:
            try:
                batch = TrainingBatch(messages, self.schema, self.classifier, self._target_cells)
                if not layout.spec.id_field:
                    batch.learn(layout)
                    return batch
                if not due and batch.needs_requests:
                    requests.refresh(layout.spec)
                batch.settle(layout, self.store, requests, self.now_ms, due)
                return batch
            except TooHeavy as heavy:
                self.most_rows, messages = heavy.rows, _first_rows(messages, heavy.rows)

    def _fail_rows(self, failed: Message) -> Message:
        """A slice fails row by row: a dead letter of its whole entry would replay the others."""
        entry = self.buffer.decoder.decode((failed.id, failed.fields))
        if entry.error or not failed.error:  # since its first slice, the spec has changed
            reason = f"{failed.error}; its first {failed.first_row:,} rows had taken effect"
            return replace(failed, error=InputError(reason, "malformed"), has_more=False)
        part = entry.between(failed.first_row, failed.first_row + self.most_rows)
        rows = [InvalidRow(part.rows[at], failed.error) for at in range(len(part.rows))]
        return replace(part, rows=rows)

    def _commit(self, change: Commit) -> str:
        assert self.replica
        started = self.now()
        verdict: str = self.store.link.run(change.command(self.store, self.replica)).decode()
        self.changed_at, self._is_held = self.now(), verdict == "held"
        self.fall_behind()
        self.meters.seconds.observe(self.changed_at - started)
        if verdict == "ok":
            self._due.deferred += len(change.deferred) - len(change.released)
        else:
            self.meters.refusals[verdict] += 1
        return verdict

    def _measure(self, batch: TrainingBatch) -> None:
        meters, stats = self.meters, batch.commit.stats
        meters.correct += stats["correct"]
        meters.outcomes["learned"] += stats["scored"]
        for outcome in ("duplicate", "corrected", "withdrawn", "forgotten", "rejected"):
            meters.outcomes[outcome] += stats[outcome]
        meters.letters.update(batch.kinds)
        meters.count_rows(batch.rows.where(batch.rows.has_features))
        meters.unseen.update(batch.commit.update.unseen)
        ignored = [m.ignored_fields for m in batch.messages if m.ignored_fields and not m.first_row]
        meters.ignored += sum(map(len, ignored))
        if batch.kinds and self.now() > self._report_at:
            self._report_at = self.now() + _REPORT_EVERY_S
            advice = f"`tallybayes dead {self.name}` gives the reasons"
            log.warning("rejected so far: %d; %s", meters.outcomes["rejected"], advice)

    # The size of a batch.

    def _choose_commit_size(self) -> None:
        """Small commits while requests are coming, so that no answer waits long for one."""
        if self.now() < self._target_at:
            return
        self._target_at, tuning = self.now() + _LOOK_AT_REQUESTS_S, self.tuning
        requests = Backlog.read(self.store, "requests")
        last_ms = sent_ms(requests.last_read, requests.now_ms) or 0
        quiet = requests.now_ms - last_ms > _REQUESTS_ARE_RECENT_MS
        self._target_cells = tuning.commit_cells if quiet else tuning.commit_cells_beside_requests

    def _choose_rows(self, last: TrainingBatch, taken_s: float) -> None:
        """A batch that was not full is no reason to take fewer."""
        most_s = _SHARED_BATCH_S if self.shares_worker else _LONGEST_BATCH_S
        in_time = len(last) * most_s / max(taken_s, 1e-6)
        fewest = len(last) / len(last.messages) if self.others_wait else _FEWEST_ROWS
        rows = min(len(last) / last.load, max(in_time, min(fewest, _FEWEST_ROWS)))
        self.most_rows = max(int(rows), 1 if rows < len(last) else self.most_rows)

    # Where order matters.

    def _next_in_order(self, entries: list[Entry]) -> list[Entry]:
        """Those that may be committed now: none until every earlier entry is, or is claimed."""
        assert self.replica
        first, reads = entries[0][0], [self.consumer.pending(), *self.replica.poll()]
        (_, oldest, _, holders), *changes = self.store.link.pipeline(reads)
        self.follow(*changes)
        if oldest == first and self.state in CURRENT:
            if len(holders) == 1:
                return entries
            pairs = zip(entries, self.consumer.oldest_pending(len(entries)), strict=False)
            return [entry for entry, _ in takewhile(lambda pair: pair[0][0] == pair[1], pairs)]
        if not oldest or position(oldest) > position(first):
            self.recover()
        elif oldest != first and self._has_stalled(oldest):
            self._claim_oldest()
        return []

    def _has_stalled(self, oldest: bytes) -> bool:
        head, now = self.replica.head if self.replica else "", self.now()
        if (oldest, head) != self._blocker[:2]:  # a slice moves only the head
            self._blocker = oldest, head, now
        patience_s = min(self.tuning.turn_patience_s, self.settings.reclaim_after)
        return now - self._blocker[2] >= patience_s

    def _claim_oldest(self) -> None:
        """Take the oldest pending entries, whoever has them. The commit makes that safe."""
        self.store.link.run(self.visit(reclaim_ms=0, claim=self.settings.batch))
        self.recover()

    # Work that no entry asks for.

    def visited(self, reply: Any, next_in_s: float) -> MaintenanceReport:
        report = super().visited(reply, next_in_s)
        self._due.deferred = report.deferred
        self._due.defaults_due = bool(report.defaults_due) or self._due.checks_are_due()
        self._fold_until = self._fold_until or report.fold_until
        return report

    def due_at(self) -> float:
        return 0.0 if self._fold_until else self._due.due_at()

    def _run_due(self) -> int:
        if surplus := self.classifier.overflow():
            stats = Counter(pruned=len(surplus))
            self._commit(Commit(update=ModelUpdate(removed=surplus), stats=stats, prunes=True))
            return 1
        self._fold()
        return self._due.run(self.schema.spec)

    def _fold(self) -> None:
        """Bring a few segments of the checkpoint up to date, if that is due."""
        replica, tuning = self.replica, self.tuning
        for _ in range(tuning.segments_per_turn if self._fold_until else 0):
            if not (replica and replica.fold(self._fold_until, tuning.segment_bytes)):
                self._fold_until = 0
                return

    def _learn_due(self, messages: list[Message], due: Due) -> int:
        batch = self.isolate(partial(self._fit, due=due), messages)
        batch.commit.entries = []
        done = len(batch.commit.released or batch.commit.consumed)
        if not done or self._commit(batch.commit) != "ok":
            return 0
        self._measure(batch)
        return done


def _first_rows(messages: list[Message], rows: int) -> list[Message]:
    """The first messages that have at most so many rows; or else a slice of the very first."""
    whole = bisect_right(list(accumulate([len(message.rows) for message in messages])), rows)
    return messages[:whole] or [messages[0].between(0, rows)]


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
