"""The predictor: answer requests from the replica, and send the replies.

A few rows are scored one at a time in plain Python, and more together in NumPy. Both then share one
tail: `_track` decides what is kept of an answer, and `_reply` encodes it. In a worker of several
models a batch is worked out in slices, and the others take their turns in between.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints
from tallybayes.data.schema import CleanRow, Rejections
from tallybayes.errors import InputError, SetupError, Unavailable
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.cutoff import AUDITED, PROBE, RECENT, Returns, Sampler, log_odds
from tallybayes.learning.parent import ChildSchema
from tallybayes.learning.prediction import STATUSES, Answers, Prediction, likeliest
from tallybayes.rows.records import DROPPED, Answer, Layout, Row, Served
from tallybayes.store.streams import Reply, delivery
from tallybayes.wire.entries import Message, raw_columns, sent_ms
from tallybayes.wire.replies import TOO_LARGE, Explanations, encode
from tallybayes_worker.runtime.handle import ModelState
from tallybayes_worker.runtime.handler import Handler

_FEW_ROWS = 8  # up to here, plain Python is quicker than NumPy
_FEW_BYTES = 2**16
_BULKY_BYTES = 2**20  # such a reply is not copied again, here or on its way to Redis
_BATCH_PROBABILITIES = 500_000
_EXPLANATION_SIZE = 20  # beside a row's probabilities, roughly
_KEPT_CLASSES = 5  # whose probabilities stay with an id
_ERROR = "e"  # the first letter of that status
_ROWS_PER_LOOK = 32  # at how many labels come back
_SLICE_BYTES_PER_FEATURE = 512  # at least, since each feature has a fixed cost in every slice

Replies = Answers | Sequence[Prediction]
Steps = Iterator[None]  # work that may stop at any `yield`, and go on in a later turn
Score = Callable[[list[Message]], None]
Slices = Callable[[list[Message], Score], Steps]  # calls `Score` on all the rows, in order


@dataclass
class PredictionBatch:
    """The replies to some requests, once `steps` has run out. Nothing here does I/O."""

    classifier: OnlineClassifier
    schema: ChildSchema
    layout: Layout
    sampler: Sampler

    def __post_init__(self) -> None:
        self.replies: list[tuple[Message, Reply]] = []
        self.singles: list[tuple[CleanRow, Prediction]] = []
        self.parts: list[tuple[Batch, Answers]] = []
        self.unknown_fields: Counter[str] = Counter()
        self._spec, self._is_checked = self.schema.spec, self.schema.spec.checks_answers
        self._is_tracked = self._is_checked or bool(self._spec.id_field)
        # The claims of an answer with tags go with its served scores.
        self._claims_one = self._is_checked and not self._spec.multilabel
        self._explained: list[Batch] = []
        # By request: each row's id and then its record; a letter for each answer's status.
        self._records: dict[bytes, list[str | bytes]] = defaultdict(list)
        self._statuses: dict[bytes, list[str]] = defaultdict(list)

    def steps(self, requests: list[Message], oldest_ms: float, slices: Slices) -> Steps:
        """Answer as many of the first requests as fit, but drop those from before that time."""
        classifier, live, stale = self.classifier, [], []
        classes, room = self.schema.most_classes(classifier.classes), _BATCH_PROBABILITIES
        rows = size = 0
        for request in requests:
            if room < 0:
                break
            if request.token and (sent_ms(request.id, math.inf) or math.inf) < oldest_ms:
                stale.append(request)
                continue
            _check(request, classes)
            if request.error:
                error = Prediction("error", events=classifier.events, error=str(request.error))
                yield from self._reply(request, [error])
                continue
            live.append(request)
            count, size = len(request.rows), size + request.size
            rows += _FEW_ROWS + 1 if request.explain or request.shape == "packed" else count
            room -= count * classes * (_EXPLANATION_SIZE if request.explain else 1)
        if stale:
            yield from self._drop(stale, slices)
        if rows <= _FEW_ROWS and size <= _FEW_BYTES and (clean := self._parse_each(live)):
            for request, clean_rows in zip(live, clean, strict=True):
                yield from self._reply(request, self._score_each(request, clean_rows))
        elif live:
            yield from self._answer_together(live, slices)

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
                self._records[request.id] += id, self.layout.pack_served(request.id, served)

    # One row at a time.

    def _parse_each(self, requests: list[Message]) -> list[list[CleanRow]]:
        """Empty if a row is unusable: the other way knows how to fail it alone."""
        parse = self.schema.parse_one
        try:
            return [[parse(r.rows[at]) for at in range(len(r.rows))] for r in requests]
        except InputError:
            return []

    def _score_each(self, request: Message, rows: list[CleanRow]) -> list[Prediction]:
        answers = []
        for at, row in enumerate(rows):
            answer, scores = self.classifier.predict_one(row)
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
                sent = self.layout.row(self.schema.sent_one(request.rows[at], row), row.values)
            top = likeliest(answer.probabilities, _KEPT_CLASSES)
            kept = Answer(answer.label, answer.status[0], log_odds=odds, probabilities=top)
            letter = self._track(request, row.id, Served(sent, kept, scores))
            answer.audit = letter == AUDITED
            if letter == PROBE:
                answer.status = "inconclusive"
        return answers

    # Many rows together.

    def _answer_together(self, requests: list[Message], slices: Slices) -> Steps:
        yield from slices(requests, self._score_together)
        answers, stop = _joined([answers for _, answers in self.parts]), 0
        explanations = chain.from_iterable(map(self.classifier.explain, self._explained))
        for request in requests:
            start, stop = stop, stop + len(request.rows)
            wanted = explanations if request.explain else None
            yield from self._reply(request, answers.between(start, stop), wanted)

    def _parse(self, requests: list[Message]) -> tuple[Batch, Rejections, list[Row]]:
        """If any has an id, it also gives the rows as they were sent."""
        raw = raw_columns(requests, self.schema)
        batch, rejected = self.schema.clean(raw)
        return batch, rejected, self.layout.rows(raw, batch) if batch.ids.values else []

    def _score_together(self, requests: list[Message]) -> None:
        batch, rejected, sent = self._parse(requests)
        answers, scores = self.classifier.predict(batch)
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
        odds: Iterable[float] = repeat(0.0)
        if self._claims_one:
            odds = self._log_odds(answers.classes, answers.probabilities, answers.label.codes)
        tops = _likeliest(answers) if sent else repeat({})
        each = zip(answers.label.to_list(), answers.status.to_list(), odds, tops, strict=False)
        tracked = (
            Answer(label, (status or _ERROR)[0], log_odds=odds, probabilities=top)
            for label, status, odds, top in each
        )
        served = map(Served, sent or repeat(Row()), tracked, scores or repeat(b""))
        letters = list(map(self._track, _owners(requests), batch.ids.to_list(), served))
        if AUDITED in letters:
            answers.audit = DictionaryColumn.of([each == AUDITED or None for each in letters])
        if PROBE in letters:
            answers.status.codes[np.array(letters) == PROBE] = STATUSES.index("inconclusive")

    # The tail.

    def _log_odds(self, shown: list[str], probabilities: Floats, answers: Ints) -> list[float]:
        classes = [*map(self._spec.fold, shown)] if self._spec.positive else shown
        claims = self.classifier.decision.claims(answers, classes)
        odds: list[float] = log_odds(probabilities.T, claims).tolist()
        return odds

    def _track(self, request: Message, id: str | None, served: Served) -> str:
        """Keep an answer's status, and its record if it has an id. Returns its letter."""
        answer, sampler = served.answer, self.sampler
        if not request.keep or answer.status == _ERROR:
            return ""
        if self._is_checked:
            place = len(self._statuses[request.id])
            letter = sampler.letter(answer.status, answer.label, id, (request.id, place))
            self._statuses[request.id].append(letter)
            answer = answer._replace(status=letter, weight=sampler.weight(letter), place=place)
            served = Served(served.row, answer, served.scores)
        if id:
            self._records[request.id] += id, self.layout.pack_served(request.id, served)
        return answer.status

    def _reply(self, request: Message, answers: Replies, why: Explanations | None = None) -> Steps:
        joined = bytearray()
        for piece in encode(request, answers, why):
            joined += piece
            yield
        body = memoryview(joined) if len(joined) > _BULKY_BYTES else bytes(joined)
        records, statuses = self._records.get(request.id, ()), self._statuses.get(request.id, ())
        reply = Reply(request.id, request.token, body, records, "".join(statuses))
        self.replies.append((request, reply))


