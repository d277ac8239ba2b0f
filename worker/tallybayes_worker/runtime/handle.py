"""What a worker keeps for one model in one role: its entries, its replica, and its state."""

import math
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.spec import FORMAT, Spec
from tallybayes.store.catalog import refuse_beside_old_workers
from tallybayes.store.connection import Command
from tallybayes.store.database import Meta, read_meta
from tallybayes.store.replica import Freshness, Replica
from tallybayes.store.streams import GroupConsumer, MaintenanceReport
from tallybayes.wire.entries import Entry, Message, UniformDecoder
from tallybayes_worker.runtime.faults import Backoff
from tallybayes_worker.runtime.meters import Meters
from tallybayes_worker.runtime.parents import Parents
from tallybayes_worker.runtime.settings import Clock, Settings, Tuning

_BATCH_ROWS = 14_000
_BATCH_VALUES = 1_000_000  # rows times features
_BATCH_BYTES = 2**22
_MOST_CLAIMED = 1000


class ReadState(Enum):
    RECOVERING = auto()  # Redis may have entries pending for this consumer that the buffer lacks
    BEHIND = auto()  # unread entries are probably waiting
    CAUGHT_UP = auto()  # the next entry can be blocked for


class EntryBuffer:
    """The entries that have been read and not yet dealt with, and how to cut them into batches."""

    def __init__(self, first_batch: int, max_batch: int) -> None:
        self.state = ReadState.RECOVERING
        self.entries: list[Entry] = []
        self.suspects: Collection[bytes] = ()  # delivered so often that each must go alone
        self.batch_size, self.max_batch = min(first_batch, max_batch), max_batch
        self.is_closed = False  # the worker is stopping, so it reads no more
        self._messages: list[Message] = []  # of the first entries

    @property
    def is_behind(self) -> bool:
        return self.state is ReadState.BEHIND

    def configure(self, spec: Spec, requests: bool) -> None:
        self.decoder = UniformDecoder(spec, requests)
        self._max_rows = min(_BATCH_VALUES // len(spec.features), _BATCH_ROWS)
        self._messages = []

    def resize(self, wanted: float) -> None:
        self.batch_size = max(int(min(wanted, self.max_batch)), 1)

    def room(self, done: int = 0) -> int:
        """How many entries to read, to have two batches at hand after the first `done`."""
        if self.is_closed or not self.is_behind:
            return 0
        return max(2 * self.batch_size - len(self.entries) + done, 0)

    def add(self, entries: Sequence[Entry], more: object) -> None:
        """Take what a read has given. Recovery ends only once none of its entries is left."""
        self.entries += entries
        if self.state is not ReadState.RECOVERING:
            self.state = ReadState.BEHIND if more else ReadState.CAUGHT_UP
        elif not entries:
            self.state = ReadState.BEHIND

    def batch(self, count: int) -> tuple[list[Message], float]:
        """As many of the first entries as fit in a batch, and how many such entries would."""
        messages, decoder = self._messages, self.decoder
        rows = size = 0
        for message in messages[:count]:
            rows, size = rows + len(message.rows), size + message.size
        entries = self.entries[len(messages) : count]
        if self.suspects:
            entries = list(takewhile(lambda entry: entry[0] not in self.suspects, entries))
        if rows < self._max_rows and size < _BATCH_BYTES:
            for message in decoder.decode_run(entries) or map(decoder.decode, entries):
                messages.append(message)
                rows, size = rows + len(message.rows), size + message.size
                if rows >= self._max_rows or size >= _BATCH_BYTES:
                    break
        batch = messages[:count]
        return batch, len(batch) / max(rows / self._max_rows, size / _BATCH_BYTES, 1e-9)

    def drop(self, done: int) -> None:
        del self.entries[:done], self._messages[:done]

    def recover(self) -> None:
        """Let go of everything, and read again what Redis has pending for this consumer."""
        self.entries, self._messages, self.suspects = [], [], ()
        self.state = ReadState.RECOVERING


class ModelState(Enum):
    """Where a model stands in a worker. Only the handle's methods change it.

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


_SET_ASIDE = (ModelState.WAITING, ModelState.PAUSED)
_LOADING = (ModelState.LOADING, ModelState.STANDING_IN)
_CURRENT = (ModelState.LIVE, ModelState.STANDING_IN, ModelState.SLICING)


class ModelHandle:
    """One model in one role.

    After any fault it lets go of its entries, and reads again those that Redis has pending for it.
    So nothing depends on whether a command whose reply was lost had run.
    """

    def __init__(
        self,
        consumer: GroupConsumer,
        settings: Settings,
        tuning: Tuning,
        clock: Clock,
        parents: Parents,
    ) -> None:
        self.parents = parents
        self.consumer, self.store = consumer, consumer.store
        self.settings, self.tuning, self.clock = settings, tuning, clock
        self.meters = Meters()
        self.buffer = EntryBuffer(tuning.first_batch, settings.batch)
        self.outbox: list[Command] = []  # sent ahead of the next read, in its round trip

        self.state = ModelState.WAITING
        self.meta: Meta | None = None  # known even while the replica is not loaded
        self.replica: Replica | None = None
        self.nbytes = 0  # the replica's size at its last visit, which any thread may read
        self._loading: tuple[Replica, Iterator[None], float] | None = None

        self.outage: Exception | None = None  # both last until a turn has gone well
        self.paused = ""  # the reason
        self._failures = 0

        self.resume_at = self.visit_at = 0.0
        self.used_at = self.changed_at = -math.inf  # when entries came; when the log moved
        self._clock_offset_ms = 0.0

    @property
    def classifier(self) -> OnlineClassifier:
        assert self.replica
        return self.replica.classifier

    @property
    def now_ms(self) -> float:
        """By Redis's clock, which is the one in entry ids."""
        return self.clock.now() * 1000 + self._clock_offset_ms

    @property
    def is_set_aside(self) -> bool:
        return self.state in _SET_ASIDE

    @property
    def is_loading(self) -> bool:
        return self.state in _LOADING

    @property
    def is_current(self) -> bool:
        """Whether its replica may be used for the entries at hand."""
        return self.state in _CURRENT

    @property
    def is_caught_up(self) -> bool:
        return self.buffer.state is ReadState.CAUGHT_UP and not self.buffer.entries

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
        lease_s = tuning.longest_pause_s if self.paused else max(next_in_s - 1, 0)
        options = {
            "revision": self.meta.revision,
            "counters": (replica.head, replica.classifier.state.counters) if replica else ("", 0),
            "reclaim_ms": int(settings.reclaim_after * 1000),
            # It could claim the batch that is in slices, which would then start again.
            "claim": 0 if self.paused or self.state is ModelState.SLICING else _MOST_CLAIMED,
            "retain_ms": 0 if is_full else int(settings.retain * 1000),
            "lease_ms": int(lease_s * 1000),
            "dead_after_ms": int(tuning.dead_after_s * 1000),
            "log_bytes": 0 if is_full else tuning.log_bytes,
            # A short log makes loading quick, and an idle trainer has the time to fold it.
            "log_share": 0.5 if self.is_following(self.clock.now()) else 0.05,
            "log_grace_ms": int(tuning.log_grace_s * 1000),
            "erase_after_ms": int(tuning.erase_after_s * 1000),
        }
        return self.consumer.maintenance(self.meta.spec, **options | changes)

    def visited(self, reply: Any, next_in_s: float) -> MaintenanceReport:
        if reply is None:
            self.meta = None
            raise self.store.absent()
        report, now = MaintenanceReport(*reply), self.clock.now()
        self._clock_offset_ms = report.now_ms - now * 1000
        self.visit_at = now + (0 if report.claimed > 100 else next_in_s)
        if self.meta and self.meta.revision != report.revision.decode():
            self.meta = read_meta(self.store)
        if self.replica and self.replica.head != report.head.decode():
            self.changed_at = now
        self.nbytes = self.classifier.nbytes if self.replica else 0
        if report.claimed or report.mended:
            self.recover()
        if self.is_set_aside:
            self.state = ModelState.BEHIND if self.replica else ModelState.UNLOADED
        return report

    # Entries.

    def receive(self, entries: list[Entry], more: object) -> None:
        self.buffer.add(entries, more)
        if entries:
            self.used_at = self.clock.now()
            if self.state is ModelState.LIVE:
                self.state = ModelState.BEHIND

    def recover(self) -> None:
        self.buffer.recover()
        self.end_slices()

    def claim_oldest(self) -> None:
        """Take the oldest pending entries, whoever has them. The commit makes that safe."""
        self.store.link.run(self.visit(reclaim_ms=0, claim=self.settings.batch))
        self.recover()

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
        now = self.clock.now()
        if self._loading is None:
            replica = Replica(self.store)
            self._loading = replica, replica.loading(), now + self.tuning.stand_in_after_s
        (replica, pages, stand_in_at), deadline = self._loading, now + self.tuning.load_slice_s
        for _ in pages:
            if (now := self.clock.now()) > deadline:
                stands_in = self.replica and now >= stand_in_at
                self.state = ModelState.STANDING_IN if stands_in else ModelState.LOADING
                return
        self.state, self.replica, self._loading = ModelState.LIVE, replica, None
        self.used_at, self.nbytes = now, replica.classifier.nbytes
        self.meters.loads += 1

    def unload(self) -> None:
        self.replica = self._loading = None
        if not self.is_set_aside:
            self.state = ModelState.UNLOADED

    def follow(self, head: bytes | None, log: Any) -> None:
        """Take the replies to the replica's `poll`."""
        assert self.replica
        if self._loading:
            return
        if log:
            self.changed_at = self.clock.now()
        freshness = self.replica.follow(head, log)
        self.state = ModelState.LIVE if freshness is Freshness.CURRENT else ModelState.BEHIND
        if freshness is Freshness.BROKEN:
            if not self._may_stand_in(self.replica):
                self.unload()
            self.load()

    def committed(self) -> None:
        """A commit was sent, so the log has moved."""
        self.changed_at = self.clock.now()
        if self.state is ModelState.LIVE:
            self.state = ModelState.BEHIND

    def _may_stand_in(self, replica: Replica) -> bool:
        """After a repair, a large model's answers must not stop for as long as it takes to load."""
        if self.consumer.stream != "requests":
            return False
        succeeds = self.store.link.call("HGET", self.store.key("meta"), "succeeds")
        return bool(succeeds == replica.revision.encode())

    # Turns and faults.

    def rest(self, seconds: float) -> None:
        """Take no turn for that long. Maintenance visits go on."""
        self.resume_at = self.clock.now() + seconds

    def wait_out(self, outage: Exception) -> None:
        self.outage = outage.with_traceback(None)
        self._back_off(
            ModelState.WAITING, self.tuning.first_backoff_s, self.tuning.longest_backoff_s
        )

    def pause(self, reason: str) -> None:
        self.outage, self.paused = None, reason
        self._back_off(ModelState.PAUSED, self.tuning.first_pause_s, self.tuning.longest_pause_s)
        self.unload()
        self.buffer.resize(min(self.buffer.batch_size, self.tuning.first_batch))

    def succeeded(self, made_progress: bool) -> None:
        """A turn went well. That ends an outage, but only progress ends a pause."""
        self.outage = None
        if self.paused and made_progress:
            self.paused = ""
            self.outbox.append(self.consumer.resume())
        if not self.paused:
            self._failures = 0

    def reset(self, state: ModelState = ModelState.WAITING) -> None:
        """Forget whatever a fault or a stop has left in doubt."""
        self.state, self.outbox, self._loading, self.visit_at = state, [], None, 0.0
        self.buffer.recover()

    def _back_off(self, state: ModelState, first_s: float, longest_s: float) -> None:
        self.reset(state)
        self.visit_at = self.clock.now() + Backoff(first_s, longest_s, self._failures).delay()
        self._failures += 1
