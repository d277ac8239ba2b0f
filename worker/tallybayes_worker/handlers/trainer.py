"""The trainer: score and sum events, and commit. `store/commit.py` says why that is safe."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, takewhile

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import Batch
from tallybayes.data.schema import RawColumns, Schema
from tallybayes.encoders import ENCODERS
from tallybayes.learning.admission import Admission
from tallybayes.learning.classifier import Classifier, ModelUpdate
from tallybayes.rows import history
from tallybayes.rows.deferred import DeferredEvent, Queue
from tallybayes.rows.ids import Ledger, Records
from tallybayes.rows.records import Layout, pack_learned
from tallybayes.spec import Spec
from tallybayes.store.commit import DEAD_LETTERS, Commit, HeldEntries, in_stream_order
from tallybayes.store.rows import read_records
from tallybayes.store.streams import Backlog, MaintenanceReport
from tallybayes.wire.dead_letters import DeadLetter, Rejection, pack_row
from tallybayes.wire.entries import Entry, Message, parse_messages, position, sent_ms
from tallybayes_worker.handlers.due import Due, DueEvents, WaitingRequests
from tallybayes_worker.runtime.handle import ModelHandle, ReadState
from tallybayes_worker.runtime.handler import Handler, Outcome
from tallybayes_worker.runtime.logs import log
from tallybayes_worker.runtime.read_ahead import ReadAhead

_CELLS_PER_FEATURE = 50  # in a commit, at least, since each feature has a fixed cost in every batch
_REQUESTS_ARE_RECENT_MS = 10_000
_LOOK_AT_REQUESTS_S = 0.1
_REPORT_EVERY_S = 10.0


class TrainingBatch:
    """Some events, read against one state of the model, and the commit that stores them."""

    def __init__(self, messages: list[Message], schema: Schema, classifier: Classifier) -> None:
        self.messages = messages
        self.commit = Commit([message.id for message in messages])
        self.kinds = Counter[str]()  # of the reasons for rejecting
        self._classifier, self._raw = classifier, list[RawColumns]()
        self._sizes = [len(message.rows) for message in messages]

        parsed, admission = parse_messages(messages, schema, self._raw), Admission(classifier)
        if schema.spec.id_field:  # whether a row may add a class is known only once its id is
            forgets = np.repeat([m.forget for m in messages], self._sizes).astype(bool)
            usable = admission.complete(parsed, exempt=forgets)
            self._forgets = forgets[usable]
        else:
            usable = admission.screen(parsed)
        self.rows: Batch = parsed.batch.where(usable)
        self._positions = np.flatnonzero(usable)  # of those rows among all
        self._rejected = parsed.rejected

    @property
    def needs_requests(self) -> bool:
        """Whether an event's effect depends on what an earlier request stored."""
        return bool((self._forgets | ~self.rows.has_features).any())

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
        records: Records,
        requests: WaitingRequests,
        now_ms: float,
        due: Due | None,
    ) -> None:
        """Fill in the commit, for a model with ids."""
        change, by_default = self.commit, bool(due and due.by_default)
        known = (due.retried.get((m.id, m.first_row)) for m in self.messages) if due else ()
        retried = list(filter(None, known))
        times = [event.sent_ms for event in retried] or [
            sent_ms(message.id, now_ms) or int(now_ms) for message in self.messages
        ]
        sent = np.repeat(np.array(times, np.int64), self._sizes).take(self._positions).tolist()
        # Deferred events are retried from the oldest on, so none of theirs stands before them.
        queue = Queue(layout.spec, set() if due else records.deferred, requests.includes, now_ms)
        must_wait = None if by_default else queue.must_wait
        ledger = Ledger(self._classifier, layout, records, must_wait, by_default)
        rows = layout.rows(self._raw, self.rows, self._positions)
        rejected = ledger.apply(self.rows, rows, self._forgets.tolist(), sent)
        self._rejected.update({int(self._positions[at]): error for at, error in rejected.items()})

        served = ledger.served_outcomes()
        change.update, change.served_outcomes = ledger.update, served.tobytes()
        change.learned, change.consumed = pack_learned(ledger.written), ledger.consumed
        change.history = ledger.history_records(now_ms) if layout.spec.history else {}
        change.stats.update(
            ledger.stats, served_scored=len(served), served_correct=int(served["correct"].sum())
        )
        if by_default:  # also those that were rejected, or they would be due for ever
            change.consumed = records.served_bytes
            change.stats["defaulted"] = len(change.update.outcomes)

        waiting = self._locate(self._positions[ledger.deferred].tolist())
        staying = {at for at, _ in waiting}
        change.released = [event for at, event in enumerate(retried) if at not in staying]
        for row, (at, offset) in zip([] if retried else ledger.deferred, waiting, strict=False):
            message, id = self.messages[at], self.rows.ids[row] or ""
            place, payload = message.first_row + offset, pack_row(message, offset)
            change.deferred.append(
                DeferredEvent(message.id, place, id, sent[row], message.forget, payload)
            )
        self._conclude()

    def _conclude(self) -> None:
        self._write_letters()
        outcomes = self.commit.update.outcomes
        self.commit.stats.update(scored=len(outcomes), correct=int(outcomes["correct"].sum()))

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
            Rejection.of(self.messages[at], error, None if row < 0 else row)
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


