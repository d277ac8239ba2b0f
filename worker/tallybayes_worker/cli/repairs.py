"""The commands that read a model's history, and that repair its counts or its classes."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from rich.console import RenderableType
from typer import Argument, BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.inference.infer import lookalikes
from tallybayes.repair.classes import Allow, ClassChange, Rename, Retire
from tallybayes.repair.rebuild import HistoryRows, Rebuild, plan
from tallybayes.repair.removal import Forget, Undo, Undone
from tallybayes.repair.session import Progress
from tallybayes.rows.history import Span, as_event, show_time
from tallybayes.rows.records import Layout
from tallybayes.spec import Spec, changes
from tallybayes.store.database import Store, read_meta
from tallybayes.store.rows import require_coverage, server_time_us
from tallybayes.store.status import ModelStatus
from tallybayes.values import quote
from tallybayes_worker.cli import fleet
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.events import fail_if_rejected
from tallybayes_worker.cli.models import Set, new_spec
from tallybayes_worker.cli.terminal import (
    ask,
    conclude,
    counting,
    emit,
    note,
    number,
    percent,
    say,
    show,
    show_rows,
    table,
    text,
)
from tallybayes_worker.evaluation.trial import Comparison

_FIGURES = {
    "accuracy": "accuracy",
    "top3_accuracy": "top 3",
    "precision": "precision",
    "coverage": "coverage",
    "inconclusive": "inconclusive",
}
_SCORES = {
    "micro_f1": "micro F1",
    "macro_f1": "macro F1",
    "log_loss": "log loss",
    "average_precision": "average precision",
    "roc_auc": "ROC AUC",
}
_LISTED_CLASSES = 10
_USAGE = "rename OLD NEW, retire NAME, or allow NAME"

Where = Annotated[
    list[str] | None,
    Option(metavar="FIELD=VALUE", help="Only rows with this value. All that are given hold."),
]


def undo(
    model: o.ModelName,
    since: Annotated[str, o.SINCE],
    until: o.Until = None,
    where: Where = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what it would do.")] = False,
    yes: o.Yes = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """A label that a correction replaced in that span comes back."""
    store, tell = o.open_store(redis, model), note if as_json else say
    span = Span.of(since, until, server_time_us(store))
    repair = Undo(store, span, _conditions(where or []))
    tell(f"the span is {span}")
    undone = repair.preview()
    show_rows({"taken back": undone.taken_back, "brought back": undone.restored}, as_json)
    if undone and not dry_run:
        ask(f"Take back {undone.rows:,} rows from {model}?", yes)
        with counting("undoing", undone.rows) as advance:
            undone = repair.run(advance)
    times = {"since": show_time(span.since_us), "until": show_time(span.until_us)}
    report = {"model": model, **times, "dry_run": dry_run, "rows": undone.rows, **vars(undone)}
    conclude(as_json, report, *_outcome(undone, dry_run))


def rebuild(
    model: fleet.Models,
    spec: o.SpecFile = None,
    settings: Set = None,
    partial: Annotated[
        bool, Option("--partial", help="Accept the loss of what the history cannot give.")
    ] = False,
    yes: o.Yes = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Workers go on meanwhile, and ids that await a label still take it."""
    change = new_spec(spec, settings)

    def plan(store: Store) -> fleet.Job:
        repair = Rebuild(store, change, partial)
        differences, rows = (
            changes.differences(repair.live.spec, repair.spec),
            repair.classes.total(),
        )
        if fleet.is_pattern(model) and not differences:  # so that a second run does only the rest
            return fleet.Job([], "", lambda _: ({"changes": []}, ["nothing differs"]))
        differences += changes.losses(repair.live.spec, repair.spec)
        lines = list(differences or ["the spec stays as it is"])
        if not change(repair.live.spec).history:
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

    fleet.run("Rebuild", model, plan, redis, yes, as_json)


