"""From requests to their replies, and the records that their ids keep. Nothing here does I/O."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn
from tallybayes.data.parsers import Rejections
from tallybayes.data.schema import CleanRow, RawColumns, Schema
from tallybayes.errors import InputError
from tallybayes.learning.classifier import Classifier
from tallybayes.learning.cutoff import is_audited, log_odds
from tallybayes.learning.prediction import Answers, Prediction
from tallybayes.rows.history import SentRows, named, pack_fields
from tallybayes.rows.ids import UNANSWERED, Served
from tallybayes.spec import Spec
from tallybayes.store.rows import pack_served
from tallybayes.store.streams import Reply, delivery
from tallybayes.wire.entries import Message, parse_messages, sent_ms
from tallybayes.wire.replies import encode_each, encode_many
from tallybayes_worker.runtime.handler import Handler, Outcome

_FEW_ROWS = 8  # up to here, plain Python is quicker than NumPy

Records = list[str | bytes]  # each row's id, then its record


@dataclass
class PredictionBatch:
    """The replies to some requests, and what the meters need to know of them."""

    classifier: Classifier
    schema: Schema
    requests: list[Message] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    singles: list[tuple[CleanRow, Prediction]] = field(default_factory=list)
    bulk: tuple[Batch, Answers] | None = None

    def answer(self, requests: list[Message]) -> None:
        for request in requests:
            _check(request, len(self.classifier.class_counts))
            if request.error:
                error = Prediction("error", events=self.classifier.events, error=str(request.error))
                self._reply(request, encode_each(request, [error]))
        live = [request for request in requests if not request.error]
        rows = sum([len(request.rows) for request in live])
        if rows <= _FEW_ROWS and not any(r.explain or r.shape == "packed" for r in live):
            with suppress(InputError):  # the other path knows how to fail one row alone
                self._answer_each(live)
                return
        self._answer_together(live)

    def drop(self, requests: list[Message]) -> None:
        """Their callers have gone. The labels may yet come, so the features are kept."""
        kept: dict[bytes, Records] = {request.id: [] for request in requests}
        if self.schema.spec.id_field:
            usable = [request for request in requests if request.keep and not request.forget]
            batch, rejected, sent = self._parse(usable)
            owners = [request.id for request in usable for _ in range(len(request.rows))]
            rows = zip(owners, batch.ids.to_list(), self.schema.flatten(batch), strict=True)
            for row, (entry, id, features) in enumerate(rows):
                if id and row not in rejected:
                    kept[entry] += (
                        id,
                        pack_served(entry, Served(0, features, UNANSWERED, sent=sent[row])),
                    )
        for request in requests:
            self._reply(request, b"", kept[request.id])

    def _answer_each(self, requests: list[Message]) -> None:
        schema, predict = self.schema, self.classifier.predict_one
        clean = [[schema.parse_one(r.rows[at]) for at in range(len(r.rows))] for r in requests]
        for request, rows in zip(requests, clean, strict=True):
            records: Records = []
            answers, statuses = [], ""
            for at, row in enumerate(rows):
                answer, scores = predict(row)
                answers.append(answer)
                self.singles.append((row, answer))
                status = self._status(request, answer.status, row.id)
                answer.audit, statuses = status == "a", statuses + status
                if row.id is not None and request.keep:
                    served = Served(0, schema.flatten_one(row.values), answer.label, scores, status)
                    if schema.spec.history:
                        sent = pack_fields(schema, schema.sent_one(request.rows[at]))
                        served = served._replace(sent=sent)
                    records += row.id, self._record(request, served, self._log_odds_of_one(answer))
            self._reply(request, encode_each(request, answers), records, statuses)

    def _answer_together(self, requests: list[Message]) -> None:
        batch, rejected, sent = self._parse(requests)
        answers, served_scores = self.classifier.predict(batch)
        answers.fail({row: str(error) for row, error in rejected.items()})
        self.bulk = batch, answers
        owners = (
            [request for request in requests for _ in range(len(request.rows))]
            if self._keeps_track
            else []
        )
        statuses = (
            "".join(map(self._status, owners, answers.status.to_list(), batch.ids.to_list()))
            if owners
            else ""
        )
        if "a" in statuses:
            answers.audit = DictionaryColumn.of([status == "a" or None for status in statuses])
        records = self._records(owners, batch, answers, served_scores, statuses, sent)

        stop = 0
        for request in requests:
            start, stop = stop, stop + len(request.rows)
            explanations = None
            if request.explain:
                answered = np.flatnonzero(answers.label.present[start:stop]) + start
                explanations = self.classifier.explain_each(batch.take(answered))
            body = encode_many(request, answers.between(start, stop), explanations)
            self._reply(request, body, records.get(request.id, ()), statuses[start:stop])

    def _parse(self, requests: list[Message]) -> tuple[Batch, Rejections, list[bytes]]:
        """Also gives each row's `Served.sent`."""
        schema, spec, raw = self.schema, self.schema.spec, list[RawColumns]()
        batch, rejected = parse_messages(requests, schema, raw)
        if not (spec.history and spec.id_field):
            return batch, rejected, [b""] * len(batch)
        rows = SentRows(spec, raw).rows(np.arange(len(batch)))
        return batch, rejected, [pack_fields(schema, named(spec, *row)) for row in rows]

    @property
    def _keeps_track(self) -> bool:
        return bool(self.schema.spec.id_field or self.schema.spec.checks_answers)

    def _status(self, request: Message, status: str | None, id: str | None) -> str:
        """The letter of `Served.status`."""
        share = self.schema.spec.audit
        if status == "ok" and share and id is not None and request.keep and is_audited(id, share):
            return "a"
        return (status or "error")[0]

    def _records(
        self,
        owners: list[Message],
        batch: Batch,
        answers: Answers,
        scores: list[bytes],
        statuses: str,
        sent: list[bytes],
    ) -> dict[bytes, Records]:
        records: dict[bytes, Records] = {}
        if not (rows := np.flatnonzero(batch.ids.present & ~answers.error.present).tolist()):
            return records
        features, ids, labels = (
            self.schema.flatten(batch),
            batch.ids.to_list(),
            answers.label.to_list(),
        )
        odds = [0.0] * len(batch)
        if self.schema.spec.checks_answers:
            claims = self.classifier.decision.claims(answers.label.codes, self.classifier.classes)
            odds = log_odds(answers.probabilities.T, claims).tolist()
        for row in rows:
            if (request := owners[row]).keep:
                served = Served(
                    0,
                    features[row],
                    labels[row],
                    scores[row] if scores else b"",
                    statuses[row],
                    sent=sent[row],
                )
                records.setdefault(request.id, []).extend(
                    (ids[row] or "", self._record(request, served, odds[row]))
                )
        return records

    def _log_odds_of_one(self, answer: Prediction) -> float:
        if not self.schema.spec.checks_answers:
            return 0.0
        shown = list(answer.probabilities)
        at = np.array([MISSING if answer.label is None else shown.index(answer.label)])
        claims = self.classifier.decision.claims(at, self.classifier.classes)
        return float(log_odds(np.array([*answer.probabilities.values()])[:, None], claims)[0])

    def _record(self, request: Message, served: Served, odds: float) -> bytes:
        """Under audit, the `ok` answers that are checked stand for those that are not."""
        spec = self.schema.spec
        if spec.checks_answers:
            weights = {"i": 1.0, "o": float(not spec.audit), "a": 1 / (spec.audit or 1)}
            served = served._replace(log_odds=odds, weight=weights.get(served.status, 0.0))
        return pack_served(request.id, served)

    def _reply(
        self,
        request: Message,
        body: bytes | memoryview,
        served: Sequence[str | bytes] = (),
        statuses: str = "",
    ) -> None:
        counted = (
            statuses.replace("e", "") if request.keep and self.schema.spec.checks_answers else ""
        )
        self.requests.append(request)
        self.replies.append(Reply(request.id, request.token, body, served, counted))


