"""The feature that one column becomes.

The look of its values suggests a kind. The other plausible readings are then tried against the
label, on held-out rows, and one that is convincingly better wins.
"""

import math
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import filterfalse, islice, pairwise
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from tallybayes import limits
from tallybayes.adaptive import BINS
from tallybayes.data.columns import Floats
from tallybayes.data.schema import ARRAYS
from tallybayes.errors import InputError
from tallybayes.features import datetime as times
from tallybayes.features.numeric import fit_edges
from tallybayes.features.tokens import tokenise
from tallybayes.features.vector import MOST_DIMENSIONS
from tallybayes.inference.sample import CONVINCING, Gains, Sample, SampleColumn, spelling
from tallybayes.spec import RESERVED
from tallybayes.values import fold

_ENOUGH_ROWS = 20  # to tell that values do not repeat
_NEARLY_ALL = 0.99
_UNUSABLE_NAMES = {"", *RESERVED}

_ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|uuid|guid)$|[a-z](?:Id|ID)$|^(?i:index|unnamed: 0|row)$")
_SERIAL_NAME = re.compile(r"(?i)(?:(?:\w[\W_]+|^)(?:no|nr|num|key|ref)|number|#)\.?$")
_CODE_NAME = re.compile(r"(?i)(?:^|[\W_])(?:zip|zipcode|postcode|code)$")
_TIME_NAME = re.compile(r"(?i)(^|[\W_])(date|time|day)$|^date[\W_]|ed([\W_](at|on))$")
_PERSON_NAME = re.compile(r"(?i)(?:(?:full|first|last|sur|given|family|user|customer)[\W_]?)?name")


class Verdict(NamedTuple):
    feature: dict[str, Any] | None  # as a spec file gives it; None to leave the column out
    note: str = ""  # follows the column's name; empty where the choice is the obvious one


def judge(column: SampleColumn, sample: Sample, adaptive: bool) -> Verdict:
    if fold(column.name) in _UNUSABLE_NAMES:
        return _left_out("that name is reserved")
    if arrays := _judge_vectors(column.cells) or _judge_arrays(column.cells):
        return arrays
    if not column.filled.cells:
        return _left_out("it is empty")
    same = sum(v == label for v, label in zip(column.values, column.labels, strict=True) if label)
    if same >= max(_NEARLY_ALL * sample.classes.total(), _ENOUGH_ROWS):
        return _left_out("it is a copy of the label")
    if column.is_constant:
        return _left_out("it is constant")
    if _are_times(column.filled):
        return _judge_times(column.filled)
    if column.holds_numbers:
        return _judge_numbers(column.filled.numeric, adaptive)
    return _judge_words(column.filled)


def try_missing(column: SampleColumn, verdict: Verdict, sample: Sample, marks: set[str]) -> Verdict:
    """Count whether a cell is filled, if that tells the classes apart. `marks` mean missing."""
    feature, filled = verdict.feature or {}, column.filled
    if feature.get("kind") == "categorical":  # to which any other mark is a value
        filled = column.where([bool(value) and value not in marks for value in column.values])
    rows = np.isin(np.arange(len(sample.rows)), filled.rows)
    if rows.all() or not rows.any() or fold(column.name) in _UNUSABLE_NAMES:
        return verdict
    gain = sample.gains.of_categories(rows.tolist())
    if gain < CONVINCING + sample.gains.possible / 100:
        return verdict
    note = "counts as a value when it is missing, which tells the classes apart"
    if not feature and column.is_constant:  # such as a checkbox
        return Verdict({"kind": "categorical", "count_missing": True}, note)
    if feature.get("kind") == "gaussian":
        binned, edges = _best_bins(filled := filled.numeric)
        if _beats(gain + max(binned, 0), filled.gains.of_gaussian(filled.numbers)):
            feature = {"kind": "binned", "edges": edges}
    if feature.get("kind") in ("categorical", "binned"):
        return Verdict(feature | {"count_missing": True}, note)
    if not feature and _follows_label(filled, sample):
        return _left_out("whether it is filled gives the label away")
    # Any kind but text that cannot count a missing value has earned its place.
    if not feature or (feature == _TEXT and _beats(gain, _gain_of_words(filled))):
        return Verdict({"kind": "filled"}, "tells the classes apart by whether it is filled")
    return verdict


