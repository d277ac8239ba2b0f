"""Generated support tickets, and traffic made of them. Nothing here is real data."""

import csv
import io
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

from tallybayes.client.clients import Client
from tallybayes.errors import PublishError, SpecError, Timeout
from tallybayes.spec import Spec
from tallybayes.store.database import Store, read_meta
from tallybayes_worker.runtime.faults import OUTAGES, Backoff, OutageLog

Row = dict[str, Any]
Step = tuple[str, list[Row]]  # a caption, and the rows to learn under it

_KINDS = {"subject": "text", "channel": "categorical", "plan": "categorical"}
SPEC = Spec.of({"label": "team", "features": _KINDS | {"account_days": "gaussian"}})
ROWS = 2000

_DRIFT_AT = 0.4  # of the run
_SLOW_ROWS = 2000  # after the drift, spread over the rest of the run
_TICK_S = 0.2  # of the feed
_LABEL_TICKS = 5  # how late its labels come

# What differs between the teams. Channels and plans are given as weights.
_CHANNELS, _PLANS = ("email", "chat", "phone"), ("free", "team", "enterprise")
_SHARES = {"billing": 30, "accounts": 28, "engineering": 27, "sales": 15}
_ACCOUNT_DAYS = {"billing": 400, "accounts": 300, "engineering": 500, "sales": 90}  # the mean
_CHANNELS_AND_PLANS = {
    "billing": ((6, 2, 2), (1, 5, 4)),
    "accounts": ((3, 6, 1), (5, 4, 1)),
    "engineering": ((3, 4, 3), (3, 3, 4)),
    "sales": ((5, 1, 4), (6, 3, 1)),
}
_COMPLAINTS = {  # separated by bars; {} stands for one of the things
    "billing": "charged twice for the {}|wrong amount on the {}|refund the {}|where is the {}"
    "|VAT is missing from the {}|card declined for the {}",
    "accounts": "cannot log in after changing my {}|forgot my {}|locked out, {} not accepted"
    "|how do I reset the {}|someone else has my {}|never got the {}",
    "engineering": "the {} is very slow|error 500 from the {}|the {} crashes|data lost in the {}"
    "|timeouts in the {}|the {} shows a blank page",
    "sales": "quote for {}|is there a discount on {}|we would like {}|what is the price of {}"
    "|can we try {}|a call about {}",
    "vague": "question about the {}|problem with the {}|help with the {}|about the {}",
}
_THINGS = {
    "billing": "invoice|receipt|renewal|last payment|subscription|yearly plan",
    "accounts": "password|email address|two-factor code|user name|sign-in link|invitation",
    "engineering": "API|dashboard|mobile app|export|search|sync",
    "sales": "more seats|the enterprise plan|a yearly plan|an upgrade|priority support"
    "|more storage",
    "vague": "account|subscription|plan|new version|email you sent",
}
_OPENINGS = ("", "", "", "urgent: ", "hi, ", "again: ")
_ENDINGS = ("", "", "", " since Monday", " today", ", please help")
_SWAPPED = {"accounts": "engineering", "engineering": "accounts"}


def _ticket(chance: random.Random) -> tuple[str, Row]:
    """With the team that it is meant for. A few are labelled with another."""
    (team,) = chance.choices(list(_SHARES), list(_SHARES.values()))
    channels, plans = _CHANNELS_AND_PLANS[team]
    (channel,), (plan,) = chance.choices(_CHANNELS, channels), chance.choices(_PLANS, plans)
    label = chance.choice(list(_SHARES)) if chance.random() < 0.02 else team
    # Some tickets are too vague for anyone to route by their words.
    topic = "vague" if chance.random() < 0.2 else team
    complaint, thing = (chance.choice(words[topic].split("|")) for words in (_COMPLAINTS, _THINGS))
    subject = chance.choice(_OPENINGS) + complaint.format(thing) + chance.choice(_ENDINGS)
    return team, {"subject": subject, "channel": channel, "plan": plan, "team": label}


def sample_csv() -> str:
    """The file that the README and the tutorial start from. It is the same at every call."""
    out, chance = io.StringIO(), random.Random(0)
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["ticket", "subject", "channel", "plan", "team"])
    writer.writerows([f"T{n}", *_ticket(chance)[1].values()] for n in range(1, ROWS + 1))
    return out.getvalue()


class Tickets:
    """An endless supply. A drift is a reorganisation, in which two teams swap their work."""

    def __init__(self, seed: int = 0) -> None:
        self._chance, self.swapped = random.Random(seed), False

    def take(self, rows: int) -> list[Row]:
        return [self._next() for _ in range(rows)]

    def _next(self) -> Row:
        team, ticket = _ticket(self._chance)
        ticket["account_days"] = max(round(self._chance.gauss(_ACCOUNT_DAYS[team], 150)), 0)
        if self._chance.random() < 0.05:
            ticket["plan"] = None
        label = ticket.pop("team")
        return ticket | {"team": _SWAPPED.get(label, label) if self.swapped else label}


def generated(seconds: float) -> Iterator[Step]:
    """Flat out at first; then a drift, slowed down so that the recovery can be seen."""
    tickets, started, sent = Tickets(), time.monotonic(), 0
    while not sent or time.monotonic() < started + _DRIFT_AT * seconds:
        yield "learning at full speed", tickets.take(2000)
        sent += 2000
    # Even on a slow machine, the rows before the drift outnumber those after it.
    slow_rows = min(_SLOW_ROWS, 2 * sent // 3)
    tickets.swapped, drifted, steps = True, time.monotonic(), 25
    pace = (started + 0.9 * seconds - drifted) / steps
    for step in range(steps):
        time.sleep(max(drifted + step * pace - time.monotonic(), 0))
        yield "drift: the teams have swapped work (slowed down)", tickets.take(slow_rows // steps)


class Feed:
    """Steady generated traffic that uses every part of the service, so that every panel moves."""

    def __init__(self, store: Store, client: Client, rate: int) -> None:
        self._store, self._client, self._per_tick = store, client, max(round(rate * _TICK_S), 1)
        self._tickets, self._random = Tickets(seed=time.time_ns()), random.Random(0)
        self._ids = (f"{run}-{n}" for run in [secrets.token_hex(3)] for n in count())
        self._answered: deque[list[Row]] = deque()
        self._id_field = ""

    def run(self, stop: threading.Event, seconds: float, drift_every: float) -> None:
        backoff, outages, started = Backoff(), OutageLog(), time.monotonic()
        while not stop.is_set() and (elapsed := time.monotonic() - started) < seconds:
            self._tickets.swapped = elapsed // drift_every % 2 == 1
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
        tickets = [{**t, key: next(self._ids)} for t in self._tickets.take(self._per_tick)]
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
