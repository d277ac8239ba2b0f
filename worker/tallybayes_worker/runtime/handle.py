"""What a worker keeps for one model in one role: its entries, its replica, and its state."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, takewhile
from typing import Any, ClassVar

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.spec import FORMAT, Spec
from tallybayes.store import streams
from tallybayes.store.catalog import refuse_beside_old_workers
from tallybayes.store.connection import Command
from tallybayes.store.database import Meta, read_meta
from tallybayes.store.replica import Freshness, Replica
from tallybayes.store.streams import BLOCKING_COUNT, GroupConsumer, MaintenanceReport, read_entries
from tallybayes.wire.entries import Entry, Message, UniformDecoder
from tallybayes_worker.runtime.faults import OUTAGES, Backoff, OutageLog, describe, log
from tallybayes_worker.runtime.meters import Meters
from tallybayes_worker.runtime.parents import Parents
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning

_BATCH_ROWS = 14_000
_BATCH_VALUES = 1_000_000  # rows times features
_BATCH_BYTES = 2**22
_MOST_CLAIMED = 1000
_SHORT_STREAM_BYTES = 32 * 2**20  # four entries of the largest size, which any read may meet


class ReadState(Enum):
    RECOVERING = auto()  # Redis may have entries pending for this consumer that the buffer lacks
    BEHIND = auto()  # unread entries are probably waiting
    CAUGHT_UP = auto()  # the next entry can be blocked for


@dataclass
class EntryBuffer:
    """The entries that have been read and not yet dealt with, and how to cut them into batches."""

    batch_size: int  # entries, going by the last batches
    max_batch: int = 1  # the scheduler sets it
    state: ReadState = ReadState.RECOVERING
    entries: list[Entry] = field(default_factory=list)
    suspects: Collection[bytes] = ()  # delivered so often that each must go alone
    is_closed: bool = False  # the worker is stopping, so it reads no more
    _decoded: list[Message] = field(default_factory=list)  # the first entries

    @property
    def wants_more(self) -> bool:
        return self.state is ReadState.BEHIND and not self.is_closed

    def configure(self, spec: Spec, requests: bool) -> None:
        self.decoder, self._decoded = UniformDecoder(spec, requests), []
        self._max_rows = min(_BATCH_VALUES // len(spec.features), _BATCH_ROWS)

    def batch(self, count: int, most_rows: float) -> list[Message]:
        """The first entries, up to the one that fills a batch. They decide the next one's size."""
        decoded, decoder, most_rows = self._decoded, self.decoder, min(most_rows, self._max_rows)
        entries = self.entries[len(decoded) : count]
        if self.suspects:
            entries = list(takewhile(lambda entry: entry[0] not in self.suspects, entries))
        fresh = decoder.decode_run(entries) or map(decoder.decode, entries)
        batch, rows, size = [], 0, 0
        for message in chain(decoded[:count], fresh):
            batch.append(message)
            rows, size = rows + len(message.rows), size + message.size
            if rows >= most_rows or size >= _BATCH_BYTES:
                break
        decoded[: len(batch)] = batch
        would_fit = int(len(batch) / max(rows / most_rows, size / _BATCH_BYTES, 1e-9)) or 1
        # A small batch is no reason to ask for less.
        self.batch_size = min(max(8 * len(batch), self.batch_size), would_fit, self.max_batch)
        return batch

    def decode_ahead(self) -> None:
        """Decode the next batch while Redis is busy, if its entries are small and alike."""
        start = len(self._decoded)
        if not self.suspects:
            following = self.entries[start : start + self.batch_size]
            self._decoded += self.decoder.decode_run(following) or ()

    def drop(self, done: int) -> None:
        del self.entries[:done], self._decoded[:done]

    def recover(self) -> None:
        """Let go of everything, and read again what Redis has pending for this consumer."""
        self.state, self.entries, self._decoded, self.suspects = ReadState.RECOVERING, [], [], ()


