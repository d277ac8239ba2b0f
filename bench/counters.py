"""Packed counters: real text beside River, the room that it takes, and a large model."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from bench import data as generate
from bench import peers
from bench.data import Data
from bench.report import medians, print_table, timed
from bench.service import Live, Service, megabytes, until
from bench.throughput import draining
from tallybayes import Spec
from tallybayes.snapshot.parts import REPLICATED
from tallybayes.store.replica import Replica

_SETTLED_S = 3.5  # for a trainer to fold its log, and trim it


def run(service: Service, texts: list[Data], runs: int) -> None:
    header = ["text", "rows a second", "River", "ratio", "with equal weights", "MB in Redis"]
    rows = (_beside_river(service, data.shuffled().last_feature(), runs) for data in texts)
    print_table("Weighted text through Redis", header, rows)
    print_table("The longest hold on Redis", ["work", "ms"], _holds(service))
    _large_model(service)


def _beside_river(service: Service, data: Data, runs: int) -> list[str]:
    with ExitStack() as stack:
        lives = {
            weights: stack.enter_context(
                service.model(data.spec("text", weights=weights), "trainer")
            )
            for weights in ("learned", "equal")
        }
        trials = {
            name: draining(live, data, partial(live.send_each, data.rows))
            for name, live in lives.items()
        }
        peer = peers.river_text(data)
        rates = medians(trials | {"River": lambda: len(data.frame) / timed(peer)}, runs)
        size = _stored_megabytes(service, lives["learned"])
    ratios = (f"{rates[name] / rates['River']:.1f}" for name in lives)
    return [data.name, f"{rates['learned']:,.0f}", f"{rates['River']:,.0f}", *ratios, f"{size:.1f}"]


def _stored_megabytes(service: Service, live: Live) -> float:
    """The counters with their log, and without the input streams."""
    time.sleep(_SETTLED_S)
    seen = None
    while seen != (seen := live.store.link.call("ZRANGE", live.store.key("segments"), 0, 0)):
        time.sleep(_SETTLED_S)  # a large model's fold is still under way
    keys = live.store.keys(*REPLICATED, "changes")
    return sum(service.redis.memory_usage(key, samples=0) or 0 for key in keys) / 1e6


def _longest_ms(service: Service, work: Callable[[], object]) -> float:
    """Of any script or read, by the slow log. A producer's own XADD is not ours."""
    until(lambda: not service.redis.info()["aof_rewrite_in_progress"])
    service.redis.config_set("slowlog-log-slower-than", 500)
    service.redis.config_set("slowlog-max-len", 10_000)
    service.redis.slowlog_reset()
    work()
    return max((entry["duration"] for entry in service.redis.slowlog_get(10_000)), default=0) / 1000


def _holds(service: Service) -> Iterator[tuple[str, str]]:
    chance = random.Random(0)

    def text(words: int) -> str:
        return " ".join(f"w{chance.randrange(10**6)}" for _ in range(words))

    def measure(features: object, rows: list[dict[str, object]], late: bool = False) -> str:
        spec = Spec.of(
            {"label": "y", "id_field": "id", "history": "1d", "features": {"x": features}}
        )
        rows = [row | {"id": at, "y": f"c{at % 400}"} for at, row in enumerate(rows)]
        with service.model(spec, "trainer") as live:

            def work() -> None:
                if late:  # the labels are deferred until the predictor starts
                    live.send_each(rows, stream="requests")
                    live.client.learn_many([{"id": row["id"], "y": row["y"]} for row in rows])
                    until(lambda: live.status["deferred"] == len(rows), pause=0.05)
                    live.start("predictor")
                else:
                    live.send_each([rows])
                until(lambda: live.status["events"] == len(rows), pause=0.05)
                time.sleep(_SETTLED_S)

            return f"{_longest_ms(service, work):.0f}"

    long_texts = [{"x": text(600)} for _ in range(200)]
    yield "200 deferred labels of 600 words", measure("text", long_texts, late=True)
    vectors = [{"x": chance.randbytes(4096).hex()} for _ in range(400)]
    vectors = [{"x": [byte - 127 for byte in bytes.fromhex(v["x"])]} for v in vectors]
    kind = {"kind": "vector", "dimensions": 4096}
    yield "400 vectors of 4,096 numbers in 400 classes", measure(kind, vectors)
    full = [{"x": text(9)} for _ in range(80_000)]
    yield "one entry of 80,000 texts with ids, near 8 MiB", measure("text", full)


def _large_model(service: Service) -> None:
    data = generate.messages(70_000, 900_000, classes=100, skew=0, length=160)
    with service.model(data.text_spec(weights="equal"), "trainer") as live:
        live.client.learn_many(data.frame)
        live.client.wait()
        size = _stored_megabytes(service, live)
        live.stop()
        loads = list[float]()
        held = _longest_ms(
            service, lambda: loads.extend(timed(lambda: Replica.load(live.store)) for _ in range(3))
        )
        live.spawn("predictor")
        live.client.predict(["w1 w2"])
        cells, peak = live.status["cells"], megabytes(live.workers[0], "VmHWM")
    print(
        f"\nA text model of {cells:,} counters takes {size:.0f} MB in Redis. It loads in "
        f"{sorted(loads)[1]:.1f} s, which holds Redis for at most {held:.0f} ms, and a predictor "
        f"peaks at {peak:.0f} MB."
    )