def forget(
    model: fleet.Models,
    id: Annotated[str | None, Argument(metavar="[ID]", help="A value of the id_field.")] = None,
    where: Where = None,
    wait: o.Wait = False,
    yes: o.Yes = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """With --where or a pattern it needs no worker, and says what it could not search."""
    if (id is None) == (not where):
        raise BadParameter("give either an ID or --where FIELD=VALUE")
    if id is not None and not fleet.is_pattern(model):
        with o.open_client(redis, model) as client:
            client.forget(id)
            if wait:
                fail_if_rejected(client.wait())
        if as_json:
            emit({"model": model, "sent": 1})
        return
    conditions = _conditions(where or [])

    def plan(store: Store) -> fleet.Job:
        if id is not None and not (id_field := read_meta(store).spec.id_field):
            raise InputError(f"the model {store.model} has no id_field")
        repair = Forget(store, conditions if id is None else {str(id_field): id})

        def run(_: object) -> fleet.Result:
            repair.run()
            erased, unreached = repair.found, repair.unreached
            lines = [f"erased {_listed(erased) or 'nothing'}"]
            if any(unreached.values()):
                lines.append(f"could not search {_listed(unreached)}")
            return {"erased": erased, "unreached": unreached}, lines

        if found := _listed(repair.found):
            return fleet.Job([f"found {found}"], f"Erase them from {store.model}?", run)
        return fleet.Job([], "", run)

    fleet.run("Erase them from", model, plan, redis, yes, as_json)
    note("exports, Redis's own files and the streams' latest entries are not searched")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} ({n:,})" for name, n in counts.items() if n)


def _conditions(given: list[str]) -> dict[str, str]:
    conditions: dict[str, str] = {}
    for condition in given:
        name, equals, value = condition.partition("=")
        if not (name and equals) or conditions.setdefault(name, value) != value:
            raise BadParameter("give FIELD=VALUE, once for each field", param_hint="--where")
    return conditions


def _outcome(undone: Undone, dry_run: bool) -> Iterator[str]:
    if not undone:
        yield "there is nothing to undo"
        return
    took, struck = ("would take", "would strike") if dry_run else ("took", "struck")
    restored = undone.restored.total()
    back = f", of which {restored:,} return to an earlier version" if restored else ""
    yield f"{took} back {undone.rows:,} rows{back}"
    if undone.superseded:
        yield f"{struck} from the history {undone.superseded:,} versions that no longer counted"


def history(
    model: o.ModelName,
    since: o.Since = None,
    until: o.Until = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    times: Annotated[bool, Option("--times", help="Add _time: when each was learned.")] = False,
    redis: o.Redis = None,
    _: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """They come as JSON Lines, which `evaluate` and `publish` read."""
    store = o.open_store(redis, model)
    span = Span.of(since, until, server_time_us(store))
    rows = HistoryRows(store, read_meta(store), span.since_us)
    if since or until:
        require_coverage(store, span.since_us if since else span.until_us)
    layout, written = Layout(rows.spec), 0
    with (
        output.open("w", encoding="utf-8") if output else nullcontext(sys.stdout) as out,
        counting("writing", rows.extent.rows, shown=not out.isatty()) as advance,
    ):
        for chunk in rows:
            for id, version in zip(*chunk, strict=True):
                if span.holds(version) or not (since or until):
                    when = {"_time": show_time(version.time_us or 0)} if times else {}
                    out.write(json.dumps(as_event(layout, id, version) | when) + "\n")
                    written += 1
            advance(len(chunk.ids))
    note(f"wrote {written:,} rows", *([] if since else _gaps(rows)))


def compare(
    model: o.ModelName, spec: o.NewSpec, redis: o.Redis = None, as_json: o.Json = False
) -> None:
    """Each row is scored and then learned, under both specs. Nothing is changed."""
    store, given = o.open_store(redis, model), ENCODERS.trust(Spec.load(spec))
    rows = HistoryRows(store, read_meta(store))
    challenger, classes = plan(rows.spec, given, (chunk.versions for chunk in rows))
    if not classes:
        raise InputError(f"the history of {model} has no rows yet")
    comparison = Comparison(rows.spec, challenger)
    with counting("replaying", classes.total()) as advance:
        for chunk in rows:
            comparison.add(chunk.versions)
            advance(len(chunk.ids))
    if not comparison.rows:
        raise InputError(f"one of the two specs takes none of the {classes.total():,} rows")
    note(*_gaps(rows))
    report = {"model": model, **comparison.report()}
    if as_json:
        emit(report)
    else:
        show(*_side_by_side(report["live"], report["challenger"]), "", *_verdict(report))


def _gaps(rows: HistoryRows) -> Iterator[str]:
    if rows.extent.from_us:
        yield f"the history lacks rows that were learned before {show_time(rows.extent.from_us)}"


def _side_by_side(*both: dict[str, Any]) -> Iterator[RenderableType]:
    def has(key: str) -> bool:
        is_trivial = key == "top3_accuracy" and len(both[0]["classes"]) <= 3
        return any(report.get(key) for report in both) and not is_trivial

    lines = [(key, *(number(r[key]) for r in both)) for key in ("rows", "rejected") if has(key)]
    lines += [(n, *(percent(r.get(k)) for r in both)) for k, n in _FIGURES.items() if has(k)]
    lines += [(n, *(number(r.get(k)) for r in both)) for k, n in _SCORES.items() if has(k)]
    classes = both[0]["classes"]
    for name in sorted(classes, key=lambda name: -classes[name]["rows"])[:_LISTED_CLASSES]:
        recalls = (report["classes"].get(name, {}).get("recall") for report in both)
        lines.append((f"recall of {name}", *map(percent, recalls)))
    yield table(["", "live", "challenger"], lines)


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"only the challenger is right on {report['only_challenger_right']:,} rows, "
        f"and only the live spec on {report['only_live_right']:,}"
    )
    p_value = "p < 0.001" if report["p_value"] < 0.001 else f"p = {report['p_value']:.2g}"
    winner = {"live": "the live spec", "challenger": "the challenger"}.get(report["better"])
    found = f"{winner} is more accurate, by more than chance" if winner else "that may be chance"
    yield f"{found} (McNemar's test, {p_value})"


