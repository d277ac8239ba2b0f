"""Running a classifier over rows: test-then-train, late labels, a holdout, or two specs at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from tallybayes.data.columns import Batch, Floats, Ints, Mask
from tallybayes.data.schema import NO_LIMITS, Schema
from tallybayes.encoders import ENCODERS
from tallybayes.factory import SAMPLE_ROWS, fit_spec, new_classifier, without_ids
from tallybayes.features.text import without_encoders
from tallybayes.learning.classifier import ModelUpdate, OnlineClassifier, Watcher
from tallybayes.learning.cutoff import Check, CheckWindow, Label, log_odds
from tallybayes.learning.outcomes import Outcomes
from tallybayes.learning.parent import ChildSchema, Parent
from tallybayes.learning.state import ClassCodes
from tallybayes.learning.weights import WEIGHTS, read_weights
from tallybayes.repair.rebuild import Converter, Recount
from tallybayes.rows.history import Version
from tallybayes.spec import Spec
from tallybayes.values import ALL_ROWS, tags_of
from tallybayes_worker.evaluation.scoreboard import Scoreboard, new_scoreboard
from tallybayes_worker.tables.reader import Rejects, chunks
from tallybayes_worker.tables.records import Record

SIGNIFICANCE = 0.05


def sample_of(records: Iterable[Record], schema: Schema) -> Batch:
    """The first rows, on which bins and pairs are fitted."""
    schema = Schema(without_encoders(schema.spec), labelled=schema.labelled, limits=NO_LIMITS)
    rows = (record for record in records if not record.error)
    parts = [
        schema.parse([r.row for r in chunk]).batch for chunk in chunks(islice(rows, SAMPLE_ROWS))
    ]
    return Batch.concat(parts or [schema.parse([]).batch])


class Trial:
    """`model` is a spec to start from, fitted on `training`, or a classifier that has learned."""

    def __init__(
        self,
        model: Spec | OnlineClassifier,
        training: Iterable[Record] = (),
        positive: str | None = None,
        parent: Parent | None = None,
    ) -> None:
        spec = model if isinstance(model, Spec) else model.spec
        self._schema = ChildSchema(
            without_ids(spec), parent, labelled=True, limits=NO_LIMITS, embed=ENCODERS.embed
        )
        if isinstance(model, Spec):
            model = new_classifier(fit_spec(spec, sample_of(training, self._schema)))
        self.classifier = model
        # Of every class met, learned or not.
        self.names = {label: model.names.get(label, label) for label in model.classes}
        self._positive, self.parent = positive, parent
        self._runs, self._last_label = 0, ""

    def test_then_train(
        self, records: Iterable[Record], rejects: Rejects, delay: int
    ) -> Scoreboard:
        board = new_scoreboard(self.classifier.spec, self._positive)
        if delay:
            self._with_late_labels(board, self._training(records, rejects), delay)
        else:
            for batch in self._training(records, rejects):
                self.step(board, batch)
        return board

    def step(self, board: Scoreboard, batch: Batch) -> Outcomes:
        """Test, then train, on rows that have been screened."""
        self._commit(update := self._score(board, batch, learn=True))
        return update.outcomes

    def train(self, records: Iterable[Record], rejects: Rejects) -> None:
        for batch in self._training(records, rejects):
            self.classifier.learn(batch)

    def test(self, records: Iterable[Record], rejects: Rejects) -> Scoreboard:
        board = new_scoreboard(self.classifier.spec, self._positive)
        for batch in self._batches(records, rejects):
            self._score(board, batch, learn=False)
        return board

    @property
    def class_counts(self) -> dict[str, int]:
        """The rows learned of each class, under its name as written."""
        return {
            self.names[label]: n
            for label, n in self.classifier.class_counts.items()
            if label != ALL_ROWS
        }

    @property
    def sorted_by_class(self) -> bool:
        classes = len(self.classifier.class_counts)
        return 1 < self._runs <= 1.5 * classes and self.classifier.events >= 5 * self._runs

    def shown(self, board: Scoreboard) -> dict[str, str]:
        """`names`, and those of the parent's classes that were answered."""
        fold, answers = self._schema.spec.fold, board.answers
        theirs = self.parent.classes if self.parent else ()
        return {fold(name): name for name in theirs if fold(name) in answers} | self.names

    def _batches(self, records: Iterable[Record], rejects: Rejects) -> Iterator[Batch]:
        for chunk in chunks(records):
            if len(batch := rejects.screen(chunk, self._schema, self.classifier)):
                for label in self._classes(batch):
                    self.names.setdefault(self._schema.spec.fold(label), label)
                yield batch

    def _training(self, records: Iterable[Record], rejects: Rejects) -> Iterator[Batch]:
        for batch in self._batches(records, rejects):
            labels = batch.labels.map(self._schema.spec.fold)
            self._runs += int(np.count_nonzero(np.diff(labels.codes)))
            self._runs += labels[0] != self._last_label
            self._last_label = labels[-1] or ""
            yield batch

    def _score(self, board: Scoreboard, batch: Batch, learn: bool) -> ModelUpdate:
        learned, counted = np.full(len(batch), learn), np.ones(len(batch), bool)
        update = self.classifier.test_then_tally(batch, learned, watch=board.watch)
        board.add(update.window, self._codes(batch), self._trained(batch, learned), counted)
        return update

    def _codes(self, batch: Batch) -> ClassCodes:
        return self.classifier.codes_for(batch).including(
            map(self._schema.spec.fold, self._classes(batch))
        )

    def _classes(self, batch: Batch) -> Iterable[str]:
        labels = batch.labels.values
        return chain.from_iterable(map(tags_of, labels)) if self._schema.spec.multilabel else labels

    def _trained(self, batch: Batch, learned: Mask) -> Mask:
        """Which rows meet a model that knows two classes. Before that, no answer is `ok`."""
        known, trained = {*self.classifier.codes_for(batch)}, np.ones(len(batch), bool)
        for row in range(len(batch)):
            if len(known) >= 2:
                break
            trained[row] = False
            known |= {self._schema.spec.fold(batch.labels[row] or "")} if learned[row] else set()
        return trained

    def _commit(self, update: ModelUpdate) -> None:
        self.classifier.add(update.added)
        self.classifier.prune()

    def _with_late_labels(self, board: Scoreboard, batches: Iterable[Batch], delay: int) -> None:
        late, spec = LateLabels(self.classifier, delay), self.classifier.spec
        if spec.adaptive or spec.precision:  # they learn from an answer, so it must exist by then
            batches = chain.from_iterable(_pieces(batch, delay) for batch in batches)
        for batch in batches:
            both, learned = late.interleave(batch)
            trained = self._trained(both, learned)
            update = late.test_then_tally(both, learned, trained, board.watch)
            board.add(update.window, self._codes(both), trained, ~learned)
            self._commit(update)


