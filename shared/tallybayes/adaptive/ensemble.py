"""The adaptive scorer: it asks each expert, and blends what they say.

The blend is a weighted sum of the experts' log probabilities, learned by online Newton steps. It
minimises log loss, and its weights need not add up to one, so it also calibrates.
"""

import math
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallybayes.adaptive import recent_rows
from tallybayes.adaptive.experts import RecentExperts
from tallybayes.adaptive.pairs import PAIRS, Pairs, discrete
from tallybayes.adaptive.recent_rows import PastRows, RecentRows, RowEncoder, Rows, sequences_of
from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import as_row_scores
from tallybayes.learning.naive_bayes import NaiveBayes, Revisions, RowScores, Scores, by_class
from tallybayes.learning.outcomes import MIN_PROBABILITY
from tallybayes.learning.state import CODES, ClassCodes, State
from tallybayes.learning.weights import Newton, weighted_sum

BLEND = "blend"  # the parameter cell that holds the state
BLENDED = "_blend"  # in an explanation, the term that leads from the plain score to the blend's

# Each expert's name, its weight in a new model, and whether it is a short memory.
# The stored blend and the served scores follow this order.
_EXPERTS = (
    ("plain", 0.1, False),
    ("prior", 0.0, False),
    ("pairs", 0.1, False),
    ("half_life_200", 0.0, True),
    ("half_life_20", 0.0, True),
    ("last_labels", 0.0, True),
    ("linear", 0.4, False),
    ("recent_linear", 0.0, True),
    ("neighbours", 0.4, False),
    ("fading_neighbours", 0.0, True),
    ("recent_neighbours", 0.0, True),
)
NAMES = [name for name, _, _ in _EXPERTS]
_SHORT = np.array([short for _, _, short in _EXPERTS])
_BOUNDS = np.cumsum([len(NAMES), len(NAMES), 2, len(NAMES) + 1])  # of the state's parts

_FLOOR = -15.0  # of an expert's log probability, so that none has a veto
_PERIOD = 128  # rows between steps, at most
_STEP_LOSS_THRESHOLD = 12.0  # log loss since the last step that brings the next one forward
_HALF_LIFE = 300  # rows, of the curvature and of the losses
_DAMPING = 10.0
_L1_PENALTY = 0.004  # log loss that a short memory must save, for each unit of weight that it holds
_CAUTION = 0.2
_LARGER_PARTS = 8  # a cut costs a pass over every changed cell, so there are fewer than plainly


class Expert(NamedTuple):
    name: str
    weight: float  # its share of the weights' magnitudes; the shares add up to one
    log_loss: float  # of late, were it alone
    short: bool


class ExpertScores(NamedTuple):
    """What the experts said of some rows."""

    scores: Floats  # log probabilities by expert, class and row
    barred: Floats  # by class and row: minus infinity for a class not yet met, else zero


class Blend(Newton):
    """Read from the cell BLEND, which is empty in a new model."""

    def __init__(self, cell: str) -> None:
        super().__init__(np.array([weight for _, weight, _ in _EXPERTS]), _CAUTION)
        self.next_sequence = 0
        self._pending = np.zeros(2)  # the rows since the last step, and the blend's loss on them
        self.losses = np.zeros(len(NAMES) + 1)  # decayed sums: each expert's loss, then the rows
        if cell:
            next_sequence, data = cell.split()
            parts = np.split(np.frombuffer(a2b_base64(data), "<f8").astype(float), _BOUNDS)
            self.weights, self.gradient, self._pending, self.losses, self.packed = parts
            self.next_sequence = int(next_sequence)

    def encode(self) -> str:
        parts = [self.weights, self.gradient, self._pending, self.losses, self.packed]
        data = b2a_base64(np.concatenate(parts).astype("<f8").tobytes(), newline=False).decode()
        return f"{self.next_sequence} {data}"

    def test_then_train(
        self, by_expert: ExpertScores, served: ExpertScores, labels: Ints
    ) -> Floats:
        """Score `by_expert`, while learning from what was `served` for the labelled rows."""
        learned, rows = labels != MISSING, np.arange(len(labels))
        sequences = sequences_of(self.next_sequence, learned)
        useful = learned & (served.barred[labels, rows] == 0)
        truths = served.scores[:, labels, rows]
        gaps = (served.scores - truths[:, None]) * useful
        barred = np.where(useful, served.barred, 0)
        losses = np.vstack([np.minimum(-truths, -np.log(MIN_PROBABILITY)) * useful, useful])

        total, start = by_expert.barred.copy(), 0
        while start < len(labels):
            due = recent_rows.period(int(sequences[start]), _PERIOD).stop
            ahead = slice(start, min(int(sequences.searchsorted(due)), start + 2 * _PERIOD))
            taken = self._take(gaps[:, :, ahead], barred[:, ahead], useful[ahead])
            run, start = slice(start, start + taken), start + taken
            total[:, run] += weighted_sum(self.weights, by_expert.scores[:, :, run])
            self.losses += losses[:, run].sum(axis=1)
            is_due = sequences[start - 1] + learned[start - 1] == due
            if is_due or self._pending[1] >= _STEP_LOSS_THRESHOLD:
                self._step()
        self.next_sequence += int(learned.sum())
        return total

    def _take(self, gaps: Floats, barred: Floats, useful: Mask) -> int:
        """Observe rows until their loss calls for a step, and say how many."""
        odds = self.odds(gaps, barred)
        suffered = self._pending[1] + (np.log(odds.sum(axis=0)) * useful).cumsum()
        rows = min(int(suffered.searchsorted(_STEP_LOSS_THRESHOLD)) + 1, len(useful))
        self._pending[:] = self._pending[0] + np.count_nonzero(useful[:rows]), suffered[rows - 1]
        self.observe(gaps[:, :, :rows], odds[:, :rows])
        return rows

    def _step(self) -> None:
        """A short memory can only speak for a class, so its weight stops at zero."""
        rows = self._pending[0]
        decay = 0.5 ** (rows / _HALF_LIFE)
        self.gradient += _L1_PENALTY * rows * _SHORT
        self.step(_DAMPING, _SHORT, decay)
        self.losses *= decay
        self._pending[:] = 0


