"""A model's streams: their backlogs and workers, reading them, replies, and dead letters."""

import os
import re
import secrets
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from tallybayes.errors import InputError
from tallybayes.learning.cutoff import expected
from tallybayes.rows.history import show_time
from tallybayes.spec import FORMAT, Spec
from tallybayes.store.connection import Argument, BulkyCommand, Command, Script
from tallybayes.store.database import GROUPS, Store, read_meta
from tallybayes.store.rows import ID_KEYS, history_limits, retention
from tallybayes.values import quote
from tallybayes.wire.dead_letters import DeadLetter
from tallybayes.wire.entries import Position, pairs, position, sent_ms

Stream = Literal["events", "requests"]

ALIVE_MS = 5000  # since a worker's last heartbeat
READ_BYTES = 4 * 2**20
BLOCKING_COUNT = 4  # such a read is not bounded by size, so it takes few entries
KEPT_FIELDS = 50  # unknown ones; their set grows to twice that before it is cut back

_NAME_CHARS = 100  # of such a field
_COUNTED_ENTRIES = 5000  # at most, of a backlog whose length Redis has lost track of
_LETTER_PAGE = 20  # one can have 64 KiB
_MAX_FIELDS = 7000  # what Lua can pass to one command


# How far a group has come, and who works in it.


class Backlog(NamedTuple):
    now_ms: int
    unread: int
    pending: int
    oldest: bytes  # the first entry that is not acknowledged; empty if there is none
    behind: bytes  # another group that holds trimming back; empty if there is none
    last_read: bytes

    @staticmethod
    def command(store: Store, stream: Stream, exact: bool = False) -> Command:
        counted = {"count": _COUNTED_ENTRIES, "bytes": READ_BYTES} if exact else {}
        return store.script("backlog", keys=[stream], group=GROUPS[stream], **counted)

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
    return store.script("read", keys=[stream], count=count, bytes=READ_BYTES, after=after, **group)


def heartbeats(store: Store) -> Command:
    """Fetches what `live_workers` needs."""
    return ("ZRANGE", store.key("workers"), 0, -1, "WITHSCORES")


def alive(beats: list[bytes], now_ms: int) -> list[str]:
    """Each live worker's group and name."""
    return [name.decode() for name, ms in pairs(beats) if float(ms) >= now_ms - ALIVE_MS]


def live_workers(beats: list[bytes], stream: Stream, now_ms: int) -> int:
    return sum(name.startswith(GROUPS[stream]) for name in alive(beats, now_ms))


# A worker's commands.


def new_consumer_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}-v{FORMAT}"


class MaintenanceReport(NamedTuple):
    now_ms: int
    revision: bytes
    head: bytes
    claimed: int
    mended: int
    deferred: int
    defaults_due: int
    fold_until: int  # the position up to which the log is to be folded, or zero


class GroupConsumer:
    """The commands of one consumer in the `trainers` or `predictors` group of one model."""

    def __init__(self, store: Store, stream: Stream, name: str) -> None:
        self.store, self.stream, self.name = store, stream, name
        self.key, self.group = store.key(stream), GROUPS[stream]
        self._worker, self._reader = f"{self.group} {name}", {"group": self.group, "consumer": name}

    def read_new(self, count: int) -> Command:
        return bounded_read(self.store, self.stream, count, ">", **self._reader)

    def read_pending(self, count: int) -> list[Command]:
        """Read its unacknowledged entries again, and then how often each has been delivered."""
        again = bounded_read(self.store, self.stream, count, "0", **self._reader)
        return [again, (*self.pending(), "-", "+", count, self.name)]

    def pending(self) -> Command:
        """The group's count of pending entries, the oldest, the newest, and who has any."""
        return ("XPENDING", self.key, self.group)

    def oldest_pending(self, count: int) -> list[bytes]:
        return [entry[0] for entry in self.store.link.call(*self.pending(), "-", "+", count)]

    def maintenance(self, spec: Spec, **options: Any) -> Command:
        """It replies with a `MaintenanceReport`, or with nothing if the model is gone."""
        options |= self._reader | retention(spec) | history_limits(spec)
        return self.store.script("maintenance", keys=[self.stream], **options)

    def note_try(self, entry: bytes) -> int:
        """Count an attempt at one entry, in a place that outlives this process."""
        return int(self.store.run_script("try", tag=f"{self.stream} {entry.decode()}"))

    def clear_tries(self, entry: bytes) -> Command:
        return ("HDEL", self.store.key("tries"), f"{self.stream} {entry.decode()}")

    def pause(self, reason: str, seconds: int) -> Command:
        return self.store.script("pause", worker=self._worker, reason=reason, seconds=seconds)

    def resume(self) -> Command:
        return ("HDEL", self.store.key("paused"), self._worker)

    def leave(self) -> Command:
        return self.store.script("leave", keys=[self.stream], **self._reader)


def read_entries(
    consumers: Sequence[GroupConsumer], block_s: float = 0, count: int = BLOCKING_COUNT
) -> Command:
    """A plain read of their streams' new entries. They share a name, a group and a slot."""
    first, keys = consumers[0], [consumer.key for consumer in consumers]
    block: Command = ("BLOCK", max(int(block_s * 1000), 1)) if block_s > 0 else ()
    reader: Command = ("XREADGROUP", "GROUP", first.group, first.name, "COUNT", count, *block)
    return (*reader, "STREAMS", *keys, *">" * len(keys))


