"""Real processes, killed; and real servers that restart, fill up, fail over and move slots."""

import asyncio
import json
import re
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support.data import COLOR, MIXED, T, mixed_rows
from support.rig import Rig, until
from support.topologies import admin, cluster, start_cluster, start_sentinel
from tallybayes import AsyncClient, Client, SetupError, Timeout, Unavailable
from tallybayes.store import catalog
from tallybayes_worker.runtime.local_redis import DURABLE, free_port

pytestmark = pytest.mark.faults

ROWS = mixed_rows(3000)
QUICK = {"TALLYBAYES_RECLAIM_AFTER": "0.3", "TALLYBAYES_BATCH": "20"}


@pytest.fixture
def work(spawn):
    def start(rig, command="serve", url=None):
        return spawn(command, rig.model, "--redis", url or rig.url, **QUICK)

    return start


def await_events(rig, count):
    until(lambda: rig.status["events"] >= count, 60)


def assert_learned(rig, rows):
    until(lambda: not rig.status["unread"] + rig.status["pending"], 60)
    rig.assert_holds(rows)
    assert (rig.status["scored"], rig.status["dead"]) == (len(rows), 0)

    def events():
        with suppress(Timeout):
            return rig.client.predict({"categorical": "v1"}, timeout=1).events

    assert until(events) == len(rows)


@pytest.fixture
def async_client():
    """Makes a way to call an `AsyncClient`, which keeps its connections from call to call."""
    with asyncio.Runner() as runner, ExitStack() as clients:

        def connect(url, model):
            client = AsyncClient(url, model, timeout=20)
            clients.callback(lambda: runner.run(client.close()))
            return lambda method, *arguments: runner.run(getattr(client, method)(*arguments))

        yield connect


def test_trainers_are_killed_or_stopped_in_mid_stream(real_rig, work):
    rig = real_rig(MIXED)
    rig.send(*ROWS)
    for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        trainer = work(rig, "trainer")
        await_events(rig, rig.status["events"] + 100)
        trainer.send_signal(how)
        assert trainer.wait(30) == (0 if how == signal.SIGTERM else -how)
    assert rig.status["events"] < len(ROWS)
    work(rig)
    assert_learned(rig, ROWS)


def test_a_frozen_trainer_wakes_after_a_takeover(real_rig, work):
    rig = real_rig(MIXED)
    rig.send(*ROWS[:2000])
    frozen = work(rig, "trainer")
    await_events(rig, 100)
    frozen.send_signal(signal.SIGSTOP)
    work(rig)
    await_events(rig, 2000)
    frozen.send_signal(signal.SIGCONT)
    assert frozen.end() == 0
    assert_learned(rig, ROWS[:2000])


def test_redis_is_killed_and_comes_back_from_its_aof(start_redis, work):
    server = start_redis(*DURABLE)
    rig = Rig(server.url, "m", MIXED)
    rig.send(*ROWS)
    worker = work(rig).await_log("is ready", 2)
    for outage in (1, 2):
        await_events(rig, 300 * outage)
        server.process.kill()
        worker.await_log("is waiting", 2 * outage)
        until(server.revive)
        worker.await_log("goes on", 2 * outage)
    assert_learned(rig, ROWS)
    assert worker.log.count("is waiting") == 4


def test_workers_start_first_and_follow_redis_back_in_time(start_redis, spawn):
    port = free_port()
    worker = spawn("serve", "m", "--redis", f"redis://127.0.0.1:{port}").await_log("is waiting")
    # These make the restart slow enough to answer LOADING.
    slow = "--key-load-delay", "50000", "--loading-process-events-interval-bytes", "1024"
    server = start_redis(*slow, "--rdbcompression", "no", port=port)
    rig = Rig(server.url, "m", MIXED)
    rig.send(ROWS[:100])
    assert_learned(rig, ROWS[:100])
    admin(server).save()
    rig.send(ROWS[100:200])
    assert_learned(rig, ROWS[:200])
    server.process.kill()
    until(server.revive)
    assert_learned(rig, ROWS[:100])
    assert worker.poll() is None
    assert admin(server).info("errorstats")["errorstat_LOADING"]["count"] > 0


def test_a_primary_is_read_only_for_a_while(start_redis, work):
    server = start_redis(*DURABLE)
    rig = Rig(server.url, "m", MIXED)
    rig.send(*ROWS[:1500])
    worker = work(rig)
    await_events(rig, 100)
    admin(server).replicaof("127.0.0.1", free_port())
    worker.await_log("is waiting", 2)
    with pytest.raises(Unavailable, match="READONLY") as refused:
        rig.client.learn(ROWS[0])
    assert not refused.value.in_doubt
    admin(server).replicaof("NO", "ONE")
    assert_learned(rig, ROWS[:1500])


