"""Commands that show the state of a model, or of all."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Option

from tallybayes.spec import Spec, changes, to_toml
from tallybayes.store import catalog
from tallybayes.store.replica import Replica
from tallybayes.store.status import Listing, ModelStatus
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli import terminal
from tallybayes_worker.cli.terminal import Part, grid, largest_first, percent, table, text

Lines = Iterator[tuple[str, str]]  # each with its heading; one that is empty is not shown

_SHOWN = 6  # classes side by side, or items in a line; --json has them all
_GAUSSIAN = {"values": "counts", "mean": "means", "deviation": "deviations"}  # a row's key
_VECTOR = {"vectors": "vectors"}
_HEADER = ["model", "events", "accuracy", "backlog", "size", "trainers", "predictors", "dead"]


def status(model: o.ModelName, ctx: o.Context) -> None:
    state = ModelStatus.read(ctx.store(model))
    s = SimpleNamespace(**state.to_dict())
    lines = [
        ("model", f"{model}, with {s.events:,} events"),
        *(_routing(s) if state.spec.checks_answers else ()),
        *_learning(s, state),
        *(_ids(s, state) if state.spec.id_field else ()),
        *_repairs(s),
        *_operation(s),
        ("unknown", _unknown_fields(state)),
        ("upgrade", _upgrade(state.spec)),
    ]
    ctx.conclude(vars(s), [grid((text(name, "bold"), line) for name, line in lines if line)])


def _routing(s: SimpleNamespace) -> Lines:
    checked = "sure tags" if s.tags else "ok answers"
    interval = f"95% interval {percent(s.precision_low)} to {percent(s.precision_high)}"
    known = f"{percent(s.precision)} of the {checked} are right ({interval})"
    yield "precision", "unknown: no recent ok answer is checked" if s.precision is None else known
    yield "coverage", f"{percent(s.coverage)} of the answers are ok"
    if s.target_precision:
        found = f"{s.cutoff:.6g}" if s.cutoff else "none: too few labelled answers reach it"
        yield "cutoff", f"{found} (the target precision is {s.target_precision:.1%})"
    if share := s.probe_share:
        yield "probes", f"few ok answers get a label, so {share:.1%} are handed out as inconclusive"
    if s.audits_asked:
        warning = "; too few lately, so the precision cannot be trusted" if s.too_few_audits else ""
        yield "audits", f"{s.audits_returned:,} of {s.audits_asked:,} came back{warning}"


def _learning(s: SimpleNamespace, state: ModelStatus) -> Lines:
    yield "classes", _some([f"{name} {n:,}" for name, n in largest_first(s.classes)]) or "none yet"
    yield "scored", f"{s.correct:,} right of {s.scored:,}"
    if state.rolling.rows:
        accuracy = f"{s.rolling_accuracy:.1%} over the last {state.rolling.rows:,}"
        majority, repeat = percent(s.rolling_majority_accuracy), percent(s.rolling_repeat_accuracy)
        yield "accuracy", f"{accuracy} (majority {majority}, repeating the last label {repeat})"
    if s.micro_f1 is not None:
        yield "F1", f"micro {s.micro_f1:.3f}, macro {s.macro_f1:.3f}; `classes` lists each tag"
    yield "confused", ", ".join(map("{label} as {answer} {rows:,}".format_map, s.confused[:3]))
    if s.short_memory_share is not None:
        yield "drift", f"short memories carry {s.short_memory_share:.1%} of the blend"


def _ids(s: SimpleNamespace, state: ModelStatus) -> Lines:
    labelled = f"{s.served_scored:,} of {s.served:,} answers got a label"
    yield "served", f"{labelled}, and {s.served_correct:,} were right"
    if s.served_scored:
        delay = f"labels take {s.label_delay_seconds:,.1f} s on average"
        yield "", f"{percent(s.served_accuracy)} of the last {state.served.rows:,}; {delay}"
    if s.served_accuracy_inconclusive is not None:
        ok, unsure = percent(s.served_accuracy_ok), percent(s.served_accuracy_inconclusive)
        yield "", f"{ok} of the ok answers matched their first label, {unsure} of the others"
    if default := state.spec.default_label:
        learned = f"{s.defaulted:,} ids were learned as {default}"
        early = f"; max_ids evicted {s.evicted_early:,} before their time"
        yield "defaults", learned + (early if s.evicted_early else "")
    if s.review_waiting:
        age = f"the oldest for {s.review_age_seconds:,.0f} s"
        yield "review", f"{s.review_waiting:,} rows wait for a label, {age}"
    changed = f"{s.duplicate:,} duplicate, {s.corrected:,} corrected, {s.forgotten:,} forgotten"
    yield "ids", f"{s.ids:,} held, {changed}, {s.evicted:,} evicted"


def _repairs(s: SimpleNamespace) -> Lines:
    if s.history_rows is not None:
        since = f" since {s.history_since}" if s.history_since else ""
        gaps = "" if s.history_complete else ", and not the earlier ones"
        undone = f"; {s.undone:,} were undone" if s.undone else ""
        yield "history", f"{s.history_rows:,} rows{since}{gaps}{undone}"
    yield "aliases", _some([f"{old} → {new}" for old, new in s.aliases.items()])
    yield "retired", _some(s.retired)
    if s.held:
        yield "held", "a repair or an import is running, and events wait for it"


def _operation(s: SimpleNamespace) -> Lines:
    age = f", the oldest {s.backlog_age_seconds:,.1f} s old" if s.unread + s.pending else ""
    yield "backlog", f"{s.unread:,} entries unread, {s.pending:,} pending{age}"
    if s.deferred:
        yield "deferred", f"{s.deferred:,} events wait for their requests to be answered"
    alone = f"; this model answers alone, as {s.parent_problem}" if s.parent_down else ""
    yield "parent", f"{s.parent or ''}{alone}"
    for role, reason in s.paused.items():
        yield "paused", f"a {role} has paused this model, and its entries wait: {reason}"
    yield "workers", f"trainers {s.trainers}, predictors {s.predictors}"
    yield "dead", f"{s.dead:,} letters held, of {s.rejected:,} rejected in all"
    size = "" if s.bytes is None else f", {s.bytes / 1e6:,.2f} MB with the streams"
    if s.needs_migration:
        yield "size", f"counters not known yet{size}"
        yield "format", "an older release stored it; it is to be migrated when a worker loads it"
    else:
        yield "size", f"{s.cells:,} counters ({s.pruned:,} pruned){size}"
    for stream, group in s.held_back_by.items():
        yield "trimming", f"the group {group!r} is behind, and holds back the {stream} stream"


def _unknown_fields(state: ModelStatus) -> str:
    """One that resembles a feature is likely a mistake, and comes first. Others are often meant."""
    items = []
    for name, rows, nearest in sorted(state.unknown_fields, key=lambda field: not field.nearest):
        hint = f" (is it {nearest}?)" if nearest else ""
        items.append(f"{quote(name)} in {rows:,} {'row' if rows == 1 else 'rows'}{hint}")
    return _some(items)


def _upgrade(spec: Spec) -> str:
    recount = "run `tallybayes rebuild`" if spec.history else "create a new model"
    steps = [
        f"set {_some([f'{path} = {to_toml(value)}' for path, value in newer.items()])} and {step}"
        for needs_recount, step in [(False, "run `tallybayes update`"), (True, recount)]
        if (newer := changes.newer_defaults(spec, needs_recount))
    ]
    return f"for the defaults of new models, {'; '.join(steps)}" if steps else ""


def _some(items: list[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return ", ".join(items[:_SHOWN] + more)


def inspect(
    model: o.ModelName,
    top: Annotated[int, o.option("N", "Values shown for each feature.", min=1)] = 20,
    *,
    ctx: o.Context,
) -> None:
    classifier = Replica.load(ctx.store(model)).classifier
    found = {"model": model, **classifier.describe(top), "spec": classifier.spec.stored()}
    ctx.conclude(found, _learned(found))


def _learned(found: dict[str, Any]) -> Iterator[Part]:
    if not (classes := found["classes"]):
        yield f"the model {found['model']} has learned nothing yet"
        return
    priors = [f"{prior:.4f}" for prior in found["priors"]]
    yield table(["class", "events", "prior"], zip(classes, found["counts"], priors, strict=True))
    largest = sorted(range(len(classes)), key=lambda at: -found["counts"][at])[:_SHOWN]
    if len(classes) > _SHOWN:
        yield from ("", f"below are the {_SHOWN} largest classes; --json has all")
    for name, feature in found["features"].items():
        state = "" if feature["enabled"] else ", disabled"
        yield from ("", text(f"{name} ({feature['kind']}{state})", "bold"))
        yield from _feature(feature, {classes[at]: at for at in sorted(largest)})
    if "weights" in found:
        yield from ("", terminal.weights_table(found["weights"], found["prior_weight"]))
    if "members" in found:
        title = "the blend, with {kept:,} of {possible:,} pairs".format_map(found["pairs"])
        rows = [
            (m["name"], terminal.bar(m["weight"]), f"{m['weight']:.3f}", f"{m['log_loss']:.3f}")
            for m in found["members"]
        ]
        yield from ("", text(title, "bold"), table(["member", "", "weight", "log loss"], rows, 2))


def _feature(feature: dict[str, Any], classes: dict[str, int]) -> Iterator[Part]:
    """`classes` are those to show, each with its place in the feature's lists."""
    figures = [
        [name, *(feature[key][at] for at in classes.values())]
        for name, key in (_GAUSSIAN if feature["kind"] == "gaussian" else _VECTOR).items()
        if key in feature
    ]
    if figures:
        yield table(["", *classes], figures)
    if feature["kind"] == "vector" or "values" not in feature:
        return
    rows = []
    for value in feature["values"]:
        cells = [(value["counts"][at], value["probabilities"][at]) for at in classes.values()]
        rows.append([value["value"], *(f"{n:,} ({share:.4f})" for n, share in cells)])
    yield table(["count (probability)", *classes], rows)
    if hidden := feature["distinct"] - len(feature["values"]):
        yield f"and {hidden:,} rarer values"
    if telling := feature["telling"][:8]:
        yield text("most telling: " + ", ".join(f"{t['value']} → {t['class']}" for t in telling))


