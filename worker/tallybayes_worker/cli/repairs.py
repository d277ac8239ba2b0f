"""The commands that read a model's history, take rows out of it, and repair its classes."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from tallybayes.errors import InputError
from tallybayes.inference.infer import lookalikes
from tallybayes.repair.classes import Allow, ClassChange, Rename, Retire
from tallybayes.repair.rebuild import HistoryRows
from tallybayes.repair.removal import Forget, Undo, Undone
from tallybayes.rows.history import Span, as_event, show_time
from tallybayes.rows.records import Layout
from tallybayes.spec import changes
from tallybayes.store.database import Store, read_meta
from tallybayes.store.rows import require_coverage, server_time_us
from tallybayes.store.status import ModelStatus
from tallybayes.values import quote
from tallybayes_worker.cli import fleet
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.events import await_event
from tallybayes_worker.cli.terminal import Part, ask, by_class, counting, note, percent, table

_ACTIONS = "rename OLD NEW, retire NAME, or allow NAME"
_SINCE = o.option("TIME", "From then on: ISO 8601, or an age such as 90m.")
Until = Annotated[str | None, o.option("TIME", "Up to then, and not to now.")]
Where = Annotated[
    list[str] | None, o.option("FIELD=VALUE", "Only rows with this value. All that are given hold.")
]


def history(
    model: o.ModelName,
    since: Annotated[str | None, _SINCE],
    until: Until,
    output: Annotated[Path | None, o.option("FILE", "Write to this file.", "--output", "-o")],
    times: Annotated[bool, Option("--times", help="Add _time: when each was learned.")],
    redis: o.Redis,
    _: Annotated[bool, Option("--json", hidden=True)],
) -> None:
    """They come as JSON Lines, which `evaluate` and `publish` read."""
    store = o.Context(redis).store(model)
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
    note(f"wrote {written:,} rows", *([] if since else gaps(rows)))


def gaps(rows: HistoryRows) -> Iterator[str]:
    if rows.extent.from_us:
        yield f"the history lacks rows that were learned before {show_time(rows.extent.from_us)}"


def undo(
    model: o.ModelName,
    since: Annotated[str, _SINCE],
    until: Until,
    where: Where,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what it would do.")],
    yes: o.Yes,
    ctx: o.Context,
) -> None:
    """A label that a correction replaced in that span comes back."""
    span = Span.of(since, until, server_time_us(store := ctx.store(model)))
    repair = Undo(store, span, _conditions(where))
    ctx.tell(f"the span is {span}")
    undone = repair.preview()
    ctx.tell(*by_class({"taken back": undone.taken_back, "brought back": undone.restored}))
    if undone and not dry_run:
        ask(f"Take back {undone.rows:,} rows from {model}?", yes)
        with counting("undoing", undone.rows) as advance:
            undone = repair.run(advance)
    times = {"since": show_time(span.since_us), "until": show_time(span.until_us)}
    report = {"model": model, **times, "dry_run": dry_run, "rows": undone.rows, **vars(undone)}
    ctx.conclude(report, _outcome(undone, dry_run) if undone else ["there is nothing to undo"])


def _outcome(undone: Undone, dry_run: bool) -> Iterator[str]:
    took, struck = ("would take", "would strike") if dry_run else ("took", "struck")
    restored = undone.restored.total()
    back = f", of which {restored:,} return to an earlier version" if restored else ""
    yield f"{took} back {undone.rows:,} rows{back}"
    if undone.superseded:
        yield f"{struck} from the history {undone.superseded:,} versions that no longer counted"


def forget(
    model: o.Pattern,
    id: Annotated[str | None, o.argument("[ID]", "A value of the id_field.")],
    where: Where,
    wait: o.Wait,
    yes: o.Yes,
    ctx: o.Context,
) -> None:
    """With --where or a pattern it needs no worker, and says what it could not search."""
    if (id is None) == (not where):
        raise BadParameter("give either an ID or --where FIELD=VALUE")
    if id is not None and not fleet.is_pattern(model):
        with ctx.client(model) as client:
            client.forget(id)
            if wait:
                await_event(client)
        ctx.conclude({"model": model, "sent": 1})
        return
    conditions = _conditions(where)

    def plan(store: Store) -> fleet.Job:
        if id is not None and not (id_field := read_meta(store).spec.id_field):
            raise InputError(f"the model {store.model} has no id_field")
        repair = Forget(store, conditions if id is None else {str(id_field): id})

        def run(_: object) -> fleet.Result:
            repair.run()
            lines = [f"erased {_listed(repair.found) or 'nothing'}"]
            if unreached := _listed(repair.unreached):
                lines.append(f"could not search {unreached}")
            return {"erased": repair.found, "unreached": repair.unreached}, lines

        if found := _listed(repair.found):
            return fleet.Job([f"found {found}"], f"Erase them from {store.model}?", run)
        return fleet.Job([], "", run)

    fleet.run("Erase them from", model, plan, yes, ctx)
    note("exports, Redis's own files and the streams' latest entries are not searched")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} ({n:,})" for name, n in counts.items() if n)


def _conditions(given: list[str] | None) -> dict[str, str]:
    conditions: dict[str, str] = {}
    for condition in given or ():
        name, equals, value = condition.partition("=")
        if not (name and equals) or conditions.setdefault(name, value) != value:
            raise BadParameter("give FIELD=VALUE, once for each field", param_hint="--where")
    return conditions


def classes(
    model: o.ModelName,
    action: Annotated[list[str] | None, o.argument("[ACTION]", f"{_ACTIONS}.")],
    yes: o.Yes,
    ctx: o.Context,
) -> None:
    """Renaming a class to another that exists merges the two. The old name stays as an alias."""
    if not action:
        _list_classes(ModelStatus.read(ctx.store(model)), ctx)
        return
    change, labels, question, result = _propose(ctx.store(model), action)
    rows = {label: n for label in labels if not change.is_done and (n := change.rows(label))}
    differences = changes.differences(change.live.spec, change.spec)
    if not change.is_done:
        ctx.tell(*by_class({"rows": rows}))
        ask(question, yes)
        change.run()
    report = {"model": model, "changed": not change.is_done, "rows": rows, "changes": differences}
    rewritten = [line for line in differences if not line.startswith(("aliases", "retired"))]
    ctx.conclude(report, [result + (" already" if change.is_done else ""), *rewritten])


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
    raise BadParameter(f"after the model's name, give {_ACTIONS}")


def _list_classes(state: ModelStatus, ctx: o.Context) -> None:
    strays = lookalikes({state.names[label]: n for label, n in state.classes.items()})
    spec, window, found, rows = state.spec, state.rolling.rows, {}, []
    for label, count in sorted(state.classes.items(), key=lambda item: -item[1]):
        name, quality = state.names[label], state.rolling.classes[label]
        shares, meant = {"precision": quality.precision, "recall": quality.recall}, strays.get(name)
        found[name] = {"count": count, **shares, "looks_like": meant}
        mark = f"a misspelling of {quote(meant)}?" if meant else ""
        rows.append((name, count, *map(percent, shares.values()), mark))
    parts: list[Part] = [f"the model {state.model} has no classes yet"]
    if rows:
        scope = f"precision and recall are over the last {window:,} rows"
        parts = [table(["class", "count", "precision", "recall", ""], rows), scope]
    parts += [f"{quote(old)} is a former name of {quote(new)}" for old, new in spec.aliases.items()]
    parts += [f"{quote(label)} is retired" for label in spec.retired]
    report = {"model": state.model, "window": window, "classes": found}
    ctx.conclude(report | {"aliases": spec.aliases, "retired": spec.retired}, parts)
