"""The predictor: answer requests from the replica, and send the replies.

A few rows are scored one at a time in plain Python, and more together in NumPy. Both then share one
tail: `_track` decides what is kept of an answer, and `_reply` encodes it. In a worker of several
models a batch is worked out in slices, and the others take their turns in between.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints
from tallybayes.data.schema import CleanRow, Rejections
from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError, SetupError, Unavailable
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.cutoff import AUDITED, PROBE, RECENT, Returns, Sampler, log_odds
from tallybayes.learning.parent import ChildSchema, Parent
from tallybayes.learning.prediction import STATUSES, Answers, Prediction, likeliest
from tallybayes.rows.records import DROPPED, Answer, Layout, Row, Served
from tallybayes.spec import Spec
from tallybayes.store.streams import Reply, delivery
from tallybayes.wire.entries import Message, raw_columns, sent_ms
from tallybayes.wire.replies import TOO_LARGE, Explanations, encode
from tallybayes_worker.runtime.handle import ModelHandle, ModelState
from tallybayes_worker.runtime.handler import Handler, Outcome

_FEW_ROWS = 8  # up to here, plain Python is quicker than NumPy
_FEW_BYTES = 2**16
_BULKY_BYTES = 2**20  # such a reply is not copied again, here or on its way to Redis
_BATCH_PROBABILITIES = 500_000
_EXPLANATION_SIZE = 20  # beside a row's probabilities, roughly
_KEPT_CLASSES = 5  # whose probabilities stay with an id
_ROWS_PER_LOOK = 32  # at how many labels come back
_SLICE_BYTES_PER_FEATURE = 512  # at least, since each feature has a fixed cost in every slice

Steps = Iterator[None]  # work that may stop at any `yield`, and go on in a later turn
Score = Callable[[list[Message]], None]
Slices = Callable[[list[Message], Score], Steps]  # calls `Score` on all the rows, in order


class Scored(NamedTuple):
    """What the tail needs to know of one row, whichever way it was scored."""

    id: str | None
    status: str | None
    label: str | None
    log_odds: float
    scores: bytes
    sent: Row  # these two matter only if it has an id
    probabilities: dict[str, float]


class PredictionBatch:
    """The replies to some requests, once `steps` has run out. Nothing here does I/O."""

    def __init__(
        self,
        classifier: OnlineClassifier,
        schema: ChildSchema,
        layout: Layout,
        live: list[Message],
        stale: list[Message],
        sampler: Sampler,
        slices: Slices,
    ) -> None:
        self.replies: list[tuple[Message, Reply]] = []
        self.singles: list[tuple[CleanRow, Prediction]] = []
        self.parts: list[tuple[Batch, Answers]] = []
        self._classifier, self._schema, self._spec = classifier, schema, schema.spec
        self.unknown_fields = Counter[str]()
        self._layout = layout
        self._is_tracked = bool(self._spec.id_field or self._spec.checks_answers)
        self._sampler = sampler
        # The claims of an answer with tags go with its served scores.
        self._claims_one = self._spec.checks_answers and not self._spec.multilabel
        self._explained: list[Batch] = []
        # By request: each row's id and then its record; a letter for each answer's status.
        self._records: dict[bytes, list[str | bytes]] = defaultdict(list)
        self._statuses: dict[bytes, list[str]] = defaultdict(list)
        self.steps = self._answer(live, stale, slices)

    def _answer(self, requests: list[Message], stale: list[Message], slices: Slices) -> Steps:
        if stale:
            yield from self._drop(stale, slices)
        classifier, live = self._classifier, []
        rows = size = 0
        for request in requests:
            _check(request, self._schema.most_classes(classifier.classes))
            if request.error:
                error = Prediction("error", events=classifier.events, error=str(request.error))
                yield from self._reply(request, [error])
            else:
                live.append(request)
                rows += _FEW_ROWS + 1 if _needs_columns(request) else len(request.rows)
                size += request.size
        if rows <= _FEW_ROWS and size <= _FEW_BYTES and (clean := self._parse_each(live)):
            for request, clean_rows in zip(live, clean, strict=True):
                yield from self._reply(request, self._score_each(request, clean_rows))
        elif live:
            yield from slices(live, self._score_together)
            answers, stop = _joined([answers for _, answers in self.parts]), 0
            explanations = (e for part in self._explained for e in classifier.explain(part))
            for request in live:
                start, stop = stop, stop + len(request.rows)
                wanted = explanations if request.explain else None
                yield from self._reply(request, answers.between(start, stop), wanted)

    def _drop(self, requests: list[Message], slices: Slices) -> Steps:
        """Their callers have gone. The labels may yet come, so the features are kept."""
        if self._spec.id_field:
            yield from slices([r for r in requests if r.keep and not r.op], self._keep_features)
        self.replies += [(r, Reply(r.id, r.token, b"", self._records[r.id])) for r in requests]

    def _keep_features(self, requests: list[Message]) -> None:
        batch, rejected, sent = self._parse(requests)
        rows = zip(_owners(requests), batch.ids.to_list(), sent, strict=False)
        for row, (request, id, values) in enumerate(rows):
            if id and row not in rejected:
                served = Served(values, Answer(None, DROPPED))
                self._records[request.id] += id, self._layout.pack_served(request.id, served)

    # One row at a time.

    def _parse_each(self, requests: list[Message]) -> list[list[CleanRow]]:
        """Empty if a row is unusable: the other way knows how to fail it alone."""
        parse = self._schema.parse_one
        try:
            return [[parse(r.rows[at]) for at in range(len(r.rows))] for r in requests]
        except InputError:
            return []

    def _score_each(self, request: Message, rows: list[CleanRow]) -> list[Prediction]:
        schema, answers = self._schema, []
        for at, row in enumerate(rows):
            answer, scores = self._classifier.predict_one(row)
            answers.append(answer)
            self.singles.append((row, answer))
            if row.unknown and request.keep:
                self.unknown_fields.update(row.unknown)
            if not (self._is_tracked and request.keep):
                continue
            odds, sent = 0.0, Row()
            if self._claims_one:
                shown, shares = [*answer.probabilities], [*answer.probabilities.values()]
                code = MISSING if answer.label is None else shown.index(answer.label)
                (odds,) = self._log_odds(shown, np.array([shares]), np.array([code]))
            if row.id:
                sent = self._layout.row(schema.sent_one(request.rows[at], row), row.values)
            top = likeliest(answer.probabilities, _KEPT_CLASSES)
            scored = Scored(row.id, answer.status, answer.label, odds, scores, sent, top)
            letter = self._track(request, scored)
            answer.audit = letter == AUDITED
            if letter == PROBE:
                answer.status = "inconclusive"
        return answers

    # Many rows together.

    def _parse(self, requests: list[Message]) -> tuple[Batch, Rejections, list[Row]]:
        """If any has an id, it also gives the rows as they were sent."""
        raw = raw_columns(requests, self._schema)
        batch, rejected = self._schema.clean(raw)
        return batch, rejected, self._layout.rows(raw, batch) if batch.ids.values else []

    def _score_together(self, requests: list[Message]) -> None:
        batch, rejected, sent = self._parse(requests)
        answers, scores = self._classifier.predict(batch)
        answers.fail({row: str(error) for row, error in rejected.items()})
        self.parts.append((batch, answers))
        kept = np.repeat([r.keep for r in requests], [len(r.rows) for r in requests])
        self.unknown_fields.update((batch if kept.all() else batch.where(kept)).unknown_counts())
        if any(request.explain for request in requests):
            asked = np.array([request.explain for request in _owners(requests)], bool)
            if (explained := asked & answers.label.present).any():
                self._explained.append(batch.where(explained))
        if not self._is_tracked:
            return
        checked = self._claims_one
        rows = map(
            Scored,
            batch.ids.to_list(),
            answers.status.to_list(),
            answers.label.to_list(),
            self._log_odds(answers.classes, answers.probabilities, answers.label.codes)
            if checked
            else repeat(0.0),
            scores or repeat(b""),
            sent or repeat(Row()),
            _likeliest(answers) if sent else repeat({}),
        )
        letters = list(map(self._track, _owners(requests), rows))
        if AUDITED in letters:
            answers.audit = DictionaryColumn.of([each == AUDITED or None for each in letters])
        if PROBE in letters:
            answers.status.codes[np.array(letters) == PROBE] = STATUSES.index("inconclusive")

    # The tail.

    def _log_odds(self, shown: list[str], probabilities: Floats, answers: Ints) -> list[float]:
        classes = [*map(self._spec.fold, shown)] if self._spec.positive else shown
        claims = self._classifier.decision.claims(answers, classes)
        odds: list[float] = log_odds(probabilities.T, claims).tolist()
        return odds

    def _track(self, request: Message, row: Scored) -> str:
        """Keep an answer's status, and its record if it has an id. Returns its letter."""
        if not request.keep or row.status in (None, "error"):
            return ""
        answer = Answer(row.label, str(row.status)[0])
        if self._spec.checks_answers:
            place = len(self._statuses[request.id])
            letter = self._sampler.letter(answer.status, row.label, row.id, (request.id, place))
            self._statuses[request.id].append(letter)
            answer = Answer(row.label, letter, 0, row.log_odds, self._sampler.weight(letter), place)
        if row.id:
            served = Served(row.sent, answer._replace(probabilities=row.probabilities), row.scores)
            self._records[request.id] += row.id, self._layout.pack_served(request.id, served)
        return answer.status

    def _reply(
        self,
        request: Message,
        answers: Answers | Sequence[Prediction],
        explanations: Explanations | None = None,
    ) -> Steps:
        pieces, joined = encode(request, answers, explanations), bytearray()
        body: bytes | memoryview = next(pieces)
        for piece in pieces:
            joined += piece if joined else bytes(body) + piece
            yield
        if joined:
            body = memoryview(joined) if len(joined) > _BULKY_BYTES else bytes(joined)
        records, statuses = self._records.get(request.id, ()), self._statuses.get(request.id, ())
        reply = Reply(request.id, request.token, body, records, "".join(statuses))
        self.replies.append((request, reply))
        yield