def models(
    without_model: Annotated[
        bool, Option("--without-model", help="List only the streams that have events but no model.")
    ],
    ctx: o.Context,
) -> None:
    """It also names the streams that have events but no model."""
    found = catalog.scan_all(database := ctx.database())
    if without_model:
        listing = Listing.read(database, catalog.Found(set(), found.streams - found.models))
        report = [{"model": name, "unread": n} for name, n in listing.streams_without_model.items()]
        ctx.conclude(report, [*_remarks(listing)] or ["every stream has its model"])
        return
    listing = Listing.read(database, found)
    none = [] if listing.unreadable else ["there are no models yet"]
    shown = [table(_HEADER, map(_cells, listing.models))] if listing.models else none
    ctx.conclude([state.to_dict() for state in listing.models], shown)
    ctx.tell(*_remarks(listing))


def _cells(state: ModelStatus) -> list[object]:
    backlog = state.backlogs["events"].unread + state.backlogs["events"].pending
    size = None if state.bytes is None else decimal(state.bytes)
    figures = state.events, percent(state.rolling.accuracy), backlog, size
    return [state.model, *figures, state.workers["events"], state.workers["requests"], state.dead]


def _remarks(listing: Listing) -> Iterator[str]:
    for state in listing.models:
        for role, reason in state.paused.items():
            yield f"{state.model}: its {role} is paused: {reason}"
    for name, reason in listing.unreadable.items():
        yield f"{name}: {reason}"
    for name, entries in listing.streams_without_model.items():
        held = f"its events stream holds {entries:,} {'entry' if entries == 1 else 'entries'}"
        advice = f"create the model, or delete the stream with `tallybayes delete {name}`"
        yield f"{name}: no such model, but {held}; {advice}"
