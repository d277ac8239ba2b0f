"""A million events for three models, through trainers that keep being killed.

One model is plain, and two have ids and settings that are drawn from the seed. The counts must be
exact, and each setting must keep its promise.
"""

import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

from bench import data as generate
from bench.data import Data
from bench.service import Live, Service, megabytes, until
from tallybayes.counts.tally import Tally
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.store.replica import Replica

ROUNDS, ROUND_ROWS = 100, 3400
_MISHAPS = 50  # a round's late labels, and as many corrections, repeats, forgets and defaults
_IDS = {"id_field": "id", "max_ids": 40_000}
_MOST_UNREAD = 10_000  # a backlog past max_ids would evict the requests that its labels need
_SETTINGS = {"reclaim_after": "0.5", "retain": "1"}
_GROWTH_ALLOWED = 1.25


def run(service: Service, seed: int) -> None:
    table, chance = generate.census(ROUND_ROWS), random.Random(seed)
    drawn = _draw_settings(chance, table)
    print(f"\n## Soak\n\nseed {seed}:", *drawn, sep="\n")
    with ExitStack() as stack:
        models = [stack.enter_context(service.model(table.spec(**each))) for each in drawn]

        def spawn(role: str) -> subprocess.Popen[bytes]:
            return models[0].spawn(role, *(live.name for live in models[1:]), **_SETTINGS)

        # One trainer and the predictor are spared, so that a leak has time to show.
        survivors, victims = (
            [spawn("trainer"), spawn("predictor")],
            [spawn("trainer") for _ in "ab"],
        )
        memory, caught, started = [], 0, time.monotonic()
        for turn in range(ROUNDS):
            victim = victims[turn % 2]
            until(lambda victim=victim: _has_started(models[-1], victim.pid), pause=0.02)
            for live in chance.sample(models, len(models)):
                until(lambda live=live: live.status["unread"] < _MOST_UNREAD, pause=0.02)
                _send_round(live, table, turn)
            time.sleep(chance.uniform(0, 0.01))
            victim.kill()
            victim.wait()
            caught += any(_holds_entries(live, victim.pid) for live in models)
            victims[turn % 2] = spawn("trainer")
            memory.append([_redis_megabytes(service, models), *map(megabytes, survivors)])
        for live in models:
            until(lambda live=live: _is_done(live), pause=0.1)
        exact = all(_is_exact(live, table) for live in models)
        broken = [f"{live.name}: {name}" for live in models for name in _broken_promises(live)]
        events = sum(live.status["events"] for live in models)

    print(f"\n{events:,} events in {time.monotonic() - started:.0f} s")
    print(f"{ROUNDS} trainers killed, {caught} of them holding entries; counts exact: {exact}")
    print("settings that broke their promise:", ", ".join(broken) or "none")
    if not (_is_level(memory) and exact) or broken:
        sys.exit("the soak failed")


def _draw_settings(chance: random.Random, table: Data) -> list[dict[str, Any]]:
    """Each setting goes to one of the models with ids, or to both."""
    models: list[dict[str, Any]] = [{}, dict(_IDS), dict(_IDS)]
    for settings in (
        {"precision": chance.choice([0.8, 0.9])},
        {"audit": chance.choice([0.1, 0.5])},
        {"default_label": chance.choice(table.rows)[table.label], "default_after": "1s"},
        {"history": "1d", "max_history": 40_000},
        {"adaptive": True, "pairs": []},
    ):
        for model in chance.sample(models[1:], chance.randint(1, 2)):
            model |= settings
    return models


def _send_round(live: Live, table: Data, turn: int) -> None:
    """Whatever happens to the ids on the way, each row of the table ends up counted once."""
    if not live.spec.id_field:
        live.send_each(table.rows)
        live.client.predict_many(table.features.head(100))
        return
    rows = [row | {"id": f"{turn}-{n}"} for n, row in enumerate(table.rows)]
    late, known = rows[:_MISHAPS], rows[_MISHAPS:]
    wrong, regretted = known[:_MISHAPS], [row | {"id": f"x{row['id']}"} for row in late]
    # The answers are not awaited, so some of the labels overtake their requests.
    live.send_each(late, stream="requests")
    if live.spec.default_label:
        live.send_each((row | {"id": f"d{row['id']}"} for row in late), stream="requests")
    live.send_each({"id": row["id"], table.label: row[table.label]} for row in late)
    live.send_each([*(row | {table.label: "typo"} for row in wrong), *regretted, *known, *wrong])
    for row in regretted:
        live.client.forget(row["id"])


def _has_started(live: Live, pid: int) -> bool:
    workers = live.store.link.call("ZRANGE", live.store.key("workers"), 0, -1)
    return any(f"-{pid}-".encode() in name for name in workers)


def _holds_entries(live: Live, pid: int) -> bool:
    *_, holders = live.store.link.call("XPENDING", live.store.key("events"), "trainers")
    return any(f"-{pid}-".encode() in name for name, _ in holders or ())


def _redis_megabytes(service: Service, models: list[Live]) -> float:
    logs = sum(service.redis.memory_usage(live.store.key("changes")) or 0 for live in models)
    return (service.redis.info()["used_memory"] - logs) / 2**20


def _is_level(memory: list[list[float]]) -> bool:
    level, quarter = True, ROUNDS // 4
    names = ["Redis, less its capped change logs", "the trainer", "the predictor"]
    for name, series in zip(names, zip(*memory, strict=True), strict=True):
        early, late = (statistics.median(series[n : n + quarter]) for n in (quarter, 3 * quarter))
        print(f"{name}: {early:.0f} MB in the second quarter, {late:.0f} MB in the last")
        level &= late < _GROWTH_ALLOWED * early
    return level


def _is_done(live: Live) -> bool:
    status = live.status
    if any(status[name] for name in ("unread", "pending", "deferred", "requests_waiting")):
        return False
    return not live.store.link.call("EXISTS", live.store.key("served"))


def _is_exact(live: Live, table: Data) -> bool:
    rows, spec = list(table.rows), table.spec()
    if default := live.spec.default_label:
        rows += [row | {table.label: default} for row in rows[:_MISHAPS]]
    one_round = new_classifier(spec).tally(Schema(spec, labelled=True).parse(rows).batch)
    stored, expected = Replica.load(live.store).classifier.dump(), Tally()
    for _ in range(ROUNDS):
        expected += one_round
    return (
        (stored.classes, stored.counts) == (expected.classes, expected.counts)
        and sum(m.n for m in stored.moments.values()) == ROUNDS * len(rows) * len(table.numeric)
        and not live.status["dead"]
    )


def _broken_promises(live: Live) -> list[str]:
    spec, s = live.spec, live.status
    most_rows = min(s["events"], spec.max_history)
    kept = {
        "precision": lambda: (s["precision_high"] or 0) >= spec.precision,
        "audit": lambda: s["audits_returned"] == s["audits_asked"] > 0,
        "default_label": lambda: s["defaulted"] >= ROUNDS * _MISHAPS and not s["evicted_early"],
        "history": lambda: 0.9 * most_rows < s["history_rows"] <= most_rows,
        "adaptive": lambda: (
            Replica.load(live.store).classifier.next_sequence == s["events"] + s["forgotten"]
        ),
    }
    return [name for name, is_kept in kept.items() if getattr(spec, name) and not is_kept()]
