"""Commands that create a model, change its spec, copy it or delete it."""

import re
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import NoSuchModel
from tallybayes.features.text import embedded
from tallybayes.repair.rebuild import Rebuild
from tallybayes.repair.session import Progress
from tallybayes.snapshot import export as export_file
from tallybayes.spec import Spec, changes
from tallybayes.store import catalog, transfer
from tallybayes.store.database import Store, read_meta
from tallybayes_worker.cli import fleet
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import SpecSource, check_columns
from tallybayes_worker.cli.terminal import ask, note
from tallybayes_worker.evaluation.trial import sample_of

From = Annotated[
    str | None, o.option("FILE", "A table to infer the spec from, or to fit its bins on.", "--from")
]
Set = Annotated[
    list[str] | None,
    o.option("KEY=VALUE", "Change one setting; with no value, leave it out.", "--set"),
]
ExportFile = Annotated[Path, o.argument("FILE", "JSON; gzipped if it ends in .gz.")]


def create(
    model: o.ModelName, source: SpecSource, file: From, layout: o.TableOptions, ctx: o.Context
) -> None:
    """It prints the stored spec, as TOML to keep or edit. It learns nothing: `publish` does."""
    if not source.path and not file:
        raise BadParameter("pass --spec FILE, or --from FILE with --label COLUMN")
    store, existing = ctx.store(model), None
    with suppress(NoSuchModel):
        existing = read_meta(store).spec
    with _sampled(source, file, layout, existing) as (spec, sample):
        assert spec
        stored, is_new = catalog.create(store, spec, sample)
    note(f"created the model {model}" if is_new else f"the model {model} exists, with this spec")
    report = {"model": model, "created": is_new, "spec": stored.stored()}
    ctx.conclude(report, stored.to_toml().splitlines())


def update(
    model: o.Pattern,
    spec: o.SpecFile,
    settings: Set,
    file: From,
    yes: o.Yes,
    layout: o.TableOptions,
    ctx: o.Context,
) -> None:
    """Running workers take it up between two batches. It asks before it deletes anything."""
    change = _new_spec(spec, settings)
    if file and not spec:
        raise BadParameter("it needs --spec; with --set, give the edges", param_hint="--from")

    def plan(store: Store) -> fleet.Job:
        apply, question = partial(catalog.update, store, change, sample), ""
        try:
            differences = apply(dry_run=True)
        except catalog.WouldDelete as refusal:
            question = f"Under this spec {', and '.join(refusal.losses)}. Update {store.model}?"
            differences = apply(dry_run=True, yes=True)

        def run(_: Progress) -> fleet.Result:
            made = differences and apply(yes=bool(question))
            return {"changes": made}, [] if made else ["nothing differs"]

        return fleet.Job(differences, question, run)

    with _sampled(SpecSource(spec if file else None), file, layout) as (_, sample):
        fleet.run("Update", model, plan, yes, ctx)


def rebuild(
    model: o.Pattern,
    spec: o.SpecFile,
    settings: Set,
    partial: Annotated[
        bool, Option("--partial", help="Accept the loss of what the history cannot give.")
    ],
    yes: o.Yes,
    ctx: o.Context,
) -> None:
    """Workers go on meanwhile, and ids that await a label still take it."""
    change = _new_spec(spec, settings)

    def plan(store: Store) -> fleet.Job:
        repair = Rebuild(store, change, partial)
        live, rows = repair.live.spec, repair.classes.total()
        differences = changes.differences(live, repair.spec)
        if fleet.is_pattern(model) and not differences:  # so that a second run does only the rest
            return fleet.Job([], "", lambda _: ({"changes": []}, ["nothing differs"]))
        differences += changes.losses(live, repair.spec)
        lines = list(differences or ["the spec stays as it is"])
        if not change(live).history:
            lines.append("the new spec sets no history, so the model keeps the one that it has")
        if (lost := repair.live_events - rows) > 0:
            lines.append(f"{lost:,} events are not in the history, and will be lost")

        def run(progress: Progress) -> fleet.Result:
            events, left_out = repair.run(progress), repair.left_out
            report = {"events": events, "left_out": left_out, "changes": differences}
            lines = [f"rebuilt {store.model}, with {events:,} events"]
            if left_out:
                lines.append(f"{left_out:,} rows were left out, as the new spec does not take them")
            return report | {"spec": repair.spec.stored()}, lines

        return fleet.Job(lines, f"Rebuild {store.model} from {rows:,} rows?", run, repair.classes)

    fleet.run("Rebuild", model, plan, yes, ctx)


