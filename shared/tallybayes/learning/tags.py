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
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tallybayes.counts.running import RunningCounts, Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints, Mask, ranges
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import Evidence, Feature
from tallybayes.features.categorical import Categorical
from tallybayes.features.datetime import Datetime
from tallybayes.features.numeric import Gaussian
from tallybayes.features.text_models import TokenModel
from tallybayes.features.tokens import GRAM, Texts
from tallybayes.features.vector import Vector
from tallybayes.learning.classifier import ModelUpdate, OnlineClassifier
from tallybayes.learning.cutoff import Check, as_checked
from tallybayes.learning.naive_bayes import (
    EXPLAINED_TOKENS,
    NaiveBayes,
    Revisions,
    Scores,
    by_class,
)
from tallybayes.learning.prediction import Checking, Decision, Prediction, Verdicts, status_codes
from tallybayes.learning.state import ClassCodes, State, digest
from tallybayes.learning.weights import newton_for
from tallybayes.values import ALL_ROWS, join_tags, tags_of

_PRIOR_ROWS = 3  # how many rows a tag's share counts for, beside those that have a value
_LINEAR_TERM = 10.0  # past this, a number's term grows only by the logarithm
_LARGEST_TERM = 1e6
_MOST_LOG_ODDS = 500.0

_SHARED = "tags"  # the parameter cell of the weights that all tags share
_TAG_TERMS = 16  # so many of the first terms also have a weight for each tag
_FIRST_STEP = 100  # rows
_SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 4096  # rows between steps
_HALF_LIFE = 20_000  # rows, of the curvature
_SHARED_DAMPING, _TAG_DAMPING = 8.0, 20.0
_LEAST_ROWS = 5  # of a tag, before it is fitted
_NEAR_MISS = 0.01  # a row leaves the weights of less likely tags alone, and so rewrites few cells

_CLAIM = struct.Struct("<If?")  # a likely tag of a served answer: code, log odds, and if accepted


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


def _number_term(feature: Gaussian, column: Any, timeline: Timeline) -> tuple[Floats, Mask]:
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
        if isinstance(feature, Vector):
            terms = [np.where(given, term, 0) for term in terms]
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

    def __init__(self, state: State, tags: list[str], stored: Mapping[str, str]) -> None:
        self._stored, self._names = stored, [*map(weights_cell, tags)]
        starts = {name: _starting_weights(state.features[name]) for name in state.spec.enabled}
        self._starts = starts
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

    def by_feature(self, terms: Floats) -> dict[str, Floats]:
        """The sum of each feature's terms, which follow the prior's two."""
        parts = np.split(terms[2:], np.cumsum([*map(len, self._starts.values())])[:-1])
        return {name: part.sum(axis=0) for name, part in zip(self._starts, parts, strict=True)}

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


def _shares(events: Floats) -> Floats:
    """`π`, from the rows of each class."""
    shares: Floats = (np.minimum(events, events[0]) + 0.5) / (events[0] + 1)
    return shares