class Predictor(Handler):
    role = "predictor"
    stream = "requests"
    _returns, _rows_since_look = Returns(), _ROWS_PER_LOOK
    _may_slice = True
    _unfinished: tuple[PredictionBatch, Steps] | None = None
    _slice_bytes = 0.0  # of requests, that took about one turn's time to score

    def handle(self) -> int:
        work, self._unfinished = self._unfinished, None
        if work and self.state is ModelState.SLICING:
            self.end_slices()
            return self._advance(*work)
        return self.next_batch(self.buffer.batch_size) if self.buffer.entries else 0

    def carry_out(self, messages: list[Message]) -> int:
        if self.shares_worker and self._may_slice and not self.buffer.suspects:
            return self._advance(*self._begin(messages, self._in_slices))
        return self.finish(self.isolate(self.prepare, messages))

    def prepare(self, messages: list[Message]) -> PredictionBatch:
        batch, steps = self._begin(messages, _at_once)
        for _ in steps:
            pass
        return batch

    def finish(self, batch: PredictionBatch) -> int:
        meters, now_ms, replies = self.meters, self.now_ms, []
        for request, reply in batch.replies:
            replies.append(reply)
            meters.ignored += len(request.ignored_fields)
            if not reply.body:
                meters.outcomes["dropped"] += max(len(request.rows), 1)
                continue
            if sent := sent_ms(request.id, now_ms):
                meters.seconds.observe(max(now_ms - sent, 0) / 1000)
            if request.error:
                meters.outcomes["error"] += 1
        for row, answer in batch.singles:
            meters.count_one(row, answer, self.schema.enabled)
        for rows, answers in batch.parts:
            meters.count_many(rows, answers)
        self.outbox.append(delivery(self.store, self.schema.spec, replies, batch.unknown_fields))
        self.buffer.drop(len(replies))
        self._may_slice = True
        return len(replies)

    def _begin(self, requests: list[Message], slices: Slices) -> tuple[PredictionBatch, Steps]:
        spec = self.schema.spec
        if spec.precision:
            self._rows_since_look += sum(len(request.rows) for request in requests)
            if self._rows_since_look >= _ROWS_PER_LOOK:
                counts = self.store.call("HMGET", "stats", *RECENT)
                self._returns, self._rows_since_look = Returns(*(int(n or 0) for n in counts)), 0
        sampler = Sampler(spec, self._returns)
        batch = PredictionBatch(self.classifier, self.schema, self.layout, sampler)
        return batch, batch.steps(requests, self.now_ms - 1000 * self.settings.drop_after, slices)

    def _advance(self, batch: PredictionBatch, steps: Steps) -> int:
        """Go on for one turn's time."""
        deadline = self.now() + self.tuning.answer_slice_s
        try:
            for _ in steps:
                if self.now() >= deadline:
                    self._unfinished = batch, steps
                    self.begin_slices()
                    return 0
        except (SetupError, Unavailable):  # of its encoder
            raise
        except Exception:  # it is done again in one go, where the error can be blamed on a row
            self._may_slice = False
            return 0
        return self.finish(batch)

    def _in_slices(self, requests: list[Message], score: Score) -> Steps:
        """A row's cost varies a thousandfold between models, so slices are sized by the clock."""
        least = _SLICE_BYTES_PER_FEATURE * len(self.schema.features)
        slice_s = self.tuning.answer_slice_s
        waiting, start = requests[::-1], 0  # the row to start from, in the first that waits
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
            started = self.now()
            score(pieces)
            if (taken := self.now() - started) > slice_s or size >= most:
                self._slice_bytes = min(size * slice_s / max(taken, 1e-6), 4 * most)
            yield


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
