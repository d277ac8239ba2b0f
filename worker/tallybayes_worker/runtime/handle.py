"""The entries that a worker has read from one stream, and not yet dealt with."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate, takewhile
from typing import Any

from tallybayes.learning.classifier import Classifier
from tallybayes.spec import Spec
from tallybayes.store.catalog import Meta
from tallybayes.store.replica import Freshness, Replica
from tallybayes.store.script import Command
from tallybayes.store.streams import Chores, GroupConsumer
from tallybayes.wire.entries import Decoder, Entry, Message
from tallybayes_worker.runtime.faults import Backoff
from tallybayes_worker.runtime.meters import Meters
from tallybayes_worker.runtime.settings import Clock, Settings, Tuning

_BATCH_ROWS = 14_000
_BATCH_VALUES = 1_000_000  # rows times features
_BATCH_BYTES = 2**22
_MOST_READS = 3


class ReadState(Enum):
    RECOVERING = auto()  # Redis may hold entries for this consumer that are not in the buffer
    BEHIND = auto()  # unread entries are probably waiting
    CAUGHT_UP = auto()  # the next entry can be blocked for


class PrefetchBuffer:
    def __init__(self) -> None:
        self.state = ReadState.RECOVERING
        self.entries: list[Entry] = []
        self.suspects: Collection[bytes] = ()  # delivered so often that each must go alone
        self.reads = 0  # ever made
        self._messages: list[Message] = []  # of the first entries
        self._reads: deque[int] = deque()  # how many entries are left of each read

    @property
    def is_behind(self) -> bool:
        return self.state is ReadState.BEHIND

    def configure(self, spec: Spec, requests: bool) -> None:
        self.decoder = Decoder(spec, requests)
        self._max_rows = min(_BATCH_VALUES // len(spec.features), _BATCH_ROWS)
        self._messages = []

    def add(self, entries: Sequence[Entry], more: object) -> None:
        """Take what a read has given. Recovery ends only once none of its entries is left."""
        self.entries += entries
        self.reads += 1
        self._reads += [len(entries)] if entries else []
        if self.state is not ReadState.RECOVERING:
            self.state = ReadState.BEHIND if more else ReadState.CAUGHT_UP
        elif not entries:
            self.state = ReadState.BEHIND

    def batch(self, count: int, start: int = 0) -> tuple[list[Message], float]:
        """As many entries from `start` on as fit in a batch, and how many such entries would."""
        messages, decoder = self._messages, self.decoder
        ready = messages[start : start + count]
        rows, size = sum([len(m.rows) for m in ready]), sum([m.size for m in ready])
        entries = self.entries[len(messages) : start + count]
        if self.suspects:
            entries = list(takewhile(lambda entry: entry[0] not in self.suspects, entries))
        if rows < self._max_rows and size < _BATCH_BYTES:
            for message in decoder.decode_run(entries) or map(decoder.decode, entries):
                messages.append(message)
                rows += len(message.rows)
                size += message.size
                if rows >= self._max_rows or size >= _BATCH_BYTES:
                    break
        batch = messages[start : start + count]
        return batch, len(batch) / max(rows / self._max_rows, size / _BATCH_BYTES, 1e-9)

    def room(self, count: int, done: int) -> int:
        """How many entries to read, to have two batches at hand after the first `done`."""
        # Each read is bounded in size, so their number bounds the buffer's.
        left = sum(end > done for end in accumulate(self._reads))
        if not self.is_behind or left >= _MOST_READS:
            return 0
        return max(2 * count - (len(self.entries) - done), 0)

    def drop(self, done: int) -> None:
        del self.entries[:done], self._messages[:done]
        while self._reads and done >= self._reads[0]:
            done -= self._reads.popleft()
        if done:
            self._reads[0] -= done

    def recover(self) -> None:
        """Let go of everything, and read again what Redis says that this consumer holds."""
        self.entries, self._messages, self.suspects = [], [], ()
        self._reads.clear()
        self.state = ReadState.RECOVERING


# What a worker holds for one model in one role.


class ModelHandle:
    """After any fault it lets go of the entries that it holds, and reads again what Redis says
    that it holds. So nothing depends on whether a lost command ran.
    """

    def __init__(
        self, consumer: GroupConsumer, settings: Settings, tuning: Tuning, clock: Clock
    ) -> None:
        self.consumer = consumer
        self.store = consumer.store
        self.settings = settings
        self.tuning = tuning
        self.clock = clock
        self.meters = Meters()

        self.meta: Meta | None = None  # known even while the replica is not loaded
        self.deferred = 0  # events, as far as is known
        self.defaults_due = False
        self.buffer = PrefetchBuffer()
        self.max_batch = settings.batch
        self.batch_size = min(tuning.first_batch, settings.batch)
        self.outbox: list[Command] = []  # sent ahead of the next read, in its round trip
        self.draining = False  # no more entries are to be read

        self.replica: Replica | None = None
        self.nbytes = 0  # the replica's size when it was last looked at
        self.is_current = False  # the replica has been brought up to date since the last read
        self._loading: tuple[Replica, Iterator[None]] | None = None

        self.is_maintained = False  # since the last fault; until then it is not read
        self.fault: Exception | None = None
        self.paused = ""  # the reason
        self.backoff = Backoff(tuning.first_backoff_s, tuning.longest_backoff_s)
        self.pause_backoff = Backoff(tuning.first_pause_s, tuning.longest_pause_s)
        self.resume_at = self.maintain_at = 0.0
        self.used_at = self.changed_at = -float("inf")  # when entries came; when the log moved
        self._clock_offset_ms = self._stand_in_at = 0.0

    @property
    def classifier(self) -> Classifier:
        assert self.replica
        return self.replica.classifier

    @property
    def now_ms(self) -> float:
        """By Redis's clock, which is the one in entry ids."""
        return self.clock.now() * 1000 + self._clock_offset_ms

    @property
    def is_caught_up(self) -> bool:
        return self.buffer.state is ReadState.CAUGHT_UP and not self.buffer.entries

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    def is_following(self, now: float) -> bool:
        """Whether its log is moving. The replica is then kept up to date between entries."""
        return bool(self.replica) and now < self.changed_at + self.tuning.idle_after_s

    def set_time(self, now_ms: int) -> None:
        self._clock_offset_ms = now_ms - self.clock.now() * 1000

    def receive(self, entries: list[Any], more: object) -> None:
        self.buffer.add(entries, more)
        if entries:
            self.used_at, self.is_current = self.clock.now(), False

    def load(self) -> None:
        """Go on loading the replica, for one slice of time."""
        if self._loading is None:
            replica = Replica(self.store, self.tuning.page_cells)
            self._loading = replica, replica.loading()
        (replica, pages), deadline = self._loading, self.clock.now() + self.tuning.load_slice_s
        for _ in pages:
            if (now := self.clock.now()) > deadline:
                self.is_current = bool(self.replica) and now >= self._stand_in_at
                return
        self.replica, self._loading, self.is_current = replica, None, True
        self.nbytes, self.used_at = replica.classifier.nbytes, self.clock.now()
        self.meters.loads += 1

    def unload(self) -> None:
        self.replica, self._loading, self.is_current = None, None, False

    def follow(self, head: bytes | None, log: Any) -> None:
        """Take the replies to the replica's `poll`."""
        assert self.replica
        if self.is_loading:
            return
        if log:
            self.changed_at = self.clock.now()
        freshness = self.replica.follow(head, log)
        self.is_current = freshness is Freshness.CURRENT
        if freshness is Freshness.BROKEN:
            if not self._may_stand_in(self.replica):
                self.unload()
            self._stand_in_at = self.clock.now() + self.tuning.stand_in_after_s
            self.load()

    def _may_stand_in(self, replica: Replica) -> bool:
        """After a repair, a large model's answers must not stop for as long as it takes to load."""
        if self.consumer.stream != "requests":
            return False
        succeeds = self.store.link.call("HGET", self.store.key("meta"), "succeeds")
        return bool(succeeds == replica.revision.encode())

    def claim_oldest(self) -> None:
        """Take the oldest pending entries, whoever holds them. The commit makes that safe."""
        assert self.meta
        chores = Chores(reclaim_ms=0, retain_ms=2**50, lease_ms=0, dead_after_ms=2**40)
        self.store.link.run(
            self.consumer.maintenance(
                self.meta.spec, self.meta.revision, chores._replace(claim=self.settings.batch)
            )
        )
        self.buffer.recover()

    def reset(self) -> None:
        """Forget whatever a fault has left in doubt."""
        self.outbox, self._loading, self.is_current = [], None, False
        self.is_maintained, self.maintain_at = False, 0.0
        self.buffer.recover()
