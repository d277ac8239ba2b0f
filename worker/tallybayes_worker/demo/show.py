"""Things to watch: the demo's rows streamed through real workers, and the dashboard's feed."""

import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from tallybayes.client.sync import Client
from tallybayes.errors import PublishError, SpecError, Timeout
from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import PREFIX, Store, read_meta
from tallybayes.store.status import ModelStatus
from tallybayes_worker.demo.sample import SPEC, Tickets
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime import process
from tallybayes_worker.runtime.faults import OUTAGES, Backoff, OutageLog
from tallybayes_worker.runtime.scheduler import Selection
from tallybayes_worker.runtime.settings import Clock, Settings

Rows = list[dict[str, Any]]

_DRIFT_AT = 0.4  # of the run
_SLOW_ROWS = 2000  # after the drift, spread over the rest of the run
_TICK_S = 0.2  # of the feed
_LABEL_TICKS = 5  # how late its labels come


class Act(NamedTuple):
    caption: str
    rows: Rows


@dataclass
class Lane:
    """One model under watch."""

    store: Store
    client: Client
    status: ModelStatus
    history: list[float] = field(default_factory=list)
    rate: float = 0.0  # events a second over the latest rows, while it had any to learn
    best_rate: float = 0.0
    sample: tuple[dict[str, Any], Prediction] | None = None

    @property
    def routed(self) -> float:
        """Over the rows learned lately, as too few are asked about to tell the coverage."""
        inconclusive = self.status.rolling.inconclusive
        return 0.0 if inconclusive is None else 1 - inconclusive

    def learn(self, rows: Rows) -> None:
        """Send the rows and see them learned. The last is asked about first, as a caller would."""
        answer = self.client.predict(rows[-1], timeout=30)
        started = time.perf_counter()
        self.client.learn_many(rows)
        self.client.wait()
        self.rate = len(rows) / (time.perf_counter() - started)
        self.best_rate = max(self.best_rate, self.rate)
        self.sample = rows[-1], answer if answer.label else self.client.predict(rows[-1])
        self.status = ModelStatus.read(self.store)
        self.history.append(self.status.rolling.accuracy or 0.0)


@contextmanager
def lanes(url: str, specs: dict[str, Spec], sample: catalog.Sampler | None) -> Iterator[list[Lane]]:
    settings, found = Settings.load(retain=1, prefix=PREFIX), []
    with ExitStack() as stack:
        for name, spec in specs.items():
            store = Store.open(url, name)
            catalog.create(store, spec, sample)
            found.append(
                Lane(store, stack.enter_context(Client(url, name)), ModelStatus.read(store))
            )
        schedulers = process.new_schedulers([Trainer, Predictor], url, Selection(specs), settings)
        with process.running(schedulers, threading.Event()):
            yield found


@contextmanager
def helpdesk(url: str) -> Iterator[None]:
    """A young model with tickets in its review queue."""
    spec, tickets = SPEC.but(id_field="ticket", min_confidence=0.8, audit=0.1), iter(Tickets())
    with lanes(url, {"helpdesk": spec}, None) as (lane,):
        lane.client.learn_many(list(islice(tickets, 300)))
        lane.client.wait()
        asked = [{**next(tickets), "ticket": f"T{number}"} for number in range(1, 151)]
        for ticket in asked:
            del ticket[spec.label]
        lane.client.predict_many(asked, timeout=30)
        yield


def generated(seconds: float) -> Iterator[Act]:
    """Flat out at first; then a drift, slowed down so that the recovery can be seen."""
    tickets, started, sent = Tickets(), time.monotonic(), 0
    while not sent or time.monotonic() < started + _DRIFT_AT * seconds:
        yield Act("learning at full speed", list(islice(tickets, 2000)))
        sent += 2000
    # Even on a slow machine, the rows before the drift outnumber those after it.
    slow_rows = min(_SLOW_ROWS, 2 * sent // 3)
    tickets.reorganise()
    drifted, steps = time.monotonic(), 25
    for step in range(steps):
        pace = (started + 0.9 * seconds - drifted) / steps
        time.sleep(max(drifted + step * pace - time.monotonic(), 0))
        rows = list(islice(tickets, slow_rows // steps))
        yield Act("drift: the teams have swapped work (slowed down)", rows)


class Feed:
    """Steady generated traffic that uses every part of the service, so that every panel moves."""

    def __init__(self, store: Store, client: Client, rate: int) -> None:
        self._store = store
        self._client = client
        self._per_tick = max(round(rate * _TICK_S), 1)
        self._tickets = Tickets(seed=time.time_ns())
        self._random = random.Random(0)
        self._ids = (f"{run}-{n}" for run in [secrets.token_hex(3)] for n in count())
        self._answered: deque[list[dict[str, Any]]] = deque()
        self._id_field = ""

    def run(self, stop: threading.Event, seconds: float, drift_every: float) -> None:
        backoff, outages, started, drifts = Backoff(), OutageLog(Clock()), time.monotonic(), 0
        while not stop.is_set() and (elapsed := time.monotonic() - started) < seconds:
            if elapsed // drift_every > drifts:
                drifts += 1
                self._tickets.reorganise()
            try:
                self._tick()
            except (*OUTAGES, Timeout, PublishError) as outage:
                outages.waiting("the feed", outage)
                stop.wait(backoff.delay())
            else:
                backoff.reset()
                outages.resumed("the feed")
                stop.wait(started + elapsed + _TICK_S - time.monotonic())

    def _tick(self) -> None:
        key = self._id_field = self._id_field or self._check_model()
        tickets = [{**t, key: next(self._ids)} for t in islice(self._tickets, self._per_tick)]
        if self._random.random() < 0.2:
            tickets[0]["channel"] = f"app {tickets[0][key]}"  # never seen before
            tickets[-1]["chanel"] = tickets[-1].pop("channel")
        labels = [{key: ticket[key], SPEC.label: ticket.pop(SPEC.label)} for ticket in tickets]
        self._client.predict_many(tickets)
        self._answered.append([label for label in labels if self._random.random() < 0.9])
        if len(self._answered) > _LABEL_TICKS and (due := self._answered.popleft()):
            self._client.learn_many(due)
            self._mishap(due[0][key], due[0][SPEC.label])

    def _mishap(self, ticket: str, team: str) -> None:
        match self._random.randrange(25):
            case 0:
                self._client.label(ticket, team)
            case 1:
                self._client.label(ticket, "billing" if team == "sales" else "sales")
            case 2:
                self._client.forget(ticket)
            case 3:
                self._client.learn({"account_days": "a while"}, team)

    def _check_model(self) -> str:
        spec = read_meta(self._store).spec
        if (spec.label, [*spec.features]) != (SPEC.label, [*SPEC.features]) or not spec.id_field:
            raise SpecError(
                f"the model {self._store.model} is not the sample one (deploy/model.toml), "
                "and generated tickets would spoil it"
            )
        return spec.id_field
