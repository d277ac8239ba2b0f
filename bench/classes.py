"""What many classes cost, in process."""

import statistics
import time

import numpy as np

from bench.report import print_table
from tallybayes import Model, Spec
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier

SPEC = Spec.of({"label": "y", "features": {"text": {"kind": "text", "model": "multinomial"}}})
BATCH = 125  # rows, which make about as many counters as a trainer commits at once


def texts(rows: int, classes: int) -> list[tuple[str, str]]:
    """By Zipf's law, so the commonest words are in every class: the hard case for sparse counts."""
    random, weights = np.random.default_rng(0), 1 / np.arange(1, 9001)
    words = random.choice(len(weights), (rows, 40), p=weights / weights.sum())
    labels = random.integers(classes, size=rows)
    words[:, :3] += labels[:, None]
    return [(" ".join(f"w{w}" for w in row), f"c{y}") for row, y in zip(words, labels, strict=True)]


def learn_seconds(rows: list[tuple[str, str]]) -> float:
    """Each row is scored and then learned, as by a trainer."""
    model, schema, started = new_classifier(SPEC), Schema(SPEC, labelled=True), time.perf_counter()
    for start in range(0, len(rows), BATCH):
        model.add(model.test_then_tally(schema.parse(rows[start : start + BATCH]).batch).added)
    return time.perf_counter() - started


def answer_ms(rows: list[tuple[str, str]]) -> float:
    model, seconds = Model(SPEC), []
    model.learn_many(rows)
    for text, _ in rows[:200]:
        started = time.perf_counter()
        model.predict_proba_one([text])
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def run(runs: int, rows: int = 5000) -> None:
    lines = []
    for classes in (2, 10, 1000):
        generated = texts(rows, classes)
        costs = (
            statistics.median(cost(generated) for _ in range(min(runs, 3)))
            for cost in (learn_seconds, answer_ms)
        )
        lines.append((f"{classes:,}", *(f"{cost:.3g}" for cost in costs)))
    print_table(
        f"Many classes, in process: {rows:,} generated texts of 40 words",
        ["classes", "learning, s", "one answer, ms"],
        lines,
    )
