"""Rows for people to read: the review queue, and what is stored for one id.

The queue lists the ids whose answer asks for a label, and that have none. `lua/lib/review.lua`
keeps it true in every script that writes an id's records.
"""

import re
from collections import Counter
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tallybayes.errors import InputError
from tallybayes.learning import cutoff
from tallybayes.rows.history import show_time
from tallybayes.rows.records import Answer, Layout, Learned, Row
from tallybayes.spec import Spec
from tallybayes.store.catalog import migrate
from tallybayes.store.database import Store, read_meta
from tallybayes.store.rows import id_field, read_records, reindex, server_time_us
from tallybayes.values import quote

PAGE, LARGEST_PAGE = 50, 1000  # rows
PAGE_BYTES = 2**22
RESERVED_S = 60

Status = Literal["ok", "inconclusive", "untrained"]
_STATUSES: dict[str, Status] = {
    **dict.fromkeys(cutoff.OK, "ok"),
    **dict.fromkeys(cutoff.UNSURE + cutoff.PROBE, "inconclusive"),
    cutoff.UNTRAINED: "untrained",
}


class ServedAnswer(TypedDict):
    """As its caller saw it, with the likeliest classes. `status` is null if none was served."""

    label: str | None
    labels: NotRequired[list[str]]
    probabilities: dict[str, float]
    status: Status | None
    audit: bool
    served_at: str | None


class QueuedRow(ServedAnswer):
    """`cursor` leads to the rows after this one."""

    id: str
    row: dict[str, Any] | None
    cursor: str


class QueuePage(TypedDict):
    """The oldest rows that wait for a label. `cursor` is null on the last page."""

    waiting: int
    rows: list[QueuedRow]
    cursor: str | None
    reserved_seconds: NotRequired[int]


class StoredId(TypedDict):
    """`label` is the one that was learned, and `waiting` says that the id is in the queue."""

    id: str
    row: dict[str, Any] | None
    label: str | list[str] | None
    answer: ServedAnswer | None
    waiting: bool


def read_queue(
    store: Store,
    limit: int = PAGE,
    cursor: str | None = None,
    reviewer: str | None = None,
    id: str | None = None,
) -> QueuePage:
    """A reviewer gets rows that no other has reserved, and gives up those that it had."""
    if not (isinstance(limit, int) and 0 <= limit <= LARGEST_PAGE):
        raise InputError(f"limit must be from 0 to {LARGEST_PAGE:,}, and is {quote(limit)}")
    if not (after := re.fullmatch(r"(?:([0-9]{1,24})-((?:[0-9a-f]{2})+))?", str(cursor or ""))):
        raise InputError(f"cursor: {quote(cursor)} is none that the queue gave", "malformed")
    layout = _layout(store, migrate(store).spec)
    reindex(store)  # if a command that began it was cut short
    waiting, found, more = store.run_script(
        "queue",
        [after[1], bytes.fromhex(after[2])] if cursor else [],
        [id] if id else [],
        limit=limit,
        bytes=PAGE_BYTES,
        reviewer=bool(reviewer) and str(reviewer).encode(errors="replace").hex(),
        reserved_s=RESERVED_S,
    )
    now_ms = server_time_us(store) / 1000
    page = QueuePage(waiting=waiting, rows=[], cursor=None)
    for name, time, record in found:
        served, place = layout.unpack_served(record, now_ms), f"{time.decode()}-{name.hex()}"
        row, answer = _as_sent(layout, served.row), _shown(layout, served.answer)
        page["rows"].append({"id": name.decode(), "row": row, **answer, "cursor": place})
        page["cursor"] = place if more else None
    if reviewer:
        page["reserved_seconds"] = RESERVED_S
    return page


def read_id(store: Store, id: str | int) -> StoredId | None:
    """None if the id was never sent, or has expired or been forgotten."""
    layout, id = _layout(store, read_meta(store).spec), str(id)
    records, _ = read_records(store, layout, [id], server_time_us(store) / 1000, PAGE_BYTES)
    learned, served = records.learned.get(id, Learned()), records.served.get(id)
    if learned.label is None and not served:
        return None
    row = served.row if served and not learned.label else learned.row
    answer = served.answer if served else learned.answer
    return {
        "id": id,
        "row": _as_sent(layout, row),
        "label": layout.rules.written(learned.label) if learned.label else None,
        "answer": _shown(layout, answer) if answer and answer.status in _STATUSES else None,
        "waiting": store.call("ZSCORE", "review", id) is not None,
    }


def _layout(store: Store, spec: Spec) -> Layout:
    id_field(spec, store.model)
    return Layout(spec)


def _as_sent(layout: Layout, row: Row) -> dict[str, Any] | None:
    return layout.readable(row) if row.is_as_sent else None


def _shown(layout: Layout, answer: Answer) -> ServedAnswer:
    """Classes go by their present names, and retired ones are not offered."""
    shares, counted = Counter[str](), layout.rules.of_names.counted
    for label, share in (answer.probabilities or {}).items():
        if name := counted(label):
            shares.update({name: share})
    given = answer.label and layout.rules.written(answer.label)
    shown: ServedAnswer = {
        "label": None if layout.spec.multilabel else given,
        "probabilities": dict(shares.most_common()),
        "status": _STATUSES.get(answer.status),
        "audit": answer.status == cutoff.AUDITED,
        "served_at": show_time(1000 * answer.sent_ms) if answer.sent_ms else None,
    }
    if layout.spec.multilabel:
        shown["labels"] = sorted(given or (), key=lambda tag: -shares[tag])
    return shown
