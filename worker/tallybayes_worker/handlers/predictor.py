"""The predictor: answer requests from the replica, and send the replies."""

from tallybayes.data.schema import Schema
from tallybayes.spec import Spec
from tallybayes.store.delivery import delivery
from tallybayes.wire.entries import Message, sent_ms
from tallybayes_worker.handlers.answering import PredictionBatch
from tallybayes_worker.runtime.handler import Handler, Outcome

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
