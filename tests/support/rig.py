"""One model with real workers, which a test steps by hand or runs on threads."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import redis

from tallybayes import Client, NoSuchModel, Spec, Unavailable
from tallybayes.data.schema import Schema
from tallybayes.encoders import ENCODERS
from tallybayes.factory import new_classifier
from tallybayes.store import catalog, streams
from tallybayes.store.connection import Transport
from tallybayes.store.database import Database, Store
from tallybayes.store.replica import Replica
from tallybayes.store.status import ModelStatus
from tallybayes.store.streams import Backlog
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.scheduler import Scheduler
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning


def until(condition, seconds=30):
    """Wait for a condition to give something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(Unavailable, redis.ConnectionError, redis.TimeoutError):
            if found := condition():
                return found
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


def entry_at(offset_ms):
    """An entry id for that long from now."""
    return f"{int(time.time() * 1000) + offset_ms}-0"


def as_spec(spec):
    return spec if isinstance(spec, Spec) else Spec.of({"label": "y", **spec})


def clean_run(spec, rows):
    """A classifier that has learned those rows in process."""
    spec = as_spec(spec)
    classifier = new_classifier(spec)
    parsed = Schema(spec, labelled=True, embed=ENCODERS.embed).parse(list(rows))
    assert not parsed.rejected
    classifier.learn(parsed.batch)
    return classifier


def spelt(tally):
    """A tally's counts by table, value and class. A value that has no spelling shows its key."""
    return {
        (table, cells.spellings.get(key, key), cells.labels[at]): n
        for table, cells in tally.counts.items()
        for key, at, n in zip(
            cells.keys.tolist(), cells.classes.tolist(), cells.amounts.tolist(), strict=True
        )
    }


def assert_same_counters(ours, theirs):
    ours, theirs = ours.dump(), theirs.dump()
    assert ours.classes == theirs.classes
    assert ours.counts == theirs.counts
    for table, cells in theirs.counts.items():  # a migrated model can also spell pairs of words
        assert cells.spellings.items() <= ours.counts[table].spellings.items()
    assert ours.moments.keys() == theirs.moments.keys()
    for band, (n, mean, m2) in theirs.moments.items():
        assert ours.moments[band].n == n
        assert ours.moments[band].mean == pytest.approx(mean, rel=1e-9, abs=1e-12)
        assert ours.moments[band].m2 == pytest.approx(m2, rel=1e-7, abs=1e-9 * mean * mean)


# For stepping by hand: maintenance at every step, and nothing waits to be tried again.
EAGER = Tuning(
    maintenance_s=0,
    maintenance_per_s=1e9,
    poll_s=0,
    first_backoff_s=0,
    first_pause_s=0,
    load_slice_s=60,
)


class Worker(Scheduler):
    """A scheduler, with short ways to what it holds for its first model."""

    def run(self, stop, drain=False):
        """It can be stepped or run again afterwards."""
        super().run(stop, drain)
        for model in self.models.values():
            model.reset()
            model.buffer.is_closed = False
        self._wake(*self.models.values())
        self._visit_at = 0.0

    @property
    def model(self):
        return next(iter(self.models.values()))

    @property
    def meters(self):
        return self.model.meters


class Rig:
    def __init__(self, url, model, spec=None, tuning=None, **settings):
        self.url, self.model = url, model
        self.tuning = replace(EAGER, **tuning or {})
        self.settings = Settings.load(**settings)
        self.store = Store.open(url, model)
        self.client = Client(url, model)
        self._links = [self.store.database]
        self._tokens = 0
        if spec:
            self.create(spec)
        self.trainer, self.predictor = self.worker(Trainer), self.worker(Predictor)

    def create(self, spec):
        self.spec = catalog.create(self.store, as_spec(spec))[0]

    def worker(self, role, transport=Transport, tuning=None, models=(), **settings):
        database = Database(self.url, transport=transport, patience_s=0)
        self._links.append(database)
        tuning, settings = (
            replace(self.tuning, **tuning or {}),
            self.settings.model_copy(update=settings),
        )
        selection = Selection(models or [self.model])
        return Worker(role, database, selection, settings, tuning)

    def close(self):
        with suppress(NoSuchModel, Unavailable):
            catalog.delete(self.store)
        self.disconnect()

    def disconnect(self):
        self.client.close()
        for link in self._links:
            link.close()

    def call(self, command, key, *arguments):
        return self.store.link.call(command, self.store.key(key), *arguments)

    def add(self, stream, *fields, entry="*", **named):
        flat = [item for pair in named.items() for item in pair]
        return self.call("XADD", stream, entry, *fields, *flat)

    def send(self, *payloads):
        """One event entry for each payload, as JSON."""
        key = self.store.key("events")
        self.store.link.pipeline([("XADD", key, "*", "_json", json.dumps(p)) for p in payloads])

    def learn(self, *payloads):
        self.send(*payloads)
        self.drain()

    def drain(self, worker=None):
        worker = worker or self.trainer
        deadline = time.monotonic() + 60
        while worker.step() or Backlog.read(self.store, worker.model.stream).oldest:
            assert time.monotonic() < deadline
            assert not worker.model.paused

    def ask_raw(self, *fields, **named):
        self._tokens += 1
        self.add("requests", "_reply", f"t{self._tokens}", *fields, **named)
        self.drain(self.predictor)
        return self.call("LPOP", f"reply:t{self._tokens}")

    def ask(self, payload, **named):
        reply = self.ask_raw(_json=json.dumps(payload), **named)
        return json.loads(reply, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    @property
    def status(self):
        return ModelStatus.read(self.store).to_dict()

    @property
    def letters(self):
        return list(streams.dead_letters(self.store))

    @property
    def stored(self):
        """A classifier loaded afresh from Redis."""
        return Replica.load(self.store).classifier

    def assert_holds(self, rows):
        assert_same_counters(self.stored, clean_run(self.spec, rows))

    @property
    def queue(self):
        return [row["id"] for row in self.client.review(1000)["rows"]]

    def assert_queue_follows_records(self):
        expected = set()
        for id in map(bytes.decode, self.call("HKEYS", "served")):
            found = self.client.get(id)
            answer = found["answer"] or {"status": "ok", "audit": False}
            is_reopened = self.call("HGET", "served", id).split(b" ")[0].endswith(b",r")
            if not found["label"] and (answer["status"] != "ok" or answer["audit"] or is_reopened):
                expected.add(id)
        assert sorted(self.queue) == sorted(expected)

    @contextmanager
    def running(self, *workers):
        stop = threading.Event()
        workers = workers or (self.trainer, self.predictor)
        threads = [threading.Thread(target=worker.run, args=[stop]) for worker in workers]
        for thread in threads:
            thread.start()
        try:
            yield self.client
        finally:
            stop.set()
            for thread in threads:
                thread.join()
