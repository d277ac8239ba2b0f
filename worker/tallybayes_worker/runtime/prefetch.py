"""The entries that a worker has read from one stream, and not yet dealt with."""

from collections import deque
from collections.abc import Collection, Sequence
from enum import Enum, auto
from itertools import accumulate, takewhile

from tallybayes.spec import Spec
from tallybayes.wire.entries import Decoder, Entry, Message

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
