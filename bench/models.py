"""A thousand small models in one `serve`."""

import os
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench import data as generate
from bench.latency import asker, percentiles
from bench.report import print_table, timed
from bench.service import COMMAND, Live, Service, cpu_seconds, megabytes, until
from tallybayes import Client
from tallybayes.store import catalog
from tallybayes.store.streams import Backlog
from tallybayes_worker.runtime.local_redis import free_port

MODELS = 1000
_BACKLOG_EVENTS = 1_000_000
_IDLE_S = 20


def run(service: Service, runs: int, models: int = MODELS) -> None:
    table = generate.census(100)
    with (
        service.model(table.spec(), "serve") as alone,
        Client(alone.url, "any", timeout=60) as root,
    ):
        alone.client.learn_many(table.frame)
        tenants = [root.for_model(f"tenant-{n}") for n in range(1, models)]
        busy = Live(alone.url, "tenant-0", table.spec())
        for client in tenants:
            client.create(table.spec())
        with serving(service) as (worker, metrics):
            for client in [busy.client, *tenants]:
                client.learn_many(table.frame)
            for client in [busy.client, *tenants]:
                client.wait()
                client.predict(table.rows[0])
            memory = megabytes(worker)
            found = [
                [percentiles(asker(live, table), 1000)[0] for live in (busy, alone)]
                for _ in range(runs)
            ]
            shared, single = np.median(found, axis=0)
            alone.stop()
            scrape = statistics.median(timed(lambda: _fetch(metrics)) for _ in range(runs))
            idle = _idle_shares(worker, service)
            woken = statistics.median(
                timed(lambda c=c: c.predict(table.rows[0])) for c in tenants[:100]
            )
            connections = _connections(worker)
            p99 = _beside_a_backlog(busy, Live(alone.url, "tenant-1", table.spec()), table)
        for client in tenants:
            client.delete()
        catalog.delete(busy.store)
    print_table(
        f"{models:,} small models in one `serve`",
        ["", "measured"],
        [
            ("memory, after every model has answered once", f"{memory:.0f} MB"),
            ("connections to Redis", connections),
            ("idle CPU of the worker; of Redis", "{:.1%}; {:.1%} of a core".format(*idle)),
            (
                "median answer of a busy model; of one alone",
                f"{shared * 1000:.2f}; {single * 1000:.2f} ms: {shared / single:.2f} times",
            ),
            ("median answer of an idle model", f"{woken * 1000:.1f} ms"),
            (
                f"p99 answer, while another has {_BACKLOG_EVENTS:,} events to learn",
                f"{p99 * 1000:.0f} ms",
            ),
            ("one scrape", f"{scrape:.2f} s"),
        ],
    )


@contextmanager
def serving(service: Service) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    port = free_port()
    arguments = ["serve", "tenant-*", "--redis", service.server.url, "--metrics-port", str(port)]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as worker:
        try:
            yield worker, f"http://127.0.0.1:{port}/metrics"
        finally:
            worker.terminate()


def _fetch(url: str) -> bytes:
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).read()


def _idle_shares(worker: subprocess.Popen[bytes], service: Service) -> list[float]:
    time.sleep(3)
    processes = worker, service.server.process
    before, seconds = list(map(cpu_seconds, processes)), timed(lambda: time.sleep(_IDLE_S))
    return [
        (cpu_seconds(p) - earlier) / seconds for p, earlier in zip(processes, before, strict=True)
    ]


def _connections(worker: subprocess.Popen[bytes]) -> int:
    """Its sockets, less the one that listens for scrapes."""
    folder = f"/proc/{worker.pid}/fd"
    return sum(os.readlink(f"{folder}/{n}").startswith("socket:") for n in os.listdir(folder)) - 1  # noqa: PTH115, PTH208


def _beside_a_backlog(flooded: Live, asked: Live, table: generate.Data) -> float:
    """The events are held back until all are there, by making the model only then."""
    catalog.delete(flooded.store)
    flooded.send_each(table.rows * (_BACKLOG_EVENTS // len(table.rows)))
    catalog.create(flooded.store, flooded.spec)
    until(lambda: flooded.status["events"])
    ask, seconds = asker(asked, table), []
    while Backlog.read(flooded.store, "events").oldest:
        seconds += [percentiles(ask, 1, 0.003)[0] for _ in range(20)]
    return float(np.percentile(seconds, 99))
