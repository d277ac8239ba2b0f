"""What one raw value means: when it is missing, when two are the same, when it is refused."""

import ast
import datetime
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import groupby
from typing import Literal
from uuid import UUID

import numpy as np
import regex

from tallybayes import limits
from tallybayes.errors import InputError

ALL_ROWS = " "  # the class that counts every row of a multilabel model; it sorts before any tag

_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0+")
_CONTAINERS: dict[type, str] = {dict: "an object", list: "an array"}
_LONG_RUN = 32  # marks, which no language needs
# U+FF9E and U+FF9F are letters whose compatibility forms are marks.
_MARKS = regex.compile(rf"[\p{{M}}\uff9e\uff9f]{{{_LONG_RUN},}}")
_NEGATIVE = re.compile(r"\( *([\d.]+) *\)|([\d.]+) *[-\u2212]|\u2212([\d.]+)")
_NOT_A_NUMBER = frozenset({"", "na", "n/a", "?"})
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def fold(text: str, case_sensitive: bool = False) -> str:
    """The form in which names, categories and labels are compared."""
    text = text.strip()
    if text.isascii():
        return text if case_sensitive else text.lower()
    text = normalize("NFC", text)
    return text if case_sensitive else normalize("NFC", text.casefold())


def normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """`unicodedata.normalize`, which alone takes quadratic time to put a run of marks in order."""
    if len(text) >= _LONG_RUN:
        apart: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"
        text = _MARKS.sub(lambda run: _in_order(apart, run[0]), text)
    return unicodedata.normalize(form, text)


def plain(value: object) -> object:
    """A Python value as one that JSON could hold. What has no such form comes back as it is."""
    match value:
        case np.datetime64() | np.timedelta64():  # in nanoseconds, `item` would give an integer
            item = value.item()
            return plain(
                value.astype(f"{value.dtype.char}8[us]").item() if isinstance(item, int) else item
            )
        case np.ndarray() if value.dtype.kind in "mM":
            return [plain(item) for item in value]
        case np.floating():  # `tolist` would leave a long double as it is
            return float(value)
        case np.generic() | np.ndarray():
            return value.tolist()
        case set() | frozenset():
            return sorted(value, key=str)
        case Mapping():
            return dict(value)
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # pandas's, which is optional
            return None
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal() | UUID() | datetime.timedelta():
            return str(value)
    return value


def quote(raw: object) -> str:
    """A short, printable form of anything, for messages."""
    if isinstance(raw, bytes):
        raw = raw[:200].decode(errors="replace")
    if isinstance(raw, str):
        return repr(raw if len(raw) <= 60 else raw[:57] + "...")
    return reprlib.repr(raw)


def to_text(raw: object, limit: int = limits.VALUE_CHARS) -> str:
    """A scalar as text, untrimmed. Null and NaN are empty."""
    if not isinstance(raw, str | bytes):
        return _spell(raw, limit)
    try:
        text = raw.decode() if isinstance(raw, bytes) else raw
        if not text.isascii():
            text.encode()  # lone surrogates stand for bytes that were not UTF-8
    except UnicodeError:
        raise InputError("the value is not UTF-8") from None
    if len(text) > limit:
        raise InputError(f"{len(text):,} characters is over the limit of {limit:,}", "limit")
    return text


def to_name(raw: object) -> str:
    """A category or a label as it is shown. `1`, `1.0` and `"1.0"` all give `"1"`."""
    text = fold(to_text(raw), case_sensitive=True)
    whole = text.endswith("0") and _WHOLE_FLOAT.fullmatch(text)
    return whole[1] if whole else text


def to_tags(raw: object, separator: str) -> list[str] | None:
    """The tags in an array, in the text of one, or joined by the separator. None if it is blank."""
    if isinstance(raw, set | frozenset | np.ndarray):
        raw = plain(raw)
    if not isinstance(raw, list | tuple):
        if not (text := to_text(raw, limits.TEXT_CHARS).strip()):
            return None
        raw = _read_array(text) if text.startswith("[") else text.split(separator)
    if len(raw) > limits.TAGS:
        raise InputError(f"{len(raw):,} tags is over the limit of {limits.TAGS} in a row", "limit")
    tags = list(filter(None, map(to_name, raw)))
    if tags and min(map(min, tags)) < " ":
        raise InputError("a tag cannot hold a line break or another control character")
    return tags


def join_tags(tags: Iterable[str]) -> str:
    """A set of tags as one label: a JSON array, in an order that letter case does not change."""
    return _to_json(sorted(tags, key=lambda tag: (fold(tag), tag)))


def tags_of(label: str | None) -> list[str]:
    tags: list[str] = json.loads(label) if label else []
    return tags


def count_events(class_counts: Mapping[str, int]) -> int:
    return class_counts.get(ALL_ROWS) or sum(class_counts.values())


def to_number(raw: object) -> float:
    """A scalar as a float. Missing is NaN. Accountants write -5 as `(5)` or `5-`."""
    if type(raw) is float or type(raw) is int:
        return float(_bounded(raw))
    text = to_text(raw).strip()
    if "_" not in text:  # float() reads 1_000, which no other language writes
        try:
            number = float(text)
        except ValueError:
            if text.lower() in _NOT_A_NUMBER:
                return math.nan
            if match := _NEGATIVE.fullmatch(text):
                with suppress(ValueError):
                    return -_bounded(float("".join(match.groups(""))))
        else:
            return _bounded(number)
    raise InputError(f"{quote(text)} is not a number")


def _read_array(text: str) -> list[object]:
    """As JSON has it, or as pandas writes a list to a cell."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(array := parse(text), list):
                return array
    raise InputError(f'{quote(text)} starts as an array, and is none such as ["a", "b"]')


def _in_order(form: Literal["NFD", "NFKD"], marks: str) -> str:
    """Decomposed, and sorted by combining class between the marks that have none."""
    apart = marks.translate({ord(mark): unicodedata.normalize(form, mark) for mark in set(marks)})
    runs = groupby(apart, lambda mark: unicodedata.combining(mark) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def _spell(raw: object, limit: int) -> str:
    match raw:
        case None:
            return ""
        case bool():
            return "true" if raw else "false"
        case int():
            return str(int(_bounded(raw)))
        case float():
            if math.isnan(_bounded(raw)):
                return ""
            return str(int(raw)) if raw.is_integer() else repr(float(raw))
    if type(simpler := plain(raw)) is not type(raw):
        return to_text(simpler, limit)
    found = _CONTAINERS.get(type(raw), f"a {type(raw).__name__}")
    raise InputError(f"{found} stands where a single value belongs")


def _bounded(number: float) -> float:
    if abs(number) > limits.MAGNITUDE:
        size = "infinite" if abs(number) == math.inf else f"over {limits.MAGNITUDE:g} in magnitude"
        raise InputError(f"the number is {size}")
    return number