def _follows_label(filled: SampleColumn, sample: Sample) -> bool:
    """As the number of a refund is filled for one class, or a closing date for all but one."""
    counts, rows = Counter(filter(None, filled.labels)), sample.classes.total()
    empty = sample.classes - counts
    return any(
        (counts[label] >= _NEARLY_ALL * counts.total() and n < 0.9 * rows)
        or empty[label] >= _NEARLY_ALL * max(n, empty.total())
        for label, n in sample.classes.items()
    )


def _gain_of_words(column: SampleColumn) -> float:
    some = _thinned(column)
    gain = some.gains.of_tokens([{*tokenise(value)} for value in some.values])
    return gain * len(column.cells) / max(len(some.cells), 1)


def _left_out(why: str) -> Verdict:
    return Verdict(None, f"is left out: {why}")


def _beats(gain: float, other: float) -> bool:
    return gain > 1.05 * max(other, 0) + CONVINCING


# Words: a text, a category or an id.

_TEXT = {"kind": "text", "model": "weighted"}
_MANY_VALUES = 30
_ALPHAS = (1.0, 0.3, 0.1, 0.03, 0.01)
_CLASS_ROWS = 1500  # of each class, whose cells are cut into parts
_RUN_CHARS = 300  # further on in a value, its words say enough


def _judge_words(column: SampleColumn) -> Verdict:
    name, counts, rows = column.name, column.counts, len(column.cells)
    if sum(len(value) > limits.VALUE_CHARS for value in column.values) > rows / 100:
        return Verdict(_TEXT)  # too long for a category
    varied = 2 * len(counts) > rows
    if varied and rows >= _ENOUGH_ROWS and _PERSON_NAME.fullmatch(name):
        verdict = _left_out("it holds names, which identify rows")
    elif not _ID_NAME.search(name) and _are_phrases(list(counts), varied):
        return Verdict(_TEXT)
    else:
        verdict = _judge_codes(column)
    # A category knows all there is to know of a value that it has often met.
    seldom = sum(n for n in counts.values() if n < 5)
    return _try_parts(column, verdict) if 20 * seldom > rows else verdict


def _are_phrases(distinct: list[str], varied: bool) -> bool:
    texts = [_words(value) for value in distinct[:2000]]
    words = sum(map(len, texts))
    length, shared = words / len(texts), 2 * len(set().union(*texts)) < words
    return (varied and length >= 2) or (shared and length >= (2 if len(distinct) > 100 else 4))


def _words(value: str) -> list[str]:
    """As a person counts them: `a/5-21` is one, and two characters of Chinese are about one."""
    parts = value.split()
    return parts if value.isascii() else max(parts, tokenise(value)[::4], key=len)


def _judge_codes(column: SampleColumn) -> Verdict:
    distinct, rows = len(column.counts), len(column.cells)
    # Most merchants are met once, but unlike ids a good many come again and again.
    frequent = [n for n in column.counts.values() if n >= 5]
    varied = 2 * distinct > rows and not (len(frequent) >= 20 and 10 * sum(frequent) >= rows)
    if varied and (rows >= _ENOUGH_ROWS or _ID_NAME.search(column.name)):
        return _left_out(f"it looks like an id, with {distinct:,} values in {rows:,} rows")
    if distinct > _MANY_VALUES:  # what is added to each of so many can drown the counts
        tried = {alpha: column.gains.of_categories(column.values, alpha) for alpha in _ALPHAS}
        alpha = max(tried, key=tried.__getitem__)
        if tried[alpha] > tried[1] + CONVINCING + abs(tried[1]) / 20:
            note = f"is a category of {distinct:,} values, and alpha = {alpha} suits so many"
            return Verdict({"kind": "categorical", "alpha": alpha}, note)
    return Verdict({"kind": "categorical"})


