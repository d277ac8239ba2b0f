"""Columns of numbers: an id, a code, or a measurement, which may or may not be bell-shaped."""

import re
from statistics import NormalDist

import numpy as np

from tallybayes.adaptive import BINS
from tallybayes.data.columns import Floats
from tallybayes.features.binned import fit_edges
from tallybayes.inference.categories import ENOUGH_ROWS, ID_NAME, judge_codes
from tallybayes.inference.evidence import CONVINCING, Evidence
from tallybayes.inference.verdict import Verdict, left_out
from tallybayes.values import fold

_FEW_NUMBERS = 10  # distinct whole numbers, up to which they are categories
_BIN_COUNTS = (10, 20, 40)
_ROWS_FOR_BINS = 200
_FAR_FROM_NORMAL = 0.2  # the largest gap between the two cumulative distributions
_CODE_NAME = re.compile(r"(?:^|[\W_])(?:zip|zipcode|postcode|code)$")
_SERIAL_NAME = re.compile(r"(?i)(?:(?:\w[\W_]+|^)(?:no|nr|num|key|ref)|number|#)\.?$")


def judge_numbers(
    name: str, values: list[str], labels: list[str], numbers: Floats, adaptive: bool
) -> Verdict:
    if (numbers == np.round(numbers)).all():
        distinct, rows = len(np.unique(numbers)), len(numbers)
        if _is_serial(name, numbers):
            return left_out("it numbers the rows, like an id")
        padded = any(re.fullmatch(r"0\d+", value) for value in {*values})
        if padded or ID_NAME.search(name) or _CODE_NAME.search(fold(name)):
            return judge_codes(name, values, labels)
        if distinct <= 2 or (distinct <= _FEW_NUMBERS and 3 * distinct <= rows and not adaptive):
            return Verdict({"kind": "categorical"})
        if _are_codes(numbers, labels) and (found := judge_codes(name, values, labels)).feature:
            note = found.note or "is a category"
            return found._replace(note=f"{note}: its numbers repeat as codes do")
    if adaptive:
        return Verdict({"kind": "binned", "bins": BINS})
    return _judge_measurement(numbers, labels)


def _judge_measurement(numbers: Floats, labels: list[str]) -> Verdict:
    labelled = numbers[[*map(bool, labels)]]
    if len(labelled) < _ROWS_FOR_BINS or not np.ptp(labelled):
        return Verdict({"kind": "gaussian"})
    evidence = Evidence(labels)
    (binned, edges), gaussian = _best_bins(numbers, evidence), evidence.of_gaussian(numbers)
    far = _distance_from_normal(evidence.standardised(numbers)) > _FAR_FROM_NORMAL
    # A Gaussian follows values beyond the sample's range, so bins must earn their place.
    if binned > (gaussian - CONVINCING if far else 1.5 * max(gaussian, 0) + CONVINCING):
        return Verdict({"kind": "binned", "edges": edges}, "is binned: it is not bell-shaped")
    return Verdict({"kind": "gaussian"})


def _is_serial(name: str, numbers: Floats) -> bool:
    """Whether the numbers were handed out one to a row, perhaps with gaps."""
    rows, ordered, steps = len(numbers), np.unique(numbers), np.diff(numbers)
    if rows < ENOUGH_ROWS or len(ordered) < 0.95 * rows:
        return False
    in_order = max((steps > 0).mean(), (steps < 0).mean()) > 0.9
    narrow = ordered[0] >= 10_000 and ordered[-1] < 2 * ordered[0]
    # Measurements that lay this close together would often be equal.
    chance_repeats = rows / (2 * np.median(np.diff(ordered)) / _grain(ordered))
    return bool(
        _SERIAL_NAME.search(name)
        or (steps == 1).mean() > 0.9
        or (in_order and (narrow or ordered[0] > 1e9))
        or (chance_repeats > 10 + 10 * (rows - len(ordered)) and not _evenly_spaced(ordered))
        or ordered[-1] - ordered[0] == len(ordered) - 1
    )


def _evenly_spaced(ordered: Floats) -> bool:
    """As the settings of an experiment are."""
    return bool(np.ptp(np.diff(ordered)) == 0)


def _are_codes(numbers: Floats, labels: list[str]) -> bool:
    """A measurement is like its neighbours, in how often it comes and in what it predicts."""
    ordered, counts = np.unique(numbers, return_counts=True)
    rows = len(numbers)
    if rows < _ROWS_FOR_BINS or len(ordered) <= _FEW_NUMBERS or ordered[0] < 0:
        return False
    if counts.max() > rows / 3 or (numbers % 5 == 0).mean() > 0.5:
        return False  # amounts pile up on zero and on round figures
    repeats = (counts * (counts - 1)).sum()
    neighbours = (counts[1:] * counts[:-1])[np.diff(ordered) == _grain(ordered)].sum()
    same_length = len({len(f"{number:.0f}") for number in ordered[[0, -1]]}) == 1
    if same_length and ordered[0] >= 100 and repeats > 3 * neighbours + rows:
        return True
    evidence = Evidence(labels)
    as_size = max(_try_bins(numbers, _BIN_COUNTS[0], evidence)[0], 0)
    return evidence.of_categories(numbers.tolist(), 0.3) > 2 * as_size + CONVINCING


def _grain(ordered: Floats) -> float:
    """The step that whole numbers come in: 100 for prices in hundreds."""
    return float(np.gcd.reduce(np.minimum(np.diff(ordered), 2**62).astype(np.int64)))


def _best_bins(numbers: Floats, evidence: Evidence) -> tuple[float, tuple[float, ...]]:
    """The gain and the edges of the fewest bins that do about as well as any."""
    tried = [_try_bins(numbers, bins, evidence) for bins in _BIN_COUNTS]
    best = max(gain for gain, _ in tried)
    return next(option for option in tried if option[0] >= best - CONVINCING - abs(best) / 20)


def _try_bins(numbers: Floats, bins: int, evidence: Evidence) -> tuple[float, tuple[float, ...]]:
    edges = fit_edges(numbers, "equal_frequency", bins)
    return evidence.of_categories(np.searchsorted(edges, numbers, side="right").tolist()), edges


def _distance_from_normal(standardised: Floats) -> float:
    shares = np.linspace(0.01, 0.99, 99)
    expected = [NormalDist().inv_cdf(share) for share in shares]
    found = np.searchsorted(np.sort(standardised), expected) / len(standardised)
    return float(abs(found - shares).max())
