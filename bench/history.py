"""What a history costs, and what repairing a model with a long one does to its answers."""

import math
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_json

from bench.data import Data
from bench.latency import asker, percentiles
from bench.report import Trial, medians, print_table
from bench.service import COMMAND, Live, Service, megabytes
from bench.throughput import draining, learning
from tallybayes.store.rows import HISTORY_KEYS

_KEPT = {"history": "1d", "max_history": 2_000_000}
_REPAIRED_ROWS = 1_000_000


def run(service: Service, table: Data, runs: int) -> None:
    costs = [_cost(service, table, work, runs) for work in ("JSON events", "`learn_many`", "ids")]
    header = ["work", "rows a second", "with a history", "ratio", "bytes a row"]
    print_table(f"The cost of a history: {table.name}", header, costs)
    _repairs(service, table)


def _cost(service: Service, table: Data, work: str, runs: int) -> list[str]:
    with_ids = table.frame.assign(id=[f"id-{n}" for n in range(len(table.frame))])

    def trial(live: Live) -> Trial:
        if work == "`learn_many`":
            return learning(live, table, partial(live.client.learn_many, table.frame))
        rows = with_ids.to_dict("records") if work == "ids" else table.rows
        return draining(live, table, partial(live.send_each, rows, "_json", to_json))

    settings = {"id_field": "id"} if work == "ids" else {}
    with ExitStack() as stack:
        plain, kept = (
            stack.enter_context(service.model(table.spec(**settings, **own), "trainer"))
            for own in ({}, _KEPT)
        )
        without, rate = medians({"plain": trial(plain), "kept": trial(kept)}, runs).values()
        keys = kept.store.keys(*HISTORY_KEYS)
        size = sum(service.redis.memory_usage(key, samples=0) or 0 for key in keys)
    name = "JSON events with ids" if work == "ids" else work
    figures = f"{without:,.0f}", f"{rate:,.0f}", f"{rate / without:.2f}"
    return [name, *figures, f"{size / len(table.frame):.0f}"]


def _repairs(service: Service, table: Data) -> None:
    copies = math.ceil(_REPAIRED_ROWS / len(table.frame))
    with service.model(table.spec(**_KEPT), "serve") as live, TemporaryDirectory() as folder:
        for _ in range(copies):
            live.client.learn_many(table.frame)
        live.client.wait()
        binned = dict.fromkeys(table.numeric, "binned")
        spec = Path(folder, "binned.toml")
        spec.write_text(live.spec.but(features=live.spec.features | binned).to_toml())
        commands = {
            "`history`": ["history", live.name, "-o", Path(folder, "rows.jsonl")],
            "`rebuild`, with bins": ["rebuild", live.name, "--spec", spec, "--yes"],
            "`undo` of every row": ["undo", live.name, "--since", "1h", "--yes"],
        }
        rows = [[name, *_watch(service, live, table, words)] for name, words in commands.items()]
        assert live.status["events"] == 0
    header = ["command", "seconds", "its peak memory", "longest hold of Redis", "slowest answer"]
    print_table(f"Repairs at {copies * len(table.frame):,} rows of history", header, rows)


def _watch(service: Service, live: Live, table: Data, words: list[str | Path]) -> list[str]:
    """Run a command, and keep asking the model meanwhile."""
    service.redis.config_set("slowlog-log-slower-than", 1000)
    service.redis.config_set("slowlog-max-len", 10_000)
    service.redis.slowlog_reset()
    ask, started, slowest, peak = asker(live, table), time.monotonic(), 0.0, 0.0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, *words, "--redis", live.url], **quiet) as process:
        while process.poll() is None:
            peak = max(peak, megabytes(process, "VmHWM"))
            slowest = max(slowest, percentiles(ask, 1, 0.02)[0])
    assert process.returncode == 0, words
    held = max((entry["duration"] for entry in service.redis.slowlog_get(10_000)), default=1000)
    seconds = time.monotonic() - started
    return [f"{seconds:.0f}", f"{peak:.0f} MB", f"{held / 1000:.0f} ms", f"{slowest * 1000:.0f} ms"]