def _try_parts(column: SampleColumn, verdict: Verdict) -> Verdict:
    """Text, if the parts of the values, such as the host of a link, tell more than the wholes."""
    some = _thinned(column)
    gains, parts = some.gains, {value: _parts(value) for value in some.counts}
    if _in_order(column.values):
        # It may be a serial, whose characters tell only when a row came. Or the file is sorted by
        # it, and its later rows have other words than the earlier. So: words, and alternate rows.
        gains = Gains(some.labels, first=np.arange(len(some.labels)) % 2 == 0)
        parts = {value: {*filter(str.isalpha, found)} for value, found in parts.items()}
    gain = gains.of_tokens([parts[value] for value in some.values])
    wholes = gains.of_tokens([[value] for value in some.values]) if verdict.feature else 0
    if not _beats(gain, wholes) or gain < gains.possible / 20:
        return verdict
    is_id = _ID_NAME.search(column.name) or _SERIAL_NAME.search(column.name)
    if _spells_label(some) or (is_id and gain > 0.9 * gains.possible):
        return verdict if verdict.feature else _left_out("it is an id that gives the label away")
    return Verdict(_TEXT, "is read as text: its parts tell the classes apart")


def _thinned(column: SampleColumn) -> SampleColumn:
    """Rows from all over the column, and not too many of any class."""
    steps = {label: math.ceil(n / _CLASS_ROWS) for label, n in Counter(column.labels).items()}
    chances = np.random.default_rng(0).random(len(column.labels)).tolist()
    pairs = zip(column.labels, chances, strict=True)
    return column.where([bool(label) and chance * steps[label] < 1 for label, chance in pairs])


def _parts(value: str) -> set[str]:
    """Words, and runs of letters. The first digits of a serial number would tell only its age."""
    words = tokenise(value)
    letters = [f" {run} " for run in re.findall(r"[^\W\d_]{2,}", value[:_RUN_CHARS])]
    return {*words, *(f"|{run[at : at + 4]}" for run in letters for at in range(len(run) - 3))}


def _spells_label(column: SampleColumn) -> bool:
    """As the path `spam/0012.txt` does."""
    words = {label: {*tokenise(label)} for label in {*column.labels}}
    spelt = [
        words[label] <= {*tokenise(re.sub(r"_|(\d+)", r" \1 ", value))}
        for value, label in zip(column.values, column.labels, strict=True)
    ]
    return sum(spelt) >= _NEARLY_ALL * len(spelt)


def _in_order(values: list[str]) -> bool:
    """Whether the values were handed out one after another."""
    rising = [one < other for one, other in pairwise(values) if one != other]
    return max(rising.count(True), rising.count(False)) > 0.9 * len(rising)


# Numbers: an id, a code, or a measurement, which may or may not be bell-shaped.

_FEW_NUMBERS = 10  # distinct whole numbers, up to which they are categories
_BIN_COUNTS = (10, 20, 40)
_ROWS_FOR_BINS = 200
_FAR_FROM_NORMAL = 0.2  # the largest gap between the two cumulative distributions


def _judge_numbers(column: SampleColumn, adaptive: bool) -> Verdict:
    name, numbers = column.name, column.numbers
    if _are_spreadsheet_dates(name, numbers):
        return _left_out("it looks like dates as a spreadsheet numbers them; write ISO 8601")
    if (numbers == np.round(numbers)).all():
        distinct, rows = len(np.unique(numbers)), len(numbers)
        if _is_serial(name, numbers):
            return _left_out("it numbers the rows, like an id")
        if _ID_NAME.search(name):
            return _judge_codes(column)
        if _CODE_NAME.search(name) or any(re.fullmatch(r"0\d+", value) for value in column.counts):
            return _try_ranges(column)
        if distinct <= 2 or (distinct <= _FEW_NUMBERS and 3 * distinct <= rows and not adaptive):
            return Verdict({"kind": "categorical"})
        if _are_codes(column) and (found := _judge_codes(column)).feature:
            note = found.note or "is a category"
            return found._replace(note=f"{note}: its numbers repeat as codes do")
    return Verdict({"kind": "binned", "bins": BINS}) if adaptive else _judge_measurement(column)