def classes(
    model: o.ModelName,
    action: Annotated[list[str] | None, Argument(metavar="[ACTION]", help=f"{_USAGE}.")] = None,
    yes: o.Yes = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Renaming a class to another that exists merges the two. The old name stays as an alias."""
    store = o.open_store(redis, model)
    if not action:
        listing = _listing(ModelStatus.read(store))
        if as_json:
            emit(listing)
        else:
            show(*_for_people(listing))
        return
    change, labels, question, result = _propose(store, action)
    rows = {label: n for label in labels if not change.is_done and (n := change.rows(label))}
    differences = changes.differences(change.live.spec, change.spec)
    if not change.is_done:
        show_rows({"rows": rows}, as_json)
        ask(question, yes)
        change.run()
    report = {"model": model, "changed": not change.is_done, "rows": rows, "changes": differences}
    rewritten = [line for line in differences if not line.startswith(("aliases", "retired"))]
    conclude(as_json, report, result + (" already" if change.is_done else ""), *rewritten)


def _propose(store: Store, action: list[str]) -> tuple[ClassChange, list[str], str, str]:
    """The change, the classes whose rows it touches, the question, and the result."""
    match action:
        case ["rename", old, new]:
            rename = Rename(store, old, new)
            old, new = quote(rename.old), quote(rename.new)
            if rename.merges:
                question = f"Merge {old} into {new}? They cannot be parted again."
                return rename, [rename.old, rename.new], question, f"{old} is now {new}"
            return rename, [rename.old], f"Rename {old} to {new}?", f"{old} is now {new}"
        case ["retire", label]:
            name = quote((retire := Retire(store, label)).label)
            question = f"Retire {name}? Its counts cannot be brought back."
            return retire, [retire.label], question, f"{name} is retired"
        case ["allow", label]:
            name = quote((allow := Allow(store, label)).label)
            return allow, [], f"Allow {name} again, starting from no rows?", f"{name} is allowed"
    raise BadParameter(f"after the model's name, give {_USAGE}")


def _listing(state: ModelStatus) -> dict[str, Any]:
    counts = {state.names[label]: n for label, n in state.classes.items()}
    quality, strays = state.rolling.classes, lookalikes(counts)
    return {
        "model": state.model,
        "window": state.rolling.rows,
        "classes": {
            state.names[label]: {
                "count": count,
                "precision": quality[label].precision,
                "recall": quality[label].recall,
                "looks_like": strays.get(state.names[label]),
            }
            for label, count in sorted(state.classes.items(), key=lambda item: -item[1])
        },
        "aliases": state.spec.aliases,
        "retired": state.spec.retired,
    }


def _for_people(listing: Mapping[str, Any]) -> Iterator[RenderableType]:
    if found := listing["classes"]:
        rows = [
            (name, number(c["count"]), percent(c["precision"]), percent(c["recall"]), _mark(c))
            for name, c in found.items()
        ]
        yield table(["class", "count", "precision", "recall", ""], rows)
        yield f"precision and recall are over the last {listing['window']:,} rows"
    else:
        yield f"the model {listing['model']} has no classes yet"
    for old, new in listing["aliases"].items():
        yield text(f"{quote(old)} is a former name of {quote(new)}")
    for label in listing["retired"]:
        yield text(f"{quote(label)} is retired")


def _mark(found: Mapping[str, Any]) -> str:
    return f"a misspelling of {quote(found['looks_like'])}?" if found["looks_like"] else ""