class TagScorer(NaiveBayes):
    """Its scores are log odds, by tag and row."""

    _weights_at: tuple[int, _Weights] | None = None  # as of that version of the state

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores:
        scores, terms = self._unweighted(batch, self._fixed(len(batch)))
        return scores._replace(total=self._stored_weights.weighted(terms).sum(axis=0))

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        rows, labels = timeline.labels_of(np.arange(len(batch)))
        counts = np.bincount(labels, minlength=len(timeline.classes)).tolist()
        tally = Tally({label: n for label, n in zip(timeline.classes, counts, strict=True) if n})
        for name, column in batch.features.items() if timeline.learns else ():
            if (feature := self._state.features[name]).counts_several_labels:
                feature.tally(column, timeline, tally)
            else:  # a row comes once for each of its classes
                feature.tally(column.take(rows), Timeline(timeline.classes, labels), tally)
        return tally

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]:
        (scores, terms), tally = self._unweighted(batch, timeline), self.tally(batch, timeline)
        weights = _Weights(self._state, codes.names, self._state.parameters)
        has = timeline.one_hot[1:] > 0
        odds = weights.test_then_train(terms, has, scores.events, timeline.learned)
        tally.parameters = weights.cells() if timeline.learns else {}
        return scores._replace(total=odds), tally

    def describe(self, top: int) -> dict[str, Any]:
        """A weight is the mean over the tags."""
        found = super().describe(top) | {"priors": self._stored_shares[1:, 0].tolist()}
        if self._state.spec.learns_weights and self._state.classes:
            weights = self._stored_weights.weighted(np.ones((1, 1, 1))).mean(axis=(1, 2))
            by_feature = self._stored_weights.by_feature(weights)
            found["prior_weight"] = float(weights[0])
            found["weights"] = {name: float(weight) for name, weight in by_feature.items()}
        return found

    @property
    def _stored_weights(self) -> _Weights:
        state = self._state
        if not self._weights_at or self._weights_at[0] != state.version:
            self._weights_at = state.version, _Weights(state, state.classes, state.parameters)
        return self._weights_at[1]

    @property
    def _stored_shares(self) -> Floats:
        return _shares(self._state.events_by_class([ALL_ROWS, *self._state.classes])[:, None])

    def _fixed(self, rows: int) -> Timeline:
        return Timeline.fixed([ALL_ROWS, *self._state.classes], rows)

    @np.errstate(all="ignore")
    def _unweighted(self, batch: Batch, timeline: Timeline) -> tuple[Scores, Floats]:
        """The scores with only the prior for a total, and the terms by term, tag and row."""
        state = self._state
        events = timeline.running(state.events_by_class(timeline.classes)) + np.zeros(len(batch))
        shares = _shares(events)
        evidence = {
            name: _evidence(state.features[name], column, timeline, shares)
            for name, column in self._scored_columns(batch)
        }
        prior = _logit(shares[1:])
        terms: list[Any] = [[prior, np.ones_like(prior)], *(e.terms for e in evidence.values())]
        return Scores.of(prior, prior, events[1:], evidence), np.concatenate(terms)

    def _weighted_terms(self, batch: Batch) -> tuple[Scores, dict[str, Floats]]:
        scores, terms = self._unweighted(batch, self._fixed(len(batch)))
        terms = self._stored_weights.weighted(terms)
        return scores._replace(prior=terms[:2].sum(axis=0)), self._stored_weights.by_feature(terms)

    def _tokens(self, name: str, value: Any) -> dict[str, Any]:
        """A word shows its `L`, which has no weight."""
        feature: Any = self._state.features[name]
        words = [*dict.fromkeys(t for t in feature.tokens(value) if not t.startswith(GRAM))]
        if not (words and self._state.classes):
            return {}
        counts = feature.counts.block(words, [ALL_ROWS, *self._state.classes])[:, :-1]
        lifts = _lift(counts, self._stored_shares)[1:]
        order = np.argsort(-lifts.max(axis=0), kind="stable")
        best = order[counts[0, order] > 0][:EXPLAINED_TOKENS]
        return {words[at]: by_class(self._state.shown, lifts[:, at]) for at in best}


class TagDecision(Decision):
    """A row claims each of its likely tags. Until there is a cutoff, no answer is `ok`."""

    def labels(self, shown: list[str], answers: Mask) -> DictionaryColumn[str]:
        names = np.array(shown, object)
        sets = [tuple(names[row]) if shown else None for row in answers.T]
        return DictionaryColumn[Any].of(sets).map(join_tags)

    def decide(
        self, scores: Scores, classes: list[str], checking: Checking | None = None
    ) -> Verdicts:
        spec, known, served = self._spec, scores.events > 0, list[bytes]()
        probabilities = _sigmoid(scores.total) * known
        threshold = 0.5 if spec.threshold is None else spec.threshold
        applies = likely = known & (probabilities >= threshold - 1e-9)
        doubtful = np.maximum(probabilities, 1 - probabilities) < spec.min_confidence
        sure = ~(doubtful | likely & (scores.events < spec.min_events)).any(axis=0)
        sure &= scores.given & ~(scores.novelty > self._max_novelty)
        if spec.checks_answers:
            odds = as_checked(scores.total.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS))
            if checking:
                window, codes, has, learned, _ = checking
                claims = _claims(codes, likely, odds, learned, has, sure)
                cutoffs = window.follow_tags(claims, _served_claims(checking), sure & learned)
            else:
                claims = _claims(self._state.codes, likely, odds, sure, likely, sure)
                cutoffs = np.full(len(sure), self.cutoff if spec.precision else -math.inf)
            served = list(map(_pack_claims, claims, cutoffs.tolist()))
            applies = likely & ((odds >= cutoffs) | (cutoffs == math.inf))
            sure &= (applies == likely).all(axis=0) & (cutoffs < math.inf)
        statuses = status_codes(known.sum(axis=0) > 0, sure)
        return Verdicts(probabilities, applies, statuses, scores.total, served)


