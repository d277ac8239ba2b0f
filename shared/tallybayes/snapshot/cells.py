"""A tally as the fields and values of Redis hashes. The change log and exports use the same."""

import json
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring as _quoted
from typing import Any

import msgspec
from pydantic_core import from_json

from tallybayes.counts.tally import Cell, Moments, Tally, VectorSum

HASHES = ("classes", "names", "counts", "moments", "memory")

_encode = msgspec.json.Encoder(enc_hook=str).encode  # the hook takes NumPy's strings


def count_fields(cells: Iterable[Cell]) -> list[str]:
    """`["feature","value","class"]`: JSON, so that no value can be mistaken for another."""
    return list(map(bytes.decode, map(_encode, cells)))


def encode_moments(tally: Tally) -> dict[str, str]:
    return {
        f"[{_quoted(name)},{band},{_quoted(label)}]": f"{n} {mean!r} {m2!r}"
        for (name, band, label), (n, mean, m2) in tally.moments.items()
    }


def encode(tally: Tally) -> dict[str, Mapping[str, int | str]]:
    return {
        "classes": tally.classes,
        "names": tally.names,
        "counts": dict(zip(count_fields(tally.counts), tally.counts.values(), strict=True)),
        "moments": encode_moments(tally),
        "memory": tally.memory,
        "vectors": dict(
            zip(count_fields(tally.vectors), map(_spell, tally.vectors.values()), strict=True)
        ),
    }


def decode(hashes: Mapping[str, Any]) -> Tally:
    classes, names, counts, moments, memory = (hashes.get(name) or {} for name in HASHES)
    vectors = hashes.get("vectors") or {}
    return Tally(
        {label: int(n) for label, n in classes.items()},
        dict(names),
        dict(zip(_parse(counts), map(int, counts.values()), strict=True)),
        dict(zip(_parse(moments), map(_moments, moments.values()), strict=True)),
        dict(memory),
        dict(zip(_parse(vectors), map(_vector_sum, vectors.values()), strict=True)),
    )


def decode_change(body: bytes) -> Tally:
    """An entry of the change log: the small hashes, then the counts' cells, and their values."""
    hashes, cells, counts = from_json(body, cache_strings=False)
    tally = decode(hashes)
    tally.counts = dict(zip(map(tuple, cells), counts, strict=True))
    return tally


def decode_page(name: str, flat: list[bytes]) -> Tally:
    """Fields and values of one hash, as HSCAN gives them."""
    if name == "counts":  # nearly all of a large model, so parsed in one step
        return decode_change(b"[{},[%b],[%b]]" % (b",".join(flat[::2]), b",".join(flat[1::2])))
    texts = map(bytes.decode, flat)
    return decode({name: dict(zip(texts, texts, strict=True))})


def _parse(fields: Iterable[str]) -> Iterable[Any]:
    return map(tuple, json.loads(f"[{','.join(fields)}]"))


def _moments(text: str) -> Moments:
    if not text:
        return Moments()
    n, mean, m2 = text.split()
    return Moments(int(n), float(mean), float(m2))


def _spell(total: VectorSum) -> str:
    return " ".join(map(str, total))


def _vector_sum(text: str) -> VectorSum:
    return tuple(map(int, text.split()))
