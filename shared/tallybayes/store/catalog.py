"""Models as wholes: creating, updating, deleting, finding and migrating them.

The registry, a set of their names, is only an index. A model exists if its `meta` key does. One
that the set lacks, as when its maker may not write the set, is added when a scan meets it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch
from tallybayes.data.schema import Schema
from tallybayes.encoders import ENCODERS
from tallybayes.errors import NoSuchModel, SetupError, SpecError, TallybayesError, Unavailable
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.learning.parent import check_parent
from tallybayes.snapshot import checkpoint, export
from tallybayes.snapshot.parts import OLD_PARTS, PARTS
from tallybayes.spec import FORMAT, Spec, changes
from tallybayes.store import database as db
from tallybayes.store.database import Database, Meta, Store, read_meta, spec_options
from tallybayes.store.rows import reindexing
from tallybayes.store.streams import alive, heartbeats

_NAMED_CHILDREN = 3
_OVERHEAD = 1.3  # Redis rounds each allocation up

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
        classes = map(bytes.decode, store.call("HKEYS", "classes"))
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
    histories = {"had_history": bool(live.spec.history), "has_history": bool(spec.history)}
    options = histories | spec_options(spec)
    return bool(store.run_script("update", revision=live.revision, **options))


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
    removed = store.link.call("UNLINK", *store.keys(*db.ALL_KEYS, *OLD_PARTS))
    unregister(store)
    if parent:
        with suppress(TallybayesError):  # an entry that stays there is passed over
            parent.call("HDEL", "children", store.model)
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
        parent.call("HSET", "children", store.model, "")


def _children(store: Store) -> str:
    """The first few that name it as their parent, in words; empty if none does."""
    found: list[str] = []
    for name in sorted(map(bytes.decode, store.call("HKEYS", "children"))):
        with suppress(NoSuchModel):
            if read_meta(Store(store.database, name)).spec.parent == store.model:
                found.append(name)
        if len(found) > _NAMED_CHILDREN:
            return f"{', '.join(found[:-1])} and more"
    return ", ".join(found)


def _fit(spec: Spec, sample: Sampler | None) -> Spec:
    batch = sample(Schema(spec, labelled=True, embed=ENCODERS.embed)) if sample else None
    fitted = fit_spec(spec, batch)
    new_classifier(fitted)  # no spec is stored that a worker could not run
    return fitted


class Found(NamedTuple):
    models: set[str]
    streams: set[str]  # the names that have an `events` stream, with a model or without


def _registry(database: Database, command: str, *names: str) -> Any:
    key = f"{database.prefix}:models"
    return database.link(key).call(command, key, *names)


def registered(database: Database) -> set[str]:
    names = (name.decode(errors="replace") for name in _registry(database, "SMEMBERS"))
    return set(filter(db.is_model_name, names))


def register(store: Store) -> None:
    with suppress(SetupError):  # an ACL for one model does not reach the registry
        _registry(store.database, "SADD", store.model)


def unregister(store: Store) -> None:
    with suppress(SetupError):
        _registry(store.database, "SREM", store.model)
    if store.call("EXISTS", "meta"):  # it was made again meanwhile
        register(store)


def scan(database: Database) -> Iterator[Found]:
    """Look through every key, a page at a time. The caller sets the pace."""
    stem = f"{database.prefix}:{{"
    for link in map(database.link, database.address.primaries()):
        for keys in link.scan(("SCAN",), "MATCH", stem + "*}:[em][ev]*", "COUNT", 1000):
            found = Found(set(), set())
            for key in keys:
                name, _, part = key.decode(errors="replace").removeprefix(stem).partition("}:")
                if part in ("meta", "events") and db.is_model_name(name):
                    (found.models if part == "meta" else found.streams).add(name)
            yield found


def scan_all(database: Database) -> Found:
    return Found(*(set().union(*column) for column in zip(*scan(database), strict=True)))


def migrate(store: Store) -> Meta:
    """The model's meta, once it is brought from format 1 or 2 to the present one."""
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
    beats, (now_s, now_us) = store.link.pipeline([heartbeats(store), ("TIME",)])
    for name in alive(beats, int(now_s) * 1000 + int(now_us) // 1000):
        version = re.search(r"-v(\d+)$", name)
        if int(version[1] if version else 1) < FORMAT:
            raise Unavailable(
                f"the model {store.model} is to be migrated to format {FORMAT}, once no worker of "
                f"an older release runs on it; one does ({name.partition(' ')[2]})"
            )


def _read_counters(store: Store, meta: Meta) -> Iterator[Tally]:
    """If the model changes meanwhile so does its head, and then nothing is written."""
    classes, names = (db.as_texts(store.call("HGETALL", part)) for part in ("classes", "names"))
    yield Tally({c: int(n) for c, n in classes.items()}, {c: names.get(c, c) for c in classes})
    for part in OLD_PARTS:
        for page in store.scan(part):
            yield export.read_old_counters(meta.spec, {"counts": {}, "moments": {}, part: page})


def _write(store: Store, meta: Meta, segments: dict[str, bytes]) -> Iterator[None]:
    def step(name: str, *items: str | bytes, **options: object) -> Any:
        return store.run_script("migrate", items, step=name, head=meta.head, **options)

    counters = segments.pop(checkpoint.COUNTERS)
    needed, info = _OVERHEAD * sum(map(len, segments.values())), db.read_info(store.link, "memory")
    names = store.call("HKEYS", "checkpoint")  # of a migration that was cut short
    written = sum(store.call("HSTRLEN", "checkpoint", name) for name in names)
    try:
        if 0 < int(info.get("maxmemory", 0)) < int(info.get("used_memory", 0)) + needed - written:
            raise Unavailable("OOM")
        for name, data in segments.items():
            if not step("write", name, data):
                return
            yield
        step("finish", counters, segments=len(segments), **spec_options(meta.spec))
    except Unavailable as error:
        if "OOM" not in str(error):
            raise
        step("abandon")
        raise TallybayesError(
            f"migrating the model {store.model} to format {FORMAT} needs {needed / 1e6:,.1f} MB of "
            f"free memory in Redis at {store.link.address}, so nothing was changed; raise maxmemory"
        ) from None
