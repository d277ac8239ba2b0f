"""The trainer: score and sum events, and commit. `store/commit.py` says why that is safe."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

from tallybayes import limits
from tallybayes.data.schema import InvalidRow
from tallybayes.errors import InputError
from tallybayes.learning.classifier import ModelUpdate
from tallybayes.learning.cutoff import CheckWindow, waiting_since_ns
from tallybayes.spec import LABEL_ALIAS, Spec, seconds
from tallybayes.store.commit import Commit, Pending, in_stream_order, read_slices
from tallybayes.store.connection import Command
from tallybayes.store.rows import ids_due, oldest_deferred
from tallybayes.store.streams import Backlog, MaintenanceReport
from tallybayes.wire.entries import Entry, Message, position, sent_ms
from tallybayes_worker.handlers.training_batch import Due, TooHeavy, TrainingBatch, WaitingRequests
from tallybayes_worker.runtime.faults import Backoff, log
from tallybayes_worker.runtime.handle import CURRENT, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.meters import EVENT_OUTCOMES

_LONGEST_BATCH_S = 1.0
_SHARED_BATCH_S = 0.1  # the same in a worker of several models
_FEWEST_ROWS = 100  # when it is the clock that cuts, since some of a batch's time is fixed
_REQUESTS_ARE_RECENT_MS = 10_000
_LOOK_AT_REQUESTS_S = 0.1
_REPORT_EVERY_S = 10.0
_DUE_EVENTS, _DUE_BYTES = 500, 2**20  # at once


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
        self._requests = WaitingRequests(self.store)
        self._deferred, self._defaults_due = 0, False  # as far as is known
        self._retry_at, self._retries = 0.0, Backoff(0.005, 0.25)  # of the deferred events

    def handle(self) -> int:
        """Do what is due, then a batch. While a repair holds the model, neither could be stored."""
        if self._is_held and self.store.call("EXISTS", "hold"):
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
        with self.reading_ahead(len(messages)):
            batch = self.isolate(self.prepare, messages)
        done = self.finish(batch)
        self._choose_rows(batch, self.now() - started)
        return done

    def prepare(self, messages: list[Message], due: Due | None = None) -> TrainingBatch:
        """The batch of as many of the first rows as make one commit."""
        if not due and (first := messages[0]).error and (first.first_row or first.has_more):
            messages = [self._fail_rows(first)]
        while True:
            try:
                return TrainingBatch(self, messages, self._target_cells, self._requests, due)
            except TooHeavy as heavy:
                self.most_rows, messages = heavy.rows, _first_rows(messages, heavy.rows)

    def finish(self, batch: TrainingBatch) -> int:
        change, entries = batch.commit, self.buffer.entries
        if self.buffer.state is not ReadState.RECOVERING:
            change.pending = Pending(self.consumer.name, len(entries), entries[-1][0].decode())
        match self._commit(change, batch):
            case "ok" if change.slice and change.slice.stop:
                self._slices[change.entries[0]] = change.slice.stop
            case "ok":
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

    def _fail_rows(self, failed: Message) -> Message:
        """A slice fails row by row: a dead letter of its whole entry would replay the others."""
        entry = self.buffer.decoder.decode((failed.id, failed.fields))
        if entry.error or not failed.error:  # since its first slice, the spec has changed
            reason = f"{failed.error}; its first {failed.first_row:,} rows had taken effect"
            return replace(failed, error=InputError(reason, "malformed"), has_more=False)
        part = entry.between(failed.first_row, failed.first_row + self.most_rows)
        rows = [InvalidRow(part.rows[at], failed.error) for at in range(len(part.rows))]
        return replace(part, rows=rows)

    def _commit(self, change: Commit, batch: TrainingBatch | None = None) -> str:
        assert self.replica
        started = self.now()
        wait = self.store.link.start(change.command(self.store, self.replica))
        self.buffer.decode_ahead()
        verdict: str = wait().decode()
        self.changed_at, self._is_held = self.now(), verdict == "held"
        self.fall_behind()
        self.meters.seconds.observe(self.changed_at - started)
        if verdict != "ok":
            self.meters.refusals[verdict] += 1
        elif batch:
            self._deferred += len(change.deferred) - len(change.released)
            self._measure(batch)
        return verdict

    def _measure(self, batch: TrainingBatch) -> None:
        meters, stats = self.meters, batch.commit.stats
        meters.correct += stats["correct"]
        meters.outcomes.update({n: stats[n] for n in EVENT_OUTCOMES}, learned=stats["scored"])
        meters.letters.update(rejection.kind for rejection in batch.commit.rejections)
        meters.count_rows(batch.rows.where(batch.rows.has_features))
        meters.unseen.update(batch.commit.update.unseen)
        ignored = [m.ignored_fields for m in batch.messages if m.ignored_fields and not m.first_row]
        meters.ignored += sum(map(len, ignored))
        if stats["rejected"] and self.now() > self._report_at:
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

    def visit(self, next_in_s: float = 0, is_full: bool = False, **changes: int) -> Command:
        """Claim nothing while commits go on: old entries are then only waiting for their turn.

        A claim is one more delivery, and after a few each entry would have to go alone.
        """
        if self.is_following(self.now()) and in_stream_order(self.classifier.spec):
            changes.setdefault("claim", 0)
        return super().visit(next_in_s, is_full, **changes)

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
        self._deferred, self._fold_until = report.deferred, self._fold_until or report.fold_until
        self._defaults_due = bool(report.defaults_due) or self._checks_are_due()
        return report

    def due_at(self) -> float:
        if self._fold_until or self._defaults_due:
            return 0.0
        return self._retry_at if self._deferred else math.inf

    def _run_due(self) -> int:
        if surplus := self.classifier.overflow():
            stats = Counter(pruned=len(surplus))
            self._commit(Commit(update=ModelUpdate(removed=surplus), stats=stats, prunes=True))
            return 1
        self._fold()
        if self._deferred and self.now() >= self._retry_at:
            return self._retry_deferred()
        return self._give_defaults(self.schema.spec) if self._defaults_due else 0

    def _fold(self) -> None:
        """Bring a few segments of the checkpoint up to date, if that is due."""
        replica, tuning = self.replica, self.tuning
        for _ in range(tuning.segments_per_turn if self._fold_until else 0):
            if not (replica and replica.fold(self._fold_until, tuning.segment_bytes)):
                self._fold_until = 0
                return

    def _retry_deferred(self) -> int:
        """Learn the deferred events whose requests have been answered."""
        progress, done = self._requests.progress, 0
        self._requests.refresh(self.schema.spec)
        if events := oldest_deferred(self.store, _DUE_EVENTS, _DUE_BYTES):
            done = self._learn_due([event.as_message() for event in events], Due(events))
        else:
            self._deferred = 0
        if done or progress != self._requests.progress:
            self._retries.reset()
        self._retry_at = self.now() + (0 if done else self._retries.delay())
        return done

    def _give_defaults(self, spec: Spec) -> int:
        self._defaults_due = False
        if not spec.default_after:
            return 0
        # A label that was sent in time may still be among the unlearned events.
        events = Backlog.read(self.store, "events")
        now_ms = (events.oldest and sent_ms(events.oldest, events.now_ms)) or events.now_ms
        until_ms = now_ms - 1000 * seconds(spec.default_after)
        ids, more = ids_due(self.store, until_ms, _DUE_EVENTS)
        if not ids and not more:  # the checks that have waited as long may count now
            window, change = CheckWindow(spec, self.classifier.parameters), Commit()
            window.release(int(until_ms) * 10**6)
            change.update.added.parameters = window.cells()
            return int(bool(change.update.added.parameters) and self._commit(change) == "ok")
        rows = [{spec.id_field: id, LABEL_ALIAS: spec.default_label} for id in ids]
        message = Message(b"%d-0" % events.now_ms, [], rows, shape="array")
        done = self._learn_due([message], Due(by_default=True)) if rows else 0
        self._defaults_due = more or done < len(rows) or self._checks_are_due()
        return done

    def _checks_are_due(self) -> bool:
        """Whether the checks of early labels have waited for `default_after`."""
        if not (self.replica and (after := self.classifier.spec.default_after)):
            return False
        served_ms = waiting_since_ns(self.classifier.parameters) / 1e6
        return served_ms + 1000 * seconds(after) < self.now_ms

    def _learn_due(self, messages: list[Message], due: Due) -> int:
        """Commit the first of those events. Returns how many took effect."""
        batch = self.isolate(partial(self.prepare, due=due), messages)
        done = len(batch.commit.released or batch.commit.consumed)
        return done if done and self._commit(batch.commit, batch) == "ok" else 0


def _first_rows(messages: list[Message], rows: int) -> list[Message]:
    """The first messages that have at most so many rows; or else a slice of the very first."""
    whole = bisect_right(list(accumulate([len(message.rows) for message in messages])), rows)
    return messages[:whole] or [messages[0].between(0, rows)]
