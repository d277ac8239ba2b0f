"""Tags: a row has any number of them, and each is a yes or a no.

A row is counted under each of its tags and under ALL_ROWS, so "without the tag" is a subtraction.
A tag that is on `N` of `n` rows has the share `π = (N + ½) / (n + 1)`. For a value that `A` rows
have, `C` of them with the tag:

    p = (C + 3π) / (A + 3)      L = logit p − logit π      w = √KL(p ‖ π)

A category's term is its `L`. A text has two: `Σ w·L / √max(Σ w, 1)`, and `max L`, since one word
often decides a tag. The log odds of a tag are a weighted sum of `logit π`, 1 and those terms.
"""

import json
import math
import struct
import zlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallybayes.counts.running import RunningCounts, Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import (
    MISSING,
    Batch,
    DictionaryColumn,
    Floats,
    Ints,
    Mask,
    Numbers,
    ranges,
)
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import Evidence, Feature
from tallybayes.features.categorical import Categorical
from tallybayes.features.datetime import Datetime
from tallybayes.features.numeric import Gaussian
from tallybayes.features.text_models import TokenModel
from tallybayes.features.tokens import GRAM, Texts
from tallybayes.features.vector import Vector
from tallybayes.learning import naive_bayes as explanation
from tallybayes.learning import outcomes
from tallybayes.learning.classifier import ModelUpdate, OnlineClassifier, Watcher, ignored_fields
from tallybayes.learning.cutoff import Check, CheckWindow
from tallybayes.learning.naive_bayes import Revisions
from tallybayes.learning.prediction import STATUSES, Answers, Prediction
from tallybayes.learning.state import ClassCodes, State, digest
from tallybayes.learning.weights import newton_for
from tallybayes.values import ALL_ROWS, join_tags, tags_of

_PRIOR_ROWS = 3  # how many rows a tag's share counts for, beside those that have a value
_LINEAR_TERM = 10.0  # past this, a number's term grows only by the logarithm
_LARGEST_TERM = 1e6
_MOST_LOG_ODDS = 500.0
_EXPLAINED_WORDS = 10

_SHARED = "tags"  # the parameter cell of the weights that all tags share
_TAG_TERMS = 16  # so many of the first terms also have a weight for each tag
_FIRST_STEP = 100  # rows
_SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 4096  # rows between steps
_HALF_LIFE = 20_000  # rows, of the curvature
_SHARED_DAMPING, _TAG_DAMPING = 8.0, 20.0
_LEAST_ROWS = 5  # of a tag, before it is fitted
_NEAR_MISS = 0.01  # a row leaves the weights of less likely tags alone, and so rewrites few cells

_CLAIM = struct.Struct("<If?")  # a likely tag of a served answer: code, log odds, and if accepted
_OK, _INCONCLUSIVE, _UNTRAINED = range(3)  # positions in STATUSES


class TagTimeline(Timeline):
    """A row is learned as several classes: ALL_ROWS, which comes first, and each of its tags."""

    def __init__(self, tags: list[str], has: Mask, learned: Mask) -> None:
        super().__init__([ALL_ROWS, *tags], np.where(learned, 0, MISSING))
        self.one_hot = np.vstack([learned, has & learned]).astype(float)

    def labels_of(self, rows: Ints) -> tuple[Ints, Ints]:
        owners, labels = self.one_hot.T.nonzero()
        sizes = np.bincount(owners, minlength=len(self.labels))
        starts, sizes = (sizes.cumsum() - sizes).take(rows), sizes.take(rows)
        return np.arange(len(rows)).repeat(sizes), labels.take(ranges(starts, sizes))

    def of_label(self, by_class: Floats) -> Floats:
        return by_class[:, None]


# The terms. Arrays are by class and row, where the first class is ALL_ROWS.


def _logit(p: Floats) -> Floats:
    logit: Floats = np.log(p / (1 - p))
    return logit


def _lift(counts: Floats, shares: Floats) -> Floats:
    """`L`. Pruning can leave a tag with a larger count than all rows have."""
    p = (np.minimum(counts, counts[0]) + _PRIOR_ROWS * shares) / (counts[0] + _PRIOR_ROWS)
    return _logit(p) - _logit(shares)