class ModelState(Enum):
    """Where a model stands in a worker. Only the methods of `ModelHandle` change it.

    WAITING, PAUSED ─visit─▶ UNLOADED ─load─▶ LOADING ─▶ LIVE ◀─follow, receive─▶ BEHIND

    An outage leads from any state to WAITING, and any other fault to PAUSED.
    """

    WAITING = auto()  # at the start or after an outage; not read until a maintenance visit succeeds
    PAUSED = auto()  # the same after a fault, which has also unloaded it
    UNLOADED = auto()  # it is read, and its first entry will load the replica
    LOADING = auto()  # a slice in each turn
    STANDING_IN = auto()  # loading a repaired model, while the old replica answers
    BEHIND = auto()  # the log must be followed before the next batch
    LIVE = auto()  # the replica has every commit that was made before its entries were read
    SLICING = auto()  # one batch is taking several turns, so the replica must not move


SET_ASIDE = (ModelState.WAITING, ModelState.PAUSED)
LOADING = (ModelState.LOADING, ModelState.STANDING_IN)
CURRENT = (ModelState.LIVE, ModelState.STANDING_IN, ModelState.SLICING)  # the replica may be used


@dataclass(eq=False)
class ModelHandle:
    """One model in one role. Its subclasses do that role's work.

    After any fault it lets go of its entries, and reads again those that Redis has pending for it.
    So nothing depends on whether a command whose reply was lost had run.
    """

    role: ClassVar[str]
    stream: ClassVar[streams.Stream]

    consumer: GroupConsumer
    selection: Selection  # the rest are shared with the scheduler's other models
    settings: Settings
    tuning: Tuning
    parents: Parents
    outages: OutageLog

    def __post_init__(self) -> None:
        self.store, self.now = self.consumer.store, self.tuning.clock
        self.name = self.store.model
        self.meters = Meters()
        self.buffer = EntryBuffer(min(self.tuning.first_batch, self.settings.batch))
        self.outbox: list[Command] = []  # sent ahead of the next read, in its round trip
        self._read_ahead_of = b""  # the first entry of the last batch that read ahead

        self.state = ModelState.WAITING
        self.meta: Meta | None = None  # known even while the replica is not loaded
        self.replica: Replica | None = None
        self.nbytes = 0  # the replica's size at its last visit, which any thread may read
        self._counters, self._measured_at = ("", 0), 0.0  # a head, with the count of counters there
        self._loading: tuple[Replica, Iterator[None], float] | None = None

        self.outage: Exception | None = None  # both last until a turn has gone well
        self.paused = ""  # the reason
        self._failures = 0

        self.resume_at, self.visit_at = math.inf, 0.0  # of its turns, and its maintenance
        self.used_at = self.changed_at = -math.inf  # when entries came; when the log moved
        self._clock_offset_ms = 0.0

    def __str__(self) -> str:
        return f"the {self.role} of {self.name}"

    @property
    def classifier(self) -> OnlineClassifier:
        assert self.replica
        return self.replica.classifier

    @property
    def now_ms(self) -> float:
        """By Redis's clock, which is the one in entry ids."""
        return self.now() * 1000 + self._clock_offset_ms

    @property
    def is_caught_up(self) -> bool:
        return self.buffer.state is ReadState.CAUGHT_UP and not self.buffer.entries

    @property
    def is_gone(self) -> bool:
        """A model that was found by a pattern, and then deleted, is not waited for."""
        return isinstance(self.outage, NoSuchModel) and self.name not in self.selection.names

    def is_following(self, now: float) -> bool:
        """Whether its log is moving. The replica is then kept up to date between entries."""
        return self.replica is not None and now < self.changed_at + self.tuning.idle_after_s

    # Maintenance.

    def visit(self, next_in_s: float = 0, is_full: bool = False, **changes: int) -> Command:
        """`maintenance.lua`: a heartbeat, mending the group, claiming stale entries and trimming.

        `visited` takes the reply. If Redis is nearly full, all that may go must go at once, or no
        new request could be added.
        """
        self.meta = self.meta or read_meta(self.store)
        if self.meta.format < FORMAT:  # it is migrated when it is loaded
            refuse_beside_old_workers(self.store)
        settings, tuning, replica = self.settings, self.tuning, self.replica
        # Measuring is most of a visit's cost, and an idle replica stays as it is.
        if replica and (replica.head != self._counters[0] or self.used_at >= self._measured_at):
            self._counters = replica.head, replica.classifier.state.counters
            self.nbytes, self._measured_at = replica.classifier.nbytes, self.now()
        lease_s = tuning.longest_pause_s if self.paused else max(next_in_s - 1, 0)
        options = {
            "revision": self.meta.revision,
            "counters": self._counters,
            "reclaim_ms": int(settings.reclaim_after * 1000),
            # It could claim the batch that is in slices, which would then start again.
            "claim": 0 if self.paused or self.state is ModelState.SLICING else _MOST_CLAIMED,
            "retain_ms": 0 if is_full else int(settings.retain * 1000),
            "lease_ms": int(lease_s * 1000),
            "dead_after_ms": int(tuning.dead_after_s * 1000),
            "log_bytes": 0 if is_full else tuning.log_bytes,
            # A short log makes loading quick, and an idle trainer has the time to fold it.
            "log_share": 0.5 if self.is_following(self.now()) else 0.05,
            "log_grace_ms": int(tuning.log_grace_s * 1000),
            "erase_after_ms": int(tuning.erase_after_s * 1000),
        }
        return self.consumer.maintenance(self.meta.spec, **options | changes)

    def visited(self, reply: Any, next_in_s: float) -> MaintenanceReport:
        if reply is None:
            self.meta = None
            raise self.store.absent()
        report, now = MaintenanceReport(*reply), self.now()
        self._clock_offset_ms = report.now_ms - now * 1000
        self.visit_at = now + (0 if report.claimed > 100 else next_in_s)
        if self.meta and self.meta.revision != report.revision.decode():
            self.meta = read_meta(self.store)
        if self.replica and self.replica.head != report.head.decode():
            self.changed_at = now
        if report.claimed or report.mended:
            self.recover()
        if self.state in SET_ASIDE:
            self.state = ModelState.BEHIND if self.replica else ModelState.UNLOADED
            self.resume_at = 0.0
        return report

    # Entries. `receive` takes the replies to each kind of read.

    def read_again(self) -> list[Command]:
        """While it recovers: what Redis has pending for this consumer."""
        buffer = self.buffer
        if buffer.state is not ReadState.RECOVERING or buffer.entries or buffer.is_closed:
            return []
        return self.consumer.read_pending(buffer.batch_size)

    def read_on(self) -> list[Command]:
        """If it has few entries at hand and more are waiting: enough for two batches."""
        buffer, at_hand = self.buffer, len(self.buffer.entries)
        if not buffer.wants_more or at_hand > BLOCKING_COUNT or self.state is ModelState.SLICING:
            return []
        wanted = min(2 * buffer.batch_size - at_hand, buffer.max_batch)
        return [self.consumer.read_new(wanted)] if wanted > 0 else []

    @contextmanager
    def reading_ahead(self, batch: int) -> Iterator[None]:
        """Under a backlog, Redis reads another batch while one of that many entries is worked out.

        Without this the scheduler reads between batches, and nothing else changes. A batch that is
        tried again reads no more, or large entries would pile up behind it.
        """
        consumer, buffer = self.consumer, self.buffer
        first, wanted = buffer.entries[0][0], buffer.batch_size
        if not buffer.wants_more or len(buffer.entries) > 2 * batch or first == self._read_ahead_of:
            yield
            return
        self._read_ahead_of = first
        safe = self.safe_count(wanted)
        command = read_entries([consumer], count=safe) if safe else consumer.read_new(wanted)
        wait = self.store.link.start(command)
        try:
            yield
        finally:
            reply = wait()
            self.receive((reply[0][1] if reply else [], reply) if safe else reply)

    def safe_count(self, most: int) -> int:
        """How many of the next entries are safe to read with no bound on their size."""
        sizes = {"bytes": streams.READ_BYTES, "short_stream": _SHORT_STREAM_BYTES, "count": most}
        who = {"group": self.consumer.group, "consumer": self.consumer.name}
        options = sizes | who | {"alive_ms": streams.ALIVE_MS}
        return int(self.store.run_script("safe_count", keys=[self.stream], **options))

    def receive(self, read: tuple[list[Entry], object], pending: list[Any] | None = None) -> None:
        """Take a read's entries, and whether more may be waiting.

        A recovery also lists what is `pending`. It ends only once none of its entries is left.
        """
        (entries, more), buffer = read, self.buffer
        buffer.entries += entries
        if buffer.state is not ReadState.RECOVERING:
            buffer.state = ReadState.BEHIND if more else ReadState.CAUGHT_UP
        elif not entries:
            buffer.state = ReadState.BEHIND
        if pending is not None:
            most = self.tuning.suspect_deliveries
            buffer.suspects = {entry for entry, _, _, times in pending if times > most}
        if entries:
            self.used_at = self.now()
            self.fall_behind()

    def recover(self) -> None:
        self.buffer.recover()
        self.end_slices()

    def take_outbox(self) -> list[Command]:
        commands, self.outbox = self.outbox, []
        return commands

    def begin_slices(self) -> None:
        self.state = ModelState.SLICING

    def end_slices(self) -> None:
        if self.state is ModelState.SLICING:
            self.state = ModelState.LOADING if self._loading else ModelState.BEHIND

    # The replica.

    def load(self) -> None:
        """Go on loading the replica, for one slice of time."""
        now = self.now()
        if self._loading is None:
            replica = Replica(self.store)
            self._loading = replica, replica.loading(), now + self.tuning.stand_in_after_s
        (replica, pages, stand_in_at), deadline = self._loading, now + self.tuning.load_slice_s
        for _ in pages:
            if (now := self.now()) > deadline:
                stands_in = self.replica and now >= stand_in_at
                self.state = ModelState.STANDING_IN if stands_in else ModelState.LOADING
                return
        self.state, self.replica, self._loading = ModelState.LIVE, replica, None
        self.used_at, self.nbytes = now, replica.classifier.nbytes
        self.meters.loads += 1

    def unload(self) -> None:
        self.replica = self._loading = None
        if self.state not in SET_ASIDE:
            self.state = ModelState.UNLOADED

    def fall_behind(self) -> None:
        if self.state is ModelState.LIVE:
            self.state = ModelState.BEHIND

    def follow(self, head: bytes | None, log: Any) -> None:
        """Take the replies to the replica's `poll`."""
        assert self.replica
        if self._loading:
            return
        if log:
            self.changed_at = self.now()
        freshness = self.replica.follow(head, log)
        self.state = ModelState.LIVE if freshness is Freshness.CURRENT else ModelState.BEHIND
        if freshness is Freshness.BROKEN:
            # After a repair, a large model's answers must not stop while it loads.
            revision = self.replica.revision.encode()
            if self.stream != "requests" or self.store.call("HGET", "meta", "succeeds") != revision:
                self.unload()
            self.load()

    # Faults, by who must act.

    def fail(self, error: Exception) -> None:
        """Time mends an outage. Anything else is for us or the operator, so the model is paused."""
        tuning = self.tuning
        self.reset()
        if isinstance(error, OUTAGES):
            self.outage = error.with_traceback(None)
            backoff = Backoff(tuning.first_backoff_s, tuning.longest_backoff_s, self._failures)
            if isinstance(error, NoSuchModel):
                self.unload()
            if not self.is_gone:
                self.outages.waiting(str(self), error)
        elif isinstance(error, SetupError) and self.selection.is_one_model:
            raise error  # nothing else depends on this worker, and its supervisor should know
        else:
            backoff = Backoff(tuning.first_pause_s, tuning.longest_pause_s, self._failures)
            self._pause(describe(error))
        self.visit_at, self._failures = self.now() + backoff.delay(), backoff.failures

    def succeed(self, made_progress: bool) -> None:
        """A turn went well. That ends an outage, but only progress ends a pause."""
        self.outage = None
        self.outages.resumed(str(self))
        if self.paused and made_progress:
            log.info("%s is no longer paused", self)
            self.paused = ""
            self.outbox.append(self.consumer.resume())
        if not self.paused:
            self._failures = 0

    def reset(self) -> None:
        """Forget whatever a fault or a stop has left in doubt."""
        self.state, self.outbox, self._loading = ModelState.WAITING, [], None
        self.resume_at, self.visit_at = math.inf, 0.0
        self.buffer.recover()

    def _pause(self, reason: str) -> None:
        if reason != self.paused:
            log.error("%s is paused, and its entries wait: %s", self, reason)
        self.state, self.replica, self.outage, self.paused = ModelState.PAUSED, None, None, reason
        self.buffer.batch_size = min(self.buffer.batch_size, self.tuning.first_batch)
        with suppress(TallybayesError):
            lapses_in = int(2 * self.tuning.longest_pause_s) + 10
            self.store.link.run(self.consumer.pause(reason, lapses_in))
