"""Learned weights: how far to trust the prior and each feature.

    score(class) = Σ weight · term(class)       over the log prior and the log likelihoods

`Newton` fits such weights to the log loss, online, by damped steps. It fits adaptive mode's blend
too. The terms are those of test-then-train, so the counters stay sums. The fit lives in one
parameter cell, which every commit overwrites. Of trainers side by side the last writer wins, which
only leaves the others' rows out of the fit. See docs/arithmetic.md.
"""

import copy
import json
import math
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.data.columns import Floats, Ints, Mask
from tallybayes.features.base import as_row_scores
from tallybayes.learning.state import NO_CLASS, ClassCodes, State
from tallybayes.spec import LABEL_ALIAS, Spec

_FULL = 64  # weights, up to which the whole curvature is kept
_SKETCH_NUMBERS = 2048
_LEAST_DIRECTIONS = 8

_upper = cache(np.triu_indices)
_Solver = Callable[[Floats, Mask], Any]


class Newton:
    """The weights, the gradient of the rows since the last step, and the curvature so far.

    `caution` is the share of the curvature that is the gradients' outer product, in place of the
    Hessian. It keeps the step short after a bad miss, where the Hessian is near zero.
    """

    def __init__(self, weights: Floats, caution: float) -> None:
        self.weights, self._caution = weights, caution
        self.gradient = np.zeros(len(weights))
        self.curvature = np.zeros((len(weights), len(weights)))

    @property
    def packed(self) -> Floats:
        """The curvature, to be stored."""
        return self.curvature[_upper(len(self.weights))]

    @packed.setter
    def packed(self, numbers: Floats) -> None:
        upper = _upper(len(self.weights))
        self.curvature[upper] = self.curvature.T[upper] = numbers

    def copy(self) -> Self:
        other = copy.copy(self)
        other.gradient, other.curvature = self.gradient.copy(), self.curvature.copy()
        return other

    def odds(self, gaps: Floats, barred: Floats) -> Floats:
        """Each class's odds against the true one, by class and row.

        `gaps` are the terms less those of the row's true class, by term, class and row. `barred`
        is minus infinity for a class that the row could not have, and otherwise zero.
        """
        scores = weighted_sum(self.weights, gaps) + barred
        odds: Floats = np.exp(np.minimum(scores, 500))
        return odds

    def observe(
        self, gaps: Floats, odds: Floats, times: Ints | int = 1, slack: Floats | float = 1.0
    ) -> None:
        """Take in rows that each stand for `times` rows. `slack` divides a row's curvature."""
        weighted = gaps * (odds * (times / odds.sum(axis=0)))
        gradients = weighted.sum(axis=1)
        self.gradient += gradients.sum(axis=1)
        weighted /= slack
        # The Hessian is the gaps' second moment, less the outer product of their mean.
        flat = len(gaps), -1
        self._add_products(1 - self._caution, weighted.reshape(flat), gaps.reshape(flat))
        if excess := 2 * self._caution - 1:
            self._add_products(excess, gradients, gradients / (times * slack))

    def step(self, damping: float, bounded: Mask, decay: float) -> None:
        """Move the weights, of which the `bounded` stop at zero. Then the curvature decays."""
        pull, solve = self._system(damping)
        target = pull - self.gradient
        # Those at zero that the gradient pushes down would be the first to stop.
        stopped = bounded & (self.weights == 0) & (self.gradient >= 0)
        while True:
            self.weights = solve(target, ~stopped)
            if not (negative := bounded & (self.weights < 0)).any():
                break
            stopped |= negative
        self.curvature *= decay
        self.gradient[:] = 0

    def _add_products(self, share: float, left: Floats, right: Floats) -> None:
        self.curvature += share * (left @ right.T)

    def _system(self, damping: float) -> tuple[Floats, _Solver]:
        """The damped curvature times the weights, and what solves it for some of them."""
        matrix = self.curvature + damping * np.eye(len(self.weights))

        def solve(target: Floats, free: Mask) -> Any:
            return np.linalg.solve(matrix * free * free[:, None] + np.diag(~free), target * free)

        return matrix @ self.weights, solve


