"""One scrape for many models: an overview of each, and the details of a few."""

import re
from collections import Counter
from pathlib import Path

import pytest

from support.data import COLOR, T
from support.rig import EAGER, Rig, until
from tallybayes import Client
from tallybayes.store.database import Database
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.metrics import WorkerCollector
from tallybayes_worker.runtime.local_redis import free_port
from tallybayes_worker.runtime.scheduler import Scheduler
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings

OVERVIEW_SERIES = 40  # at most, for each model without details

ALERTS = (Path(__file__).parents[2] / "deploy/prometheus/alerts.yml").read_text()
SPEC = {"label": "y", **COLOR, "id_field": "id", "precision": 0.9, "audit": 0.1}


class Fleet:
    def __init__(self, url, wanted):
        self.url, self.client, selection = url, Client(url, "any"), Selection(wanted)
        self.workers = [
            Scheduler(role, Database(url), selection, Settings.load(), EAGER)
            for role in (Trainer, Predictor)
        ]
        self.find_all = lambda: selection.find_all(self.workers[0].database)
        self.collector = WorkerCollector(self.workers, most_detailed=2)

    def teach(self, name, rows=T):
        model = self.client.for_model(name)
        before = model.status()["events"]
        model.learn_many(rows)
        until(lambda: [self.step(), model.status()["events"] > before][-1])

    def step(self):
        for worker in self.workers:
            worker.step()

    def scrape(self):
        """Values by model, name and other labels."""
        return {
            (s.labels.get("model"), s.name.removeprefix("tallybayes_"), *others): s.value
            for family in self.collector.collect()
            for s in family.samples
            for others in [[value for key, value in s.labels.items() if key != "model"]]
        }

    def detailed(self):
        return {key[0] for key, value in self.scrape().items() if key[1] == "detailed" and value}


@pytest.fixture
def fleet(start_redis):
    fleet = Fleet(start_redis().url, ["t*", "named"])
    for name in ("named", "t1", "t2", "t3", "other"):
        fleet.client.for_model(name).create(SPEC)
    fleet.client.for_model("typo").learn(T[0])
    fleet.find_all()
    fleet.step()
    return fleet


def test_every_model_has_what_the_alerts_need_within_the_bound(fleet):
    fleet.teach("t1", [*T * 50, {"color": "no label"}])
    fleet.teach("t2", T * 2)
    found = fleet.scrape()
    sizes = Counter(key[0] for key in found)
    assert sizes.keys() == {None, "named", "t1", "t2", "t3"}
    assert max(sizes["t1"], sizes["t3"]) <= OVERVIEW_SERIES < min(sizes["t2"], sizes["named"])
    names = {key[1] for key in found if key[0] in ("t1", None)}
    assert set(re.findall(r"tallybayes_(\w+)", ALERTS)) <= names
    expected = {
        ("t1", "model_events"): 200,
        ("t1", "events_total", "rejected"): 1,
        ("t1", "request_seconds_bucket", "0.25"): 0,
        ("t2", "model_events"): 8,
        ("t3", "workers", "trainer"): 1,
        (None, "redis_up"): 1,
        (None, "pattern_models", "t*"): 3,
        (None, "streams_without_model"): 1,
        (None, "loaded_replicas", "predictor"): 0,
        (None, "loaded_replicas", "trainer"): 2,
    }
    assert {key: found[key] for key in expected} == expected
    assert found[None, "loaded_replica_bytes", "trainer"] > 0
    assert ("named", "discovered") not in found


def test_a_model_in_use_keeps_its_details_until_it_goes(fleet):
    fleet.teach("t2")
    assert fleet.detailed() == {"named", "t2"}
    fleet.teach("t3")
    assert fleet.detailed() == {"named", "t2"}
    fleet.client.for_model("t2").delete()
    fleet.find_all()
    fleet.step()
    assert fleet.detailed() == {"named", "t3"}
    assert not any(key[0] == "t2" for key in fleet.scrape())


def test_a_broken_model_shows_as_paused_and_costs_the_others_nothing(fleet):
    Rig(fleet.url, "t1").call("HSET", "meta", "spec", "{", "revision", "new")
    fleet.teach("t2")
    found = fleet.scrape()
    assert [found[name, "paused", "trainer"] for name in ("t1", "t2")] == [1, 0]
    assert (found["t1", "redis_up"], found["t2", "model_events"]) == (1, 4)


def test_deferred_events_are_counted(fleet):
    rig = Rig(fleet.url, "t1")
    rig.add("requests", id="a", color="red")
    rig.client.label("a", "A")
    until(lambda: [fleet.workers[0].step(), rig.status["deferred"]][-1])
    assert fleet.scrape()["t1", "deferred_events"] == 1


def test_a_worker_that_has_found_no_model_still_says_that_redis_is_down():
    assert Fleet(f"redis://127.0.0.1:{free_port()}", ["*"]).scrape()[None, "redis_up"] == 0