def _claims(
    codes: ClassCodes, likely: Mask, odds: Floats, learned: Mask, has: Mask, sure: Mask
) -> list[list[Check]]:
    """By row, a check for each likely tag."""
    found, (rows, tags) = [list[Check]() for _ in sure], likely.T.nonzero()
    columns = rows, codes.by_position[tags], odds[tags, rows], learned[rows], has[tags, rows]
    for row, code, *check in zip(*(c.tolist() for c in (*columns, sure[rows])), strict=True):
        found[row].append(Check._make([*check, 0, code]))
    return found


def _pack_claims(claims: list[Check], cutoff: float) -> bytes:
    """The first byte tells an answer without tags from no answer."""
    return b"t" + b"".join(_CLAIM.pack(c.claim, c.log_odds, c.passes(cutoff)) for c in claims)


def _served_claims(checking: Checking) -> dict[int, list[Check]]:
    """By row, what its label makes of the answer that it got."""
    found, codes, has = {}, checking.codes, checking.truths
    for row, packed in enumerate(checking.served_scores):
        if packed and checking.learned[row]:
            claims = [*_CLAIM.iter_unpack(packed[1:])]
            places = codes.find(np.array([code for code, *_ in claims], np.intp))
            found[row] = [
                Check(odds, 1, bool(has[at, row]), accepted, 0, int(codes.by_position[at]))
                for at, (_, odds, accepted) in zip(places, claims, strict=True)
                if at != MISSING  # it has been retired since
            ]
    return found


class TagClassifier(OnlineClassifier):
    """Its labels and its answers are sets of tags, each written as `join_tags` does."""

    _new_decision = TagDecision

    def learn_one(self, row: CleanRow, label: str) -> None:
        self.learn(self._as_batch(row._replace(label=label)))

    def predict_one(self, row: CleanRow) -> tuple[Prediction, bytes]:
        answers, served = self.predict(self._as_batch(row))
        return answers[0], b"".join(served)

    def tally(self, batch: Batch) -> Tally:
        """In parts, since a timeline has a place for every tag of every row."""
        tally = Tally()
        for _, part in self.scorer.parts(batch, len(self._read_labels(batch, self.codes)[0])):
            tally += super().tally(part)
        return tally

    def revise(self, update: ModelUpdate, revisions: Revisions) -> None:
        super().revise(update, revisions)
        left = Counter(self.class_counts) + Counter(update.added.classes)
        left -= Counter(update.removed.classes)
        stored = self.parameters | update.added.parameters
        weights = _Weights(self.state, sorted(left.keys() - {ALL_ROWS}), stored)
        weights.take_back(len(revisions.old))
        gone = {weights_cell(tag): "" for tag in self.codes_after(update) if tag not in left}
        cells = weights.cells() | gone
        update.added.parameters |= cells if left else dict.fromkeys(cells, "")

    def _timeline(self, batch: Batch, codes: ClassCodes, learn: Mask) -> tuple[Mask, Timeline]:
        """The truths say, by tag and row, whether the row has the tag."""
        sets = np.zeros((len(batch.labels.values) + 1, len(codes)), bool)
        for tags, label in zip(sets, batch.labels.values, strict=False):
            tags[[codes.positions[self.spec.fold(tag)] for tag in tags_of(label)]] = True
        has = sets.take(batch.labels.codes, axis=0).T
        return has, TagTimeline(codes.names, has, learn)

    def _as_batch(self, row: CleanRow) -> Batch:
        columns = {n: self.features[n].column_of([row.values.get(n)]) for n in self.spec.enabled}
        others: list[Any] = [row.label, row.id, tuple(row.unknown) or None]
        return Batch(columns, *(DictionaryColumn.repeat(value, 1) for value in others))
