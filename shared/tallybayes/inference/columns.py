"""What is decided about one column."""

import math
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import compress, filterfalse, islice
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser
from pydantic_core import from_json

from tallybayes.adaptive import BINS
from tallybayes.data.columns import Floats
from tallybayes.data.parsers import ARRAYS
from tallybayes.errors import InputError
from tallybayes.features.binned import fit_edges
from tallybayes.features.datetime import PARTS, to_moment
from tallybayes.features.tokens import tokenise
from tallybayes.features.vector.kind import MOST_DIMENSIONS
from tallybayes.inference.sample import CONVINCING, Column, Evidence, spelling
from tallybayes.spec import RESERVED
from tallybayes.values import fold, to_number


class Verdict(NamedTuple):
    feature: dict[str, Any] | None  # as a spec file gives it; None to leave the column out
    note: str = ""  # follows the column's name; empty where the choice is the obvious one


def left_out(why: str) -> Verdict:
    return Verdict(None, f"is left out: {why}")


# Columns of categories: telling them from ids, and smoothing those with very many values.


ENOUGH_ROWS = 20  # to tell that values do not repeat
ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|uuid|guid)$|[a-z](?:Id|ID)$|^(?i:index|unnamed: 0|row)$")

_MANY_VALUES = 500
_ALPHAS = (1.0, 0.3, 0.1, 0.03, 0.01)


def judge_codes(name: str, values: list[str], labels: list[str]) -> Verdict:
    counts, rows = Counter(values), len(values)
    varied = 2 * len(counts) > rows and not _has_favourites(counts)
    if varied and (rows >= ENOUGH_ROWS or ID_NAME.search(name)):
        return left_out(f"it looks like an id, with {len(counts):,} values in {rows:,} rows")
    if len(counts) < _MANY_VALUES:
        return Verdict({"kind": "categorical"})
    evidence = Evidence(labels)
    alpha = max(_ALPHAS, key=lambda alpha: evidence.of_categories(values, alpha))
    if alpha == 1:
        return Verdict({"kind": "categorical"}, f"is a category of {len(counts):,} values")
    return Verdict(
        {"kind": "categorical", "alpha": alpha},
        f"is a category of {len(counts):,} values, and alpha = {alpha} suits so many",
    )


def _has_favourites(counts: Counter[str]) -> bool:
    """Most merchants are met once, but unlike ids a good many come again and again."""
    frequent = [n for n in counts.values() if n >= 5]
    return len(frequent) >= 20 and 10 * sum(frequent) >= counts.total()


# Columns of numbers: an id, a code, or a measurement, which may or may not be bell-shaped.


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


# Columns of dates and times: knowing one, and whether its hour or weekday is worth counting.


_EPOCH_SECONDS = (9.4e8, 2.2e9)  # from late 1999 to 2039
_SERIAL_DAYS = (36_500, 51_000)  # the same years
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(date|time|day)$|^date[\W_]|ed([\W_](at|on))$")
_YEARS = range(1900, 2100)
_LOOKED_AT = 200  # distinct values; the date parser is slow
_HAS_YEAR = re.compile(r"\d{4}|\d\d\D*$|\d\d[t ,]+\d\d?:\d\d")  # as 2.10.1, a version, has not
_AFTER_YEAR = re.compile(r"(?<=/\d{4}):")  # as web servers log it: 06/Mar/2024:09:18:51
_MARKS = str.maketrans("年月日\u2212", "// -")
# dateutil would take GMT-0500 as POSIX does, for five hours ahead, so only the offset is kept.
_ZONE_NAME = re.compile(r"(:\d\d[\d.]*+ ?+(?:[AP]M)?+) ?\(?[A-Z]+ ?([-+][\d:]+)\)?(?= |$)")
_ZONE_COMMENT = re.compile(r"(?<=\d) \([^\d()]+\)$")  # JavaScript's: -0500 (Central Daylight Time)
_COMPACT = re.compile(r"(19|20)\d{6}(\d{6})?")
_DEFAULTS = datetime(2001, 1, 1), datetime(2003, 3, 3)
_PERIOD_DAYS = {"hour": 1, "weekday": 7}


