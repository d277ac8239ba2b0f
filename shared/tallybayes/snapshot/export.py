"""The export file: one JSON document, gzipped if its name ends in `.gz`.

Each stored part is under its name, with bytes in base64, except that `ids` holds each id's time
and its two records. A history comes last, one record on each line, so it is never held in memory.
"""

import gzip
import json
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from os import PathLike, fsync
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from tallybayes.adaptive.pairs import PAIRS
from tallybayes.counts.keys import keys_of
from tallybayes.counts.tally import Cells, Moments, Tally
from tallybayes.data.columns import DictionaryColumn
from tallybayes.errors import SetupError
from tallybayes.features.base import side_table
from tallybayes.features.tokens import GRAM
from tallybayes.features.vector import vector_sums
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import INDEXES, PARTS, IndexedRow, Snapshot
from tallybayes.spec import FORMAT, Spec, check_format

# An export always has these, and `ids`. Any other part is left out while it is empty.
_ALWAYS = ("classes", "names", "memory", "stats", "window", "served_window")
_HISTORY_OPENS, _HISTORY_CLOSES = b', "history": [\n', b"]}"
_CHUNK = 2**20
_LONGEST_STRING = 2**27  # an id's record, made from the largest entry, is shorter
_MARKS = b'",[{'  # every JSON value, and so every object in memory, comes with one
_MARKS_PER_PACKED_BYTE = 32
_SPARE_MARKS = 10**6
_DAMAGE = (
    *(ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError),
    *(EOFError, gzip.BadGzipFile, zlib.error),
)


def write(snapshot: Snapshot, path: str | PathLike[str]) -> None:
    """Replace the file whole, or not at all."""
    path = Path(path)
    with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        try:
            packed = path.suffix == ".gz"
            with gzip.GzipFile("", "wb", 6, file) if packed else nullcontext(file) as out:
                out.writelines(_pieces(snapshot))
            file.flush()
            fsync(file.fileno())
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _pieces(snapshot: Snapshot) -> Iterator[bytes]:
    parts = dict(snapshot.parts)
    records = [parts.pop(name, {}) for name in INDEXES["id_times"]]
    times = parts.pop("id_times", {})
    document = {
        "tallybayes": FORMAT,
        "spec": snapshot.spec.stored(),
        **{name: parts.pop(name, b"" if PARTS[name].type == "string" else {}) for name in _ALWAYS},
        "ids": {id: [time, *(part.get(id, b"") for part in records)] for id, time in times.items()},
        **{name: contents for name, contents in parts.items() if contents},
    }
    rows = iter(snapshot.history)
    if (first := next(rows, None)) is None:
        yield _dump(document)
        return
    yield from (_dump(document)[:-1], _HISTORY_OPENS, _dump(first))
    yield from (b",\n" + _dump(row) for row in rows)
    yield b"\n" + _HISTORY_CLOSES


def _dump(value: object) -> bytes:
    return json.dumps(value, default=lambda raw: b64encode(raw).decode()).encode()


def read(path: str | PathLike[str]) -> Snapshot:
    return _load(Path(path))[0]


def read_classifier(path: str | PathLike[str]) -> OnlineClassifier:
    return _load(Path(path))[1]


def _load(path: Path) -> tuple[Snapshot, OnlineClassifier]:
    """What the file holds, and the classifier that was built to check it."""
    with _reporting_damage(path), _open(path) as file:
        if path.suffix == ".gz":
            _check_expansion(path)
        if (line := file.readline()).endswith(_HISTORY_OPENS):
            document = json.loads(line + _HISTORY_CLOSES)
            history: Iterable[IndexedRow] = _HistoryLines(path, len(line))
        else:
            document = json.loads(line + file.read())
            history = [_history_row(*row) for row in document.get("history", ())]
        del line  # it is as large as the model
        check_format(document["tallybayes"], str(path))
        spec = Spec.from_stored(document["spec"])
        snapshot = Snapshot(spec, _read_parts(spec, document), history)
        return snapshot, snapshot.classifier()


