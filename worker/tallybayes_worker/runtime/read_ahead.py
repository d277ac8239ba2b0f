"""A fast path: under a backlog, a trainer reads its next entries in its commit's round trip.

Without it the scheduler reads them between batches, and nothing else changes. All of it is here
and in `safe_count.lua`.
"""

from collections import deque
from typing import Any

from tallybayes.store.script import Command, Script
from tallybayes.store.streams import ALIVE_MS, READ_BYTES, GroupConsumer, read_entries
from tallybayes_worker.runtime.handle import ModelHandle

_SAFE_COUNT = Script("safe_count", "clock", "groups", "sizes")
_SHORT_STREAM_BYTES = 32 * 2**20  # four entries of the largest size, which any read may meet
_COUNT_LASTS_S = 0.5


def safe_count(consumer: GroupConsumer, most: int) -> Command:
    """The reply is how many of the next entries are safe to read with no bound on their size."""
    return _SAFE_COUNT(
        consumer.store.keys(consumer.stream, "workers"),
        group=consumer.group,
        consumer=consumer.name,
        count=most,
        bytes=READ_BYTES,
        short_stream=_SHORT_STREAM_BYTES,
        alive_ms=ALIVE_MS,
    )


class ReadAhead:
    """Each read is followed by a look at the next entries' size, so the next can be a plain one.

    Where that look cannot tell, it is the slower read that bounds itself.
    """

    def __init__(self, model: ModelHandle) -> None:
        self._model = model
        self._recent: deque[int] = deque(maxlen=2)  # how many entries the last reads gave
        self._safe = 0, b"", 0.0  # the count, after which entry, and until when
        self._is_plain = False

    def commands(self, done: int) -> list[Command]:
        """To follow the commit of the first `done` entries. `receive` takes the replies."""
        model, buffer, consumer = self._model, self._model.buffer, self._model.consumer
        if not (done and (wanted := buffer.room(done))):
            return []
        look, (safe, after, until) = safe_count(consumer, 2 * buffer.batch_size), self._safe
        if after != buffer.entries[-1][0]:  # the scheduler has read since
            self._recent.extend((0, len(buffer.entries)))
            self._safe = safe, after, until = 0, buffer.entries[-1][0], 0.0
        # Each read is bounded in size, so keeping at most three bounds the buffer's.
        if len(buffer.entries) - done > sum(self._recent):
            return []
        if model.clock.now() >= until:
            safe = model.store.link.run(look)
        self._is_plain = safe > 0
        if self._is_plain:
            return [read_entries([consumer], count=min(safe, wanted)), look]
        return [consumer.read_new(min(wanted, buffer.max_batch)), look]

    def receive(self, reply: Any, safe: int) -> None:
        model = self._model
        entries, more = (reply[0][1] if reply else [], reply) if self._is_plain else reply
        model.receive(entries, more)
        self._recent.append(len(entries))
        self._safe = safe, model.buffer.entries[-1][0], model.clock.now() + _COUNT_LASTS_S
