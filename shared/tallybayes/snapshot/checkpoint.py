"""Counters as bytes: a delta of the log, and the segments of a checkpoint.

Each is a CRC32 and then msgpack, with a table's cells as four packed arrays. A segment holds the
counters of one range of keys as they were at one position of the log, and says where its range
ends. The first starts at the lowest key, so a reader can walk from each to the next.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from tallybayes.counts.keys import firsts, keys_of
from tallybayes.counts.tally import EVERYTHING, Cells, KeyRange, Moments, Place, Tally
from tallybayes.data.columns import Ints

SEGMENT_BYTES = 2**20
FIRST_POSITION = 1  # of a checkpoint that no log led to; an empty model is at zero
COUNTERS = "counters"  # the field of the checkpoint's hash that says how many the model has


class Damaged(ValueError):
    pass


class Segment(NamedTuple):
    span: KeyRange
    position: int  # it includes the log up to here
    tally: Tally


def pack_delta(added: Tally, removed: Tally) -> bytes:
    return _seal([_flatten(added), _flatten(removed)])


def unpack_delta(data: bytes) -> tuple[Tally, Tally]:
    """What a commit adds, and what it then takes out."""
    added, removed = _unseal(data)
    return _tally(*added), _tally(*removed)


def segment_name(start: Place) -> str:
    return f"{start[1]:016x} {start[0]}"


def segment_start(name: str) -> Place:
    return name[17:], int(name[:16], 16)


def pack_segments(segment: Segment, most_bytes: int = SEGMENT_BYTES) -> dict[str, bytes]:
    """By name. One that is too large is cut into several, each with room to grow."""
    (start, end), position, tally = segment
    data = b"" if 8 * tally.counters > most_bytes else _seal([position, end, _flatten(tally)])
    size = len(data) or 12 * tally.counters
    pieces = math.ceil(1.5 * size / most_bytes) if size > most_bytes else 1
    if not (cuts := [place for place in _cuts(tally, pieces) if place > start]):
        return {segment_name(start): data or _seal([position, end, _flatten(tally)])}
    packed: dict[str, bytes] = {}
    for span in map(KeyRange, [start, *cuts], [*cuts, end]):
        packed |= pack_segments(Segment(span, position, tally.within(span)), most_bytes)
    return packed


def unpack_segment(start: Place, data: bytes | None) -> Segment:
    if data is None:
        raise Damaged("it is missing")
    position, end, tally = _unseal(data)
    return Segment(KeyRange(start, end and tuple(end)), position, _tally(*tally))


def as_parts(tally: Tally, most_bytes: int = SEGMENT_BYTES) -> dict[str, Any]:
    """A whole model's tally, as the stored parts that hold it."""
    whole = Segment(EVERYTHING, FIRST_POSITION, tally.within(EVERYTHING))
    segments = pack_segments(whole, most_bytes)
    return {
        "classes": tally.classes,
        "names": tally.names,
        "memory": tally.parameters,
        "checkpoint": segments | {COUNTERS: b"%d" % tally.counters},
        "segments": dict.fromkeys(segments, FIRST_POSITION),
    }


def tallies(parts: Mapping[str, Any]) -> Iterator[Tally]:
    """The inverse of `as_parts`, in pieces that add up."""
    start: Place | None = EVERYTHING.start
    while start:
        segment = unpack_segment(start, parts["checkpoint"].get(segment_name(start)))
        if segment.span.end and segment.span.end <= start:
            raise Damaged("its segments are out of order")
        yield segment.tally
        start = segment.span.end
    yield Tally(parameters=parts["memory"])


def _cuts(tally: Tally, pieces: int) -> list[Place]:
    """The places that part it into so many pieces of about as many counters."""
    sizes = dict.fromkeys((name for name, _, _ in tally.moments), 0)
    for name, _, _ in tally.moments:
        sizes[name] += 1
    sizes |= {name: len(cells) for name, cells in tally.counts.items()}
    cuts, step, at = set[Place](), math.ceil(tally.counters / pieces), 0
    for name, size in sorted(sizes.items()):
        for offset in range(-at % step, size, step):
            keys = tally.counts[name].keys if name in tally.counts else None
            cuts |= {(name, 0 if keys is None else int(keys[offset]))} if at + offset else set()
        at += size
    return sorted(cuts)


def _flatten(tally: Tally) -> list[Any]:
    tables = {}
    for name, cells in tally.counts.items():
        bounds = firsts(cells.keys)
        tables[name] = [
            cells.keys.take(bounds[:-1]).astype("<u8", copy=False).tobytes(),
            *map(_narrow, (np.diff(bounds), cells.classes, cells.amounts)),
            cells.labels,
            list(cells.spellings.values()),
        ]
    moments = [(*band, *moments) for band, moments in tally.moments.items()]
    return [tally.classes, tally.names, tables, moments, tally.parameters]


def _tally(classes: Any, names: Any, tables: Any, moments: Any, parameters: Any) -> Tally:
    counts = {}
    for name, (keys, *arrays, labels, spelt) in tables.items():
        sizes, owners, amounts = (
            np.frombuffer(data, kind).astype(np.intp) for kind, data in arrays
        )
        spellings = dict(zip(keys_of(spelt).tolist(), spelt, strict=True))
        keys = np.frombuffer(keys, "<u8").astype(np.uint64)
        keys = keys if len(keys) == len(amounts) else keys.repeat(sizes)
        counts[name] = Cells(keys, owners, amounts, labels, spellings)
    bands = {(name, band, label): Moments(*rest) for name, band, label, *rest in moments}
    return Tally(classes, names, counts, bands, parameters)


def _narrow(numbers: Ints) -> tuple[str, bytes]:
    """In the narrowest type that holds them all. None is negative."""
    kind = np.min_scalar_type(numbers.max(initial=0)).newbyteorder("<")
    return kind.str, numbers.astype(kind).tobytes()


def _seal(value: object) -> bytes:
    body: bytes = msgpack.packb(value)
    return zlib.crc32(body).to_bytes(4) + body


def _unseal(data: bytes) -> Any:
    body = memoryview(data)[4:]
    if not body or zlib.crc32(body).to_bytes(4) != data[:4]:
        raise Damaged("its checksum is wrong")
    return msgpack.unpackb(body)
