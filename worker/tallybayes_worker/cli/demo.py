"""The commands that make something to watch, or to try things on."""

import math
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated

from rich.console import Group
from rich.live import Live
from rich.table import Table
from typer import Argument, BadParameter, Option

from tallybayes.store.database import PREFIX
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import SpecSource, check_columns
from tallybayes_worker.cli.terminal import (
    console,
    emit,
    note,
    number,
    percent,
    probability_bars,
    say,
    show,
    sparkline,
    table,
    text,
)
from tallybayes_worker.cli.workers import http_server
from tallybayes_worker.demo.sample import ROWS, SPEC, sample_csv
from tallybayes_worker.demo.show import Act, Feed, Lane, generated, helpdesk, lanes
from tallybayes_worker.evaluation.trial import sample_of
from tallybayes_worker.runtime import local_redis, logs, process
from tallybayes_worker.runtime.settings import Settings
from tallybayes_worker.tables.reader import Rejects, TableFile, chunks, open_table

_HISTORY = 16  # points; the board then fits in 80 columns
_PRECISION = 0.95


def demo(
    file: Annotated[
        str | None, Argument(metavar="[FILE]", help="Your own table, with --label or --spec.")
    ] = None,
    label: o.Label = None,
    spec: o.SpecFile = None,
    ignore: o.Ignore = None,
    adaptive: o.Adaptive = False,
    seconds: Annotated[float, Option(min=0, metavar="N", help="For about how long.")] = 14,
    http_port: Annotated[
        int | None,
        Option("--http", min=0, max=65535, metavar="N", help="Serve the page; 0 is any free port."),
    ] = None,
    *,
    layout: o.Layout,
    as_json: o.Json = False,
) -> None:
    """With no file it streams generated support tickets to a plain and an adaptive model."""
    if not file and (label or spec):
        raise BadParameter("--label and --spec need a FILE")
    tell, rejects = note if as_json else say, Rejects()
    with ExitStack() as stack:
        if file:
            source = SpecSource(spec, label, ignore, adaptive)
            rows = stack.enter_context(open_table(file, layout, source.wanted, note, passes=True))
            specs, sampler = {"demo": source.spec(rows)}, partial(sample_of, rows)
            check_columns(rows, rows, specs["demo"], labelled=True)
        else:
            plain = SPEC.but(window=300, precision=_PRECISION)
            specs, sampler = {"plain": plain, "adaptive": plain.but(adaptive=True)}, None
        url, kind = stack.enter_context(local_redis.throwaway())
        tell(f"Streaming {file or 'generated support tickets'} through a throw-away {kind}.")
        if not file:
            tell(f"A model routes a ticket only if it expects to be {_PRECISION:.0%} right.")
        if kind == "fakeredis":
            tell(
                f"No Redis is installed, so this is a slow stand-in; {local_redis.HOW_TO_INSTALL}."
            )
        watched, page = stack.enter_context(lanes(url, specs, sampler)), ""
        if http_port is not None:
            stack.enter_context(helpdesk(url))
            page = stack.enter_context(http_server(url, http_port, prefix=PREFIX)).url
            tell(f"The page is at {page}/")
        acts = _from_file(rows, rejects) if file else generated(seconds)
        with suppress(KeyboardInterrupt):
            _play(acts, watched, seconds if file else math.inf, quiet=as_json)
        note(*rejects.summary())
        if as_json:
            emit([_report(lane) for lane in watched])
        else:
            summaries = (line for lane in watched for line in _summary(lane))
            say("", *summaries, "", *_next_steps(file, specs.popitem()[1].label))
        if page:
            stop = process.stop_on_signals()
            tell("", f"Generated tickets wait at {page}/#/models/helpdesk/review", "Ctrl-C stops.")
            stop.wait()


def sample() -> None:
    """They are the same every time."""
    print(sample_csv(), end="")
    note(f"these {ROWS:,} tickets are generated, and so are their labels")


def feed(
    model: o.ModelName,
    rate: Annotated[int, Option(min=1, max=20_000, metavar="N", help="Tickets a second.")] = 100,
    seconds: Annotated[float | None, Option(min=0, metavar="N", help="Stop after this.")] = None,
    drift_every: Annotated[
        float, Option(min=1, metavar="SECONDS", help="How often the teams swap work.")
    ] = 180,
    redis: o.Redis = None,
) -> None:
    """It refuses any model but that of deploy/model.toml."""
    logs.configure(Settings.load().log_format)
    with o.open_client(redis, model) as client:
        traffic = Feed(o.open_store(redis, model), client, rate)
        traffic.run(
            process.stop_on_signals(), math.inf if seconds is None else seconds, drift_every
        )