def _text_terms(
    feature: TokenModel, column: Texts, timeline: Timeline, shares: Floats
) -> tuple[list[Floats], Mask]:
    """Most tokens have never met most tags, so all are scored as if so, and then corrected.

    For such a token `w` and `L` are taken in a form that parts into the token's and the tag's
    factors, which is exact for a rare tag.
    """
    items, rows = column.items, len(column)
    running = RunningCounts(feature.counts, items, timeline)
    log_rest = np.log1p(-shares)
    scale, by_row, rarest = np.sqrt(-log_rest), np.zeros((3, rows)), np.zeros(rows)
    weight, total, top = *np.zeros((2, shares.size)), np.full(shares.size, -np.inf)
    for met in running:
        seen = met.by_item(met.counts * (met.places < rows))
        r = _PRIOR_ROWS / (seen + _PRIOR_ROWS)  # p over π, for a tag that it never met
        log_r = np.log(r)
        f = np.sqrt(np.maximum(r * log_r + 1 - r, 0))
        parts = f, f * log_r, f * (1 - r)
        for sums, part in zip(by_row, parts, strict=True):
            sums += np.bincount(met.rows, part, rows)
        np.maximum.at(rarest, met.rows, r * (seen > 0))

        share, rest, factor = (each.take(met.places) for each in (shares, log_rest, scale))
        seen = seen.take(met.items)
        p = (np.minimum(met.counts, seen) + _PRIOR_ROWS * share) / (seen + _PRIOR_ROWS)
        against = np.log(1 - p) - rest
        lift = np.log(p / share) - against
        w = np.sqrt(np.maximum(against + p * lift, 0))
        unmet = [part.take(met.items) for part in parts]
        np.add.at(weight, met.places, w - factor * unmet[0])
        np.add.at(total, met.places, w * lift - factor * (unmet[1] + rest * unmet[2]))
        np.maximum.at(top, met.places, lift)
    weight = weight.reshape(shares.shape) + scale * by_row[0]
    total = total.reshape(shares.shape) + scale * (by_row[1] + log_rest * by_row[2])
    top = np.maximum(top.reshape(shares.shape), np.log(rarest) + (1 - rarest) * log_rest)
    return [total / np.sqrt(np.maximum(weight, 1)), top], rarest > 0


def _number_term(feature: Gaussian, column: Numbers, timeline: Timeline) -> tuple[Floats, Mask]:
    shape = len(timeline.classes), len(column)
    n, mean, m2 = (np.broadcast_to(sums, shape) for sums in feature.running(column, timeline))
    others, gap = n[0] - n, mean[0] - mean
    pull = gap * n / np.maximum(others, 1)
    without = others, mean[0] + pull, np.maximum(m2[0] - m2 - gap * pull * n[0], 0)
    both = np.array([*zip((n, mean, m2), without, strict=True)]).reshape(3, 2, -1)
    means, variances, varies = feature.normals(*both)
    costs = (np.tile(column.values, len(n)) - means) ** 2 / variances + np.log(variances)
    usable = varies.reshape(shape) & column.present
    term = np.where(usable, np.nan_to_num(costs[1] - costs[0]).reshape(shape) / 2, 0)
    excess = (abs(term) - _LINEAR_TERM).clip(0, _LARGEST_TERM)
    return term.clip(-_LINEAR_TERM, _LINEAR_TERM) + np.sign(term) * np.log1p(excess), usable[0]


