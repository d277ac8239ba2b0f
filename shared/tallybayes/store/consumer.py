"""The commands of one consumer in the `trainers` or `predictors` group of one model."""

import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallybayes.spec import FORMAT, Spec
from tallybayes.store.database import GROUPS, Store
from tallybayes.store.history import HISTORY_KEYS, history_limits
from tallybayes.store.records import ID_KEYS, retention
from tallybayes.store.script import Command, Script
from tallybayes.store.streams import Stream, bounded_read, survey

BLOCKING_COUNT = 4  # such a read is not bounded by size, so it takes few entries

_MAINTENANCE = Script(
    "maintenance", "clock", "groups", "progress", "defaults", "ids", "deferred", "history"
)
_MAINTAINED = (*ID_KEYS, *HISTORY_KEYS, "workers", "deferred_order")
_LEAVE = Script("leave", "groups")
_PAUSE = Script("pause", "clock")
_TRY = Script("try")


def new_consumer_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}-v{FORMAT}"


class Chores(NamedTuple):
    """The options of `maintenance.lua`."""

    reclaim_ms: int
    retain_ms: int
    lease_ms: int
    dead_after_ms: int
    claim: int = 1000


class MaintenanceReport(NamedTuple):
    now_ms: int
    revision: bytes
    head: bytes
    claimed: int
    mended: int
    deferred: int
    defaults_due: int


@dataclass(frozen=True)
class GroupConsumer:
    store: Store
    stream: Stream
    name: str

    @property
    def key(self) -> str:
        return self.store.key(self.stream)

    @property
    def group(self) -> str:
        return GROUPS[self.stream]

    def read_new(self, count: int) -> Command:
        return self._read(count, ">")

    def survey(self, count: int) -> Command:
        return survey(self.store, self.stream, count, group=self.group, consumer=self.name)

    def read_own(self, count: int) -> Command:
        """Read again what this consumer holds unacknowledged."""
        return self._read(count, "0")

    def deliveries(self, count: int) -> Command:
        """For each of its first entries: the id, this name, the idle time and the deliveries."""
        return ("XPENDING", self.key, self.group, "-", "+", count, self.name)

    def pending(self) -> Command:
        """The group's count of pending entries, the oldest, the newest, and who holds any."""
        return ("XPENDING", self.key, self.group)

    def oldest_pending(self, count: int) -> list[bytes]:
        return [held[0] for held in self.store.link.call(*self.pending(), "-", "+", count)]

    def maintenance(self, spec: Spec, revision: str, chores: Chores) -> Command:
        """It replies with a `MaintenanceReport`, or with nothing if the model is gone."""
        return _MAINTENANCE(
            self.store.keys(self.stream, *_MAINTAINED),
            group=self.group,
            consumer=self.name,
            revision=revision,
            **chores._asdict(),
            **retention(spec),
            **history_limits(spec),
        )

    def note_try(self, entry: bytes) -> int:
        """Count an attempt at one entry, in a place that outlives this process."""
        tries: int = self.store.link.run(_TRY(self.store.keys("tries"), tag=self._tag(entry)))
        return tries

    def clear_tries(self, entry: bytes) -> Command:
        return ("HDEL", self.store.key("tries"), self._tag(entry))

    def pause(self, reason: str, seconds: int) -> Command:
        keys = self.store.keys("paused", "meta")
        return _PAUSE(keys, worker=f"{self.group} {self.name}", reason=reason, seconds=seconds)

    def resume(self) -> Command:
        return ("HDEL", self.store.key("paused"), f"{self.group} {self.name}")

    def leave(self) -> Command:
        keys = self.store.keys(self.stream, "workers", "paused")
        return _LEAVE(keys, group=self.group, consumer=self.name)

    def _tag(self, entry: bytes) -> str:
        return f"{self.stream} {entry.decode()}"

    def _read(self, count: int, after: str) -> Command:
        reader = {"group": self.group, "consumer": self.name}
        return bounded_read(self.store, self.stream, count, after, **reader)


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


def pause_reasons(flat: list[bytes], now_ms: int) -> dict[str, str]:
    """Why each role has paused the model, from the fields and values of its `paused` hash."""
    reasons = {}
    for worker, record in zip(flat[::2], flat[1::2], strict=True):
        until_s, _, reason = record.decode().partition(" ")
        if int(until_s) * 1000 > now_ms:
            reasons[worker.decode().partition("s ")[0]] = reason
    return reasons
