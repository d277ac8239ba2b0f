"""Commands that show a model's state."""

from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import RenderableType
from typer import Option

from tallybayes.spec import changes, to_toml
from tallybayes.store.replica import Replica
from tallybayes.store.status import ModelStatus
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.terminal import (
    bar,
    emit,
    grid,
    number,
    percent,
    say,
    show,
    table,
    text,
    weights_table,
)

_CLASS_COLUMNS = 6  # the largest classes; --json has them all
_GAUSSIAN = {"values": "counts", "mean": "means", "deviation": "deviations"}  # a row's key
_VECTOR = {"vectors": "vectors"}


def status(model: o.ModelName, redis: o.Redis = None, as_json: o.Json = False) -> None:
    state = ModelStatus.read(o.open_store(redis, model))
    if as_json:
        emit(state.to_dict())
    else:
        show(grid((text(name, "bold"), line) for name, line in _status_lines(state)))


def inspect(
    model: o.ModelName,
    top: Annotated[int, Option(min=1, metavar="N", help="Values shown for each feature.")] = 20,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    replica = Replica.load(o.open_store(redis, model))
    found = replica.classifier.describe(top)
    if as_json:
        emit({"model": model, **found, "spec": replica.classifier.spec.stored()})
        return
    if not found["classes"]:
        say(f"the model {model} has learned nothing yet")
        return
    priors = zip(found["classes"], found["counts"], found["priors"], strict=True)
    show(table(["class", "events", "prior"], [(c, number(n), f"{p:.4f}") for c, n, p in priors]))
    largest = sorted(range(len(found["classes"])), key=lambda at: -found["counts"][at])
    shown = {found["classes"][at]: at for at in sorted(largest[:_CLASS_COLUMNS])}
    if len(shown) < len(largest):
        say("", f"below are the {len(shown)} largest classes; --json has all")
    for name, feature in found["features"].items():
        state = "" if feature["enabled"] else ", disabled"
        show("", text(f"{name} ({feature['kind']}{state})", "bold"), *_feature(feature, shown))
    if "weights" in found:
        show("", weights_table(found))
    if "members" in found:
        show("", *_blend(found))


def _status_lines(state: ModelStatus) -> Iterator[tuple[str, str]]:
    s = state.to_dict()
    classes = sorted(s["classes"].items(), key=lambda item: -item[1])
    yield "model", f"{state.model}, with {state.events:,} events"
    if state.spec.checks_answers:
        yield from _routing_lines(s)
    yield "classes", _some([f"{name} {n:,}" for name, n in classes]) or "none yet"
    yield "scored", f"{s['correct']:,} right of {s['scored']:,}"
    yield from _quality_lines(state, s)
    if state.spec.id_field:
        yield from _id_lines(state, s)
    yield from _repair_lines(s)
    age = (
        f", the oldest {s['backlog_age_seconds']:,.1f} s old" if s["unread"] + s["pending"] else ""
    )
    yield "backlog", f"{s['unread']:,} entries unread, {s['pending']:,} pending{age}"
    if s["deferred"]:
        yield "deferred", f"{s['deferred']:,} events wait for their requests to be answered"
    yield from _health_lines(s)
    yield "workers", f"trainers {s['trainers']}, predictors {s['predictors']}"
    yield "dead", f"{s['dead']:,} letters held, of {s['rejected']:,} rejected in all"
    size = "" if s["bytes"] is None else f", {s['bytes'] / 1e6:,.2f} MB with the streams"
    if state.needs_migration:
        yield "size", f"counters not known yet{size}"
        yield "format", "an older release stored it; it is to be migrated when a worker loads it"
    else:
        yield "size", f"{s['cells']:,} counters ({s['pruned']:,} pruned){size}"
    for stream, group in s["held_back_by"].items():
        yield "trimming", f"the group {group!r} is behind, and holds back the {stream} stream"
    yield from _spec_lines(state)


def _quality_lines(state: ModelStatus, s: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if state.rolling.rows:
        accuracy = f"{percent(s['rolling_accuracy'])} over the last {state.rolling.rows:,}"
        majority, repeat = (percent(s[f"rolling_{of}_accuracy"]) for of in ("majority", "repeat"))
        yield "accuracy", f"{accuracy} (majority {majority}, repeating the last label {repeat})"
    if s["micro_f1"] is not None:
        yield (
            "F1",
            f"micro {s['micro_f1']:.3f}, macro {s['macro_f1']:.3f}; `classes` lists each tag",
        )
    if pairs := [f"{c['label']} as {c['answer']} {c['rows']:,}" for c in s["confused"][:3]]:
        yield "confused", ", ".join(pairs)
    if state.drift is not None:
        yield "drift", f"short memories carry {percent(state.drift)} of the blend"


def _spec_lines(state: ModelStatus) -> Iterator[tuple[str, str]]:
    if state.unknown_fields:
        # One that resembles a feature is likely a mistake, and the others are often meant.
        suspects_first = sorted(state.unknown_fields, key=lambda field: not field.nearest)
        yield "unknown", _some([_unknown(*field) for field in suspects_first])
    recount = "run `tallybayes rebuild`" if state.spec.history else "create a new model"
    steps = [
        f"set {_some([f'{path} = {to_toml(value)}' for path, value in newer.items()])} and {step}"
        for needs_recount, step in [(False, "run `tallybayes update`"), (True, recount)]
        if (newer := changes.newer_defaults(state.spec, needs_recount))
    ]
    if steps:
        yield "upgrade", f"for the defaults of new models, {'; '.join(steps)}"


def _unknown(name: str, rows: int, nearest: str | None) -> str:
    hint = f" (is it {nearest}?)" if nearest else ""
    return f"{quote(name)} in {rows:,} {'row' if rows == 1 else 'rows'}{hint}"


def _some(items: list[str]) -> str:
    more = [f"and {len(items) - _CLASS_COLUMNS} more"] if len(items) > _CLASS_COLUMNS else []
    return ", ".join(items[:_CLASS_COLUMNS] + more)


def _health_lines(s: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if s["parent"]:
        alone = f"; this model answers alone, as {s['parent_problem']}" if s["parent_down"] else ""
        yield "parent", s["parent"] + alone
    for role, reason in s["paused"].items():
        yield "paused", f"a {role} has paused this model, and its entries wait: {reason}"


def _repair_lines(s: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if s["history_rows"] is not None:
        since = f" since {s['history_since']}" if s["history_since"] else ""
        gaps = "" if s["history_complete"] else ", and not the earlier ones"
        undone = f"; {s['undone']:,} were undone" if s["undone"] else ""
        yield "history", f"{s['history_rows']:,} rows{since}{gaps}{undone}"
    if s["aliases"]:
        yield "aliases", _some([f"{old} → {new}" for old, new in s["aliases"].items()])
    if s["retired"]:
        yield "retired", _some(s["retired"])
    if s["held"]:
        yield "held", "a repair or an import is running, and events wait for it"


def _id_lines(state: ModelStatus, s: dict[str, Any]) -> Iterator[tuple[str, str]]:
    labelled = f"{s['served_scored']:,} of {s['served']:,} answers got a label"
    yield "served", f"{labelled}, and {s['served_correct']:,} were right"
    if s["served_scored"]:
        delay = f"labels take {s['label_delay_seconds']:,.1f} s on average"
        yield "", f"{percent(s['served_accuracy'])} of the last {state.served.rows:,}; {delay}"
    if s["served_accuracy_inconclusive"] is not None:
        ok, unsure = (percent(s[f"served_accuracy_{of}"]) for of in ("ok", "inconclusive"))
        yield "", f"{ok} of the ok answers matched their first label, {unsure} of the others"
    if state.spec.default_label:
        learned = f"{s['defaulted']:,} ids were learned as {state.spec.default_label}"
        early = f"; max_ids evicted {s['evicted_early']:,} before their time"
        yield "defaults", learned + (early if s["evicted_early"] else "")
    if s["review_waiting"]:
        age = f"the oldest for {s['review_age_seconds']:,.0f} s"
        yield "review", f"{s['review_waiting']:,} rows wait for a label, {age}"
    effects = ("duplicate", "corrected", "forgotten", "evicted")
    yield "ids", ", ".join([f"{s['ids']:,} held", *(f"{s[e]:,} {e}" for e in effects)])


def _routing_lines(s: dict[str, Any]) -> Iterator[tuple[str, str]]:
    precision, low, high = (percent(s[f"precision{end}"]) for end in ("", "_low", "_high"))
    checked = "sure tags" if s["tags"] else "ok answers"
    known = f"{precision} of the {checked} are right (95% interval {low} to {high})"
    unknown = "unknown: no recent ok answer is checked"
    yield "precision", unknown if s["precision"] is None else known
    yield "coverage", f"{percent(s['coverage'])} of the answers are ok"
    if s["target_precision"]:
        found = f"{s['cutoff']:.6g}" if s["cutoff"] else "none: too few labelled answers reach it"
        yield "cutoff", f"{found} (the target precision is {percent(s['target_precision'])})"
    if s["probe_share"]:
        share = percent(s["probe_share"])
        yield "probes", f"few ok answers get a label, so {share} are handed out as inconclusive"
    if s["audits_asked"]:
        warning = "; too few lately, so the precision cannot be trusted" * s["too_few_audits"]
        yield "audits", f"{s['audits_returned']:,} of {s['audits_asked']:,} came back{warning}"


def _feature(feature: dict[str, Any], classes: dict[str, int]) -> Iterator[RenderableType]:
    figures = [
        [name, *(number(feature[key][at]) for at in classes.values())]
        for name, key in (_GAUSSIAN if feature["kind"] == "gaussian" else _VECTOR).items()
        if key in feature
    ]
    if figures:
        yield table(["", *classes], figures)
    if feature["kind"] == "vector" or "values" not in feature:
        return
    rows = []
    for value in feature["values"]:
        counts, shares = value["counts"], value["probabilities"]
        rows.append(
            [value["value"], *(f"{counts[c]:,} ({shares[c]:.4f})" for c in classes.values())]
        )
    yield table(["count (probability)", *classes], rows)
    if hidden := feature["distinct"] - len(feature["values"]):
        yield f"and {hidden:,} rarer values"
    if telling := feature["telling"][:8]:
        yield text("most telling: " + ", ".join(f"{t['value']} → {t['class']}" for t in telling))


def _blend(found: dict[str, Any]) -> Iterator[RenderableType]:
    pairs, members = found["pairs"], found["members"]
    yield text(f"the blend, with {pairs['kept']:,} of {pairs['possible']:,} pairs", "bold")
    rows = [
        (m["name"], bar(m["weight"]), f"{m['weight']:.3f}", f"{m['log_loss']:.3f}") for m in members
    ]
    yield table(["member", "", "weight", "log loss"], rows, left=2)