def _evidence(feature: Feature[Any], column: Any, timeline: Timeline, shares: Floats) -> Evidence:
    novelty, unseen = None, column.present
    if isinstance(feature, TokenModel):
        terms, given = _text_terms(feature, column, timeline, shares)
        terms = [np.where(given, term, 0) for term in terms]
        if isinstance(feature, Vector):
            means = np.zeros(shares.shape)
            if column.dimensions:
                means, novelty = feature.score_means(column, timeline)
                given = ~np.isnan(novelty)
            terms.insert(1, means - means[0])
    elif isinstance(feature, Categorical | Datetime):
        terms, given = [np.zeros(shares.shape)], np.zeros(len(column), bool)
        for values in (
            feature.parts(column) if isinstance(feature, Datetime) else [feature.categories(column)]
        ):
            stored = feature.counts.block(values.values, timeline.classes)
            counts = timeline.running_by_value(stored, values)
            terms[0] += _lift(counts, shares)
            given |= counts[0] > 0
    elif isinstance(feature, Gaussian):
        term, given = _number_term(feature, column, timeline)
        terms, unseen = [term], given
    else:  # a user's kind, for which all rows stand in for those without the tag
        scores, given, unseen, *_ = feature.score(column, timeline)
        terms = [np.nan_to_num(scores - scores[0]).clip(-_LINEAR_TERM, _LINEAR_TERM)]
    stacked = np.where(given, terms, 0)[:, 1:]
    return Evidence(stacked[0], given, unseen & ~given, novelty, stacked)


def _starting_weights(feature: Feature[Any]) -> list[float]:
    if isinstance(feature, Vector):
        return [1.0, 1.0, 0.0]
    return [1.0, 0.0] if isinstance(feature, TokenModel) else [1.0]


def weights_cell(tag: str) -> str:
    return f"{_SHARED}:{digest(tag)}"


