"""Adaptive mode in the live service, beside River's forest and softmax regression."""

import math
import time
from typing import Any

from bench import peers
from bench.data import Data
from bench.report import print_table, timed
from bench.service import Service
from tallybayes import Model, Spec, limits
from tallybayes.factory import SAMPLE_ROWS
from tallybayes.inference.infer import infer
from tallybayes.inference.sample import Sample, SampleSize
from tallybayes.learning.outcomes import MIN_PROBABILITY

Result = tuple[float, float, float]  # accuracy, log loss, rows a second


def run(service: Service, streams: list[Data]) -> None:
    header = [
        "data",
        "plain",
        "adaptive",
        "River forest",
        "River softmax",
        "adaptive, rows a second",
        "against the forest",
    ]
    print_table("Test-then-train accuracy / log loss", header, (_row(service, d) for d in streams))


def _row(service: Service, data: Data) -> list[str]:
    _, adaptive, forest, _ = results = [
        _live(service, data, adaptive=False),
        _live(service, data, adaptive=True),
        _river(peers.river_forest(data), data),
        _river(peers.river_softmax(data), data),
    ]
    scores = [f"{accuracy:.3f} / {loss:.3f}" for accuracy, loss, _ in results]
    return [data.name, *scores, f"{adaptive[2]:,.0f}", f"× {adaptive[2] / forest[2]:.1f}"]


def _spec(data: Data, adaptive: bool) -> Spec:
    """What `create --from` stores, with a window that covers the whole stream."""
    spec = infer(Sample(data.rows, data.label, SampleSize()), (), adaptive).spec
    return Model(spec.but(window=limits.WINDOW), data.frame.head(SAMPLE_ROWS)).spec


def _live(service: Service, data: Data, adaptive: bool) -> Result:
    with service.model(_spec(data, adaptive), "trainer") as live:
        seconds = timed(lambda: (live.client.learn_many(data.frame), live.await_drained()))
        status = live.status
    assert status["scored"] == len(data.frame)
    return (
        status["correct"] / status["scored"],
        status["rolling_log_loss"],
        status["scored"] / seconds,
    )


def _river(model: Any, data: Data) -> Result:
    pairs, right, loss = data.pairs(), 0, 0.0
    started = time.perf_counter()
    for x, y in pairs:
        shares = model.predict_proba_one(x)
        right += max(shares, key=shares.get, default=None) == y
        loss -= math.log(max(shares.get(y, 0), MIN_PROBABILITY))
        model.learn_one(x, y)
    return right / len(pairs), loss / len(pairs), len(pairs) / (time.perf_counter() - started)
