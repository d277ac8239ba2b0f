"""The demo's run: real workers on a throw-away server, and rows streamed through them."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from tallybayes.client.sync import Client
from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import PREFIX, Store
from tallybayes.store.status import ModelStatus
from tallybayes_worker.demo.tickets import Tickets
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime import process
from tallybayes_worker.runtime.scheduler import Selection
from tallybayes_worker.runtime.settings import Settings

Rows = list[dict[str, Any]]

_DRIFT_AT = 0.4  # of the run
_SLOW_ROWS = 2000  # after the drift, spread over the rest of the run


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


def generated(seconds: float) -> Iterator[Act]:
    """Flat out at first; then a drift, slowed down so that the recovery can be seen."""
    tickets, started = Tickets(), time.monotonic()
    while True:
        yield Act("learning at full speed", list(islice(tickets, 2000)))
        if time.monotonic() > started + _DRIFT_AT * seconds:
            break
    tickets.reorganise()
    drifted, steps = time.monotonic(), 25
    for step in range(steps):
        pace = (started + 0.9 * seconds - drifted) / steps
        time.sleep(max(drifted + step * pace - time.monotonic(), 0))
        rows = list(islice(tickets, _SLOW_ROWS // steps))
        yield Act("drift: the teams have swapped work (slowed down)", rows)
