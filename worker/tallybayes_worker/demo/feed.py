"""Steady generated traffic that uses every part of the service, so that every panel moves."""

import random
import secrets
import threading
import time
from collections import deque
from itertools import count, islice
from typing import Any

from tallybayes.client.sync import Client
from tallybayes.errors import PublishError, SpecError, Timeout
from tallybayes.store.catalog import read_meta
from tallybayes.store.database import Store
from tallybayes_worker.demo.tickets import SPEC, Tickets
from tallybayes_worker.runtime.faults import OUTAGES, Backoff, OutageLog
from tallybayes_worker.runtime.settings import Clock

_TICK_S = 0.2
_LABEL_TICKS = 5  # how late labels come


class Feed:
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
