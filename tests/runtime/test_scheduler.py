"""One scheduler for many models: finding them, loading them, and keeping them apart."""

import itertools
import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from support.data import COLOR, T
from support.rig import EAGER, Worker, as_spec, until
from tallybayes import Client, Timeout
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store
from tallybayes.store.status import ModelStatus
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.handle import LOADING
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning

QUICK = Tuning(
    block_s=0.02,
    idle_after_s=0.02,
    maintenance_s=0.1,
    discovery_s=0.02,
    scan_page_s=0.01,
    scan_rest_s=0.05,
    first_pause_s=0.02,
)
_prefixes = (f"many{n}" for n in itertools.count())


class Fleet:
    """Some models under a prefix of their own."""

    def __init__(self, url):
        self.url, self.prefix = url, next(_prefixes)
        self.database = Database(url, self.prefix)

    def create(self, name, spec=COLOR):
        catalog.create(store := Store(self.database, name), as_spec(spec))
        return store

    def client(self, name):
        return Client(self.url, name, prefix=self.prefix, timeout=20)

    def status(self, name):
        return ModelStatus.read(Store(self.database, name)).to_dict()

    def worker(self, role, selection, tuning=QUICK, **settings):
        database = Database(self.url, self.prefix, patience_s=0)
        return Worker(role, database, selection, Settings.load(**settings), tuning)

    @contextmanager
    def serving(self, *wanted, **settings):
        selection, stop = Selection(wanted), threading.Event()
        workers = [self.worker(role, selection, **settings) for role in (Trainer, Predictor)]
        loops = [worker.run for worker in workers]
        loops.append(partial(selection.keep_finding, self.database, QUICK))
        threads = [threading.Thread(target=loop, args=[stop]) for loop in loops]
        for thread in threads:
            thread.start()
        try:
            yield workers
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def teach_and_ask(self, name, rows=T):
        with self.client(name) as client:
            client.learn_many(rows)
            client.wait()
            return client.predict(["red"]).events


@pytest.fixture
def fleet(real_url):
    return Fleet(real_url)


@pytest.mark.faults
def test_each_model_keeps_its_own_counts(url):
    fleet = Fleet(url)
    for n in range(1, 6):
        fleet.create(f"tenant-{n}")
    with fleet.serving("tenant-*"):
        for turn in (1, 2):
            found = [fleet.teach_and_ask(f"tenant-{n}", T * n) for n in range(1, 6)]
            assert found == [4 * n * turn for n in range(1, 6)]
    assert {fleet.status(f"tenant-{n}")["trainers"] for n in range(1, 6)} == {0}


def test_models_are_noticed_as_they_come_and_go(fleet, caplog):
    fleet.create("other")
    kept = fleet.create("t-kept")
    with fleet.serving("t-*") as (trainer, predictor):
        until(lambda: fleet.status("t-kept")["predictors"])
        for _ in range(2):
            store = fleet.create("t-new")
            assert fleet.teach_and_ask("t-new") == 4
            catalog.delete(store)
            until(lambda: {*trainer.models, *predictor.models} == {"t-kept"})
            assert fleet.teach_and_ask(kept.model) > 0
    assert fleet.database.link("").call("KEYS", f"{fleet.prefix}:{{t-new}}*") == []
    assert caplog.text == ""


def test_the_scan_finds_what_the_registry_lacks_and_drops_what_is_gone(fleet, caplog):
    old, gone = fleet.create("old"), fleet.create("gone")
    old.link.call("SREM", f"{fleet.prefix}:models", "old")
    gone.link.call("UNLINK", *gone.keys("meta", "events", "requests"))
    fleet.client("misspelt").learn(T[0])
    with fleet.serving("*") as (trainer, _):
        assert fleet.teach_and_ask("old") == 4
        until(lambda: catalog.registered(fleet.database) == {"old"})
        until(lambda: trainer.selection.streams_without_model == {"misspelt"})
    assert "events wait for the model misspelt" in caplog.text


def test_a_replica_is_loaded_on_first_use_and_unloaded_when_idle(fleet):
    fleet.create("a"), fleet.create("b")
    with fleet.serving("a", "b", unload_after=0.1) as (_, predictor):
        for turn in (1, 2):
            assert fleet.teach_and_ask("a") == 4 * turn
            until(lambda: not predictor.models["a"].replica)
        assert [model.meters.loads for model in predictor.models.values()] == [2, 0]


def test_the_least_recently_used_replicas_go_past_the_memory_budget(fleet):
    for name in "abc":
        fleet.create(name)
    with fleet.serving(*"abc", replica_memory="1B") as (_, predictor):
        assert [fleet.teach_and_ask(name) for name in "abc"] == [4] * 3
        until(lambda: [name for name, m in predictor.models.items() if m.replica] == ["c"])


