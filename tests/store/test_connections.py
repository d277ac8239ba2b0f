"""Redis's error replies and the URL's options, as every supported redis-py hands them over."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.data import COLOR, T
from support.rig import Rig, until
from support.topologies import admin, producer_url, start_cluster
from tallybayes import AsyncClient, Client, NoSuchModel, SetupError, Timeout, Unavailable
from tallybayes.store.database import Database, read_info
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.local_redis import free_port
from tallybayes_worker.runtime.scheduler import Scheduler
from tallybayes_worker.runtime.selection import Selection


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


@pytest.fixture
def tls_server(start_redis, tmp_path):
    """Gives its TLS port and its certificate, which names only 127.0.0.1."""
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    start_redis(
        *("--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", str(certificate), "--tls-key-file", str(key)),
    )
    return port, certificate


def test_a_certificate_must_name_the_host(tls_server):
    port, certificate = tls_server
    url = f"rediss://localhost:{port}?ssl_ca_certs={certificate}"
    for learn in (
        lambda u: Client(u, "m").learn(T[0]),
        lambda u: asyncio.run(learn_async(u, T[0])),
    ):
        with pytest.raises(SetupError, match=r"not trusted.*mismatch"):
            learn(url)
        learn(url.replace("localhost", "127.0.0.1"))
        learn(f"{url}&ssl_check_hostname=false")
        learn(f"{url}&ssl_cert_reqs=none")


@pytest.mark.parametrize(
    ("option", "name"),
    [
        *((f"ssl_{option}", "absent") for option in ("ca_certs", "ca_path", "certfile", "keyfile")),
        ("ssl_ca_certs", "junk"),
        ("ssl_certfile", "junk"),
    ],
)
def test_a_bad_tls_file_is_no_outage(tmp_path, option, name):
    (tmp_path / "junk").write_text("no certificate")
    with pytest.raises(SetupError, match=f"{option}: .*{name} cannot be used"):
        Client(f"rediss://127.0.0.1:{free_port()}?{option}={tmp_path / name}", "m")


def test_a_sentinel_that_names_a_replica_is_passed_over(start_redis, tmp_path):
    primary, sentinels = start_redis("--repl-diskless-sync-delay", "0"), []
    replica = start_redis("--replicaof", "127.0.0.1", str(primary.port))
    until(lambda: admin(replica).info()["master_link_status"] == "up")
    for named in (replica, primary):
        config = tmp_path / f"{named.port}.conf"
        config.write_text(f"sentinel monitor main 127.0.0.1 {named.port} 2\n")
        sentinels.append(f"127.0.0.1:{start_redis(str(config), '--sentinel').port}")
        producer_url(named)
    start = "redis+sentinel://producer:PASSWORD@"
    with pytest.raises(Unavailable, match=f"{replica.port}, which is a replica"):
        Client(f"{start}{sentinels[0]}/main", "tickets").learn(T[0])
    Client(f"{start}{','.join(sentinels)}/main", "tickets").learn(T[0])
    assert Rig(primary.url, "tickets").call("XLEN", "events") == 1


@pytest.mark.faults
def test_a_plain_url_to_a_cluster_says_what_to_write(start_redis):
    url, nodes = start_cluster(start_redis)
    holder = Database(url).address.locate("m")
    other = next(node for node in nodes if node.port != holder[1])
    with pytest.raises(SetupError, match=r"redis\+cluster://"):
        Client(other.url, "m").learn(T[0])
    with pytest.raises(SetupError, match=r"redis\+cluster://"):
        asyncio.run(learn_async(other.url, T[0]))
