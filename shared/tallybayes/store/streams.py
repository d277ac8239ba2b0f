"""The `events` and `requests` streams: how far their groups have come, and who works on them."""

import re
from typing import Literal, NamedTuple

from tallybayes.store.database import GROUPS, Store
from tallybayes.store.script import Command, Script
from tallybayes.wire.entries import Position, position, sent_ms

Stream = Literal["events", "requests"]

ALIVE_MS = 5000  # since a worker's last heartbeat

_BACKLOG = Script("backlog", "clock", "groups")
_READ = Script("read", "sizes")
_SURVEY = Script("survey", "clock", "groups", "sizes")
_READ_BYTES = 4 * 2**20
_SHORT_STREAM_BYTES = 32 * 2**20  # four entries of the largest size, which any read may meet


class Backlog(NamedTuple):
    now_ms: int
    unread: int
    pending: int
    oldest: bytes  # the first entry that is not acknowledged; empty if there is none
    behind: bytes  # another group that holds trimming back; empty if there is none
    last_read: bytes

    @staticmethod
    def command(store: Store, stream: Stream, exact: bool = False) -> Command:
        return _BACKLOG(store.keys(stream), group=GROUPS[stream], count=exact)

    @classmethod
    def read(cls, store: Store, stream: Stream, exact: bool = False) -> "Backlog":
        return cls(*store.link.run(cls.command(store, stream, exact)))

    @property
    def age_s(self) -> float:
        """Of the oldest entry; zero if there is none, or if its id tells no time."""
        sent = sent_ms(self.oldest, self.now_ms) if self.oldest else None
        return max(self.now_ms - sent, 0) / 1000 if sent else 0.0

    def has_passed(self, entry: Position) -> bool:
        """Whether that entry, and every one before it, is acknowledged."""
        return not self.oldest or position(self.oldest) > entry


def bounded_read(store: Store, stream: Stream, count: int, after: str, **group: str) -> Command:
    """Read a few megabytes at most. The reply is the entries, and whether more may be waiting."""
    return _READ(store.keys(stream), count=count, bytes=_READ_BYTES, after=after, **group)


def survey(store: Store, stream: Stream, count: int, **group: str) -> Command:
    """The reply is how many of the next entries are safe to read with no bound on their size."""
    return _SURVEY(
        store.keys(stream, "workers"),
        count=count,
        bytes=_READ_BYTES,
        short_stream=_SHORT_STREAM_BYTES,
        alive_ms=ALIVE_MS,
        **group,
    )


def heartbeats(store: Store) -> Command:
    """Fetches what `live_workers` needs."""
    return ("ZRANGE", store.key("workers"), 0, -1, "WITHSCORES")


def live_workers(beats: list[bytes], stream: Stream, now_ms: int) -> int:
    return sum(name.startswith(GROUPS[stream]) for name in _alive(beats, now_ms))


def _alive(beats: list[bytes], now_ms: int) -> list[str]:
    times = zip(beats[::2], map(float, beats[1::2]), strict=True)
    return [name.decode() for name, ms in times if ms >= now_ms - ALIVE_MS]


def workers_older_than(store: Store, format: int) -> list[str]:
    """The live workers that cannot read that format. A name ends in the newest one that it can."""
    names = _alive(store.link.run(heartbeats(store)), Backlog.read(store, "events").now_ms)
    return [n for n in names if int(m[1] if (m := re.search(r"-v(\d+)$", n)) else 1) < format]