def _pieces(batch: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(batch), size):
        yield batch.take(np.arange(start, min(start + size, len(batch))))


class LateLabels:
    """Each row goes through twice: to be answered, and `delay` rows later to be learned."""

    def __init__(self, classifier: OnlineClassifier, delay: int) -> None:
        self._classifier = classifier
        self._delay = delay
        self._waiting: deque[Batch] = deque()
        self._rows = 0  # that wait
        # What the service keeps of each answer until its label comes.
        self._served_scores: deque[bytes] = deque()
        self._checks: deque[Check] = deque()

    def interleave(self, batch: Batch) -> tuple[Batch, Mask]:
        """The new rows, with the labels that fall due among them, and which are the labels."""
        self._waiting.append(batch)
        due = max(self._rows + len(batch) - self._delay, 0)
        self._rows += len(batch) - due
        parts, left = [batch], due
        while left:
            first = self._waiting.popleft()
            if len(first) > left:
                self._waiting.appendleft(first.take(np.arange(left, len(first))))
            parts.append(first.take(np.arange(min(left, len(first)))))
            left -= len(parts[-1])
        turns = np.append(np.arange(len(batch)), np.arange(len(batch) - due, len(batch)))
        order = np.argsort(turns, kind="stable")
        return Batch.concat(parts).take(order), order >= len(batch)

    def test_then_tally(
        self, both: Batch, learned: Mask, trained: Mask, watch: Watcher
    ) -> ModelUpdate:
        kept, rows = self._served_scores, np.flatnonzero(learned).tolist()
        scores = [kept.popleft() if is_label and kept else b"" for is_label in learned.tolist()]
        window = CheckWindow(self._classifier.spec, self._classifier.parameters)
        window.labels = {r: Label("", served=self._checks.popleft()) for r in rows if self._checks}
        claims: list[Floats] = []

        def watch_claims(classes: list[str], truths: Ints, log_scores: Floats) -> None:
            watch(classes, truths, log_scores)
            claimed = self._classifier.decision.claims(log_scores.argmax(axis=0), classes)
            claims.append(np.array([log_odds(np.exp(log_scores), claimed), claimed == truths]))

        update = self._classifier.test_then_tally(both, learned, scores, watch_claims, window)
        self._served_scores += compress(update.served_scores, ~learned)
        if claims and self._classifier.spec.precision:
            odds, right = np.hstack(claims)
            accepted = trained & ~update.outcomes["inconclusive"] & self._is_claim(update)
            columns = odds, trained, right, accepted
            self._checks += compress(map(Check, *(c.tolist() for c in columns)), ~learned)
        return update

    def _is_claim(self, update: ModelUpdate) -> Mask:
        """With a positive class, only the answers that name it count toward the precision."""
        spec, answers = self._classifier.spec, update.outcomes["answer"]
        if not spec.positive:
            return np.ones(len(answers), bool)
        is_claim: Mask = answers == self._classifier.codes_after(update).get(
            spec.fold(spec.positive)
        )
        return is_claim


