"""A batch's effect on ids: read their records, apply the rules, and defer what must wait."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.rows.history import Version
from tallybayes.rows.ids import IdLedger, Operation
from tallybayes.spec import seconds
from tallybayes.store.rows import DeferredEvent, Records, pack_learned, versions_of
from tallybayes.values import quote
from tallybayes.wire.dead_letters import pack_row
from tallybayes.wire.entries import sent_ms
from tallybayes_worker.handlers.history_keeping import keep_versions
from tallybayes_worker.handlers.training_batch import TrainingBatch
from tallybayes_worker.handlers.waiting_requests import WaitingRequests
from tallybayes_worker.runtime.handle import ModelHandle


@dataclass(frozen=True)
class Origin:
    """Where a batch's messages come from, if they are not the stream's next entries."""

    # By entry and row.
    retried: Mapping[tuple[bytes, int], DeferredEvent] = field(default_factory=dict)
    by_default: bool = False


def settle_ids(
    batch: TrainingBatch,
    model: ModelHandle,
    schema: Schema,
    requests: WaitingRequests,
    origin: Origin,
) -> None:
    """Fill in the batch's commit."""
    rows, change, now_ms = batch.rows, batch.commit, model.now_ms
    known = (origin.retried.get((m.id, m.first_row)) for m in batch.messages)
    retried = list(filter(None, known)) if origin.retried else []
    owners = batch.messages_of_rows
    times = [e.sent_ms for e in retried] or [
        sent_ms(m.id, now_ms) or int(now_ms) for m in batch.messages
    ]
    sent = np.array(times, np.int64)[owners].tolist()
    forgets = np.array([message.forget for message in batch.messages], bool)[owners]
    needs_requests = bool((forgets | ~rows.has_features).any())
    if origin == Origin() and needs_requests:
        requests.refresh(schema.spec)
    records, versions = _stored(batch, model)
    records.bring_up_to_date(schema, model.classifier.state.class_rules)
    all_new = not (needs_requests or versions) and records == Records()

    # Deferred events are retried from the oldest on, so none of theirs stands before them.
    queue = _Queue(set() if retried else records.deferred, requests, schema, now_ms)
    ledger = IdLedger(
        model.classifier,
        records.learned,
        records.served,
        by_default=origin.by_default,
        in_history=versions,
    )
    if not (origin.by_default or all_new):
        ledger.must_wait = queue.must_wait
    change.update, rejected = ledger.settle(schema, rows, forgets.tolist(), sent)
    batch.reject(rejected)
    _record(batch, ledger, records)
    if schema.spec.history:
        keep_versions(batch, ledger, schema, versions, now_ms)

    if origin.by_default:  # also those that were rejected, or they would be due for ever
        change.consumed = records.served_bytes
        change.stats["defaulted"] = len(change.update.outcomes)

    waiting = batch.owners(ledger.deferred)
    if retried:
        staying = {at for at, _ in waiting}
        change.released = [event for at, event in enumerate(retried) if at not in staying]
        return
    for row, (at, offset) in zip(ledger.deferred, waiting, strict=True):
        message, id = batch.messages[at], rows.ids[row] or ""
        payload = pack_row(message, offset)
        change.deferred.append(
            DeferredEvent(message.id, offset, id, sent[row], message.forget, payload)
        )


def _stored(batch: TrainingBatch, model: ModelHandle) -> tuple[Records, dict[str, list[Version]]]:
    ids = batch.rows.ids.values
    records = Records.read(model.store, ids, model.now_ms)
    return records, versions_of(model.store, ids if model.classifier.spec.history else [])


class _Queue:
    """An operation waits for its own request, and for any earlier one on its id that waits."""

    def __init__(
        self, ids: set[str], requests: WaitingRequests, schema: Schema, now_ms: float
    ) -> None:
        self._ids = ids
        self._requests = requests
        self._spec = schema.spec
        self._expired_ms = now_ms - 1000 * seconds(schema.spec.remember)

    def must_wait(self, operation: Operation) -> bool:
        id = operation.id or ""
        if id in self._ids:
            return True
        if not (operation.needs_request and self._requests.holds(id, operation.sent_ms)):
            return False
        if operation.sent_ms < self._expired_ms:
            raise InputError(
                f"{self._spec.id_field}: no predictor took the request with the id {quote(id)} "
                f"within {self._spec.remember} (remember)",
                "unknown_id",
            )
        self._ids.add(id)
        return True


def _record(batch: TrainingBatch, ledger: IdLedger, records: Records) -> None:
    change, served = batch.commit, ledger.served_outcomes
    change.served_outcomes = served.tobytes()
    change.learned = dict(zip(ledger.written, pack_learned(ledger.written), strict=True))
    change.consumed = {key: records.served_bytes[key] for key in ledger.consumed}
    change.stats.update(
        ledger.effects,
        served_scored=len(served),
        served_correct=int(served["correct"].sum()),
        label_delay_ms=sum(ledger.delays_ms),
    )
