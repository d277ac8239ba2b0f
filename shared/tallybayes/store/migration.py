"""Bringing a model of format 1 or 2 to the present format."""

import re
from collections.abc import Iterator

from tallybayes.counts.tally import Tally
from tallybayes.errors import TallybayesError, Unavailable
from tallybayes.factory import new_classifier
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.export import OLD_PARTS, read_cells
from tallybayes.spec import FORMAT
from tallybayes.store.database import Meta, Store, read_meta, spec_options
from tallybayes.store.rows import reindexing
from tallybayes.store.streams import ALIVE_MS, read_info

_PAGE = 5000
_OVERHEAD = 1.3  # Redis rounds each allocation up


def migrate(store: Store) -> Meta:
    """The model's meta, once it is in the present format."""
    for _ in migrating(store):
        pass
    return read_meta(store)


def migrating(store: Store, segment_bytes: int = checkpoint.SEGMENT_BYTES) -> Iterator[None]:
    """The same, a step at a time. Only the counters are rewritten.

    The checkpoint is written beside the old hashes, which stay the truth until one last script
    drops them and changes the format, the revision and the log's head together. So a migration can
    stop anywhere, and no trainer of an older release can commit afterwards. Two that start from
    the same head write the same segments, so they need no lock.
    """
    while (meta := read_meta(store)).format < FORMAT:
        refuse_beside_old_workers(store)
        state = new_classifier(meta.spec).state
        for tally in _read_counters(store, meta):
            state.add(tally)
            yield
        parts = checkpoint.as_parts(state.dump(), segment_bytes)
        refuse_beside_old_workers(store)
        yield from _write(store, meta, parts["checkpoint"])
        yield from reindexing(store)


def refuse_beside_old_workers(store: Store) -> None:
    """A worker's name ends in the newest format that it can read, unless that is 1."""
    reads = [("ZRANGE", store.key("workers"), 0, -1, "WITHSCORES"), ("TIME",)]
    beats, (now_s, now_us) = store.link.pipeline(reads)
    alive_since = int(now_s) * 1000 + int(now_us) // 1000 - ALIVE_MS
    for name, beat in zip(map(bytes.decode, beats[::2]), beats[1::2], strict=True):
        version = re.search(r"-v(\d+)$", name)
        if float(beat) >= alive_since and int(version[1] if version else 1) < FORMAT:
            raise Unavailable(
                f"the model {store.model} is to be migrated to format {FORMAT}, once no worker of "
                f"an older release runs on it; one does ({name.partition(' ')[2]})"
            )


def _read_counters(store: Store, meta: Meta) -> Iterator[Tally]:
    """If the model changes meanwhile so does its head, and then nothing is written."""
    seen: set[tuple[str, bytes]] = set()
    for name in ("classes", *OLD_PARTS):
        cursor = None
        while cursor != b"0":
            cursor, flat = store.link.call("HSCAN", store.key(name), cursor or 0, "COUNT", _PAGE)
            # A scan may give a field twice.
            page = {
                f: v for f, v in zip(flat[::2], flat[1::2], strict=True) if (name, f) not in seen
            }
            seen.update((name, field) for field in page)
            fields = {field.decode(): value.decode() for field, value in page.items()}
            if name != "classes":
                yield read_cells(meta.spec, {"counts": {}, "moments": {}, name: fields})
            elif fields:
                names = store.link.call("HMGET", store.key("names"), *fields)
                shown = {c: n.decode() for c, n in zip(fields, names, strict=True) if n}
                yield Tally({label: int(n) for label, n in fields.items()}, shown)


def _write(store: Store, meta: Meta, fields: dict[str, bytes]) -> Iterator[None]:
    counters = fields.pop(checkpoint.COUNTERS)

    def step(name: str, *items: str | bytes, **options: object) -> bool:
        options |= {"head": meta.head, "position": checkpoint.FIRST_POSITION}
        return bool(store.run_script("migrate", items, step=name, **options))

    needed = int(_OVERHEAD * sum(map(len, fields.values())))
    info = read_info(store.link, "memory")
    limit, used = int(info.get("maxmemory", 0)), int(info.get("used_memory", 0))
    names = store.link.call("HKEYS", store.key("checkpoint"))  # of a migration that was cut short
    written = sum(store.link.call("HSTRLEN", store.key("checkpoint"), name) for name in names)
    try:
        if 0 < limit < used + needed - written:
            raise Unavailable("OOM")
        for name, data in fields.items():
            if not step("write", name, data):
                return
            yield
        step("finish", counters, segments=len(fields), **spec_options(meta.spec))
    except Unavailable as error:
        if "OOM" not in str(error):
            raise
        step("abandon")
        raise TallybayesError(
            f"migrating the model {store.model} to format {FORMAT} needs {needed / 1e6:,.1f} MB of "
            f"free memory in Redis at {store.link.address}, so nothing was changed; raise maxmemory"
        ) from None
