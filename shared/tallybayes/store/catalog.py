"""Models as wholes: creating, reading the spec, updating, deleting and finding them.

The registry, a set of their names, is only an index. A model exists if its `meta` key does. One
that the set lacks, as when its maker may not write the set, is added when a scan meets it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch
from tallybayes.data.schema import Schema
from tallybayes.encoders import ENCODERS
from tallybayes.errors import NoSuchModel, SetupError, SpecError, TallybayesError, Unavailable
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.learning.parent import check_parent
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.export import OLD_PARTS, read_cells
from tallybayes.snapshot.parts import PARTS
from tallybayes.spec import FORMAT, Spec, changes
from tallybayes.store.database import (
    ALL_KEYS,
    Database,
    Meta,
    Store,
    is_model_name,
    read_meta,
    spec_options,
)
from tallybayes.store.rows import reindexing
from tallybayes.store.streams import ALIVE_MS, read_info

_SCAN_PAGE = 1000
_NAMED_CHILDREN = 3

Sampler = Callable[[Schema], Batch]


def create(store: Store, spec: Spec, sample: Sampler | None = None) -> tuple[Spec, bool]:
    """Store a spec, unless the same one is there. Returns it, and whether it was new."""
    try:
        stored = read_meta(store).spec
    except NoSuchModel:
        fitted = _fit(spec, sample)
        adopt(store, fitted)
        if store.run_script("create", keys=PARTS, **spec_options(fitted)):
            register(store)
            return fitted, True
        stored = read_meta(store).spec
    spec = changes.inherit(spec, stored)
    if found := changes.differences(stored, spec):
        raise SpecError(
            f"the model {store.model} exists with another spec ({'; '.join(found)}); "
            "use `tallybayes update`, or another name"
        )
    return spec, False


class WouldDelete(SpecError):
    """An update needs consent."""

    def __init__(self, losses: list[str]) -> None:
        super().__init__(f"under this spec {', and '.join(losses)}; to go ahead, pass yes=True")
        self.losses = losses


def update(
    store: Store,
    spec: Spec | Callable[[Spec], Spec],
    sample: Sampler | None = None,
    *,
    yes: bool = False,
    dry_run: bool = False,
) -> list[str]:
    """Change the spec of a live model. Returns the differences. Only `yes` lets it delete data.

    `spec` may be a function of the live spec.
    """
    while True:
        meta = migrate(store)
        wanted = changes.inherit(spec(meta.spec) if callable(spec) else spec, meta.spec)
        classes = map(bytes.decode, store.link.call("HKEYS", store.key("classes")))
        changes.check_update(meta.spec, wanted, classes)
        if (losses := changes.losses(meta.spec, wanted)) and not yes:
            raise WouldDelete(losses)
        new = _fit(wanted, sample)
        adopt(store, new, meta.spec, dry_run=dry_run)
        found = changes.differences(meta.spec, new) + losses
        if not found or dry_run or store_spec(store, meta, new):
            return found


def store_spec(store: Store, live: Meta, spec: Spec) -> bool:
    """False if the spec has changed since `live` was read."""
    stored = store.run_script(
        "update",
        revision=live.revision,
        had_history=bool(live.spec.history),
        has_history=bool(spec.history),
        **spec_options(spec),
    )
    return bool(stored)


def delete(store: Store) -> None:
    """Remove a model with its streams. Replies that nobody has read expire by themselves."""
    if children := _children(store):
        raise SpecError(
            f"the model {store.model} is the parent of {children}; delete those first, "
            "or take `parent` out of their specs with `tallybayes update`"
        )
    parent = None
    with suppress(TallybayesError, ValueError):  # a damaged model must go too
        parent = (name := read_meta(store).spec.parent) and Store(store.database, name)
    removed = store.link.call("UNLINK", *store.keys(*ALL_KEYS, *OLD_PARTS))
    unregister(store)
    if parent:
        with suppress(TallybayesError):  # an entry that stays there is passed over
            parent.link.call("HDEL", parent.key("children"), store.model)
    if not removed:
        raise store.absent()


def adopt(
    store: Store,
    spec: Spec,
    live: Spec | None = None,
    *,
    parent_may_lack: bool = False,
    dry_run: bool = False,
) -> None:
    """Check a spec's parent, and list the model among its children. Call it before storing that.

    The list is only an index: a name in it counts while that model's spec names the parent.
    """
    if not spec.parent:
        return
    if spec.parent == store.model:
        raise SpecError(f"the model {store.model} cannot be its own parent")
    if children := _children(store):
        raise SpecError(
            f"the model {store.model} cannot have a parent: it is the parent of {children}, "
            "and parents are one level deep"
        )
    parent = Store(store.database, spec.parent)
    try:
        check_parent(spec, read_meta(parent).spec)
    except NoSuchModel:
        if not (parent_may_lack or (live and live.parent == spec.parent)):
            raise SpecError(f"parent: there is no model {spec.parent}; create it first") from None
    if not dry_run:
        parent.link.call("HSET", parent.key("children"), store.model, "")


def _children(store: Store) -> str:
    """The first few that name it as their parent, in words; empty if none does."""
    found: list[str] = []
    for name in sorted(store.link.call("HKEYS", store.key("children"))):
        with suppress(NoSuchModel):
            if read_meta(Store(store.database, name.decode())).spec.parent == store.model:
                found.append(name.decode())
        if len(found) > _NAMED_CHILDREN:
            return f"{', '.join(found[:-1])} and more"
    return ", ".join(found)


def _fit(spec: Spec, sample: Sampler | None) -> Spec:
    fitted = fit_spec(
        spec, sample(Schema(spec, labelled=True, embed=ENCODERS.embed)) if sample else None
    )
    new_classifier(fitted)  # no spec is stored that a worker could not run
    return fitted


class Found(NamedTuple):
    models: set[str]
    streams: set[str]  # the names that have an `events` stream, with a model or without


def registered(database: Database) -> set[str]:
    key = _registry(database)
    names = (name.decode(errors="replace") for name in database.link(key).call("SMEMBERS", key))
    return set(filter(is_model_name, names))


def register(store: Store) -> None:
    _write_registry(store, "SADD")


def unregister(store: Store) -> None:
    _write_registry(store, "SREM")
    if store.link.call("EXISTS", store.key("meta")):  # it was made again meanwhile
        register(store)


def scan(database: Database) -> Iterator[Found]:
    """Look through every key, a page at a time. The caller sets the pace."""
    stem = f"{database.prefix}:{{"
    for node in database.address.primaries():
        link, cursor = database.link(node), None
        while cursor != b"0":
            cursor, keys = link.call(
                "SCAN", cursor or 0, "MATCH", stem + "*}:[em][ev]*", "COUNT", _SCAN_PAGE
            )
            found = Found(set(), set())
            for key in keys:
                name, _, part = key.decode(errors="replace").removeprefix(stem).partition("}:")
                if part in ("meta", "events") and is_model_name(name):
                    (found.models if part == "meta" else found.streams).add(name)
            yield found


def scan_all(database: Database) -> Found:
    pages = list(scan(database))
    return Found(*(set().union(*column) for column in zip(*pages, strict=True)))


def _registry(database: Database) -> str:
    return f"{database.prefix}:models"


def _write_registry(store: Store, command: str) -> None:
    key = _registry(store.database)
    with suppress(SetupError):  # an ACL for one model does not reach this key
        store.database.link(key).call(command, key, store.model)


# Bringing a model of format 1 or 2 to the present format.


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
