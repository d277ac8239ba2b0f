"""A parent model: asking it about a child's rows, and what its answers mean for that child.

A child only reads its parent. It keeps one more table of counts: its rows by the parent's top
answer and by their label. A kept row holds that answer, so it can be taken out exactly whatever the
parent has learned since. docs/arithmetic.md has the formulas.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tallybayes.counts.keys import keys_of
from tallybayes.counts.running import Timeline, sum_before
from tallybayes.counts.tally import Cells, Tally
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow, Frame, Parsed, RawColumns, Row, Schema
from tallybayes.errors import InputError, SpecError
from tallybayes.features.base import as_row_scores
from tallybayes.learning.naive_bayes import NaiveBayes, RowScores, Scores, by_class
from tallybayes.learning.state import State
from tallybayes.spec import PARENT, PARENT_TERM, Spec

_KEPT_CLASSES = 3  # of the parent's answer, with a row: enough to score it again without the parent
_SAME_NAME = 0.5  # rows' worth of belief that a class means the same in both models
_POWER = 0.6  # of each model's say; under 1, since both have read the same row
_OUTGROWN = 100  # rows for each of the child's classes, at which the parent's say has halved
_ROWS_AT_ONCE = 128  # in test-then-train, where each row meets every earlier one
_TINY = 1e-300
_YES = np.ones(1, bool)

Kept = Sequence[Sequence[Any]]  # likeliest first: a class, its probability and its share


def check_parent(child: Spec, parent: Spec) -> None:
    """Refuse a parent whose answers the child could not use."""
    if parent.parent:
        raise SpecError(
            f"{child.parent} cannot be a parent: it has the parent {parent.parent} itself, "
            "and parents are one level deep"
        )
    if parent.multilabel:
        raise SpecError(
            f"{child.parent} cannot be a parent: it is multilabel, and has no top answer"
        )
    if parent.case_sensitive and not child.case_sensitive:
        raise SpecError(f"the parent {child.parent} is case_sensitive, so its child must be too")


@dataclass(frozen=True, eq=False)
class ParentAnswers:
    """What the parent makes of some rows. It is a `Column`."""

    classes: list[str]  # as the parent shows them
    shares: Floats  # of each class among the parent's events
    probabilities: Floats  # by class and row; zero for a row that it could not read
    top: Ints  # by row; MISSING where it had no evidence
    aliases: Mapping[str, str] = field(default_factory=dict)  # the parent's
    used: Mapping[str, Mask] = field(default_factory=dict)  # by feature and row: it gave evidence

    @classmethod
    def of(cls, rows: Sequence[Kept | None]) -> Self:
        shares = {name: share for kept in rows for name, _, share in kept or ()}
        places = {name: at for at, name in enumerate(shares)}
        probabilities = np.zeros((len(places), len(rows)))
        for row, kept in enumerate(rows):
            for name, probability, _ in kept or ():
                probabilities[places[name], row] = probability
        top = np.array([places[kept[0][0]] if kept else MISSING for kept in rows], np.intp)
        return cls(list(shares), np.array([*shares.values()]), probabilities, top)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        shares = {c: s for part in parts for c, s in zip(part.classes, part.shares, strict=True)}
        places, start = {name: at for at, name in enumerate(shares)}, 0
        probabilities, tops = np.zeros((len(places), sum(map(len, parts)))), []
        for part in parts:
            at = np.array([*map(places.get, part.classes), MISSING])
            probabilities[at[:-1], start : (start := start + len(part))] = part.probabilities
            tops.append(at.take(part.top))
        joined = np.array([*shares.values()]), probabilities, np.concatenate(tops)
        return cls(list(shares), *joined, parts[0].aliases)

    def __len__(self) -> int:
        return len(self.top)

    @property
    def present(self) -> Mask:
        return self.top > MISSING

    def take(self, rows: Ints) -> Self:
        used, top = {name: mask.take(rows) for name, mask in self.used.items()}, self.top.take(rows)
        return replace(self, probabilities=self.probabilities[:, rows], top=top, used=used)

    def to_list(self) -> list[Kept | None]:
        likeliest = (-self.probabilities).argsort(axis=0, kind="stable")[:_KEPT_CLASSES]
        columns = likeliest, np.take_along_axis(self.probabilities, likeliest, 0)
        shares = self.shares.tolist()
        return [
            [(self.classes[at], p, shares[at]) for at, p in zip(*row, strict=True)] if has else None
            for has, *row in zip(self.present, *(c.T.tolist() for c in columns), strict=True)
        ]

    def tally(self, spec: Spec, timeline: Timeline, into: Tally) -> None:
        if len(rows := np.flatnonzero(self.present & timeline.learned)):
            tops = DictionaryColumn(self.classes, self.top).take(rows)
            keys = keys_of(list(map(spec.fold, tops.values))).take(tops.codes)
            labels, ones = timeline.labels[rows], np.ones(len(rows), np.intp)
            into.count(PARENT, Cells.summing(keys, labels, ones, timeline.classes, {}))


class Parent:
    """A live model, as all its children see it."""

    def __init__(self, state: State, scorer: NaiveBayes) -> None:
        self.state, self._scorer = state, scorer

    @property
    def classes(self) -> list[str]:
        return self.state.shown

    @np.errstate(all="ignore")
    def answer(self, parsed: Parsed) -> ParentAnswers:
        (batch, rejected), state, parts = parsed, self.state, []
        for _, part in self._scorer.parts(batch, len(state.classes)):
            scores = self._scorer.score(part, Timeline.fixed(state.classes, len(part)), state.codes)
            probabilities, _, informed = scores.normalised()
            parts.append((probabilities, informed, *(e.given for e in scores.evidence.values())))
        probabilities, informed, *given = map(np.hstack, zip(*parts, strict=True))
        probabilities[:, list(rejected)] = informed[list(rejected)] = 0
        top = np.where(informed, probabilities.argmax(axis=0), MISSING)
        return self._answers(probabilities, top, dict(zip(scores.evidence, given, strict=True)))

    def answer_one(self, row: CleanRow) -> ParentAnswers:
        probabilities, informed = _probabilities_of_one(scores := self._scorer.score_one(row))
        top = np.array([probabilities.argmax() if informed else MISSING])
        used = {name: _YES for name in row.values if name not in scores.unseen}
        return self._answers(probabilities, top, used)

    def _answers(self, chances: Floats, top: Ints, used: dict[str, Mask]) -> ParentAnswers:
        state = self.state
        return ParentAnswers(state.shown, state.shares, chances, top, state.spec.aliases, used)


class ChildSchema(Schema):
    """Reads a child's rows, and asks the parent about each. With no parent it is a `Schema`.

    It is good for one spec of each model. The options are those of a `Schema`.
    """

    def __init__(self, spec: Spec, parent: Parent | None, labelled: bool, **options: Any) -> None:
        self.parent, self._read_as = parent, dict[str, str]()  # the parent's name, by the child's
        self._borrowed: list[str] = []  # the fields that only the parent reads
        if parent:
            theirs = parent.state.spec
            self._theirs = Schema(theirs, labelled=False, **options)
            kept = {spec.fold(name): name for name in (*spec.features, *spec.extra_fields)}
            private = {spec.fold(name or "") for name in (spec.label, spec.id_field)}
            wanted = [name for name in theirs.enabled if spec.fold(name) not in private]
            self._read_as = {kept.get(spec.fold(name), name): name for name in wanted}
            self._borrowed = [name for name in wanted if spec.fold(name) not in kept]
        super().__init__(spec, labelled=labelled, more=self._borrowed, **options)

    def most_classes(self, learned: list[str]) -> int:
        """How many classes an answer can have, at most."""
        return len(learned) + (len(self.parent.classes) if self.parent else 0)

    def parse_one(self, row: object) -> CleanRow:
        clean = super().parse_one(row)
        if not (self.parent and self.parent.classes):
            return clean
        known = self._fields_of(row)[0]
        with suppress(InputError):  # a value that only the parent cannot read costs only its say
            theirs = self._theirs.parse_one({t: known.get(n) for n, t in self._read_as.items()})
            return clean._replace(parent=self.parent.answer_one(theirs))
        return clean._replace(parent=self.parent.answer(self._theirs.parse([None])))

    def sent_one(self, row: object, clean: CleanRow) -> Row:
        sent = {n: v for n, v in super().sent_one(row, clean).items() if n not in self._borrowed}
        return sent | {PARENT: clean.parent.to_list()[0]} if clean.parent else sent

    def _clean(self, raw: RawColumns) -> Parsed:
        batch, rejected = parsed = super()._clean(raw)
        if not (self.parent and self.parent.classes and raw.rows):
            return parsed
        columns = {t: raw.columns[n] for n, t in self._read_as.items() if n in raw.columns}
        answers = self.parent.answer(self._theirs.parse(Frame(columns) or [{}] * raw.rows))
        if self.labelled:  # a late label takes the answer that its request got
            answers.top[~batch.has_features] = MISSING
        if self.spec.id_field or (self.labelled and self.spec.history):
            raw.columns[PARENT] = answers.to_list()  # so that it is kept like a field of the row
        return Parsed(replace(batch, parent=answers), rejected)


class _Experience(NamedTuple):
    """What a child has learned by each row; or in one column, if nothing is being learned."""

    novel: Floats  # the chance that the next label is new to it
    commonness: Floats  # by parent's class: its share among the child's rows, times `1 - novel`
    answered: Floats  # by parent's class: the rows with that top answer, plus `_SAME_NAME`
    trust: Floats  # the share of the answer in which the parent has a say
    say: Floats  # the parent's, from 1 down to 0 as the child outgrows it


class Translation:
    """Joins a parent's answers to a child's scores. It is good for one state of the child.

    `classes` are those of both models that the child may answer, folded and sorted.
    """

    def __init__(self, state: State, answers: ParentAnswers, scored: list[str]) -> None:
        spec, rules, self._state = state.spec, state.class_rules, state
        self._made_for = state.version, answers.classes, answers.aliases
        names = [rules.present(name) for name in answers.classes]
        listed = state.prior_table or {*map(spec.fold, names)}
        allowed = [at for at, n in enumerate(names) if spec.fold(n) in listed and rules.allows(n)]
        written = {spec.fold(name): name for name in (*names, *(spec.classes or ()))} | state.names
        self.classes = sorted({*scored, *(spec.fold(names[at]) for at in allowed)})
        self.shown = [written.get(label, label) for label in self.classes]
        places = {label: at for at, label in enumerate(self.classes)}
        self._scored = np.array([places[label] for label in scored], np.intp)
        self._allowed = np.array(allowed, np.intp)  # among the parent's, and then among `classes`
        self._namesakes = np.array([places[spec.fold(names[at])] for at in allowed], np.intp)

        counts, tops = state.parent_counts, list(map(spec.fold, answers.classes))
        self._table = counts.block(tops, scored)[:, :-1]  # by child's and parent's class
        for former, present in answers.aliases.items():
            if spec.fold(present) in tops:
                renamed = counts.of_value(spec.fold(former), scored)
                self._table[:, tops.index(spec.fold(present))] += renamed
        self._events = self._widen(state.events_by_class(scored)[:, None], 0)
        self._counted = float(sum(counts.class_totals.values()))
        self._now = self._experience(self._events, self._table.sum(axis=0)[:, None], self._counted)
        self.nbytes = self._table.nbytes + 200 * len(self.classes)

    def holds_for(self, answers: ParentAnswers) -> bool:
        return self._made_for == (self._state.version, answers.classes, answers.aliases)

    def score(self, scores: Scores, answers: ParentAnswers, timeline: Timeline) -> Scores:
        alone, _, given = scores.normalised()
        events, now = self._widen(scores.events, 0), self._now
        if timeline.learns:
            added = (answers.top == np.arange(len(answers.classes))[:, None]) & timeline.learned
            answered = sum_before(added) + self._table.sum(axis=0)[:, None]
            now = self._experience(events, answered, sum_before(added.sum(axis=0)) + self._counted)
        total, found = self._combine(answers, now, alone, timeline if timeline.learns else None)
        # A parent that knows nothing of the row has only its prior to give, to a child with none.
        leans, is_possible = found & (answers.present | ~events.any(axis=0)), events > 0
        is_possible[self._namesakes] = True
        prior = np.where(is_possible, np.fmax(total, math.log(_TINY)), -np.inf)
        return scores._replace(
            total=np.where(leans, total, self._widen(scores.total, -np.inf)),
            prior=np.where(leans, prior, self._widen(scores.prior, -np.inf)),
            events=events,
            given=given | (leans & answers.present),
            evidence={
                name: each._replace(unseen=each.unseen & ~(leans & answers.used.get(name, False)))
                for name, each in scores.evidence.items()
            },
        )

    @np.errstate(all="ignore")
    def score_one(self, row: RowScores, answers: ParentAnswers) -> RowScores:
        """`score` for one row, with less of NumPy's overhead."""
        alone, given = _probabilities_of_one(row)
        total, found = self._combine(answers, self._now, alone, None)
        if found[0] and (answers.top[0] != MISSING or not len(self._scored)):
            prior, given = np.fmax(total, math.log(_TINY)), answers.top[0] != MISSING
            row = row._replace(unseen=[name for name in row.unseen if name not in answers.used])
        else:
            total, prior = (self._widen(part, -np.inf) for part in row.as_batch()[:2])
            given = given and (prior > -np.inf).sum() > 1  # with one class it has no choice
        total, prior, events = (as_row_scores(part[:, 0]) for part in (total, prior, self._events))
        return row._replace(total=total, prior=prior, events=events, given=bool(given))

    def explain(self, alone: dict[str, Any], score: Floats) -> dict[str, Any]:
        """Add to the child's terms one for the parent, which takes their sum to `score`.

        A class that the child cannot score gets each term's mean, which neither helps nor harms it.
        """
        scores = {name: s for name, s in alone["score"].items() if s is not None}

        def widen(term: dict[str, float]) -> dict[str, float]:
            mean = sum(term[name] for name in scores) / max(len(scores), 1)
            return {name: term[name] if name in scores else mean for name in self.shown}

        rest = score - np.array([*widen(scores).values()])
        features = {name: widen(term) for name, term in alone["features"].items()}
        return alone | {
            "score": by_class(self.shown, score),
            "prior": widen(alone["prior"]),
            "features": features | {PARENT_TERM: by_class(self.shown, rest)},
            "tokens": {
                name: {token: widen(term) for token, term in tokens.items()}
                for name, tokens in alone["tokens"].items()
            },
        }

    def _experience(self, events: Floats, answered: Floats, counted: Floats | float) -> _Experience:
        rows = events.sum(axis=0)
        novel = np.minimum((1 + (events == 1).sum(axis=0)) / (rows + 1), 1)
        seen = answered.copy()
        seen[self._allowed] += events[self._namesakes]
        commonness = seen * (1 - novel) / np.maximum(2 * rows, 1)
        # Rows that were learned without the parent teach nothing of what its answers mean.
        trust = (counted + 1) / (rows + 1)
        # With no rows the child's part of the answer is the parent's, which must not count twice.
        say = (rows > 0) / (1 + rows / (_OUTGROWN * np.maximum((events > 0).sum(axis=0), 1)))
        return _Experience(novel, commonness, answered + _SAME_NAME, trust, say)

    def _combine(
        self, answers: ParentAnswers, now: _Experience, alone: Floats, timeline: Timeline | None
    ) -> tuple[Floats, Mask]:
        """The log probabilities; and by row, whether the parent's answer meant anything here."""
        # By parent's class and row: what each row counted under that class adds to the answer.
        commoner = now.commonness / answers.shares[:, None] + now.novel
        weights = answers.probabilities * commoner / now.answered
        taught = self._taught(weights, answers.top, timeline) if timeline else self._table @ weights
        via, child = self._widen(taught, 0), self._widen(alone, 0)
        np.add.at(via, self._namesakes, _SAME_NAME * weights[self._allowed])
        found, known = via.sum(axis=0), answers.probabilities.sum(axis=0)
        via *= known / np.maximum(found, _TINY)
        via += np.maximum(1 - known - 1e-12, 0) * child  # a kept answer lacks its unlikely classes
        both = (child + now.novel * (via - child)) ** (1 - (1 - _POWER) * now.say)
        both *= via ** (_POWER * now.say)
        both *= now.trust / np.maximum(both.sum(axis=0), _TINY)
        return np.log(both + (1 - now.trust) * child), found > 0

    def _taught(self, weights: Floats, tops: Ints, timeline: Timeline) -> Floats:
        """The table times the weights, where each row meets it as those before have left it."""
        table, parts = self._table.copy(), []
        for start in range(0, len(tops), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            labels = timeline.one_hot[:, rows] * (tops[rows] != MISSING)
            parts.append(table @ weights[:, rows] + labels @ np.triu(weights[tops[rows], rows], 1))
            table += labels @ (tops[rows, None] == np.arange(len(weights))).astype(float)
        return np.hstack(parts)

    def _widen(self, scores: Floats, fill: float) -> Floats:
        """From the classes that the child scored to those of both models."""
        wide = np.full((len(self.classes), scores.shape[1]), fill, float)
        wide[self._scored] = scores
        return wide


def _probabilities_of_one(row: RowScores) -> tuple[Floats, bool]:
    """As one column, and whether the row is informed."""
    if found := row.normalised():
        return np.array(found[0])[:, None], True
    return row.as_batch().normalised()[0], False