class Predictor(Handler[PredictionBatch]):
    role = "predictor"
    stream = "requests"

    def __init__(self, model: ModelHandle) -> None:
        super().__init__(model)
        self._returns, self._rows_since_look = Returns(), _ROWS_PER_LOOK
        self._may_slice = True
        self._unfinished: PredictionBatch | None = None
        self._slice_bytes = 0.0  # of requests, that took about one turn's time to score

    def new_schema(self, spec: Spec, parent: Parent | None) -> ChildSchema:
        self._layout = Layout(spec, ENCODERS.embed_if_loaded)
        return ChildSchema(spec, parent, labelled=False, embed=ENCODERS.embed_if_loaded)

    def handle(self, others_wait: bool) -> Outcome:
        work, self._unfinished = self._unfinished, None
        if work:
            self._adopt_spec()
        if not (work and self.model.state is ModelState.SLICING):
            return super().handle(others_wait)
        outcome = self.finish(work)
        self.model.buffer.drop(outcome.done)
        return outcome

    def prepare(self, messages: list[Message]) -> PredictionBatch:
        """If it is to be done in slices, all the work is left to `finish`."""
        model, classifier, now_ms = self.model, self.model.classifier, self.model.now_ms
        oldest_ms, room = now_ms - model.settings.drop_after * 1000, _BATCH_PROBABILITIES
        live: list[Message] = []
        stale: list[Message] = []
        for request in messages:
            if room < 0:
                break
            if request.token and (sent_ms(request.id, now_ms) or now_ms) < oldest_ms:
                stale.append(request)
            else:
                live.append(request)
                size = self.schema.most_classes(classifier.classes) * (
                    _EXPLANATION_SIZE if request.explain else 1
                )
                room -= len(request.rows) * size
        sampler = Sampler(self.schema.spec, self._recent_returns(live))
        start = partial(
            PredictionBatch, classifier, self.schema, self._layout, live, stale, sampler
        )
        if self.shares_worker and self._may_slice and not model.buffer.suspects:
            return start(self._in_slices)
        work = start(_at_once)
        for _ in work.steps:
            pass
        return work

    def finish(self, work: PredictionBatch) -> Outcome:
        model = self.model
        if not self._advance(work):
            return Outcome()
        self._may_slice = True
        replies = [reply for _, reply in work.replies]
        model.outbox.append(delivery(model.store, self.schema.spec, replies, work.unknown_fields))
        self._measure(work)
        return Outcome(len(work.replies))

    def _recent_returns(self, requests: list[Message]) -> Returns:
        if self.schema.spec.precision:
            self._rows_since_look += sum(len(request.rows) for request in requests)
            if self._rows_since_look >= _ROWS_PER_LOOK:
                store = self.model.store
                counts = store.link.call("HMGET", store.key("stats"), *RECENT)
                self._returns, self._rows_since_look = Returns(*(int(n or 0) for n in counts)), 0
        return self._returns

    def _advance(self, work: PredictionBatch) -> bool:
        """Go on for one turn's time. Returns whether the replies are ready."""
        model, now = self.model, self.model.clock.now
        deadline = now() + model.tuning.answer_slice_s
        try:
            for _ in work.steps:
                if now() >= deadline:
                    self._unfinished = work
                    model.begin_slices()
                    return False
        except (SetupError, Unavailable):  # of its encoder
            model.end_slices()
            raise
        except Exception:  # it is done again in one go, where the error can be blamed on a row
            self._may_slice = False
            model.end_slices()
            return False
        model.end_slices()
        return True

    def _in_slices(self, requests: list[Message], score: Score) -> Steps:
        """A row's cost varies a thousandfold between models, so slices are sized by the clock."""
        now, slice_s = self.model.clock.now, self.model.tuning.answer_slice_s
        least, waiting = _SLICE_BYTES_PER_FEATURE * len(self.schema.features), requests[::-1]
        start = 0  # in the first of those that are waiting
        while waiting:
            most, size, pieces = max(self._slice_bytes, least), 0.0, []
            while waiting and size < most:
                rows = len((request := waiting[-1]).rows)
                row_bytes = 1 + request.size / max(rows, 1)
                stop = min(start + math.ceil((most - size) / row_bytes), rows)
                pieces.append(request.between(start, stop))
                size, start = size + (stop - start) * row_bytes, stop
                if stop == rows:
                    start = 0
                    waiting.pop()
            started = now()
            score(pieces)
            if (taken := now() - started) > slice_s or size >= most:
                self._slice_bytes = min(size * slice_s / max(taken, 1e-6), 4 * most)
            yield

    def _measure(self, work: PredictionBatch) -> None:
        meters, now_ms = self.model.meters, self.model.now_ms
        for request, reply in work.replies:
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
        for batch, answers in work.parts:
            meters.count_many(batch, answers)


