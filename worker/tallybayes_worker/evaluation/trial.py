"""Running a classifier over rows: test-then-train, late labels, a holdout, or two specs at once."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from tallybayes.data.columns import Batch, Floats, Ints, Mask
from tallybayes.data.schema import NO_LIMITS, Schema
from tallybayes.encoders import ENCODERS
from tallybayes.factory import SAMPLE_ROWS, fit_spec, new_classifier, without_ids
from tallybayes.features.text import without_encoders
from tallybayes.learning.classifier import ModelUpdate, OnlineClassifier
from tallybayes.learning.cutoff import Check, CheckWindow, Label, log_odds
from tallybayes.learning.parent import ChildSchema, Parent
from tallybayes.learning.weights import WEIGHTS, read_weights
from tallybayes.repair.rebuild import Converter, Recount
from tallybayes.rows.history import Version
from tallybayes.spec import Spec
from tallybayes.values import ALL_ROWS, tags_of
from tallybayes_worker.evaluation.scoreboard import new_scoreboard
from tallybayes_worker.tables.reader import Rejects, chunks
from tallybayes_worker.tables.records import Record

SIGNIFICANCE = 0.05


def sample_of(records: Iterable[Record], schema: Schema) -> Batch:
    """The first rows, on which bins and pairs are fitted."""
    schema = Schema(without_encoders(schema.spec), labelled=schema.labelled, limits=NO_LIMITS)
    first = islice((record for record in records if not record.error), SAMPLE_ROWS)
    parts = [schema.parse([record.row for record in chunk]).batch for chunk in chunks(first)]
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
        self.classifier, self._positive, self._parent = model, positive, parent
        self._fold = spec.fold
        self.board, self.rejects = new_scoreboard(spec, positive), Rejects()
        self.extra: dict[str, Any] = {}  # for the report
        # Of every class met, learned or not.
        self.names = {label: model.names.get(label, label) for label in model.classes}
        self._runs, self._last_label = 0, ""  # a run is consecutive rows of one class

    def test_then_train(self, records: Iterable[Record], delay: int) -> None:
        if delay:
            self._with_late_labels(self._training(records), delay)
        else:
            for batch in self._training(records):
                self.step(batch)

    def train(self, records: Iterable[Record], then_score: bool) -> None:
        for batch in self._training(records):
            self.classifier.learn(batch)
        if then_score:
            self.test(records, Rejects())  # the bad rows are counted already
            self.extra |= {"train_rows": self.board.rows, "train_accuracy": self.board.accuracy}

    def test(self, records: Iterable[Record], rejects: Rejects) -> None:
        """On a new scoreboard, whose baseline answers the commonest class that was learned."""
        counts = self.classifier.class_counts
        self.board = new_scoreboard(self.classifier.spec, self._positive)
        self.board.majority = max(sorted(counts), key=counts.__getitem__, default=None)
        for batch in self._batches(records, rejects):
            self.step(batch, learn=False)

    def step(self, batch: Batch, learn: bool = True) -> Mask:
        """Test, then train, on rows that have been screened. Returns which it had right."""
        learned = np.full(len(batch), learn)
        update = self.classifier.test_then_tally(batch, learned, watch=self.board.watch)
        self._finish(batch, update, self._trained(batch, learned), np.ones(len(batch), bool), learn)
        return update.outcomes["correct"]

    @property
    def class_counts(self) -> dict[str, int]:
        """The rows learned of each class, under its name as written."""
        counts = self.classifier.class_counts
        return {self.names[label]: n for label, n in counts.items() if label != ALL_ROWS}

    @property
    def sorted_by_class(self) -> bool:
        classes = len(self.classifier.class_counts)
        return 1 < self._runs <= 1.5 * classes and self.classifier.events >= 5 * self._runs

    def report(self) -> dict[str, Any]:
        spec, weights = self.classifier.spec, self.classifier.parameters.get(WEIGHTS, "")
        parents = {self._fold(name): name for name in self._parent.classes} if self._parent else {}
        report = self.board.report(self.names, parents) | self.extra | read_weights(spec, weights)
        return report | {"rejected": self.rejects.count, "spec": spec.to_toml()}

    def _batches(self, records: Iterable[Record], rejects: Rejects) -> Iterator[Batch]:
        for chunk in chunks(records):
            if len(batch := rejects.screen(chunk, self._schema, self.classifier)):
                for label in self._classes(batch):
                    self.names.setdefault(self._fold(label), label)
                yield batch

    def _training(self, records: Iterable[Record]) -> Iterator[Batch]:
        for batch in self._batches(records, self.rejects):
            labels = batch.labels.map(self._fold)
            self._runs += int(np.count_nonzero(np.diff(labels.codes)))
            self._runs += labels[0] != self._last_label
            self._last_label = labels[-1] or ""
            yield batch

    def _classes(self, batch: Batch) -> Iterable[str]:
        labels = batch.labels.values
        return chain.from_iterable(map(tags_of, labels)) if self._schema.spec.multilabel else labels

    def _trained(self, batch: Batch, learned: Mask) -> Mask:
        """Which rows meet a model that knows two classes. Before that, no answer is `ok`."""
        known, row = {*self.classifier.codes_for(batch)}, 0
        while len(known) < 2 and row < len(batch):
            if learned[row]:
                known.add(self._fold(batch.labels[row] or ""))
            row += 1
        return np.arange(len(batch)) >= row

    def _finish(
        self, batch: Batch, update: ModelUpdate, trained: Mask, counted: Mask, learn: bool = True
    ) -> None:
        codes = self.classifier.codes_for(batch).including(map(self._fold, self._classes(batch)))
        self.board.add(update.window, codes, trained, counted)
        if learn:
            self.classifier.add(update.added)
            self.classifier.prune()

    def _with_late_labels(self, batches: Iterable[Batch], delay: int) -> None:
        classifier, spec = self.classifier, self.classifier.spec
        # What the service keeps of each answer until its label comes.
        served_scores, checks = deque[bytes](), deque[Check]()
        claims: list[Floats] = []  # of the present batch: their log odds, and which are right

        def watch(classes: list[str], truths: Ints, log_scores: Floats) -> None:
            self.board.watch(classes, truths, log_scores)
            claimed = classifier.decision.claims(log_scores.argmax(axis=0), classes)
            claims.append(np.array([log_odds(np.exp(log_scores), claimed), claimed == truths]))

        if spec.adaptive or spec.precision:  # they learn from an answer, so it must exist by then
            batches = (piece for batch in batches for piece in _pieces(batch, delay))
        for batch, learned in _interleaved(batches, delay):
            scores = [served_scores.popleft() if due and served_scores else b"" for due in learned]
            window, rows = CheckWindow(spec, classifier.parameters), learned.nonzero()[0].tolist()
            window.labels = {row: Label("", served=checks.popleft()) for row in rows if checks}
            update = classifier.test_then_tally(batch, learned, scores, watch, window)
            served_scores += compress(update.served_scores, ~learned)
            trained = self._trained(batch, learned)
            if claims and spec.precision:
                accepted = trained & ~update.outcomes["inconclusive"]
                if spec.positive:  # only the answers that name it count toward the precision
                    code = classifier.codes_after(update).get(spec.fold(spec.positive))
                    accepted &= update.outcomes["answer"] == code
                odds, right = np.hstack(claims)
                columns = [column[~learned].tolist() for column in (odds, trained, right, accepted)]
                checks += map(Check, *columns)
            claims.clear()
            self._finish(batch, update, trained, counted=~learned)


def _pieces(batch: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(batch), size):
        yield batch.take(np.arange(start, min(start + size, len(batch))))


def _interleaved(batches: Iterable[Batch], delay: int) -> Iterator[tuple[Batch, Mask]]:
    """Each row twice: to be answered, and `delay` rows later, where the mask is set, as a label."""
    waiting, rows = deque[Batch](), 0
    for batch in batches:
        waiting.append(batch)
        due = max(rows + len(batch) - delay, 0)
        rows += len(batch) - due
        parts, left = [batch], due
        while left:
            first = waiting.popleft()
            if len(first) > left:
                waiting.appendleft(first.take(np.arange(left, len(first))))
            parts.append(first.take(np.arange(min(left, len(first)))))
            left -= len(parts[-1])
        turns = np.append(np.arange(len(batch)), np.arange(len(batch) - due, len(batch)))
        order = np.argsort(turns, kind="stable")
        yield Batch.concat(parts).take(order), order >= len(batch)


class _Replay(Trial):
    """A trial on a model's history."""

    def __init__(self, spec: Spec) -> None:
        self._recount = Recount(spec)
        super().__init__(self._recount.classifier)

    def add(self, versions: Sequence[Version]) -> tuple[Mask, Mask]:
        """Which rows the spec took, and which it had right."""
        batch, taken, rejected = self._recount.screen(versions)
        self.rejects.count += len(rejected)
        right = np.zeros(len(versions), bool)
        if taken.any():
            right[taken] = self.step(batch.where(taken))
        self.names |= self.classifier.names
        return taken, right


class Comparison:
    """Two specs on one history, row by row, and whether their difference is more than chance."""

    def __init__(self, live: Spec, challenger: Spec) -> None:
        self._live, self._challenger = _Replay(live), _Replay(challenger)
        self._convert = Converter(live, challenger)
        self._only_live = self._only_challenger = 0  # rows that just that one had right

    def add(self, versions: Sequence[Version]) -> None:
        taken, right = self._live.add(versions)
        also_taken, also_right = self._challenger.add(list(map(self._convert, versions)))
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
