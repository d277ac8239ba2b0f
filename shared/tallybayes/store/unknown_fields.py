"""The fields that rows have and the spec lacks. A misspelt one costs accuracy and raises no error.

The commit and the answer script count them in a sorted set, which keeps only the commonest.
"""

from collections import Counter
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from tallybayes.spec import RESERVED, Spec
from tallybayes.store.connection import Command
from tallybayes.store.database import UNKNOWN_FIELDS, Store

KEPT = 50  # names; the set grows to twice that before it is cut back
SHOWN = 20
_NAME_CHARS = 100


class UnknownField(NamedTuple):
    name: str
    rows: int
    nearest: str | None  # the feature that it resembles most, if it resembles any


def options(counts: Counter[str]) -> dict[str, Any]:
    """What a script needs to add those counts of rows."""
    if not counts:
        return {}
    commonest = {name[:_NAME_CHARS]: rows for name, rows in counts.most_common(KEPT)}
    return {"unknown_fields": commonest, "kept_fields": KEPT}


def command(store: Store) -> Command:
    return "ZRANGE", store.key(UNKNOWN_FIELDS), 0, -1, "REV", "WITHSCORES"


def read(spec: Spec, reply: list[bytes]) -> list[UnknownField]:
    """The commonest first. A label in a request is left out, as is what is now a feature."""
    if not reply:
        return []
    fields = [*spec.features, *spec.history_fields, spec.label, *RESERVED]
    known = {spec.fold(name) for name in [*fields, spec.id_field] if name}
    names, features = (name.decode() for name in reply[::2]), tuple(spec.features)
    counts = zip(names, reply[1::2], strict=True)
    unknown = [(name, int(rows)) for name, rows in counts if spec.fold(name) not in known]
    return [UnknownField(name, rows, _nearest(name, features)) for name, rows in unknown[:SHOWN]]


@lru_cache(4096)  # every scrape asks again
def _nearest(name: str, features: tuple[str, ...]) -> str | None:
    by_folded = {feature.casefold(): feature for feature in features}
    close = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return by_folded[close[0]] if close else None