def are_times(values: list[str]) -> bool:
    distinct = list(dict.fromkeys(values))
    some = distinct[:: max(len(distinct) // _LOOKED_AT, 1)]
    others = islice(filterfalse(_is_time, some), len(some) // 10, None)
    return next(others, None) is None  # a tenth may be something else


def are_spreadsheet_dates(name: str, numbers: Floats) -> bool:
    """Days since 1900, which is what a date becomes in a cell that lost its format."""
    if not _SERIAL_DAYS[0] <= numbers.min() <= numbers.max() <= _SERIAL_DAYS[1]:
        return False
    seconds = numbers * 86400
    to_the_second = (abs(seconds - seconds.round()) < 0.01).all()
    return bool(_TIME_NAME.search(name) or (to_the_second and (numbers != numbers.round(2)).any()))


def parse_date(text: str) -> datetime | None:
    """A date in any spelling, if it has a year, a month and a day."""
    text = _ZONE_COMMENT.sub("", text[:200])
    if 6 <= len(text) <= 50 and _HAS_YEAR.search(text):
        text = _ZONE_NAME.sub(r"\1 \2", _AFTER_YEAR.sub(" ", text).translate(_MARKS).upper())
        with suppress(ValueError, ArithmeticError):
            # What the text does not say is filled from the default, so the two would differ.
            one, other = (
                parser.parse(text, default=default, tzinfos=_offset_only) for default in _DEFAULTS
            )
            one.utcoffset()  # raises if it is a day or more, as +2500 is
            return one if one == other and one.year in _YEARS else None
    return None


def judge_times(values: list[str], labels: list[str]) -> Verdict:
    read = [(m, label) for m, label in zip(map(_moment, values), labels, strict=True) if m]
    moments, labels = [moment for moment, _ in read], [label for _, label in read]
    if len(read) < 0.99 * len(values):
        return left_out("it holds dates; to have their hour and weekday tried, write ISO 8601")
    seconds = np.array([(moment - moments[0]).total_seconds() for moment in moments])
    # What the earlier rows teach must hold for the later ones, or it is drift and no cycle.
    evidence = Evidence(labels, first=seconds < np.median(seconds))
    parts = [
        part
        for part, days in _PERIOD_DAYS.items()
        if np.ptp(seconds) >= 2 * days * 86400
        and evidence.of_categories([*map(PARTS[part].token, moments)]) > CONVINCING
    ]
    if not parts:
        return left_out("it holds dates, and neither hour nor weekday tells the classes apart")
    return Verdict(
        {"kind": "datetime", "parts": parts},
        f"is a time, and the classes differ by its {' and '.join(parts)}",
    )


def _moment(value: str) -> datetime | None:
    if len(value) > len("20240517") and _COMPACT.fullmatch(value):  # it would pass for epoch time
        return None
    try:
        return to_moment(value).replace(tzinfo=None)
    except InputError:
        return None


def _is_time(value: str) -> bool:
    if re.fullmatch(r"\d{9,13}(\.\d+)?", value):
        low, high = _EPOCH_SECONDS
        return any(low <= float(value) / unit <= high for unit in (1, 1000))
    if re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", value):
        return bool(_COMPACT.fullmatch(value) and parse_date(value))
    return bool(parse_date(value))


def _offset_only(_: str | None, offset: int | None) -> int | None:
    """An abbreviation such as CST names several zones, so that time stays as it is written."""
    return offset


# Whether a column holds embeddings.


FEWEST_DIMENSIONS = 16  # a shorter array is more likely a place or a list of ids
_CELLS_JUDGED = 200


def judge_vectors(cells: list[Any]) -> Verdict | None:
    """None unless most cells are long arrays of numbers, as such or as JSON in a text."""
    filled = (cell for cell in cells if (len(cell) if isinstance(cell, ARRAYS) else spelling(cell)))
    given = list(islice(filled, _CELLS_JUDGED))
    lengths = Counter(n for n in map(_length, given) if n >= FEWEST_DIMENSIONS)
    if 2 * lengths.total() <= len(given):
        return None
    ((length, times),) = lengths.most_common(1)
    if times < 0.9 * len(given):
        return left_out("its arrays of numbers differ in length")
    if length > MOST_DIMENSIONS:
        return left_out(f"a vector may have at most {MOST_DIMENSIONS:,} numbers")
    return Verdict({"kind": "vector", "dimensions": length}, "is read as an embedding")


def _length(cell: Any) -> int:
    """Zero for anything but an array of numbers."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = from_json(cell)
        except ValueError:
            return 0
    is_numbers = isinstance(cell, ARRAYS) and all(
        isinstance(item, Real) and not isinstance(item, bool) for item in cell
    )
    return len(cell) if is_numbers else 0


# The kind of feature that a person would make of one column, judging by a sample of it.


MARKERS = frozenset({"na", "n/a", "?", "nan", "null", "none", "-", "#n/a", "\\n"})

_TEXT = {"kind": "text", "model": "weighted"}
# At an alpha of 1, a large vocabulary drowns what was counted.
_TOKENS = {"kind": "text", "model": "multinomial", "alpha": 0.1}
_TAGS = {"kind": "text", "model": "bernoulli"}
_FEW_TAGS = 30
_PERSON = re.compile(r"(?:(?:full|first|last|sur|given|family|user|customer)[\W_]?)?name")


def judge(column: Column, adaptive: bool) -> Verdict:
    name = column.name
    if not name or fold(name) in RESERVED:
        return left_out("that name is reserved")
    if vectors := judge_vectors(column.cells):
        return vectors
    if arrays := [cell for cell in column.cells if isinstance(cell, ARRAYS) and len(cell)]:
        return _judge_arrays(arrays)
    present = [bool(value) and value not in MARKERS for value in column.values]
    values, labels = list(compress(column.values, present)), list(compress(column.labels, present))
    if not values:
        return left_out("it is empty")
    if column.is_constant:
        return left_out("it is constant")
    if are_times(values):
        return judge_times(values, labels)
    parsed = {value: _number(value) for value in {*values}}
    numbers = np.array([parsed[value] for value in values])
    if (numeric := ~np.isnan(numbers)).mean() < 0.9:
        return _judge_words(name, values, labels)
    if are_spreadsheet_dates(name, numbers[numeric]):
        return left_out("it looks like dates as a spreadsheet numbers them; write ISO 8601")
    values, labels = list(compress(values, numeric)), list(compress(labels, numeric))
    return judge_numbers(name, values, labels, numbers[numeric], adaptive)


def holds_numbers(column: Column) -> bool:
    counts = Counter(value for value in column.values if value and value not in MARKERS)
    return sum(n for v, n in counts.items() if not math.isnan(_number(v))) >= 0.9 * counts.total()


def _judge_arrays(arrays: list[Any]) -> Verdict:
    if not all(isinstance(item, str) for array in arrays for item in array):
        return left_out(f"its arrays hold neither strings nor {FEWEST_DIMENSIONS} numbers or more")
    distinct = len(set().union(*arrays))
    if distinct <= _FEW_TAGS and 10 * distinct <= len(arrays):
        return Verdict(_TAGS, f"holds {distinct} tags, so the absence of one counts as well")
    return Verdict(_TOKENS)


def _judge_words(name: str, values: list[str], labels: list[str]) -> Verdict:
    distinct = list(dict.fromkeys(values))
    varied = 2 * len(distinct) > len(values)
    if ID_NAME.search(name):
        return judge_codes(name, values, labels)
    if varied and len(values) >= ENOUGH_ROWS and _PERSON.fullmatch(fold(name)):
        return left_out("it holds names, which identify rows")
    texts = [_words(value) for value in distinct[:2000]]
    words = sum(map(len, texts))
    length, shared = words / len(texts), 2 * len(set().union(*texts)) < words
    if (varied and length >= 2) or (shared and length >= (2 if len(distinct) > 100 else 4)):
        return Verdict(_TEXT)
    return judge_codes(name, values, labels)


def _words(value: str) -> list[str]:
    """As a person counts them: `a/5-21` is one, and two characters of Chinese are about one."""
    parts = value.split()
    return parts if value.isascii() else max(parts, tokenise(value)[::4], key=len)


def _number(value: str) -> float:
    try:
        return to_number(value)
    except InputError:
        return math.nan
