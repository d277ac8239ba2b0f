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
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tallybayes.learning.outcomes import OUTCOME, window_size
from tallybayes.rows.ids import DeferredEvent, Effects
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import PARTS
from tallybayes.spec import Spec
from tallybayes.store.connection import Argument, Command
from tallybayes.store.database import Store, new_token
from tallybayes.store.replica import Replica
from tallybayes.store.rows import history_limits, retention
from tallybayes.store.streams import unknown_field_options
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import TRACE_RECORDS, DeadLetter, TracedRejection, trace_records

DEAD_LETTERS = 10_000
# A commit's size is measured in cells. These take Redis about as long as one cell does.
RECORD_CELLS = 50  # an id's record, a dead letter or a deferred event
CELL_BYTES = 14
REFUSALS = ("spec", "pending", "order", "classes", "held", "slice")  # the verdicts other than "ok"

_TYPES = {"changes": "stream", "dead": "stream", "hold": "hash", "review": "zset"} | {
    name: part.type for name, part in PARTS.items() if name not in ("checkpoint", "segments")
}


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
class Commit(Effects):
    entries: list[bytes] = field(default_factory=list)
    pending: Pending | None = None  # if known; `entries` are the first of them
    slice: Slice | None = None  # if there is one entry, and this is only a part of it
    letters: list[DeadLetter] = field(default_factory=list)
    rejections: list[TracedRejection] = field(default_factory=list)  # all; letters are capped
    unknown_fields: Counter[str] = field(default_factory=Counter)  # rows, by name
    deferred: list[DeferredEvent] = field(default_factory=list)
    released: list[DeferredEvent] = field(default_factory=list)  # no longer deferred
    prunes: bool = False  # `update.removed` is what the replica holds, so that must be current
    history_edits: dict[str, bytes] = field(default_factory=dict)  # whole, to stay where they are
    holder: str = ""  # of the hold, if this is a repair's commit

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
        classes, window = Counter(added.classes), window_size(spec)
        classes.subtract(removed.classes)
        deferred = {event.name: codec.pack(event) for event in self.deferred}
        deferred |= {event.name: b"" for event in self.released}
        waiting = Counter(event.id for event in self.deferred)
        waiting.subtract(event.id for event in self.released)
        maps: list[Mapping[str, Argument]] = [added.parameters, self.learned, self.consumed]
        maps += self.reopened, self.history, self.history_edits, deferred, waiting
        return store.script(
            "commit",
            self.entries,
            [checkpoint.pack_delta(added, removed)] if added or removed or ordered else [],
            [self.update.window[-window:].tobytes(), self.served_outcomes],
            self.unscored,
            *([*items] for each in maps for items in (each, each.values())),
            trace_records(self.rejections),
            *(letter.fields() for letter in self.letters),
            keys=_TYPES,
            types=_TYPES,
            revision=replica.revision,
            head=ordered and replica.head,
            token=new_token(),
            holder=self.holder or False,
            pending=self.pending._asdict() if self.pending else False,
            slice=[item or 0 for item in self.slice] if self.slice else False,
            classes=[(name, n, added.names.get(name, name)) for name, n in classes.items() if n],
            max_classes=spec.max_classes + spec.multilabel,
            stats={name: n for name, n in self.stats.items() if n},
            outcome_bytes=OUTCOME.itemsize,
            window=window,
            dead_letters=DEAD_LETTERS,
            trace_records=TRACE_RECORDS,
            **retention(spec),
            **history_limits(spec),
            **(unknown_field_options(self.unknown_fields) if self.unknown_fields else {}),
        )


def read_slices(store: Store) -> dict[bytes, int]:
    """The entries that are committed in part, each with how many of its rows are."""
    progress = json.loads(store.call("HGET", "meta", "progress_trainers") or "{}")
    return {entry.encode(): rows for entry, rows in progress.get("slices", {}).items()}


def in_stream_order(spec: Spec) -> bool:
    return bool(spec.id_field or spec.adaptive or spec.checks_answers)
