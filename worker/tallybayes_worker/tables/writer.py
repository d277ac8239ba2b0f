"""Writing a file's rows back with their answers, as CSV or JSON Lines."""

import csv
import json
import math
import re
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from tallybayes.learning.prediction import Prediction
from tallybayes.values import fold
from tallybayes_worker.tables.records import Record

_ADDED = ("label", "probability", "status", "error")
_LISTED = 10
# Spreadsheets skip invisible characters, and some take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\s\0-\x1f\u200b-\u200f\u2060\ufeff]*[=+\-@＝＋－＠]|[\t\r]")
# What some reader takes for the end of a row or a cell, and the csv module would leave bare.
_SEPARATOR = re.compile(r"[\0-\t\v-\x1f\x85\u2028\u2029;]")
_NUMBER = re.compile(r"\s*[-+][\d.,]+(?:[eE][-+]?\d+)?\s*")


class OutputForm(NamedTuple):
    """The format, and which further columns are added."""

    as_json: bool = False
    explanation: bool = False
    probabilities: bool = False
    audit: bool = False
    novelty: bool = False


class AnswerWriter:
    """The added columns take the prefix `predicted_` if the file has one of their names.

    Of several `models`, each gets its columns, which start with its name.
    """

    def __init__(
        self, out: IO[str], head: list[Record], form: OutputForm, models: Sequence[str] = ()
    ) -> None:
        self._out = out
        self._as_json = form.as_json
        self._columns = list(dict.fromkeys(name for record in head for name in record.row))
        self._further = [name for name in form._fields[1:] if getattr(form, name)]
        starts = [f"{model}_" for model in models] if len(models) > 1 else [""]
        added = [start + name for start in starts for name in [*_ADDED, *self._further]]
        taken, prefix = {*map(fold, self._columns)}, ""
        while taken & {fold(prefix + name) for name in added}:
            prefix += "predicted_"
        self._added = [prefix + name for name in added]
        self._csv = csv.writer(out, lineterminator="\n")
        self._quoted_csv = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_ALL)
        self._known = {*self._columns}
        self.left_out: set[str] = set()  # fields that came too late to get a CSV column
        if not form.as_json:
            self._write_csv(self._columns + self._added)

    def write(self, record: Record, *answers: Prediction) -> None:
        row, values = record.original or record.row, list[Any]()
        for answer in answers:
            probability = answer.probabilities.get(answer.label or "")
            values += [answer.label, probability, answer.status, answer.error]
            values += [getattr(answer, name) for name in self._further]
        if self._as_json:
            added = {n: v for n, v in zip(self._added, values, strict=True) if v is not None}
            print(json.dumps(_finite(row) | added, default=str), file=self._out)
        else:
            self._write_csv([*map(row.get, self._columns), *values])
            if len(self.left_out) < _LISTED:
                self.left_out |= row.keys() - self._known

    def _write_csv(self, values: list[Any]) -> None:
        cells = list(map(_cell, values))
        (self._quoted_csv if _SEPARATOR.search("".join(cells)) else self._csv).writerow(cells)


def _cell(value: Any) -> str:
    """What a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
