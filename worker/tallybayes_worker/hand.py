"""The entries that a worker has read and not yet dealt with."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from tallybayes.spec import Spec
from tallybayes.wire.messages import Decoder, Entry, Message

_BATCH_VALUES = 200_000  # rows times features
_BATCH_BYTES = 2**21


@dataclass
class _Read:
    entries: list[Entry]
    messages: list[Message] = field(default_factory=list)  # of the first entries
    rows: int = 0  # in those messages
    size: int = 0


class Hand:
    """A batch never spans two reads, since another worker may hold the entries between them."""

    def __init__(self) -> None:
        self._reads: deque[_Read] = deque()
        self.suspects: Collection[bytes] = ()  # delivered so often that each must go alone

    def __len__(self) -> int:
        return len(self._reads)

    @property
    def first(self) -> Entry:
        return self._reads[0].entries[0]

    def configure(self, spec: Spec) -> None:
        self.decoder = Decoder(spec)
        self._max_rows = _BATCH_VALUES // len(spec.features)
        self._reads = deque(_Read(read.entries) for read in self._reads)

    def add(self, entries: list[Entry]) -> None:
        if entries:
            self._reads.append(_Read(entries))

    def clear(self) -> None:
        self._reads.clear()
        self.suspects = ()

    def batch(self, count: int) -> tuple[list[Message], float]:
        """As many of the first entries as fit in a batch, and how many such entries would."""
        read = self._decode(self._reads[0], count)
        fill = max(read.rows / self._max_rows, read.size / _BATCH_BYTES, 1e-9)
        return read.messages[:count], len(read.messages) / fill

    def reads_after(self, done: int) -> int:
        return len(self._reads) - (done == len(self._reads[0].entries))

    def decode_next(self, count: int) -> None:
        if len(self._reads) > 1:
            self._decode(self._reads[1], count)

    def drop(self, done: int) -> None:
        read = self._reads.popleft()
        if rest := read.entries[done:]:
            kept = read.messages[done:]
            rows, size = sum(len(m.rows) for m in kept), sum(m.size for m in kept)
            self._reads.appendleft(_Read(rest, kept, rows, size))

    def _decode(self, read: _Read, count: int) -> _Read:
        decode, suspects, messages = self.decoder.decode, self.suspects, read.messages
        rows, size, max_rows = read.rows, read.size, self._max_rows
        for entry in read.entries[len(messages) : count]:
            if rows >= max_rows or size >= _BATCH_BYTES or entry[0] in suspects:
                break
            messages.append(message := decode(entry))
            rows += len(message.rows)
            size += message.size
        read.rows, read.size = rows, size
        return read
