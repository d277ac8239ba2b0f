"""How long one answer takes, at rest and beside a busy trainer; and what an idle worker costs."""

import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np

from bench.data import Data
from bench.report import print_table, timed
from bench.service import COMMAND, Live, Service, cpu_seconds, until
from tallybayes import Client
from tallybayes.store.streams import Backlog

_CALLS = 2000


def run(service: Service, table: Data, text: Data, runs: int) -> None:
    with service.model(table.spec(), "serve") as live:
        live.client.learn_many(table.frame)
        live.client.wait()
        ask = asker(live, table)
        pairs = [(percentiles(service.redis.ping), percentiles(ask)) for _ in range(runs)]
        ping, ours = np.median(pairs, axis=0)
        rows = [("one redis-py PING", *_ms(ping)), ("`Client.predict`", *_ms(ours))]
        rows.append(("ratio", *(f"{ratio:.1f}" for ratio in ours / ping)))
        time.sleep(2)
        before, seconds = cpu_seconds(live.workers[0]), timed(lambda: time.sleep(10))
        idle = (cpu_seconds(live.workers[0]) - before) / seconds

    with service.model(table.spec(adaptive=True), "serve") as live:
        live.client.learn_many(table.frame.head(10_000))
        live.client.wait()
        found = np.median([percentiles(asker(live, table), 300) for _ in range(runs)], axis=0)
        rows.append(("`Client.predict`, adaptive", *_ms(found)))

    for data, spec in (table, table.spec()), (text, text.text_spec()):
        for commands in ["serve"], ["trainer", "predictor"]:
            with service.model(spec, *commands) as live, flat_out(live, data):
                found = np.median(
                    [percentiles(asker(live, data), 300, 0.003) for _ in range(runs)], axis=0
                )
            rows.append(
                (f"{data.name} learned flat out, `{'` and `'.join(commands)}`", *_ms(found))
            )
    print_table("Latency", ["one call", "median", "p99"], rows)

    def show_help() -> None:
        subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)

    helps = statistics.median(timed(show_help) for _ in range(2 * runs))
    print(f"\nAn idle `serve` uses {idle:.2%} of a core. `tallybayes --help` takes {helps:.2f} s.")


def asker(live: Live, data: Data) -> Callable[[], object]:
    questions = cycle(data.features.head(_CALLS).to_dict("records"))
    return lambda: live.client.predict(next(questions))


def percentiles(call: Callable[[], object], calls: int = _CALLS, pause: float = 0) -> np.ndarray:
    """The median and p99. A random pause keeps calls from falling into step with the trainer."""
    seconds = []
    for wait in np.random.default_rng(0).uniform(0, 2 * pause, calls).tolist():
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
        if wait:
            time.sleep(wait)
    return np.percentile(seconds, [50, 99])


@contextmanager
def flat_out(live: Live, data: Data) -> Iterator[None]:
    """Keep a backlog in front of the trainer, from another process, for at most two minutes."""
    producer = multiprocessing.Process(target=_produce, args=(live.url, live.name, data.frame))
    producer.start()
    try:
        until(lambda: Backlog.read(live.store, "events").unread)
        yield
    finally:
        producer.terminate()
        producer.join()


def _produce(url: str, model: str, frame: Any) -> None:
    client, deadline = Client(url, model, max_backlog=100_000), time.monotonic() + 120
    while time.monotonic() < deadline:
        client.learn_many(frame)


def _ms(seconds: np.ndarray) -> list[str]:
    return [f"{value * 1000:.3g} ms" for value in seconds]
