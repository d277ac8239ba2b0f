"""A state, a scorer and a decision policy, joined. It knows nothing of Redis, files or clocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints, Mask, Numbers
from tallybayes.data.schema import CleanRow, Parsed
from tallybayes.errors import InputError, Kind
from tallybayes.learning.cutoff import CheckWindow
from tallybayes.learning.naive_bayes import NaiveBayes, Revisions, RowScores, Scores
from tallybayes.learning.outcomes import OUTCOME, Outcomes, of_rows, record, record_tags
from tallybayes.learning.parent import Parent, ParentAnswers, Translation
from tallybayes.learning.prediction import STATUSES, Answers, Checking, Decision, Prediction
from tallybayes.learning.state import CODES, ClassCodes, State
from tallybayes.spec import Spec
from tallybayes.values import ALL_ROWS, quote, tags_of

# Is shown the classes, the rows' true positions there, and their log scores by class and row.
Watcher = Callable[[list[str], Ints, Floats], None]

_NO_FEATURES = "the row has none of the spec's features"


@dataclass
class ModelUpdate:
    """What a batch teaches: how the model did on it, and the sums to store."""

    # For the rolling window: each row's outcome, and after it those of its tags.
    window: Outcomes = field(default_factory=lambda: np.empty(0, OUTCOME))
    added: Tally = field(default_factory=Tally)
    removed: Tally = field(default_factory=Tally)
    unseen: dict[str, int] = field(default_factory=dict)  # rows, by feature
    served_scores: list[bytes] = field(default_factory=list)
    accepted_rows: int = 0  # that had no request, and would have been `ok` under the cutoff

    @property
    def outcomes(self) -> Outcomes:
        return of_rows(self.window)

    def apply_to(self, classifier: "OnlineClassifier") -> None:
        classifier.add(self.added)
        classifier.add(-self.removed)


class OnlineClassifier:
    """Only `configure`, `add`, `prune` and the two `learn` methods change it."""

    _new_decision = Decision

    def __init__(self, state: State, new_scorer: type[NaiveBayes]) -> None:
        self.spec, self.state, self.scorer = state.spec, state, new_scorer(state)
        self.class_counts, self.names = state.class_counts, state.names
        self.features, self.parameters = state.features, state.parameters
        self.dump, self.overflow = state.dump, state.overflow
        self.decision, self.as_parent = self._new_decision(state), Parent(state, self.scorer)
        self._translated: Translation | None = None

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
        return sum(part.nbytes for part in (self.state, self.scorer, self._translated) if part)

    def configure(self, spec: Spec) -> None:
        self.state.configure(spec)
        self.scorer.configure()
        self.spec, self.decision = spec, self._new_decision(self.state)

    def add(self, tally: Tally) -> None:
        self.state.add(tally)
        self.scorer.follow(tally.parameters)

    def prune(self) -> None:
        if doomed := self.overflow():
            self.add(-doomed)

    def learn(self, batch: Batch) -> None:
        """Part by part: one tally of the whole batch would be merged again for every part."""
        needs_scores = self.spec.learns_weights or self.spec.adaptive or self.spec.checks_answers
        for _, part in self.scorer.parts(batch, len(self._read_labels(batch, self.codes)[0])):
            self.add(self.test_then_tally(part).added if needs_scores else self.tally(part))
        self.prune()

    def learn_one(self, row: CleanRow, label: str) -> None:
        tally = self.scorer.tally_one(row, label)
        if row.parent:
            row.parent.tally(self.spec, Timeline([*tally.classes], np.zeros(1, np.intp)), tally)
        if self.spec.checks_answers and (classes := self._answering(row.parent).classes):
            window, folded = CheckWindow(self.spec, self.parameters), self.spec.fold(label)
            truth = np.array([classes.index(folded) if folded in classes else len(classes)])
            checking = Checking(window, self.codes, truth, np.ones(1, bool))
            with np.errstate(all="ignore"):
                self.decision.decide(self._score_one(row).as_batch(), classes, checking)
            tally.parameters |= window.cells()
        self.add(tally)
        self.prune()

    def tally(self, batch: Batch) -> Tally:
        """Sum up labelled rows."""
        codes, names = self._read_labels(batch, self.codes)
        _, timeline = self._timeline(batch, codes, batch.labels.present)
        tally = self.scorer.tally(batch, timeline)
        if batch.parent:
            batch.parent.tally(self.spec, timeline, tally)
        tally.names = {label: names[label] for label in tally.classes}
        return tally

    @np.errstate(all="ignore")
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
        spec, (codes, names) = self.spec, self._read_labels(batch, self.codes_for(batch))
        learn = np.ones(len(batch), bool) if learn is None else learn
        window = (window or CheckWindow(spec, self.parameters)) if spec.checks_answers else None
        update, outcomes, model = ModelUpdate(), [], self
        for rows, part in self.scorer.parts(batch, len(codes)):
            truths, timeline = self._timeline(part, codes, learn[rows])
            served = served_scores[rows]
            scores, tally = model.scorer.test_then_tally(part, timeline, codes, served)
            if part.parent:
                part.parent.tally(spec, timeline, tally)
            if part.parent and spec.parent:
                translation = Translation(model.state, part.parent, codes.names)
                scores = translation.score(scores, part.parent, timeline)
            checking = Checking(window, codes, truths, timeline.learned, served) if window else None
            verdicts = self.decision.decide(scores, codes.names, checking)
            outcomes.append((record_tags if spec.multilabel else record)(codes, truths, verdicts))
            if watch and not spec.multilabel:
                watch(codes.names, truths, verdicts.log_scores)
            update.added += tally
            update.served_scores += verdicts.served_scores
            for name, evidence in scores.evidence.items():
                update.unseen[name] = update.unseen.get(name, 0) + int(evidence.unseen.sum())
            if rows.stop < len(batch) and timeline.learns:
                if model is self:
                    model = type(self)(self.state.scratch(), type(self.scorer))
                model.add(tally)
        update.window = np.concatenate(outcomes)
        update.added.names = {label: names[label] for label in update.added.classes}
        if window:
            update.added.parameters |= window.cells()
            update.accepted_rows = window.accepted_rows
        self._keep(codes, update.added)
        return update

    def revise(self, update: ModelUpdate, revisions: Revisions) -> None:
        """Extend an update with corrections, which are not scored."""
        codes, _ = self._read_labels(revisions.new, self.codes_after(update))
        update.added += self.tally(revisions.new)
        update.removed += self.tally(revisions.old)
        _, timeline = self._timeline(revisions.new, codes, revisions.new.labels.present)
        self.scorer.revise(revisions, timeline.labels, codes, update.added)
        self._keep(codes, update.added)

    def codes_for(self, batch: Batch) -> ClassCodes:
        """The codes of the classes that it can answer for those rows."""
        translation = self._translation(batch.parent)
        return self.codes.including(translation.classes) if translation else self.codes

    def codes_after(self, update: ModelUpdate) -> ClassCodes:
        """The classes' codes once that update is stored."""
        return self.codes.including(update.added.classes, update.added.parameters.get(CODES))

    @np.errstate(all="ignore")
    def predict(self, batch: Batch) -> tuple[Answers, list[bytes]]:
        """Answer each row. The served scores are empty unless the model learns from them."""
        model, parts, served_scores = self._answering(batch.parent), [], list[bytes]()
        for _, part in self.scorer.parts(batch, len(model.classes)):
            verdicts = self.decision.decide(scores := self._score(part), model.classes)
            unseen = np.array([each.unseen for each in scores.evidence.values()])
            parts.append((*verdicts[:3], unseen, scores.novelty))
            served_scores += verdicts.served_scores
        probabilities, answers, statuses, unseen, novelty = map(np.hstack, zip(*parts, strict=True))
        nothing = DictionaryColumn[Any].repeat(None, len(batch))
        return Answers(
            model.shown,
            probabilities.T,
            self.events,
            status=DictionaryColumn(STATUSES, statuses),
            label=self.decision.labels(model.shown, answers),
            ignored=_ignored_fields(batch, unseen),
            id=batch.ids,
            error=nothing,
            explanation=nothing,
            audit=nothing,
            novelty=Numbers(novelty),
            multilabel=self.spec.multilabel,
        ), served_scores

    def predict_one(self, row: CleanRow) -> tuple[Prediction, bytes]:
        """`predict` for one row, where NumPy's overhead would outweigh the work."""
        scores, model = self._score_one(row), self._answering(row.parent)
        shares, answer, status = self.decision.decide_one(scores, model.classes)
        prediction = Prediction(status, ignored=row.unknown + scores.unseen, id=row.id)
        if answer != MISSING:
            prediction.probabilities = dict(zip(model.shown, shares, strict=True))
            prediction.label, prediction.novelty = model.shown[answer], scores.novelty
            prediction.events = self.state.events
        return prediction, scores.served_scores

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Each row's scores and their terms, built as it is read. Read all before any change."""
        for _, part in self.scorer.parts(batch, len(self.classes)):
            explanations = self.scorer.explain(part)
            if translation := self._translation(part.parent):
                explanations = map(translation.explain, explanations, self._score(part).total.T)
            yield from explanations

    def describe(self, top: int) -> dict[str, Any]:
        return self.scorer.describe(top)

    def _translation(self, answers: ParentAnswers | None) -> Translation | None:
        """None where the model answers alone."""
        if answers is None or not self.spec.parent:
            return None
        if not (self._translated and self._translated.holds_for(answers)):
            self._translated = Translation(self.state, answers, self.classes)
        return self._translated

    def _answering(self, answers: ParentAnswers | None) -> Translation | State:
        """Whichever has the classes that an answer can name."""
        return self._translation(answers) or self.state

    @np.errstate(all="ignore")
    def _score(self, batch: Batch) -> Scores:
        timeline = Timeline.fixed(self.classes, len(batch))
        scores = self.scorer.score(batch, timeline, self.codes)
        translation = self._translation(batch.parent)
        return translation.score(scores, batch.parent, timeline) if translation else scores

    def _score_one(self, row: CleanRow) -> RowScores:
        scores, translation = self.scorer.score_one(row), self._translation(row.parent)
        return translation.score_one(scores, row.parent) if translation else scores

    def _keep(self, codes: ClassCodes, into: Tally) -> None:
        if codes.cell != self.parameters.get(CODES, ""):
            into.parameters[CODES] = codes.cell

    def _read_labels(self, batch: Batch, known: ClassCodes) -> tuple[ClassCodes, dict[str, str]]:
        """Those classes and the batch's, and how the batch first wrote each."""
        labels, names = batch.labels, dict[str, str]()
        first_rows = np.full(len(labels.values) + 1, len(batch))
        np.minimum.at(first_rows, labels.codes, np.arange(len(batch)))
        for label in map(labels.values.__getitem__, first_rows[:-1].argsort().tolist()):
            for name in _classes_in(self.spec, label):
                names.setdefault(self.spec.fold(name), name)
        return known.including(names), names | {ALL_ROWS: ALL_ROWS}

    def _timeline(self, batch: Batch, codes: ClassCodes, learn: Mask) -> tuple[Any, Timeline]:
        """Each row's true position among the classes, and the timeline that learns those rows."""
        positions = [codes.positions[self.spec.fold(label)] for label in batch.labels.values]
        truths = batch.labels.spread(positions, MISSING)
        return truths, Timeline(codes.names, np.where(learn, truths, MISSING))


