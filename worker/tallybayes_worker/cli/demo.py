"""The commands that make something to watch, or to try things on."""

import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Annotated

from rich.console import Group
from rich.live import Live
from typer import BadParameter

from tallybayes.client.clients import Client
from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import PREFIX, Store
from tallybayes.store.status import ModelStatus
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli import sources, terminal
from tallybayes_worker.cli.terminal import note, percent, say, text
from tallybayes_worker.cli.workers import http_server
from tallybayes_worker.demo import ROWS, SPEC, Feed, Row, Step, Tickets, generated, sample_csv
from tallybayes_worker.evaluation.trial import sample_of
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime import faults, local_redis, process
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings
from tallybayes_worker.tables.reader import Rejects, TableFile, chunks

_HISTORY = 16  # points; the board then fits in 80 columns
_PRECISION = 0.95
_NEXT_STEPS = """Next, with your own data:
  tallybayes evaluate {file} --label {label}
  tallybayes serve mine
  tallybayes create mine --from {file} --label {label}
  tallybayes publish mine {file} --wait
  tallybayes predict mine NAME=VALUE --explain"""


def sample() -> None:
    """They are the same every time."""
    print(sample_csv(), end="")
    note(f"these {ROWS:,} tickets are generated, and so are their labels")


def feed(
    model: o.ModelName,
    rate: Annotated[int, o.option("N", "Tickets a second.", min=1, max=20_000)] = 100,
    seconds: Annotated[float | None, o.option("N", "Stop after this.", min=0)] = None,
    drift_every: Annotated[
        float, o.option("SECONDS", "How often the teams swap work.", min=1)
    ] = 180,
    redis: o.Redis = None,
) -> None:
    """It refuses any model but that of deploy/model.toml."""
    ctx = o.Context(redis)
    faults.configure_logs(ctx.settings.log_format)
    with ctx.client(model) as client:
        stop, seconds = process.stop_on_signals(), math.inf if seconds is None else seconds
        Feed(ctx.store(model), client, rate).run(stop, seconds, drift_every)


def demo(
    file: Annotated[str | None, o.argument("[FILE]", "Your own table, with --label or --spec.")],
    label: sources.Label,
    spec: o.SpecFile,
    ignore: sources.Ignore,
    adaptive: sources.Adaptive,
    seconds: Annotated[float, o.option("N", "For about how long.", min=0)] = 14,
    *,
    http: Annotated[
        int | None, o.option("N", "Serve the page; 0 is any free port.", min=0, max=65535)
    ],
    layout: o.TableOptions,
    as_json: o.Json,
) -> None:
    """With no file it streams generated support tickets to a plain and an adaptive model."""
    if not file and (label or spec):
        raise BadParameter("--label and --spec need a FILE")
    ctx, rejects = o.Context(as_json=as_json), Rejects()
    with ExitStack() as stack:
        if file:
            source = sources.SpecSource(spec, label, ignore, adaptive)
            rows = stack.enter_context(layout.open(file, source.wanted))
            specs, sampler = {"demo": source.spec(rows)}, partial(sample_of, rows)
            sources.check_columns(rows, rows, specs["demo"], labelled=True)
            steps, hint = _from_file(rows, rejects), _next_steps(file, specs["demo"].label)
        else:
            plain = SPEC.but(window=300, precision=_PRECISION)
            specs, sampler = {"plain": plain, "adaptive": plain.but(adaptive=True)}, None
            steps, hint = generated(seconds), _next_steps("data.csv", "COLUMN")
        url, kind = stack.enter_context(local_redis.throwaway())
        ctx.tell(f"Streaming {file or 'generated support tickets'} through a throw-away {kind}.")
        if not file:
            ctx.tell(f"A model routes a ticket only if it expects to be {_PRECISION:.0%} right.")
        if kind == "fakeredis":
            advice = local_redis.HOW_TO_INSTALL
            ctx.tell(f"No Redis is installed, so this is a slow stand-in; {advice}.")
        models, page = _start(stack, url, specs, sampler), ""
        if http is not None:
            _fill_helpdesk(stack, url)
            page = stack.enter_context(http_server(url, http, prefix=PREFIX)).url
            ctx.tell(f"The page is at {page}/")
        with suppress(KeyboardInterrupt):
            _play(steps, models, seconds if file else math.inf, quiet=as_json)
        note(*rejects.summary())
        summaries = [line for model in models for line in model.summary()]
        ctx.conclude([model.report() for model in models], ["", *summaries, "", *hint])
        if page:
            stop, queue = process.stop_on_signals(), f"{page}/#/models/helpdesk/review"
            ctx.tell("", f"Generated tickets wait at {queue}", "Ctrl-C stops.")
            stop.wait()


