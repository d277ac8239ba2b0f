"""A state, a scorer and a decision policy, joined. It knows nothing of Redis, files or clocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints, Mask, Numbers
from tallybayes.data.schema import CleanRow, Parsed
from tallybayes.errors import InputError, Kind
from tallybayes.learning import outcomes
from tallybayes.learning.cutoff import CheckWindow
from tallybayes.learning.naive_bayes import NaiveBayes, Revisions, RowScores, Scores
from tallybayes.learning.outcomes import OUTCOME, Outcomes
from tallybayes.learning.parent import Parent, ParentAnswers, Translation
from tallybayes.learning.prediction import STATUSES, Answers, Decision, Prediction
from tallybayes.learning.state import CODES, ClassCodes, State
from tallybayes.spec import Spec
from tallybayes.values import ALL_ROWS, quote, tags_of

WORKING_SET = 2**19  # values times classes scored at once

# Is shown the classes, the rows' true positions there, and their log scores by class and row.
Watcher = Callable[[list[str], Ints, Floats], None]


@dataclass
class ModelUpdate:
    """What a batch teaches: how the model did on it, and the sums to store."""

    outcomes: Outcomes = field(default_factory=lambda: np.empty(0, OUTCOME))
    added: Tally = field(default_factory=Tally)
    removed: Tally = field(default_factory=Tally)
    unseen: dict[str, int] = field(default_factory=dict)  # rows, by feature
    served_scores: list[bytes] = field(default_factory=list)
    accepted_rows: int = 0  # that had no request, and would have been `ok` under the cutoff
    with_tags: Outcomes | None = None  # of a multilabel model: each outcome, and then its tags'

    @property
    def window(self) -> Outcomes:
        """What the rolling window gains."""
        return self.outcomes if self.with_tags is None else self.with_tags

    def apply_to(self, classifier: "OnlineClassifier") -> None:
        classifier.add(self.added)
        classifier.add(-self.removed)


class OnlineClassifier:
    """Only `configure`, `add`, `prune` and the two `learn` methods change it."""

    def __init__(
        self, state: State, new_scorer: type[NaiveBayes], working_set: int = WORKING_SET
    ) -> None:
        self.state, self.scorer, self.decision = state, new_scorer(state), Decision(state)
        self.class_counts, self.names = state.class_counts, state.names
        self.features, self.parameters = state.features, state.parameters
        self._new_scorer, self._working_set = new_scorer, working_set
        self._heading: tuple[int, list[str], int] = -1, [], 0
        self.as_parent = Parent(state, self.scorer, working_set)
        self._translated: Translation | None = None

    @property
    def spec(self) -> Spec:
        return self.state.spec

    @property
    def classes(self) -> list[str]:
        return self.state.classes

    @property
    def codes(self) -> ClassCodes:
        return self.state.codes

    @property
    def events(self) -> int:
        return self.state.events

    @property
    def next_sequence(self) -> int:
        return self.scorer.next_sequence

    @property
    def nbytes(self) -> int:
        """An estimate of its memory, in time that follows only the number of features."""
        translated = self._translated.nbytes if self._translated else 0
        return self.state.nbytes + self.scorer.nbytes + translated

    def configure(self, spec: Spec) -> None:
        self.state.configure(spec)
        self.scorer.configure()
        self.decision = Decision(self.state)

    def add(self, tally: Tally) -> None:
        self.state.add(tally)
        self.scorer.follow(tally.parameters)

    def dump(self) -> Tally:
        return self.state.dump()

    def overflow(self) -> Tally:
        return self.state.overflow()

    def prune(self) -> None:
        if doomed := self.overflow():
            self.add(-doomed)

    def learn(self, batch: Batch) -> None:
        """Part by part: one tally of the whole batch would be merged again for every part."""
        scored = self.scorer.learns_from_scores or self.spec.checks_answers
        for _, part in self._parts(batch, len(self._read_labels(batch)[0])):
            self.add(self.test_then_tally(part).added if scored else self.tally(part))
        self.prune()

    def learn_one(self, row: CleanRow, label: str) -> None:
        checked = self._check_one(row, label) if self.spec.checks_answers else {}
        tally = self.scorer.tally_one(row, label)
        if row.parent:
            row.parent.tally(self.spec, Timeline([*tally.classes], np.zeros(1, np.intp)), tally)
        tally.parameters |= checked
        self.add(tally)
        self.prune()

    def tally(self, batch: Batch) -> Tally:
        """Sum up labelled rows."""
        codes, labels, names = self._read_labels(batch)
        tally = self.scorer.tally(batch, timeline := Timeline(codes.names, labels))
        if batch.parent:
            batch.parent.tally(self.spec, timeline, tally)
        tally.names = names
        return tally

    def test_then_tally(
        self,
        batch: Batch,
        learn: Mask | None = None,
        served_scores: Sequence[bytes] = (),
        watch: Watcher | None = None,
        window: CheckWindow | None = None,
    ) -> ModelUpdate:
        """Score each row as if those before it had been learned, and sum them.

        Rows outside `learn` are only scored. `served_scores` are what `predict` gave for the rows.
        `window` is given if it has been told of late labels and corrections.
        """
        codes, truths, names = self._read_labels(batch, self.codes_for(batch))
        labels = truths if learn is None else np.where(learn, truths, MISSING)
        update, found, model = ModelUpdate(), [], self
        window = (
            (window or CheckWindow(self.spec, self.parameters))
            if self.spec.checks_answers
            else None
        )
        with np.errstate(all="ignore"):
            for rows, part in self._parts(batch, len(codes)):
                timeline = Timeline(codes.names, labels[rows])
                scores, tally = model.scorer.test_then_tally(
                    part, timeline, codes, served_scores[rows]
                )
                if part.parent:
                    part.parent.tally(self.spec, timeline, tally)
                if part.parent and self.spec.parent:
                    translation = Translation(model.state, part.parent, codes.names)
                    scores = translation.score(scores, part.parent, timeline)
                seen = codes.names, truths[rows], timeline.learned
                follow = partial(window.follow, *seen) if window else None
                verdicts = self.decision.decide(scores, codes.names, follow)
                found.append(outcomes.record(codes, truths[rows], verdicts))
                if watch:
                    watch(codes.names, truths[rows], verdicts.log_scores)
                update.added += tally
                update.served_scores += scores.served_scores
                for name, evidence in scores.evidence.items():
                    update.unseen[name] = update.unseen.get(name, 0) + int(evidence.unseen.sum())
                if rows.stop < len(batch) and timeline.learns:
                    model = self._scratch() if model is self else model
                    model.add(tally)
        update.outcomes = np.concatenate([update.outcomes, *found])
        update.added.names = {label: names[label] for label in update.added.classes}
        if window:
            update.added.parameters |= window.cells()
            update.accepted_rows = window.accepted_rows
        self._keep(codes, update.added)
        return update

    def revise(self, update: ModelUpdate, revisions: Revisions) -> None:
        """Extend an update with corrections, which are not scored."""
        codes, labels, _ = self._read_labels(revisions.new, self.codes_after(update))
        update.added += self.tally(revisions.new)
        update.removed += self.tally(revisions.old)
        self.scorer.revise(revisions, labels, codes, update.added)
        self._keep(codes, update.added)

    def codes_for(self, batch: Batch) -> ClassCodes:
        """The codes of the classes that it can answer for those rows."""
        translation = self._translation(batch.parent)
        return self.codes.including(translation.classes) if translation else self.codes

    def codes_after(self, update: ModelUpdate) -> ClassCodes:
        """The classes' codes once that update is stored."""
        return self.codes.including(update.added.classes, update.added.parameters.get(CODES))

    def predict(self, batch: Batch) -> tuple[Answers, list[bytes]]:
        """Answer each row. The served scores are empty unless the scorer learns from them."""
        classes, (shown, events) = self.classes, self._shown_and_events()
        if translation := self._translation(batch.parent):
            classes, shown = translation.classes, translation.shown
        verdicts, unseen, novelty, served_scores = [], [], [], list[bytes]()
        with np.errstate(all="ignore"):
            for _, part in self._parts(batch, len(classes)):
                scores = self._score_many(part)
                verdicts.append(self.decision.decide(scores, classes)[:3])
                if scores.novelty is not None:
                    novelty.append(scores.novelty)
                unseen.append(np.array([e.unseen for e in scores.evidence.values()]))
                served_scores += scores.served_scores
        probabilities, answers, statuses = map(np.hstack, zip(*verdicts, strict=True))
        nothing: DictionaryColumn[Any] = DictionaryColumn.repeat(None, len(batch))
        return Answers(
            shown,
            probabilities.T,
            events,
            status=DictionaryColumn(STATUSES, statuses),
            label=DictionaryColumn(shown, answers),
            ignored=ignored_fields(batch, np.hstack(unseen)),
            id=batch.ids,
            error=nothing,
            explanation=nothing,
            audit=nothing,
            novelty=Numbers(np.concatenate(novelty)) if novelty else nothing,
        ), served_scores

    def predict_one(self, row: CleanRow) -> tuple[Prediction, bytes]:
        """`predict` for one row, where NumPy's overhead would outweigh the work."""
        scores, classes, shown = self._score_one(row)
        events = self._shown_and_events()[1]
        ignored = row.unknown + scores.unseen
        found = self.decision.decide_one(scores, classes) if classes else None
        if not found or found[1] == MISSING:
            return Prediction("untrained", ignored=ignored, id=row.id), scores.served_scores
        shares, answer, status = found
        probabilities = dict(zip(shown, shares, strict=True))
        prediction = Prediction(status, shown[answer], probabilities, events, ignored, row.id)
        prediction.novelty = scores.novelty
        return prediction, scores.served_scores

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Each row's scores and their terms, built as it is read. Read all before any change."""
        for _, part in self._parts(batch, len(self.classes)):
            explanations = self.scorer.explain(part)
            if translation := self._translation(part.parent):
                with np.errstate(all="ignore"):
                    scores = self._score_many(part).total.T
                explanations = map(translation.explain, explanations, scores)
            yield from explanations

    def describe(self, top: int) -> dict[str, Any]:
        """What the model has learned, for `inspect`."""
        return self.scorer.describe(top)

    def _translation(self, answers: ParentAnswers | None) -> Translation | None:
        """None where the model answers alone."""
        if answers is None or not self.spec.parent:
            return None
        if not (self._translated and self._translated.holds_for(answers)):
            self._translated = Translation(self.state, answers, self.classes)
        return self._translated

    def _score_many(self, batch: Batch) -> Scores:
        timeline = Timeline.fixed(self.classes, len(batch))
        scores = self.scorer.score(batch, timeline, self.codes)
        translation = self._translation(batch.parent)
        return translation.score(scores, batch.parent, timeline) if translation else scores

    def _score_one(self, row: CleanRow) -> tuple[RowScores, list[str], list[str]]:
        """With their classes, folded and as shown."""
        scores = self.scorer.score_one(row)
        if row.parent and (translation := self._translation(row.parent)):
            return translation.score_one(scores, row.parent), translation.classes, translation.shown
        return scores, self.state.classes, self._shown_and_events()[0]

    def _check_one(self, row: CleanRow, label: str) -> dict[str, str]:
        (scores, classes, _), folded = self._score_one(row), self.spec.fold(label)
        if not classes:
            return {}
        truth = np.array([classes.index(folded) if folded in classes else len(classes)])
        window = CheckWindow(self.spec, self.parameters)
        follow = partial(window.follow, classes, truth, np.ones(1, bool))
        self.decision.decide_one(scores, classes, follow)
        return window.cells()

    def _scratch(self) -> "OnlineClassifier":
        return OnlineClassifier(self.state.scratch(), self._new_scorer)

    def _keep(self, codes: ClassCodes, into: Tally) -> None:
        if codes.cell != self.parameters.get(CODES, ""):
            into.parameters[CODES] = codes.cell

    def _shown_and_events(self) -> tuple[list[str], int]:
        state = self.state
        if self._heading[0] != state.version:
            self._heading = state.version, state.shown(state.classes), state.events
        return self._heading[1:]

    def _parts(self, batch: Batch, classes: int) -> Iterator[tuple[slice, Batch]]:
        """Cut a batch so that memory stays bounded, however many classes there are."""
        classes = max(classes, 1)
        sizes = self.scorer.working_set(batch, classes)
        most, cuts = max(self._working_set // classes, 1), [0, len(batch)]
        if sizes[1:].sum() >= most:  # so a part is never cut again
            cuts[1:1] = (np.flatnonzero(np.diff(np.cumsum(sizes) // most)) + 1).tolist()
        for start, stop in pairwise(cuts):
            whole = stop - start == len(batch)
            yield slice(start, stop), batch if whole else batch.take(np.arange(start, stop))

    def _read_labels(
        self, batch: Batch, known: ClassCodes | None = None
    ) -> tuple[ClassCodes, Ints, dict[str, str]]:
        """The classes of model and batch, each row's position there, and how each was written."""
        written = batch.labels
        folded = [self.spec.fold(label) for label in written.values]
        codes = (self.codes if known is None else known).including(folded)
        first = np.full(len(folded) + 1, len(batch))
        np.minimum.at(first, written.codes, np.arange(len(batch)))
        names: dict[str, str] = {}
        for code in np.argsort(first[:-1]).tolist():
            if first[code] < len(batch):
                names.setdefault(folded[code], written.values[code])
        return codes, written.spread([codes.positions[label] for label in folded], MISSING), names


def ignored_fields(batch: Batch, unseen: Mask) -> DictionaryColumn[tuple[str, ...]]:
    """Each row's unknown fields, and its features that had an unseen value."""
    rows = np.flatnonzero(unseen.any(axis=0))
    if not len(rows):
        return batch.unknown
    names, ignored = np.array(list(batch.features), object), batch.unknown.to_list()
    for row in rows.tolist():
        ignored[row] = (*(ignored[row] or ()), *names[unseen[: len(names), row]])
    return DictionaryColumn.of(ignored)


# Which clean rows a model may learn.


_NO_FEATURES = "the row has none of the spec's features"


class Admission:
    """Judges the rows of one batch, counting the new classes that it lets in."""

    def __init__(self, classifier: OnlineClassifier) -> None:
        self._spec = classifier.spec
        self._known = classifier.class_counts
        self._allowed = classifier.decision.weights
        self._rules = classifier.state.class_rules
        self._new: set[str] = set()
        self._admitted: set[str] = set()  # as written

    def screen(self, parsed: Parsed) -> Mask:
        """Which rows are usable. The reasons for the rest join `parsed.rejected`."""
        usable, labels = self.complete(parsed), parsed.batch.labels
        if self._rules.are_set or {*map(self._spec.fold, labels.values)}.difference(self._known):
            # In row order, so that the last free places go to the classes that came first.
            codes = dict.fromkeys(labels.codes[usable].tolist())
            errors = {code: error for code in codes if (error := self._judge(labels.values[code]))}
            for row in np.flatnonzero(usable & np.isin(labels.codes, [*errors])).tolist():
                parsed.rejected[row], usable[row] = errors[labels.codes[row]], False
        return usable

    def complete(self, parsed: Parsed, exempt: Mask | None = None) -> Mask:
        """`screen`, but for the classes, which the caller must `admit` one row at a time."""
        batch, rejected = parsed
        for lacking, error in (
            (~batch.labels.present, self._no_label()),
            (~batch.has_features & ~batch.ids.present, InputError(_NO_FEATURES)),
        ):
            for row in np.flatnonzero(lacking if exempt is None else lacking & ~exempt).tolist():
                rejected.setdefault(row, error)
        usable = np.ones(len(batch), bool)
        usable[list(rejected)] = False
        return usable

    def admit(self, label: str) -> None:
        """Call it last, once nothing else can reject the row: a new class takes a place."""
        if label not in self._admitted:
            if error := self._judge(label):
                raise error
            self._admitted.add(label)

    def check(self, row: CleanRow) -> str:
        """`screen` for one row: its label, or the reason as an exception."""
        if row.label is None:
            raise self._no_label()
        if not row.values:
            raise InputError(_NO_FEATURES)
        self.admit(row.label)
        return row.label

    def _judge(self, label: str) -> InputError | None:
        if not self._spec.multilabel:
            return self._judge_class(label)
        before = self._new.copy()
        if error := next(filter(None, map(self._judge_class, tags_of(label))), None):
            self._new = before
        return error

    def _judge_class(self, label: str) -> InputError | None:
        if reason := self._rules.are_set and self._rules.refusal(label):
            return self._refusal(reason)
        folded = self._spec.fold(label)
        if folded in self._known or folded in self._new:
            return None
        if self._allowed is not None and folded not in self._allowed:
            return self._refusal(f"{quote(label)} is not in the spec's prior table")
        if len(self._known) - (ALL_ROWS in self._known) + len(self._new) >= self._spec.max_classes:
            limit = f"the limit of {self._spec.max_classes:,} (max_classes)"
            return self._refusal(f"{quote(label)} would be a class over {limit}", "limit")
        self._new.add(folded)
        return None

    def _no_label(self) -> InputError:
        hint = "; for a row with no tags, write []" if self._spec.multilabel else ""
        return self._refusal(f"the label is missing{hint}")

    def _refusal(self, reason: str, kind: Kind = "label") -> InputError:
        return InputError(f"{self._spec.label}: {reason}", kind)