def members(cell: str) -> list[Expert]:
    """How each expert stands, from the cell BLEND."""
    if not cell:
        return []
    blend = Blend(cell)
    shares = abs(blend.weights) / max(abs(blend.weights).sum(), 1e-300)
    losses = blend.losses[:-1] / max(blend.losses[-1], 1e-300)
    return list(map(Expert, NAMES, shares.tolist(), losses.tolist(), _SHORT.tolist()))


# Served scores: what the experts said of a row, kept with its id until its label comes. The bytes
# list the likeliest classes. Their first record stands for all the others: it holds their number,
# and the mean of their scores.

_LISTED = 12
_RECORD = np.dtype([("code", "<u4"), ("scores", "<f2", (len(NAMES),))])


def write_served(by_expert: ExpertScores, totals: Floats, classes: ClassCodes) -> list[bytes]:
    """The bytes for each row. `totals` are the blend's scores, by class and row."""
    scores, others = by_expert.scores.transpose(2, 0, 1), by_expert.barred.T == 0
    rows = np.arange(len(scores))[:, None]
    listed = np.argsort(-totals.T, axis=1, kind="stable")[:, :_LISTED]
    records = np.zeros((len(rows), 1 + listed.shape[1]), _RECORD)
    records["code"][:, 1:] = classes.by_position.take(listed) * others[rows, listed]
    records["scores"][:, 1:] = scores[rows, :, listed]
    if len(totals) > _LISTED:
        others[rows, listed] = False
        records["code"][:, 0] = count = others.sum(axis=1)
        sums = np.einsum("rec,rc->re", scores, others)
        records["scores"][:, 0] = sums / np.maximum(count, 1)[:, None]
    data, size = records.tobytes(), records.shape[1] * _RECORD.itemsize
    return [data[start : start + size] for start in range(0, len(data), size)]