def test_a_backlog_that_fills_redis_is_still_drained(start_redis):
    server = start_redis()
    rig = Rig(server.url, "m", COLOR, retain=0)
    rig.send(*[{**row, "padding": "x" * 4000} for row in T * 250])
    rig.add("requests", _reply="r", color="red")
    admin(server).config_set("maxmemory", admin(server).info()["used_memory"] - 2 * 10**6)
    with pytest.raises(Unavailable, match="OOM"):
        rig.client.learn(T[0])
    rig.drain(rig.predictor)
    assert json.loads(rig.call("LPOP", "reply:r"))["status"] == "untrained"
    with rig.running():
        until(lambda: rig.client.learn(T[0]) is None)
        await_events(rig, 1001)
    rig.assert_holds([*T * 250, T[0]])


def test_a_sentinel_failover(start_redis, work, async_client, tmp_path):
    url, primary, standby = start_sentinel(start_redis, tmp_path)
    rig = Rig(url, "m", MIXED)
    rig.send(*ROWS)
    assert rig.store.link.call("WAIT", 1, 4000) == 1
    worker = work(rig)
    await_events(rig, 200)
    call = async_client(url, "m")
    assert call("predict", ROWS[0]).events >= 200
    primary.process.kill()
    until(lambda: admin(standby).info()["role"] == "master")
    assert_learned(rig, ROWS)
    assert "goes on" in worker.log
    assert until(lambda: call("predict", ROWS[0])).events == len(ROWS)


def test_a_cluster_moves_the_slot_under_load(start_redis, work, async_client):
    url, nodes = start_cluster(start_redis)
    rig, *_ = [Rig(url, name, MIXED) for name in "abc"]
    assert catalog.scan_all(rig.store.database).models == {*"abc"}
    assert all(admin(node).dbsize() for node in nodes)
    rig.send(*ROWS[:2000])
    worker = work(rig)
    await_events(rig, 200)

    learner, asker = async_client(url, "a"), async_client(url, "a")
    assert min(call("predict", ROWS[0]).events for call in (learner, asker)) >= 200

    slot, (target, _, source) = cluster(nodes[0], "KEYSLOT", "a"), nodes
    cluster(target, "SETSLOT", slot, "IMPORTING", cluster(source, "MYID"))
    cluster(source, "SETSLOT", slot, "MIGRATING", cluster(target, "MYID"))
    while keys := cluster(source, "GETKEYSINSLOT", slot, 1):
        admin(source).migrate("127.0.0.1", target.port, keys, 0, 5000)
    for node in nodes:
        cluster(node, "SETSLOT", slot, "NODE", cluster(target, "MYID"))

    assert rig.client.learn_many(ROWS[2000:-1]) == 999
    learner("learn", ROWS[-1])
    assert_learned(rig, ROWS)
    assert asker("predict", ROWS[0]).events == len(ROWS)
    assert (worker.poll(), admin(source).dbsize()) == (None, 0)


def test_tls_and_the_documented_least_acls(start_redis, work, async_client, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    server = start_redis(
        *("--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", str(certificate), "--tls-key-file", str(key)),
    )
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    for rule in re.findall(r"^ACL SETUSER (.*(?:\n  .*)*)", manual, re.MULTILINE):
        admin(server).execute_command("ACL", "SETUSER", *rule.split())

    def url(user, query=f"?ssl_ca_certs={certificate}"):
        return f"rediss://{user}:PASSWORD@127.0.0.1:{port}{query}"

    rig = Rig(server.url, "tickets", {**COLOR, "id_field": "id", "max_ids": 1})
    worker = work(rig, url=url("worker"))
    with Client(url("producer"), "tickets", timeout=20) as client:
        client.learn_many([*T, {"color": "no label"}, {"id": "old", **T[0]}])
        client.wait()
        assert client.predict({"id": "x", "color": "blue"}).events == 5
        client.label("x", "B")
        client.wait()
        with pytest.raises(SetupError, match="NOPERM"):
            client._store.link.call("XADD", rig.store.key("changes"), "*", "a", "b")
    call = async_client(url("producer"), "tickets")
    call("learn_many", T)
    call("wait")
    assert call("predict", ["red"]).events == 10
    rig.assert_holds([*T, T[0], T[3], *T])
    assert worker.end() == 0
    assert [entry["username"] for entry in admin(server).acl_log()] == ["producer"]
    with pytest.raises(SetupError, match="not trusted"):
        Client(url("producer", ""), "tickets").learn(T[0])
    with pytest.raises(SetupError, match="not trusted"):
        async_client(url("producer", ""), "tickets")("learn", T[0])