def pause_commands(store: Store) -> list[Command]:
    return [("HGETALL", store.key("paused")), ("TIME",)]


def describe_pauses(replies: list[Any]) -> dict[str, str]:
    """A clause for each role that has paused the model, from the replies to `pause_commands`."""
    flat, (now_s, _) = replies
    reasons = pause_reasons(flat, int(now_s) * 1000)
    return {role: f"its {role} has paused it: {reason}" for role, reason in reasons.items()}


def parent_problem(parent: Store) -> str:
    """Why that model's children must answer alone; empty if they need not."""
    reads = [("EXISTS", parent.key("meta")), *pause_commands(parent)]
    exists, *pauses = parent.link.pipeline(reads)
    return next(iter(describe_pauses(pauses).values()), "") if exists else "it is missing"


def pause_reasons(flat: list[bytes], now_ms: int) -> dict[str, str]:
    """Why each role has paused the model, from the fields and values of its `paused` hash."""
    reasons = {}
    for worker, record in pairs(flat):
        until_s, _, reason = record.decode().partition(" ")
        if int(until_s) * 1000 > now_ms:
            reasons[worker.decode().partition("s ")[0]] = reason
    return reasons


# Delivering replies. One script does that and acknowledges, so neither happens alone.


class Reply(NamedTuple):
    entry: bytes
    token: bytes  # empty for the `predictions` stream
    body: bytes | memoryview  # empty for a request that is too old to answer
    served: Sequence[str | bytes] = ()  # each row's id, then its record
    statuses: str = ""  # a `Served.status` for each row, where the spec has answers checked


def delivery(store: Store, spec: Spec, replies: Sequence[Reply], unknown: Counter[str]) -> Command:
    keys, options = store.keys("requests", "predictions"), retention(spec)
    lists: list[list[Argument]] = []
    for entry, token, body, served, statuses in replies:
        if token and body:
            keys.append(store.reply_key(token))
        position = 0 if not body else len(keys) if token else 2
        lists.append([entry, position, body, statuses, *served])  # type: ignore[list-item]
    if spec.id_field:
        keys += store.keys(*ID_KEYS)
    if spec.checks_answers:
        keys += store.keys("statuses", "stats")
        options |= {"window": spec.window, "expected": ord(expected(spec))}
    streams = any(not reply.token for reply in replies)
    script = _answer_script(bool(options), streams, bool(unknown))
    if unknown:
        keys.append(store.key("unknown_fields"))
        options |= unknown_field_options(unknown)
    command = script(keys, *lists, **options)
    return BulkyCommand(command) if any(type(r.body) is memoryview for r in replies) else command


@cache
def _answer_script(records: bool, streams: bool, unknown: bool) -> Script:
    """Each library adds to the time of every call, so it has only those that it needs."""
    wanted = {"served": records, "predictions": streams, "unknown_fields": unknown}
    return Script("answer", *filter(wanted.get, wanted))


def unknown_field_options(counts: Counter[str]) -> dict[str, Any]:
    """What a script needs to count the rows that have fields which the spec lacks."""
    commonest = {name[:_NAME_CHARS]: rows for name, rows in counts.most_common(KEPT_FIELDS)}
    return {"unknown_fields": commonest, "kept_fields": KEPT_FIELDS}


# Reading dead letters, and sending them again.


def _letters(store: Store, command: str, start: Argument, end: Argument) -> Iterator[DeadLetter]:
    while page := store.call(command, "dead", start, end, "COUNT", _LETTER_PAGE):
        yield from map(DeadLetter.read, page)
        start = b"(" + page[-1][0]


def dead_letters(store: Store) -> Iterator[DeadLetter]:
    """Those there now, oldest first. Any that arrive meanwhile are left out."""
    for newest, _ in store.call("XREVRANGE", "dead", "+", "-", "COUNT", 1):
        yield from _letters(store, "XRANGE", "-", newest)


def newest_letters(store: Store, limit: int, cursor: str | None) -> dict[str, Any]:
    """A page of them, which ends early if they are large."""
    if cursor and not re.fullmatch(r"[1-9][0-9]{0,17}-[0-9]{1,18}", cursor):
        raise InputError(f"cursor: {quote(cursor)} is none that the dead letters gave", "malformed")
    read_meta(store)
    count, rows, size = store.call("XLEN", "dead"), list[dict[str, Any]](), 0
    for letter in _letters(store, "XREVRANGE", f"({cursor}" if cursor else "+", "-"):
        if len(rows) == limit or size > READ_BYTES:
            return {"count": count, "rows": rows, "cursor": cursor}
        rows.append(letter.to_dict() | {"at": show_time(1000 * int(letter.id.partition("-")[0]))})
        cursor, size = letter.id, size + len(letter.original)
    return {"count": count, "rows": rows, "cursor": None}


def replay(store: Store) -> tuple[int, int]:
    """Move the letters back to `events`. Returns how many went, and how many were too cut to."""
    moved = kept = 0
    for letter in dead_letters(store):
        if 0 < len(fields := letter.as_event()) <= _MAX_FIELDS:
            moved += store.run_script("replay", [letter.id, *fields])
        else:
            kept += 1
    return moved, kept
