"""What `evaluate` gives with nothing set, beside logistic regression on the same rows."""

import json
import subprocess
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from bench.data import Data
from bench.report import print_table
from bench.service import COMMAND


def run(streams: list[Data], splits: list[tuple[Data, Data]]) -> None:
    header = ["data", "test-then-train", "held out", "with equal weights", "logistic regression"]
    cases = [(data, *data.last_fifth()) for data in streams]
    cases += [(train, train, test) for train, test in splits]
    print_table("Accuracy / log loss", header, (_row(*case) for case in cases))


def _row(whole: Data, train: Data, test: Data) -> list[str]:
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.csv") for name in ("whole", "train", "test")]
        for data, path in zip((whole, train, test), paths, strict=True):
            data.frame.to_csv(path, index=False)
        label, spec = ("--label", whole.label), Path(folder, "spec.toml")
        online, held_out = (
            _evaluate(paths[0], *label),
            _evaluate(paths[1], *label, "--test", paths[2]),
        )
        spec.write_text('weights = "equal"\n' + held_out["spec"])
        equal = _evaluate(paths[1], "--spec", spec, "--test", paths[2])
    figures = [(found["accuracy"], found["log_loss"]) for found in (online, held_out, equal)]
    return [
        whole.name,
        *(f"{a:.3f} / {loss:.3f}" for a, loss in [*figures, _logistic(train, test)]),
    ]


def _evaluate(*arguments: object) -> dict:
    command = [*COMMAND, "evaluate", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _logistic(train: Data, test: Data) -> tuple[float, float]:
    """In batch, on scaled numbers, indicators of categories, and TF-IDF of words and pairs."""
    texts = [name for name in train.categorical if train.frame[name].str.count(" ").mean() > 1]
    columns = make_column_transformer(
        (StandardScaler(), train.numeric),
        (OneHotEncoder(handle_unknown="ignore"), [n for n in train.categorical if n not in texts]),
        *((TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), name) for name in texts),
    )
    model = make_pipeline(columns, LogisticRegression(C=30 if texts else 1, max_iter=300))
    with warnings.catch_warnings(action="ignore"):
        model.fit(train.features, train.frame[train.label])
    shares = pd.DataFrame(model.predict_proba(test.features), columns=model.classes_)
    truths = test.frame[test.label].to_numpy()
    given = [shares.at[row, y] if y in shares else 0 for row, y in enumerate(truths)]
    return (shares.idxmax(axis=1) == truths).mean(), -np.log(np.maximum(given, 1e-6)).mean()