def _check(request: Message, classes: int) -> None:
    """Fail a request whose reply would be too large, or that is no request."""
    rows = len(request.rows)
    if request.forget:
        request.fail(InputError("_op: forget belongs in the events stream", "malformed"))
    elif request.explain and rows > limits.EXPLAINED_ROWS:
        reason = f"explaining {rows:,} rows is over the limit of {limits.EXPLAINED_ROWS:,}"
        request.fail(InputError(reason, "limit"))
    elif rows * classes > limits.REPLY_PROBABILITIES:
        reason = f"{rows:,} rows of {classes:,} classes is over the limit of "
        request.fail(InputError(f"{reason}{limits.REPLY_PROBABILITIES:,} probabilities", "limit"))


# The predictor: answer requests from the replica, and send the replies.


_BATCH_PROBABILITIES = 500_000
_EXPLANATION_SIZE = 20  # beside a row's probabilities, roughly


class Predictor(Handler[PredictionBatch]):
    role = "predictor"
    stream = "requests"
    batch_s = 0.015

    def new_schema(self, spec: Spec) -> Schema:
        return Schema(spec, labelled=False)

    def prepare(self, messages: list[Message]) -> PredictionBatch:
        classifier, now_ms = self.model.classifier, self.model.now_ms
        oldest_ms, room = now_ms - self.model.settings.drop_after * 1000, _BATCH_PROBABILITIES
        live: list[Message] = []
        stale: list[Message] = []
        for request in messages:
            if room < 0:
                break
            if request.token and (sent_ms(request.id, now_ms) or now_ms) < oldest_ms:
                stale.append(request)
            else:
                live.append(request)
                size = len(classifier.class_counts) * (_EXPLANATION_SIZE if request.explain else 1)
                room -= len(request.rows) * size
        work = PredictionBatch(classifier, self.schema)
        if stale:
            work.drop(stale)
        work.answer(live)
        return work

    def finish(self, work: PredictionBatch) -> Outcome:
        self.model.outbox.append(delivery(self.model.store, self.schema.spec, work.replies))
        self._measure(work)
        return Outcome(len(work.requests))

    def _measure(self, work: PredictionBatch) -> None:
        meters, now_ms = self.model.meters, self.model.now_ms
        for request, reply in zip(work.requests, work.replies, strict=True):
            meters.ignored += len(request.ignored_fields)
            if not reply.body:
                meters.outcomes["dropped"] += max(len(request.rows), 1)
                continue
            if sent := sent_ms(request.id, now_ms):
                meters.seconds.observe(max(now_ms - sent, 0) / 1000)
            if request.error:
                meters.outcomes["error"] += 1
        for row, answer in work.singles:
            meters.count_one(row, answer, self.schema.enabled)
        if work.bulk:
            meters.count_many(*work.bulk)