class SketchedNewton(Newton):
    """For many weights, in time and space that follow their number and not its square.

    Of the curvature it keeps the diagonal, and the product with a few fixed directions. Those give
    its largest part (Nyström's method), which is where many terms say the same.
    """

    def __init__(self, weights: Floats, caution: float) -> None:
        self.weights, self._caution = weights, caution
        self.gradient = np.zeros(len(weights))
        # Cosines, of which the first is constant. Stored sketches depend on them.
        size, count = len(weights), max(_SKETCH_NUMBERS // len(weights), _LEAST_DIRECTIONS)
        angles = np.outer(np.arange(size) + 0.5, np.arange(count)) * (np.pi / size)
        self._directions, self.curvature = np.cos(angles), np.zeros((size, 1 + count))

    @property
    def packed(self) -> Floats:
        return self.curvature.ravel()

    @packed.setter
    def packed(self, numbers: Floats) -> None:
        self.curvature[:] = numbers.reshape(self.curvature.shape)

    def _add_products(self, share: float, left: Floats, right: Floats) -> None:
        self.curvature[:, 0] += share * np.einsum("ij,ij->i", left, right)
        self.curvature[:, 1:] += share * (left @ (right.T @ self._directions))

    def _system(self, damping: float) -> tuple[Floats, _Solver]:
        sketch, identity = self.curvature[:, 1:], np.eye(self._directions.shape[1])
        core = self._directions.T @ sketch
        core += 1e-6 * (1 + core.trace()) * identity
        factor = np.linalg.solve(np.linalg.cholesky(core), sketch.T).T
        diagonal = np.maximum(self.curvature[:, 0] - (factor**2).sum(axis=1), 0) + damping

        def solve(target: Floats, free: Mask) -> Any:
            """Woodbury's identity, for `diagonal + factor·factorᵀ`."""
            scaled = factor * (free / diagonal)[:, None]
            shared = np.linalg.solve(identity + factor.T @ scaled, scaled.T @ target)
            return target * free / diagonal - scaled @ shared

        return diagonal * self.weights + factor @ (factor.T @ self.weights), solve


def newton_for(weights: Floats, caution: float) -> Newton:
    return (Newton if len(weights) <= _FULL else SketchedNewton)(weights, caution)


def weighted_sum(weights: Floats, terms: Floats) -> Floats:
    """By class and row, of terms by term, class and row."""
    total: Floats = weights @ terms.reshape(len(terms), -1)
    return total.reshape(terms.shape[1:])


WEIGHTS = "weights"  # the parameter cell
PRIOR = LABEL_ALIAS  # what the prior's term goes by, as no feature can

_LINEAR_GAP = 10.0  # a term that is further under its best class's grows only by the logarithm
_WIDEST_GAP = 1e6  # which is also that of a class that a feature rules out
_FIRST_STEP = 100  # events
_SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 4096  # rows between steps
_HALF_LIFE = 20_000  # rows, of the curvature
_DAMPING = 8.0
_CAUTION = 0.5
_LEAST_EVENTS = 5  # of a class, before its rows are fitted
_UNLIKELY_RUN = 14.0  # nats: one label comes so often in a row once in a million, unless sorted
_LOT_SHARE, _LOT_ROWS = 1 / 8, 8192  # of the events, and at most
_ROWS_PER_STRIDE, _LONGEST_STRIDE = 4096, 16


def read_weights(spec: Spec, cell: str) -> dict[str, Any]:
    """`prior_weight`, and `weights` by feature, from the cell WEIGHTS. Nothing if none are learned.

    A feature of several terms gets their sum.
    """
    if not spec.learns_weights or spec.multilabel:
        return {}
    stored = json.loads(cell.split("\n")[1]) if cell else {}
    weights = {name: sum(stored.get(name, [1.0])) for name in [PRIOR, *spec.enabled]}
    return {"prior_weight": weights.pop(PRIOR), "weights": weights}


def soften(terms: Floats) -> Floats:
    """Measure terms from their best class, and shrink wide gaps, so that none has a veto.

    The terms are by term, class and perhaps row, and are overwritten. Classes keep their order.
    """
    terms -= terms.max(axis=1, keepdims=True, initial=-1e300)
    flat = terms.reshape(-1)
    if len(wide := (~(flat >= -_LINEAR_GAP)).nonzero()[0]):
        flat[wide] = -_LINEAR_GAP - np.log1p(np.fmin(-flat[wide], _WIDEST_GAP) - _LINEAR_GAP)
    return terms


class _Progress(NamedTuple):
    """The cell's first line."""

    rows: int = 0  # the first 100 events, and after them those that were fit to learn from
    due: int = _FIRST_STEP  # the next step comes after so many
    has_stepped: int = 0
    last_class: int = NO_CLASS  # its code
    run: int = 0  # how many of the latest events were of that class
    taken_back: int = 0  # rows corrected or forgotten since the last step


class FeatureWeights:
    """Reads the cell WEIGHTS, and gives its next value. It is good for one spec.

    The cell has three lines: the progress, the weights by feature in JSON, and the gradient and
    curvature in base64. Arrays of terms are by term, class and row, and have been softened.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.places = {PRIOR: slice(0, 1)}  # of the prior's and each feature's terms
        self.size = 1
        for name in state.spec.enabled:
            start = self.size
            self.size += len(state.features[name].term_names) or 1
            self.places[name] = slice(start, self.size)
        self._cell: str | None = None  # as last read
        self._fit = ""  # its last two lines, which most single rows leave as they are
        self._refresh()

    @property
    def in_use(self) -> bool:
        """Until the first step, the scores are the textbook's."""
        self._refresh()
        return bool(self._progress.has_stepped)

    @property
    def vector(self) -> Floats:
        self._refresh()
        return self._newton.weights

    def by_term(self) -> dict[str, dict[str, float]]:
        """The weights of the features that have several terms."""
        self._refresh()
        return {
            name: dict(zip(feature.term_names, self._by_name[name], strict=True))
            for name, feature in self._state.features.items()
            if feature.term_names and name in self._by_name
        }

    def score_one(self, names: Sequence[str], terms: list[Any]) -> Any:
        """`soften` and sum the terms of those features, for one row. Ask `in_use` first."""
        weights = [weight for name in names for weight in self._by_name[name]]
        return as_row_scores(np.dot(weights, soften(np.array(terms, float))))

    def test_then_train(
        self, terms: Floats, events: Floats, timeline: Timeline, codes: ClassCodes
    ) -> tuple[Floats, str]:
        """The scores of the rows from the first that meets weights in use, and the next cell."""
        self._refresh()
        rows = np.flatnonzero(timeline.learned)
        labels, events = timeline.labels[rows], events.take(rows, axis=1)
        progress, counted, times = self._plan(codes.by_position.take(labels), labels, events)
        fitted = np.flatnonzero(times)
        gaps = terms.take(rows[fitted], axis=2)
        gaps -= gaps[:, labels[fitted], np.arange(len(fitted))][:, None]
        barred = np.where(events.take(fitted, axis=1) > 0, 0, -np.inf)
        times, rows_fitted = times[fitted], rows[fitted]

        newton, scores, start, seen = self._newton.copy(), [terms[0, :, :0]], 0, 0
        while True:
            last = int(counted.searchsorted(progress.due))  # the row before the next step
            stop = int(rows[last]) + 1 if last < len(rows) else terms.shape[2]
            if progress.has_stepped:
                scores.append(weighted_sum(newton.weights, terms[:, :, start:stop]))
            part = slice(seen, int(rows_fitted.searchsorted(stop)))
            if part.stop > seen:
                _observe(newton, gaps[:, :, part].copy(), barred[:, part], times[part])
            if last == len(rows):
                return np.hstack(scores), _cell(progress, self._encode_fit(newton))
            progress, start, seen = _step(progress, newton), stop, part.stop

    def train_one(self, label: str, score: Callable[[], tuple[list[str], list[Any]]]) -> str:
        """The next cell after one row. If it is fitted, `score` gives what `score_one` takes."""
        self._refresh()
        state, before = self._state, self._progress
        code, events = state.codes.including([label])[label], state.class_counts.get(label, 0)
        run = before.run + 1 if code == before.last_class else 1
        usable = bool(_is_usable(events, state.events, run))
        rows = before.rows + (usable or before.rows < _FIRST_STEP)
        progress = before._replace(rows=rows, last_class=code, run=run)
        times = usable and _times(events, len(state.classes), rows)
        if not times and rows < before.due:
            return _cell(progress, self._fit)
        newton = self._newton.copy()
        if times:
            names, terms = score()
            places = [at for name in names for at in range(self.size)[self.places[name]]]
            gaps = np.zeros((self.size, len(state.classes), 1))
            gaps[places, :, 0] = terms
            soften(gaps)
            gaps -= gaps[:, state.codes.positions[label], None]
            _observe(newton, gaps, np.zeros(1), times)
        if rows == before.due:
            progress = _step(progress, newton)
        return _cell(progress, self._encode_fit(newton))

    def _plan(self, classes: Ints, labels: Ints, events: Floats) -> tuple[_Progress, Ints, Ints]:
        """The progress after a batch; and by row, `rows` after it and how many it stands for."""
        before, at = self._progress, np.arange(len(labels))
        changes = classes != np.append(before.last_class, classes[:-1])
        runs = at + 1 - np.maximum.accumulate(np.where(changes, at, -before.run))
        class_events = events[labels, at].astype(np.intp)
        usable = _is_usable(class_events, events.sum(axis=0), runs)
        counted = before.rows + np.cumsum(usable | (at < _FIRST_STEP - before.rows))
        times = usable * _times(class_events, (events > 0).sum(axis=0), counted)
        after = before._replace(
            rows=int(counted[-1]), last_class=int(classes[-1]), run=int(runs[-1])
        )
        return after, counted, times

    def _refresh(self) -> None:
        if (cell := self._state.parameters.get(WEIGHTS, "")) is self._cell:
            return
        head, _, fit = cell.partition("\n")
        self._cell, self._progress = cell, _Progress(*map(int, head.split()))
        if fit and fit == self._fit:
            return
        text, _, data = fit.partition("\n")
        stored = json.loads(text or "{}")
        self._by_name: dict[str, list[float]] = {}
        for name, place in self.places.items():
            weights, size = stored.get(name, ()), place.stop - place.start
            self._by_name[name] = weights if len(weights) == size else [1.0] + [0.0] * (size - 1)
        vector = np.array([weight for weights in self._by_name.values() for weight in weights])
        self._newton = newton_for(vector, _CAUTION)
        if data and list(stored.items()) == list(self._by_name.items()):
            numbers = np.frombuffer(a2b_base64(data), "<f8")
            self._newton.gradient[:] = numbers[: self.size]
            self._newton.packed = numbers[self.size :]
            self._fit = fit
        else:  # the features have changed or many rows have gone, so the fit is young again
            self._progress = self._progress._replace(rows=0, due=_FIRST_STEP, taken_back=0)
            self._fit = self._encode_fit(self._newton)

    def _encode_fit(self, newton: Newton) -> str:
        weights = newton.weights.tolist()
        by_name = {name: weights[place] for name, place in self.places.items()}
        numbers = np.concatenate([newton.gradient, newton.packed]).astype("<f8")
        return f"{json.dumps(by_name)}\n{b2a_base64(numbers.tobytes(), newline=False).decode()}"


def after_taking_back(cell: str, rows: int, events: int) -> str:
    """The cell once so many rows are corrected or forgotten, which leaves so many events.

    Their part in the weights cannot be subtracted. If they are many, the curvature is dropped, so
    that the next labels move the weights as quickly as those of a young model.
    """
    head, _, fit = cell.partition("\n")
    progress = _Progress(*map(int, head.split()))
    if events < (_FIRST_STEP if progress.has_stepped else 1):
        return ""
    progress = progress._replace(taken_back=progress.taken_back + rows)
    if progress.has_stepped and progress.taken_back > max(_period(progress.rows), _FIRST_STEP):
        fit = fit.partition("\n")[0]
    return _cell(progress, fit)


def _cell(progress: _Progress, fit: str) -> str:
    return f"{' '.join(map(str, progress))}\n{fit}"


def _is_usable(class_events: Any, events: Any, run: Any) -> Any:
    """Whether a row is fit to learn weights from, given the events before it. Arrays will do too.

    In rows that are sorted by class the prior looks all-knowing, so a run of one label is left out
    once it is too long to be chance. But labels often come in lots of one class, and to cut those
    short would skew the classes' shares, so each class is allowed its share of a stretch of rows.
    """
    earlier, everyone = class_events - run + 1, abs(events - run + 1)  # before the run
    share = earlier * (earlier > 0) / (everyone + 1e-9)
    is_chance = run * np.log(share + 1e-300) > -_UNLIKELY_RUN
    is_lot = (run <= earlier * _LOT_SHARE) & (run <= share * _LOT_ROWS)
    return (class_events >= _LEAST_EVENTS) & (class_events < events) & (is_chance | is_lot)


def _times(class_events: Any, classes: Any, rows: Any) -> Any:
    """How many rows one stands for: late on, a common class has only every so many fitted."""
    stride = 1 + np.minimum(class_events * classes, rows) // _ROWS_PER_STRIDE
    stride = np.minimum(stride, _LONGEST_STRIDE)
    return stride * (class_events % stride == 0)


def _observe(newton: Newton, gaps: Floats, barred: Floats, times: Ints | int) -> None:
    """With its loss as a row's slack, a step makes good a share of a bad miss, not a few nats."""
    odds = newton.odds(gaps, barred)
    newton.observe(gaps, odds, times, np.maximum(np.log(odds.sum(axis=0)), 1))


def _period(rows: int) -> int:
    return min(max(rows // 16, _SHORTEST_PERIOD), _LONGEST_PERIOD)


def _step(progress: _Progress, newton: Newton) -> _Progress:
    now, period = progress.due, _period(progress.due)
    progress = progress._replace(due=now + period, taken_back=0)
    if not newton.curvature.any():  # no row has been fitted
        return progress
    # Young counters change fast, and so does what the weights should be.
    decay = min(0.5 ** (period / _HALF_LIFE), math.sqrt(now / (now + period)))
    newton.step(_DAMPING, np.ones(len(newton.weights), bool), decay)
    return progress._replace(has_stepped=1)