def _judge_measurement(column: SampleColumn) -> Verdict:
    numbers, gains = column.numbers, column.gains
    labelled = numbers[[*map(bool, column.labels)]]
    if len(labelled) < _ROWS_FOR_BINS or not np.ptp(labelled):
        return Verdict({"kind": "gaussian"})
    (binned, edges), gaussian = _best_bins(column), gains.of_gaussian(numbers)
    far = _distance_from_normal(gains.standardised(numbers)) > _FAR_FROM_NORMAL
    # A Gaussian follows values beyond the sample's range, so bins must earn their place.
    if binned > (gaussian - CONVINCING if far else 1.5 * max(gaussian, 0) + CONVINCING):
        return Verdict({"kind": "binned", "edges": edges}, "is binned: it is not bell-shaped")
    return Verdict({"kind": "gaussian"})


def _try_ranges(column: SampleColumn) -> Verdict:
    """Codes may be like their neighbours, as postcodes are."""
    verdict = _judge_codes(column)
    if _SERIAL_NAME.search(column.name) or _in_order(column.values):
        return verdict
    gain, edges = _best_bins(column)
    wholes = column.gains.of_categories(column.values, 0.3) if verdict.feature else 0
    if not _beats(gain, wholes):
        return verdict
    return Verdict({"kind": "binned", "edges": edges}, "is binned: close codes go with one class")


def _is_serial(name: str, numbers: Floats) -> bool:
    """Whether the numbers were handed out one to a row, perhaps with gaps."""
    rows, ordered, steps = len(numbers), np.unique(numbers), np.diff(numbers)
    if rows < _ENOUGH_ROWS or len(ordered) < 0.95 * rows:
        return False
    in_order = max((steps > 0).mean(), (steps < 0).mean()) > 0.9
    narrow = ordered[0] >= 10_000 and ordered[-1] < 2 * ordered[0]
    # Measurements that lay this close together would often be equal.
    chance_repeats = rows / (2 * np.median(np.diff(ordered)) / _grain(ordered))
    evenly_spaced = np.ptp(np.diff(ordered)) == 0  # as the settings of an experiment are
    return bool(
        _SERIAL_NAME.search(name)
        or (steps == 1).mean() > 0.9
        or (in_order and (narrow or ordered[0] > 1e9))
        or (chance_repeats > 10 + 10 * (rows - len(ordered)) and not evenly_spaced)
        or ordered[-1] - ordered[0] == len(ordered) - 1
    )


def _are_codes(column: SampleColumn) -> bool:
    """A measurement is like its neighbours, in how often it comes and in what it predicts."""
    numbers, rows = column.numbers, len(column.cells)
    ordered, counts = np.unique(numbers, return_counts=True)
    if rows < _ROWS_FOR_BINS or len(ordered) <= _FEW_NUMBERS or ordered[0] < 0:
        return False
    if counts.max() > rows / 3 or (numbers % 5 == 0).mean() > 0.5:
        return False  # amounts pile up on zero and on round figures
    repeats = (counts * (counts - 1)).sum()
    neighbours = (counts[1:] * counts[:-1])[np.diff(ordered) == _grain(ordered)].sum()
    same_length = len({len(f"{number:.0f}") for number in ordered[[0, -1]]}) == 1
    if same_length and ordered[0] >= 100 and repeats > 3 * neighbours + rows:
        return True
    as_size = max(_try_bins(column, _BIN_COUNTS[0])[0], 0)
    return column.gains.of_categories(numbers.tolist(), 0.3) > 2 * as_size + CONVINCING


def _grain(ordered: Floats) -> float:
    """The step that whole numbers come in: 100 for prices in hundreds."""
    return float(np.gcd.reduce(np.minimum(np.diff(ordered), 2**62).astype(np.int64)))