class _WatchedModel:
    def __init__(self, store: Store, client: Client) -> None:
        self.name, self.client, self._store = store.model, client, store
        self.status = ModelStatus.read(store)
        self.accuracies = deque[float](maxlen=_HISTORY)
        self.exchange = Group()  # the latest request, and its answer
        self._rate = self._best_rate = 0.0  # events a second, while it had any to learn
        self._routed = 0.0  # of the rows learned lately, as too few are asked about to tell

    def learn(self, rows: list[Row]) -> None:
        """Send the rows and see them learned. The last is asked about first, as a caller would."""
        answer = self.client.predict(rows[-1], timeout=30)
        started = time.perf_counter()
        self.client.learn_many(rows)
        self.client.wait()
        self._rate = len(rows) / (time.perf_counter() - started)
        self._best_rate = max(self._best_rate, self._rate)
        answer = answer if answer.label else self.client.predict(rows[-1])
        self.status = status = ModelStatus.read(self._store)
        self.exchange = _exchange(rows[-1], answer, status.spec.label)
        self.accuracies.append(status.rolling.accuracy or 0.0)
        if status.rolling.inconclusive is not None:
            self._routed = 1 - status.rolling.inconclusive

    def report(self) -> dict[str, object]:
        figures = {"coverage": self._routed, "events_per_second": self._best_rate}
        return self.status.to_dict() | figures

    def figures(self) -> dict[str, str]:
        status, rolling = self.status, self.status.rolling
        shares = {"accuracy": rolling.accuracy, "majority": rolling.majority_accuracy}
        if status.spec.precision and not status.spec.positive:
            shares |= {"routed": self._routed, "right": status.routing.precision}
        counts = {"events": f"{status.events:,}", "events/s": f"{self._rate:,.0f}"}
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
) -> list[_WatchedModel]:
    """Create the models, and run workers for them until the stack is closed."""
    settings, models = Settings.load(retain=1, prefix=PREFIX), []
    for name, spec in specs.items():
        catalog.create(store := Store.open(url, name), spec, sample)
        models.append(_WatchedModel(store, stack.enter_context(Client(url, name))))
    schedulers = process.new_schedulers([Trainer, Predictor], url, Selection(specs), settings)
    stack.enter_context(process.running(schedulers, threading.Event()))
    return models


def _fill_helpdesk(stack: ExitStack, url: str) -> None:
    """A young model with tickets in its review queue."""
    spec, tickets = SPEC.but(id_field="ticket", min_confidence=0.8, audit=0.1), Tickets()
    client = _start(stack, url, {"helpdesk": spec})[0].client
    client.learn_many(tickets.take(300))
    client.wait()
    asked = [ticket | {"ticket": f"T{n}"} for n, ticket in enumerate(tickets.take(150), 1)]
    for ticket in asked:
        del ticket[spec.label]
    client.predict_many(asked, timeout=30)


def _from_file(rows: TableFile, rejects: Rejects) -> Iterator[Step]:
    for chunk in chunks(rows):
        rejects.add((record.line, record.error) for record in chunk if record.error)
        if usable := [record.row for record in chunk if not record.error]:
            yield "learning at full speed", usable


def _play(steps: Iterator[Step], models: list[_WatchedModel], seconds: float, quiet: bool) -> None:
    """On a terminal the board is redrawn. Elsewhere a line is printed each second."""
    screen, started, printed, shown = terminal.console(), time.monotonic(), -math.inf, ""
    with Live(console=screen) if screen.is_terminal and not quiet else nullcontext() as live:
        for caption, rows in steps:
            for model in models:
                model.learn(rows)
            elapsed = time.monotonic() - started
            if live:
                live.update(Group("", text(caption, "bold"), _board(models), models[-1].exchange))
            elif not quiet and (elapsed > printed + 1 or caption != shown):
                say(*([caption] if caption != shown else []))
                for model in models:
                    figures = (f"{name} {figure:>6}" for name, figure in model.figures().items())
                    say(f"{elapsed:5.1f} s  {model.name:<8}  {'  '.join(figures)}")
                printed, shown = elapsed, caption
            if elapsed > seconds:
                break
    if not live and not quiet:
        say(models[-1].exchange)


def _board(models: list[_WatchedModel]) -> terminal.Part:
    rows = [[m.name, *m.figures().values(), terminal.sparkline(m.accuracies)] for m in models]
    return terminal.table(["model", *models[0].figures(), "rolling accuracy"], rows)


def _exchange(row: Row, answer: Prediction, label: str) -> Group:
    given = [f"{k}={v}" for k, v in row.items() if v is not None and k not in answer.ignored]
    asked = text(f"request: {', '.join(given)}")
    asked.truncate(min(terminal.console().width, 160), overflow="ellipsis")
    said = f"{answer.label} ({answer.status})" if answer.label else answer.status
    truth = text(f"answer: {said}; label: {row.get(label)}")
    return Group("", asked, truth, terminal.probability_bars(answer.probabilities, 4))


def _next_steps(file: str, label: str) -> list[str]:
    names = {"file": shlex.quote(file), "label": shlex.quote(label)}
    return [line.format_map(names) for line in _NEXT_STEPS.splitlines()]