class Trainer(Handler[TrainingBatch]):
    role = "trainer"
    stream = "events"
    batch_s = 0.1

    def __init__(self, model: ModelHandle) -> None:
        super().__init__(model)
        self._target_cells = model.tuning.commit_cells
        self._target_at = self._report_at = 0.0
        self._blocker = b"", 0.0  # another trainer's entry that must go first, and since when
        self._fold_until = 0  # the log's position
        self._is_held = False
        self._read_ahead = ReadAhead(model)
        self._due = DueEvents(model, self._learn_due)

    def new_schema(self, spec: Spec) -> Schema:
        self._layout = Layout(spec, ENCODERS.embed_if_loaded)
        return Schema(spec, labelled=True, embed=ENCODERS.embed_if_loaded)

    def handle(self, others_wait: bool) -> Outcome:
        """While a repair holds the model, work out nothing, as it could not be committed."""
        store = self.model.store
        self._is_held = self._is_held and bool(store.link.call("EXISTS", store.key("hold")))
        return (
            Outcome(0, self.model.tuning.held_poll_s)
            if self._is_held
            else super().handle(others_wait)
        )

    def ready(self, entries: list[Entry]) -> int:
        """Where order matters, wait until every earlier entry is committed, or claim them."""
        model = self.model
        self._choose_commit_size()
        if not in_stream_order(model.classifier.spec):
            return len(entries)
        assert model.replica
        first, reads = entries[0][0], [model.consumer.pending(), *model.replica.poll()]
        (_, oldest, _, holders), *changes = model.store.link.pipeline(reads)
        model.follow(*changes)
        if oldest == first:
            if not model.is_current:
                return 0
            return len(entries) if len(holders) == 1 else self._unbroken(entries)
        if not oldest or position(oldest) > position(first):
            model.recover()
        elif self._has_stalled(oldest):
            model.claim_oldest()
        return 0

    def prepare(self, messages: list[Message]) -> TrainingBatch:
        batch = self._work_out(messages)
        if (cells := batch.commit.cells) > 2 * self._target_cells and len(messages) > 1:
            return self.prepare(messages[: max(len(messages) * self._target_cells // cells, 1)])
        return batch

    def finish(self, work: TrainingBatch) -> Outcome:
        verdict = self._commit(work.commit)
        if verdict == "ok":
            self._measure(work)
            return Outcome(len(work.messages))
        if verdict == "pending":
            self.model.recover()
        elif verdict == "order" and work.commit.entries:
            self.model.claim_oldest()
        return Outcome()

    def right_size(self, work: TrainingBatch) -> float:
        return len(work.messages) * self._target_cells / max(work.commit.cells, 1)

    def on_visit(self, report: MaintenanceReport) -> None:
        self._due.deferred = report.deferred
        self._due.defaults_due = bool(report.defaults_due)
        self._fold_until = self._fold_until or report.fold_until

    @property
    def due_at(self) -> float:
        return 0.0 if self._fold_until else self._due.due_at

    def run_due(self) -> Outcome:
        if surplus := self.model.classifier.overflow():
            self._commit(
                Commit(
                    update=ModelUpdate(removed=surplus),
                    stats=Counter(pruned=len(surplus)),
                    prunes=True,
                )
            )
            return Outcome(1)
        self._fold()
        return Outcome(self._due.run(self.schema.spec))

    def _work_out(self, messages: list[Message], due: Due | None = None) -> TrainingBatch:
        model, layout, requests = self.model, self._layout, self._due.requests
        batch = TrainingBatch(messages, self.schema, model.classifier)
        if not layout.spec.id_field:
            batch.learn(layout)
            return batch
        if not due and batch.needs_requests:
            requests.refresh(layout.spec)
        records, _ = read_records(model.store, layout, batch.rows.ids.values, model.now_ms, 2**53)
        batch.settle(layout, records, requests, model.now_ms, due)
        return batch

    def _commit(self, change: Commit) -> str:
        model, done, started = self.model, len(change.entries), self.model.clock.now()
        assert model.replica
        if done and model.buffer.state is not ReadState.RECOVERING:
            held = model.buffer.entries
            change.held = HeldEntries(model.consumer.name, len(held), held[-1][0].decode())
        commands = [change.command(model.store, model.replica)]
        commands += self._read_ahead.commands(done)
        reply, *read = model.store.link.pipeline(commands)
        if read:
            self._read_ahead.receive(*read)
        model.committed()
        model.meters.seconds.observe(model.changed_at - started)
        verdict: str = reply.decode()
        if verdict == "ok":
            self._due.deferred += len(change.deferred) - len(change.released)
        else:
            model.meters.refusals[verdict] += 1
        self._is_held = verdict == "held"
        return verdict

    def _fold(self) -> None:
        """Bring a few segments of the checkpoint up to date, if that is due."""
        replica, tuning = self.model.replica, self.model.tuning
        for _ in range(tuning.segments_per_turn if self._fold_until else 0):
            if not (replica and replica.fold(self._fold_until, tuning.segment_bytes)):
                self._fold_until = 0
                return

    def _learn_due(self, messages: list[Message], due: Due) -> int:
        batch = self.isolation.prepare(messages, partial(self._work_out, due=due))
        batch.commit.entries = []
        done = len(batch.commit.released or batch.commit.consumed)
        return done if done and self.finish(batch).done else 0

    def _choose_commit_size(self) -> None:
        """Small commits while requests are coming, so that no answer waits long for one."""
        model, tuning = self.model, self.model.tuning
        if model.clock.now() < self._target_at:
            return
        self._target_at = model.clock.now() + _LOOK_AT_REQUESTS_S
        spec, requests = model.classifier.spec, Backlog.read(model.store, "requests")
        quiet = (
            requests.now_ms - (sent_ms(requests.last_read, requests.now_ms) or 0)
            > _REQUESTS_ARE_RECENT_MS
        )
        # An adaptive model touches most of its pairs in any batch, so small ones only waste.
        cells = (
            tuning.commit_cells if quiet or spec.adaptive else tuning.commit_cells_beside_requests
        )
        self._target_cells = max(cells, _CELLS_PER_FEATURE * len(spec.features))

    def _unbroken(self, entries: list[Entry]) -> int:
        """How many of them come before the first that another trainer holds."""
        pairs = zip(entries, self.model.consumer.oldest_pending(len(entries)), strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0][0] == pair[1], pairs))

    def _has_stalled(self, oldest: bytes) -> bool:
        model, now = self.model, self.model.clock.now()
        if oldest != self._blocker[0]:
            self._blocker = oldest, now
        return now - self._blocker[1] >= min(
            model.tuning.turn_patience_s, model.settings.reclaim_after
        )

    def _measure(self, batch: TrainingBatch) -> None:
        model, meters, stats = self.model, self.model.meters, batch.commit.stats
        meters.correct += stats["correct"]
        meters.outcomes["learned"] += stats["scored"]
        for outcome in ("duplicate", "corrected", "forgotten", "rejected"):
            meters.outcomes[outcome] += stats[outcome]
        meters.letters.update(batch.kinds)
        meters.count_rows(batch.rows.where(batch.rows.has_features))
        meters.unseen.update(batch.commit.update.unseen)
        meters.ignored += sum([len(message.ignored_fields) for message in batch.messages])
        if batch.kinds and model.clock.now() > self._report_at:
            self._report_at = model.clock.now() + _REPORT_EVERY_S
            log.warning(
                "rejected so far: %d; `tallybayes dead %s` gives the reasons",
                meters.outcomes["rejected"],
                model.store.model,
            )
