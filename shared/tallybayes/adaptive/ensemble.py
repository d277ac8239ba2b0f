"""The adaptive scorer: it asks each expert, and blends what they say."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallybayes.adaptive import recent_rows
from tallybayes.adaptive.blend import (
    BLEND,
    NAMES,
    Blend,
    ExpertScores,
    members,
    read_served,
    write_served,
)
from tallybayes.adaptive.experts.geometry import Geometry
from tallybayes.adaptive.experts.pairs import PAIRS, Pairs, discrete
from tallybayes.adaptive.experts.short_memory import ShortMemoriesAtRest, short_memories
from tallybayes.adaptive.recent_rows import PastRows, RecentRows, RowEncoder, Rows, sequences_of
from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, DictionaryColumn, Floats, Ints
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import as_row_scores
from tallybayes.learning.class_codes import CODES, ClassCodes
from tallybayes.learning.explanation import by_class
from tallybayes.learning.naive_bayes import NaiveBayes, Revisions, RowScores, Scores
from tallybayes.learning.state import State

BLENDED = "_blend"  # in an explanation, the term that leads from the plain score to the blend's
_LARGER_PARTS = 8  # a cut costs a pass over every changed cell, so there are fewer than plainly


class _Question(NamedTuple):
    """Some rows, in the form that each expert reads."""

    timeline: Timeline
    codes: ClassCodes
    events: Floats  # the classes' counts, as each row meets them
    evidence: Floats  # naive Bayes's log likelihoods, by class and row
    pairs: DictionaryColumn[str]
    rows: Rows


class Ensemble(NaiveBayes):
    """Its answers depend on the state alone: whatever else it holds is a cache."""

    def __init__(self, state: State) -> None:
        pairs = state.features.setdefault(PAIRS, Pairs(state.spec, state.features))
        assert isinstance(pairs, Pairs)
        self._pairs, self._recent, self._blend = pairs, RecentRows(), Blend("")
        super().__init__(state)
        self.follow(state.parameters)

    @property
    def learns_from_scores(self) -> bool:
        return True

    @property
    def next_sequence(self) -> int:
        return self._blend.next_sequence

    @property
    def nbytes(self) -> int:
        return self._recent.nbytes + self._geometry.nbytes

    def configure(self) -> None:
        super().configure()
        self._encoder = RowEncoder(self._state.spec, self._state.features)
        self._geometry = Geometry(self._encoder)
        self._at_rest: ShortMemoriesAtRest | None = None

    def follow(self, parameters: Mapping[str, str]) -> None:
        self._recent.set(parameters)
        self._at_rest = None
        if BLEND in parameters:
            self._blend = Blend(parameters[BLEND])

    def working_set(self, batch: Batch, classes: int) -> Ints:
        plain = super().working_set(batch, 1)  # the short memories lay out every token
        return (plain + len(batch.features) + self._pairs.width + len(NAMES)) // _LARGER_PARTS + 1

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores:
        plain, question = self._question(batch, timeline, codes)
        total, served = self._answer(question)
        return plain._replace(total=total, served_scores=served)

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        tally = super().tally(batch, timeline)
        self._pairs.tally(self._pairs.values(batch), timeline, tally)
        return tally

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]:
        if not timeline.learns:
            return self.score(batch, timeline, codes), Tally()
        plain, question = self._question(batch, timeline, codes)
        tally = super().tally(batch, timeline)
        total, served = self._teach(question, served_scores, tally)
        return plain._replace(total=total, served_scores=served), tally

    def revise(self, revisions: Revisions, labels: Ints, codes: ClassCodes, into: Tally) -> None:
        """Rewrite or erase those among the recent rows. The blend's weights stay."""
        blend = Blend(into.parameters[BLEND]) if BLEND in into.parameters else self._blend
        cells = recent_rows.encode(self._encoder.rows(revisions.new, labels), codes)
        for sequence, row in revisions.sequences.items():
            if 0 < blend.next_sequence - sequence <= recent_rows.SLOTS:
                into.parameters[recent_rows.key(sequence)] = "" if row is None else cells[row]

    def score_one(self, row: CleanRow) -> RowScores:
        codes, (prior, events, *_) = self._state.codes, self._priors_of_one()
        _, terms, unseen = self._evidence_of_one(row, codes.names)
        with np.errstate(all="ignore"):
            question = self._question_of_one(row, terms, Timeline.fixed(codes.names, 1), codes)
            total, served = self._answer(question)
        scores, novelty = as_row_scores(total[:, 0]), self._novelty_of_one(row)
        return RowScores(scores, prior, events, bool(terms), unseen, served[0], novelty)

    def tally_one(self, row: CleanRow, label: str) -> Tally:
        tally, folded = super().tally_one(row, label), self._state.spec.fold(label)
        codes = self._state.codes.including([folded])
        timeline = Timeline(codes.names, np.array([codes.positions[folded]]))
        with np.errstate(all="ignore"):
            terms = self._evidence_of_one(row, codes.names)[1]
            self._teach(self._question_of_one(row, terms, timeline, codes), (), tally)
        if codes.cell:
            tally.parameters[CODES] = codes.cell
        return tally

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Naive Bayes's terms and one for the blend; and the same score, expert by expert."""
        classes, plain = self._state.classes, super().explain(batch)
        if not classes:
            return plain
        with np.errstate(all="ignore"):
            timeline = Timeline.fixed(classes, len(batch))
            _, question = self._question(batch, timeline, self._state.codes)
            terms = self._ask(question).scores * self._blend.weights[:, None, None]
            terms[NAMES.index("prior")] += self._prior.split(question.events, classes)[1]
        return map(_with_experts, plain, terms.transpose(2, 0, 1))

    def describe(self, top: int) -> dict[str, Any]:
        possible = max(math.comb(len(discrete(self._state.spec)), 2), self._pairs.kept)
        return super().describe(top) | {
            "members": [
                expert._asdict() for expert in members(self._state.parameters.get(BLEND, ""))
            ],
            "pairs": {"kept": self._pairs.kept, "possible": possible},
        }

    def _question(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes
    ) -> tuple[Scores, _Question]:
        plain = self._score_equally(batch, timeline)
        terms = (evidence.log_likelihood for evidence in plain.evidence.values())
        evidence = sum(terms, np.zeros(plain.total.shape))
        rows = self._encoder.rows(batch, timeline.labels)
        pairs = self._pairs.values(batch)
        return plain, _Question(timeline, codes, plain.events, evidence, pairs, rows)

    def _question_of_one(
        self, row: CleanRow, terms: list[Any], timeline: Timeline, codes: ClassCodes
    ) -> _Question:
        events = self._state.events_by_class(codes.names)[:, None]
        evidence = np.array([[0.0] * len(codes), *terms]).sum(axis=0)[:, None]
        pairs = self._pairs.values_of_one(row.values)
        rows = self._encoder.row(row.values, timeline.labels)
        return _Question(timeline, codes, events, evidence, pairs, rows)

    def _answer(self, question: _Question) -> tuple[Floats, list[bytes]]:
        by_expert = self._ask(question)
        return self._serve(question, by_expert, self._blend.score(by_expert))

    def _teach(
        self, question: _Question, served: Sequence[bytes], into: Tally
    ) -> tuple[Floats, list[bytes]]:
        """Test, then tally the pairs, the recent rows and the blend."""
        timeline = question.timeline
        cells = recent_rows.encode(question.rows[timeline.learned], question.codes)
        by_expert = self._ask(question, cells)
        blend = Blend(self._state.parameters.get(BLEND, ""))  # a copy
        as_served = read_served(served, by_expert, question.codes)
        total = blend.test_then_train(by_expert, as_served, timeline.labels)
        self._pairs.tally(question.pairs, timeline, into)
        keys = map(recent_rows.key, range(self.next_sequence, blend.next_sequence))
        into.parameters.update(zip(keys, cells, strict=True))
        into.parameters[BLEND] = blend.encode()
        return self._serve(question, by_expert, total)

    def _serve(
        self, question: _Question, by_expert: ExpertScores, total: Floats
    ) -> tuple[Floats, list[bytes]]:
        served = write_served(by_expert, total, question.codes)
        return total + self._prior.split(question.events, question.codes.names)[1], served

    def _ask(self, question: _Question, cells: Sequence[str] = ()) -> ExpertScores:
        """What each expert says. `cells` are the rows that the question learns, encoded."""
        timeline, codes, events, evidence, pairs, rows = question
        scores = dict.fromkeys(NAMES, evidence)
        if evidence.size:
            sequences = sequences_of(self.next_sequence, timeline.learned)
            if cells or len(rows) > 1:
                past = PastRows(self._recent, self.next_sequence, codes, rows, cells)
                short = short_memories(past, rows, sequences)
            else:
                if not self._at_rest or self._at_rest.past_rows.classes is not codes:
                    past = PastRows(self._recent, self.next_sequence, codes, rows, ())
                    self._at_rest = ShortMemoriesAtRest(past)
                past, short = self._at_rest.past_rows, self._at_rest.score(rows)
            prior = np.log(events)
            scores = {
                "plain": (plain := prior + evidence),
                "prior": prior,
                "pairs": plain + self._pairs.dependence(pairs, timeline, events),
                **short,
                **self._geometry.score(past, rows, sequences),
            }
        return ExpertScores.of(scores, np.broadcast_to(events > 0, evidence.shape))


def _with_experts(found: dict[str, Any], by_expert: Floats) -> dict[str, Any]:
    """Add the term that makes the others add up. One that rules a class out is left out of it."""
    if not found["features"]:  # with no evidence the answer is the prior
        return found | {"members": {}}
    shown, terms = list(found["score"]), [found["prior"], *found["features"].values()]
    found["score"] = by_class(shown, by_expert.sum(axis=0))
    found["features"][BLENDED] = {
        label: None if score is None else score - sum(term[label] or 0 for term in terms)
        for label, score in found["score"].items()
    }
    return found | {
        "members": dict(zip(NAMES, map(partial(by_class, shown), by_expert), strict=True))
    }