def _best_bins(column: SampleColumn) -> tuple[float, tuple[float, ...]]:
    """The gain and the edges of the fewest bins that do about as well as any."""
    tried = [_try_bins(column, bins) for bins in _BIN_COUNTS]
    best = max(gain for gain, _ in tried)
    return next(option for option in tried if option[0] >= best - CONVINCING - abs(best) / 20)


def _try_bins(column: SampleColumn, bins: int) -> tuple[float, tuple[float, ...]]:
    edges = fit_edges(column.numbers, "equal_frequency", bins)
    codes = np.searchsorted(edges, column.numbers, side="right")
    return column.gains.of_categories(codes.tolist()), edges


def _distance_from_normal(standardised: Floats) -> float:
    shares = np.linspace(0.01, 0.99, 99)
    expected = [NormalDist().inv_cdf(share) for share in shares]
    found = np.searchsorted(np.sort(standardised), expected) / len(standardised)
    return float(abs(found - shares).max())


# Dates and times, and which parts of the calendar are worth counting.

_EPOCH_SECONDS = (9.4e8, 2.2e9)  # from late 1999 to 2039
_SERIAL_DAYS = (36_500, 51_000)  # the same years
_LOOKED_AT = 200  # distinct values; the date parser is slow
_PERIOD_DAYS = {"hour": 1, "weekday": 7, "day": 31, "month": 360}