class _Weights:
    """A term's weight is the sum of one that all tags share, and one for the tag.

    Both are fitted by Newton steps at fixed counts of rows, as feature weights are. The methods
    change only this object, and `cells` say how.
    """

    def __init__(self, state: State, tags: list[str]) -> None:
        self._stored, self._names = state.parameters, [*map(weights_cell, tags)]
        starts = {name: _starting_weights(state.features[name]) for name in state.spec.enabled}
        start = np.array([1.0, 0.0, *(w for weights in starts.values() for w in weights)])
        self._shared, self._size = newton_for(start, 0.5), min(len(start), _TAG_TERMS)
        # By tag: its weights, their gradient, and then the rows of their curvature.
        self._by_tag = np.zeros((len(tags), 2 + self._size, self._size))
        self._rows, self._due, self._taken_back = 0, _FIRST_STEP, 0
        self._learns = state.spec.learns_weights
        self._mark = f"{zlib.crc32(json.dumps(starts).encode())} "  # other features start afresh
        if self._learns and len(numbers := self._read(_SHARED)):
            progress, shared = numbers[:3], self._shared
            self._rows, self._due, self._taken_back = map(int, progress)
            shared.weights, shared.gradient, shared.packed = np.split(
                numbers[3:].copy(), [len(start), 2 * len(start)]
            )
            for fit, name in zip(self._by_tag, self._names, strict=True):
                if len(numbers := self._read(name)):
                    fit[:] = numbers.reshape(fit.shape)
        self._as_read = self._by_tag.copy()

    def weighted(self, terms: Floats) -> Floats:
        """Terms are by term, tag and row."""
        weights = np.tile(self._shared.weights, (len(self._by_tag), 1))
        weights[:, : self._size] += self._by_tag[:, 0]
        return terms * weights.T[:, :, None]

    def test_then_train(self, terms: Floats, has: Mask, rows: Floats, learned: Mask) -> Floats:
        """The log odds by tag and row. `rows` says how many each tag had by then."""
        counted, start = self._rows + np.cumsum(learned & self._learns), 0
        odds = np.empty(has.shape)
        while start < len(learned):
            part = slice(start, start := int(counted.searchsorted(self._due)) + 1)
            odds[:, part] = self.weighted(terms[:, :, part]).sum(axis=0)
            if self._learns and learned[part].any():
                fitted = learned[part] & (rows[:, part] >= _LEAST_ROWS)
                self._observe(terms[:, :, part], odds[:, part], has[:, part], fitted)
                self._rows = int(counted[part][-1])
                if self._rows == self._due:
                    self._step()
        return odds

    def take_back(self, rows: int) -> None:
        """Their part cannot be subtracted. If they are many, the next labels move it quickly."""
        self._taken_back += rows
        if self._taken_back > max(self._period, _FIRST_STEP):
            self._rows, self._due, self._taken_back = 0, _FIRST_STEP, 0
            self._shared, self._by_tag[:, 1:] = newton_for(self._shared.weights, 0.5), 0

    def cells(self) -> dict[str, str]:
        if not self._learns:
            return {}
        changed = np.flatnonzero((self._by_tag != self._as_read).any(axis=(1, 2)))
        progress, shared = [self._rows, self._due, self._taken_back], self._shared
        cells = {self._names[at]: self._by_tag[at] for at in changed}
        cells[_SHARED] = np.concatenate([progress, shared.weights, shared.gradient, shared.packed])
        return {
            name: self._mark + b2a_base64(numbers.astype("<f8").tobytes(), newline=False).decode()
            for name, numbers in cells.items()
        }

    @property
    def _period(self) -> int:
        return min(max(self._rows // 16, _SHORTEST_PERIOD), _LONGEST_PERIOD)

    def _read(self, name: str) -> Floats:
        _, mark, data = self._stored.get(name, "").partition(self._mark)
        return np.frombuffer(a2b_base64(data if mark else ""), "<f8")

    def _observe(self, terms: Floats, odds: Floats, has: Mask, fitted: Mask) -> None:
        wrong_way = (terms * (1 - 2 * has))[:, fitted]
        gaps = np.stack([np.zeros_like(wrong_way), wrong_way], axis=1)
        against = np.exp(np.minimum(odds * (1 - 2 * has), _MOST_LOG_ODDS))[fitted]
        self._shared.observe(gaps, np.array([np.ones_like(against), against]))

        errors = _sigmoid(odds) - has
        errors = (errors * (fitted & (has | (errors >= _NEAR_MISS))))[:, None]
        by_tag = terms[: self._size].transpose(1, 0, 2)
        self._by_tag[:, 1] += (by_tag * errors).sum(axis=2)
        self._by_tag[:, 2:] += (by_tag * abs(errors) / 2) @ by_tag.transpose(0, 2, 1)

    def _step(self) -> None:
        self._due, self._taken_back = self._rows + self._period, 0
        decay = min(0.5 ** (self._period / _HALF_LIFE), math.sqrt(self._rows / self._due))
        self._shared.step(_SHARED_DAMPING, np.ones(len(self._shared.weights), bool), decay)
        fits = self._by_tag[moved := self._by_tag[:, 1].any(axis=1)]
        damped = fits[:, 2:] + _TAG_DAMPING * np.eye(self._size)
        fits[:, 0] -= np.linalg.solve(damped, fits[:, 1, :, None])[:, :, 0]
        fits[:, 1] = 0
        fits[:, 2:] *= decay
        self._by_tag[moved] = fits


def _sigmoid(odds: Floats) -> Floats:
    p: Floats = 1 / (1 + np.exp(-odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)))
    return p


class _Scores(NamedTuple):
    terms: Floats  # by term, tag and row
    rows: Floats  # by tag and row: how many the tag had
    evidence: dict[str, Evidence]
    novelty: Floats  # by row; NaN where there is none


class _Verdicts(NamedTuple):
    """By tag and row, before the cutoff has its say."""

    probabilities: Floats
    odds: Floats  # rounded as a check's are, so that a tag at the cutoff passes it
    likely: Mask
    sure: Mask  # by row
    trained: Mask  # by row

    def under(self, cutoffs: Floats | float) -> tuple[Mask, Ints]:
        """The tags that apply, and each row's status. Until there is a cutoff, none is `ok`."""
        applies = self.likely & ((self.odds >= cutoffs) | (cutoffs == math.inf))
        sure = self.sure & (applies == self.likely).all(axis=0) & (cutoffs < math.inf)
        return applies, np.where(self.trained, np.where(sure, _OK, _INCONCLUSIVE), _UNTRAINED)

    def checks(self, codes: ClassCodes, has: Mask, weights: Mask) -> list[list[Check]]:
        """By row, one for each likely tag."""
        found: list[list[Check]] = [[] for _ in self.sure]
        rows, tags = self.likely.T.nonzero()
        columns = self.odds[tags, rows], weights[rows], has[tags, rows], self.sure[rows]
        for row, code, *check in zip(
            *(c.tolist() for c in (rows, codes.by_position[tags], *columns)), strict=True
        ):
            found[row].append(Check._make([*check, 0, code]))
        return found


class TagClassifier(OnlineClassifier):
    """Its labels and its answers are sets of tags, each written as `join_tags` does."""

    _at_rest: tuple[int, _Weights] | None = None  # as of that version of the state

    def learn_one(self, row: CleanRow, label: str) -> None:
        self.learn(self._as_batch(row._replace(label=label)))

    def tally(self, batch: Batch) -> Tally:
        codes, names = self._read_tags(batch, self.codes)
        tally = Tally()
        for _, part in self._parts(batch, len(codes)):
            timeline = TagTimeline(codes.names, self._has(part, codes), part.labels.present)
            tally += self._tally(part, timeline)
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
        (codes, names), spec = self._read_tags(batch, self.codes), self.spec
        learn = np.ones(len(batch), bool) if learn is None else learn
        window = (window or CheckWindow(spec, self.parameters)) if spec.checks_answers else None
        update, weights, state = ModelUpdate(), _Weights(self.state, codes.names), self.state
        found = [update.outcomes]
        for rows, part in self._parts(batch, len(codes)) if len(batch) else ():
            has, learned = self._has(part, codes), learn[rows]
            timeline = TagTimeline(codes.names, has, learned)
            scores = self._score(state, part, timeline)
            odds = weights.test_then_train(scores.terms, has, scores.rows, learned)
            verdicts, cutoffs = self._decide(scores, odds), np.full(len(part), -math.inf)
            if window:
                served = self._served_checks(served_scores[rows], codes, has, learned)
                checks = verdicts.checks(codes, has, learned)
                cutoffs = window.follow_tags(checks, served, verdicts.sure & learned)
                update.served_scores += _pack_claims(checks, cutoffs)
            applies, statuses = verdicts.under(cutoffs)
            found.append(
                outcomes.record_tags(codes, has, applies, verdicts.probabilities, statuses)
            )
            update.added += (tally := self._tally(part, timeline))
            for name, evidence in scores.evidence.items():
                update.unseen[name] = update.unseen.get(name, 0) + int(evidence.unseen.sum())
            if rows.stop < len(batch) and timeline.learns:
                state = state.scratch() if state is self.state else state
                state.add(tally)
        update.with_tags = np.concatenate(found)
        update.outcomes = outcomes.of_rows(update.with_tags)
        update.added.names = {tag: names[tag] for tag in update.added.classes}
        update.added.parameters |= weights.cells() if learn.any() else {}
        if window:
            update.added.parameters |= window.cells()
            update.accepted_rows = window.accepted_rows
        self._keep(codes, update.added)
        return update

    def revise(self, update: ModelUpdate, revisions: Revisions) -> None:
        codes, _ = self._read_tags(revisions.new, self.codes_after(update))
        update.added += self.tally(revisions.new)
        update.removed += self.tally(revisions.old)
        after = State(self.spec)
        after.add(Tally(self.class_counts, parameters=self.parameters))
        after.add(Tally(update.added.classes, parameters=update.added.parameters))
        after.add(-Tally(update.removed.classes))
        weights = _Weights(after, after.classes)
        weights.take_back(len(revisions.old))
        cells = weights.cells() | {weights_cell(t): "" for t in codes if t not in after.codes}
        update.added.parameters |= cells if after.events else dict.fromkeys(cells, "")
        self._keep(codes, update.added)

    def predict(self, batch: Batch) -> tuple[Answers, list[bytes]]:
        (shown, events), parts, served = self._shown_and_events(), [], list[bytes]()
        cutoff = self.decision.cutoff if self.spec.precision else -math.inf
        for _, part in self._parts(batch, len(shown)):
            scores = self._score(self.state, part, self._fixed(part))
            verdicts = self._decide(scores, self._weights.weighted(scores.terms).sum(axis=0))
            unseen = np.array([evidence.unseen for evidence in scores.evidence.values()])
            parts.append((verdicts.probabilities, *verdicts.under(cutoff), unseen, scores.novelty))
            if self.spec.checks_answers:
                checks = verdicts.checks(self.codes, verdicts.likely, verdicts.sure)
                served += _pack_claims(checks, np.full(len(part), cutoff))
        probabilities, applies, statuses, unseen, novelty = map(np.hstack, zip(*parts, strict=True))
        names, nothing = np.array(shown, object), DictionaryColumn[Any].repeat(None, len(batch))
        sets = DictionaryColumn[Any].of([tuple(names[row]) if shown else None for row in applies.T])
        return Answers(
            shown,
            probabilities.T,
            events,
            status=DictionaryColumn(STATUSES, statuses),
            label=sets.map(join_tags),
            ignored=ignored_fields(batch, unseen),
            id=batch.ids,
            error=nothing,
            explanation=nothing,
            audit=nothing,
            novelty=Numbers(novelty),
            multilabel=True,
        ), served

    def predict_one(self, row: CleanRow) -> tuple[Prediction, bytes]:
        answers, served = self.predict(self._as_batch(row))
        return answers[0], b"".join(served)

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The scores are log odds. A word shows its `L`, which has no weight."""
        shown, by_tag = self._shown_and_events()[0], explanation.by_class
        for _, part in self._parts(batch, len(shown)):
            scores = self._score(self.state, part, self._fixed(part))
            terms = self._weights.weighted(scores.terms)
            features = self._by_feature(terms)
            values = {name: column.to_list() for name, column in part.features.items()}
            for row in range(len(part)):
                given = [name for name, found in scores.evidence.items() if found.given[row]]
                words = {name: self._telling_words(name, values[name][row]) for name in given}
                yield {
                    "score": by_tag(shown, terms[:, :, row].sum(axis=0)),
                    "prior": by_tag(shown, terms[:2, :, row].sum(axis=0)),
                    "features": {name: by_tag(shown, features[name][:, row]) for name in given},
                    "tokens": {name: found for name, found in words.items() if found},
                }

    def describe(self, top: int) -> dict[str, Any]:
        """A weight is the mean over the tags."""
        found = explanation.describe(self.state, np.log(self._shares()[1:, 0]), top)
        if self.spec.learns_weights and self.classes:
            weights = self._weights.weighted(np.ones((1, 1, 1))).mean(axis=(1, 2))
            found["prior_weight"] = float(weights[0])
            found["weights"] = {name: float(w) for name, w in self._by_feature(weights).items()}
        return found

    def _by_feature(self, terms: Floats) -> dict[str, Floats]:
        """The sum of each feature's terms, which follow the prior's two."""
        sums, at = {}, 2
        for name in self.spec.enabled:
            size = len(_starting_weights(self.features[name]))
            sums[name] = terms[at : (at := at + size)].sum(axis=0)
        return sums

    @property
    def _weights(self) -> _Weights:
        if not self._at_rest or self._at_rest[0] != self.state.version:
            self._at_rest = self.state.version, _Weights(self.state, self.classes)
        return self._at_rest[1]

    def _shares(self, events: Floats | None = None) -> Floats:
        """`π`, from the rows of each class; by default, those that are stored."""
        if events is None:
            events = self.state.events_by_class([ALL_ROWS, *self.classes])[:, None]
        shares: Floats = (np.minimum(events, events[0]) + 0.5) / (events[0] + 1)
        return shares

    def _score(self, state: State, batch: Batch, timeline: Timeline) -> _Scores:
        events = timeline.running(state.events_by_class(timeline.classes)) + np.zeros(len(batch))
        shares = self._shares(events)
        with np.errstate(all="ignore"):
            evidence = {
                name: _evidence(state.features[name], column, timeline, shares)
                for name, column in batch.features.items()
            }
        terms: list[Any] = [[_logit(shares[1:]), np.ones_like(shares[1:])]]
        terms += [found.terms for found in evidence.values()]
        novelty = [found.novelty for found in evidence.values() if found.novelty is not None]
        most_novel = np.fmax.reduce([np.full(len(batch), np.nan), *novelty])
        return _Scores(np.concatenate(terms), events[1:], evidence, most_novel)

    def _decide(self, scores: _Scores, odds: Floats) -> _Verdicts:
        spec, known = self.spec, scores.rows > 0
        probabilities = _sigmoid(odds) * known
        likely = known & (
            probabilities >= (0.5 if spec.threshold is None else spec.threshold) - 1e-9
        )
        doubtful = np.maximum(probabilities, 1 - probabilities) < spec.min_confidence
        sure = np.logical_or.reduce([found.given for found in scores.evidence.values()])
        sure &= ~(doubtful | likely & (scores.rows < spec.min_events)).any(axis=0)
        if spec.max_novelty is not None:
            sure &= ~(scores.novelty > spec.max_novelty)
        rounded = odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS).astype(np.float32).astype(float)
        return _Verdicts(probabilities, rounded, likely, sure, known.sum(axis=0) > 0)

    def _tally(self, batch: Batch, timeline: TagTimeline) -> Tally:
        rows, labels = timeline.labels_of(np.arange(len(batch)))
        counts = np.bincount(labels, minlength=len(timeline.classes)).tolist()
        tally = Tally({label: n for label, n in zip(timeline.classes, counts, strict=True) if n})
        for name, column in batch.features.items() if timeline.learns else ():
            if (feature := self.features[name]).counts_several_labels:
                feature.tally(column, timeline, tally)
            else:  # a row comes once for each of its classes
                feature.tally(column.take(rows), Timeline(timeline.classes, labels), tally)
        return tally

    def _read_tags(self, batch: Batch, known: ClassCodes) -> tuple[ClassCodes, dict[str, str]]:
        """The tags of model and batch, and how the batch first wrote each."""
        names: dict[str, str] = {}
        for label in dict.fromkeys([*batch.labels.to_list(), *batch.labels.values]):
            names = {self.spec.fold(tag): tag for tag in tags_of(label)} | names
        return known.including(names), names | {ALL_ROWS: ALL_ROWS}

    def _has(self, batch: Batch, codes: ClassCodes) -> Mask:
        """By tag and row."""
        has = np.zeros((len(batch.labels.values) + 1, len(codes)), bool)
        for tags, label in zip(has, batch.labels.values, strict=False):
            tags[[codes.positions[self.spec.fold(tag)] for tag in tags_of(label)]] = True
        return has.take(batch.labels.codes, axis=0).T

    def _fixed(self, batch: Batch) -> Timeline:
        return Timeline.fixed([ALL_ROWS, *self.classes], len(batch))

    def _as_batch(self, row: CleanRow) -> Batch:
        columns = {n: self.features[n].column_of([row.values.get(n)]) for n in self.spec.enabled}
        others: list[Any] = [row.label, row.id, tuple(row.unknown) or None]
        return Batch(columns, *(DictionaryColumn.repeat(value, 1) for value in others))

    def _served_checks(
        self, served: Sequence[bytes], codes: ClassCodes, has: Mask, learned: Mask
    ) -> dict[int, list[Check]]:
        """By row, what its label makes of the answer that it got."""
        found: dict[int, list[Check]] = {}
        for row, packed in enumerate(served):
            if packed and learned[row]:
                claims = [*_CLAIM.iter_unpack(packed[1:])]
                places = codes.find(np.array([code for code, *_ in claims], np.intp))
                found[row] = [
                    Check(odds, 1, bool(has[at, row]), accepted, 0, int(codes.by_position[at]))
                    for at, (_, odds, accepted) in zip(places, claims, strict=True)
                    if at != MISSING  # it has been retired since
                ]
        return found

    def _telling_words(self, name: str, value: Any) -> dict[str, dict[str, float | None]]:
        feature: Any = self.features[name]
        words = [*dict.fromkeys(t for t in feature.tokens(value) if not t.startswith(GRAM))]
        if not words:
            return {}
        counts = feature.counts.block(words, [ALL_ROWS, *self.classes])[:, :-1]
        lifts, shown = _lift(counts, self._shares())[1:], self._shown_and_events()[0]
        order = np.argsort(-lifts.max(axis=0), kind="stable")
        best = order[counts[0, order] > 0][:_EXPLAINED_WORDS]
        return {words[at]: explanation.by_class(shown, lifts[:, at]) for at in best}


def _pack_claims(checks: list[list[Check]], cutoffs: Floats) -> list[bytes]:
    """The first byte tells an answer without tags from no answer."""
    return [
        b"t" + b"".join(_CLAIM.pack(c.claim, c.log_odds, c.passes(cutoff)) for c in row)
        for row, cutoff in zip(checks, cutoffs.tolist(), strict=True)
    ]