def _classes_in(spec: Spec, label: str) -> list[str]:
    return tags_of(label) if spec.multilabel else [label]


def _ignored_fields(batch: Batch, unseen: Mask) -> DictionaryColumn[tuple[str, ...]]:
    """Each row's unknown fields, and its features that had an unseen value."""
    if not unseen.any():
        return batch.unknown
    names, ignored = np.array(list(batch.features), object), batch.unknown.to_list()
    for row in np.flatnonzero(unseen.any(axis=0)).tolist():
        ignored[row] = (*(ignored[row] or ()), *names[unseen[: len(names), row]])
    return DictionaryColumn.of(ignored)


class Admission:
    """Which clean rows of one batch a model may learn. It counts the classes that it lets in."""

    def __init__(self, classifier: OnlineClassifier) -> None:
        self._spec, self._state = classifier.spec, classifier.state
        self._new: set[str] = set()
        self._admitted: set[str] = set()  # as written

    def screen(self, parsed: Parsed) -> Mask:
        """Which rows are usable. The reasons for the rest join `parsed.rejected`."""
        usable, labels, state = self.complete(parsed), parsed.batch.labels, self._state
        is_known = state.class_counts.keys() >= {*map(self._spec.fold, labels.values)}
        if state.class_rules.are_set or not is_known:
            # In row order, so that the last free places go to the classes that came first.
            codes = dict.fromkeys(labels.codes[usable].tolist())
            errors = {code: error for code in codes if (error := self._judge(labels.values[code]))}
            for row in np.flatnonzero(usable & np.isin(labels.codes, [*errors])).tolist():
                parsed.rejected[row], usable[row] = errors[labels.codes[row]], False
        return usable

    def complete(self, parsed: Parsed, exempt: Mask | np.bool_ = np.False_) -> Mask:
        """`screen`, but for the classes, which the caller must `admit` one row at a time."""
        batch, rejected = parsed
        for lacking, error in (
            (~batch.labels.present, self._no_label()),
            (~batch.has_features & ~batch.ids.present, InputError(_NO_FEATURES)),
        ):
            for row in np.flatnonzero(lacking & ~exempt).tolist():
                rejected.setdefault(row, error)
        usable = np.ones(len(batch), bool)
        usable[list(rejected)] = False
        return usable

    def admit(self, label: str) -> str:
        """Call it last, once nothing else can reject the row: a new class takes a place."""
        if label not in self._admitted and (error := self._judge(label)):
            raise error
        self._admitted.add(label)
        return label

    def check(self, row: CleanRow) -> str:
        """`screen` for one row: its label, or the reason as an exception."""
        if row.label is None:
            raise self._no_label()
        if not row.values:
            raise InputError(_NO_FEATURES)
        return self.admit(row.label)

    def _judge(self, label: str) -> InputError | None:
        """A label's new classes take their places only if all of them can."""
        spec, state, new = self._spec, self._state, set[str]()
        rules, known = state.class_rules, state.class_counts
        for name in _classes_in(spec, label):
            if reason := rules.are_set and rules.refusal(name):
                return self._refusal(reason)
            if (folded := spec.fold(name)) in known or folded in self._new:
                continue
            if state.prior_table and folded not in state.prior_table:
                return self._refusal(f"{quote(name)} is not in the spec's prior table")
            new.add(folded)
            if len(known) - (ALL_ROWS in known) + len(self._new) + len(new) > spec.max_classes:
                limit = f"the limit of {spec.max_classes:,} (max_classes)"
                return self._refusal(f"{quote(name)} would be a class over {limit}", "limit")
        self._new |= new
        return None

    def _no_label(self) -> InputError:
        hint = "; for a row with no tags, write []" if self._spec.multilabel else ""
        return self._refusal(f"the label is missing{hint}")

    def _refusal(self, reason: str, kind: Kind = "label") -> InputError:
        return InputError(f"{self._spec.label}: {reason}", kind)