def _read_parts(spec: Spec, document: dict[str, Any]) -> dict[str, Any]:
    ids = document["ids"]
    parts = {name: document[name] for name in PARTS if name in _ALWAYS or name in document}
    parts.pop("history", None)
    parts["id_times"] = {id: time for id, (time, _, _) in ids.items()}
    for at, name in enumerate(INDEXES["id_times"], 1):
        parts[name] = {id: row[at] for id, row in ids.items() if row[at]}
    for name, given in parts.items():
        kind, values = PARTS[name]
        read = b64decode if values is bytes else values
        parts[name] = read(given) if kind == "string" else {k: read(v) for k, v in given.items()}
    if document["tallybayes"] < FORMAT:
        tally = read_old_counters(spec, document)
        tally.classes, tally.names = parts["classes"], parts["names"]
        tally.parameters = parts["memory"]
        parts |= checkpoint.as_parts(tally)
    return parts


@dataclass(frozen=True)
class _HistoryLines:
    path: Path
    start: int

    def __iter__(self) -> Iterator[IndexedRow]:
        with _reporting_damage(self.path), _open(self.path) as file:
            file.seek(self.start)
            while (line := file.readline().strip()) != _HISTORY_CLOSES:
                yield _history_row(*json.loads(line.removesuffix(b",")))


def _history_row(name: str, time_us: int, values: list[str]) -> IndexedRow:
    (record,) = map(b64decode, values)
    return IndexedRow(str(name), int(time_us), [record])


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise SetupError(f"{path} holds more than this process has memory for") from None
    except _DAMAGE as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(f"{path} is not a whole tallybayes export: {why}") from None


def _check_expansion(path: Path) -> None:
    """Refuse a small gzip file that unpacks to a huge one, before any memory is spent on it.

    The ratio alone does not tell, as an honest export of repetitive rows packs as tightly. Its
    shape does: no string is very long, and its names all differ, so each costs packed bytes.
    """
    unquoted = marks = 0
    with path.open("rb") as packed, gzip.open(packed) as file:
        while chunk := file.read(_CHUNK):
            unquoted = 0 if b'"' in chunk else unquoted + len(chunk)
            marks += sum(map(chunk.count, _MARKS))
            if unquoted > _LONGEST_STRING:
                raise ValueError(f"it holds a value of over {_LONGEST_STRING // 2**20} MiB")
            if marks > _SPARE_MARKS + _MARKS_PER_PACKED_BYTE * packed.tell():
                raise ValueError(
                    "it repeats the same few values millions of times; if you trust it, unpack it"
                )


def read_old_counters(spec: Spec, hashes: Mapping[str, Mapping[str, Any]]) -> Tally:
    """From any part of the hashes of formats 1 and 2, whose fields are [feature, value, class]."""
    tally, tables = Tally(), defaultdict(list)
    counts, moments, vectors = (
        zip(json.loads(f"[{','.join(fields)}]"), fields.values(), strict=True)
        for fields in (hashes["counts"], hashes["moments"], hashes.get("vectors", {}))
    )
    for (name, value, label), n in counts:
        # The empty value counted a Bernoulli feature's texts.
        tables[name if value else side_table(name, "texts")].append((value, label, int(n)))
    for name, cells in tables.items():
        values, labels, amounts = zip(*cells, strict=True)
        if min(amounts) < 1:
            raise ValueError("a count is under one")
        keys, classes = keys_of(values), DictionaryColumn[str].of(labels)
        found = zip(keys.tolist(), values, strict=True)
        spellings = {key: value for key, value in found if _is_readable(spec, name, value)}
        summed = Cells.summing(keys, classes.codes, np.array(amounts), classes.values, spellings)
        tally.count(name, summed)
    for (name, band, label), text in moments:
        n, mean, m2 = text.split()
        tally.moments[name, band, label] = Moments(int(n), float(mean), float(m2))
    for (name, _, label), text in vectors:
        sums = np.array([text.split()], np.intp)
        tally.count(side_table(name, "sums"), vector_sums(sums, [label]))
    return tally


def _is_readable(spec: Spec, name: str, value: str) -> bool:
    if not value or name == PAIRS:
        return False
    feature = spec.features[name]
    has_grams = feature.has_vector or getattr(feature, "model", None) == "weighted"
    return not (has_grams and value.startswith(GRAM))