class Comparison:
    """Two specs on one history, row by row, and whether their difference is more than chance."""

    def __init__(self, live: Spec, challenger: Spec) -> None:
        self._live = _Replay(live, lambda version: version)
        self._challenger = _Replay(challenger, Converter(live, challenger))
        self._only_live = self._only_challenger = 0  # rows that just that one had right

    def add(self, versions: Sequence[Version]) -> None:
        (taken, right), (also_taken, also_right) = (
            replay.add(versions) for replay in (self._live, self._challenger)
        )
        self._only_live += int((right & also_taken & ~also_right).sum())
        self._only_challenger += int((also_right & taken & ~right).sum())

    @property
    def rows(self) -> int:
        """That the stricter of the two specs took."""
        return min(self._live.board.rows, self._challenger.board.rows)

    def report(self) -> dict[str, Any]:
        p_value = mcnemar(self._only_live, self._only_challenger)
        ahead = "challenger" if self._only_challenger > self._only_live else "live"
        return {
            "live": self._live.report(),
            "challenger": self._challenger.report(),
            "only_live_right": self._only_live,
            "only_challenger_right": self._only_challenger,
            "p_value": p_value,
            "better": ahead if p_value < SIGNIFICANCE else None,
        }


def mcnemar(one: int, other: int) -> float:
    """The exact two-sided p-value: how often a fair coin splits that many rows so unevenly."""
    n, k = one + other, np.arange(1, min(one, other) + 1)
    log_ways = np.append(0, np.log((n - k + 1) / k).cumsum())
    return min(2 * float(np.exp(log_ways - n * np.log(2)).sum()), 1.0)


class _Replay:
    def __init__(self, spec: Spec, convert: Callable[[Version], Version]) -> None:
        self._recount, self._convert, self._rejected = Recount(spec), convert, 0
        self._trial, self.board = Trial(self._recount.classifier), new_scoreboard(spec)

    def add(self, versions: Sequence[Version]) -> tuple[Mask, Mask]:
        """Which rows the spec took, and which it had right."""
        batch, taken, rejected = self._recount.screen(list(map(self._convert, versions)))
        self._rejected += len(rejected)
        right = np.zeros(len(versions), bool)
        if taken.any():
            right[taken] = self._trial.step(self.board, batch.where(taken))["correct"]
        return taken, right

    def report(self) -> dict[str, Any]:
        classifier = self._recount.classifier
        extra = {"rejected": self._rejected, "spec": classifier.spec.to_toml()}
        extra |= read_weights(classifier.spec, classifier.parameters.get(WEIGHTS, ""))
        return self.board.report(classifier.names) | extra