def _are_times(column: SampleColumn) -> bool:
    some = list(column.counts)[:: max(len(column.counts) // _LOOKED_AT, 1)]
    others = islice(filterfalse(_is_time, some), len(some) // 10, None)
    return next(others, None) is None  # a tenth may be something else


def _is_time(value: str) -> bool:
    if re.fullmatch(r"\d{9,13}(\.\d+)?", value):
        low, high = _EPOCH_SECONDS
        return any(low <= float(value) / unit <= high for unit in (1, 1000))
    if re.fullmatch(r"(19|20)\d{6}(t?\d{6}.*)?", value):
        day = times.parse_date(f"{value[:4]}-{value[4:6]}-{value[6:8]}")
        return bool(day and _moment(value, "ymd"))
    return bool(times.parse_date(times.on_some_day(value), "dmy") or times.parse_date(value, "mdy"))


def _are_spreadsheet_dates(name: str, numbers: Floats) -> bool:
    """Days since 1900, which is what a date becomes in a cell that lost its format."""
    if not _SERIAL_DAYS[0] <= numbers.min() <= numbers.max() <= _SERIAL_DAYS[1]:
        return False
    seconds = numbers * 86400
    to_the_second = (abs(seconds - seconds.round()) < 0.01).all()
    return bool(_TIME_NAME.search(name) or (to_the_second and (numbers != numbers.round(2)).any()))


def _judge_times(column: SampleColumn) -> Verdict:
    if 2 * sum(map(bool, map(times.TIME_OF_DAY.fullmatch, column.counts))) > len(column.counts):
        return _judge_times_of_day(column)
    order, column = _order(column), _thinned(column) if any(column.labels) else column
    if not order and any(map(times.NUMERIC_DATE.fullmatch, column.counts)):
        return _left_out(
            "it holds dates, and they do not settle whether the day or the month comes first; "
            'to use them, make it a datetime with order = "dmy" or "mdy"'
        )
    parsed = {value: _moment(value, order) for value in column.counts}
    moments = [moment for value in column.values if (moment := parsed[value])]
    if len(moments) < _NEARLY_ALL * len(column.cells):
        return _left_out("it holds dates, but too many of its values are something else")
    seconds = np.array([(moment - moments[0]).total_seconds() for moment in moments])
    labels = column.where([bool(parsed[value]) for value in column.values]).labels
    # What the earlier rows teach must hold for the later ones, or it is drift and no cycle.
    gains = Gains(labels, first=seconds < np.median(seconds))
    parts = [
        part
        for part, days in _PERIOD_DAYS.items()
        if np.ptp(seconds) >= 2 * days * 86400
        and gains.of_categories([*map(times.PARTS[part].token, moments)]) > CONVINCING
    ]
    if not parts:
        return _left_out("it holds dates, and no part of the calendar tells the classes apart")
    return Verdict(
        {"kind": "datetime", "parts": parts, "order": order},
        f"is a time, and the classes differ by its {' and '.join(parts)}",
    )


def _judge_times_of_day(column: SampleColumn) -> Verdict:
    """By the hour, unless the times repeat and each tells more than its hour does."""
    parsed = {value: _moment(times.on_some_day(value), None) for value in column.counts}
    hours = [moment.hour if (moment := parsed[value]) else -1 for value in column.values]
    gain, codes = column.gains.of_categories(hours), _judge_codes(column)
    wholes = column.gains.of_categories(column.values) if codes.feature else 0
    if _beats(gain, 0) and not _beats(wholes, gain) and hours.count(-1) <= len(hours) / 100:
        note = "is a time of day, and the classes differ by its hour"
        return Verdict({"kind": "datetime", "parts": ["hour"]}, note)
    return codes if codes.feature else _left_out("it holds times, whose hour tells nothing")


def _order(column: SampleColumn) -> times.Order | None:
    """Where the day is, if the values show it: no month is over 12. A few typos are outvoted."""
    if any(map(times.COMPACT_TIME.fullmatch, column.counts)):
        return "ymd"
    dates = list(filter(None, map(times.NUMERIC_DATE.fullmatch, column.values)))
    first, second = (sum(int(date[group]) > 12 for date in dates) for group in (1, 3))
    return "dmy" if first > 20 * second else "mdy" if second > 20 * first else None


def _moment(value: str, order: times.Order | None) -> datetime | None:
    with suppress(InputError):
        return times.to_moment(value, order=order).replace(tzinfo=None)
    return None


# Arrays: an embedding, or ready tokens.

_FEWEST_DIMENSIONS = 16  # a shorter array is more likely a place or a list of ids
_FEW_TAGS = 30


def _judge_vectors(cells: list[Any]) -> Verdict | None:
    """None unless most cells are long arrays of numbers, as such or as JSON in a text."""
    filled = (cell for cell in cells if (len(cell) if isinstance(cell, ARRAYS) else spelling(cell)))
    given = list(islice(filled, _LOOKED_AT))
    lengths = Counter(n for n in map(_dimensions, given) if n >= _FEWEST_DIMENSIONS)
    if 2 * lengths.total() <= len(given):
        return None
    ((length, times),) = lengths.most_common(1)
    if times < 0.9 * len(given):
        return _left_out("its arrays of numbers differ in length")
    if length > MOST_DIMENSIONS:
        return _left_out(f"a vector may have at most {MOST_DIMENSIONS:,} numbers")
    return Verdict({"kind": "vector", "dimensions": length}, "is read as an embedding")


def _dimensions(cell: Any) -> int:
    """Zero for anything but an array of numbers."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError):
            cell = from_json(cell)
    is_numbers = isinstance(cell, ARRAYS) and all(
        isinstance(item, Real) and not isinstance(item, bool) for item in cell
    )
    return len(cell) if is_numbers else 0


def _judge_arrays(cells: list[Any]) -> Verdict | None:
    if not (arrays := [cell for cell in cells if isinstance(cell, ARRAYS) and len(cell)]):
        return None
    if not all(isinstance(item, str) for array in arrays for item in array):
        return _left_out(
            f"its arrays hold neither strings nor {_FEWEST_DIMENSIONS} numbers or more"
        )
    distinct = len(set().union(*arrays))
    if distinct <= _FEW_TAGS and 10 * distinct <= len(arrays):
        note = f"holds {distinct} tags, so the absence of one counts as well"
        return Verdict({"kind": "text", "model": "bernoulli"}, note)
    # At an alpha of 1, a large vocabulary drowns what was counted.
    return Verdict({"kind": "text", "model": "multinomial", "alpha": 0.1})
