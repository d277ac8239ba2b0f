"""The trainer: score and sum events, and commit. `store/commit.py` says why that is safe."""

from functools import partial
from itertools import islice, takewhile

from tallybayes.counts.tally import Cell
from tallybayes.data.schema import Schema
from tallybayes.spec import Spec
from tallybayes.store.commit import Commit, HeldEntries, in_stream_order
from tallybayes.store.streams import Backlog, MaintenanceReport
from tallybayes.wire.entries import Entry, Message, position, sent_ms
from tallybayes_worker.handlers.history_keeping import keep_rows
from tallybayes_worker.handlers.id_chores import IdChores
from tallybayes_worker.handlers.id_settlement import Origin, settle_ids
from tallybayes_worker.handlers.training_batch import TrainingBatch
from tallybayes_worker.handlers.waiting_requests import WaitingRequests
from tallybayes_worker.runtime.handle import ModelHandle, ReadState
from tallybayes_worker.runtime.handler import Handler, Outcome
from tallybayes_worker.runtime.logs import log
from tallybayes_worker.runtime.read_ahead import ReadAhead

_CELLS_PER_FEATURE = 50  # in a commit, at least, since each feature has a fixed cost in every batch
_REQUESTS_ARE_RECENT_MS = 10_000
_LOOK_AT_REQUESTS_S = 0.1
_REPORT_EVERY_S = 10.0


class Trainer(Handler[TrainingBatch]):
    role = "trainer"
    stream = "events"
    batch_s = 0.1

    def __init__(self, model: ModelHandle) -> None:
        super().__init__(model)
        self._target_cells = model.tuning.commit_cells
        self._target_at = self._report_at = 0.0
        self._blocker = b"", 0.0  # another trainer's entry that must go first, and since when
        self._surplus: dict[Cell, int] = {}  # cells that are still to be pruned
        self._is_held = False
        self._read_ahead = ReadAhead(model)
        self._requests = WaitingRequests(model.store)
        self._id_chores = IdChores(model, self._requests, self._learn_without_entries)

    def new_schema(self, spec: Spec) -> Schema:
        return Schema(spec, labelled=True)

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
        batch = self._work_out(messages, Origin())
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
        self._id_chores.deferred = report.deferred
        self._id_chores.defaults_due = bool(report.defaults_due)

    @property
    def due_at(self) -> float:
        return 0.0 if self._surplus else self._id_chores.due_at

    def run_due(self) -> Outcome:
        self._surplus = self._surplus or self.model.classifier.overflow()
        if self._surplus:
            return self._prune()
        return Outcome(self._id_chores.do(self.schema.spec))

    def _work_out(self, messages: list[Message], origin: Origin) -> TrainingBatch:
        batch = TrainingBatch(messages, self.schema, self.model.classifier)
        if self.schema.spec.id_field:
            settle_ids(batch, self.model, self.schema, self._requests, origin)
        else:
            batch.commit.update = self.model.classifier.test_then_tally(batch.rows)
            if self.schema.spec.history:
                keep_rows(batch, self.model.classifier)
        batch.conclude(self.schema)
        return batch

    def _commit(self, change: Commit) -> str:
        model, done, started = self.model, len(change.entries), self.model.clock.now()
        assert model.replica
        if done and model.buffer.state is not ReadState.RECOVERING:
            held = model.buffer.entries
            change.held = HeldEntries(model.consumer.name, len(held), held[-1][0].decode())
        commands = [change.command(model.store, model.replica, model.tuning.log)]
        commands += self._read_ahead.commands(done)
        reply, *read = model.store.link.pipeline(commands)
        if read:
            self._read_ahead.receive(*read)
        model.committed()
        model.meters.seconds.observe(model.changed_at - started)
        verdict: str = reply.decode()
        if verdict == "ok":
            self._id_chores.deferred += len(change.deferred) - len(change.released)
        else:
            model.meters.refusals[verdict] += 1
        self._is_held = verdict == "held"
        return verdict

    def _prune(self) -> Outcome:
        page = dict(islice(self._surplus.items(), self._target_cells))
        for cell in page:
            del self._surplus[cell]
        if self._commit(Commit(pruned=page)) != "ok":
            self._surplus = {}
        return Outcome(1)

    def _learn_without_entries(self, messages: list[Message], origin: Origin) -> int:
        batch = self.isolation.prepare(messages, partial(self._work_out, origin=origin))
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