@contextmanager
def _sampled(
    source: SpecSource, file: str | None, layout: o.TableOptions, stored: Spec | None = None
) -> Iterator[tuple[Spec | None, catalog.Sampler | None]]:
    """The spec and, if there is a file, a way to fit its bins on that."""
    if not file:
        yield source.given, None
        return
    with layout.open(file, source.wanted) as table:
        spec = source.spec(table, stored=stored)
        check_columns(table, table, spec, labelled=False)
        yield spec, partial(sample_of, table)


def _new_spec(file: Path | None, settings: list[str] | None) -> Callable[[Spec], Spec]:
    """What --spec or --set makes of a live spec."""
    if bool(file) == bool(settings):
        raise BadParameter("pass either --spec FILE or --set KEY=VALUE")
    given, values = file and ENCODERS.trust(Spec.load(file)), dict(map(_setting, settings or ()))

    def change(live: Spec) -> Spec:
        spec = given or changes.with_settings(live, values)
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


def export(
    model: o.Pattern,
    file: ExportFile,
    counts: Annotated[bool, Option("--counts-only", help="Leave out every row, id and request.")],
    yes: o.Yes,
    ctx: o.Context,
) -> None:
    """The copy is of one instant, even while training goes on. With a pattern, FILE is a folder."""
    is_folder = fleet.is_pattern(model)

    def run(store: Store, path: Path, _: Progress) -> fleet.Result:
        copy = transfer.copy_counts(store) if counts else transfer.copy_out(store)
        if is_folder:
            file.mkdir(parents=True, exist_ok=True)
        export_file.write(copy, path)
        report = {"file": str(path), "events": copy.events, "ids": copy.ids}
        return report, [f"exported {store.model}, with {copy.events:,} events: {path}"]

    def plan(store: Store) -> fleet.Job:
        path = file / f"{store.model}.json" if is_folder else file
        change = f"{'replaces its' if path.exists() else 'gets a'} file in {file}"
        return fleet.Job([change] if is_folder else [], "", partial(run, store, path))

    if counts:
        note("no row is exported, but words and categories still show in the counts")
    fleet.run("Export", model, plan, yes, ctx)


def load(
    model: o.ModelName,
    file: ExportFile,
    replace: Annotated[bool, Option("--replace", help="Overwrite the model if it exists.")],
    ctx: o.Context,
) -> None:
    """Its streams are left as they are, and ids that await a label are kept."""
    store, copy = ctx.store(model), export_file.read(file)
    kept = transfer.copy_in(store, copy, replace)
    if names := ", ".join(kept.unmatched_features):
        note(f"open ids lose their values of {names}: the import has no feature of that name")
    why = "none of their features is left" if copy.spec.id_field else "the spec has no id_field"
    if kept.lost_ids:
        note(f"{len(kept.lost_ids):,} ids that awaited a label are dropped, as {why}")
    if kept.lost_deferred:
        note(f"{kept.lost_deferred:,} deferred events are dropped, as {why}")
    lines = [f"imported {model}, with {copy.events:,} events: {file}"]
    for what, count in ("ids", kept.forgotten), ("rows without ids", kept.forgotten_rows):
        lines += [f"left out {count:,} {what} that have been forgotten since"] if count else []
    if (ids := len(kept.ids)) or kept.deferred:
        lines.append(f"kept {ids:,} ids that await a label, and {kept.deferred:,} deferred events")
    report = {"model": model, "file": str(file), "events": copy.events, "ids": copy.ids}
    report |= {"kept_ids": ids, "lost_ids": len(kept.lost_ids)}
    report |= {"forgotten_ids": kept.forgotten, "forgotten_rows": kept.forgotten_rows}
    report |= {"kept_deferred": kept.deferred, "lost_deferred": kept.lost_deferred}
    ctx.conclude(report | {"unmatched_features": kept.unmatched_features}, lines)


def delete(
    model: o.ModelName,
    yes: Annotated[bool, Option("--yes", "-y", help="On a terminal, do not ask first.")],
    ctx: o.Context,
) -> None:
    store, on_terminal = ctx.store(model), sys.stdin.isatty() and sys.stdout.isatty()
    ask(f"Delete {model} and all that it has learned?", yes or not on_terminal)
    catalog.delete(store)
    ctx.conclude({"model": model, "deleted": True}, [f"deleted the model {model}"])