def _from_file(rows: TableFile, rejects: Rejects) -> Iterator[Act]:
    for chunk in chunks(rows):
        rejects.add((record.line, record.error) for record in chunk if record.error)
        if usable := [record.row for record in chunk if not record.error]:
            yield Act("learning at full speed", usable)


def _play(acts: Iterator[Act], watched: list[Lane], seconds: float, quiet: bool) -> None:
    screen, started, printed, caption = console(), time.monotonic(), -math.inf, ""
    animated = screen.is_terminal and not quiet
    with ExitStack() as stack:
        live = stack.enter_context(Live(console=screen)) if animated else None
        for act in acts:
            for lane in watched:
                lane.learn(act.rows)
            elapsed = time.monotonic() - started
            if live:
                live.update(Group("", text(act.caption, "bold"), _board(watched), _sample(watched)))
            elif not quiet and (elapsed > printed + 1 or act.caption != caption):
                say(*([act.caption] if act.caption != caption else []))
                say(*(f"{elapsed:5.1f} s  {_line(lane)}" for lane in watched))
                printed, caption = elapsed, act.caption
            if elapsed > seconds:
                break
    if not animated and not quiet:
        show(_sample(watched))


def _report(lane: Lane) -> dict[str, object]:
    return lane.status.to_dict() | {"coverage": lane.routed, "events_per_second": lane.best_rate}


def _figures(lane: Lane) -> dict[str, str]:
    status, rolling = lane.status, lane.status.rolling
    shares = {"accuracy": rolling.accuracy, "majority": rolling.majority_accuracy}
    if status.spec.precision and not status.spec.positive:
        shares |= {"routed": lane.routed, "right": status.routing.precision}
    counts = {"events": number(status.events), "events/s": number(round(lane.rate))}
    return counts | {name: percent(share) for name, share in shares.items()}


def _line(lane: Lane) -> str:
    figures = (f"{name} {figure:>6}" for name, figure in _figures(lane).items())
    return "  ".join([f"{lane.store.model:<8}", *figures])


def _board(watched: list[Lane]) -> Table:
    rows = [
        [lane.store.model, *_figures(lane).values(), sparkline(lane.history[-_HISTORY:])]
        for lane in watched
    ]
    return table(["model", *_figures(watched[0]), "rolling accuracy"], rows)


def _sample(watched: list[Lane]) -> Group:
    lane = watched[-1]
    if not lane.sample:
        return Group()
    row, answer = lane.sample
    given = [f"{k}={v}" for k, v in row.items() if v is not None and k not in answer.ignored]
    asked = text(f"request: {', '.join(given)}")
    asked.truncate(min(console().width, 160), overflow="ellipsis")
    said = f"{answer.label} ({answer.status})" if answer.label else answer.status
    truth = text(f"answer: {said}; label: {row.get(lane.status.spec.label)}")
    return Group("", asked, truth, probability_bars(answer.probabilities, 4))


def _summary(lane: Lane) -> Iterator[str]:
    f, stats = _figures(lane), lane.status.stats
    learned = f"{f['events']} events at up to {lane.best_rate:,.0f} a second"
    yield f"{lane.store.model}: {learned}, {stats['rejected']:,} rejected"
    lately = f"lately {f['accuracy']} (majority {f['majority']})"
    yield f"  {stats['correct']:,} right before they were learned; {lately}"
    if "routed" in f:
        yield f"  lately it routed {f['routed']} of the rows, at a precision of {f['right']}"


def _next_steps(file: str | None, label: str) -> list[str]:
    file, label = map(shlex.quote, (file, label) if file else ("data.csv", "COLUMN"))
    return [
        "Next, with your own data:",
        f"  tallybayes evaluate {file} --label {label}",
        "  tallybayes serve mine",
        f"  tallybayes create mine --from {file} --label {label}",
        f"  tallybayes publish mine {file} --wait",
        "  tallybayes predict mine NAME=VALUE --explain",
    ]
