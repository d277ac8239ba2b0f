"""Commands that deal with a model as a whole."""

import re
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import NoSuchModel
from tallybayes.features.text import embedded
from tallybayes.snapshot import export as export_file
from tallybayes.snapshot.parts import Snapshot
from tallybayes.spec import Spec
from tallybayes.spec.changes import with_settings
from tallybayes.store import catalog, transfer
from tallybayes.store.database import Store, read_meta
from tallybayes.store.status import Listing, ModelStatus
from tallybayes.store.transfer import Kept
from tallybayes_worker.cli import fleet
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
from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions

From = Annotated[
    str | None,
    Option("--from", metavar="FILE", help="A table to infer the spec from, or to fit its bins on."),
]
ExportFile = Annotated[Path, Argument(metavar="FILE", help="JSON; gzipped if it ends in .gz.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one setting; with no value, leave it out."),
]
_HEADER = ["model", "events", "accuracy", "backlog", "size", "trainers", "predictors", "dead"]


def create(
    model: o.ModelName,
    spec_source: SpecSource,
    source: From = None,
    *,
    layout: o.TableOptions,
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
    model: fleet.Models,
    spec: o.SpecFile = None,
    settings: Set = None,
    source: From = None,
    yes: o.Yes = False,
    *,
    layout: o.TableOptions,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Running workers take it up between two batches. It asks before it deletes anything."""
    change = new_spec(spec, settings)
    if source and not spec:
        raise BadParameter("it needs --spec; with --set, give the edges", param_hint="--from")

    def plan(store: Store) -> fleet.Job:
        apply, question = partial(catalog.update, store, change, sample), ""
        try:
            changes = apply(dry_run=True)
        except catalog.WouldDelete as refusal:
            question = f"Under this spec {', and '.join(refusal.losses)}. Update {store.model}?"
            changes = apply(dry_run=True, yes=True)

        def run(_: object) -> fleet.Result:
            made = changes and apply(yes=bool(question))
            return {"changes": made}, [] if made else ["nothing differs"]

        return fleet.Job(changes, question, run)

    sampling = _sampled(SpecSource(spec), source, layout) if source else nullcontext((None, None))
    with sampling as (_, sample):
        fleet.run("Update", model, plan, redis, yes, as_json)


def new_spec(file: Path | None, settings: list[str] | None) -> Callable[[Spec], Spec]:
    """What --spec or --set makes of a live spec."""
    if bool(file) == bool(settings):
        raise BadParameter("pass either --spec FILE or --set KEY=VALUE")
    given, values = file and ENCODERS.trust(Spec.load(file)), dict(map(_setting, settings or ()))

    def change(live: Spec) -> Spec:
        spec = given or with_settings(live, values)
        is_typed = all(str(text.embed) in str(values) for text in embedded(spec).values())
        return ENCODERS.trust(spec) if is_typed else spec  # never on the word of Redis alone

    return change


def _setting(text: str) -> tuple[str, object]:
    """The value is TOML, or else plain text."""
    if not (match := re.fullmatch(r'((?:"[^"]*"|[^="])+)=(.*)', text)):
        raise BadParameter("give KEY=VALUE, or KEY= to leave a setting out", param_hint="--set")
    key, value = match[1].strip(), match[2].strip()
    with suppress(tomllib.TOMLDecodeError):
        if "#" not in value or value[0] in "\"'[{":  # or part of it would be a comment
            return key, tomllib.loads(f"value = {value}")["value"]
    return key, value or None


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
    model: fleet.Models,
    file: ExportFile,
    counts_only: Annotated[
        bool, Option("--counts-only", help="Leave out every row, id and request.")
    ] = False,
    yes: o.Yes = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """The copy is of one instant, even while training goes on. With a pattern, FILE is a folder."""
    is_folder = fleet.is_pattern(model)

    def run(store: Store, path: Path, _: object) -> fleet.Result:
        copy = transfer.copy_counts(store) if counts_only else transfer.copy_out(store)
        if is_folder:
            file.mkdir(parents=True, exist_ok=True)
        export_file.write(copy, path)
        return _report(path, copy), [f"exported {store.model}, with {copy.events:,} events: {path}"]

    def plan(store: Store) -> fleet.Job:
        path = file / f"{store.model}.json" if is_folder else file
        change = f"{'replaces its' if path.exists() else 'gets a'} file in {file}"
        return fleet.Job([change] if is_folder else [], "", partial(run, store, path))

    if counts_only:
        note("no row is exported, but words and categories still show in the counts")
    fleet.run("Export", model, plan, redis, yes, as_json)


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
    report = {
        "model": model,
        **_report(file, copy),
        "kept_ids": len(kept.ids),
        "lost_ids": len(kept.lost_ids),
        "forgotten_ids": kept.forgotten,
        "forgotten_rows": kept.forgotten_rows,
        "kept_deferred": kept.deferred,
        "lost_deferred": kept.lost_deferred,
        "unmatched_features": kept.unmatched_features,
    }
    lines = [f"imported {model}, with {copy.events:,} events: {file}"]
    for what, count in ("ids", kept.forgotten), ("rows without ids", kept.forgotten_rows):
        lines += [f"left out {count:,} {what} that have been forgotten since"] if count else []
    if kept.ids or kept.deferred:
        lines += [
            f"kept {len(kept.ids):,} ids that await a label, and {kept.deferred:,} deferred events"
        ]
    conclude(as_json, report, *lines)


def _report(file: Path, copy: Snapshot) -> dict[str, object]:
    return {"file": str(file), "events": copy.events, "ids": copy.ids}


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
    database = o.open_database(redis)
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
