"""Timing, and the tables that are printed."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from bench.service import Service

Trial = Callable[[], float]


def timed(work: Callable[[], object]) -> float:
    """Seconds. The data already in memory is hidden from the collector, for peers too."""
    gc.collect()
    gc.freeze()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    gc.unfreeze()
    return seconds


def medians(trials: Mapping[str, Trial], runs: int) -> dict[str, float]:
    """The trials take turns, so that a slow spell of the machine falls on all of them."""
    results = [{name: trial() for name, trial in trials.items()} for _ in range(runs)]
    return {name: statistics.median(result[name] for result in results) for name in trials}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n", flush=True)
    for row in [header, ["---"] * len(header)]:
        print("|", " | ".join(row), "|")
    for cells in rows:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def describe_machine(service: Service) -> None:
    info, cpus = service.redis.info(), Path("/proc/cpuinfo")
    lines = cpus.read_text().splitlines() if cpus.exists() else []
    cpu = next((x.partition(": ")[2] for x in lines if "model name" in x), platform.machine())
    kind = "valkey" if "valkey_version" in info else "redis"
    print(f"{cpu}, {os.cpu_count()} cores, {platform.system()}; Python {platform.python_version()}")
    print(f"{kind}-server {info[f'{kind}_version']} on loopback, with AOF on (everysec)")
    packages = ["tallybayes", "numpy", "redis", "river", "scikit-learn", "vowpalwabbit", "pandas"]
    print(", ".join(f"{name} {version(name)}" for name in packages))
