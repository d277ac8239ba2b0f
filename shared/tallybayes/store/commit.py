"""The commit: the one place where learning is stored.

Invariant: an event is acknowledged if and only if its effects are stored, because one script does
both, and only while the whole batch is still pending.

- A crash before the script leaves the batch pending, and a peer claims it.
- A crash after it, or a lost reply, leaves nothing pending: a second try is refused.
- Two trainers that hold the same entry race, and the loser is refused.
- If Redis loses the script's writes it loses the acknowledgement too, and the batch comes again.
- A heavy entry is committed in slices of rows. Each must start where the last one stopped, and the
  last acknowledges the entry.
- If the group is destroyed or rewound, the model's own record of its progress refuses the repeats.

A model with ids, checked answers or adaptive mode depends on order, so its commits also go in
stream order: the batch must be the oldest pending, and nothing may have been committed since it was
worked out.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tallybayes.learning.classifier import ModelUpdate
from tallybayes.learning.outcomes import OUTCOME, window_size
from tallybayes.rows.ids import DeferredEvent
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import PARTS, Merge
from tallybayes.spec import Spec
from tallybayes.store.connection import Argument, Command
from tallybayes.store.database import Store, new_token
from tallybayes.store.replica import Replica
from tallybayes.store.rows import history_limits, retention
from tallybayes.store.streams import unknown_field_options
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import TRACE_RECORDS, DeadLetter, TracedRejection, trace_records
from tallybayes.wire.entries import position

DEAD_LETTERS = 10_000
# A commit's size is measured in cells. These take Redis about as long as one cell does.
RECORD_CELLS = 50  # an id's record, a dead letter or a deferred event
CELL_BYTES = 14
REFUSALS = ("spec", "pending", "order", "classes", "held", "slice")  # the verdicts other than "ok"

_TYPES = {"changes": "stream", "dead": "stream", "hold": "hash", "review": "zset"} | {
    name: part.type for name, part in PARTS.items() if name not in ("checkpoint", "segments")
}


class _Change(NamedTuple):
    """Values for one stored part. An empty value deletes its field."""

    part: str
    values: Mapping[Any, Argument]
    merge: Merge | None = None  # if not the part's usual rule


class Pending(NamedTuple):
    """All that a consumer has read and not acknowledged."""

    consumer: str
    total: int
    last: str


class Slice(NamedTuple):
    """The rows of one entry that a commit has."""

    start: int
    stop: int | None  # None if they reach its end
    consumer: str


@dataclass
class Commit:
    entries: list[bytes] = field(default_factory=list)
    pending: Pending | None = None  # if known; `entries` are the first of them
    slice: Slice | None = None  # if there is one entry, and this is only a part of it
    update: ModelUpdate = field(default_factory=ModelUpdate)
    letters: list[DeadLetter] = field(default_factory=list)
    rejections: list[TracedRejection] = field(
        default_factory=list
    )  # all, though letters are capped
    stats: Counter[str] = field(default_factory=Counter)
    unknown_fields: Counter[str] = field(default_factory=Counter)  # rows, by name
    served_outcomes: bytes = b""
    learned: dict[str, bytes] = field(default_factory=dict)
    consumed: dict[str, bytes] = field(default_factory=dict)  # served records, as they were read
    reopened: dict[str, bytes] = field(default_factory=dict)  # stored unless a request has come
    unscored: list[bytes] = field(default_factory=list)  # the keys of served outcomes
    deferred: list[DeferredEvent] = field(default_factory=list)
    released: list[DeferredEvent] = field(default_factory=list)  # no longer deferred
    prunes: bool = False  # `update.removed` is what the replica holds, so that must be current
    history: dict[str, bytes] = field(default_factory=dict)  # records, which the script stamps
    history_edits: dict[str, bytes] = field(default_factory=dict)  # whole, to stay where they are
    holder: str = ""  # of the hold, if this is a repair's commit
    token: str = field(default_factory=new_token)  # names it in the change log

    @property
    def cells(self) -> int:
        """The measure of how long it holds Redis."""
        values = [*self.learned.values(), *self.consumed.values(), *self.history.values()]
        values += [*self.reopened.values(), *self.unscored]
        values += [*self.history_edits.values(), *(event.payload for event in self.deferred)]
        records = len(values) + len(self.released) + self.stats["rejected"]
        size = sum(map(len, values)) + sum([len(letter.original) for letter in self.letters])
        counters = len(self.update.added) + len(self.update.removed)
        return counters + RECORD_CELLS * records + size // CELL_BYTES

    def command(self, store: Store, replica: Replica) -> Command:
        """Stores this commit, which was worked out from that replica. The reply is a verdict."""
        spec, added, removed = replica.classifier.spec, self.update.added, self.update.removed
        # Such a commit always moves the head, which then vouches for the ids' records too.
        ordered = bool(in_stream_order(spec) or self.holder or self.prunes)
        changes = [change for change in self._changes(spec) if change.values]
        classes = next((change.values for change in changes if change.part == "classes"), ())
        return store.script(
            "commit",
            self.entries,
            [checkpoint.pack_delta(added, removed)] if added or removed or ordered else [],
            [added.names.get(label, label) for label in classes],
            *([*items] for _, by_field, _ in changes for items in (by_field, by_field.values())),
            trace_records(self.rejections),
            *(letter.fields() for letter in self.letters),
            keys=_TYPES,
            revision=replica.revision,
            head=ordered and replica.head,
            erases=bool(self.stats["forgotten"]),
            holder=self.holder or False,
            pending=self.pending._asdict() if self.pending else False,
            slice={**self.slice._asdict(), "stop": self.slice.stop or False}
            if self.slice
            else False,
            max_classes=spec.max_classes + spec.multilabel,
            dead_letters=DEAD_LETTERS,
            trace_records=TRACE_RECORDS,
            types=_TYPES,
            changes=[{"part": c.part, "merge": c.merge or PARTS[c.part].merge} for c in changes],
            token=self.token,
            **retention(spec),
            **history_limits(spec),
            **(unknown_field_options(self.unknown_fields) if self.unknown_fields else {}),
        )

    def _changes(self, spec: Spec) -> Iterator[_Change]:
        classes = Counter(self.update.added.classes)
        classes.subtract(self.update.removed.classes)
        yield _Change("classes", {label: n for label, n in classes.items() if n})
        yield _Change("memory", self.update.added.parameters)
        yield _Change("stats", {name: n for name, n in self.stats.items() if n})
        yield _Change("served_window", dict.fromkeys(self.unscored, OUTCOME.itemsize), "strike")
        kept = window_size(spec) * OUTCOME.itemsize
        outcomes = self.update.window[-window_size(spec) :].tobytes()
        for part, data in ("window", outcomes), ("served_window", self.served_outcomes[-kept:]):
            yield _Change(part, {kept: data} if data else {})
        yield _Change("learned", self.learned)
        yield _Change("served", self.consumed)
        yield _Change("served", self.reopened, "fill")
        yield _Change("history", self.history)
        yield _Change("history", self.history_edits, "history_edit")
        gone = dict.fromkeys([event.name for event in self.released], "")
        yield _Change("deferred", {e.name: codec.pack(e) for e in self.deferred} | gone)
        order = {event.name: str(position(event.entry)[0]) for event in self.deferred}
        yield _Change("deferred_order", order | gone)
        ids = Counter(event.id for event in self.deferred)
        ids.subtract(event.id for event in self.released)
        yield _Change("deferred_ids", ids)


def read_slices(store: Store) -> dict[bytes, int]:
    """The entries that are committed in part, each with how many of its rows are."""
    progress = json.loads(store.link.call("HGET", store.key("meta"), "progress_trainers") or "{}")
    return {entry.encode(): rows for entry, rows in progress.get("slices", {}).items()}


def in_stream_order(spec: Spec) -> bool:
    return bool(spec.id_field or spec.adaptive or spec.checks_answers)
