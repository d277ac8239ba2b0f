"""Redis's error replies and the URL's options, as every supported redis-py hands them over."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.data import COLOR, T
from support.rig import Rig
from tallybayes import AsyncClient, Client, NoSuchModel, Timeout, Unavailable
from tallybayes.store.database import Database
from tallybayes.store.streams import read_info
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.logs import log
from tallybayes_worker.runtime.scheduler import Scheduler, Selection


@pytest.fixture
def warnings(caplog):
    log.addHandler(caplog.handler)
    yield lambda: [record.getMessage() for record in caplog.records if record.levelno >= 30]
    log.removeHandler(caplog.handler)


def test_too_few_replicas_is_an_outage_that_passes(start_redis, warnings):
    rig = Rig(start_redis().url, "m", COLOR)
    rig.send(*T)
    rig.store.link.call("CONFIG", "SET", "min-replicas-to-write", 1)
    for learn in (rig.client.learn, lambda row: asyncio.run(learn_async(rig.url, row))):
        with pytest.raises(Unavailable, match="NOREPLICAS") as refused:
            learn(T[0])
        assert not refused.value.in_doubt
    rig.trainer.step()
    assert "is waiting" in warnings()[0]
    assert "NOREPLICAS" in warnings()[0]
    rig.store.link.call("CONFIG", "SET", "min-replicas-to-write", 0)
    rig.drain()
    rig.assert_holds(T)


async def learn_async(url, row):
    async with AsyncClient(url, "m") as client:
        await client.learn(row)


def test_a_missing_group_does_not_end_a_worker(real_rig):
    rig = real_rig(COLOR, tuning={"maintenance_s": 60})
    rig.learn(*T)
    rig.store.link.call("XGROUP", "DESTROY", rig.store.key("events"), "trainers")
    with pytest.raises(NoSuchModel):
        rig.store.link.run(rig.trainer.model.consumer.pending())
    rig.learn(T[0])
    rig.assert_holds([*T, T[0]])


@pytest.mark.parametrize("query", ["socket_timeout=0.2", "max_connections=1&timeout=3"])
def test_an_idle_worker_reports_no_outage_whatever_the_url_says(real_rig, warnings, query):
    rig = real_rig(COLOR)
    database = Database(f"{rig.url}?{query}")
    for role in (Trainer, Predictor):
        worker = Scheduler(role, database, Selection([rig.model]), rig.settings)
        while worker.step() or not worker.models[rig.model].is_caught_up:
            pass
        worker.step(0.3)
    assert warnings() == []


def test_a_short_socket_timeout_does_not_cut_a_wait_for_an_answer_short(real_rig):
    rig = real_rig(COLOR)
    url = f"{rig.url}?socket_timeout=0.1"

    async def ask():
        async with AsyncClient(url, rig.model) as client:
            await client.predict(["red"], timeout=0.25)

    with pytest.raises(Timeout, match="no predictor"):
        Client(url, rig.model).predict(["red"], timeout=0.25)
    with pytest.raises(Timeout, match="no predictor"):
        asyncio.run(ask())


def test_max_connections_makes_threads_take_turns(real_rig):
    rig = real_rig(COLOR)
    before = int(read_info(rig.store.link)["total_connections_received"])
    with Client(f"{rig.url}?max_connections=2", rig.model) as client, ThreadPoolExecutor(8) as pool:
        list(pool.map(client.learn, T * 50))
    assert int(read_info(rig.store.link)["total_connections_received"]) - before <= 2
    assert rig.call("XLEN", "events") == 200