@pytest.mark.parametrize(("served", "most"), [(["a"], 100), (["a", "b"], 20)])
def test_batches_are_smaller_in_a_worker_of_several_models(fleet, served, most):
    store, _ = fleet.create("a"), fleet.create("b")
    store.link.pipeline([("XADD", store.key("events"), "*", "_json", '["red", "A"]')] * 500)
    trainer = fleet.worker(Trainer, Selection(served), replace(EAGER, shared_batch=20), batch=100)
    learned = [0]
    while learned[-1] < 500:
        trainer.step()
        learned.append(fleet.status("a")["events"])
    assert max(after - before for before, after in itertools.pairwise(learned)) == most


def test_others_are_answered_while_a_large_model_loads(fleet):
    large, small = fleet.create("large"), fleet.create("small")
    rows = [json.dumps({"color": n, "y": "A"}) for n in range(60)]
    large.link.pipeline([("XADD", large.key("events"), "*", "_json", row) for row in rows])
    trainer = fleet.worker(Trainer, Selection(["large"]), EAGER, batch=1)
    until(lambda: trainer.step() and fleet.status("large")["events"] == len(rows))
    tuning = replace(EAGER, load_slice_s=0)
    predictor = fleet.worker(Predictor, Selection(["large", "small"]), tuning)
    for store in (large, small):
        store.link.call("XADD", store.key("requests"), "*", "color", "red")
    while not small.link.call("EXISTS", small.key("predictions")):
        predictor.step()
    assert predictor.models["large"].state in LOADING


def test_a_backlog_in_one_model_does_not_starve_another(fleet):
    busy, quiet = fleet.create("busy"), fleet.create("quiet")
    for store, count in (busy, 2000), (quiet, 1):
        store.link.pipeline([("XADD", store.key("events"), "*", "color", "red", "y", "A")] * count)
    trainer = fleet.worker(Trainer, Selection(["busy", "quiet"]), EAGER, batch=10)
    until(trainer.step)
    assert (fleet.status("busy")["events"], fleet.status("quiet")["events"]) == (10, 1)


@pytest.mark.parametrize(
    ("damage", "repair", "reason"),
    [
        (("HSET", "meta", "format", 99), ("HSET", "meta", "format", 3), "format version 99"),
        (("RPUSH", "checkpoint", "x"), ("UNLINK", "checkpoint"), "WRONGTYPE"),
    ],
)
def test_a_broken_model_is_paused_and_the_rest_go_on(fleet, damage, repair, reason):
    broken = fleet.create("broken")
    fleet.create("sound")
    broken.link.call("XADD", broken.key("events"), "*", "color", "red", "y", "A")
    broken.link.call(damage[0], broken.key(damage[1]), *damage[2:])
    with fleet.serving("*") as (trainer, _):
        assert fleet.teach_and_ask("sound") == 4
        until(lambda: reason in str(broken.link.call("HVALS", broken.key("paused"))))
        broken.link.call(repair[0], broken.key(repair[1]), *repair[2:])
        assert fleet.teach_and_ask("broken") == 5
        until(lambda: not fleet.status("broken")["paused"])
    assert not trainer.models["broken"].paused


@pytest.mark.faults
def test_two_workers_share_the_models(fleet):
    names = [f"m{n}" for n in range(6)]
    for name in names:
        fleet.create(name, COLOR | {"id_field": "id"})
    with fleet.serving("*"), fleet.serving("m*"):
        for turn in range(1, 6):
            assert [fleet.teach_and_ask(name) for name in names] == [4 * turn] * 6


def test_a_model_outside_the_selection_is_left_alone(fleet):
    fleet.create("mine"), fleet.create("theirs")
    with fleet.serving("m*"), fleet.client("theirs") as client:
        assert fleet.teach_and_ask("mine") == 4
        with pytest.raises(Timeout, match="no predictor is running"):
            client.predict(["red"], timeout=0.05)


def test_draining_every_model(fleet):
    for name in "ab":
        fleet.create(name)
        fleet.client(name).learn_many(T)
    trainer = fleet.worker(Trainer, selection := Selection(["*"]))
    selection.find_all(fleet.database)
    trainer.run(threading.Event(), drain=True)
    assert [fleet.status(name)["events"] for name in "ab"] == [4, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "or --all"),
        (["a", "--all"], "or --all"),
        (["a b*"], "no pattern"),
        (["--all", "--spec", "f"], "none is"),
    ],
)
def test_a_selection_that_makes_no_sense(cli, arguments, cause):
    assert cause in cli("serve", *arguments).error
