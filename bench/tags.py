"""One model with tags, through Redis, beside one River naive Bayes for each tag in process."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from river import feature_extraction, naive_bayes

from bench.data import Data, messages
from bench.report import medians, print_table, timed
from bench.service import Service
from bench.throughput import draining


def run(service: Service, path: Path | None, runs: int) -> None:
    data = Data(path.stem, pd.read_json(path, lines=True).iloc[:, -2:]) if path else _generated()
    tags = sorted({tag for each in data.frame[data.label] for tag in each})
    with service.model(data.spec("text", multilabel=True), "trainer") as live:
        trials = {
            "one trainer, through Redis": draining(live, data, partial(live.send_each, data.rows)),
            "River, a model for each tag": lambda: (
                len(data.rows) / timed(partial(_river, data, tags))
            ),
        }
        rates, f1 = medians(trials, runs), live.status["micro_f1"]
    slowest = rates["River, a model for each tag"]
    print_table(
        f"Tags: {data.name}, {len(tags)} tags (micro F1 over the window: {f1:.3f})",
        ["test-then-train", "rows a second", "ratio"],
        [(name, f"{rate:,.0f}", f"{rate / slowest:.1f}") for name, rate in rates.items()],
    )


def _generated(rows: int = 2000, tags: int = 48) -> Data:
    """Up to four tags a row, each of which mostly adds a word to the text."""
    random, texts, sets = np.random.default_rng(0), [], []
    for text in messages(rows, length=12).frame["text"]:
        chosen = random.choice(tags, random.integers(5), replace=False).tolist()
        words = [f"w{100 * tag + random.integers(3)}" for tag in chosen if random.random() < 0.9]
        texts.append(" ".join([text, *words]))
        sets.append([f"tag {tag}" for tag in chosen])
    return Data("generated text", pd.DataFrame({"text": texts, "tags": sets}))


def _river(data: Data, tags: list[str]) -> None:
    """The models share one bag of words for each row."""
    words = feature_extraction.BagOfWords(on=data.features.columns[0])
    models = {tag: naive_bayes.MultinomialNB(alpha=0.1) for tag in tags}
    for x, y in data.pairs():
        bag = words.transform_one(x)
        for tag, model in models.items():
            model.predict_one(bag)
            model.learn_one(bag, tag in y)
