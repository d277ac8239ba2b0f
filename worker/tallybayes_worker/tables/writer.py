"""Writing CSV or JSON Lines: a file's rows with their answers, or the review queue's for labels."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store.review import QueuedRow
from tallybayes.values import fold
from tallybayes_worker.tables.records import Record

_ADDED = ("label", "probability", "status", "error")
_LISTED = 10
_REVIEW, _ID = "_review", "id:"  # a column of ids in a form that no spreadsheet will rewrite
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
        self._known = {*self._columns}
        self.left_out: set[str] = set()  # fields that came too late to get a CSV column
        if not form.as_json:
            _write_csv(out, self._columns + self._added)

    def write(self, record: Record, *answers: Prediction) -> None:
        row, values = record.original or record.row, list[Any]()
        for answer in answers:
            probability: Any = answer.probabilities.get(answer.label or "")
            label: Any = answer.label
            if answer.labels is not None:
                label, probability = answer.labels, [*map(answer.probabilities.get, answer.labels)]
            values += [label, probability, answer.status, answer.error]
            values += [getattr(answer, name) for name in self._further]
        if self._as_json:
            added = {n: v for n, v in zip(self._added, values, strict=True) if v is not None}
            print(_to_json(row | added), file=self._out)
        else:
            _write_csv(self._out, [*map(row.get, self._columns), *values])
            if len(self.left_out) < _LISTED:
                self.left_out |= row.keys() - self._known


def write_for_review(out: IO[str], spec: Spec, rows: Iterable[QueuedRow], as_json: bool) -> int:
    """Each row with an empty label. Returns how many there were."""
    id_field, ids = str(spec.id_field), set[str]()
    names = [id_field, *spec.features, *spec.extra_fields, spec.label, "_answer", _REVIEW]
    if not as_json:
        _write_csv(out, names)
    for row in rows:
        if row["id"] in ids:  # it was requested again meanwhile
            continue
        ids.add(id := row["id"])
        added = {id_field: id, "_answer": row.get("labels", row["label"]), _REVIEW: _ID + quote(id)}
        cells = dict.fromkeys(names) | (row["row"] or {}) | added
        if as_json:
            print(json.dumps(cells), file=out)
        else:
            _write_csv(out, [cells[name] for name in names])
    return len(ids)


def reviewed(records: list[Record], spec: Spec) -> list[Record]:
    """Of a file for review, only the labels that were filled in, each with its id.

    The model has the rows as they were sent, while the file's cells may have been rewritten.
    """
    if not (spec.id_field and any(_REVIEW in record.row for record in records)):
        return records
    kept = []
    for record in records:
        if record.error or not (key := str(record.row.get(_REVIEW))).startswith(_ID):
            kept.append(record)
        elif (label := record.row.get(spec.label)) is not None and str(label).strip():
            row = {spec.id_field: unquote(key.removeprefix(_ID)), spec.label: label}
            kept.append(record._replace(row=row, original=None))
    return kept


def _to_json(row: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    if "NaN" in (text := json.dumps(row, default=str)) or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def _write_csv(out: IO[str], values: list[Any]) -> None:
    cells = list(map(_cell, values))
    quoting: Any = csv.QUOTE_ALL if _SEPARATOR.search("".join(cells)) else csv.QUOTE_MINIMAL
    csv.writer(out, lineterminator="\n", quoting=quoting).writerow(cells)


def _cell(value: Any) -> str:
    """What a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