def read_served(
    served: Sequence[bytes], otherwise: ExpertScores, classes: ClassCodes
) -> ExpertScores:
    """The scores that were served; for a row that has none, those given."""
    rows = [row for row, data in enumerate(served) if data and not len(data) % _RECORD.itemsize]
    if not rows:
        return otherwise
    records = np.frombuffer(b"".join(served[row] for row in rows), _RECORD)
    sizes = np.array([len(served[row]) // _RECORD.itemsize for row in rows])
    heads = np.cumsum(sizes) - sizes
    scores, barred = otherwise.scores.copy(), otherwise.barred.copy()
    scores[:, :, rows] = records["scores"][heads].T[:, None]
    barred[:, rows] += np.where(records["code"][heads] > 0, 0, -np.inf)

    positions = classes.find(records["code"].astype(np.intp))
    positions[heads] = MISSING
    listed = positions != MISSING
    owners, positions = np.repeat(rows, sizes)[listed], positions[listed]
    scores[:, positions, owners] = records["scores"][listed].T
    barred[positions, owners] = otherwise.barred[positions, owners]
    return ExpertScores(scores, barred)


class _Question(NamedTuple):
    """Some rows, in the form that each expert reads."""

    timeline: Timeline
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
    def next_sequence(self) -> int:
        return self._blend.next_sequence

    @property
    def nbytes(self) -> int:
        return self._recent.nbytes + self._experts.nbytes

    def configure(self) -> None:
        super().configure()
        self._encoder = RowEncoder(self._state.spec, self._state.features)
        self._experts = RecentExperts(self._encoder)

    def follow(self, parameters: Mapping[str, str]) -> None:
        self._recent.set(parameters)
        self._experts.cached_for = None
        if BLEND in parameters:
            self._blend = Blend(parameters[BLEND])

    def working_set(self, batch: Batch, classes: int) -> Ints:
        plain = super().working_set(batch, 1)  # the short memories lay out every token
        return (plain + len(batch.features) + self._pairs.width + len(NAMES)) // _LARGER_PARTS + 1

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores:
        return self.test_then_tally(batch, timeline, codes, ())[0]

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        tally = super().tally(batch, timeline)
        self._pairs.tally(self._pairs.values(batch), timeline, tally)
        return tally

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]:
        plain, question = self._question(batch, timeline)
        tally = super().tally(batch, timeline) if timeline.learns else Tally()
        total, served = self._answer(question, codes, tally, served_scores)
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
            question = self._question_of_one(row, terms, Timeline.fixed(codes.names, 1))
            total, served = self._answer(question, codes, Tally())
        scores, novelty = as_row_scores(total[:, 0]), self._novelty_of_one(row)
        return RowScores(scores, prior, events, bool(terms), unseen, served[0], novelty)

    def tally_one(self, row: CleanRow, label: str) -> Tally:
        tally, folded = super().tally_one(row, label), self._state.spec.fold(label)
        codes = self._state.codes.including([folded])
        timeline = Timeline(codes.names, np.array([codes.positions[folded]]))
        with np.errstate(all="ignore"):
            terms = self._evidence_of_one(row, codes.names)[1]
            self._answer(self._question_of_one(row, terms, timeline), codes, tally)
        if codes.cell:
            tally.parameters[CODES] = codes.cell
        return tally

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Naive Bayes's terms and one for the blend; and the same score, expert by expert."""
        classes, plain = self._state.classes, super().explain(batch)
        if not classes:
            return plain
        with np.errstate(all="ignore"):
            _, question = self._question(batch, Timeline.fixed(classes, len(batch)))
            by_expert, _ = self._ask(question, self._state.codes)
            terms = by_expert.scores * self._blend.weights[:, None, None]
            terms[NAMES.index("prior")] += self._prior.split(question.events, classes)[1]
        return map(_with_experts, plain, terms.transpose(2, 0, 1))

    def describe(self, top: int) -> dict[str, Any]:
        possible = max(math.comb(len(discrete(self._state.spec)), 2), self._pairs.kept)
        experts = members(self._state.parameters.get(BLEND, ""))
        return super().describe(top) | {
            "members": [expert._asdict() for expert in experts],
            "pairs": {"kept": self._pairs.kept, "possible": possible},
        }

    def _question(self, batch: Batch, timeline: Timeline) -> tuple[Scores, _Question]:
        plain = self._score_equally(batch, timeline)
        terms = (evidence.log_likelihood for evidence in plain.evidence.values())
        evidence = sum(terms, np.zeros(plain.total.shape))
        rows = self._encoder.rows(batch, timeline.labels)
        return plain, _Question(timeline, plain.events, evidence, self._pairs.values(batch), rows)

    def _question_of_one(self, row: CleanRow, terms: list[Any], timeline: Timeline) -> _Question:
        events = self._state.events_by_class(timeline.classes)[:, None]
        evidence = np.array([[0.0] * len(events), *terms]).sum(axis=0)[:, None]
        rows = self._encoder.row(row.values, timeline.labels)
        return _Question(timeline, events, evidence, self._pairs.values_of_one(row.values), rows)

    def _answer(
        self, question: _Question, codes: ClassCodes, into: Tally, served: Sequence[bytes] = ()
    ) -> tuple[Floats, list[bytes]]:
        """The scores, and those to serve. It tallies the pairs, the recent rows and the blend."""
        timeline = question.timeline
        by_expert, cells = self._ask(question, codes)
        if timeline.learns:
            blend = Blend(self._state.parameters.get(BLEND, ""))  # a copy
            as_served = read_served(served, by_expert, codes)
            total = blend.test_then_train(by_expert, as_served, timeline.labels)
            self._pairs.tally(question.pairs, timeline, into)
            keys = map(recent_rows.key, range(self.next_sequence, blend.next_sequence))
            into.parameters.update(zip(keys, cells, strict=True))
            into.parameters[BLEND] = blend.encode()
        else:
            total = weighted_sum(self._blend.weights, by_expert.scores) + by_expert.barred
        swap = self._prior.split(question.events, codes.names)[1]
        return total + swap, write_served(by_expert, total, codes)

    def _ask(self, question: _Question, codes: ClassCodes) -> tuple[ExpertScores, list[str]]:
        """What each expert says, and the cells of the rows that are learned."""
        timeline, events, evidence, pairs, rows = question
        past = PastRows(self._recent, self.next_sequence, codes, rows)
        scores = np.empty((len(NAMES), *evidence.shape))
        if evidence.size:
            plain, prior, paired = scores[:3]
            prior[:] = np.log(events)
            plain[:] = prior + evidence
            paired[:] = plain + self._pairs.dependence(pairs, timeline, events)
            self._experts.score(past, rows, scores[3:])
        barred = np.where(np.broadcast_to(events > 0, evidence.shape), 0, -np.inf)
        scores = np.fmax(scores, -1e300) + barred
        scores -= scores.max(axis=1, keepdims=True, initial=-1e300)
        scores -= np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return ExpertScores(np.fmax(scores, _FLOOR), barred), past.cells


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
    experts = zip(NAMES, by_expert, strict=True)
    return found | {"members": {name: by_class(shown, scores) for name, scores in experts}}
