"""How cost grows with the job, and what is left for Redis."""

import statistics
from collections.abc import Iterator

from bench import data as generate
from bench.data import Data
from bench.latency import asker, percentiles
from bench.report import medians, print_table
from bench.service import Service, cpu_seconds
from bench.throughput import learning
from tallybayes import Spec


def run(service: Service, table: Data, runs: int) -> None:
    header = ["ten times the", "from", "time to learn", "time of one answer"]
    print_table("Growth (generated data)", header, _growth(service, runs))
    header = ["form", "one trainer", "two trainers", "Redis CPU per event", "ceiling (estimate)"]
    print_table(f"Events a second: {table.name}", header, _ceiling(service, table, runs))
    _bytes_per_id(service, table)


def _growth(service: Service, runs: int) -> Iterator[tuple[str, ...]]:
    def cost(data: Data, spec: Spec) -> tuple[float, float]:
        with service.model(spec, "serve") as live:
            trial = learning(live, data, lambda: live.client.learn_many(data.frame))
            learn = len(data.frame) / statistics.median(trial() for _ in range(min(runs, 3)))
            ask = asker(live, data)

            def change_then_ask() -> float:
                live.client.learn(data.rows[0])
                live.client.wait()
                return percentiles(ask, 1)[0]

            return learn, statistics.median(change_then_ask() for _ in range(200))

    base = generate.census(50_000)
    small = cost(base, base.spec())
    for name, start, larger in [
        ("events", "50,000", generate.census(500_000)),
        ("features", "14", generate.census(50_000, copies=10)),
        ("classes", "2", generate.census(50_000, classes=20)),
    ]:
        yield name, start, *_factors(small, cost(larger, larger.spec()))
    few, many = (generate.messages(30_000, words, skew=0) for words in (20_000, 200_000))
    yield "vocabulary", "20,000", *_factors(*(cost(d, d.text_spec()) for d in (few, many)))


def _factors(small: tuple[float, float], large: tuple[float, float]) -> list[str]:
    return [f"× {after / before:.1f}" for before, after in zip(small, large, strict=True)]


def _ceiling(service: Service, table: Data, runs: int) -> Iterator[tuple[str, ...]]:
    with (
        service.model(table.spec(), "trainer") as one,
        service.model(table.spec(), "trainer", "trainer") as two,
    ):
        forms = {
            "one event per entry": lambda live: live.send_each(table.rows),
            "`learn_many`": lambda live: live.client.learn_many(table.frame),
        }
        for form, send in forms.items():

            def redis_cpu(send=send) -> float:
                one.reset()
                before = cpu_seconds(service.server.process)
                send(one)
                one.await_drained()
                return (cpu_seconds(service.server.process) - before) / len(table.frame)

            trials = {x.name: learning(x, table, lambda x=x, s=send: s(x)) for x in (one, two)}
            *rates, cpu = medians(trials | {"cpu": redis_cpu}, runs).values()
            yield form, *(f"{r:,.0f}" for r in rates), f"{cpu * 1e6:.2f} µs", f"{1 / cpu:,.0f}"


def _bytes_per_id(service: Service, table: Data) -> None:
    frame = table.frame.assign(id=[f"id-{n}" for n in range(len(table.frame))])
    with service.model(table.spec(id_field="id"), "serve") as live:

        def per_id() -> float:
            keys = live.store.keys("learned", "served", "id_times")
            return sum(service.redis.memory_usage(key, samples=0) or 0 for key in keys) / len(frame)

        live.client.predict_many(frame)
        served = per_id()
        live.client.learn_many(frame[["id", table.label]])
        live.client.wait()
        print(f"\nAn id takes {served:.0f} bytes awaiting its label, {per_id():.0f} once learned.")
