"""A spec from a file: each column's kind, and what is better left out."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from tallybayes.adaptive import BINS
from tallybayes.spec import RESERVED, Spec
from tallybayes.values import fold, quote
from tallybayes_worker.tables import kinds
from tallybayes_worker.tables.formats import peek
from tallybayes_worker.tables.grid import no_such_column
from tallybayes_worker.tables.records import FileError, Record

SAMPLE_ROWS = 10_000
_SAMPLE_CHARS = 4 * 2**20
_TEXT_ALPHA = 0.1  # at 1, a large vocabulary drowns what was counted

Columns = dict[str, list[Any]]


def infer_spec(
    records: Iterable[Record],
    label: str,
    ignore: Collection[str],
    adaptive: bool,
    note: Callable[[str], None],
) -> Spec:
    usable = (record for record in records if not record.error)
    sample, _ = peek(usable, lambda record: record.size, SAMPLE_ROWS, _SAMPLE_CHARS)
    columns = _columns(record.row for record in sample)
    if not columns:
        raise FileError("it has no rows")
    label = find_column(label, columns)
    labels = {*map(kinds.spelling, columns.pop(label))}
    for name in {find_column(name, [*columns, label]) for name in ignore} - {label}:
        del columns[name]
    _look_further(columns, (record.row for record in usable))

    verdicts = {name: _judge(name, cells, adaptive) for name, cells in columns.items()}
    features = {name: _feature(v.kind, adaptive) for name, v in verdicts.items() if v.kind}
    reasons = [f"{quote(name)} is left out: {v.why}" for name, v in verdicts.items() if not v.kind]
    if not features:
        raise FileError("; ".join(["no column can serve as a feature", *reasons[:5]]))
    for reason in reasons:
        note(reason)
    missing = _missing(columns, verdicts) - labels
    return Spec.of(
        {"label": label, "adaptive": adaptive, "missing": sorted(missing), "features": features}
    )


def find_column(name: str, columns: Collection[str]) -> str:
    for column in columns:
        if fold(column) == fold(name):
            return column
    raise no_such_column(name, columns)


def flatten(row: dict[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """A row's values under their dotted names."""
    for key, value in row.items():
        if isinstance(value, dict) and parent.count(".") < 10:
            yield from flatten(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}".strip(), value


def _columns(rows: Iterable[dict[str, Any]]) -> Columns:
    columns: Columns = {}
    spellings: dict[str, str] = {}
    for name, value in chain.from_iterable(map(flatten, rows)):
        if name not in columns:
            name = spellings.setdefault(fold(name), name)
        columns.setdefault(name, []).append(value)
    return columns


def _look_further(columns: Columns, rest: Iterable[dict[str, Any]]) -> None:
    """A column that is constant in the sample may vary later, as in a sorted file."""
    constant = {name: cells[0] for name, cells in columns.items() if _is_constant(cells)}
    wanted = dict.fromkeys(constant, 200)
    for row in rest if constant else ():
        for name, value in flatten(row):
            if name in wanted and value != constant[name]:
                columns[name].append(value)
                wanted[name] -= 1
        if not any(n > 0 for n in wanted.values()):
            return
        wanted = {name: n for name, n in wanted.items() if n > 0}


def _is_constant(cells: list[Any]) -> bool:
    if any(isinstance(cell, list) for cell in cells):
        return False
    first = kinds.spelling(cells[0])
    return all(cell == cells[0] or kinds.spelling(cell) in (first, "") for cell in cells)


def _judge(name: str, cells: list[Any], adaptive: bool) -> kinds.Verdict:
    if not name or fold(name) in RESERVED:
        return kinds.Verdict(None, "that name is reserved")
    verdict = kinds.judge(name, cells, adaptive)
    if verdict.kind and _is_constant(cells):
        return kinds.Verdict(None, "it is constant")
    return verdict


def _feature(kind: str, adaptive: bool) -> str | dict[str, Any]:
    if kind == "number":
        return {"kind": "binned", "bins": BINS} if adaptive else "gaussian"
    return {"kind": "text", "alpha": _TEXT_ALPHA} if kind == "text" else kind


def _missing(columns: Columns, verdicts: dict[str, kinds.Verdict]) -> set[str]:
    """The marks for a missing number that the spec must name: numbers know a few unaided."""
    kept = {name: verdict for name, verdict in verdicts.items() if verdict.kind}
    markers = {marker for verdict in kept.values() for marker in verdict.markers}
    needed = markers - {"na", "n/a", "?", "nan"}
    for name, verdict in kept.items():
        if verdict.kind == "categorical" and markers - needed:
            needed |= markers & {*map(kinds.spelling, columns[name])}
    return needed
