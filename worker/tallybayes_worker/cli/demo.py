"""The commands that make something to watch, or to try things on."""

import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Annotated, Any

from rich.console import Group
from rich.live import Live
from rich.table import Table
from typer import Argument, BadParameter, Option

from tallybayes.client.clients import Client
from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import PREFIX, Store
from tallybayes.store.status import ModelStatus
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
from tallybayes_worker.demo import ROWS, SPEC, Act, Feed, Tickets, generated, sample_csv
from tallybayes_worker.evaluation.trial import sample_of
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime import faults, local_redis, process
from tallybayes_worker.runtime.selection import Selection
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
    layout: o.TableOptions,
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
            advice = local_redis.HOW_TO_INSTALL
            tell(f"No Redis is installed, so this is a slow stand-in; {advice}.")
        lanes, page = _start(stack, url, specs, sampler), ""
        if http_port is not None:
            _fill_helpdesk(stack, url)
            page = stack.enter_context(http_server(url, http_port, prefix=PREFIX)).url
            tell(f"The page is at {page}/")
        acts = _from_file(rows, rejects) if file else generated(seconds)
        with suppress(KeyboardInterrupt):
            _play(acts, lanes, seconds if file else math.inf, quiet=as_json)
        note(*rejects.summary())
        if as_json:
            emit([lane.report() for lane in lanes])
        else:
            summaries = (line for lane in lanes for line in lane.summary())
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
    faults.configure_logs(Settings.load().log_format)
    with o.open_client(redis, model) as client:
        stop, seconds = process.stop_on_signals(), math.inf if seconds is None else seconds
        Feed(o.open_store(redis, model), client, rate).run(stop, seconds, drift_every)


class _Lane:
    """One model under watch."""

    def __init__(self, store: Store, client: Client) -> None:
        self.name, self.client, self._store = store.model, client, store
        self.status = ModelStatus.read(store)
        self.history = deque[float](maxlen=_HISTORY)
        self.sample = Group()  # the latest request, and its answer
        self._rate = self._best_rate = 0.0  # events a second, while it had any to learn

    def learn(self, rows: list[dict[str, Any]]) -> None:
        """Send the rows and see them learned. The last is asked about first, as a caller would."""
        answer = self.client.predict(rows[-1], timeout=30)
        started = time.perf_counter()
        self.client.learn_many(rows)
        self.client.wait()
        self._rate = len(rows) / (time.perf_counter() - started)
        self._best_rate = max(self._best_rate, self._rate)
        answer = answer if answer.label else self.client.predict(rows[-1])
        self.status = ModelStatus.read(self._store)
        self.sample = _exchange(rows[-1], answer, self.status.spec.label)
        self.history.append(self.status.rolling.accuracy or 0.0)

    @property
    def _routed(self) -> float:
        """Over the rows learned lately, as too few are asked about to tell the coverage."""
        inconclusive = self.status.rolling.inconclusive
        return 0.0 if inconclusive is None else 1 - inconclusive

    def report(self) -> dict[str, object]:
        return self.status.to_dict() | {
            "coverage": self._routed,
            "events_per_second": self._best_rate,
        }

    def figures(self) -> dict[str, str]:
        status, rolling = self.status, self.status.rolling
        shares = {"accuracy": rolling.accuracy, "majority": rolling.majority_accuracy}
        if status.spec.precision and not status.spec.positive:
            shares |= {"routed": self._routed, "right": status.routing.precision}
        counts = {"events": number(status.events), "events/s": number(round(self._rate))}
        return counts | {name: percent(share) for name, share in shares.items()}

    def summary(self) -> Iterator[str]:
        f, stats = self.figures(), self.status.stats
        learned = f"{f['events']} events at up to {self._best_rate:,.0f} a second"
        yield f"{self.name}: {learned}, {stats['rejected']:,} rejected"
        lately = f"lately {f['accuracy']} (majority {f['majority']})"
        yield f"  {stats['correct']:,} right before they were learned; {lately}"
        if "routed" in f:
            yield f"  lately it routed {f['routed']} of the rows, at a precision of {f['right']}"


def _start(
    stack: ExitStack, url: str, specs: dict[str, Spec], sample: catalog.Sampler | None = None
) -> list[_Lane]:
    """Create the models, and run workers for them until the stack is closed."""
    settings, lanes = Settings.load(retain=1, prefix=PREFIX), []
    for name, spec in specs.items():
        catalog.create(store := Store.open(url, name), spec, sample)
        lanes.append(_Lane(store, stack.enter_context(Client(url, name))))
    schedulers = process.new_schedulers([Trainer, Predictor], url, Selection(specs), settings)
    stack.enter_context(process.running(schedulers, threading.Event()))
    return lanes


def _fill_helpdesk(stack: ExitStack, url: str) -> None:
    """A young model with tickets in its review queue."""
    spec, tickets = SPEC.but(id_field="ticket", min_confidence=0.8, audit=0.1), iter(Tickets())
    (lane,) = _start(stack, url, {"helpdesk": spec})
    lane.client.learn_many(list(islice(tickets, 300)))
    lane.client.wait()
    asked = [{**next(tickets), "ticket": f"T{number}"} for number in range(1, 151)]
    for ticket in asked:
        del ticket[spec.label]
    lane.client.predict_many(asked, timeout=30)


def _from_file(rows: TableFile, rejects: Rejects) -> Iterator[Act]:
    for chunk in chunks(rows):
        rejects.add((record.line, record.error) for record in chunk if record.error)
        if usable := [record.row for record in chunk if not record.error]:
            yield "learning at full speed", usable


def _play(acts: Iterator[Act], lanes: list[_Lane], seconds: float, quiet: bool) -> None:
    """On a terminal the board is redrawn. Elsewhere a line is printed each second."""
    screen, started, printed, shown = console(), time.monotonic(), -math.inf, ""
    with Live(console=screen) if screen.is_terminal and not quiet else nullcontext() as live:
        for caption, rows in acts:
            for lane in lanes:
                lane.learn(rows)
            elapsed = time.monotonic() - started
            if live:
                live.update(Group("", text(caption, "bold"), _board(lanes), lanes[-1].sample))
            elif not quiet and (elapsed > printed + 1 or caption != shown):
                say(*([caption] if caption != shown else []))
                for lane in lanes:
                    figures = (f"{name} {figure:>6}" for name, figure in lane.figures().items())
                    say(f"{elapsed:5.1f} s  {lane.name:<8}  {'  '.join(figures)}")
                printed, shown = elapsed, caption
            if elapsed > seconds:
                break
    if not live and not quiet:
        show(lanes[-1].sample)


def _board(lanes: list[_Lane]) -> Table:
    rows = [[lane.name, *lane.figures().values(), sparkline(lane.history)] for lane in lanes]
    return table(["model", *lanes[0].figures(), "rolling accuracy"], rows)


def _exchange(row: dict[str, Any], answer: Prediction, label: str) -> Group:
    given = [f"{k}={v}" for k, v in row.items() if v is not None and k not in answer.ignored]
    asked = text(f"request: {', '.join(given)}")
    asked.truncate(min(console().width, 160), overflow="ellipsis")
    said = f"{answer.label} ({answer.status})" if answer.label else answer.status
    truth = text(f"answer: {said}; label: {row.get(label)}")
    return Group("", asked, truth, probability_bars(answer.probabilities, 4))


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
