"""Generated support tickets, and traffic made of them. Nothing here is real data."""

import csv
import io
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from tallybayes.client.clients import Client
from tallybayes.errors import PublishError, SpecError, Timeout
from tallybayes.spec import Spec
from tallybayes.store.database import Store, read_meta
from tallybayes_worker.runtime.faults import OUTAGES, Backoff, OutageLog

SPEC = Spec.of(
    {
        "label": "team",
        "features": {
            "subject": "text",
            "channel": "categorical",
            "plan": "categorical",
            "account_days": "gaussian",
        },
    }
)

ROWS = 2000
Act = tuple[str, list[dict[str, Any]]]  # a caption, and the rows to learn under it

_DRIFT_AT = 0.4  # of the run
_SLOW_ROWS = 2000  # after the drift, spread over the rest of the run
_TICK_S = 0.2  # of the feed
_LABEL_TICKS = 5  # how late its labels come


class _Team(NamedTuple):
    share: int
    complaints: str  # separated by bars; {} stands for one of the things
    things: str
    channels: tuple[int, int, int]
    plans: tuple[int, int, int]
    account_days: int  # the mean


_CHANNELS, _PLANS = ("email", "chat", "phone"), ("free", "team", "enterprise")
_TEAMS = {
    "billing": _Team(
        30,
        "charged twice for the {}|wrong amount on the {}|refund the {}|where is the {}"
        "|VAT is missing from the {}|card declined for the {}",
        "invoice|receipt|renewal|last payment|subscription|yearly plan",
        (6, 2, 2),
        (1, 5, 4),
        400,
    ),
    "accounts": _Team(
        28,
        "cannot log in after changing my {}|forgot my {}|locked out, {} not accepted"
        "|how do I reset the {}|someone else has my {}|never got the {}",
        "password|email address|two-factor code|user name|sign-in link|invitation",
        (3, 6, 1),
        (5, 4, 1),
        300,
    ),
    "engineering": _Team(
        27,
        "the {} is very slow|error 500 from the {}|the {} crashes|data lost in the {}"
        "|timeouts in the {}|the {} shows a blank page",
        "API|dashboard|mobile app|export|search|sync",
        (3, 4, 3),
        (3, 3, 4),
        500,
    ),
    "sales": _Team(
        15,
        "quote for {}|is there a discount on {}|we would like {}|what is the price of {}"
        "|can we try {}|a call about {}",
        "more seats|the enterprise plan|a yearly plan|an upgrade|priority support|more storage",
        (5, 1, 4),
        (6, 3, 1),
        90,
    ),
}
_VAGUE = ("question about the {}", "problem with the {}", "help with the {}", "about the {}")
_ANY_THING = ("account", "subscription", "plan", "new version", "email you sent")
_OPENINGS = ("", "", "", "urgent: ", "hi, ", "again: ")
_ENDINGS = ("", "", "", " since Monday", " today", ", please help")
_SWAPPED = {"accounts": "engineering", "engineering": "accounts"}


class Tickets:
    """An endless stream. A drift is a reorganisation, in which two teams swap their work."""

    def __init__(self, seed: int = 0) -> None:
        self._chance, self._swapped = random.Random(seed), False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for team, ticket in _tickets(self._chance):
            ticket["account_days"] = max(round(self._chance.gauss(team.account_days, 150)), 0)
            if self._chance.random() < 0.05:
                ticket["plan"] = None
            label = ticket.pop("team")
            yield ticket | {"team": _SWAPPED.get(label, label) if self._swapped else label}

    def reorganise(self) -> None:
        self._swapped = not self._swapped


def sample_csv() -> str:
    """The file that the README and the tutorial start from. It is the same at every call."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["ticket", "subject", "channel", "plan", "team"])
    for number, (_, ticket) in enumerate(islice(_tickets(random.Random(0)), ROWS), 1):
        writer.writerow([f"T{number}", *ticket.values()])
    return out.getvalue()


def _tickets(chance: random.Random) -> Iterator[tuple[_Team, dict[str, Any]]]:
    """Each with the team that it is meant for. A few are labelled with another."""
    while True:
        (name,) = chance.choices(list(_TEAMS), [team.share for team in _TEAMS.values()])
        team = _TEAMS[name]
        (channel,) = chance.choices(_CHANNELS, team.channels)
        (plan,) = chance.choices(_PLANS, team.plans)
        label = chance.choice(list(_TEAMS)) if chance.random() < 0.02 else name
        subject = _subject(chance, team)
        yield team, {"subject": subject, "channel": channel, "plan": plan, "team": label}


def _subject(chance: random.Random, team: _Team) -> str:
    """Some tickets are too vague for anyone to route by their words."""
    if chance.random() < 0.2:
        text = chance.choice(_VAGUE).format(chance.choice(_ANY_THING))
    else:
        complaint = chance.choice(team.complaints.split("|"))
        text = complaint.format(chance.choice(team.things.split("|")))
    return chance.choice(_OPENINGS) + text + chance.choice(_ENDINGS)


def generated(seconds: float) -> Iterator[Act]:
    """Flat out at first; then a drift, slowed down so that the recovery can be seen."""
    tickets, started, sent = Tickets(), time.monotonic(), 0
    while not sent or time.monotonic() < started + _DRIFT_AT * seconds:
        yield "learning at full speed", list(islice(tickets, 2000))
        sent += 2000
    # Even on a slow machine, the rows before the drift outnumber those after it.
    slow_rows = min(_SLOW_ROWS, 2 * sent // 3)
    tickets.reorganise()
    drifted, steps = time.monotonic(), 25
    for step in range(steps):
        pace = (started + 0.9 * seconds - drifted) / steps
        time.sleep(max(drifted + step * pace - time.monotonic(), 0))
        rows = list(islice(tickets, slow_rows // steps))
        yield "drift: the teams have swapped work (slowed down)", rows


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
        backoff, outages, started, drifts = Backoff(), OutageLog(), time.monotonic(), 0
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