def _check(request: Message, classes: int) -> None:
    """Fail a request whose reply would be too large, or that is no request."""
    rows = len(request.rows)
    if request.op:
        request.fail(InputError(f"_op: {request.op} belongs in the events stream", "malformed"))
    elif request.explain and rows > limits.EXPLAINED_ROWS:
        reason = f"explaining {rows:,} rows is over the limit of {limits.EXPLAINED_ROWS:,}"
        request.fail(InputError(reason, "limit"))
    elif rows * classes > limits.REPLY_PROBABILITIES:
        reason = f"{rows:,} rows of {classes:,} classes is {TOO_LARGE}"
        request.fail(InputError(reason, "limit"))


def _likeliest(answers: Answers) -> Iterator[dict[str, float]]:
    order = np.argsort(-answers.probabilities, axis=1, kind="stable")[:, :_KEPT_CLASSES]
    shares = np.take_along_axis(answers.probabilities, order, axis=1).tolist()
    return map(dict, map(zip, np.array(answers.classes, object)[order].tolist(), shares))


def _needs_columns(request: Message) -> bool:
    return request.explain or request.shape == "packed"


def _owners(requests: list[Message]) -> list[Message]:
    """The request of each row."""
    return [request for request in requests for _ in range(len(request.rows))]


def _at_once(requests: list[Message], score: Score) -> Steps:
    score(requests)
    yield


def _joined(parts: list[Answers]) -> Answers:
    if len(parts) == 1:
        return parts[0]
    columns = {name: [getattr(part, name) for part in parts] for name in Answers.COLUMNS}
    return replace(
        parts[0],
        probabilities=np.concatenate([part.probabilities for part in parts]),
        **{name: pieces[0].concat(pieces) for name, pieces in columns.items()},
    )
