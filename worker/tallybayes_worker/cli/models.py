"""Commands that deal with a model as a whole."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, BadParameter, Option

from tallybayes.errors import NoSuchModel
from tallybayes.snapshot import export as export_file
from tallybayes.snapshot.parts import Snapshot
from tallybayes.spec import Spec
from tallybayes.store import catalog, transfer
from tallybayes.store.database import Database, read_meta
from tallybayes.store.status import Listing, ModelStatus
from tallybayes.store.transfer import Kept
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import SpecSource, check_columns
from tallybayes_worker.cli.terminal import (
    ask,
    conclude,
    emit,
    note,
    number,
    percent,
    say,
    show,
    table,
)
from tallybayes_worker.evaluation.trial import sample_of
from tallybayes_worker.runtime.settings import Settings
from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions

From = Annotated[
    str | None,
    Option("--from", metavar="FILE", help="A table to infer the spec from, or to fit its bins on."),
]
ExportFile = Annotated[Path, Argument(metavar="FILE", help="JSON; gzipped if it ends in .gz.")]
_HEADER = ["model", "events", "accuracy", "backlog", "size", "trainers", "predictors", "dead"]


def create(
    model: o.ModelName,
    spec_source: SpecSource,
    source: From = None,
    *,
    layout: o.Layout,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """It prints the stored spec, as TOML to keep or edit. It learns nothing: `publish` does."""
    if not spec_source.path and not source:
        raise BadParameter("pass --spec FILE, or --from FILE with --label COLUMN")
    store, existing = o.open_store(redis, model), None
    with suppress(NoSuchModel):
        existing = read_meta(store).spec
    with _sampled(spec_source, source, layout, existing) as wanted:
        stored, is_new = catalog.create(store, *wanted)
    note(f"created the model {model}" if is_new else f"the model {model} exists, with this spec")
    report = {"model": model, "created": is_new, "spec": stored.stored()}
    conclude(as_json, report, *stored.to_toml().splitlines())


def update(
    model: o.ModelName,
    spec: o.NewSpec,
    source: From = None,
    yes: o.Yes = False,
    *,
    layout: o.Layout,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Running workers take it up between two batches. It asks before it deletes anything."""
    spec_source, store = SpecSource(spec), o.open_store(redis, model)
    with _sampled(spec_source, source, layout) as wanted:
        try:
            changes = catalog.update(store, *wanted, yes=yes)
        except catalog.WouldDelete as refusal:
            ask(f"Under this spec {', and '.join(refusal.losses)}. Update {model}?", yes)
            changes = catalog.update(store, *wanted, yes=True)
    conclude(as_json, {"model": model, "changes": changes}, *changes or ["nothing differs"])


def delete(
    model: o.ModelName,
    yes: Annotated[bool, Option("--yes", "-y", help="On a terminal, do not ask first.")] = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    store = o.open_store(redis, model)
    if sys.stdin.isatty() and sys.stdout.isatty():
        ask(f"Delete {model} and all that it has learned?", yes)
    catalog.delete(store)
    conclude(as_json, {"model": model, "deleted": True}, f"deleted the model {model}")


@contextmanager
def _sampled(
    spec_source: SpecSource, file: str | None, layout: ReadOptions, stored: Spec | None = None
) -> Iterator[tuple[Spec, catalog.Sampler | None]]:
    if not file:
        assert spec_source.given
        yield spec_source.given, None
        return
    with open_table(file, layout, spec_source.wanted, note, passes=True) as rows:
        spec = spec_source.spec(rows, stored=stored)
        check_columns(rows, rows, spec, labelled=False)
        yield spec, partial(sample_of, rows)


def export(
    model: o.ModelName, file: ExportFile, redis: o.Redis = None, as_json: o.Json = False
) -> None:
    """The copy is of one instant, even while training goes on."""
    copy = transfer.copy_out(o.open_store(redis, model))
    export_file.write(copy, file)
    done = f"exported {model}, with {copy.events:,} events: {file}"
    conclude(as_json, _report(model, file, copy), done)


def load(
    model: o.ModelName,
    file: ExportFile,
    replace: Annotated[bool, Option("--replace", help="Overwrite the model if it exists.")] = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Its streams are left as they are, and ids that await a label are kept."""
    store, copy = o.open_store(redis, model), export_file.read(file)
    kept = transfer.copy_in(store, copy, replace)
    note(*_losses(kept, copy))
    if as_json:
        counts = {"kept_ids": len(kept.ids), "lost_ids": len(kept.lost_ids)}
        counts["forgotten_ids"] = kept.forgotten
        deferred = {"kept_deferred": kept.deferred, "lost_deferred": kept.lost_deferred}
        unmatched = {"unmatched_features": kept.unmatched_features}
        emit(_report(model, file, copy) | counts | deferred | unmatched)
        return
    say(f"imported {model}, with {copy.events:,} events: {file}")
    if kept.forgotten:
        say(f"left out {kept.forgotten:,} ids that have been forgotten since")
    if kept.ids or kept.deferred:
        say(f"kept {len(kept.ids):,} ids that await a label, and {kept.deferred:,} deferred events")


def _report(model: str, file: Path, copy: Snapshot) -> dict[str, object]:
    return {"model": model, "file": str(file), "events": copy.events, "ids": copy.ids}


def _losses(kept: Kept, copy: Snapshot) -> Iterator[str]:
    if kept.unmatched_features:
        names = ", ".join(kept.unmatched_features)
        yield f"open ids lose their values of {names}: the import has no feature of that name"
    why = "none of their features is left" if copy.spec.id_field else "the spec has no id_field"
    if kept.lost_ids:
        yield f"{len(kept.lost_ids):,} ids that awaited a label are dropped, as {why}"
    if kept.lost_deferred:
        yield f"{kept.lost_deferred:,} deferred events are dropped, as {why}"


def models(
    without_model: Annotated[
        bool, Option("--without-model", help="List only the streams that have events but no model.")
    ] = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """It also names the streams that have events but no model."""
    settings = Settings.load(redis_url=redis)
    database = Database(o.server_url(settings), settings.prefix)
    found = catalog.scan_all(database)
    if without_model:
        found = catalog.Found(set(), found.streams - found.models)
    listing = Listing.read(database, found)
    if as_json and without_model:
        emit([{"model": name, "unread": n} for name, n in listing.streams_without_model.items()])
    elif as_json:
        emit([status.to_dict() for status in listing.models])
        note(*_remarks(listing))
    elif without_model:
        say(*_remarks(listing) or ["every stream has its model"])
    else:
        if listing.models:
            show(table(_HEADER, map(_cells, listing.models)))
        elif not listing.unreadable:
            say("there are no models yet")
        say(*_remarks(listing))


def _cells(status: ModelStatus) -> list[str]:
    backlog = status.backlogs["events"]
    return [
        status.model,
        number(status.events),
        percent(status.rolling.accuracy),
        number(backlog.unread + backlog.pending),
        "-" if status.bytes is None else decimal(status.bytes),
        *map(number, [status.workers["events"], status.workers["requests"], status.dead]),
    ]


def _remarks(listing: Listing) -> list[str]:
    return [
        *(
            f"{status.model}: its {role} is paused: {reason}"
            for status in listing.models
            for role, reason in status.paused.items()
        ),
        *(f"{name}: {reason}" for name, reason in listing.unreadable.items()),
        *(
            f"{name}: no such model, but its events stream holds {entries:,} "
            f"{'entry' if entries == 1 else 'entries'}; create the model, or delete the stream "
            f"with `tallybayes delete {name}`"
            for name, entries in listing.streams_without_model.items()
        ),
    ]
